//! Kafka's variables, and the librdkafka settings of each kind of client.

use rdkafka::ClientConfig;

use crate::error::{Result, VARIABLE_INVALID};
use crate::settings::Env;

/// Settings on which "nothing is skipped" rests. `KAFKA_PROPERTIES` cannot change them.
const CONSUMER_RULES: [(&str, &str); 9] = [
    // Offsets are committed only after MongoDB has the records.
    ("enable.auto.commit", "false"),
    ("enable.auto.offset.store", "false"),
    // An offset that has left the log must stop us, not move us.
    ("auto.offset.reset", "error"),
    ("isolation.level", "read_committed"),
    ("check.crcs", "true"),
    ("enable.partition.eof", "false"),
    ("allow.auto.create.topics", "false"),
    // A rebalance moves only the partitions that change hands.
    ("group.protocol", "classic"),
    ("partition.assignment.strategy", "cooperative-sticky"),
];
const PRODUCER_RULES: [(&str, &str); 3] = [
    // Pending keys are forgotten once their triggers are acknowledged.
    ("acks", "all"),
    ("delivery.report.only.error", "false"),
    // A trigger topic's partition count is fixed, so the broker must not create one with its own default.
    ("allow.auto.create.topics", "false"),
];
/// Other spellings of the rules, and what has a variable of its own.
const ALSO_REFUSED: [&str; 6] = [
    "request.required.acks",
    "auto.commit.enable",
    "transactional.id",
    "group.id",
    "bootstrap.servers",
    "metadata.broker.list",
];

/// No `Debug`: the properties may hold secrets.
#[derive(Clone)]
pub struct KafkaSettings {
    brokers: String,
    pub group: String,
    session_timeout_ms: u32,
    heartbeat_interval_ms: u32,
    /// -1 is the broker's default.
    pub trigger_replicas: i32,
    properties: Vec<(String, String)>,
}

impl KafkaSettings {
    pub fn from_env(env: &Env, pipeline: &str) -> Result<Self> {
        let missing = || VARIABLE_INVALID.error("KAFKA_BROKERS is not set; it looks like host:9092,other:9092");
        Ok(Self {
            brokers: env.text("KAFKA_BROKERS").ok_or_else(missing)?.to_owned(),
            group: env.text("KAFKA_GROUP_ID").unwrap_or(pipeline).to_owned(),
            session_timeout_ms: env.number("KAFKA_SESSION_TIMEOUT_MS", 10_000, 100..=3_600_000)?,
            heartbeat_interval_ms: env.number("KAFKA_HEARTBEAT_INTERVAL_MS", 1_000, 10..=3_600_000)?,
            trigger_replicas: env.number("TRIGGER_TOPIC_REPLICATION_FACTOR", -1, 1..=32)?,
            properties: properties(&env.secret("KAFKA_PROPERTIES")?.unwrap_or_default())?,
        })
    }

    fn config(&self, defaults: &[(&str, &str)], rules: &[(&str, &str)]) -> ClientConfig {
        let common = [
            ("bootstrap.servers", self.brokers.as_str()),
            ("client.id", "viewkeeper"),
            // New topics and partitions are noticed in seconds, not in five minutes.
            ("topic.metadata.refresh.interval.ms", "3000"),
            ("metadata.max.age.ms", "900000"),
            ("reconnect.backoff.max.ms", "2000"),
            ("socket.keepalive.enable", "true"),
        ];
        let users = self.properties.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let mut config = ClientConfig::new();
        for (name, value) in common.iter().chain(defaults).copied().chain(users).chain(rules.iter().copied()) {
            config.set(name, value);
        }
        config
    }

    pub(super) fn consumer(&self) -> ClientConfig {
        let (session, heartbeat) = (self.session_timeout_ms.to_string(), self.heartbeat_interval_ms.to_string());
        let defaults = [
            ("group.id", self.group.as_str()),
            ("session.timeout.ms", &session),
            ("heartbeat.interval.ms", &heartbeat),
            // These bound each reader's prefetch.
            ("queued.max.messages.kbytes", "8192"),
            ("queued.min.messages", "20000"),
            ("fetch.max.bytes", "4194304"),
            // The default sleeps for a second each time that the prefetch fills.
            ("fetch.queue.backoff.ms", "10"),
            // A newly started partition waits for the fetch under way.
            ("fetch.wait.max.ms", "100"),
        ];
        self.config(&defaults, &CONSUMER_RULES)
    }

    pub(super) fn producer(&self) -> ClientConfig {
        // Triggers may repeat and have no order, so the producer need not be idempotent.
        self.config(
            &[("linger.ms", "1"), ("message.timeout.ms", "10000"), ("compression.type", "lz4")],
            &PRODUCER_RULES,
        )
    }
}

fn properties(text: &str) -> Result<Vec<(String, String)>> {
    let lines = text.lines().map(str::trim).enumerate().filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
    let property = |(index, line): (usize, &str)| {
        let refuse = |why: &str| VARIABLE_INVALID.error(format_args!("KAFKA_PROPERTIES, line {}: {why}", index + 1));
        let (name, value) = line.split_once('=').ok_or_else(|| refuse("expected name=value"))?;
        let name = name.trim();
        // librdkafka takes a topic-level setting with this prefix too.
        let bare = name.strip_prefix("topic.").unwrap_or(name);
        if CONSUMER_RULES
            .iter()
            .chain(&PRODUCER_RULES)
            .map(|(rule, _)| *rule)
            .chain(ALSO_REFUSED)
            .any(|fixed| fixed == bare)
        {
            return Err(refuse(&format!("{name} cannot be set here: the service relies on its own value")));
        }
        Ok((name.to_owned(), value.trim().to_owned()))
    };
    lines.map(property).collect()
}
