//! A private PostgreSQL, and Debezium on a standalone Kafka Connect worker.

use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::support::{Fixture, Process, eventually, example, free_port, run, run_with_input, script, tail, tool};

const NOBODY: u32 = 65534;

pub struct Postgres {
    pub port: u16,
    bin: PathBuf,
    server: Process,
    folder: TempDir,
}

impl Postgres {
    pub fn start() -> Self {
        let (folder, port) = (TempDir::with_prefix("viewkeeper-postgres-").unwrap(), free_port());
        let mut bin = tool("postgres");
        // PostgreSQL refuses to run as root, and nobody else may enter root's cache folder. A second install only
        // links the packages that the first one downloaded.
        let as_root = folder.path().metadata().unwrap().uid() == 0;
        if as_root {
            bin = run(script("tool").arg("postgres").env("XDG_CACHE_HOME", folder.path())).success().trim_end().into();
            chown(&folder, Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let command = |name: &str, arguments: &str| {
            let mut command = Command::new(bin.join(name));
            command.args(arguments.split(' ')).env_clear().current_dir(&folder);
            if as_root {
                command.uid(NOBODY).gid(NOBODY);
            }
            command
        };
        run(&mut command("initdb", "-D data --username=postgres --auth=trust --encoding=UTF8 --locale=C --no-sync"))
            .success();
        let settings = "--listen_addresses=127.0.0.1 --unix_socket_directories= --wal_level=logical --fsync=off";
        let log = folder.path().join("log");
        let mut server = Process::spawn(&mut command("postgres", &format!("-D data -p {port} {settings}")), &log);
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
        let (name, brokers, port) = (&fixture.name, &fixture.kafka.brokers, postgres.port);
        let connector = example("sources.md", "properties")
            + &format!(
                "database.hostname=127.0.0.1\ndatabase.port={port}\ndatabase.user=postgres\ndatabase.password=none\n\
                 database.dbname=postgres\ntopic.prefix={name}\ntopic.creation.default.replication.factor=1\n"
            );
        let connector = fixture.write("connector.properties", connector);
        let log = connector.with_file_name("connect.log");
        let worker = format!(
            "bootstrap.servers={brokers}\nlisteners=http://127.0.0.1:{}\nplugin.discovery=service_load\n\
             key.converter=org.apache.kafka.connect.json.JsonConverter\n\
             value.converter=org.apache.kafka.connect.json.JsonConverter\n\
             offset.storage.file.filename={}\noffset.flush.interval.ms=3000\n",
            free_port(),
            log.with_file_name("offsets").display(),
        );
        let mut java = Command::new(super::java());
        java.args([
            "-Xmx512m",
            "-XX:+UseSerialGC",
            "-XX:TieredStopAtLevel=1",
            "-XX:-UsePerfData",
            "-Duser.timezone=GMT",
            "-cp",
        ]);
        java.arg(tool("connect").join("*")).arg("org.apache.kafka.connect.cli.ConnectStandalone");
        java.arg(fixture.write("worker.properties", worker)).arg(connector).current_dir(log.parent().unwrap());
        let mut connect = Self { worker: Process::spawn(&mut java, &log), log };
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
