//! One running `viewkeeper` process, seen as an operator sees it: logs, routes, metrics and signals.

use std::cell::RefCell;
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use reqwest::blocking::Client;
use serde_json::Value;
use tempfile::NamedTempFile;

use super::command::{Process, tail};
use super::{eventually, eventually_some, free_port};

/// Ended when dropped. If the test is failing, the end of its log is shown.
pub struct Replica {
    pub port: u16,
    process: RefCell<Process>,
    log: NamedTempFile,
}

impl Replica {
    /// Starts a command that serves HTTP, on a free loopback port.
    pub fn spawn(command: &mut Command) -> Self {
        let (port, log) = (free_port(), NamedTempFile::new().unwrap());
        command.env("HTTP_HOST", "127.0.0.1").env("HTTP_PORT", port.to_string());
        Self { port, process: Process::spawn(command, log.path()).into(), log }
    }

    pub fn pid(&self) -> u32 {
        self.process.borrow().id()
    }

    pub fn is_running(&self) -> bool {
        self.process.borrow_mut().status().is_none()
    }

    /// Sends `TERM`, `STOP`, `CONT` or the like.
    #[track_caller]
    pub fn signal(&self, name: &str) {
        self.process.borrow_mut().signal(name);
    }

    /// Waits for the process to end. `None` when a signal ended it.
    #[track_caller]
    pub fn exit_code(&self) -> Option<i32> {
        self.process.borrow_mut().wait().expect("the replica did not exit").code()
    }

    /// SIGTERM, and a clean exit.
    #[track_caller]
    pub fn stop(self) {
        self.signal("TERM");
        assert_eq!(self.exit_code(), Some(0));
    }

    /// SIGKILL. The process must have lived until then.
    #[track_caller]
    pub fn kill(self) {
        self.signal("KILL");
        assert_eq!(self.exit_code(), None);
    }

    pub fn resident_bytes(&self) -> u64 {
        let kibibytes = super::run(Command::new("ps").args(["-o", "rss=", "-p", &self.pid().to_string()])).success();
        kibibytes.trim().parse::<u64>().unwrap() * 1024
    }

    /// The kernel's high-water mark. Linux only.
    pub fn peak_resident_bytes(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"));
        kibibytes.unwrap().parse::<u64>().unwrap() * 1024
    }

    pub fn log_text(&self) -> String {
        std::fs::read_to_string(self.log.path()).unwrap()
    }

    /// The finished lines of the log. Each must be JSON, so a panic's message fails the test.
    pub fn logs(&self) -> Vec<Value> {
        let parse = |line| serde_json::from_str(line).unwrap_or_else(|_| panic!("a log line is not JSON: {line}"));
        self.log_text().split_inclusive('\n').filter(|line| line.ends_with('\n')).map(parse).collect()
    }

    /// The lines with this code, such as `FD_RTVU_E5002`.
    pub fn logged(&self, code: &str) -> Vec<Value> {
        self.logs().into_iter().filter(|line| line["code"] == code).collect()
    }

    /// Waits for the first line with this code.
    #[track_caller]
    pub fn await_log(&self, code: &str) -> Value {
        eventually_some(&format!("{code} is logged"), || {
            let was_running = self.is_running();
            let line = self.logged(code).into_iter().next();
            assert!(was_running || line.is_some(), "the replica exited without logging {code}");
            line
        })
    }

    /// A route's status and body. Waits for the port to open.
    #[track_caller]
    pub fn get(&self, route: &str) -> (u16, String) {
        static CLIENT: LazyLock<Client> = LazyLock::new(|| {
            Client::builder().no_proxy().pool_max_idle_per_host(0).timeout(Duration::from_secs(30)).build().unwrap()
        });
        eventually_some(&format!("{route} answers"), || {
            assert!(self.is_running(), "the replica exited");
            let response = CLIENT.get(format!("http://127.0.0.1:{}{route}", self.port)).send().ok()?;
            Some((response.status().as_u16(), response.text().ok()?))
        })
    }

    /// Waits until a route answers with this status, and gives the body.
    #[track_caller]
    pub fn await_route(&self, route: &str, status: u16) -> String {
        eventually_some(&format!("{route} is {status}"), || Some(self.get(route)).filter(|got| got.0 == status)).1
    }

    #[track_caller]
    pub fn await_ready(&self) {
        self.await_route("/-/ready", 200);
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        serde_json::from_str(&self.await_route("/-/status", 200)).unwrap()
    }

    #[track_caller]
    pub fn metrics(&self) -> Metrics {
        Metrics(self.await_route("/-/metrics", 200))
    }

    /// Waits until the series with these labels add up to `expected`.
    #[track_caller]
    pub fn await_metric(&self, name: &str, labels: &[(&str, &str)], expected: f64) {
        let what = format!("{name}{labels:?}");
        super::eventually_equal(&what, expected, || self.metrics().sum(name, labels));
    }

    /// Waits until the series with these labels add up to more than `floor`.
    #[track_caller]
    pub fn await_metric_above(&self, name: &str, labels: &[(&str, &str)], floor: f64) {
        eventually(&format!("{name}{labels:?} is above {floor}"), || self.metrics().sum(name, labels) > Some(floor));
    }
}

impl Drop for Replica {
    fn drop(&mut self) {
        // The test runner shows this if the test fails, or when asked to with `--show-output`.
        eprintln!("--- the replica on port {} logged:\n{}", self.port, tail(self.log.path()));
        // A killed replica may leave a transaction open, which would hold up dropping the test's database.
        self.process.get_mut().ask_to_stop();
    }
}

/// A page in Prometheus's text format.
pub struct Metrics(pub String);

impl Metrics {
    /// The sum of the series of this name that have all these labels; `None` if there are none.
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        let sample = |line: &str| {
            let (series, value) = line.rsplit_once(' ')?;
            let (found, rest) = series.split_once('{').unwrap_or((series, ""));
            let has = |(label, value): &(&str, &str)| {
                rest.split([',', '}']).any(|pair| pair == format!("{label}=\"{value}\""))
            };
            (found == name && labels.iter().all(has)).then(|| value.parse::<f64>().unwrap())
        };
        self.0.lines().filter_map(sample).reduce(|sum, value| sum + value)
    }
}
