//! Compaction or retention removes records before the service has read them.

use serde_json::json;

use super::setting;
use crate::base::error::OUT_OF_ORDER;
use crate::base::settings::{BatchLimit, Tuning};
use crate::engine::simulation::chaos::trim;
use crate::engine::simulation::operator::Command;
use crate::engine::simulation::pipelines::table;
use crate::engine::simulation::run::{RunOptions, tuning};
use crate::engine::simulation::source::with;
use crate::engine::simulation::world::{State, World};
use crate::kafka::{Compaction, Partition};
use crate::pipeline::spec::{Spec, View};
use crate::store::formats::snapshot;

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
    if fastrand::bool() {
        world.state().source.update(2, with(&row, json!({"note": "new"})), false);
        world.send_and_outlast_grace().await;
    }

    let has_moved = world.state().connector.sent.keys().any(|&(table, partition, _)| table == 2 && partition > 0);
    let mut doubts = world.state().checkpoints().into_iter().flat_map(|at| at.evidence.doubts);
    assert_eq!(doubts.any(|doubt| doubt.code == OUT_OF_ORDER.id), has_moved);
    world.run_until_caught_up(1).await;
    world
}

/// A row's insert is lost before it is read, and the row then changes its key. Compaction leaves of the old row only
/// the tombstone, and the table never changes again by itself. The producer's clock may be ahead until then.
pub async fn a_key_updates_delete_is_compacted_away(options: RunOptions<'_>) -> World {
    let world = setting(options).await;
    {
        let mut state = world.state();
        let topic = state.topic_of("t2");
        state.is_lossy = true;
        state.broker.0.lock().create_topic(&topic, 2);
        state.connector.skew = if fastrand::bool() { 3_600_000 } else { 0 };
        state.insert(2, json!({"id": fastrand::i32(1..100), "a": null}));
        let row = state.source.tables[2].rows[0].clone();
        state.source.update_key(2, &row, with(&row, json!({"id": 100})), true);
        state.send_all();
        for (_, segment) in state.broker.0.lock().segments.iter_mut().filter(|(at, _)| at.topic == topic) {
            segment.records.retain(|record| {
                record.message.value.is_none()
                    || record.message.headers.iter().any(|(name, _)| name == "__debezium.oldkey")
            });
        }
        state.connector.skew = 0;
    }
    world.run_until_caught_up(1).await;
    world
}

/// A snapshot leaves out a row. Before the rows are counted, compaction takes the snapshot and an operator reloads.
/// The snapshot may be read during an earlier reload.
pub async fn a_reload_follows_a_snapshot_that_is_compacted_away(options: RunOptions<'_>) -> World {
    let world = setting(options).await;
    let topic = world.state().topic_of("t0");
    if fastrand::bool() {
        world.run_command("t0".into(), Command::Reload);
        world.until(|state| state.checkpoints().iter().any(|at| at.reload.is_some())).await;
    }
    let snapshot = {
        let mut state = world.state();
        state.broker.0.lock().compaction.insert(topic.clone(), Compaction::On(86_400_000));
        state.is_lossy = true;
        state.damaged.insert(0);
        state.insert(0, json!({"id": 2}));
        state.source.tables[0].rows.remove(0);
        state.source.snapshot(&[0]);
        state.send_all();
        let snapshot = state.connector.sent.keys().last().unwrap().2;
        let row = with(&state.source.tables[0].rows[0], json!({"note": "new"}));
        state.update(0, row);
        state.send_all();
        snapshot
    };
    world.until(|state| !state.store.documents(snapshot::COLLECTION).is_empty()).await;
    let partition = Partition::new(&topic, 0);
    world.state().broker.0.lock().segments.get_mut(&partition).unwrap().records.retain(|it| it.offset != snapshot);
    world.run_command("t0".into(), Command::Reload);
    world.run_until_caught_up(1).await;
    world
}

/// Partitions are added to a compacted topic. Half of the rows are then deleted, and the others change. The tombstones
/// expire before a first load, or before an operator's reload.
pub async fn a_moved_keys_tombstone_expires(options: RunOptions<'_>) -> World {
    let view = View { name: "v0".into(), from: "t0".into(), ..View::default() };
    let spec = Spec { projections: vec![table(0, &["id"])], views: vec![view], ..Spec::default() };
    let world = World::create(options, spec, tuning(), || 1);
    let (topic, is_reload) = (world.state().topic_of("t0"), fastrand::bool());
    {
        let mut state = world.state();
        state.broker.0.lock().compaction.insert(topic.clone(), Compaction::On(1_000));
        (1..=12).for_each(|id| state.insert(0, json!({"id": id})));
        state.send_all();
        state.broker.0.lock().create_topic(&topic, 3);
        for (place, row) in state.source.tables[0].rows.clone().iter().enumerate() {
            match place % 2 {
                0 => state.source.delete(0, row, None),
                _ => state.source.update(0, with(row, json!({"note": "new"})), false),
            }
        }
        state.send_all();
    }
    if is_reload {
        world.run_until_caught_up(1).await;
    }
    world.ticks(50).await;
    {
        let mut state = world.state();
        state.is_lossy = true;
        state.damaged.insert(0);
        for (_, segment) in state.broker.0.lock().segments.iter_mut().filter(|(at, _)| at.topic == topic) {
            let tombstones = segment.records.iter().filter(|record| record.message.value.is_none());
            let deleted = Vec::from_iter(tombstones.map(|record| record.message.key.clone()));
            let last = segment.bounds.end - 1;
            segment.records.retain(|record| record.offset == last || !deleted.contains(&record.message.key));
        }
    }
    if is_reload {
        world.run_command("t0".into(), Command::Reload);
    }
    world.run_until_caught_up(1).await;
    world
}

/// Compaction takes a row's unread update, which is just before a bad record. The next update omits the changed value.
pub async fn a_halt_follows_a_compacted_record(options: RunOptions<'_>) -> World {
    let world = setting(options).await;
    {
        let mut state = world.state();
        let topic = state.topic_of("t0");
        state.broker.0.lock().compaction.insert(topic.clone(), Compaction::On(86_400_000));
        state.is_lossy = true;
        state.damaged.insert(0);
        let lost = state.connector.sent.len() as i64;
        for (change, is_bad) in [(json!({"text": "new"}), false), (json!({"note": "new"}), true)] {
            let row = with(&state.source.tables[0].rows[0], change);
            state.source.update(0, row, true);
            state.send(is_bad);
        }
        state.send_all();
        state
            .broker
            .0
            .lock()
            .segments
            .get_mut(&Partition::new(&topic, 0))
            .unwrap()
            .records
            .retain(|it| it.offset > lost);
    }
    world.run_until_caught_up(1).await;
    world
}
