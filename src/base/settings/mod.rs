//! The service's tuning settings, read once from the environment. Each client, such as Kafka's or MongoDB's, reads its
//! own connection variables through `Env`.

mod env;

use std::time::Duration;

use crate::base::error::{Result, VARIABLE_INVALID};
pub use env::Env;

/// A fetch ends when it reaches either limit.
#[derive(Debug, Clone, Copy)]
pub struct BatchLimit {
    pub records: usize,
    pub bytes: usize,
}

/// Settings for the ingest and build stages.
#[derive(Debug, Clone)]
pub struct Tuning {
    /// Pause the topic on a processing error, rather than exit.
    pub pause_on_error: bool,
    /// One replica reads every partition, and the others wait.
    pub is_standby: bool,
    /// How many batches a replica works on at once: at least 2.
    pub lanes: usize,
    /// The size of a sole owner's cache. With `None`, which only tests and `preview` use, no replica becomes sole owner.
    pub cache_bytes: Option<usize>,
    pub batch: BatchLimit,
    /// The most changes of a source transaction, and the most documents of one view, that one commit takes.
    pub transaction_limit: usize,
    /// The minimum and maximum backoff before a halted partition is retried.
    pub retry: (Duration, Duration),
    /// How many documents a view with `onError: holdDocument` may hold in one trigger partition. With 0, which only
    /// `preview` uses, it halts like any other view.
    pub max_held: u32,
    /// How long a failing record waits before it halts, in case a later record that fixes it is on its way to Kafka.
    pub grace: Duration,
    /// The number of partitions in a new view's trigger topic.
    pub trigger_partitions: i32,
    pub shutdown_timeout: Duration,
    /// The most documents per second that a replica builds for backfills and fan-outs.
    pub background_rate: Option<u32>,
    /// A walk becomes a background fan-out when one of its queries finds over this many more rows than it has keys.
    pub fan_out_threshold: usize,
    /// The smallest backlog that can start a bulk load or slow a view's builds down. A fan-out must also reach this many
    /// keys before a backfill may replace it.
    pub backlog_threshold: i64,
    /// How long the replica that publishes events may go without renewing its lease before another takes over.
    pub sender_lease: Duration,
}

impl Tuning {
    /// The delay before the next retry, which it also stores as the `last` one.
    pub fn next_backoff(&self, last: &mut Option<Duration>) -> Duration {
        let (least, most) = self.retry;
        *last.insert(last.map_or(least, |last| (last * 2).min(most)))
    }

    pub fn from_env(env: &Env) -> Result<Self> {
        let millis = |name, default, least| env.number(name, default, least..=86_400_000).map(Duration::from_millis);
        let min_retry = millis("RETRY_BACKOFF_MIN_MS", 1_000, 10)?;
        Ok(Self {
            pause_on_error: env.flag("PAUSE_TOPIC_CONSUMPTION_ON_ERROR", false)?,
            is_standby: match env.text("REPLICA_MODE").map(str::to_ascii_lowercase).as_deref() {
                None | Some("shared") => false,
                Some("standby") => true,
                Some(other) => {
                    let message = format!("REPLICA_MODE is {other:?}; it takes shared or standby");
                    return Err(VARIABLE_INVALID.error(message));
                }
            },
            lanes: 2 * env.number("WORKERS", 2, 1..=32)?,
            cache_bytes: Some(env.number("CACHE_MAX_BYTES", 64 << 20, 0..=1 << 40)?),
            batch: BatchLimit {
                records: env.number("BATCH_MAX_RECORDS", 2_000, 1..=100_000)?,
                bytes: env.number("BATCH_MAX_BYTES", 4 << 20, 1024..=1 << 30)?,
            },
            transaction_limit: env.number("TRANSACTION_MAX_CHANGES", 25_000, 1..=1_000_000)?,
            retry: (min_retry, millis("RETRY_BACKOFF_MAX_MS", 60_000, 10)?.max(min_retry)),
            max_held: env.number("MAX_HELD_DOCUMENTS", 1_000, 1..=10_000)?,
            grace: Duration::from_secs(5),
            background_rate: Some(env.number("BACKGROUND_MAX_DOCUMENTS_PER_SECOND", 0, 0..=u32::MAX)?)
                .filter(|rate| *rate > 0),
            fan_out_threshold: 500,
            backlog_threshold: 10_000,
            sender_lease: Duration::from_secs(6),
            trigger_partitions: env.number("TRIGGER_TOPIC_PARTITIONS", 4, 1..=1024)?,
            shutdown_timeout: millis("SHUTDOWN_TIMEOUT_MS", 20_000, 100)?,
        })
    }
}
