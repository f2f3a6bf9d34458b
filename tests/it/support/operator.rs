//! Helpers that act as an operator: they read `status` and the audit trail, and run the runbook's commands.

use std::path::Path;
use std::process::Command;

use bson::{Bson, Document, doc};
use serde_json::Value;

use super::wait::retry;
use super::{Fixture, Outcome, Replica, eventually_equal, repository, run};

impl Fixture {
    /// `status --json`, once the service has registered the pipeline as it is in the file.
    #[track_caller]
    pub fn status(&self) -> Value {
        retry("the pipeline has run", || match self.cli(&["status", "--json"]) {
            outcome if ["has not run", "differs from"].iter().any(|it| outcome.stderr.contains(it)) => {
                Err(outcome.stderr)
            }
            outcome => Ok(outcome.json()),
        })
    }

    /// A topic's entry in `status --json`, by its real name.
    #[track_caller]
    pub fn topic_status(&self, topic: &str) -> Value {
        let status = self.status();
        let found = status["topics"].as_array().unwrap().iter().find(|entry| entry["topic"] == topic);
        found.unwrap_or_else(|| panic!("{topic} is not in {status}")).clone()
    }

    #[track_caller]
    pub fn await_state(&self, topic: &str, state: &str) {
        eventually_equal(&format!("the state of {topic}"), state, || self.topic_status(topic)["state"].take());
    }

    /// Waits until `status` shows a halt with this code, and gives it.
    #[track_caller]
    pub fn await_halt(&self, topic: &str, code: &str) -> Value {
        retry(&format!("{topic} halts with {code}"), || {
            let mut status = self.topic_status(topic);
            if status["halt"]["code"] == code { Ok(status["halt"].take()) } else { Err(status.to_string()) }
        })
    }

    #[track_caller]
    pub fn await_committed(&self, short: &str, partition: i32, offset: i64) {
        eventually_equal("the group's offset", offset, || self.committed(short, partition));
    }

    /// Waits until a view's marker says that it is not up to date, for a reason that mentions `cause`.
    #[track_caller]
    pub fn await_stale(&self, view: &str, cause: &str) {
        retry(&format!("{view} is marked as stale because of {cause}"), || {
            let marker = self.mongo.document("_viewkeeper_views", view);
            let explained = marker["reason"].as_str().is_some_and(|reason| reason.contains(cause));
            if marker["upToDate"] == false && explained { Ok(()) } else { Err(marker.to_string()) }
        });
    }

    pub fn marker(&self, view: &str) -> Value {
        self.mongo.document("_viewkeeper_views", view)
    }

    /// Waits until the view holds everything produced so far, and its marker says that it is up to date.
    #[track_caller]
    pub fn await_up_to_date(&self, view: &str) {
        self.await_fresh(&[view]);
        retry(&format!("{view} is up to date"), || {
            let marker = self.marker(view);
            if marker["upToDate"] == true { Ok(()) } else { Err(marker.to_string()) }
        });
    }

    /// Waits until the marker, `/-/check-up` and `status` all give this code as why the view is not up to date.
    /// Returns the reason.
    #[track_caller]
    pub fn await_doubt(&self, replica: &Replica, view: &str, code: &str) -> String {
        retry(&format!("{view} is not up to date because of {code}"), || {
            let (marker, check_up) = (self.marker(view), replica.get("/-/check-up"));
            if marker["upToDate"] != false || marker["code"] != code || check_up.0 != 503 || !check_up.1.contains(code)
            {
                return Err(format!("{marker} {check_up:?}"));
            }
            let status = self.cli(&["status", "--json"]).json();
            let own = status["views"].as_array().unwrap().iter().find(|entry| entry["view"] == view).unwrap();
            let agrees = own["upToDate"] == false && own["code"] == code;
            if agrees { Ok(marker["reason"].as_str().unwrap().to_owned()) } else { Err(own.to_string()) }
        })
    }

    /// Runs a command that the service suggested, from another folder than the pipeline file's.
    #[track_caller]
    pub fn follow(&self, suggestion: &Value, more: &str) -> Outcome {
        run(self.shell(&format!("{} {more}", suggestion.as_str().unwrap())).current_dir("/"))
    }

    /// The audit trail, oldest first.
    pub fn audit(&self) -> Vec<Document> {
        let mut entries = self.mongo.find("_viewkeeper_audit", doc! {"pipeline": &self.name});
        entries.sort_by_key(|entry| *entry.get_datetime("at").unwrap());
        entries
    }

    /// The audit trail as `action partition from..to`.
    pub fn audit_summary(&self) -> Vec<String> {
        let summary = |entry: Document| {
            let entry = Bson::Document(entry).into_relaxed_extjson();
            format!("{} {} {}..{}", entry["action"].as_str().unwrap(), entry["partition"], entry["from"], entry["to"])
        };
        self.audit().into_iter().map(summary).collect()
    }

    /// Runs a line of docs/runbook.md through the shell, in the folder of `pipeline.yaml`, with the page's variables.
    #[track_caller]
    pub fn runbook(&self, variables: &[(&str, &str)], line: &str) -> Outcome {
        let page = std::fs::read_to_string(repository("docs/runbook.md")).unwrap();
        assert!(page.lines().any(|written| written == line), "docs/runbook.md does not say: {line}");
        run(self.shell(line).envs(variables.iter().copied()))
    }

    fn shell(&self, line: &str) -> Command {
        let binaries = Path::new(env!("CARGO_BIN_EXE_viewkeeper")).parent().unwrap();
        // Kafka's distribution has these tools as scripts; the local stack has them behind scripts/kafka.
        let define = |tool| format!(r#"kafka-{tool}.sh() {{ shift 2; "$KAFKA" {tool} "$@"; }};"#);
        let kafka = ["consumer-groups", "configs"].map(define).concat();
        let mut shell = Command::new("bash");
        shell.args(["-euo", "pipefail", "-c", &format!("{kafka}\n{line}")]);
        shell.current_dir(self.pipeline_file().parent().unwrap());
        shell.env_clear().envs(["HOME", "XDG_CACHE_HOME"].map(|name| (name, std::env::var(name).unwrap_or_default())));
        shell.env("PATH", format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap()));
        shell.env("KAFKA", repository("scripts/kafka")).env("GROUP", &self.name).envs(self.env.iter().cloned());
        shell
    }
}
