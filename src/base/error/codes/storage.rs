//! Storage (E4) and view (E6) codes.

codes! {
    MONGODB_UNREACHABLE = "4001", Wait, "MongoDB is unreachable",
        "No primary answers, or it cannot confirm writes with a majority. Records stay in Kafka meanwhile.",
        "The service goes on by itself when MongoDB returns. If MongoDB is up, check MONGODB_URL and the network.";
    WRITE_REFUSED = "4002", Halt, "MongoDB refused a write",
        "The server rejected a row or document, for example because of a collection validator or an index that cannot hold one of its values.",
        "Remove the cause in MongoDB and the record is tried again, or correct it with `resume --replace-value`.";
    ROW_NOT_UNIQUE = "4003", Halt, "A row breaks a unique index",
        "Another row holds the same value, and no later record in the topic changes either of them.",
        "Change one of the two rows at the source and the next retry goes through; or correct the record with `resume --replace-value`, or drop the index.";
    ROW_TOO_LARGE = "4004", Halt, "A row is too large",
        "The row does not fit in a MongoDB document, which holds 16 MiB.",
        "Leave the large column out with the projection's `columns`, or correct the record with `resume --replace-value`.";
    INDEX_FAILED = "4005", Exit, "An index cannot be built",
        "MongoDB refused an index: the stored documents break it, or the collection has too many.",
        "Remove the index from the pipeline, or mend the data at the source first.";
    COLLECTION_REPLACED = "4006", Doubt, "A collection was dropped or replaced",
        "It is not the collection that the service wrote. A projection is reloaded from its topic, and a view is built again.",
        "Nothing to do. To remove a collection for good, take it out of the pipeline first.";
    INDEX_MISSING = "4007", Warn, "An index was missing",
        "An index that a join needs, or that the pipeline declares, had been dropped. The service creates it again.",
        "Nothing to do. To remove a declared index for good, take it out of the pipeline.";
    DOCUMENT_TOO_LARGE = "6001", Halt, "A view document is over 16 MiB",
        "The root's document has outgrown MongoDB's limit. The message names the view, the root and the embed that takes the most room.",
        "Embed fewer fields or rows, or remove rows at the source. When pausing, projections go on and the next retry heals the view.";
    DOCUMENT_NOT_UNIQUE = "6002", Halt, "A view document breaks a unique index",
        "With the projections caught up, two roots still give the same value.",
        "Change one of the two at the source, or drop the index. When pausing, projections go on and the next retry heals the view.";
    EXPRESSION_FAILED = "6004", Halt, "An expression or aggregate fails on a row",
        "A `where`, a computed field or an aggregate met a value that it cannot work with, such as text in place of a number, or a divisor of zero.",
        "Change the expression, or cast the column under `types`, and deploy; or mend the row at the source, and the next retry heals the view.";
    VIEW_DIFFERS = "6003", Exit, "A view differs from its projections",
        "`verify` found documents that are missing, extra or different, and that no change under way accounts for; or the view was too far behind to tell.",
        "If `status` shows the view as up to date, something else has written to it. Once `--repair` has asked for those documents, `verify` should find nothing.";
}
