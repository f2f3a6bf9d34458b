//! `test` on folders of cases, with no servers.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Outcome, code_blocks, repository, run, viewkeeper};

const PIPELINE: &str = "{apiVersion: viewkeeper.dev/v1alpha1, kind: Pipeline, metadata: {name: p}, spec: {
    projections: [{name: item, topic: item, key: [id], format: basic, types: {price: decimal, day: date}}],
    views: [{name: page, from: item, timestamps: true}, {name: cheap, from: item, where: price < 1, fields: []}]}}";
const EVENTS: &str = r#"{"topic": "item", "value": {"id": 1, "price": "4.50", "day": "1960-01-02", "weight": 2.0}}
{"topic": "item", "value": {"id": 2, "price": "3.00", "day": null, "weight": 0.5, "name": "Café"}}"#;
const BAD_EVENT: &str = r#"{"topic": "item", "value": {"id": 1, "price": "free"}}"#;

struct Project(TempDir);

impl Project {
    /// With these files in the case `cases/one`.
    fn with(files: &[(&str, &str)]) -> Self {
        let project = Self(TempDir::new().unwrap());
        std::fs::write(project.0.path().join("pipeline.yaml"), PIPELINE).unwrap();
        std::fs::create_dir_all(project.0.path().join("cases/one")).unwrap();
        files.iter().for_each(|(name, text)| project.write(name, text));
        project
    }

    fn write(&self, name: &str, text: &str) {
        let file = self.0.path().join("cases/one").join(name);
        std::fs::create_dir_all(file.parent().unwrap()).unwrap();
        std::fs::write(file, text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.0.path().join("cases/one").join(name)).unwrap()
    }

    fn test(&self, more: &[&str]) -> Outcome {
        run(viewkeeper().args(["test", "-f", "pipeline.yaml", "cases"]).args(more).current_dir(&self.0))
    }

    #[track_caller]
    fn fails(&self, more: &[&str], why: &str) {
        let outcome = self.test(more);
        assert!(
            outcome.code == Some(1) && format!("{}{}", outcome.stdout, outcome.stderr).contains(why),
            "{outcome:#?}"
        );
    }
}

#[test]
fn the_shops_cases_pass_and_a_changed_view_fails_as_the_manual_shows() {
    let test = |pipeline: &std::path::Path| {
        run(viewkeeper().args(["test", "cases", "-f"]).arg(pipeline).current_dir(repository("examples/shop")))
    };
    let page = std::fs::read_to_string(repository("docs/pipeline-tests.md")).unwrap();
    let (shown, pipeline) = (code_blocks(&page, "text"), repository("examples/shop/pipeline.yaml"));
    assert_eq!(test(&pipeline).success(), shown[0]);
    let changed = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&changed, std::fs::read_to_string(pipeline).unwrap().replace("[id, status]", "[id]")).unwrap();
    let outcome = test(changed.path());
    assert_eq!(outcome.stdout, shown[1]);
    outcome.failure("FD_RTVU_E0018");
}

