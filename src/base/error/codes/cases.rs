//! Codes for `record` and `test`, with which users test their own pipelines.

codes! {
    RECORDING_INCOMPLETE = "0015", Exit, "The topics cannot be recorded whole",
        "A topic does not exist, matches two projections, or was trimmed or recreated while `record` read it. If records were already printed, the last line marks the output as incomplete, and `preview` and `test` reject it.",
        "Run `record` again. For a topic that does not exist, check KAFKA_BROKERS, or choose other topics with --topic or --view.";
    CANNOT_HIDE = "0016", Exit, "A recording could show a hidden column",
        "`record` leaves out the values of the columns that the pipeline omits or masks. It cannot do so for a record that the pipeline cannot read, for a column that is joined to a key, or when the rows lack a column that is to be hidden, which may then have another name.",
        "Fix the pipeline or the column's name, or add the option that the message gives, and run `record` again. --skip TOPIC:PARTITION:OFFSET leaves one record out, and shows nothing of it.";
    CASE_INVALID = "0017", Exit, "A test case is invalid",
        "A folder holds no cases, or a case has no events for the pipeline, asserts nothing, has a file that is not known, or expects documents of a view that the pipeline does not have.",
        "Fix what the message names. docs/pipeline-tests.md describes a case's files.";
    CASES_FAILED = "0018", Exit, "A test case failed",
        "The documents, the halt or the warnings that a case's events give are not those that the case expects, or the case is invalid.",
        "The output says what differs. If the new documents are right, `test --update` writes them.";
}
