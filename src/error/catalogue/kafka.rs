//! Consumer (E2) and producer (E3) codes.

codes! {
    KAFKA_UNREACHABLE = "2001", Wait, "Kafka is unreachable",
        "No broker answers, or a partition has no leader. Views stay as they are until Kafka is back.",
        "The service goes on by itself when Kafka returns. If Kafka is up, check KAFKA_BROKERS and the network.";
    TOPIC_MISSING = "2002", Wait, "A topic does not exist",
        "Debezium creates a topic with its table's first row, so the service waits for it and keeps the other topics going.",
        "Nothing to do if the table is empty. Otherwise check the topic's name and the connector.";
    RECORDS_LOST = "2003", Halt, "Records were deleted before they were read",
        "The partition's log now starts after the checkpoint. The changes in between are gone from Kafka, so the projection cannot be trusted.",
        "A new initial load is needed: take a new snapshot of the table, then accept the gap with `viewkeeper offsets reset --to-earliest`.";
    TOPIC_RECREATED = "2004", Halt, "The topic was recreated",
        "The topic is not the log that the checkpoint refers to: it was deleted and created again, cut short, or the projection now names another topic. The stored offsets mean nothing in it.",
        "Make sure that the new topic holds a full snapshot, then start a new epoch with `viewkeeper offsets reset --to-earliest`.";
    STRAY_OFFSET = "2005", Warn, "The group's offset is ahead of the checkpoint",
        "MongoDB was restored, or the consumer group was used by something else. Following the group would skip records, so reading starts at the checkpoint.",
        "To pass those records on purpose, use `viewkeeper offsets reset`.";
    LOG_TRIMMED = "2006", Warn, "A new projection starts on a trimmed log",
        "The partition's first records were deleted before this pipeline began. Rows that have not changed since are missing from the projection.",
        "Unless the remaining log holds a full snapshot, take a new one.";
    RECORDS_PASSED = "2007", Warn, "An offset reset passed records",
        "The group's offset was moved with Kafka's own tool after a halt. The range is kept in `_viewkeeper_audit`.",
        "Rows changed by those records are out of date until they change again or a new snapshot is taken.";
    TRIGGERS_UNSENT = "3001", Wait, "Triggers cannot be sent",
        "A view's trigger topic cannot be created or written to. The changes are stored as pending and their triggers are sent when it can.",
        "If this lasts while Kafka is up, check the topic's in-sync replicas and TRIGGER_TOPIC_REPLICATION_FACTOR.";
    EVENTS_UNSENT = "3003", Wait, "Events cannot be published",
        "Kafka does not take the events of a `publish`. They wait in MongoDB, in order, while projections and views go on.",
        "Create the topic if it is missing, raise its max.message.bytes if an event is too large, or grant the rights that docs/security.md lists.";
    EVENT_TOO_LARGE = "3004", Halt, "An event is too large",
        "With its `before` and `after`, an event of a `publish` would have over 12 MiB.",
        "Set `keysOnly: true` on that `publish`, and deploy.";
    TRIGGERS_LOST = "3002", Warn, "Triggers were lost, so the view is rebuilt",
        "A view's trigger topic was deleted, trimmed or moved past unread triggers. The affected documents are built again from the projections.",
        "Nothing to do. The view counts as stale until the rebuild ends.";
}
