//! Codes (E203x) for a source's `transactionTopic`.

codes! {
    TRANSACTION_INCOMPLETE = "2030", Halt, "A source transaction is incomplete",
        "For `maxSilenceSeconds`, the transaction has lacked its END record or some of the events that END counts. The views show the source as it was before that transaction.",
        "Check the connector, and the name in `transactionTopic`. Once a restarted connector has sent the rest, the halt ends by itself. If a filter has dropped the events, or they are lost, run `viewkeeper release`.";
    TRANSACTIONS_MISSING = "2031", Halt, "The connector sends no transaction metadata",
        "The source has a `transactionTopic`, but for `maxSilenceSeconds` a change has waited in vain: it names no transaction and none has followed it, or the transaction topic does not exist.",
        "Set provide.transaction.metadata=true on the connector, and check the name in `transactionTopic`. The first transaction there ends the halt. Or remove `transactionTopic`.";
    TRANSACTION_PARTITIONS = "2032", Halt, "The transaction topic has several partitions",
        "Only a topic with one partition gives the order in which the transactions were committed.",
        "Stop the connector, create the topic again with one partition, and start the connector. A topic creation group keeps it that way.";
    TRANSACTION_SPLIT = "2033", NotUpToDate, "A source transaction is being applied in pieces",
        "The transaction changes more documents than one commit may, or the view is catching up. Each document is whole, but they appear one after another.",
        "Nothing: this ends by itself. If it happens often, raise TRANSACTION_MAX_CHANGES.";
    TRANSACTION_TOPIC_MISSING = "2034", NotUpToDate, "The transaction topic does not exist",
        "The connector sends changes, but the topic that the source names in `transactionTopic` is not there.",
        "Set provide.transaction.metadata=true on the connector, and check the name, which is <topic.prefix>.transaction by default. Or remove `transactionTopic`.";
}
