//! Stories with a fixed plot, for races that a random search meets too seldom. The seed still decides the timing.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::chaos::trim;
use super::faults::Trap;
use super::keys::Layout;
use super::pipelines::table;
use super::run::{RunOptions, tuning};
use super::source::{IDS, Row, with};
use super::world::{State, World};
use crate::base::error::OUT_OF_ORDER;
use crate::base::settings::{BatchLimit, Tuning};
use crate::base::value::field;
use crate::kafka::{Compaction, Partition};
use crate::pipeline::spec::{Embed, Spec, View};

/// One replica at rest, with a view of `t0` that holds `t1`, which holds `t2`, and one row in `t0`.
async fn setting(options: RunOptions<'_>) -> World {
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
    let world = World::create(options, spec, Tuning { workers: 2, trigger_partitions: 2, ..tuning() }, || 1);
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
}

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
    for _ in 0..8 {
        world.tick().await;
    }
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
    for _ in 0..4 {
        world.tick().await;
    }
    world.state().insert(0, json!({"id": 2}));
    world.until(|state| state.store.documents("t0").len() == 2).await;
    world.run_until_caught_up(1).await;
    world
}

/// Within one millisecond a row changes, its key moves to a new partition, and it changes again. The messages have no
/// source position.
pub async fn two_changes_with_no_order(options: RunOptions<'_>) -> World {
    let world = setting(options).await;
    for (note, partitions) in [("first", 1), ("second", fastrand::i32(2..=4))] {
        let mut state = world.state();
        let row = with(&state.source.tables[0].rows[0], json!({"note": note}));
        state.source.update(0, row.clone(), false);
        state.source.events.last_mut().unwrap().message.value =
            Some(json!({"op": "u", "after": row}).to_string().into());
        state.broker.0.lock().create_topic(&state.topic_of("t0"), partitions);
        state.send(false);
    }
    world.run_until_caught_up(1).await;
    world
}

/// A row changes. The connector then sends the row's insert again, and nothing more.
pub async fn a_connector_stops_while_it_repeats_itself(options: RunOptions<'_>) -> World {
    let world = setting(options).await;
    {
        let mut state = world.state();
        let (row, insert) =
            (with(&state.source.tables[0].rows[0], json!({"note": "new"})), state.source.events[0].clone());
        state.source.update(0, row, false);
        state.source.events.push(insert);
    }
    world.run_until_caught_up(1).await;
    world
}

/// A key update changes only a column that the projection's key lacks. After a failover the row is deleted, and its
/// first record key is used again. The update's create, which leaves out unchanged values, is read seconds later.
pub async fn a_key_updates_create_is_read_late(options: RunOptions<'_>) -> World {
    let world = setting(options).await;
    let first = {
        let mut state = world.state();
        let topic = state.topic_of("t1");
        state.broker.0.lock().create_topic(&topic, 3);
        state.source.tables[1].layout = Layout::WideKey;
        state.insert(1, json!({"id": fastrand::i32(2..100), "a": 1}));
        // An open transaction hides the other partitions' records.
        for (partition, records) in &mut state.broker.0.lock().segments {
            records.open = (partition.topic == topic && records.bounds.end == 0).then_some(0);
        }
        let first = state.source.tables[1].rows[0].clone();
        state.source.move_home(1, &first, true);
        state.send_all();
        first
    };
    world.tick().await;
    {
        let mut state = world.state();
        state.source.fail_over();
        let moved = state.source.tables[1].rows[0].clone();
        state.source.delete(1, &moved, None);
        state.source.insert(1, first);
        state.send_all();
    }
    for _ in 0..120 {
        world.tick().await;
    }
    world.run_until_caught_up(1).await;
    world
}

/// Keys shift again and again, each update sent as one record, while an open transaction hides one partition's records.
pub async fn keys_shift_behind_an_open_transaction(options: RunOptions<'_>) -> World {
    let world = setting(options).await;
    let topic = world.state().topic_of("t1");
    world.state().broker.0.lock().create_topic(&topic, 3);
    (1..=IDS).for_each(|id| world.state().insert(1, json!({"id": id, "a": 1})));
    world.run_until_caught_up(1).await;
    {
        let mut state = world.state();
        let hidden = Partition::new(&topic, fastrand::i32(0..3));
        state.broker.0.lock().segments.entry(hidden).and_modify(|records| records.open = Some(records.bounds.end));
        (0..4).for_each(|_| state.source.shift(1, true));
        state.send_all();
    }
    // The transaction outlasts the grace period.
    for _ in 0..300 {
        world.tick().await;
    }
    world.run_until_caught_up(1).await;
    world
}

