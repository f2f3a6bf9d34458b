//! The simulated consumer group. Each member learns of a rebalance at its own next heartbeat, so two members may both
//! think that they own a partition. The coordinator accepts commits only from members of the current generation.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::Instant;

use super::dice::{one_in, pick};
use super::process::Handle;
use super::world::{Server, State};
use crate::kafka::{Group, Partition};

const SESSION_TIMEOUT: Duration = Duration::from_millis(150);

#[derive(Default)]
pub struct Coordinator {
    members: Vec<usize>,
    owners: BTreeMap<Partition, usize>,
    generation: u64,
    /// The broker's count of changes to its topics, as of the last rebalance.
    metadata: u64,
}

/// One process's own view of the group, which may be outdated.
pub struct Member {
    topics: Vec<String>,
    heard_at: Instant,
    generation: u64,
    owned: BTreeSet<Partition>,
    pending_commits: BTreeMap<Partition, i64>,
}

impl Member {
    pub fn new(topics: Vec<String>) -> Self {
        let (owned, pending_commits) = Default::default();
        Self { topics, heard_at: Instant::now(), generation: 0, owned, pending_commits }
    }
}

impl State {
    /// One round of heartbeats.
    pub fn heartbeat(&mut self) {
        if self.is_down(Server::Broker) {
            return;
        }
        let (now, mut members) = (Instant::now(), Vec::new());
        for (id, process) in self.processes.iter_mut().enumerate() {
            let is_awake = process.is_awake();
            let Some(member) = &mut process.member else { continue };
            if is_awake && !one_in(4) {
                member.heard_at = now;
                if member.generation == self.coordinator.generation {
                    let pending_commits = std::mem::take(&mut member.pending_commits);
                    pending_commits.iter().for_each(|(partition, offset)| self.broker.commit(partition, *offset));
                } else {
                    let owners = self.coordinator.owners.iter();
                    member.owned = owners.filter(|(_, owner)| **owner == id).map(|(own, _)| own.clone()).collect();
                    member
                        .pending_commits
                        .retain(|partition, _| process.is_standby || member.owned.contains(partition));
                    member.generation = self.coordinator.generation;
                }
            }
            if now - member.heard_at < SESSION_TIMEOUT {
                members.push(id);
            }
        }
        let metadata = self.broker.0.lock().changes;
        if (&members, metadata) != (&self.coordinator.members, self.coordinator.metadata) {
            (self.coordinator.members, self.coordinator.metadata) = (members, metadata);
            self.rebalance();
        }
    }

    fn rebalance(&mut self) {
        let before = std::mem::take(&mut self.coordinator.owners);
        for partition in self.broker.partitions() {
            let reads = |id: &usize| self.processes[*id].member.as_ref().unwrap().topics.contains(&partition.topic);
            let readers: Vec<_> = self.coordinator.members.iter().copied().filter(reads).collect();
            if !readers.is_empty() {
                let kept = before.get(&partition).copied().filter(|owner| readers.contains(owner) && one_in(2));
                self.coordinator.owners.insert(partition, kept.unwrap_or_else(|| pick(&readers)));
            }
        }
        self.coordinator.generation += 1;
        let members = self.coordinator.members.clone();
        self.note(format_args!("rebalanced among {members:?}"));
    }
}

#[async_trait]
impl Group for Handle {
    fn owned(&self) -> BTreeSet<Partition> {
        self.world.state().processes[self.id].member.as_ref().map(|member| member.owned.clone()).unwrap_or_default()
    }

    fn commit(&self, partition: &Partition, offset: i64) {
        let mut state = self.world.state();
        state.check_commit(partition, offset);
        let is_standby = state.processes[self.id].is_standby || !state.pipeline().spec.sources.is_empty();
        let may_commit =
            |member: &&mut Member| member.owned.contains(partition) || is_standby && !member.owned.is_empty();
        if let Some(member) = state.processes[self.id].member.as_mut().filter(may_commit) {
            member.pending_commits.insert(partition.clone(), offset);
        }
    }

    async fn flush(&self) {
        let is_flushed = |member: &Member| member.pending_commits.is_empty();
        for _ in 0..10 {
            if self.world.state().processes[self.id].member.as_ref().is_none_or(is_flushed) {
                return;
            }
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
    }
}
