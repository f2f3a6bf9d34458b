//! Codes (E5) for a record that cannot be decoded or applied.

codes! {
    BAD_KEY = "5001", Halt, "A record has no usable key",
        "The projection's key columns cannot be read from the record, or the record's key and its row disagree.",
        "Check the projection's `key` against the table's primary key. If the table has no primary key, set the connector's message.key.columns and, on PostgreSQL, REPLICA IDENTITY FULL.";
    BAD_VALUE = "5002", Halt, "A record's value is malformed",
        "The record's value is not well-formed in the projection's format.",
        "Print the record with `status --record`. Then replace it with `resume --replace-value`, or skip it with `offsets reset`.";
    UNKNOWN_SHAPE = "5003", Halt, "A record has an unknown shape or operation",
        "The value is well-formed, but it is neither a change in the projection's format nor a known kind of record that carries no row.",
        "Check the projection's `format`. `status --record` prints the record. To store envelopes as rows on purpose, set `onEnvelope: store`.";
    VALUE_UNAVAILABLE = "5004", Halt, "An unchanged value was never seen",
        "The record omits a column that did not change, and the topic has no earlier value for that column. Updates carry the whole row with REPLICA IDENTITY FULL on PostgreSQL, and with capture.mode=change_streams_update_full on MongoDB. Oracle never sends an unchanged LOB.",
        "Take a new snapshot of the table, or supply the whole row with `resume --replace-value`.";
    ORDER_UNKNOWN = "5005", Halt, "Two records of one row have no order",
        "Two partitions have a record for the row with the same timestamp, and the source positions do not show which record is later.",
        "Skip the record with `offsets reset`. If the skipped record was the newer one, also update the row in the source database, so that the connector sends it again.";
    TRUNCATE = "5006", Halt, "The table was truncated",
        "A truncate removes every row, so the service applies it only if the pipeline allows that.",
        "Set `onTruncate: apply` on the projection. To keep the rows, skip the record with `offsets reset` instead.";
    CAST_FAILED = "5007", Halt, "A value cannot be cast",
        "A column's value does not fit the cast in the projection's `types`. The service does not round or guess.",
        "Fix the column's entry in `types`, or add `or null` to the entry to store null for such values.";
    OVER_LIMIT = "5008", Halt, "A record is over a limit",
        "The record or its key is too large, or a value is nested too deeply or has a field name that MongoDB cannot store. docs/sources.md lists the limits.",
        "Leave the column out with `columns`, or store it as text with the cast `string`. Otherwise, replace the record with `resume --replace-value`.";
    WRONG_ENCODING = "5009", Halt, "A record is not in the projection's encoding",
        "The key or the value is Avro where the projection expects JSON, or the reverse.",
        "Set the projection's `encoding` and `keyEncoding` to match the connector's value.converter and key.converter.";
    EVENT_TIME_MISSING = "5012", Halt, "A record has no event time",
        "The projection has `orderBy: eventTime`, and the record's event time is missing, null or not a valid time.",
        "Fix the projection's `eventTime` or the column's cast, and deploy. Or replace or skip the record.";
    EVENT_TIME_AHEAD = "5013", Halt, "A record's event time is far in the future",
        "If the service applied the record, the row would ignore every later change until that time. A number without a type is read as milliseconds.",
        "Fix the sender's clock, or give the column's unit in `types`. Or replace or skip the record.";
    FOREIGN_ENVELOPE = "5014", Halt, "A record is another tool's change event",
        "The value has all the marks of a change format that viewkeeper does not read. Storing it as a row would leave deleted rows in the views, or values inside wrapper objects.",
        "Change the source's settings as the message says. To store such records as rows, set `onEnvelope: store` on the projection, and add `format: basic` to keep whole events.";
    FOREIGN_ENCODING = "5015", Halt, "A record is in an unsupported encoding",
        "The key or the value is Protobuf, or uses Apicurio's framing to name its schema. viewkeeper reads JSON and Avro, with Confluent's framing.",
        "Change the connector's converter as the message says, and take a snapshot into a new topic.";
    COMPUTED_FAILED = "5016", Halt, "A computed column fails on a row",
        "An expression in a projection's `computed` cannot be evaluated on a row, for example because a column is null or its text is not a number.",
        "Make the expression handle such rows, as in `code == null ? null : int(code)`, and deploy. Or replace or skip the record.";
    REPLACEMENT_REDACTED = "5017", Halt, "A stored replacement lacks an omitted column",
        "The audit trail keeps an operator's replacement without the columns that the projection omits. The projection's present settings need one of those values.",
        "Give the replacement again with `resume --replace-value`, as JSON with the whole row. Or skip the record.";
    REGISTRY_UNREACHABLE = "5010", Wait, "The schema registry is unreachable",
        "A record needs a schema that the service has not fetched yet, and the registry gives no valid response.",
        "The service continues automatically when the registry is back. If the registry is up, check SCHEMA_REGISTRY_URL and the network.";
    SCHEMA_UNUSABLE = "5011", Halt, "A record's schema is unknown or unusable",
        "The registry has no schema with the record's schema id, or that schema is invalid.",
        "Check that SCHEMA_REGISTRY_URL names the registry that the connector writes to, and that the schema was not deleted.";
}
