//! Headless Chromium with one tab, driven over the DevTools pipe. It can resolve no host but loopback.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{patience, repository, run, script};

const FLAGS: [&str; 9] = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
];

pub struct Browser {
    process: Child,
    pipe: BufReader<UnixStream>,
    session: Option<Value>,
    calls: u64,
    /// Uncaught exceptions and breaches of the page's policy.
    pub complaints: Vec<Value>,
    profile: TempDir,
}

impl Browser {
    pub fn start() -> Self {
        // Fetches it if need be, which may take longer than it is given to answer.
        run(script("chromium").arg("--version")).success();
        let (profile, (ours, theirs)) = (TempDir::new().unwrap(), UnixStream::pair().unwrap());
        ours.set_read_timeout(Some(patience())).unwrap();
        let mut command = Command::new("sh");
        // Chromium reads commands from descriptor 3 and answers on 4.
        command.args(["-c", r#"exec "$@" 3<&0 4>&0 </dev/null"#, "sh"]).arg(repository("scripts/chromium")).args(FLAGS);
        command.arg(format!("--user-data-dir={}", profile.path().display()));
        // Its sandbox does not start as root.
        command.args((profile.path().metadata().unwrap().uid() == 0).then_some("--no-sandbox"));
        let log = std::fs::File::create(profile.path().join("log")).unwrap();
        let process = command.stdin(OwnedFd::from(theirs)).stderr(log).spawn().unwrap();
        drop(command);
        let mut browser =
            Self { process, pipe: BufReader::new(ours), session: None, calls: 0, complaints: Vec::new(), profile };
        let tab = browser.call("Target.createTarget", json!({"url": "about:blank"}))["targetId"].take();
        let mut attached = browser.call("Target.attachToTarget", json!({"targetId": tab, "flatten": true}));
        browser.session = Some(attached["sessionId"].take());
        browser.call("Runtime.enable", json!({}));
        browser.call("Log.enable", json!({}));
        browser
    }

    fn call(&mut self, method: &str, parameters: Value) -> Value {
        self.calls += 1;
        let mut request = json!({"id": self.calls, "method": method, "params": parameters});
        if let Some(session) = &self.session {
            request["sessionId"] = session.clone();
        }
        let sent = self.pipe.get_mut().write_all(format!("{request}\0").as_bytes());
        loop {
            let mut bytes = Vec::new();
            if sent.is_err() || !self.pipe.read_until(0, &mut bytes).is_ok_and(|length| length > 0) {
                panic!("Chromium does not answer: {:?}", std::fs::read_to_string(self.profile.path().join("log")));
            }
            let mut message: Value = serde_json::from_slice(&bytes[..bytes.len() - 1]).unwrap();
            if message["id"] == self.calls {
                assert!(message["error"].is_null(), "{method}: {message}");
                return message["result"].take();
            }
            if message["method"] == "Runtime.exceptionThrown" || message["params"]["entry"]["source"] == "security" {
                self.complaints.push(message);
            }
        }
    }

    pub fn open(&mut self, url: &str) {
        self.call("Page.navigate", json!({"url": url}));
    }

    /// Null if the expression throws.
    pub fn evaluate(&mut self, expression: &str) -> Value {
        self.call("Runtime.evaluate", json!({"expression": expression, "returnByValue": true}))["result"]["value"]
            .take()
    }

    /// What a reader sees in each element that matches.
    pub fn texts(&mut self, selector: &str) -> Vec<String> {
        let all = format!("[...document.querySelectorAll({selector:?})].map(e => e.innerText.replace(/\\s+/g, ' '))");
        serde_json::from_value(self.evaluate(&all)).unwrap_or_default()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Its helper processes end with it.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
