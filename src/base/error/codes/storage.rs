//! Storage (E4) and view (E6) codes.

codes! {
    MONGODB_UNREACHABLE = "4001", Wait, "MongoDB is unreachable",
        "No primary answers, or the primary cannot confirm writes with a majority. Records stay in Kafka meanwhile.",
        "The service continues automatically when MongoDB is back. If MongoDB is up, check MONGODB_URL and the network.";
    WRITE_REFUSED = "4002", Halt, "MongoDB refused a write",
        "MongoDB rejected a row or a view document, for example because of a collection validator, an index that cannot hold one of its values, a capped collection, or a default collation that makes two keys equal.",
        "Remove the validator or the index, and the next retry succeeds. Drop a collection that is capped or has a collation, and the service fills it again. If a row is at fault, correct it at the source, or replace its record with `resume --replace-value`.";
    ROW_NOT_UNIQUE = "4003", Halt, "A row breaks a unique index",
        "Another row has the same value, and no later record in the topic changes either row.",
        "Change one of the two rows in the source database, and the next retry succeeds. Or replace the record with `resume --replace-value`, or drop the index.";
    ROW_TOO_LARGE = "4004", Halt, "A row is too large",
        "The row exceeds MongoDB's limit of 16 MiB for a document.",
        "Leave the large column out with the projection's `columns`, or replace the record with `resume --replace-value`.";
    INDEX_FAILED = "4005", Exit, "An index cannot be built",
        "MongoDB rejected an index. The stored documents violate it, the collection has too many indexes, or a hidden index or a TTL index has the same keys.",
        "Do what the message says, remove the index from the pipeline, or first fix the data in the source database.";
    COLLECTION_REPLACED = "4006", NotUpToDate, "A collection was dropped or replaced",
        "The collection is no longer the one that the service wrote. The service reloads a projection from its topic, and rebuilds a view.",
        "Nothing to do. To remove a collection permanently, first remove it from the pipeline.";
    INDEX_MISSING = "4007", Warn, "An index was missing",
        "An index that a join needs, or that the pipeline declares, was dropped. The service recreates it.",
        "Nothing to do. To remove a declared index permanently, remove it from the pipeline.";
    MONGODB_SILENT = "4008", Wait, "A call to MongoDB got no answer",
        "A connection went silent, or MongoDB took over 30 seconds for one call. The service closes the connection and tries again, with less work if that happens again.",
        "Nothing to do if it happens once. Otherwise look for slow operations in MongoDB's log, and for a firewall or proxy that drops connections.";
    MONGODB_ERROR = "4009", Wait, "MongoDB answered with an unexpected error",
        "MongoDB's error code is not one that the service knows as an outage or as a problem with the data. The service retries for 15 seconds, and then gives up with `FD_RTVU_E4010`.",
        "Look the number up in MongoDB's list of error codes, and read MongoDB's log.";
    NO_PROGRESS = "4010", Halt, "Retrying does not help",
        "MongoDB answers, yet the same work has failed again and again: for 15 seconds with an unexpected error, or for 150 seconds with conflicts or missed deadlines. The message has the last failure.",
        "Remove the cause in MongoDB, and the next retry succeeds. For conflicts, look for another program that writes to the pipeline's collections or holds a transaction open.";
    DOCUMENT_TOO_LARGE = "6001", Halt, "A view document is over 16 MiB",
        "A root row's document exceeds MongoDB's size limit. The message names the view, the root row and the largest embed.",
        "Embed fewer fields or rows, or delete rows in the source database. If the service pauses on errors, the projections continue and the view recovers at the next retry.";
    DOCUMENT_NOT_UNIQUE = "6002", Halt, "A view document breaks a unique index",
        "Two root rows give the same value in the index, even though the projections have caught up.",
        "Change one of the two rows in the source database, or drop the index. If the service pauses on errors, the projections continue and the view recovers at the next retry.";
    EXPRESSION_FAILED = "6004", Halt, "An expression or aggregate fails on a row",
        "A `where`, a computed field or an aggregate got a value that it cannot use, such as text instead of a number, or a divisor of zero. Or an expression passed its limit of steps or memory.",
        "Change the expression, or cast a column of the wrong type in `types`, and deploy. Or fix the row in the source database, and the view recovers at the next retry.";
    DOCUMENTS_HELD = "6006", NotUpToDate, "Documents are held",
        "A view with `onError: holdDocument` cannot build some of its documents. Each keeps its last good content, or is missing if it had none. The view's other documents go on changing.",
        "`status` lists the held documents, each with its error. Fix the rows in the source database, or change the view. The service retries by itself.";
    TOO_MANY_HELD = "6007", Halt, "Too many documents are held",
        "One more document failed while its trigger partition already held MAX_HELD_DOCUMENTS. So many failures usually have one cause, such as a wrong expression or a bad row that many documents show.",
        "`status` lists the held documents, each with its error. Change the view, or fix the rows in the source database, and the view recovers at the next retry.";
    SWAP_BLOCKED = "6008", Warn, "A swap cannot be finished",
        "The new view is built, but cannot take the old one's place: an index or an option that you added cannot be copied, the old collection is sharded and the new one is not, a privilege is missing, or the old view is paused. The old view is still served.",
        "Remove the cause that the message names, and the service tries again within 15 seconds. To cancel the swap, apply the old spec.";
    VIEW_DIFFERS = "6003", Exit, "A view differs from its projections",
        "`verify` found missing, extra or different documents, and no change in progress explains them. Or the view was too far behind to be verified.",
        "If `status` shows the view as up to date, another program has written to it. Run `verify --repair` to have those documents rebuilt; `verify` should then find nothing.";
}
