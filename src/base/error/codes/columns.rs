//! Codes of the checks against the column catalogue (E503x, E6005), and the warnings (W).

codes! {
    COLUMN_GONE = "5030", Halt, "A column that the pipeline names is gone",
        "The table's rows had the column and no longer have it: it was renamed or dropped, or it is a generated column, which PostgreSQL sends only in a snapshot.",
        "After a rename, add `aliases: {NEW_NAME: [OLD_NAME]}` to the projection and use the new name. If updates leave out unchanged columns, set `updates: partial`. Otherwise stop naming the column.";
    COLUMN_MISSPELT = "5031", Halt, "A column's name differs only in case",
        "The pipeline names a column that no row has, while the rows have one with the same letters in another case.",
        "Write the name as the records have it. Names are case-sensitive.";
    KEY_RETYPED = "5032", Halt, "A key column has changed its type",
        "The same row would have one key before the change and another after it, so an update would add a row and a delete would miss.",
        "Give the column a cast under `types` that makes a row's old key and its new one equal, as the message says. The projection is then reloaded.";
    TYPES_CLASH = "6005", Halt, "A join, comparison or sort cannot work on its columns' types",
        "Values of different types are never equal and have no useful order, so the view would be wrong. The message names both sides.",
        "Add the cast that the message names to the projection's `types`, or change the view, and deploy.";
}

pub(super) mod warnings {
    codes! { "W":
        NAME_UNSEEN = "5001", Warn, "A name is in no row",
            "The pipeline names a column that no record has had, so it counts as null. It may be misspelt, or not added to the table yet.",
            "Correct the name. The warning ends when a record has the column.";
        COLUMN_STOPPED = "5002", Warn, "A column has stopped arriving",
            "Earlier rows of the table had the column and a later one does not. Rows lose it as they change, and the others keep their old values.",
            "If it was dropped, take a snapshot. If it was renamed, add `aliases`. If updates leave out unchanged columns, set `updates: partial`. If PostgreSQL generates it, leave it out with `columns` and compute it in the view.";
        VALUE_NULLED = "5003", Warn, "A large value may have been sent as null",
            "For some types, such as vector and float8[], Debezium sends null when an update leaves a large (TOASTed) value unchanged. No consumer can tell that from a real NULL, so null was stored.",
            "Give the table REPLICA IDENTITY FULL, then take a snapshot.";
        DEFAULT_MISSED = "5004", Warn, "A column was added with a default",
            "ADD COLUMN ... DEFAULT gives every row of the table that value, but sends no record. Here the older rows lack the column, which counts as null.",
            "Take a snapshot of the table.";
        TYPES_MAY_CLASH = "6001", Warn, "A key, join, comparison or sort may not work on its columns' types",
            "Values of different types are never equal, nor are texts that are padded differently. Such data can be valid, as in a schemaless source or a JSON column.",
            "If the values are meant to match, add the cast that the message names to the projection's `types`.";
        ORDER_UNSURE = "6002", Warn, "A column's order may not be the source's",
            "The view orders by text that looks like numbers, or by an enum with a value that its schema does not list.",
            "Give the column the cast `decimal`, or `string` to order it as text. For an enum, restart the connector.";
    }
}
