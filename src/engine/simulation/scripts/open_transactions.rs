//! An open Kafka transaction hides one half of a key update, a key shift or a move.

use serde_json::json;

use super::setting;
use crate::engine::simulation::keys::Layout;
use crate::engine::simulation::run::RunOptions;
use crate::engine::simulation::source::{IDS, Row, with};
use crate::engine::simulation::world::World;
use crate::kafka::Partition;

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
    world.ticks(120).await;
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
    world.ticks(300).await;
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
        world.ticks(ticks).await;
    }
    world.run_until_caught_up(1).await;
    world
}

impl World {
    /// Gives `t1` a topic of three partitions and one row, and returns that row. An open transaction hides all further
    /// records of the row's partition.
    async fn add_row_behind_an_open_transaction(&self, id: i64) -> Row {
        let topic = self.state().topic_of("t1");
        self.state().broker.0.lock().create_topic(&topic, 3);
        self.state().insert(1, json!({"id": id, "a": 1}));
        self.run_until_caught_up(1).await;
        for (partition, records) in &mut self.state().broker.0.lock().segments {
            records.open = Some(records.bounds.end).filter(|end| partition.topic == topic && *end > 0);
        }
        self.state().source.tables[1].rows[0].clone()
    }
}

/// An open transaction hides a key update's delete. Its create leaves out unchanged values, and a snapshot follows.
pub async fn a_transaction_hides_a_key_updates_delete(options: RunOptions<'_>) -> World {
    let world = setting(options).await;
    let row = world.add_row_behind_an_open_transaction(fastrand::i64(1..=IDS)).await;
    world.state().source.update_key(1, &row, with(&row, json!({"id": fastrand::i32(10..100)})), true);
    world.state().source.snapshot(&[1]);
    world.send_and_outlast_grace().await;
    world.run_until_caught_up(1).await;
    world
}

/// An open transaction hides a row's update. The row then changes its key, with one record in the new key's partition.
pub async fn a_transaction_hides_a_change_before_a_key_update(options: RunOptions<'_>) -> World {
    let world = setting(options).await;
    let row = world.add_row_behind_an_open_transaction(fastrand::i64(1..=IDS)).await;
    world.state().update(1, with(&row, json!({"note": "new"})));
    world.state().source.shift(1, true);
    world.send_and_outlast_grace().await;
    world.run_until_caught_up(1).await;
    world
}

/// A moved row's create waits for its delete, which an open transaction hides. Meanwhile the row moves back, and is
/// deleted. Its first partition may be read to its end before the create is tried again.
pub async fn a_row_moves_back_while_its_create_waits(options: RunOptions<'_>) -> World {
    let world = setting(options).await;
    world.state().source.tables[1].layout = Layout::Routed;
    let first = world.add_row_behind_an_open_transaction(fastrand::i64(2..100)).await;
    let row = || world.state().source.tables[1].rows[0].clone();
    world.state().source.move_home(1, &first, false);
    world.send_and_outlast_grace().await;
    while row()["home"] != first["home"] {
        let moved = row();
        world.state().source.move_home(1, &moved, false);
    }
    world.state().source.delete(1, &first, None);
    world.state().send_all();
    world.run_until_caught_up(1).await;
    world
}

/// A table is truncated after a failover, so only Kafka's times say that its rows in other partitions are older. An open
/// transaction lets the first of them be read, and the rest only seconds later.
pub async fn rows_older_than_a_truncate_are_read_late(options: RunOptions<'_>) -> World {
    let world = setting(options).await;
    let topic = world.state().topic_of("t1");
    let hide_from = |offset| {
        for (partition, records) in &mut world.state().broker.0.lock().segments {
            let has_truncate = records.records.iter().any(|record| record.message.key.is_none());
            records.open = (partition.topic == topic && !has_truncate).then_some(offset);
        }
    };
    world.state().broker.0.lock().create_topic(&topic, 3);
    (1..=12).for_each(|id| world.state().insert(1, json!({"id": id, "a": 1})));
    hide_from(0);
    world.tick().await;
    world.state().source.fail_over();
    let row = world.state().source.tables[1].rows[0].clone();
    world.state().source.truncate(1, &row);
    world.state().send_all();
    for offset in [0, 1] {
        hide_from(offset);
        world.send_and_outlast_grace().await;
    }
    world.run_until_caught_up(1).await;
    world
}
