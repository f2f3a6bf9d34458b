//! The Prometheus metrics for this replica's own work, and `MetricSet`, with which the monitor declares its gauges.
//! Users depend on the names and labels, which `docs/monitoring.md` lists.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use prometheus::core::Collector;
use prometheus::{GaugeVec, HistogramOpts, HistogramVec, IntCounterVec, Opts, Registry, TextEncoder};

use crate::base::error::{self, Code};

/// The size of a view's largest document is remembered for between one and two windows.
const SIZE_WINDOW: Duration = Duration::from_secs(3600);
const SECONDS: [f64; 16] =
    [0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 1800.0];
const VALID: &str = "metric names and labels are constants";

/// Declares metrics of the `viewkeeper_` family in one registry.
#[derive(Default)]
pub struct MetricSet(Registry);

impl MetricSet {
    fn add<C: Collector + Clone + 'static>(&self, collector: prometheus::Result<C>) -> C {
        let collector = collector.expect(VALID);
        self.0.register(Box::new(collector.clone())).expect(VALID);
        collector
    }

    pub fn gauge(&self, name: &str, help: &str, labels: &[&str]) -> GaugeVec {
        self.add(GaugeVec::new(Opts::new(name, help), labels))
    }

    fn counter(&self, name: &str, help: &str, labels: &[&str]) -> IntCounterVec {
        self.add(IntCounterVec::new(Opts::new(name, help), labels))
    }

    fn seconds(&self, name: &str, help: &str, labels: &[&str]) -> HistogramVec {
        self.add(HistogramVec::new(HistogramOpts::new(name, help).buckets(SECONDS.into()), labels))
    }

    pub fn text(&self) -> String {
        TextEncoder::new().encode_to_string(&self.0.gather()).unwrap_or_default()
    }
}

/// The metrics of this process. `METRICS` is the only instance.
struct ReplicaMetrics {
    family: MetricSet,
    errors: IntCounterVec,
    warnings: IntCounterVec,
    applied: IntCounterVec,
    ignored: IntCounterVec,
    written: IntCounterVec,
    split: IntCounterVec,
    batch: HistogramVec,
    latency: HistogramVec,
    since_commit: HistogramVec,
    dependencies: GaugeVec,
    events_waiting: GaugeVec,
    sole_owner: GaugeVec,
    spec_refused: GaugeVec,
    /// For each view: when the current window began, and the largest document size in the previous and current windows.
    sizes: Mutex<BTreeMap<String, (Instant, [usize; 2])>>,
}

static METRICS: LazyLock<ReplicaMetrics> = LazyLock::new(|| {
    let family = MetricSet::default();
    let started = family.gauge("viewkeeper_start_time_seconds", "When this process started.", &[]);
    started.with_label_values::<&str>(&[]).set(bson::DateTime::now().timestamp_millis() as f64 / 1e3);
    let errors = family.counter("viewkeeper_errors_total", "Errors and failed attempts, by code.", &["code"]);
    // Every code starts at 0, because Prometheus sees no increase in a series that first appears at 1.
    let warnings = family.counter("viewkeeper_warnings_total", "Warnings that have begun, by code.", &["code"]);
    for code in error::all() {
        if code.is_warning() { &warnings } else { &errors }.with_label_values(&[code.id]).inc_by(0);
    }
    ReplicaMetrics {
        errors,
        warnings,
        applied: family.counter("viewkeeper_records_applied_total", "Records applied.", &["topic"]),
        ignored: family.counter(
            "viewkeeper_records_ignored_total",
            "Applied records that changed nothing, by reason.",
            &["topic", "reason"],
        ),
        written: family.counter(
            "viewkeeper_view_documents_written_total",
            "View documents written or removed.",
            &["view"],
        ),
        split: family.counter(
            "viewkeeper_split_transactions_total",
            "Source transactions that changed too many of a view's documents for one commit.",
            &["view"],
        ),
        batch: family.seconds("viewkeeper_batch_duration_seconds", "Time to apply one batch.", &["stage"]),
        latency: family.seconds(
            "viewkeeper_record_to_view_seconds",
            "Time from a record's Kafka timestamp to the view write.",
            &["view"],
        ),
        since_commit: family.seconds(
            "viewkeeper_commit_to_view_seconds",
            "Time from a change's commit at the source to the view write.",
            &["view"],
        ),
        dependencies: family.gauge("viewkeeper_dependency_up", "1 if the server answered last time.", &["dependency"]),
        events_waiting: family.gauge(
            "viewkeeper_unsent_events_age_seconds",
            "How long the oldest unsent event of a publish has waited.",
            &[],
        ),
        sole_owner: family.gauge("viewkeeper_sole_owner", "1 while this replica is the pipeline's sole owner.", &[]),
        spec_refused: family.gauge("viewkeeper_spec_refused", "1 while the Pipeline resource is not what runs.", &[]),
        sizes: Mutex::default(),
        family,
    }
});

