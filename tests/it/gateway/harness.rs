//! Starts a gateway and talks to it as an HTTP client does.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use reqwest::blocking::Client;
use reqwest::header::HeaderMap;
use serde_json::{Value, json};

use crate::support::{Fixture, Replica, eventually_some, patience};

/// It may post to every topic of the fixture's pipeline.
pub const TOKEN: &str = "the-token-of-the-tests";

pub struct Gateway {
    /// For its routes, logs, metrics and signals.
    pub process: Replica,
    /// What the fixture puts in front of a topic's short name.
    prefix: String,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Value,
}

impl Gateway {
    /// Starts on the fixture's pipeline file and waits until it serves. A fixture's gateways share one spool.
    pub fn start(fixture: &Fixture) -> Self {
        Self::spawn(fixture, &mut Self::command(fixture))
    }

    /// Writes the tokens file, and gives the command, not yet started. It is told nothing of MongoDB.
    pub fn command(fixture: &Fixture) -> Command {
        let pipeline: Value =
            serde_saphyr::from_str(&std::fs::read_to_string(fixture.pipeline_file()).unwrap()).unwrap();
        let topics: Vec<_> =
            pipeline["spec"]["projections"].as_array().unwrap().iter().map(|it| &it["topic"]).collect();
        let tokens =
            fixture.write("tokens.yaml", json!([{"name": "tests", "token": TOKEN, "topics": topics}]).to_string());
        let mut command = fixture.command(&["gateway"]);
        command
            .env_remove("MONGODB_URL")
            .env("GATEWAY_TOKENS_FILE", tokens)
            .env("GATEWAY_SPOOL_DIR", Self::spool(fixture));
        command
    }

    pub fn spawn(fixture: &Fixture, command: &mut Command) -> Self {
        let process = Replica::spawn(command);
        process.await_route("/-/healthz", 200);
        Self { process, prefix: fixture.topic("") }
    }

    pub fn spool(fixture: &Fixture) -> PathBuf {
        fixture.pipeline_file().with_file_name("spool")
    }

    pub fn url(&self, short: &str) -> String {
        format!("http://127.0.0.1:{}/v1/topics/{}{short}", self.process.port, self.prefix)
    }

    /// Posts records as JSON Lines, once.
    #[track_caller]
    pub fn post(&self, short: &str, records: impl IntoIterator<Item = Value>) -> Answer {
        Answer::to(&self.url(short), Some(TOKEN), lines(records)).unwrap()
    }

    /// Posts as a sender should: again after a 503, until the answer is 202.
    #[track_caller]
    pub fn send(&self, short: &str, records: impl IntoIterator<Item = Value>) {
        let records: Vec<_> = records.into_iter().collect();
        let answer = eventually_some("the gateway has room", || {
            Some(self.post(short, records.clone())).filter(|answer| answer.status != 503)
        });
        assert_eq!((answer.status, answer.body), (202, json!({"accepted": records.len()})));
    }

    /// Waits until Kafka has all that was accepted.
    #[track_caller]
    pub fn await_drained(&self) {
        self.process.await_metric("viewkeeper_gateway_spool_bytes", &[], 0.0);
    }
}

pub fn lines(records: impl IntoIterator<Item = Value>) -> String {
    records.into_iter().map(|record| format!("{record}\n")).collect()
}

impl Answer {
    /// The answer to a post.
    pub fn to(url: &str, token: Option<&str>, body: String) -> reqwest::Result<Self> {
        static CLIENT: LazyLock<Client> =
            LazyLock::new(|| Client::builder().no_proxy().timeout(patience()).build().unwrap());
        let response =
            token.into_iter().fold(CLIENT.post(url), |request, token| request.bearer_auth(token)).body(body).send()?;
        Ok(Self { status: response.status().as_u16(), headers: response.headers().clone(), body: response.json()? })
    }

    /// Asserts that it is this refusal, such as 401 and `E3101`, and that the OpenAPI description says as much.
    #[track_caller]
    pub fn refused(&self, status: u16, code: &str) -> &str {
        assert_eq!((self.status, &self.body["code"]), (status, &json!(format!("FD_RTVU_{code}"))), "{}", self.body);
        super::api::assert_described(self);
        self.body["message"].as_str().unwrap()
    }
}
