//! A private PostgreSQL, and Debezium on a standalone Kafka Connect worker.

use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::support::{Fixture, Process, eventually, example, free_port, run_with_input, script, tail, tool};

pub struct Postgres {
    pub port: u16,
    bin: PathBuf,
    server: Process,
    folder: TempDir,
}

impl Postgres {
    pub fn start() -> Self {
        let (folder, port) = (TempDir::with_prefix("viewkeeper-postgres-").unwrap(), free_port());
        let (bin, log) = (tool("postgres"), folder.path().join("log"));
        let mut server =
            Process::spawn(script("server").arg("postgres").arg(folder.path()).arg(port.to_string()), &log);
        eventually("PostgreSQL has started", || {
            assert_eq!(server.status(), None, "{}", tail(&log));
            tail(&log).contains("ready to accept connections")
        });
        let postgres = Self { port, bin, server, folder };
        postgres.sql(&example("sources.md", "sql"));
        postgres
    }

    /// The `PATH` and the URL that `psql` needs.
    pub fn client(&self) -> (String, String) {
        let path = format!("{}:{}", self.bin.display(), std::env::var("PATH").unwrap());
        (path, format!("postgresql://postgres@127.0.0.1:{}/postgres", self.port))
    }

    /// Runs a script, and gives what it printed.
    #[track_caller]
    pub fn sql(&self, script: &str) -> String {
        let mut psql = Command::new(self.bin.join("psql"));
        psql.args([
            "-XqAt",
            "-v",
            "ON_ERROR_STOP=1",
            "-h",
            "127.0.0.1",
            "-U",
            "postgres",
            "-p",
            &self.port.to_string(),
        ]);
        run_with_input(psql.env_clear().env("PGCLIENTENCODING", "UTF8").current_dir(&self.folder), script.as_bytes())
            .success()
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // Unlike a kill, this ends its children and frees its shared memory.
        if self.server.status().is_none() {
            self.server.signal("QUIT");
            self.server.wait();
        }
    }
}

/// Dropping it is a crash: the next one resumes from the last offset that this one flushed.
pub struct Connect {
    worker: Process,
    log: PathBuf,
}

impl Connect {
    /// The connector's settings are the manual's, but for where the database is and what the topics are called.
    pub fn start(fixture: &Fixture, postgres: &Postgres) -> Self {
        // An install must not count against the deadline for starting.
        tool("connect");
        let ours = format!("database.user=postgres\ntopic.prefix={}\n", fixture.name);
        let connector = fixture.write("given.properties", example("sources.md", "properties") + &ours);
        let log = connector.with_file_name("connect.log");
        let mut worker = script("server");
        worker.arg("debezium").arg(log.parent().unwrap()).arg(free_port().to_string());
        worker.arg(&fixture.kafka.brokers).arg(postgres.port.to_string()).arg(connector);
        let mut connect = Self { worker: Process::spawn(&mut worker, &log), log };
        eventually("Debezium streams", || {
            connect.assert_running();
            postgres.sql("SELECT count(*) FROM pg_stat_replication WHERE state IN ('catchup', 'streaming')").trim()
                == "1"
        });
        connect
    }

    fn assert_running(&mut self) {
        let failed = std::fs::read_to_string(&self.log).unwrap_or_default().contains("unrecoverable exception");
        assert!(self.worker.status().is_none() && !failed, "Kafka Connect failed:\n{}", tail(&self.log));
    }
}
