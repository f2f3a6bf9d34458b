//! Real MySQL, set up as docs/sources.md says, with MySQL's own queries as the right answer.

mod shop;
mod types;

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use super::connect::{PASSWORD, Source, manual};
use crate::support::{Fixture, Process, eventually, free_port, run_with_input, script, tail, tool};

pub struct MySql {
    port: u16,
    client: PathBuf,
    // Declared before the folder, so that it dies before its files go.
    _server: Process,
    _folder: TempDir,
}

impl MySql {
    pub fn start() -> Self {
        let (folder, port) = (TempDir::with_prefix("viewkeeper-mysql-").unwrap(), free_port());
        let (client, log) = (tool("mysql").join("mysql"), folder.path().join("log"));
        let mut command = script("server");
        command.arg("mysql").arg(folder.path()).arg(port.to_string());
        command
            .args(manual::<Self>("ini")[0].lines().filter(|line| !line.starts_with('#')).map(|it| format!("--{it}")));
        // Not the connector's zone, so that a time which is read in the wrong zone shows.
        let mut server = Process::spawn(command.arg("--default-time-zone=+05:30"), &log);
        eventually("MySQL has started", || {
            assert_eq!(server.status(), None, "{}", tail(&log));
            tail(&log).contains("ready for connections")
        });
        let mysql = Self { port, client, _server: server, _folder: folder };
        mysql.run(&format!("CREATE DATABASE shop;\n{}", manual::<Self>("sql")[0]));
        mysql
    }

    #[track_caller]
    fn run(&self, script: &str) -> String {
        let mut client = Command::new(&self.client);
        client.args(["--no-defaults", "--no-login-paths", "--batch", "--raw", "--skip-column-names"]);
        client.args(["--default-character-set=utf8mb4", "--user=root", "--host=127.0.0.1"]);
        run_with_input(client.arg(format!("--port={}", self.port)).env_clear(), script.as_bytes()).success()
    }

    /// Runs a script in the database `shop`, and gives what it printed.
    #[track_caller]
    pub fn sql(&self, script: &str) -> String {
        self.run(&format!("USE shop;\nSET time_zone = '+00:00', group_concat_max_len = 16777216;\n{script}"))
    }
}

impl Source for MySql {
    const SECTION: &str = "MySQL";
    const TOOL: &str = "dbz-mysql";

    fn address(&self, fixture: &Fixture) -> String {
        let (port, brokers, history) = (self.port, &fixture.kafka.brokers, fixture.topic("history"));
        format!(
            "database.hostname=127.0.0.1\ndatabase.port={port}\ndatabase.password={PASSWORD}\n\
             schema.history.internal.kafka.bootstrap.servers={brokers}\nschema.history.internal.kafka.topic={history}"
        )
    }

    fn is_streaming(&self, log: &str) -> bool {
        log.contains("Connected to binlog")
    }

    fn signal(&self, data: &Value) {
        self.sql(&format!("INSERT INTO debezium_signal VALUES (uuid(), 'execute-snapshot', '{data}')"));
    }
}
