//! Reads the Kafka variables and builds the librdkafka settings of each kind of client. `KAFKA_PROPERTIES` overrides
//! the defaults but not the rules: a user can change `linger.ms`, but not `acks`.

use itertools::chain;
use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;

use super::security::Security;
use crate::base::error::{Result, VARIABLE_INVALID};
use crate::base::settings::Env;

/// Settings that ensure that no record is skipped. `KAFKA_PROPERTIES` cannot change them.
const CONSUMER_RULES: [(&str, &str); 9] = [
    // Offsets are committed only after MongoDB has the records.
    ("enable.auto.commit", "false"),
    ("enable.auto.offset.store", "false"),
    // An offset that is out of range must be an error, not a silent jump to another offset.
    ("auto.offset.reset", "error"),
    ("isolation.level", "read_committed"),
    ("check.crcs", "true"),
    ("enable.partition.eof", "false"),
    ("allow.auto.create.topics", "false"),
    // A rebalance revokes only the partitions that change owner.
    ("group.protocol", "classic"),
    ("partition.assignment.strategy", "cooperative-sticky"),
];
const PRODUCER_DEFAULTS: [(&str, &str); 2] = [("linger.ms", "1"), ("message.timeout.ms", "10000")];
const PRODUCER_RULES: [(&str, &str); 3] = [
    // Pending keys are cleared once their triggers are acknowledged, so the triggers must be durable by then.
    ("acks", "all"),
    ("delivery.report.only.error", "false"),
    // A trigger topic's partition count is fixed, so the broker must not create one with its own default.
    ("allow.auto.create.topics", "false"),
];
/// Other settings that would get around the rules. A name that ends in a dot is a prefix.
const ALSO_FORBIDDEN: [&str; 10] = [
    "transactional.id",
    "offset.store.method",
    "group.protocol.type",
    "group.remote.assignor",
    // An old protocol version has neither `read_committed` nor topic ids.
    "api.version.request",
    "broker.version.fallback",
    // These hide topics, intercept records, replace the cluster with a mock, or log in with an unsigned token.
    "topic.blacklist",
    "plugin.library.paths",
    "test.mock.",
    "enable.sasl.oauthbearer.unsecure.jwt",
];
const SET_BY_VARIABLES: [(&str, &str); 4] = [
    ("bootstrap.servers", "KAFKA_BROKERS"),
    ("group.id", "KAFKA_GROUP_ID"),
    ("security.protocol", "KAFKA_SECURITY_PROTOCOL"),
    ("sasl.", "the KAFKA_SASL_ variables"),
];
/// librdkafka's aliases for settings that are used here. Given both names, librdkafka would pick one at random.
const ALIASES: [(&str, &str); 6] = [
    ("request.required.acks", "acks"),
    ("auto.commit.enable", "enable.auto.commit"),
    ("metadata.broker.list", "bootstrap.servers"),
    ("queue.buffering.max.ms", "linger.ms"),
    ("delivery.timeout.ms", "message.timeout.ms"),
    ("compression.codec", "compression.type"),
];

/// No `Debug`: the properties may hold secrets.
#[derive(Clone)]
pub struct KafkaSettings {
    brokers: String,
    pub group: String,
    session_timeout_ms: u32,
    heartbeat_interval_ms: u32,
    /// The replication factor of trigger topics. -1 is the broker's default.
    pub trigger_replicas: i32,
    properties: Vec<(String, String)>,
    pub(super) security: Security,
}