/// A row moves to another table, and may be deleted there. Only then is its first insert read, while an open
/// transaction hides the move's delete for longer than the grace period.
pub async fn an_open_transaction_hides_a_moves_delete(options: RunOptions<'_>) -> World {
    let world = setting(options).await;
    let first = {
        let mut state = world.state();
        let topic = state.topic_of("t1");
        state.broker.0.lock().create_topic(&topic, 3);
        state.source.tables[1].layout = Layout::Routed;
        state.insert(1, json!({"id": fastrand::i32(2..100), "a": 1}));
        let first = {
            let mut broker = state.broker.0.lock();
            let mut segments = broker.segments.iter_mut();
            let (first, records) = segments.find(|(at, records)| at.topic == topic && records.bounds.end > 0).unwrap();
            records.open = Some(0);
            first.clone()
        };
        let row = state.source.tables[1].rows[0].clone();
        state.source.move_home(1, &row, false);
        if fastrand::bool() {
            let moved = state.source.tables[1].rows[0].clone();
            state.source.delete(1, &moved, None);
        }
        state.send_all();
        first
    };
    for (open, ticks) in [(0, 80), (1, 280)] {
        world.state().broker.0.lock().segments.get_mut(&first).unwrap().open = Some(open);
        for _ in 0..ticks {
            world.tick().await;
        }
    }
    world.run_until_caught_up(1).await;
    world
}

/// The story's setting, with one row in `t1`, whose topic has three partitions. Returns that row too. An open
/// transaction hides all further records of the row's partition.
async fn a_row_behind_an_open_transaction(options: RunOptions<'_>) -> (World, Row) {
    let world = setting(options).await;
    let topic = world.state().topic_of("t1");
    world.state().broker.0.lock().create_topic(&topic, 3);
    world.state().insert(1, json!({"id": fastrand::i64(1..=IDS), "a": 1}));
    world.run_until_caught_up(1).await;
    for (partition, records) in &mut world.state().broker.0.lock().segments {
        records.open = Some(records.bounds.end).filter(|end| partition.topic == topic && *end > 0);
    }
    let row = world.state().source.tables[1].rows[0].clone();
    (world, row)
}

impl World {
    /// Sends the source's changes, and lets more than the grace period pass.
    async fn send_and_outlast_grace(&self) {
        self.state().send_all();
        let end = Instant::now() + tuning().grace + Duration::from_secs(2);
        self.until(|state| Instant::now() >= end || state.failure.is_some()).await;
    }
}

/// An open transaction hides a key update's delete. Its create leaves out unchanged values, and a snapshot follows.
pub async fn a_transaction_hides_a_key_updates_delete(options: RunOptions<'_>) -> World {
    let (world, row) = a_row_behind_an_open_transaction(options).await;
    world.state().source.update_key(1, &row, with(&row, json!({"id": fastrand::i32(10..100)})), true);
    world.state().source.snapshot(&[1]);
    world.send_and_outlast_grace().await;
    world.run_until_caught_up(1).await;
    world
}

/// An open transaction hides a row's update. The row then changes its key, with one record in the new key's partition.
pub async fn a_transaction_hides_a_change_before_a_key_update(options: RunOptions<'_>) -> World {
    let (world, row) = a_row_behind_an_open_transaction(options).await;
    world.state().update(1, with(&row, json!({"note": "new"})));
    world.state().source.shift(1, true);
    world.send_and_outlast_grace().await;
    world.run_until_caught_up(1).await;
    world
}

