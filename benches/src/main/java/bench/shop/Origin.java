package bench.shop;

/**
 * What a record says about where its change comes from.
 *
 * @param sequence JSON, or null
 * @param transaction JSON, or null
 */
record Origin(long time, String snapshot, String sequence, int xid, long lsn, String transaction) {
    /** A JSON array inside a JSON string: the LSN of the commit before, if there is one, and the change's own. */
    static String sequence(Long lastCommit, long lsn) {
        return "\"[" + (lastCommit == null ? "null" : "\\\"" + lastCommit + "\\\"") + ",\\\"" + lsn + "\\\"]\"";
    }
}
