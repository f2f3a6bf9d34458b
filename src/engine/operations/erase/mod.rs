//! `erase`: removes one row's values from all that the service stores, and keeps its old records from restoring them.
//!
//! `search` reads the topic for the row's records and keys. `removal` is one transaction: it stores the erasures,
//! removes the values, and builds the documents that it can. `remains` then waits for the service to do the rest, and
//! says what it has not done. A crash leaves that transaction whole or undone, so the command can simply be run again.

mod remains;
mod removal;
mod search;

use std::collections::BTreeMap;
use std::time::Duration;

use crate::base::error::{Action, Attempt, BAD_REQUEST, Fault};
use crate::base::value::Key;
use crate::projection::publish::Unsent;
use crate::projection::stage::Context;
use crate::store::formats::erasure;
use crate::store::retry::retry_on_conflict;
pub use remains::Remainder;
use removal::Removal;
use search::Search;

/// How often the search is continued because the row has changed again meanwhile.
const MAX_ROUNDS: usize = 20;

pub struct Erase<'a> {
    /// The projection's index.
    pub projection: usize,
    /// What the operator's text may stand for. The first that is stored or has a record is the key.
    pub readings: &'a [Key],
    /// If false, this is a dry run.
    pub execute: bool,
    /// How long to wait for the service's share of the work.
    pub timeout: Duration,
    /// Takes a line about each step that can take long.
    pub progress: &'a (dyn Fn(String) + Sync),
}

/// A place that can hold a row's values.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Row,
    /// A delete marker under `deletes: soft`.
    DeletedRow,
    /// `_meta.displaced` or `_meta.others`.
    Aside,
    Draft,
    Handoff,
    AuditEntry,
    /// An audit entry with a copy of a record that names no row.
    UnreadableAuditEntry,
    /// The documents of a view, and the totals behind it, by the view's name.
    Documents(String),
    Totals(String),
    Event,
}

#[derive(Debug)]
pub struct Erased {
    /// The named key, and then the others that the row has had.
    pub keys: Vec<Key>,
    /// How many records under those keys Kafka holds.
    pub records: usize,
    /// How many copies of the values were in each place.
    pub found: BTreeMap<Place, usize>,
    /// The views whose documents the command left to the service.
    pub deferred: Vec<String>,
    /// Where the values may still be. A dry run does not list views or events.
    pub remains: Vec<Remainder>,
}

pub async fn erase(context: &Context, request: Erase<'_>) -> Attempt<Erased> {
    let (index, mut session) = (request.projection, context.deps.store.session().await?);
    let (session, stream) = (session.as_mut(), &context.streams[index]);
    let mut search = Search::new(context, index, request.progress);
    let named = search.choose(session, request.readings).await?;
    if request.execute {
        // A transaction on a sharded cluster cannot create a collection.
        context.deps.store.create_indexes(erasure::COLLECTION, &[]).await?;
    }
    for _ in 0..MAX_ROUNDS {
        let traced = search.trace(session, &named).await?;
        let mut removal =
            Removal { context, index, named: &named, traced: &traced, execute: request.execute, builds: true };
        let mut outcome = retry_on_conflict!(removal.run(session));
        // A document that cannot be written, as under a unique index, must not keep the row from being erased.
        if outcome.as_ref().is_err_and(is_about_a_document) {
            removal.builds = false;
            outcome = retry_on_conflict!(removal.run(session));
        }
        let Some(removed) = outcome? else {
            search.continue_to_end(session).await?;
            continue;
        };
        let mut remains = Vec::new();
        if request.execute {
            let unsent = Unsent::new(&context.pipeline, index, &named, &removed.keys);
            remains = remains::after_waiting(context, session, &request, &unsent).await?;
        }
        remains.extend(removed.has_earlier_row.then_some(Remainder::EarlierRow));
        // Nothing says what an unused collection was built from.
        remains.extend(super::unused::collections(context).await?.into_iter().map(|it| Remainder::Unused(it.name)));
        let others = removed.keys.into_keys().filter(|key| *key != named);
        let keys = [named.clone()].into_iter().chain(others).collect();
        return Ok(Erased { keys, records: traced.records, found: removed.found, deferred: removed.deferred, remains });
    }
    let message = format!("nothing was erased: the row of {} keeps changing at the source", stream.name);
    Err(BAD_REQUEST.error(message).into())
}

fn is_about_a_document(fault: &Fault) -> bool {
    match fault {
        Fault::Failed(error) => error.code.action == Action::Halt,
        fault => matches!(fault, Fault::Duplicate(_) | Fault::TooLarge),
    }
}
