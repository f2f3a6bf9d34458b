//! The gateway's Prometheus series, listed in `docs/gateway.md`. None has the name of an updater's series, or the
//! updater's alerts would count a gateway as a replica.

use prometheus::core::Collector;
use prometheus::{GaugeVec, IntCounterVec, Opts, Registry, TextEncoder};

use super::Gateway;
use super::rejection::STATUSES;
use crate::base::error::Code;

const VALID: &str = "metric names and labels are constants";

pub struct Counters {
    accepted: IntCounterVec,
    forwarded: IntCounterVec,
    refused: IntCounterVec,
}

fn options(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("viewkeeper_gateway")
}

impl Counters {
    pub fn new(topics: &[String]) -> Self {
        let counter = |name, help, label| IntCounterVec::new(options(name, help), &[label]).expect(VALID);
        let counters = Self {
            accepted: counter("records_accepted_total", "Records answered with 202.", "topic"),
            forwarded: counter("records_forwarded_total", "Records that Kafka acknowledged.", "topic"),
            refused: counter("requests_refused_total", "Posts that were refused, by code.", "code"),
        };
        // Start each series at 0: Prometheus sees no increase in a series that first appears at 1.
        for topic in topics {
            counters.accepted(topic, 0);
            counters.forwarded(topic, 0);
        }
        STATUSES.iter().for_each(|(code, _)| counters.refused.with_label_values(&[code.id]).inc_by(0));
        counters
    }

    pub fn accepted(&self, topic: &str, records: usize) {
        self.accepted.with_label_values(&[topic]).inc_by(records as u64);
    }

    pub fn forwarded(&self, topic: &str, records: usize) {
        self.forwarded.with_label_values(&[topic]).inc_by(records as u64);
    }

    pub fn refused(&self, code: &Code) {
        self.refused.with_label_values(&[code.id]).inc();
    }
}

pub fn render(gateway: &Gateway) -> String {
    let registry = Registry::new();
    let add = |collector: Box<dyn Collector>| registry.register(collector).expect(VALID);
    let Counters { accepted, forwarded, refused } = &gateway.counters;
    [accepted, forwarded, refused].into_iter().for_each(|counter| add(Box::new(counter.clone())));
    let gauge = |name, help, labels: &[&str]| {
        let gauge = GaugeVec::new(options(name, help), labels).expect(VALID);
        add(Box::new(gauge.clone()));
        gauge
    };

    let spool = gateway.spool.state();
    for (name, help, value) in [
        ("spool_bytes", "The size of the records in the spool.", spool.bytes() as f64),
        ("spool_max_bytes", "The limit on that size.", gateway.spool.max_bytes as f64),
        ("spool_file_bytes", "The length of the spool's file.", spool.file_bytes as f64),
        ("spool_writable", "0 while the spool's disk is full or failing.", f64::from(spool.failure.is_none())),
        ("kafka_up", "1 if Kafka answered last time.", f64::from(gateway.topics.kafka_is_up())),
    ] {
        gauge(name, help, &[]).with_label_values::<&str>(&[]).set(value);
    }
    let records = gauge("spool_records", "Records waiting for Kafka.", &["topic"]);
    let age = gauge("spool_age_seconds", "How long the oldest of them has waited.", &["topic"]);
    let blocked = gauge("topic_blocked", "1 while the topic is missing or Kafka refuses its records.", &["topic"]);
    let readable = gauge("topic_readable", "1 if the gateway may read the topic back.", &["topic"]);
    let now = gateway.clock.now();
    for topic in gateway.topics_in_use() {
        let backlog = spool.backlogs.get(&topic);
        records.with_label_values(&[&topic]).set(backlog.map_or(0, |backlog| backlog.records) as f64);
        age.with_label_values(&[&topic]).set(backlog.map_or(0, |backlog| (now - backlog.oldest).max(0)) as f64 / 1e6);
        blocked.with_label_values(&[&topic]).set(f64::from(gateway.topics.blocking_error(&topic).is_some()));
        readable.with_label_values(&[&topic]).set(f64::from(gateway.topics.may_read(&topic)));
    }
    TextEncoder::new().encode_to_string(&registry.gather()).unwrap_or_default()
}
