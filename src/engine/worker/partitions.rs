//! The partitions that are assigned to this replica, and the state that each is in. Does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::failure::Trouble;
use super::scheduler::Pace;
use crate::kafka::Partition;
use crate::projection::stage::{Context, PartitionBatch};
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::formats::evidence::Fingerprint;
use crate::view::PartitionState;

/// How soon a partition that could not be taken over is tried again.
const START_RETRY: Duration = Duration::from_millis(500);

pub enum State {
    /// Not being read. `seen_token` is the checkpoint's token after this replica took the partition over and found it
    /// paused or halted. Without one, the partition is taken over at `due` even though its topic is stopped.
    Stopped {
        due: Instant,
        seen_token: Option<i64>,
    },
    Ready(Box<Claim>),
    /// A lane has the claim.
    Busy {
        must_stop: bool,
    },
}

/// What a replica knows about a partition that it has taken over. After a fault, it starts again from MongoDB.
pub struct Claim {
    pub part: PartitionBatch,
    pub build: PartitionState,
    /// The last record applied, until it has been fetched again and compared. See `continuity`.
    pub unverified_record: Option<Fingerprint>,
    /// While `part.unsaved` is set: when that batch ended.
    pub unsaved_since: Instant,
}

pub struct Slot {
    /// An index into `Context::streams`.
    pub stream: usize,
    pub state: State,
    /// The pace of the partition's two queues: its records, and the pages of its background work.
    pub records: Pace,
    pub pages: Pace,
    pub trouble: Trouble,
    /// The last delay before retrying a halt.
    pub backoff: Option<Duration>,
}

impl Slot {
    pub fn claim(&self) -> Option<&Claim> {
        if let State::Ready(claim) = &self.state { Some(claim) } else { None }
    }

    pub fn claim_mut(&mut self) -> Option<&mut Claim> {
        if let State::Ready(claim) = &mut self.state { Some(claim) } else { None }
    }

    pub fn checkpoint(&self) -> Option<&Checkpoint> {
        self.claim().map(|claim| &claim.part.checkpoint)
    }

    /// The token that the checkpoint has, if nobody has written it since this replica did.
    pub fn token_mut(&mut self) -> Option<&mut i64> {
        match &mut self.state {
            State::Stopped { seen_token, .. } => seen_token.as_mut(),
            State::Ready(claim) => Some(&mut claim.part.checkpoint.token),
            State::Busy { .. } => None,
        }
    }

    /// Drops the claim. The partition is then taken over again, if it is still assigned.
    pub fn stop(&mut self) {
        self.state = match self.state {
            State::Busy { .. } => State::Busy { must_stop: true },
            _ => State::Stopped { due: Instant::now(), seen_token: None },
        };
    }

    /// Hands the claim to a lane.
    pub fn lend(&mut self) -> Option<Box<Claim>> {
        self.claim()?;
        match std::mem::replace(&mut self.state, State::Busy { must_stop: false }) {
            State::Ready(claim) => Some(claim),
            _ => None,
        }
    }

    pub fn give_back(&mut self, claim: Box<Claim>) {
        if !matches!(std::mem::replace(&mut self.state, State::Ready(claim)), State::Busy { must_stop: false }) {
            self.stop();
        }
    }

    /// Whether to take this partition over now, given its stored checkpoint and whether its topic has halted.
    fn should_start(&self, stored: Option<&Checkpoint>, topic_halted: bool) -> bool {
        let State::Stopped { due, seen_token } = self.state else { return false };
        let is_due = Instant::now() >= due;
        match stored {
            // Retry a halt after its backoff, or at once if the token has changed, as after an operator's `resume`.
            Some(stored) if stored.halt.is_some() && seen_token.is_some() => {
                !stored.paused && (is_due || seen_token != Some(stored.token))
            }
            Some(stored) if stored.paused || topic_halted => is_due && seen_token != Some(stored.token),
            _ => is_due || self.backoff.is_some(),
        }
    }
}

#[derive(Default)]
pub struct Partitions {
    pub slots: BTreeMap<Partition, Slot>,
    /// By stream: the partitions that wait to be taken over.
    pub starts: BTreeMap<usize, Vec<Partition>>,
}

impl Partitions {
    /// Brings the slots in line with the assigned partitions, each given with its stream.
    pub fn assign(&mut self, context: &Context, assigned: BTreeMap<Partition, usize>) {
        self.slots.retain(|partition, slot| {
            if !assigned.contains_key(partition) {
                slot.stop();
            }
            assigned.contains_key(partition) || matches!(slot.state, State::Busy { .. })
        });
        let most = context.deps.tuning.batch.records;
        for (partition, stream) in assigned {
            self.slots.entry(partition).or_insert_with(|| Slot {
                stream,
                state: State::Stopped { due: Instant::now(), seen_token: None },
                records: Pace::new(most, most),
                pages: Pace::new(1, most),
                trouble: Trouble::default(),
                backoff: None,
            });
        }
    }

    /// Stops the partitions that are fenced or whose topic has halted, and queues those that are due in `starts`.
    pub fn compare(&mut self, context: &Context, stored: &[Checkpoint]) {
        let halted: BTreeSet<_> = stored.iter().filter(|it| it.halt.is_some()).map(|it| &it.stream).collect();
        let stored: BTreeMap<_, _> = stored.iter().map(|it| ((&it.stream, it.partition), it)).collect();
        let waiting: BTreeSet<_> = std::mem::take(&mut self.starts).into_values().flatten().collect();
        for (partition, slot) in &mut self.slots {
            let name = &context.streams[slot.stream].name;
            let (stored, topic_halted) = (stored.get(&(name, partition.number)).copied(), halted.contains(name));
            // A busy partition's own write tells whether it is fenced.
            let is_fenced = slot.checkpoint().is_some_and(|own| stored.is_none_or(|stored| stored.token != own.token));
            let is_reading = !matches!(slot.state, State::Stopped { .. });
            if is_fenced || is_reading && topic_halted && stored.is_none_or(|stored| stored.halt.is_none()) {
                slot.stop();
            }
            if slot.should_start(stored, topic_halted) || waiting.contains(partition) {
                slot.state = State::Stopped { due: Instant::now() + START_RETRY, seen_token: None };
                slot.backoff = slot.backoff.filter(|_| stored.is_some_and(|stored| stored.halt.is_some()));
                self.starts.entry(slot.stream).or_default().push(partition.clone());
            }
        }
    }

    /// Drops every claim, even those that lanes have.
    pub fn stop_all(&mut self) {
        self.starts.clear();
        for slot in self.slots.values_mut().filter(|slot| !matches!(slot.state, State::Stopped { .. })) {
            slot.state = State::Stopped { due: Instant::now(), seen_token: None };
        }
    }

    pub fn of_topic(&mut self, topic: &str) -> impl Iterator<Item = (&Partition, &mut Slot)> {
        self.slots.range_mut(Partition::new(topic, 0)..=Partition::new(topic, i32::MAX))
    }
}