impl KafkaSettings {
    pub fn from_env(env: &Env, pipeline: &str) -> Result<Self> {
        let missing = || VARIABLE_INVALID.error("KAFKA_BROKERS is not set; it looks like host:9092,other:9092");
        let properties = properties(&env.secret("KAFKA_PROPERTIES")?.unwrap_or_default())?;
        Ok(Self {
            brokers: env.text("KAFKA_BROKERS").ok_or_else(missing)?.to_owned(),
            group: env.text("KAFKA_GROUP_ID").unwrap_or(pipeline).to_owned(),
            session_timeout_ms: env.number("KAFKA_SESSION_TIMEOUT_MS", 10_000, 100..=3_600_000)?,
            heartbeat_interval_ms: env.number("KAFKA_HEARTBEAT_INTERVAL_MS", 1_000, 10..=3_600_000)?,
            trigger_replicas: env.number("TRIGGER_TOPIC_REPLICATION_FACTOR", -1, 1..=32)?,
            security: Security::from_env(env, properties.iter().any(|(name, _)| name.starts_with("ssl.")))?,
            properties,
        })
    }

    pub(super) fn config(&self, defaults: &[(&str, &str)], rules: &[(&str, &str)]) -> ClientConfig {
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
        let fixed = self.security.properties.iter().map(|(name, value)| (*name, value.as_str()));
        let mut config = ClientConfig::new();
        // librdkafka still logs debug lines only for the contexts that the `debug` property names.
        config.set_log_level(RDKafkaLogLevel::Debug);
        for (name, value) in chain!(common, defaults.iter().copied(), users, fixed, rules.iter().copied()) {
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
            // These bound each reader's prefetch. librdkafka unpacks a whole fetch at once, and repetitive records
            // can unpack to a thousand times their size, so a fetch is small.
            ("queued.max.messages.kbytes", "4096"),
            ("queued.min.messages", "8000"),
            ("fetch.max.bytes", "65536"),
            // The default sleeps for a second each time that the prefetch fills.
            ("fetch.queue.backoff.ms", "10"),
            // A newly started partition has to wait for the fetch in progress, so keep fetches short.
            ("fetch.wait.max.ms", "100"),
        ];
        let mut config = self.config(&defaults, &CONSUMER_RULES);
        // `message.max.bytes` matters only to producers: a record larger than a fetch still arrives whole. But
        // librdkafka rejects a consumer whose `fetch.max.bytes` is below that limit, so the limit is lowered to fit.
        config.set("message.max.bytes", bytes(&config, "fetch.max.bytes").clamp(1000, 1_000_000).to_string());
        config
    }

    /// For a consumer that looks up end offsets, open transactions included. It fetches nothing.
    pub(super) fn uncommitted(&self) -> ClientConfig {
        let mut config = self.consumer();
        config.set("isolation.level", "read_uncommitted");
        config
    }

    /// For the trigger producer. Duplicate or reordered triggers are harmless, so it need not be idempotent. Triggers
    /// are small, and are not compressed because some brokers, such as Event Hubs' standard tier, accept no codec.
    pub(super) fn producer(&self) -> ClientConfig {
        self.config(&PRODUCER_DEFAULTS, &PRODUCER_RULES)
    }

    /// For the producer of published events.
    pub(super) fn publisher(&self) -> ClientConfig {
        // A topic's size limit applies after compression. Brokers that accept only one codec accept gzip.
        let gzip = [("compression.type", "gzip"), ("compression.level", "1")];
        let has_codec = self.properties.iter().any(|(name, _)| name == "compression.type");
        let codec: &[_] = if has_codec { &[] } else { &gzip };
        let mut config = self.config(&[&PRODUCER_DEFAULTS[..], codec].concat(), &PRODUCER_RULES);
        config.set("transactional.id", format!("viewkeeper.{}", self.group));
        // Partition by key as the Java producer does.
        config.set("partitioner", "murmur2_random");
        // Raise the client's size limit, so that the topic's own limit decides.
        config.set("message.max.bytes", bytes(&config, "message.max.bytes").max(16 << 20).to_string());
        config
    }
}

/// Zero if the setting is not there, or is not a number.
fn bytes(config: &ClientConfig, name: &str) -> u64 {
    config.get(name).and_then(|value| value.parse().ok()).unwrap_or_default()
}

