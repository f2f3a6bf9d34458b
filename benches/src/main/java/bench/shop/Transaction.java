package bench.shop;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.Collectors;

/**
 * A source transaction, as Debezium's PostgreSQL connector writes it with `provide.transaction.metadata=true`. The
 * shop's changes have consecutive revs, so the xid, the LSNs and the time all follow from those.
 */
public record Transaction(List<Change> changes) implements Commit {
    public static String topic(String prefix) {
        return prefix + ".transaction";
    }

    @Override
    public void writeTo(Topics topics, String prefix) {
        int firstRev = changes.get(0).row().rev();
        int lastRev = changes.get(changes.size() - 1).row().rev();
        long time = Change.time(lastRev);
        boundary(topics, prefix, "BEGIN", Change.lsn(firstRev), null, null, time);
        Map<Table, Integer> counts = new LinkedHashMap<>();
        int total = 0;
        for (Change change : changes) {
            long lsn = Change.lsn(change.row().rev());
            String block = "{" + id(lsn) + ",\"total_order\":" + ++total
                    + ",\"data_collection_order\":" + counts.merge(change.row().table(), 1, Integer::sum) + "}";
            change.writeTo(topics, prefix, new Origin(time, "false", Origin.sequence(commitLsn(firstRev - 1), lsn), xid(), lsn, block));
        }
        String tables = counts.entrySet().stream()
                .map(count -> "{\"data_collection\":\"public." + count.getKey().label + "\",\"event_count\":" + count.getValue() + "}")
                .collect(Collectors.joining(",", "[", "]"));
        boundary(topics, prefix, "END", commitLsn(lastRev), total, tables, time);
    }

    private void boundary(Topics topics, String prefix, String status, long lsn, Integer events, String tables, long time) {
        String value = "{\"status\":\"" + status + "\"," + id(lsn) + ",\"event_count\":" + events
                + ",\"data_collections\":" + tables + ",\"ts_ms\":" + time + "}";
        topics.send(topic(prefix), ("{" + id(lsn) + "}").getBytes(UTF_8), value.getBytes(UTF_8));
    }

    private int xid() {
        return changes.get(0).row().rev();
    }

    private String id(long lsn) {
        return "\"id\":\"" + xid() + ":" + lsn + "\"";
    }

    /** Between a transaction's last change and the next one's first. */
    private static long commitLsn(int lastRev) {
        return (Change.lsn(lastRev) + Change.lsn(lastRev + 1)) / 2;
    }
}