#[test]
fn update_writes_documents_that_pass_however_they_are_saved() {
    let project = Project::with(&[("events.jsonl", EVENTS), ("README.md", "Notes"), (".DS_Store", "")]);
    project.fails(&[], "asserts nothing");
    assert!(project.test(&["--update"]).success().contains("wrote 2 documents"));
    let written = project.read("expected/page.json");
    let documents: Vec<Value> = serde_json::from_str(&written).unwrap();
    let (price, time) = (json!({"$numberDecimal": "4.50"}), json!("<time>"));
    assert_eq!((&documents[0]["price"], &documents[0]["updatedAt"]), (&price, &time));
    assert_eq!(project.read("expected/cheap.json"), "[]\n");

    let backwards = |document: &Value| Value::Object(document.as_object().unwrap().clone().into_iter().rev().collect());
    let mut preview = viewkeeper();
    preview.args(["preview", "-f", "pipeline.yaml", "--view", "page", "--events", "cases/one/events.jsonl"]);
    for saved in [
        format!("\u{feff}// Checked\r\n{}", written.replace('\n', "\r\n")),
        documents.iter().rev().map(|document| format!("{}\n", backwards(document))).collect(),
        written.replace("2.0", "2").replace("é", "\\u00e9").replace("\"id\": 1", "\"id\": {\"$numberLong\": \"1\"}"),
        written
            .replace("\"$numberLong\": \"-315532800000\"", "@")
            .replace(' ', "")
            .replace("{\n@\n}", "\"1960-01-02T00:00:00Z\""),
        run(preview.current_dir(&project.0)).success(),
    ] {
        project.write("expected/page.json", &saved);
        assert_eq!(project.test(&["--update"]).success(), "ok      cases/one\n1 case passed, 0 updated\n");
        assert_eq!(project.read("expected/page.json"), saved);
    }
    for (old, new, why) in [
        ("4.50", "4.5", r#"price: expected {"$numberDecimal":"4.5"}"#),
        ("0.5", "\"0.5\"", r#"weight: expected "0.5", got 0.5"#),
        ("createdAt", "madeAt", "createdAt: unexpected"),
        ("\"_id\": 2", "\"_id\": 3", "_id 3 is missing"),
        ("\"_id\": 2,", "", "no `_id`"),
    ] {
        project.write("expected/page.json", &written.replace(old, new));
        project.fails(&[], why);
    }
    project.write("expected/item.jsonl", "");
    project.test(&["--update"]).success();
    assert_eq!((project.read("expected/page.json"), project.read("expected/item.jsonl").lines().count()), (written, 2));
    project.test(&[]).success();
}

#[test]
fn a_halt_or_a_warning_passes_only_if_the_case_expects_it() {
    let project = Project::with(&[("events.jsonl", BAD_EVENT)]);
    project.fails(&["--update"], "the pipeline halts: line 1, topic item");
    let halt = project.test(&["--update"]).stdout;
    let code = &halt[halt.find("FD_RTVU_").unwrap()..][..13];
    project.write("case.yaml", &format!("\u{feff}halt: {code}\r\nmessage: line 1\r\n"));
    project.test(&[]).success();
    project.write("events.jsonl", &format!("{EVENTS}\n{BAD_EVENT}"));
    project.fails(&[], "expected a halt that says \"line 1\"");
    project.write("case.yaml", "halt: E5030");
    project.fails(&["--update"], "expected a halt with FD_RTVU_E5030, but got");
    project.write("events.jsonl", EVENTS);
    project.fails(&["--update"], "but every record was applied");

    project.write("case.yaml", "warnings: [W5001]");
    project.fails(&[], "expected the warning FD_RTVU_W5001");
    project.write("events.jsonl", r#"{"topic": "item", "value": {"id": 1, "price": "2"}}"#);
    project.test(&[]).success();
    project.write("case.yaml", "# Nothing");
    project.fails(&["--update"], "unexpected warning FD_RTVU_W5001");
}

#[test]
fn what_asserts_nothing_never_passes() {
    let (events, none) = (("events.jsonl", EVENTS), ("expected/cheap.json", "[]"));
    Project::with(&[events, none]).test(&[]).success();
    Project::with(&[events, ("expected/cheap.json", "")]).fails(&[], "the file is empty");
    for (files, why) in [
        (&[][..], "holds no cases"),
        (&[("event.jsonl", EVENTS)], "holds no cases"),
        (&[events, none, ("../two/notes.md", "")], "two holds no cases"),
        (&[none], "has no events.jsonl"),
        (&[("events.jsonl", ""), none], "it is empty"),
        (&[("events.jsonl", r#"{"topic": "itme", "value": null}"#), none], "it has itme"),
        (&[events, ("events.json", EVENTS), none], "keep only one"),
        (&[events, none, ("expected/pgae.json", "[]")], "did you mean \"page\"?"),
        (&[events, none, ("expected/page.yaml", "[]")], "name the file VIEW.json"),
        (&[events, none, ("expected/cheap.jsonl", "[]")], "keep one"),
        (&[events, none, ("expect/page.json", "[]")], "but not \"expect\""),
        (&[events, none, ("case.yaml", "halts: E5030")], "unknown field `halts`"),
        (&[events, none, ("case.yaml", "halt: E5030")], "cannot expect documents"),
        (&[events, none, ("case.yaml", "message: x")], "needs `halt`"),
        (&[events, ("case.yaml", "warnings: [E5030]")], "not the code of a warning"),
        (&[("events.jsonl", "{"), ("case.yaml", "halt: E0001")], "not the code of a halt"),
        (&[("events.jsonl", "{"), ("case.yaml", "halt: E5030")], "not valid JSON"),
    ] {
        Project::with(files).fails(&["--update"], why);
    }
}
