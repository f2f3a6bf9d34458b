//! The service's tuning settings, read once from the environment. Each client, such as Kafka's or MongoDB's, reads its
//! own connection variables through `Env`.

mod env;

use std::time::Duration;

use crate::base::error::Result;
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
    /// The number of workers in each stage.
    pub workers: usize,
    pub batch: BatchLimit,
    /// The minimum and maximum backoff before a halted partition is retried.
    pub retry: (Duration, Duration),
    /// How long a failing record waits before it halts, in case a later record that fixes it is on its way to Kafka.
    pub grace: Duration,
    /// The number of partitions in a new view's trigger topic.
    pub trigger_partitions: i32,
    pub shutdown_timeout: Duration,
    /// The most documents per second that a replica builds for backfills and fan-outs.
    pub background_rate: Option<u32>,
    /// A walk becomes a background fan-out when one step finds over this many more rows than it has keys.
    pub fan_out_threshold: usize,
    /// The smallest backlog that can start a bulk load or delay builds. A fan-out must also reach this many keys before
    /// a backfill may replace it.
    pub backlog_threshold: i64,
    /// The longest that the build stage waits for the ingest stage to clear a backlog.
    pub build_delay: Duration,
    /// How long the replica that publishes events may go without renewing its lease before another takes over.
    pub sender_lease: Duration,
}

impl Tuning {
    pub fn from_env(env: &Env) -> Result<Self> {
        let millis = |name, default, least| env.number(name, default, least..=86_400_000).map(Duration::from_millis);
        let min_retry = millis("RETRY_BACKOFF_MIN_MS", 1_000, 10)?;
        Ok(Self {
            pause_on_error: env.flag("PAUSE_TOPIC_CONSUMPTION_ON_ERROR", false)?,
            workers: env.number("WORKERS", 2, 1..=32)?,
            batch: BatchLimit {
                records: env.number("BATCH_MAX_RECORDS", 2_000, 1..=100_000)?,
                bytes: env.number("BATCH_MAX_BYTES", 8 << 20, 1024..=1 << 30)?,
            },
            retry: (min_retry, millis("RETRY_BACKOFF_MAX_MS", 60_000, 10)?.max(min_retry)),
            grace: Duration::from_secs(5),
            background_rate: Some(env.number("BACKGROUND_MAX_DOCUMENTS_PER_SECOND", 0, 0..=u32::MAX)?)
                .filter(|rate| *rate > 0),
            fan_out_threshold: 500,
            backlog_threshold: 10_000,
            build_delay: millis("BUILD_DELAY_MAX_MS", 30_000, 0)?,
            sender_lease: Duration::from_secs(6),
            trigger_partitions: env.number("TRIGGER_TOPIC_PARTITIONS", 4, 1..=1024)?,
            shutdown_timeout: millis("SHUTDOWN_TIMEOUT_MS", 20_000, 100)?,
        })
    }
}
