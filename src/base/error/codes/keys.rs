//! Codes (E502x) for different source rows that map to the same projection key.

codes! {
    KEY_COLLISION = "5020", Halt, "Two rows have one key",
        "Records with different record keys, or from different tables, map to the same live row of the projection.",
        "Give the projection a new name and a `key` that tells the rows apart. If shards have no such column, give each shard its own projection. If one of the rows should not exist, delete it in the source database.";
    KEY_SHIFT_UNCLEAR = "5021", Halt, "A change may be about either of two rows",
        "A transaction moved a row onto a key that another row still had. The key's next record lacks the old values that would show which of the two rows it changes.",
        "Make the source send whole old rows: REPLICA IDENTITY FULL on PostgreSQL, or uncompressed updates and deletes in GoldenGate. Supply this record's `before` with `resume --replace-value`.";
    DELETE_FROM_OTHER_TABLE = "5022", NotUpToDate, "A delete and its row come from different tables",
        "One table deleted a key that it was never seen to have, and the stored row with that key came from another table. The service kept the row, which is wrong if the table was only renamed.",
        "If these really are two tables, run `accept`. If one table was renamed, take a snapshot under the new name.";
    TRUNCATE_UNCLEAR = "5023", Halt, "A truncate cannot tell which rows are its table's",
        "The projection has rows from several tables, and an earlier release stored some rows without their table's name.",
        "Run `reload`, which stores the table names. If the topic no longer holds every row, skip the truncate with `offsets reset`, take a snapshot and run `prune`.";
}