/// A first load halts just after a row's insert. Retention deletes that insert, and compaction takes the row's unread
/// update. The next update omits the changed value, and is read either during the load or just after it.
pub async fn compaction_and_retention_overtake_a_first_load(options: RunOptions<'_>) -> World {
    let view = View { name: "v0".into(), from: "t0".into(), ..View::default() };
    let spec = Spec { projections: vec![table(0, &["id"])], views: vec![view], ..Spec::default() };
    let batch = BatchLimit { records: 1, bytes: usize::MAX };
    let world = World::create(options, spec, Tuning { batch, ..tuning() }, || 1);
    let (partition, lost, pipeline) = {
        let mut state = world.state();
        let topic = state.topic_of("t0");
        state.broker.0.lock().compaction.insert(topic.clone(), Compaction::On(86_400_000));
        state.is_lossy = true;
        state.damaged.insert(0);
        state.insert(0, json!({"id": 1}));
        let other = with(&state.source.row(0), json!({"id": 2}));
        state.source.insert(0, other);
        state.send(true);
        state.send_all();
        let row = with(&state.source.tables[0].rows[0], json!({"text": "new"}));
        state.source.update(0, row, true);
        state.send_all();
        let lost = state.connector.sent.keys().last().unwrap().2;
        state.insert(0, json!({"id": 3}));
        (Partition::new(&topic, 0), lost, state.pipeline())
    };
    let update = |state: &mut State| {
        let row = with(&state.source.tables[0].rows[0], json!({"note": "new"}));
        state.source.update(0, row, true);
        state.send_all();
    };
    let is_in_load = fastrand::bool();
    if is_in_load {
        update(&mut world.state());
    }
    world.start_replica(pipeline);
    world.until(|state| state.checkpoints().iter().any(|at| at.halt.is_some())).await;
    {
        let mut state = world.state();
        if !is_in_load {
            update(&mut state);
        }
        let mut broker = state.broker.0.lock();
        let segment = broker.segments.get_mut(&partition).unwrap();
        trim(segment, 1);
        segment.records.retain(|record| record.offset != lost);
    }
    world.run_until_caught_up(1).await;
    world
}

/// Compaction leaves only a row's tombstone, which has no source position. The row comes back in a new partition, from
/// a producer whose clock is an hour behind, so its records lose to the tombstone until the clock is corrected.
pub async fn a_slow_clock_loses_to_a_tombstone(options: RunOptions<'_>) -> World {
    let world = setting(options).await;
    let topic = world.state().topic_of("t2");
    let row = with(&world.state().source.row(2), json!({"id": fastrand::i32(1..100), "a": null}));
    {
        let mut state = world.state();
        state.is_lossy = true;
        state.source.insert(2, row.clone());
        state.source.delete(2, &row, None);
        state.send_all();
        let mut broker = state.broker.0.lock();
        let records = &mut broker.segments.get_mut(&Partition::new(&topic, 0)).unwrap().records;
        records.retain(|record| record.message.value.is_none());
    }
    world.run_until_caught_up(1).await;
    world.state().broker.0.lock().create_topic(&topic, 3);
    world.state().connector.skew = -3_600_000;
    world.state().source.insert(2, row.clone());
    world.send_and_outlast_grace().await;
    world.state().source.update(2, with(&row, json!({"note": "new"})), false);
    world.send_and_outlast_grace().await;

    let has_moved = world.state().connector.sent.keys().any(|&(table, partition, _)| table == 2 && partition > 0);
    let mut doubts = world.state().checkpoints().into_iter().flat_map(|at| at.evidence.doubts);
    assert_eq!(doubts.any(|doubt| doubt.code == OUT_OF_ORDER.id), has_moved);
    world.run_until_caught_up(1).await;
    world
}

/// The story's setting, with one row in `t2` whose insert is lost before it is read. `change` then changes the row.
async fn a_row_whose_values_are_lost(
    options: RunOptions<'_>,
    partitions: i32,
    change: impl FnOnce(&mut State, Row),
) -> World {
    let world = setting(options).await;
    let mut state = world.state();
    let topic = state.topic_of("t2");
    state.is_lossy = true;
    state.broker.0.lock().create_topic(&topic, partitions);
    state.insert(2, json!({"id": fastrand::i32(1..100), "a": null}));
    let row = state.source.tables[2].rows[0].clone();
    for (_, segment) in state.broker.0.lock().segments.iter_mut().filter(|(at, _)| at.topic == topic) {
        segment.records.clear();
    }
    change(&mut state, row);
    drop(state);
    world
}

/// Compaction leaves of a key update's old row only the tombstone, and the table never changes again by itself.
pub async fn a_key_updates_delete_is_compacted_away(options: RunOptions<'_>) -> World {
    let world = a_row_whose_values_are_lost(options, 2, |state, row| {
        state.source.update_key(2, &row, with(&row, json!({"id": 100})), true);
        state.send_all();
        let topic = state.topic_of("t2");
        for (_, segment) in state.broker.0.lock().segments.iter_mut().filter(|(at, _)| at.topic == topic) {
            segment.records.retain(|record| {
                record.message.value.is_none()
                    || record.message.headers.iter().any(|(name, _)| name == "__debezium.oldkey")
            });
        }
    })
    .await;
    world.run_until_caught_up(1).await;
    world
}
