//! Consumer (E2) and producer (E3) codes.

codes! {
    KAFKA_UNREACHABLE = "2001", Wait, "Kafka is unreachable",
        "No broker answers, or a partition has no leader. Views stay as they are until Kafka is back.",
        "The service goes on by itself when Kafka returns. If Kafka is up, check KAFKA_BROKERS and the network.";
    TOPIC_MISSING = "2002", Doubt, "A topic does not exist",
        "The name may be misspelt, or the connector has not reached the table yet. The service waits for the topic and keeps the others going.",
        "Check the topic's name or pattern, and the connector. Debezium creates no topic for an empty table: give such a projection `allowMissingTopic: true`. A topic that was deleted must be created again.";
    RECORDS_LOST = "2003", Halt, "Records were deleted before they were read",
        "The partition's log now starts after the checkpoint. The changes in between are gone from Kafka, so the projection cannot be trusted.",
        "A new initial load is needed: pass the gap with `offsets reset --to-earliest`, then take a new snapshot of the table.";
    TOPIC_RECREATED = "2004", Halt, "The topic is another log",
        "The topic is not the log that the checkpoint refers to: it was deleted and created again, cut short, restored from a backup, or the projection now names another topic. The stored offsets mean nothing in it.",
        "Start a new epoch with `offsets reset --to-earliest`, which reloads the projection. Unless the new topic holds a whole snapshot, then take one.";
    STRAY_OFFSET = "2005", Warn, "The group's offset is ahead of the checkpoint",
        "MongoDB was restored, or the consumer group was used by something else. Following the group would skip records, so reading starts at the checkpoint.",
        "To pass those records on purpose, use `offsets reset`.";
    LOG_TRIMMED = "2006", Doubt, "A projection was loaded from a trimmed log",
        "Retention had deleted the topic's first records, and what is left holds no whole snapshot. Rows that have not changed since are missing.",
        "Take a blocking snapshot of the table. If no row is missing, say so with `accept`.";
    RECORDS_PASSED = "2007", Warn, "An offset reset passed records",
        "The group's offset was moved with Kafka's own tool after a halt. The range is kept in `_viewkeeper_audit`.",
        "Rows changed by those records are out of date until they change again or a new snapshot is taken.";
    CHANGES_MISSING = "2008", Doubt, "A topic lacks changes",
        "Records were deleted before they were read, or the topic was recreated or restored, and no whole snapshot has followed.",
        "Take a blocking snapshot of the table. If the rows are right as they are, say so with `accept`.";
    SNAPSHOT_OPEN = "2009", Doubt, "A snapshot is still being taken in",
        "The connector has sent only part of a table, or the rows are still being compared with its last snapshot.",
        "Nothing to do while the connector is at work. If it gave the snapshot up, take another; if its last record was unreadable or went to another topic, use `accept`.";
    ROWS_LEFT_OUT = "2010", Doubt, "A snapshot left rows out",
        "The projection holds rows that a later snapshot did not carry. They were deleted while the connector was away, or the snapshot was filtered. Or `prune` had removed them, and a reload has brought them back.",
        "Remove them with `prune`, or keep them with `accept`.";
    ROWS_UNCONFIRMED = "2011", Doubt, "The topic cannot confirm some rows",
        "Retention or compaction has taken records that some rows rest on, so they may hold outdated values, or values read under earlier settings; or a snapshot that is not known to be whole lacks them.",
        "Take a blocking snapshot of the table. If the rows are right as they are, say so with `accept`.";
    ORDER_DOUBTFUL = "2012", Doubt, "Records are out of order",
        "New records keep losing to a stored row or a truncate by a clock or a position alone; or a change was read after a later one that built on it.",
        "Check the producers' clocks, then take a blocking snapshot of the table. If the rows are right as they are, say so with `accept`.";
    RELOADING = "2013", Doubt, "A projection is being reloaded",
        "Its settings, its collection or its topic have changed, or an operator asked. Its views keep their documents until the reload ends, and are then built again.",
        "Nothing to do. `status` shows how far it is.";
    TRANSACTION_OPEN = "2014", Doubt, "An open Kafka transaction blocks a partition",
        "A producer has neither committed nor aborted, and no record after its first can be read until it does.",
        "Restart the producer, or wait for its transaction.timeout.ms. kafka-transactions.sh finds and aborts a transaction that hangs.";
    SOURCE_SILENT = "2015", Doubt, "A connector is silent",
        "The source's heartbeat topic has had no record for `maxSilenceSeconds`, so changes may not be reaching Kafka.",
        "Check the connector's status in Kafka Connect, its heartbeat.interval.ms, and the name in `heartbeatTopic`.";
    GROUP_SHARED = "2016", Doubt, "Another deployment uses the consumer group",
        "The group has members that write to another database. Each would hold partitions that the other needs, so this deployment stays out until they have gone.",
        "Give each deployment a KAFKA_GROUP_ID or a pipeline name of its own.";
    TOPIC_SETTINGS_HIDDEN = "2017", Doubt, "A topic's settings cannot be read",
        "The service must know whether the topic is compacted: for a reload, or because offsets were missing after a time away.",
        "Grant the account DescribeConfigs on the topic. The service then goes on by itself.";
    NOT_ADVANCING = "2018", Doubt, "A partition does not advance",
        "It has had records waiting for a minute, is neither paused nor halted, and its checkpoint has not moved.",
        "See ViewkeeperNoProgress in docs/runbook.md.";
    CONNECTOR_AWAITED = "2019", Wait, "A record waits for its connector",
        "It needs a change that is not in Kafka, such as the other half of a key update, and the connector has not gone on since. A connector that dies leaves some partitions ahead of others.",
        "Restart the connector, which sends the change again. If it is running, the next heartbeat or change of the table turns the wait into a halt.";
    TOPIC_LEFT = "2020", Doubt, "A topic has left its projection",
        "One of a projection's topics has been deleted, or `topics` or `topicPattern` no longer takes it in. The rows that came from it are still there, and nothing will change them. The other topics are still read.",
        "Remove its rows with `prune --topic`, or keep them with `accept --topic`. If it was left out by mistake, put it back.";
    TOPIC_CONTESTED = "2021", Doubt, "A topic matches two patterns",
        "A topic feeds one projection. While the `topicPattern` of several matches it, none of them reads it.",
        "Narrow all but one of the patterns, and deploy.";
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
