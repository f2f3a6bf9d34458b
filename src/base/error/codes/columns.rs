//! Codes of the checks against the column catalogue (E503x, E6005), and the warnings (W).

codes! {
    COLUMN_GONE = "5030", Halt, "A column that the pipeline names is gone",
        "The table's rows used to have the column, but no longer do. It was renamed or dropped, or it is a generated column, which PostgreSQL sends only in a snapshot.",
        "After a rename, add `aliases: {NEW_NAME: [OLD_NAME]}` to the projection and use the new name. If updates omit unchanged columns, set `updates: partial`. Otherwise, remove the column from the pipeline.";
    COLUMN_MISSPELT = "5031", Halt, "A column's name is misspelt, or is a path",
        "The pipeline names a column that no row has, but the rows have a column whose name differs only in case. Or the name is a path inside a column, where a whole column is needed.",
        "Write the name exactly as it appears in the records. Names are case-sensitive. For a path, do as the message says.";
    KEY_RETYPED = "5032", Halt, "A key column has changed its type",
        "The same row would have different keys before and after the change, so an update would add a second row and a delete would miss the row.",
        "Add a cast to `types` that makes a row's old and new keys equal, as the message says. The service then reloads the projection.";
    OMITTED_RENAMED = "5033", Halt, "An omitted column may be misspelt or renamed",
        "`omit` names a column that the table lacks, and the table has one with a similar name. Or an omitted or masked column has left its table, and a new column has taken its position. That other column's values would be stored or shown.",
        "Fix the name. After a rename, use the new name in `omit` and `computed`, and add `aliases: {NEW_NAME: [OLD_NAME]}`. If the columns are unrelated, remove the old name from the pipeline.";
    TYPES_CONFLICT = "6005", Halt, "A join, comparison or sort cannot work on its columns' types",
        "Values of different types are never equal and have no useful order, so the view would be wrong. The message names both sides.",
        "Change the projection's `types` or the view, as the message says, and deploy. `resume` does not help.";
}

pub(super) mod warnings {
    codes! { "W":
        COLUMN_UNSEEN = "5001", Warn, "No row has a column that the pipeline names",
            "The pipeline names a column that no record has had, so the column counts as null. It may be misspelt, or not yet added to the table.",
            "Fix the name. The warning clears when a record has the column.";
        COLUMN_STOPPED = "5002", Warn, "A column has stopped arriving",
            "Earlier rows of the table had the column, but a later row does not. Each row loses the column when it next changes, and unchanged rows keep their old values.",
            "If the column was dropped, take a snapshot. If it was renamed, add `aliases`. If updates omit unchanged columns, set `updates: partial`. If PostgreSQL generates it, leave it out with `columns` and compute it in the view.";
        VALUE_NULLED = "5003", Warn, "A large value may have been sent as null",
            "For some types, such as vector and float8[], Debezium sends null when an update leaves a large (TOAST) value unchanged. No consumer can tell that from a real NULL, so the service stored null.",
            "Set REPLICA IDENTITY FULL on the table, then take a snapshot.";
        DEFAULT_MISSED = "5004", Warn, "A column was added with a default",
            "ADD COLUMN ... DEFAULT gives every row of the table that value, but sends no records. The projection's older rows lack the column, so it counts as null in them.",
            "Take a snapshot of the table.";
        TYPES_MAY_CONFLICT = "6001", Warn, "A key, join, comparison or sort may not work on its columns' types",
            "Values of different types are never equal, and nor are strings with different padding. Such data can be valid, as in a schemaless source or a JSON column.",
            "If the values are meant to match, add the cast that the message names to the projection's `types`.";
        ORDER_UNSURE = "6002", Warn, "A column's order may not be the source's",
            "The view sorts by text that looks like numbers, or by an enum with a value that its schema does not list.",
            "Cast the column to `decimal`, or to `string` to sort it as text. For an enum, restart the connector.";
    }
}
