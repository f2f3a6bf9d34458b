//! Injects the hazards that are not tied to a call, such as outages, rollouts and restores. None makes a change
//! invalid, and the service or the operator must recover whatever is lost, so the final data must still match `oracle`.

use tokio::time::Instant;

use super::dice::{millis, one_in, pick};
use super::hazard::Hazard;
use super::operator::Command;
use super::pipelines;
use super::whole::STREAM;
use super::world::{Server, State, World};
use crate::base::clock;
use crate::engine::operations::reset::Target;
use crate::kafka::memory::PartitionLog;
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::memory::inspect::Backup;

pub struct Chaos {
    /// How many replicas should run.
    pub replicas: usize,
    /// The latest backup of MongoDB, and the checkpoints in it.
    backup: Option<(Backup, Vec<Checkpoint>)>,
    /// The backup that `Hazard::ReplacedCollection` restores single collections from.
    copy: Option<Backup>,
}

/// What is left to do once the state is unlocked.
enum FollowUp {
    Nothing,
    Command(String, Command),
    OldReplica,
}

pub fn trim(segment: &mut PartitionLog, start: i64) {
    segment.bounds.start = start.clamp(segment.bounds.start, segment.open.unwrap_or(segment.bounds.end));
    segment.records.retain(|record| record.offset >= segment.bounds.start);
}

fn has_halt(checkpoints: &[Checkpoint]) -> bool {
    checkpoints.iter().any(|checkpoint| checkpoint.halt.is_some())
}

impl Chaos {
    pub fn new(replicas: usize) -> Self {
        Self { replicas, backup: None, copy: None }
    }

    /// Injects a hazard, unless the current state rules it out.
    pub fn strike(&mut self, world: &World, hazard: Hazard) {
        let follow_up = {
            let mut state = world.state();
            let Some(follow_up) = self.attempt(&mut state, hazard) else { return };
            state.strike(hazard, "");
            follow_up
        };
        match follow_up {
            FollowUp::Nothing => {}
            FollowUp::Command(stream, command) => world.run_command(stream, command),
            FollowUp::OldReplica => {
                let old = pick(&world.state().pipelines);
                world.start_replica(old);
            }
        }
    }

    fn attempt(&mut self, state: &mut State, hazard: Hazard) -> Option<FollowUp> {
        state.source.commit();
        match hazard {
            Hazard::Redelivery => state.connector.restart(&state.source),
            Hazard::ConnectorCrash => {
                // A long outage would halt on a unique value or a key that a lost change frees. Only heartbeats, which
                // are not simulated, let the service distinguish that from a real duplicate.
                let is_long = !state.is_enabled(Hazard::Unique) && !state.is_enabled(Hazard::Move) && one_in(3);
                let until = Instant::now() + if is_long { millis(7_000, 9_000) } else { millis(50, 500) };
                let hazards = state.hazards.clone();
                (0..fastrand::usize(..12)).for_each(|_| state.happened.extend(state.source.change(&hazards)));
                state.source.commit();
                let places = state.connector.crash(&state.source, &mut state.broker.0.lock(), until)?;
                state.note_sent(places);
                state.extend_faults(until);
            }
            Hazard::Failover if state.connector.is_done(&state.source) => state.source.fail_over(),
            Hazard::Snapshot if one_in(2) => {
                state.source.snapshot(&Vec::from_iter((0..state.source.tables.len()).filter(|_| !one_in(3))));
            }
            Hazard::Blackout if one_in(2) => state.source.black_out(),
            Hazard::ProducerClock => state.connector.skew = pick(&[0, -3_600_000, 3_600_000, 40, -40]),
            Hazard::ReplicaClock => clock::SKEW.set(3_600_000 - clock::SKEW.get()),
            Hazard::ChangedSettings if one_in(2) => state.deploy(pipelines::change_settings(&state.pipeline().spec)),
            Hazard::ReplacedCollection | Hazard::LostRecords | Hazard::Compaction | Hazard::RestoredPartition => {
                if hazard == Hazard::ReplacedCollection && self.copy.is_none() {
                    self.copy = Some(state.store.back_up());
                }
                let at = fastrand::choice(state.checkpoints()).filter(|_| hazard == Hazard::Compaction || one_in(2))?;
                let at = Some(at).filter(|at| at.stream != STREAM)?;
                state.damage(hazard, &at, self.copy.as_ref().filter(|_| one_in(2)))?
            }
            Hazard::Poison if state.connector.can_send(&state.source) => state.send(true),
            Hazard::Outage => {
                let until = Instant::now() + millis(50, 1_000);
                state.down_until.insert(pick(&[Server::Store, Server::Broker]), until);
                state.extend_faults(until);
            }
            Hazard::Scaling => self.replicas = fastrand::usize(1..=3),
            Hazard::ReplicaMode => state.tuning.is_standby ^= true,
            // An old pod may restart in the middle of a rollout.
            Hazard::Rollout if state.pipelines.len() > 1 && one_in(4) => return Some(FollowUp::OldReplica),
            Hazard::Rollout => {
                state.deploy(pipelines::revise(&state.pipeline().spec, state.is_enabled(Hazard::Unique)))
            }
            Hazard::Restore => self.restore(state)?,
            Hazard::ExpiredOffsets => {
                state.broker.0.lock().segments.values_mut().for_each(|segment| segment.commit = None)
            }
            Hazard::OffsetGap | Hazard::AddedPartition | Hazard::Retention | Hazard::OpenTransaction => {
                self.alter_source(state, hazard)?
            }
            Hazard::TriggersDeleted | Hazard::TriggersTrimmed | Hazard::TriggersGrown => alter_triggers(state, hazard)?,
            Hazard::GroupRewind | Hazard::StrayOffset | Hazard::Rewind | Hazard::Pause | Hazard::Reload => {
                return intervene(state, hazard);
            }
            _ => return None,
        }
        Some(FollowUp::Nothing)
    }

