//! Membership of the consumer group, and offset commits. This consumer fetches nothing and has its own polling thread,
//! so a MongoDB outage or a long write cannot make the replica lose its partitions.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error as StdError;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use parking_lot::Mutex;
use rdkafka::client::OAuthToken;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::types::RDKafkaRespErr;
use rdkafka::{ClientConfig, ClientContext, Offset, TopicPartitionList};
use tokio::sync::oneshot;

use super::COMMIT_MARK;
use super::shared::{SharedContext, misconfigured};
use crate::base::error::{ACCESS_DENIED, Error, KAFKA_UNREACHABLE, Result, VARIABLE_INVALID};
use crate::base::telemetry;
use crate::kafka::{Group, Partition};

const POLL: Duration = Duration::from_millis(50);
const COMMIT_INTERVAL: Duration = Duration::from_millis(250);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// Marks a member in standby mode. Such a member reads nothing while the group also has members in shared mode, as during
/// a rolling change of mode, because those have divided all partitions among themselves.
#[derive(Clone, Default)]
pub struct Standby(Arc<AtomicBool>);

impl Standby {
    pub fn give_way(&self, has_shared_members: bool) {
        if !self.0.swap(has_shared_members, Ordering::Relaxed) && has_shared_members {
            tracing::info!("this replica waits, because the group has replicas without REPLICA_MODE=standby");
        }
    }
}

#[derive(Default)]
struct State {
    /// The topics to subscribe to.
    topics: Vec<String>,
    owned: BTreeSet<Partition>,
    /// In standby mode, the member that owns a partition commits the offsets of every topic.
    standby: Option<Standby>,
    /// The offsets that the broker has not confirmed yet.
    unconfirmed: BTreeMap<Partition, i64>,
    /// Set by `flush`: commit now, without waiting for `COMMIT_INTERVAL`.
    urgent: bool,
    refused: Option<Error>,
    polled: Option<Instant>,
}

impl State {
    fn gives_way(&self) -> bool {
        self.standby.as_ref().is_some_and(|standby| standby.0.load(Ordering::Relaxed))
    }

    fn is_active_standby(&self) -> bool {
        self.standby.is_some() && !self.owned.is_empty() && !self.gives_way()
    }
}

struct Member {
    connection: SharedContext,
    state: Arc<Mutex<State>>,
}

pub struct KafkaGroup {
    state: Arc<Mutex<State>>,
    leaving: Arc<AtomicBool>,
    left: Mutex<Option<oneshot::Receiver<()>>>,
}

fn send_commit(consumer: &BaseConsumer<Member>, offsets: &BTreeMap<Partition, i64>, mode: CommitMode) -> bool {
    let mut list = TopicPartitionList::new();
    for (partition, offset) in offsets {
        let mut element = list.add_partition(&partition.topic, partition.number);
        element.set_metadata(COMMIT_MARK);
        let _ = element.set_offset(Offset::Offset(*offset));
    }
    !offsets.is_empty() && consumer.commit(&list, mode).is_ok()
}

impl ClientContext for Member {
    const ENABLE_REFRESH_OAUTH_TOKEN: bool = SharedContext::ENABLE_REFRESH_OAUTH_TOKEN;

    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.connection.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.connection.error(error, reason);
    }

    fn generate_oauth_token(&self, config: Option<&str>) -> Result<OAuthToken, Box<dyn StdError>> {
        self.connection.generate_oauth_token(config)
    }
}

impl ConsumerContext for Member {
    /// Records the change in `owned`, but assigns an empty list so that the consumer fetches nothing. This works
    /// because librdkafka tracks the group's assignment separately from the partitions that it fetches.
    fn rebalance(&self, consumer: &BaseConsumer<Self>, event: RDKafkaRespErr, changed: &mut TopicPartitionList) {
        let partitions: BTreeSet<_> =
            changed.elements().iter().map(|e| Partition::new(e.topic(), e.partition())).collect();
        let assigned = event == RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS;
        if !partitions.is_empty() && self.state.lock().standby.is_none() {
            tracing::info!(
                partitions = partitions.len(),
                "partitions {}",
                if assigned { "assigned" } else { "revoked" }
            );
        }
        let outcome = if assigned {
            self.state.lock().owned.extend(partitions);
            consumer.incremental_assign(&TopicPartitionList::new())
        } else {
            let mut state = self.state.lock();
            state.owned.retain(|partition| !partitions.contains(partition));
            let finished = state.unconfirmed.extract_if(.., |partition, _| partitions.contains(partition)).collect();
            drop(state);
            if !consumer.assignment_lost() {
                send_commit(consumer, &finished, CommitMode::Async);
            }
            consumer.incremental_unassign(&TopicPartitionList::new())
        };
        if let Err(error) = outcome {
            tracing::debug!("a rebalance step failed: {error}");
        }
    }
}

/// Picks out the errors that rejoining the group would not fix.
fn refusal(error: &KafkaError) -> Option<Error> {
    match error.rdkafka_error_code()? {
        code @ (Code::GroupAuthorizationFailed | Code::TopicAuthorizationFailed) => {
            Some(ACCESS_DENIED.error(format_args!("Kafka's ACLs do not allow joining the consumer group: {code}")))
        }
        Code::InvalidSessionTimeout => {
            Some(VARIABLE_INVALID.error("KAFKA_SESSION_TIMEOUT_MS is outside the broker's limits"))
        }
        Code::InconsistentGroupProtocol => {
            Some(VARIABLE_INVALID.error("KAFKA_GROUP_ID names a group that another application is using"))
        }
        _ if matches!(error, KafkaError::MessageConsumptionFatal(_)) => {
            Some(VARIABLE_INVALID.error(format_args!("Kafka put this replica out of the group: {error}")))
        }
        _ => None,
    }
}

