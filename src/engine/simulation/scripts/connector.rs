//! A connector's records whose order is unknown, or that repeat earlier ones.

use serde_json::json;

use super::setting;
use crate::engine::operations::reset::Target;
use crate::engine::simulation::keys::Layout;
use crate::engine::simulation::operator::Command;
use crate::engine::simulation::run::RunOptions;
use crate::engine::simulation::source::with;
use crate::engine::simulation::world::World;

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

/// A row changes, and a new row is inserted. The connector then sends the first row's insert again, and nothing more.
pub async fn a_repeated_insert_follows_a_new_row(options: RunOptions<'_>) -> World {
    let world = setting(options).await;
    let row = with(&world.state().source.tables[0].rows[0], json!({"note": "new"}));
    world.state().update(0, row);
    world.run_until_caught_up(1).await;
    world.state().insert(0, json!({"id": 2}));
    world.run_until_caught_up(1).await;
    let insert = world.state().source.events[0].clone();
    world.state().source.events.push(insert);
    world.run_until_caught_up(1).await;
    world
}

/// A row is deleted and inserted again. The connector then repeats the delete and its tombstone, and nothing more. An
/// operator rewinds to that tombstone.
pub async fn a_replay_begins_at_a_repeated_tombstone(options: RunOptions<'_>) -> World {
    let world = setting(options).await;
    {
        let source = &mut world.state().source;
        let (row, first) = (source.tables[0].rows[0].clone(), source.events.len());
        source.delete(0, &row, None);
        let delete_and_tombstone = source.events[first..].to_vec();
        source.insert(0, row);
        source.events.extend(delete_and_tombstone);
    }
    world.run_until_caught_up(1).await;
    let tombstone = world.state().connector.sent.keys().last().unwrap().2;
    world.run_command("t0".into(), Command::Reset(Some(0), Target::Offset(tombstone)));
    world.run_until_caught_up(1).await;
    world
}

/// A row moves to another table, and a bad record comes between its create and its delete.
pub async fn a_bad_record_hides_a_moves_delete(options: RunOptions<'_>) -> World {
    let world = setting(options).await;
    {
        let mut state = world.state();
        state.source.tables[1].layout = Layout::Tables;
        state.insert(1, json!({"home": 0}));
        state.insert(1, json!({"home": 1}));
        let other = with(&state.source.row(1), json!({"id": 2}));
        state.source.insert(1, other);
        state.send(true);
        let old = state.source.tables[1].rows[0].clone();
        state.source.delete(1, &old, None);
    }
    world.send_and_outlast_grace().await;
    world
}