    /// Takes a backup of MongoDB, or restores the latest.
    fn restore(&mut self, state: &mut State) -> Option<()> {
        let Some((backup, checkpoints)) = self.backup.as_ref().filter(|_| !one_in(4)) else {
            state.note("backed up");
            self.backup = Some((state.store.back_up(), state.checkpoints()));
            return None;
        };
        // The service would apply the operator's offset to an older halt in the backup, and skip valid records.
        if state.is_operating() || has_halt(checkpoints) && state.has_external_offset() {
            return None;
        }
        state.store.restore(backup);
        state.replace_vanished_snapshots();
        state.damaged_at = clock::exact().timestamp_millis();
        Some(())
    }

    fn alter_source(&self, state: &mut State, hazard: Hazard) -> Option<()> {
        let checkpoints = state.checkpoints();
        let at =
            fastrand::choice(checkpoints.iter().filter(|at| state.table_of(&at.stream).is_some()).collect::<Vec<_>>())?;
        let (partition, mut broker) = (state.partition_of(at), state.broker.0.lock());
        match hazard {
            Hazard::OffsetGap => broker.segments.get_mut(&partition)?.bounds.end += fastrand::i64(1..=3),
            Hazard::OpenTransaction => {
                let segment = broker.segments.get_mut(&partition)?;
                segment.open = segment.open.is_none().then_some(segment.bounds.end);
            }
            Hazard::AddedPartition => {
                let count = Some(broker.topics[&partition.topic].partitions + 1).filter(|count| *count <= 4)?;
                broker.create_topic(&partition.topic, count);
            }
            _ => {
                let applied = match &self.backup {
                    Some((_, saved)) => saved.iter().find(|saved| saved.id == at.id)?.offset,
                    None => state.reached[&(at.stream.clone(), at.partition)],
                };
                // A restore moves the checkpoint back, so it may be behind `applied`.
                let applied = if state.is_enabled(Hazard::Restore) { applied.min(at.offset) } else { applied };
                trim(broker.segments.get_mut(&partition)?, applied);
            }
        }
        Some(())
    }
}

fn alter_triggers(state: &mut State, hazard: Hazard) -> Option<()> {
    let topic = state.topic_of(&fastrand::choice(&state.pipeline().views)?.name);
    let mut broker = state.broker.0.lock();
    let partitions = broker.topics.get(&topic)?.partitions;
    match hazard {
        Hazard::TriggersGrown => broker.create_topic(&topic, (partitions + 1).min(5)),
        Hazard::TriggersDeleted => broker.delete_topic(&topic),
        _ => {
            for (_, segment) in broker.segments.iter_mut().filter(|(partition, _)| partition.topic == topic) {
                trim(segment, segment.bounds.end - fastrand::i64(0..=2));
            }
        }
    }
    Some(())
}

/// An operator pauses, reloads, rebuilds or resets a stream unprompted, rather than to fix a halt.
fn intervene(state: &mut State, hazard: Hazard) -> Option<FollowUp> {
    let checkpoints = state.checkpoints();
    let at = fastrand::choice(&checkpoints).filter(|_| !state.is_operating())?;
    let partition = state.partition_of(at);
    let bounds = state.broker.0.lock().segments.get(&partition)?.bounds.clone();
    let earlier = fastrand::i64(0..=at.offset);
    let command = match hazard {
        Hazard::Pause => Command::Pause(true),
        Hazard::Reload => Command::Reload,
        Hazard::Rewind if one_in(3) => Command::Reset(None, Target::Earliest),
        Hazard::Rewind if state.table_of(&at.stream).is_none() && one_in(3) => Command::Rebuild,
        // Skipping triggers loses nothing, because the view is then rebuilt.
        Hazard::Rewind if state.table_of(&at.stream).is_none() && one_in(2) => Command::Reset(None, Target::Latest),
        Hazard::Rewind => Command::Reset(Some(at.partition), Target::Offset(earlier)),
        Hazard::GroupRewind => {
            state.set_group_offset(&partition, earlier);
            return Some(FollowUp::Nothing);
        }
        // During a halt, the service would take a stray offset for the operator's decision to skip.
        _ if has_halt(&checkpoints) => return None,
        _ => {
            state.set_group_offset(&partition, bounds.end + pick(&[0, 0, 0, 2]));
            return Some(FollowUp::Nothing);
        }
    };
    Some(FollowUp::Command(at.stream.clone(), command))
}
