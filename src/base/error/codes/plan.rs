//! Codes (E001x) with which `plan` ends.

codes! {
    PLAN_FAILS = "0010", Exit, "The changed pipeline would not work",
    "`plan` found that the service would refuse the pipeline, that a record or a document would fail, or that a projection would be incomplete. Nothing was changed.",
    "The plan names each cause with its own code. Change the pipeline, or fix the rows in the source database, and run `plan` again.";

    PLAN_TOO_LARGE = "0011", Exit, "A change is too large to rehearse",
    "`plan` keeps reloaded projections, totals, views that other views read and the values of unique indexes in memory, and these need more than `--max-memory`. The plan lists what it did not check.",
    "Raise `--max-memory`, or plan a part of the change at a time. `--outline` lists the changes without reading any row.";

    PLAN_STALLED = "0012", Exit, "A rehearsal does not advance",
    "`plan` read a topic into memory, and for a minute no record could be applied. A record may be waiting for an open Kafka transaction, or for a connector that has stopped.",
    "Check the connector and any open transaction on the topic, and run `plan` again.";
}
