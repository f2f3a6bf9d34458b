//! Codes (E502x) for different source rows that map to the same projection key.

codes! {
    KEY_COLLISION = "5020", Halt, "Two rows have one key",
        "Records with different keys, or from different tables, land on one live row of the projection.",
        "Give the projection a `key` that tells the rows apart, under a new name; shards with no such column need a projection each. If one row should not exist, delete it at the source.";
    KEY_SHIFT_UNCLEAR = "5021", Halt, "A change may be about either of two rows",
        "A transaction moved a row onto a key that another row had yet to leave, and the key's next record does not carry the old values that tell the two apart.",
        "Have the source send whole old rows: REPLICA IDENTITY FULL on PostgreSQL, uncompressed updates and deletes in GoldenGate. Supply this record's `before` with `resume --replace-value`.";
    DELETE_UNCLAIMED = "5022", Doubt, "A delete names another table than its row",
        "A table deleted a row that it was never seen to have, while another table's row has that key. That row was kept, which is wrong if the table has only been renamed.",
        "If the tables are two, run `accept`. If it is one, take a snapshot under the new name.";
    TRUNCATE_UNCLEAR = "5023", Halt, "A truncate meets rows of an unknown table",
        "The projection has several tables, and rows that an earlier release stored without their table's name.",
        "Run `reload`, which stores the names. If the topic no longer holds every row, pass the truncate with `offsets reset`, take a snapshot and run `prune`.";
}
