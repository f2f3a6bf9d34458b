//! Debezium on a standalone Kafka Connect worker, with the connector settings of docs/sources.md.

use std::cell::RefCell;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::support::{
    Fixture, Process, code_blocks, eventually, eventually_some, free_port, repository, script, tail, tool,
};

/// What the manual's set-up has in place of the connector's password.
pub const PASSWORD: &str = "PASSWORD";

/// A database that Debezium can read.
pub trait Source {
    /// Its heading in docs/sources.md.
    const SECTION: &str;
    /// Its connector in scripts/tools.txt.
    const TOOL: &str;

    /// The lines that replace the manual's addresses and password.
    fn address(&self, fixture: &Fixture) -> String;

    /// Whether the connector with this log has finished its snapshot and follows the changes.
    fn is_streaming(&self, log: &str) -> bool;

    /// Inserts an `execute-snapshot` signal.
    fn signal(&self, data: &Value);
}

/// The blocks of this language in the source's section of the manual.
pub fn manual<S: Source>(language: &str) -> Vec<String> {
    let page = std::fs::read_to_string(repository("docs/sources.md")).unwrap();
    let (_, section) = page.split_once(&format!("\n### {}\n", S::SECTION)).unwrap();
    let (section, _) = section.split_once("\n##").unwrap();
    code_blocks(section, language)
}

/// The file in which a worker keeps its connector's place in the source.
pub struct Offsets(Vec<u8>);

/// Dropping it is a crash: the next one resumes from the last offset that this one flushed.
pub struct Connect {
    worker: RefCell<Process>,
    folder: PathBuf,
}

impl Connect {
    /// The connector's settings are the manual's, but for where the database is and what the topics are called.
    pub fn start<S: Source>(fixture: &Fixture, source: &S) -> Self {
        Self::start_with(fixture, source, &[])
    }

    /// With further settings of the connector, each as `name=value`.
    pub fn start_with<S: Source>(fixture: &Fixture, source: &S, settings: &[&str]) -> Self {
        // An install must not count against the deadline for starting.
        tool(S::TOOL);
        let connector = fixture.write("given.properties", &manual::<S>("properties")[0]);
        let folder = connector.parent().unwrap().to_owned();
        let mut worker = script("server");
        worker.arg("debezium").arg(&folder).arg(free_port().to_string()).arg(&fixture.kafka.brokers);
        worker.arg(S::TOOL).arg(connector).args(source.address(fixture).lines());
        // The tables are small, and an incremental snapshot must still take several chunks.
        worker.arg(format!("topic.prefix={}", fixture.name)).arg("incremental.snapshot.chunk.size=16").args(settings);
        let connect = Self { worker: Process::spawn(&mut worker, &folder.join("connect.log")).into(), folder };
        eventually("Debezium streams", || source.is_streaming(&connect.log()));
        connect
    }

    fn read_log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.folder.join("connect.log")).unwrap()).into_owned()
    }

    /// The log of a worker that must still be at work.
    fn log(&self) -> String {
        let log = self.read_log();
        let is_running = self.worker.borrow_mut().status().is_none();
        assert!(is_running && !log.contains("unrecoverable exception"), "Kafka Connect failed");
        log
    }

    /// Signals an incremental snapshot, and calls `meanwhile` again and again until the connector has read every table.
    pub fn snapshot_incrementally(&self, source: &impl Source, tables: &[&str], mut meanwhile: impl FnMut()) {
        let is_end = |line: &&str| line.contains("incremental snapshotting of") && line.contains(" finished");
        let finished = || self.log().lines().filter(is_end).count();
        let before = finished();
        source.signal(&json!({"type": "incremental", "data-collections": tables}));
        eventually("the incremental snapshot has ended", || {
            meanwhile();
            finished() >= before + tables.len()
        });
    }

    /// Calls `meanwhile` again and again until the worker has flushed an offset that `is_wanted` accepts.
    pub fn await_offsets(&self, is_wanted: impl Fn(&Value) -> bool, mut meanwhile: impl FnMut()) -> Offsets {
        eventually_some("Kafka Connect has flushed its offsets", || {
            meanwhile();
            self.log();
            self.offsets().filter(|(offset, _)| is_wanted(offset)).map(|(_, file)| file)
        })
    }

    fn offsets(&self) -> Option<(Value, Offsets)> {
        // A serialised Java map with one entry, whose value is JSON. A file that is being written lacks the last `x`.
        let file = std::fs::read(self.folder.join("offsets")).ok()?;
        let entry = file.strip_suffix(b"x")?;
        let offset = (0..entry.len()).find_map(|start| {
            serde_json::from_slice::<Value>(&entry[start..]).ok().filter(|offset| offset.is_object())
        })?;
        Some((offset, Offsets(file)))
    }

    /// Waits until the connector has failed with this exception, and kills its worker. Gives the offsets that it left.
    pub fn await_failure(self, exception: &str) -> Offsets {
        eventually(&format!("the connector fails with {exception}"), || {
            // Connect flushes the task's offsets before it logs this.
            self.read_log().split_once("unrecoverable exception").is_some_and(|(_, cause)| cause.contains(exception))
        });
        eventually_some("the offsets are whole", || self.offsets()).1
    }

    /// `kill -9` of a worker that has flushed nothing since `offsets`, as under a long `offset.flush.interval.ms`.
    /// The next worker sends every later change again.
    pub fn crash_back_to(self, offsets: &Offsets) {
        self.log();
        let file = self.folder.join("offsets");
        drop(self);
        std::fs::write(file, &offsets.0).unwrap();
    }
}

impl Drop for Connect {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- Kafka Connect logged:\n{}", tail(&self.folder.join("connect.log")));
        }
    }
}
