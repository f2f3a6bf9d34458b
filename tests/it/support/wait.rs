//! Waiting for conditions. The deadline only ends a test that has already failed, so it is generous.

use std::future::IntoFuture;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use serde_json::Value;
use tokio::runtime::{Builder, Runtime};

/// Runs a future on the runtime that all tests share.
pub fn block_on<F: IntoFuture>(future: F) -> F::Output {
    static RUNTIME: LazyLock<Runtime> =
        LazyLock::new(|| Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap());
    RUNTIME.block_on(async { future.await })
}

/// How long one wait may take.
pub fn patience() -> Duration {
    let seconds = std::env::var("VIEWKEEPER_TEST_PATIENCE").ok();
    Duration::from_secs(seconds.map_or(240, |text| text.parse().expect("VIEWKEEPER_TEST_PATIENCE is in seconds")))
}

pub fn now_ms() -> i64 {
    bson::DateTime::now().timestamp_millis()
}

/// Polls until `attempt` succeeds. Its last error explains a failure.
#[track_caller]
pub(super) fn retry<T>(what: &str, mut attempt: impl FnMut() -> Result<T, String>) -> T {
    let deadline = Instant::now() + patience();
    loop {
        let began = Instant::now();
        match attempt() {
            Ok(found) => return found,
            Err(why) if Instant::now() > deadline => panic!("gave up waiting until {what}: {why}"),
            // A costly check runs less often, to leave the cores to what it waits for.
            Err(_) => {
                std::thread::sleep((began.elapsed() * 3).clamp(Duration::from_millis(100), Duration::from_secs(2)))
            }
        }
    }
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    eventually_some(what, || holds().then_some(()));
}

#[track_caller]
pub fn eventually_some<T>(what: &str, mut find: impl FnMut() -> Option<T>) -> T {
    retry(what, || find().ok_or_else(|| "it never happened".to_owned()))
}

/// Waits until `actual` gives `expected`; a failure shows the first place where they differ.
#[track_caller]
pub fn eventually_equal<T: Into<Value>>(what: &str, expected: impl Into<Value>, mut actual: impl FnMut() -> T) {
    let expected = expected.into();
    retry(&format!("{what} is as expected"), || difference(&expected, &actual().into()).map_or(Ok(()), Err));
}

/// The first place where two values differ. The order of an object's keys does not count.
pub fn difference(expected: &Value, actual: &Value) -> Option<String> {
    if expected == actual {
        return None;
    }
    let brief = |value: Option<&Value>| match value {
        Some(value) => value.to_string().chars().take(600).collect(),
        None => "nothing".to_owned(),
    };
    let below = |step: String, expected: Option<&Value>, actual: Option<&Value>| match (expected, actual) {
        (Some(expected), Some(actual)) => difference(expected, actual).map(|rest| step + &rest),
        _ => Some(format!("{step}: expected {}, found {}", brief(expected), brief(actual))),
    };
    match (expected, actual) {
        (Value::Array(left), Value::Array(right)) => (0..left.len().max(right.len())).find_map(|at| {
            below(format!("[{at} of {} expected, {} found]", left.len(), right.len()), left.get(at), right.get(at))
        }),
        (Value::Object(left), Value::Object(right)) => {
            left.keys().chain(right.keys()).find_map(|key| below(format!(".{key}"), left.get(key), right.get(key)))
        }
        _ => Some(format!(": expected {}, found {}", brief(Some(expected)), brief(Some(actual)))),
    }
}
