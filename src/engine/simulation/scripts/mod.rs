//! Stories with a fixed plot, for races that a random search meets too seldom. The seed still decides the timing.

pub mod connector;
pub mod erasure;
pub mod lost_records;
pub mod open_transactions;
pub mod sole_owner;
pub mod swap;
pub mod workers;

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::faults::Trap;
use super::pipelines::table;
use super::run::{RunOptions, tuning};
use super::source::{Row, with};
use super::world::{State, World};
use crate::base::settings::Tuning;
use crate::pipeline::spec::{Embed, Spec, View};

/// Like `setting_with`, for replicas that never become sole owners.
async fn setting(options: RunOptions<'_>) -> World {
    setting_with(options, Tuning { cache_bytes: None, ..tuning() }).await
}

/// One replica at rest, with a view of `t0` that holds `t1`, which holds `t2`, and one row in `t0`.
async fn setting_with(options: RunOptions<'_>, tuning: Tuning) -> World {
    let embed = |path: &str, from: &str| Embed {
        path: path.into(),
        many: Some(from.into()),
        matches: [("a".into(), "id".into())].into(),
        ..Embed::default()
    };
    let embed = vec![embed("invoices", "t1"), embed("invoices.lines", "t2")];
    let view = View { name: "v0".into(), from: "t0".into(), embed, ..View::default() };
    let spec = Spec {
        projections: (0..3).map(|number| table(number, &["id"])).collect(),
        views: vec![view],
        ..Spec::default()
    };
    let world = World::create(options, spec, Tuning { lanes: 4, trigger_partitions: 2, ..tuning }, || 1);
    world.state().insert(0, json!({"id": 1}));
    world.run_until_caught_up(1).await;
    world
}

impl State {
    fn insert(&mut self, table: usize, columns: Value) {
        self.source.insert(table, with(&self.source.row(table), columns));
        self.send(false);
    }

    fn update(&mut self, table: usize, row: Row) {
        self.source.update(table, row, false);
        self.send(false);
    }

    fn set_trap(&mut self, id: usize, call: &'static str, only_this_call: bool) {
        self.processes[id].trap = Some(Trap { call, wait: Duration::from_millis(1_500), only_this_call });
    }
}

impl World {
    async fn until(&self, condition: impl Fn(&State) -> bool) {
        let deadline = Instant::now() + Duration::from_secs(10);
        while !condition(&self.state()) {
            assert!(Instant::now() < deadline, "the story has gone off its plot");
            self.tick().await;
        }
    }

    async fn until_trapped(&self, id: usize) {
        self.until(|state| state.processes[id].trap.is_none()).await;
    }

    /// Sends the source's changes, and lets more than the grace period pass.
    async fn send_and_outlast_grace(&self) {
        self.state().send_all();
        let end = Instant::now() + tuning().grace + Duration::from_secs(2);
        self.until(|state| Instant::now() >= end || state.failure.is_some()).await;
    }
}