fn properties(text: &str) -> Result<Vec<(String, String)>> {
    let lines = text.lines().map(str::trim).enumerate().filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
    let property = |(index, line): (usize, &str)| {
        let refuse = |why: &str| VARIABLE_INVALID.error(format_args!("KAFKA_PROPERTIES, line {}: {why}", index + 1));
        // Text that does not look like a setting's name may be part of a secret, so the error must not quote it.
        let is_name = |name: &str| name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'_'));
        let pair = line.split_once('=').map(|(name, value)| (name.trim(), value.trim()));
        let (written, value) = pair.filter(|(name, _)| is_name(name)).ok_or_else(|| refuse("expected name=value"))?;
        let name = canonical(written);
        let covers = |entry: &str| entry == name || entry.ends_with('.') && name.starts_with(entry);
        if CONSUMER_RULES.iter().chain(&PRODUCER_RULES).map(|(rule, _)| *rule).chain(ALSO_FORBIDDEN).any(covers) {
            return Err(refuse(&format!("{written} cannot be set here: the service relies on its own value")));
        }
        if let Some((_, variable)) = SET_BY_VARIABLES.iter().find(|(entry, _)| covers(entry)) {
            return Err(refuse(&format!("{written} cannot be set here: use {variable}")));
        }
        Ok((name.to_owned(), value.to_owned()))
    };
    lines.map(property).collect()
}

fn canonical(name: &str) -> &str {
    // librdkafka also accepts a topic-level setting with the prefix `topic.`, but a few real names begin with it.
    let bare = name.strip_prefix("topic.").filter(|bare| !bare.starts_with("metadata.") && *bare != "blacklist");
    let name = bare.unwrap_or(name);
    ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, known)| known)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(properties: &str) -> Result<KafkaSettings> {
        let env = [("KAFKA_BROKERS", "127.0.0.1:1"), ("KAFKA_PROPERTIES", properties)].into_iter().collect();
        KafkaSettings::from_env(&env, "shop")
    }

    #[test]
    fn no_spelling_gets_around_a_rule() {
        for line in [
            "auto.offset.reset=latest",
            " topic.auto.offset.reset = latest",
            "topic.auto.commit.enable=true",
            "request.required.acks=0",
            "isolation.level=read_uncommitted",
            "api.version.request=false",
            "topic.blacklist=shop.*",
            "test.mock.num.brokers=1",
            "metadata.broker.list=other",
            "security.protocol=sasl_plaintext",
            "sasl.password=hunter2",
            "hunter2",
            "MIIhunter2==",
        ] {
            let error = settings(&format!("# tuning\n{line}")).err().unwrap_or_else(|| panic!("{line} was accepted"));
            assert!(error.message.contains("line 2") && !error.message.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn a_property_replaces_a_default_under_any_of_its_names() {
        let lines = "queue.buffering.max.ms=7\ntopic.metadata.refresh.interval.ms=9\nssl.cipher.suites=a=b";
        let config = settings(lines).unwrap().producer();
        let names = ["linger.ms", "topic.metadata.refresh.interval.ms", "ssl.cipher.suites", "security.protocol"];
        assert_eq!(names.map(|name| config.get(name).unwrap()), ["7", "9", "a=b", "SSL"]);
    }

    #[test]
    fn no_client_needs_lz4_unless_it_is_asked_for() {
        let codecs = |lines| {
            let settings = settings(lines).unwrap();
            [settings.producer(), settings.publisher()].map(|config| config.get("compression.type").map(str::to_owned))
        };
        assert_eq!(codecs(""), [None, Some("gzip".to_owned())]);
        assert_eq!(codecs("compression.codec=lz4"), [Some("lz4".to_owned()), Some("lz4".to_owned())]);
    }

    #[test]
    fn a_large_message_limit_is_for_producers_and_leaves_fetches_small() {
        let settings = settings("message.max.bytes=50000000").unwrap();
        assert_eq!(settings.publisher().get("message.max.bytes"), Some("50000000"));
        let sizes = ["message.max.bytes", "fetch.max.bytes"].map(|name| bytes(&settings.consumer(), name));
        assert_eq!(sizes, [65_536, 65_536]);
    }
}
