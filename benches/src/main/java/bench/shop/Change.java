package bench.shop;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.List;

/**
 * A change to a row, and the message that Debezium's PostgreSQL connector sends for it as JSON without schemas.
 * As a commit by itself, it has no transaction metadata.
 *
 * @param op r for a snapshot's read, c, u or d
 */
public record Change(char op, Row row) implements Commit {
    private static final long FIRST_COMMIT_MS = 1_700_000_000_000L;

    static long time(int rev) {
        return FIRST_COMMIT_MS + rev;
    }

    static long lsn(int rev) {
        return rev * 128L;
    }

    @Override
    public List<Change> changes() {
        return List.of(this);
    }

    @Override
    public void writeTo(Topics topics, String prefix) {
        writeTo(topics, prefix, new Origin(time(row.rev()), String.valueOf(op == 'r'), null, row.rev(), lsn(row.rev()), null));
    }

    void writeTo(Topics topics, String prefix, Origin origin) {
        String topic = row.table().topic(prefix);
        byte[] key = ("{\"id\":" + row.id() + "}").getBytes(UTF_8);
        topics.send(topic, key, value(origin));
        if (op == 'd') {
            topics.send(topic, key, null);
        }
    }

    private byte[] value(Origin origin) {
        StringBuilder json = new StringBuilder(512).append("{\"before\":");
        if (op == 'd') {
            appendRow(json).append(",\"after\":null");
        } else {
            appendRow(json.append("null,\"after\":"));
        }
        json.append(",\"source\":{\"version\":\"3.6.3.Final\",\"connector\":\"postgresql\",\"name\":\"shop\",\"ts_ms\":")
                .append(origin.time()).append(",\"snapshot\":\"").append(origin.snapshot())
                .append("\",\"db\":\"shop\",\"sequence\":").append(origin.sequence())
                .append(",\"schema\":\"public\",\"table\":\"").append(row.table().label)
                .append("\",\"txId\":").append(origin.xid()).append(",\"lsn\":").append(origin.lsn())
                .append(",\"xmin\":null},\"transaction\":").append(origin.transaction()).append(",\"op\":\"").append(op)
                .append("\",\"ts_ms\":").append(origin.time()).append('}');
        return json.toString().getBytes(UTF_8);
    }

    /** Columns are integers, and strings that need no escapes. */
    private StringBuilder appendRow(StringBuilder json) {
        json.append('{');
        row.columns().forEach((name, value) -> {
            json.append('"').append(name).append("\":");
            if (value.isString()) {
                json.append('"').append(value.asString().getValue()).append("\",");
            } else {
                json.append(value.asInt32().getValue()).append(',');
            }
        });
        json.setCharAt(json.length() - 1, '}');
        return json;
    }
}
