//! Faults injected just before and just after each call to Kafka or MongoDB: delays, errors, stalls, crashes and
//! elections. A call that fails afterwards has still taken effect, like a commit whose reply is lost.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::dice::{millis, one_in, pick};
use super::hazard::Hazard;
use super::process::Handle;
use super::world::{Server, State};
use crate::base::error::{Attempt, Fault, KAFKA_UNREACHABLE, MONGODB_UNREACHABLE};

/// Faults are this many times rarer on polls. Most calls are idle workers' polls, where a fault reveals little.
const POLL_RARITY_FACTOR: u32 = 12;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Call {
    pub server: Server,
    pub name: &'static str,
    /// True for the calls that apply records, such as a produce or a call in a transaction. False for polls.
    pub is_work: bool,
}

/// For `scripts`: delays a process just before its next call with this name.
pub struct Trap {
    pub call: &'static str,
    pub wait: Duration,
    /// If true, only this call waits. Otherwise the whole process stalls.
    pub only_this_call: bool,
}

pub fn outage(server: Server) -> Fault {
    match server {
        Server::Store => MONGODB_UNREACHABLE.error("simulated").into(),
        Server::Broker => KAFKA_UNREACHABLE.error("simulated").into(),
    }
}

impl State {
    fn stall(&mut self, id: usize, duration: Duration) {
        let until = self.processes[id].stalled_until.max(Instant::now() + duration);
        self.processes[id].stalled_until = until;
        self.extend_faults(until);
    }

    /// If the process has a trap for this call, fires it and returns when the call may continue.
    fn fire_trap(&mut self, id: usize, call: Call) -> Option<Instant> {
        let trap = self.processes[id].trap.take_if(|trap| trap.call == call.name)?;
        self.note(format_args!("p{id} is held up before {}", call.name));
        self.extend_faults(Instant::now() + trap.wait);
        if !trap.only_this_call {
            self.stall(id, trap.wait);
        }
        Some(Instant::now() + trap.wait)
    }

    /// May inject a random fault. Returns whether the call should fail.
    fn inject_fault(&mut self, id: usize, call: Call, side: &str) -> bool {
        if !one_in(self.fault_rarity.saturating_mul(if call.is_work { 1 } else { POLL_RARITY_FACTOR })) {
            return false;
        }
        let hazard = pick(&[Hazard::Crash, Hazard::Stall, Hazard::FailedCall, Hazard::FailedCall, Hazard::Election]);
        if !self.is_enabled(hazard) {
            return false;
        }
        self.strike(hazard, format_args!("p{id} {side} {}", call.name));
        match hazard {
            Hazard::Crash => self.processes[id].alive = false,
            Hazard::Stall => self.stall(id, millis(100, 1_500)),
            Hazard::Election => self.store.step_down(),
            _ => return true,
        }
        false
    }
}

impl Handle {
    /// Simulates the network for a request or for its reply. Never returns if the process has crashed.
    async fn network_hop(&self, call: Call, side: &str) -> Attempt<()> {
        let fails = self.world.state().inject_fault(self.id, call, side);
        let delay = match fastrand::u8(..if call.is_work { 100 } else { 250 }) {
            0 => millis(10, 100),
            1..=20 => millis(1, 5),
            _ => Duration::ZERO,
        };
        let mut until = Instant::now() + delay;
        loop {
            let (alive, is_down) = {
                let state = self.world.state();
                until = until.max(state.processes[self.id].stalled_until);
                (state.processes[self.id].alive, state.is_down(call.server))
            };
            if !alive {
                return std::future::pending().await;
            } else if until <= Instant::now() {
                return if fails || is_down { Err(outage(call.server)) } else { Ok(()) };
            }
            sleep_until(until).await;
        }
    }

    pub async fn before(&self, call: Call) -> Attempt<()> {
        let held = self.world.state().fire_trap(self.id, call);
        if let Some(until) = held {
            sleep_until(until).await;
        }
        self.network_hop(call, "before").await
    }

    /// Runs once the call has taken effect: checks what it committed, then simulates the reply that carries `outcome`.
    pub async fn after<T>(&self, call: Call, outcome: Attempt<T>) -> Attempt<T> {
        self.world.state().check_writes(self.id);
        self.network_hop(call, "after").await.and(outcome)
    }

    pub async fn call<T>(&self, call: Call, effect: impl Future<Output = Attempt<T>>) -> Attempt<T> {
        self.before(call).await?;
        self.after(call, effect.await).await
    }

    /// Decides whether this write fails now and still arrives later. If so, returns when it arrives.
    pub fn late_write_at(&self, call: Call) -> Option<Instant> {
        let mut state = self.world.state();
        if !state.is_enabled(Hazard::LateWrite) || !one_in(state.fault_rarity / 2) {
            return None;
        }
        let until = Instant::now() + millis(1, 800);
        state.strike(Hazard::LateWrite, format_args!("p{} {}", self.id, call.name));
        state.extend_faults(until);
        Some(until)
    }
}
