//! An operator, who runs the real commands one at a time, each as a process that can meet faults like any other.

use super::connector::Poison;
use super::dice::one_in;
use super::world::{State, World};
use crate::deployment::Deployment;
use crate::error::Attempt;
use crate::log::{Commit, Partition};
use crate::ops::reset::{Reset, Target, reset};
use crate::ops::{rebuild, replace_value, set_paused};
use crate::sync::lock;

#[derive(Debug, Clone)]
pub enum Command {
    Pause(bool),
    Rebuild,
    Reset(Option<i32>, Target),
    Replace(i32, Vec<u8>),
}

impl State {
    pub fn is_operating(&self) -> bool {
        self.processes.iter().any(|process| process.alive && process.pipeline.is_none())
    }

    /// Kafka's own tool, which works only on an empty group: every replica is stopped first.
    pub fn set_group_offset(&mut self, partition: &Partition, offset: i64) {
        self.note(format_args!("the group is set to {offset} in {partition:?}"));
        for process in &mut self.processes {
            (process.alive, process.member) = (false, None);
        }
        self.store.step_down();
        if let Some(segment) = lock(&self.log.0).segments.get_mut(partition) {
            segment.commit = Some(Commit { offset, ours: false });
        }
    }

    /// The stream and command that answer a halt or end a pause, if there is one.
    fn remedy(&mut self) -> Option<(String, Command)> {
        let pipeline = self.pipeline();
        let mut stopped = self.checkpoints();
        stopped.retain(|at| {
            self.table_of(&at.stream).is_some() || pipeline.views.iter().any(|view| view.name == at.stream)
        });
        let at = stopped.into_iter().find(|at| at.paused || at.halt.is_some())?;
        let Some(offset) = at.halt.as_ref().and_then(|halt| halt.offset).filter(|_| !at.paused) else {
            return Some((at.stream, Command::Pause(false)));
        };
        let place = (self.table_of(&at.stream)?, at.partition, offset);
        let command = match self.connector.sent.get(&place)?.poison.clone()? {
            Poison::Garbled(value) => Command::Replace(at.partition, value),
            Poison::Junk if one_in(3) => {
                self.set_group_offset(&self.partition_of(&at), offset + 1);
                return None;
            }
            Poison::Junk => Command::Reset(Some(at.partition), Target::Offset(offset + 1)),
        };
        Some((at.stream, command))
    }
}

impl World {
    pub fn operate(&self, stream: String, command: Command) {
        let (handle, pipeline) = (self.process(None), self.state().pipeline());
        self.state().note(format_args!("p{} runs {command:?} on {stream}", handle.id));
        tokio::spawn(async move {
            let outcome: Attempt<()> = async {
                let deployment = Deployment::attach(handle.site(), pipeline).await?;
                let Some(stream) = deployment.streams.iter().find(|known| known.name == stream) else { return Ok(()) };
                match command {
                    Command::Pause(paused) => set_paused(&deployment, stream, paused).await.map(drop),
                    Command::Rebuild => rebuild(&deployment, stream).await,
                    Command::Reset(partition, target) => {
                        reset(&deployment, stream, Reset { partition, target, execute: true }).await.map(drop)
                    }
                    Command::Replace(partition, value) => {
                        replace_value(&deployment, stream, Some(partition), &value).await.map(drop)
                    }
                }
            }
            .await;
            let mut state = handle.world.state();
            state.note(format_args!("p{} ends with {outcome:?}", handle.id));
            state.processes[handle.id].alive = false;
        });
    }

    /// Looks at the status, and deals with one halt or pause.
    pub fn attend(&self) {
        let remedy = {
            let mut state = self.state();
            // An offset that Kafka's tool has set needs time to be seen.
            let is_ready = !state.is_operating() && !state.has_unmarked_offset();
            is_ready.then(|| state.remedy()).flatten()
        };
        if let Some((stream, command)) = remedy {
            self.operate(stream, command);
        }
    }
}

impl State {
    pub fn has_unmarked_offset(&self) -> bool {
        let broker = lock(&self.log.0);
        let mut sources = broker.segments.iter().filter(|(partition, _)| partition.topic.starts_with("source."));
        sources.any(|(_, segment)| segment.commit.is_some_and(|commit| !commit.ours))
    }
}
