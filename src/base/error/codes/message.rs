//! Codes (E5) for a record that cannot be decoded or applied.

codes! {
    BAD_KEY = "5001", Halt, "A record has no usable key",
        "The projection's key columns cannot be read from the record, or the record's key and its row disagree.",
        "Check the projection's `key` against the table's primary key. For a table without one, set the connector's message.key.columns and, on PostgreSQL, REPLICA IDENTITY FULL.";
    BAD_VALUE = "5002", Halt, "A record's value is malformed",
        "The value is not well-formed in the projection's format.",
        "See it with `status --record`, then correct it with `resume --replace-value` or pass it with `offsets reset`.";
    UNKNOWN_SHAPE = "5003", Halt, "A record has an unknown shape or operation",
        "The value is well-formed, but is neither a change in the projection's format nor a known record that is not a row.",
        "Check the projection's `format`; `status --record` shows the record. To store envelopes as rows on purpose, set `onEnvelope: store`.";
    VALUE_UNAVAILABLE = "5004", Halt, "An unchanged value was never seen",
        "The record leaves out a column that did not change, and the topic holds no earlier value of it. Every update carries the whole row under REPLICA IDENTITY FULL on PostgreSQL, and under capture.mode=change_streams_update_full on MongoDB. Oracle never sends a LOB that did not change.",
        "Take a new snapshot of the table, or supply the whole row with `resume --replace-value`.";
    ORDER_UNKNOWN = "5005", Halt, "Two records of one row have no order",
        "The row's key appears in two partitions with the same record time, and the source's positions do not tell which came last.",
        "If the stored row is the newer, pass the record with `offsets reset`. If not, pass it and touch the row at the source.";
    TRUNCATE = "5006", Halt, "The table was truncated",
        "A truncate removes every row, so it is applied only where the pipeline asks for that.",
        "Set `onTruncate: apply` on the projection, or pass the record with `offsets reset` to keep the rows.";
    CAST_FAILED = "5007", Halt, "A value cannot be cast",
        "A column's value does not fit the type that the projection's `types` gives it. Nothing is rounded or guessed.",
        "Correct the column's entry in `types`, or add `or null` to it to store null for such values.";
    OVER_LIMIT = "5008", Halt, "A record is over a limit",
        "The record or its key is too large, or a value is nested too deeply or has a field name that MongoDB cannot hold. docs/sources.md lists the limits.",
        "Leave the column out with `columns`, or keep it as text with the cast `string`. Otherwise correct the record with `resume --replace-value`.";
    WRONG_ENCODING = "5009", Halt, "A record is not in the projection's encoding",
        "The key or the value is Avro where the projection expects JSON, or the other way round.",
        "Set the projection's `encoding` and `keyEncoding` to match the connector's value.converter and key.converter.";
    EVENT_TIME_MISSING = "5012", Halt, "A record has no event time",
        "The projection has `orderBy: eventTime`, and the place that it takes the time from is missing, null or not a time.",
        "Mend the projection's `eventTime`, or the column's cast, and deploy; or replace or skip the record.";
    EVENT_TIME_AHEAD = "5013", Halt, "A record's event time is far in the future",
        "Applied, it would keep every later change of its row out until that time. A number without a type counts as milliseconds.",
        "Mend the sender's clock, or give the column its unit under `types`; or replace or skip the record.";
    FOREIGN_ENVELOPE = "5014", Halt, "A record is another tool's change event",
        "The value has the whole signature of a format that is not read. Stored as a row, it would leave deleted rows in the views, or values in wrappers.",
        "Change the source's settings as the message says. If such records are the rows that you want, set `onEnvelope: store` on the projection, with `format: basic` for whole events.";
    FOREIGN_ENCODING = "5015", Halt, "A record is in an encoding that is not read",
        "The key or the value is Protobuf, or names its schema in Apicurio's own way. JSON and Avro are read, with Confluent's framing.",
        "Change the connector's converter as the message says, and have it take a snapshot into a new topic.";
    REGISTRY_UNREACHABLE = "5010", Wait, "The schema registry is unreachable",
        "A record needs a schema that has not been fetched yet, and the registry gives no proper answer.",
        "The service goes on by itself when the registry returns. If it is up, check SCHEMA_REGISTRY_URL and the network.";
    SCHEMA_UNUSABLE = "5011", Halt, "A record's schema is unknown or unusable",
        "The registry answered that it has no schema with the record's id, or that schema is not valid.",
        "Check that SCHEMA_REGISTRY_URL names the registry that the connector writes to, and that the schema was not deleted.";
}
