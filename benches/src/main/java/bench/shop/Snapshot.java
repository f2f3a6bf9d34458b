package bench.shop;

import java.util.List;

/** An initial snapshot that marks where it and each of its tables begin and end. Its rows share one position and time. */
public record Snapshot(List<Change> changes) implements Commit {
    @Override
    public void writeTo(Topics topics, String prefix) {
        int rev = changes.stream().mapToInt(change -> change.row().rev()).max().orElseThrow();
        long lsn = Change.lsn(rev);
        for (int at = 0; at < changes.size(); at++) {
            Origin origin = new Origin(Change.time(rev), marker(at), Origin.sequence(null, lsn), rev, lsn, null);
            changes.get(at).writeTo(topics, prefix, origin);
        }
    }

    private String marker(int at) {
        if (at == 0) {
            return "first";
        } else if (at == changes.size() - 1) {
            return "last";
        } else if (table(at) != table(at + 1)) {
            return "last_in_data_collection";
        }
        return table(at) != table(at - 1) ? "first_in_data_collection" : "true";
    }

    private Table table(int at) {
        return changes.get(at).row().table();
    }
}
