//! Races around a sole owner: with its own other lanes, with a replica that joins, and with one that has died.

use serde_json::json;

use super::setting_with;
use crate::engine::simulation::run::{RunOptions, tuning};
use crate::engine::simulation::source::with;
use crate::engine::simulation::world::{NAME, State, World};
use crate::pipeline::spec::View;
use crate::store::formats::owner;

impl State {
    fn has_sole_owner(&self) -> bool {
        self.store.document(owner::COLLECTION, NAME.into()).is_some()
    }
}

/// A sole owner whose cache holds customer 1 and its invoice 2.
pub(super) async fn setting(options: RunOptions<'_>) -> World {
    let world = setting_with(options, tuning()).await;
    world.state().insert(1, json!({"id": 2, "a": 1}));
    world.run_until_caught_up(1).await;
    assert!(world.state().has_sole_owner());
    world
}

/// A line's step is about to commit, having found no invoice, when the invoice is inserted.
pub async fn an_invoice_arrives_during_its_lines_step(options: RunOptions<'_>) -> World {
    let world = setting(options).await;
    world.state().set_trap(0, "commit", true);
    world.state().insert(2, json!({"id": 4, "a": 3}));
    world.until_trapped(0).await;
    world.state().insert(1, json!({"id": 3, "a": 1}));
    world.run_until_caught_up(1).await;
    world
}

/// A line's step is held up while a replica joins, which may get the invoices and the view, and changes the invoice.
pub async fn a_replica_joins_during_a_step(options: RunOptions<'_>) -> World {
    let world = setting(options).await;
    world.state().set_trap(0, "begin", true);
    world.state().insert(2, json!({"id": 3, "a": 2}));
    world.until_trapped(0).await;
    let pipeline = world.state().pipeline();
    world.start_replica(pipeline);
    world.ticks(24).await;
    let invoice = with(&world.state().source.tables[1].rows[0], json!({"note": "changed"}));
    world.state().update(1, invoice);
    world.run_until_caught_up(2).await;
    world
}

/// One of two replicas dies with a line's pending keys. The other becomes sole owner, and changes another document.
pub async fn a_sole_owner_inherits_pending_keys(options: RunOptions<'_>) -> World {
    let world = setting(options).await;
    world.run_until_caught_up(2).await;
    let replicas = world.state().replicas();
    replicas.iter().for_each(|id| world.state().set_trap(*id, "produce", false));
    world.state().insert(2, json!({"id": 3, "a": 2}));
    world.until(|state| state.store.documents("t2").len() == 1).await;
    world.ticks(4).await;
    for id in replicas {
        let process = &mut world.state().processes[id];
        process.alive = process.trap.take().is_some();
    }
    world.state().insert(0, json!({"id": 9}));
    world.run_until_caught_up(1).await;
    world
}

/// A new view's backfill is about to insert a root's document when the root is deleted.
pub async fn a_root_is_deleted_during_a_backfill(options: RunOptions<'_>) -> World {
    let world = setting(options).await;
    let mut spec = world.state().pipeline().spec.clone();
    spec.views.push(View { name: "v1".into(), from: "t0".into(), ..View::default() });
    world.state().deploy(spec);
    world.state().processes[0].stop.cancel();
    world.until(|state| !state.processes[0].alive).await;
    let pipeline = world.state().pipeline();
    let next = world.start_replica(pipeline);
    let has_begun = |state: &State| {
        let mut backfills = state.checkpoints().into_iter().filter(|at| at.stream == "v1").map(|at| at.backfill);
        backfills.any(|backfill| backfill.is_none_or(|backfill| backfill.cursor.is_some()))
    };
    while !has_begun(&world.state()) {
        world.state().heartbeat();
        tokio::time::sleep(std::time::Duration::from_millis(1)).await;
    }
    world.state().set_trap(next, "commit", true);
    let root = world.state().source.tables[0].rows[0].clone();
    world.state().source.delete(0, &root, None);
    world.run_until_caught_up(1).await;
    world
}
