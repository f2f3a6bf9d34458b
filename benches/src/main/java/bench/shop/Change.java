package bench.shop;

import static java.nio.charset.StandardCharsets.UTF_8;

/**
 * A change to a row, and the message that Debezium's PostgreSQL connector sends for it as JSON without schemas.
 *
 * @param op r for a snapshot's read, c, u or d
 */
public record Change(char op, Row row) {
    private static final long FIRST_COMMIT_MS = 1_700_000_000_000L;

    public byte[] key() {
        return ("{\"id\":" + row.id() + "}").getBytes(UTF_8);
    }

    public byte[] value() {
        StringBuilder json = new StringBuilder(512).append("{\"before\":");
        if (op == 'd') {
            appendRow(json).append(",\"after\":null");
        } else {
            appendRow(json.append("null,\"after\":"));
        }
        long time = FIRST_COMMIT_MS + row.rev();
        json.append(",\"source\":{\"version\":\"3.6.3.Final\",\"connector\":\"postgresql\",\"name\":\"shop\",\"ts_ms\":")
                .append(time).append(",\"snapshot\":\"").append(op == 'r')
                .append("\",\"db\":\"shop\",\"sequence\":null,\"schema\":\"public\",\"table\":\"").append(row.table().label)
                .append("\",\"txId\":").append(row.rev()).append(",\"lsn\":").append(row.rev() * 128L)
                .append(",\"xmin\":null},\"transaction\":null,\"op\":\"").append(op)
                .append("\",\"ts_ms\":").append(time).append('}');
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
