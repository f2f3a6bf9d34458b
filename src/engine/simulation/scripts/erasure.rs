//! An operator erases rows. The oracle then forgets the row, so the final checks fail if anything brings it back.
//!
//! The source never changes an erased row again, unless the story says what the row then is.

use std::time::Duration;

use bson::{Bson, RawBson};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::sole_owner::setting;
use crate::base::clock;
use crate::base::error::Attempt;
use crate::base::settings::{BatchLimit, Tuning};
use crate::base::value::Key;
use crate::engine::operations::erase::{Erase, Erased, erase};
use crate::engine::simulation::chaos::Chaos;
use crate::engine::simulation::dice::{millis, one_in, pick};
use crate::engine::simulation::hazard::Hazard;
use crate::engine::simulation::keys::Layout;
use crate::engine::simulation::pipelines;
use crate::engine::simulation::run::{RunOptions, tuning};
use crate::engine::simulation::source::{Row, with};
use crate::engine::simulation::world::{State, Symptom, World};
use crate::projection::stage::Context;

/// A column that only the row to erase has. It is the source's, so it follows the row through its key updates.
const SECRET: &str = "secret";

impl State {
    /// Inserts a row with a secret, if its key is free. Returns the secret.
    fn insert_secret(&mut self, table: usize) -> Option<String> {
        let secret = format!("secret {} of t{table};", self.source.events.len());
        let key = json!({"id": fastrand::i64(1..=4), "part": fastrand::i64(1..=2)});
        let row = with(&with(&self.source.row(table), key), json!({SECRET: secret, "text": secret}));
        let of = &self.source.tables[table];
        of.rows.iter().all(|other| of.id(other) != of.id(&row)).then_some(())?;
        self.source.insert(table, row);
        Some(secret)
    }

    /// The first collection that has the text anywhere in a document.
    fn collection_with(&self, text: &str) -> Option<String> {
        let has_text = |name: &String| {
            let documents = self.store.documents(name);
            documents.iter().any(|document| document.as_bytes().windows(text.len()).any(|it| it == text.as_bytes()))
        };
        self.store.collections().into_iter().find(has_text)
    }
}

impl World {
    /// Runs `erase` once, in a process that gets faults like any other. `None` if that process has died.
    async fn run_erase(&self, table: usize, row: &Row, replicas: usize) -> Option<Attempt<Erased>> {
        let (handle, pipeline) = (self.process(None), self.state().pipeline());
        let (id, columns) = (self.state().source.tables[table].id(row), pipeline.projections()[table].key.len());
        self.state().note(format_args!("p{} erases {id} of t{table}", handle.id));
        let id = RawBson::try_from(Bson::try_from(id).unwrap()).unwrap();
        let (process, readings) = (handle.id, [Key::from_id(id.as_raw_bson_ref(), columns).unwrap()]);
        let task = tokio::spawn(async move {
            let context = Context::attach(handle.deps(), pipeline).await?;
            let timeout = Duration::from_secs(2);
            erase(&context, Erase { projection: table, readings: &readings, execute: true, timeout, progress: &drop })
                .await
        });
        while !task.is_finished() && self.state().processes[process].alive {
            self.supervise(replicas);
            self.tick().await;
        }
        let outcome = if task.is_finished() { Some(task.await.unwrap()) } else { None };
        let mut state = self.state();
        state.note(format_args!("p{process} ends with {outcome:?}"));
        state.processes[process].alive = false;
        outcome
    }

    /// Erases the row, as often as it takes to get an answer. An answer that nothing remains must be true at once.
    async fn erase(&self, table: usize, row: &Row, replicas: usize) {
        let secret = row[SECRET].clone();
        {
            let mut state = self.state();
            state.send_all();
            // Until the command has ended, the views may or may not show the row.
            state.damaged_at = i64::MAX;
            let of = &mut state.source.tables[table];
            [&mut of.rows, &mut of.deleted]
                .into_iter()
                .for_each(|rows| rows.retain(|it| it.get(SECRET) != Some(&secret)));
        }
        let erased = loop {
            match self.run_erase(table, row, replicas).await {
                Some(Ok(erased)) => break erased,
                _ if self.state().failure.is_some() => return,
                _ => self.ticks(4).await,
            }
        };
        let mut state = self.state();
        state.damaged_at = clock::exact().timestamp_millis();
        let secret = secret.as_str().unwrap();
        if let Some(collection) = state.collection_with(secret).filter(|_| erased.remains.is_empty()) {
            state.fail(Symptom::WrongData, format_args!("`erase` left nothing, and {collection} has {secret}"));
        }
    }

