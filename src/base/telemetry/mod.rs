//! Logging and metrics. Other modules pass an error to `report`, which counts it and logs it at its code's level.

pub mod metrics;

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::base::error::{Action, Error, Result, VARIABLE_INVALID};
use crate::base::settings::Env;

/// An outage is logged when it begins, and then once per interval. The error counter still counts every attempt.
const REPEAT_AFTER: Duration = Duration::from_secs(60);

/// The Kafka topic, partition and offset at which an error happened.
#[derive(Debug, Clone, Copy)]
pub struct KafkaLocation<'a> {
    pub topic: &'a str,
    pub partition: Option<i32>,
    pub offset: Option<i64>,
}

impl<'a> KafkaLocation<'a> {
    pub fn topic(topic: &'a str) -> Option<Self> {
        Some(Self { topic, partition: None, offset: None })
    }
}

/// Logs to standard error: JSON lines, or text on a terminal. An invalid `LOG_LEVEL` is an error, but logging starts.
pub fn start_logging(env: &Env) -> Result<()> {
    let name = env.text("LOG_LEVEL").unwrap_or("info").to_ascii_lowercase();
    let level = match name.as_str() {
        "trace" => Ok(LevelFilter::TRACE),
        "debug" => Ok(LevelFilter::DEBUG),
        "info" => Ok(LevelFilter::INFO),
        "warn" | "warning" => Ok(LevelFilter::WARN),
        "error" | "fatal" => Ok(LevelFilter::ERROR),
        _ => Err(format!("LOG_LEVEL is {name:?}; it takes trace, debug, info, warn or error")),
    };
    // Libraries are not logged: their lines have no error codes, and may contain row data or secrets.
    let filter = Targets::new().with_target(env!("CARGO_CRATE_NAME"), *level.as_ref().unwrap_or(&LevelFilter::INFO));
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    let lines = if std::io::stderr().is_terminal() { lines.boxed() } else { lines.json().flatten_event(true).boxed() };
    // Filter globally. With a per-layer filter, a thread loses its next line after rdkafka asks if a level is enabled.
    tracing_subscriber::registry().with(lines).with(filter).init();
    level.map(drop).map_err(|why| VARIABLE_INVALID.error(why))
}

fn is_due(error: &Error, topic: Option<&str>) -> bool {
    static LOGGED: Mutex<BTreeMap<(&str, Option<String>), Instant>> = Mutex::new(BTreeMap::new());
    let mut logged = LOGGED.lock();
    let key = (error.code.id, topic.map(str::to_owned));
    let due = logged.get(&key).is_none_or(|at| at.elapsed() >= REPEAT_AFTER);
    if due {
        logged.insert(key, Instant::now());
    }
    due
}

/// Counts an error and logs it. Level `error` means that somebody must act.
pub fn report(error: &Error, place: Option<KafkaLocation<'_>>) {
    metrics::error(error.code);
    let (code, hint, message) = (error.code.id, error.code.hint, error.detailed());
    let (topic, partition, offset) =
        (place.map(|p| p.topic), place.and_then(|p| p.partition), place.and_then(|p| p.offset));
    match error.code.action {
        Action::Exit | Action::Halt => tracing::error!(code, topic, partition, offset, hint, "{message}"),
        Action::Wait if !is_due(error, topic) => {}
        Action::Wait | Action::NotUpToDate | Action::Warn => {
            tracing::warn!(code, topic, partition, offset, hint, "{message}")
        }
    }
}
