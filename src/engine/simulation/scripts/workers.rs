//! Races between workers: two stages at once, a former owner, a growing trigger topic and rollouts.

use serde_json::json;

use super::setting;
use crate::base::value::field;
use crate::engine::simulation::run::RunOptions;
use crate::engine::simulation::source::with;
use crate::engine::simulation::world::{NAME, State, Symptom, World};
use crate::kafka::Compaction;
use crate::pipeline::spec::View;
use crate::projection::stage::own_topic;

/// A line is about to commit when its invoice is inserted, and the invoice's root is built before the line is in.
pub async fn a_line_and_its_invoice_at_once(options: RunOptions<'_>) -> World {
    let world = setting(options).await;
    world.state().set_trap(0, "commit", true);
    world.state().insert(2, json!({"id": 3, "a": 2}));
    world.until_trapped(0).await;
    world.state().insert(1, json!({"id": 2, "a": 1}));
    world.run_until_caught_up(1).await;
    world
}

pub async fn a_former_owner_writes_its_batch(options: RunOptions<'_>) -> World {
    a_former_owner_carries_on(options, "begin").await
}

pub async fn a_former_owner_clears_its_pending_keys(options: RunOptions<'_>) -> World {
    a_former_owner_carries_on(options, "produce").await
}

/// An owner stalls before a call. The next one dies with triggers to send, and then the first carries on.
async fn a_former_owner_carries_on(options: RunOptions<'_>, call: &'static str) -> World {
    let world = setting(options).await;
    world.state().set_trap(0, call, false);
    world.state().insert(0, json!({"id": 2}));
    world.until_trapped(0).await;

    let pipeline = world.state().pipeline();
    let next = world.start_replica(pipeline);
    world.until(|state| state.store.documents("v0").len() == 2).await;
    world.state().set_trap(next, "produce", false);
    world.state().insert(0, json!({"id": 3}));
    world.until_trapped(next).await;
    world.state().processes[next].alive = false;
    world.run_until_caught_up(1).await;
    world
}

/// An owner stalls before a fetch. A row changes, and the next owner is about to commit its document when the row
/// changes back. The first owner then reads both triggers, and finds that the stored document is right.
pub async fn a_former_owner_finds_nothing_to_build(options: RunOptions<'_>) -> World {
    let world = setting(options).await;
    world.state().set_trap(0, "fetch", false);
    world.until_trapped(0).await;

    let pipeline = world.state().pipeline();
    let next = world.start_replica(pipeline);
    let original = world.state().source.tables[0].rows[0].clone();
    let changed = with(&original, json!({"note": "changed"}));
    let is_changed = |state: &State| field(&state.store.documents("t0")[0], "note") == Some("changed".into());
    world.state().update(0, changed);
    world.until(is_changed).await;
    world.state().set_trap(next, "commit", true);
    world.until_trapped(next).await;
    world.state().update(0, original);
    world.run_until_caught_up(1).await;
    world
}

/// A new root's document is about to commit when the trigger topic grows and the root is deleted.
pub async fn a_root_is_deleted_as_the_trigger_topic_grows(options: RunOptions<'_>) -> World {
    let world = setting(options).await;
    world.state().insert(0, json!({"id": fastrand::i32(2..100)}));
    world.until(|state| state.store.documents("t0").len() == 2).await;
    world.state().set_trap(0, "commit", true);
    world.ticks(8).await;
    {
        let mut state = world.state();
        state.broker.0.lock().create_topic(&state.topic_of("v0"), 3);
        let root = state.source.tables[0].rows[1].clone();
        state.source.delete(0, &root, None);
    }
    world.run_until_caught_up(1).await;
    world
}

/// A new replica has built a new view, and a root is inserted while an old one may still own its partition.
pub async fn a_root_is_inserted_during_a_rollout(options: RunOptions<'_>) -> World {
    let world = setting(options).await;
    // The old replica's monitor would end it too, within a moment. It is kept waiting for Kafka.
    world.state().set_trap(0, "bounds", true);
    world.until_trapped(0).await;
    let mut spec = world.state().pipeline().spec.clone();
    spec.views.push(View { name: "v1".into(), from: "t0".into(), ..View::default() });
    world.state().deploy(spec);
    let pipeline = world.state().pipeline();
    world.start_replica(pipeline);
    world.until(|state| state.store.documents("v1").len() == 1).await;
    world.ticks(4).await;
    world.state().insert(0, json!({"id": 2}));
    world.until(|state| state.store.documents("t0").len() == 2).await;
    world.run_until_caught_up(1).await;
    world
}

/// The broker refuses the topic of a new replica's new view, and a root is inserted. Later the broker relents.
pub async fn the_broker_refuses_a_new_views_topic(options: RunOptions<'_>) -> World {
    let world = setting(options).await;
    let mut spec = world.state().pipeline().spec.clone();
    spec.views.push(View { name: "v1".into(), from: "t0".into(), ..View::default() });
    world.state().refused_topic = Some(own_topic(NAME, "v1"));
    world.state().deploy(spec);
    let pipeline = world.state().pipeline();
    world.start_replica(pipeline);
    world.send_and_outlast_grace().await;
    world.state().insert(0, json!({"id": 2}));
    world.send_and_outlast_grace().await;
    if world.state().store.documents("v0").len() != 2 {
        world.state().fail(Symptom::Halted, "the running view has stopped");
    }
    world.state().refused_topic = None;
    world.run_until_caught_up(1).await;
    world
}

/// A projection gains a column. The worker meets an update that omits it, while the reload waits for the topic's settings.
pub async fn an_update_omits_a_column_that_is_not_yet_reloaded(options: RunOptions<'_>) -> World {
    let world = setting(options).await;
    let wide = world.state().pipeline().spec.clone();
    let mut narrow = wide.clone();
    narrow.projections[0].columns = Some(["id", "a", "note"].map(Into::into).into());
    world.state().deploy(narrow);
    world.run_until_caught_up(1).await;

    world.state().processes.iter_mut().for_each(|process| process.alive = false);
    world.state().deploy(wide);
    let row = with(&world.state().source.tables[0].rows[0], json!({"note": "changed"}));
    world.state().source.update(0, row, true);
    world.state().send_all();
    let pipeline = world.state().pipeline();
    let topic = world.state().topic_of("t0");
    world.state().broker.0.lock().compaction.insert(topic, Compaction::Hidden);
    world.start_replica(pipeline);
    world.ticks(80).await;
    world.state().broker.0.lock().compaction.clear();
    world.run_until_caught_up(1).await;
    world
}