fn keep_polling(consumer: &BaseConsumer<Member>, state: &Mutex<State>, leaving: &AtomicBool) {
    let (mut subscribed, mut was_active) = (Vec::new(), false);
    while !leaving.load(Ordering::Relaxed) {
        let changed = Some(&state.lock().topics).filter(|topics| **topics != subscribed).cloned();
        if let Some(topics) = changed {
            // librdkafka refuses an empty list.
            if topics.is_empty() {
                consumer.unsubscribe();
            } else if let Err(error) = consumer.subscribe(&Vec::from_iter(topics.iter().map(String::as_str))) {
                state.lock().refused.get_or_insert(misconfigured(error));
            }
            subscribed = topics;
        }
        let error = consumer.poll(POLL).and_then(Result::err);
        let mut shared = state.lock();
        shared.polled = Some(Instant::now());
        shared.refused = shared.refused.take().or(error.as_ref().and_then(refusal));
        if shared.is_active_standby() != was_active {
            was_active = !was_active;
            tracing::info!("this replica is {} the active one", if was_active { "now" } else { "no longer" });
        }
    }
    // When it is closed with no partition to revoke, librdkafka does not tell the broker that it is leaving.
    if state.lock().owned.is_empty() {
        consumer.unsubscribe();
    }
}

/// Commits synchronously, on its own thread, because rdkafka never reports the result of an asynchronous commit. A
/// rejected commit is routine during a rebalance: the offsets stay unconfirmed and are sent again.
fn keep_committing(consumer: &BaseConsumer<Member>, state: &Mutex<State>, leaving: &AtomicBool) {
    let mut committed = Instant::now();
    while !leaving.load(Ordering::Relaxed) {
        std::thread::sleep(POLL / 2);
        if std::mem::take(&mut state.lock().urgent) || committed.elapsed() >= COMMIT_INTERVAL {
            committed = Instant::now();
            let offsets = state.lock().unconfirmed.clone();
            if send_commit(consumer, &offsets, CommitMode::Sync) {
                state.lock().unconfirmed.retain(|partition, offset| offsets.get(partition) != Some(offset));
            }
        }
    }
}

impl KafkaGroup {
    pub(super) fn join(
        config: &ClientConfig,
        connection: SharedContext,
        topics: &[String],
        standby: Option<Standby>,
    ) -> Result<Self> {
        let (state, leaving) = (Arc::<Mutex<State>>::default(), Arc::<AtomicBool>::default());
        let member = Member { connection, state: state.clone() };
        let consumer: BaseConsumer<Member> = config.create_with_context(member).map_err(misconfigured)?;
        *state.lock() = State { topics: topics.to_vec(), standby, ..State::default() };
        let (done, left) = oneshot::channel();
        let group = Self { state: state.clone(), leaving: leaving.clone(), left: Mutex::new(Some(left)) };
        std::thread::spawn(move || {
            std::thread::scope(|scope| {
                scope.spawn(|| keep_committing(&consumer, &state, &leaving));
                keep_polling(&consumer, &state, &leaving);
            });
            // Dropping the consumer leaves the group. That blocks while Kafka is down, so it is done on this thread.
            drop(consumer);
            let _ = done.send(());
        });
        Ok(group)
    }

    /// Changes the subscribed topics. The rebalance that follows revokes only the partitions that change owner.
    pub fn subscribe(&self, topics: Vec<String>) {
        self.state.lock().topics = topics;
    }

    /// Fails once the broker has permanently rejected this member.
    pub fn check(&self) -> Result<()> {
        self.state.lock().refused.clone().map_or(Ok(()), Err)
    }

    /// The time since the polling thread last finished a poll.
    pub fn since_last_poll(&self) -> Duration {
        self.state.lock().polled.map_or(Duration::ZERO, |polled| polled.elapsed())
    }

    /// Flushes the queued commits and leaves the group, so that the partitions are reassigned at once.
    pub async fn leave(&self) {
        self.flush().await;
        self.leaving.store(true, Ordering::Relaxed);
        let left = self.left.lock().take();
        if let Some(left) = left
            && tokio::time::timeout(FLUSH_TIMEOUT, left).await.is_err()
        {
            let error = KAFKA_UNREACHABLE.error("could not leave the consumer group; the session will expire");
            telemetry::report(&error, None);
        }
    }
}

impl Drop for KafkaGroup {
    fn drop(&mut self) {
        self.leaving.store(true, Ordering::Relaxed);
    }
}

#[async_trait]
impl Group for KafkaGroup {
    fn owned(&self) -> BTreeSet<Partition> {
        let state = self.state.lock();
        if state.gives_way() { BTreeSet::new() } else { state.owned.clone() }
    }

    fn commit(&self, partition: &Partition, offset: i64) {
        let mut state = self.state.lock();
        if state.owned.contains(partition) || state.standby.is_some() && !state.owned.is_empty() {
            state.unconfirmed.insert(partition.clone(), offset);
        }
    }

    async fn flush(&self) {
        let deadline = Instant::now() + FLUSH_TIMEOUT;
        let mut awaited = self.state.lock().unconfirmed.clone();
        while !awaited.is_empty() && Instant::now() < deadline {
            self.state.lock().urgent = true;
            tokio::time::sleep(POLL / 2).await;
            let state = self.state.lock();
            awaited.retain(|partition, offset| state.unconfirmed.get(partition) == Some(offset));
        }
    }
}