    /// Lets the source change for a while, with hazards.
    async fn change_for(&self, time: Duration, chaos: &mut Chaos, hazards: &[Hazard]) {
        let end = Instant::now() + time;
        while Instant::now() < end && self.state().failure.is_none() {
            {
                let mut state = self.state();
                for _ in 0..pick(&[0, 0, 0, 1, 2]) {
                    let hazard = state.source.change(hazards);
                    state.happened.extend(hazard);
                }
                (0..pick(&[0, 1, 3, 8])).for_each(|_| state.send(false));
            }
            for &hazard in hazards.iter().filter(|_| one_in(25)) {
                match hazard {
                    // A collection that is restored from a copy has the values again, as the manual says.
                    Hazard::ReplacedCollection => {
                        let mut state = self.state();
                        fastrand::choice(state.checkpoints()).and_then(|at| state.damage(hazard, &at, None));
                    }
                    _ => chaos.strike(self, hazard),
                }
            }
            self.supervise(chaos.replicas);
            if one_in(10) {
                self.run_operator();
            }
            self.tick().await;
        }
    }
}

/// Random views and changes. Rows with secrets come, change, move and are erased, read or unread, while hazards strike.
pub async fn rows_are_erased_among_changes(options: RunOptions<'_>) -> World {
    let hazards = options.hazards.unwrap_or_default();
    let tuning = Tuning {
        trigger_partitions: pick(&[1, 2]),
        batch: BatchLimit { records: pick(&[1, 3, 100]), bytes: usize::MAX },
        fan_out_threshold: pick(&[0, 500]),
        ..tuning()
    };
    let mut spec = pipelines::draw(hazards);
    // Cleared events break the chain that the final check of events follows.
    spec.projections.iter_mut().for_each(|projection| projection.publish = None);
    spec.views.iter_mut().for_each(|view| view.publish = None);
    let world = World::create(options, spec, tuning, || pick(&[1, 2, 3]));
    let (mut chaos, mut erased) = (Chaos::new(pick(&[1, 1, 2])), Vec::new());
    for table in world.state().source.tables.iter_mut().filter(|_| hazards.contains(&Hazard::Move)) {
        table.layout = pick(&[Layout::Tables, Layout::Routed, Layout::WideKey]);
    }
    world.run_until_caught_up(chaos.replicas).await;
    {
        let mut state = world.state();
        (state.hazards, state.fault_rarity) = (hazards.to_vec(), 150);
    }
    for _ in 0..3 {
        let table = fastrand::usize(..world.state().source.tables.len());
        let secret = world.state().insert_secret(table).map(Value::from);
        world.change_for(millis(0, 700), &mut chaos, hazards).await;
        let of = world.state().source.tables[table].clone();
        // The row as it is now, or as it was last deleted, unless another row has had its key since.
        let is_it = |row: &&Row| secret.is_some() && row.get(SECRET) == secret.as_ref();
        if let Some(row) = of.rows.iter().chain(&of.deleted).find(is_it) {
            world.erase(table, row, chaos.replicas).await;
            erased.push(row[SECRET].as_str().unwrap().to_owned());
        }
        world.change_for(millis(100, 500), &mut chaos, hazards).await;
    }
    world.run_until_caught_up(chaos.replicas).await;
    let mut state = world.state();
    if let Some((collection, secret)) = erased.iter().find_map(|it| Some((state.collection_with(it)?, it))) {
        state.fail(Symptom::WrongData, format_args!("{collection} still has {secret}"));
    }
    drop(state);
    world
}

/// A sole owner is about to build a customer, for a new line, from a cache that holds the invoice that is erased. The
/// invoice then changes at the source, and comes back without its unchanged values.
pub async fn a_row_is_erased_during_a_step(options: RunOptions<'_>) -> World {
    let world = setting(options).await;
    world.state().insert(1, json!({"id": 3, "a": 1, SECRET: "the secret", "text": "the secret"}));
    world.run_until_caught_up(1).await;
    world.state().set_trap(0, "begin", false);
    world.state().insert(2, json!({"id": 4, "a": 2}));
    world.until_trapped(0).await;
    let row = world.state().source.tables[1].rows[1].clone();
    world.erase(1, &row, 1).await;
    world.run_until_caught_up(1).await;
    {
        let mut state = world.state();
        let changed = with(&row, json!({SECRET: null, "note": "new"}));
        state.source.tables[1].add(row);
        state.source.update(1, changed.clone(), true);
        state.source.tables[1].rows[1] = with(&changed, json!({"text": null, "extra": null}));
    }
    world.run_until_caught_up(1).await;
    world
}

/// The connector sends a row's key update again after the row has been erased.
pub async fn an_erased_rows_key_update_is_sent_again(options: RunOptions<'_>) -> World {
    let world = setting(options).await;
    {
        let mut state = world.state();
        state.source.tables[1].layout = Layout::WideKey;
        state.insert(1, json!({"id": 3, "a": 1, SECRET: "the secret", "text": "the secret"}));
        let old = state.source.tables[1].rows[1].clone();
        state.source.resend_floor = state.source.events.len();
        state.source.move_home(1, &old, true);
    }
    world.run_until_caught_up(1).await;
    let row = world.state().source.tables[1].rows[1].clone();
    world.erase(1, &row, 1).await;
    {
        let state = &mut *world.state();
        state.connector.restart(&state.source);
    }
    world.run_until_caught_up(1).await;
    world
}