pub fn error(code: &Code) {
    if code.is_warning() { &METRICS.warnings } else { &METRICS.errors }.with_label_values(&[code.id]).inc();
}

pub fn applied(topic: &str, records: usize) {
    METRICS.applied.with_label_values(&[topic]).inc_by(records as u64);
}

pub fn ignored(topic: &str, reason: &str, records: usize) {
    METRICS.ignored.with_label_values(&[topic, reason]).inc_by(records as u64);
}

pub fn split_transaction(view: &str, count: u64) {
    METRICS.split.with_label_values(&[view]).inc_by(count);
}

pub fn batch(stage: &str, took: Duration) {
    METRICS.batch.with_label_values(&[stage]).observe(took.as_secs_f64());
}

pub fn events_waiting(milliseconds: i64) {
    METRICS.events_waiting.with_label_values::<&str>(&[]).set(milliseconds.max(0) as f64 / 1e3);
}

pub fn sole_owner(is_sole_owner: bool) {
    METRICS.sole_owner.with_label_values::<&str>(&[]).set(f64::from(is_sole_owner));
}

pub fn spec_refused(is_refused: bool) {
    METRICS.spec_refused.with_label_values::<&str>(&[]).set(f64::from(is_refused));
}

pub fn dependency(name: &str, up: bool) {
    METRICS.dependencies.with_label_values(&[name]).set(f64::from(up));
}

/// Records a view write. `written` has, for each changed document, the Kafka timestamp and the source's commit time of
/// the change that caused the write.
pub fn built(view: &str, written: &[(Option<i64>, Option<i64>)], largest_bytes: usize) {
    METRICS.written.with_label_values(&[view]).inc_by(written.len() as u64);
    split_transaction(view, 0);
    let [latency, since_commit] = [&METRICS.latency, &METRICS.since_commit].map(|all| all.with_label_values(&[view]));
    let now = bson::DateTime::now().timestamp_millis();
    let age = |time: i64| now.saturating_sub(time).max(0) as f64 / 1e3;
    written.iter().filter_map(|(record, _)| *record).for_each(|time| latency.observe(age(time)));
    written.iter().filter_map(|(_, commit)| *commit).for_each(|time| since_commit.observe(age(time)));
    largest(view, largest_bytes);
}

/// Records a document's size, and returns the view's largest size in the current and previous windows.
pub fn largest(view: &str, bytes: usize) -> usize {
    let mut sizes = METRICS.sizes.lock();
    let (began, [before, current]) = sizes.entry(view.to_owned()).or_insert((Instant::now(), [0, 0]));
    if began.elapsed() >= SIZE_WINDOW {
        (*began, *before, *current) = (Instant::now(), *current, 0);
    }
    *current = bytes.max(*current);
    *before.max(current)
}

/// Registers the metrics now, which also sets `viewkeeper_start_time_seconds`.
pub fn start() {
    LazyLock::force(&METRICS);
}

/// The metrics of this process, in Prometheus's text format.
pub fn render() -> String {
    METRICS.family.text()
}
