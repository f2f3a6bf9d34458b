//! Message (E5) codes.

codes! {
    BAD_KEY = "5001", Halt, "A record has no usable key",
        "The projection's key columns cannot be read from the record.",
        "Check the projection's `key` against the table's primary key.";
    BAD_VALUE = "5002", Halt, "A record's value is malformed",
        "The value is not well-formed in the projection's format.",
        "See it with `viewkeeper status --record`, then correct it with `viewkeeper resume --replace-value` or pass it with `viewkeeper offsets reset`.";
    UNKNOWN_SHAPE = "5003", Halt, "A record has an unknown shape or operation",
        "The value is well-formed, but is neither a change in the projection's format nor a known record that is not a row.",
        "Check the projection's `format`. `viewkeeper status --record` shows the record.";
    VALUE_UNAVAILABLE = "5004", Halt, "An unchanged value was never seen",
        "The record leaves out a column that did not change, and the topic holds no earlier value of it.",
        "Supply the whole row with `viewkeeper resume --replace-value`. On PostgreSQL, REPLICA IDENTITY FULL sends such columns every time.";
    ORDER_UNKNOWN = "5005", Halt, "Two records of one row have no order",
        "The row's key appears in two partitions with the same record time, and the source's positions do not tell which came last.",
        "If the stored row is the newer, pass the record with `viewkeeper offsets reset`. If not, pass it and touch the row at the source.";
    TRUNCATE = "5006", Halt, "The table was truncated",
        "A truncate removes every row, so it is applied only where the pipeline asks for that.",
        "Set `onTruncate: apply` on the projection, or pass the record with `viewkeeper offsets reset` to keep the rows.";
}
