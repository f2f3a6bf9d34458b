//! The transaction of `erase`. A dry run does the same work and rolls it back.
//!
//! It deposes the sole owner and writes every checkpoint of the pipeline, so no batch that began earlier can commit,
//! and every cache is dropped. That also makes it the only writer, so it can build documents as a step does. The keys
//! that the step leaves become pending keys of the projection, whose next owner sends their triggers.

use std::collections::{BTreeMap, BTreeSet};

use bson::{RawBson, RawDocument};

use super::search::Traced;
use super::{Place, remains};
use crate::base::error::{Attempt, Fault};
use crate::base::value::Key;
use crate::engine::operations::entry;
use crate::pipeline::{Projection, Table};
use crate::projection::Documents;
use crate::projection::erasure::audit::{About, erase_in_stored};
use crate::projection::erasure::records_of;
use crate::projection::publish::Unsent;
use crate::projection::readers::Readers;
use crate::projection::rows::Writer;
use crate::projection::stage::{Context, Feeds};
use crate::store::formats::audit::{self, AuditAction, Entry};
use crate::store::formats::basis::Basis;
use crate::store::formats::checkpoint::{self, Checkpoint};
use crate::store::formats::erasure::{self, Subject};
use crate::store::formats::handoff::{self, Handoff, Move};
use crate::store::formats::pending::{Pending, Times};
use crate::store::formats::registration::MemberState;
use crate::store::formats::row::{self, Row};
use crate::store::formats::{outbox, owner, reload, scope_of};
use crate::store::{self, Fields, Query, Session, Writes, finish};
use crate::view::{Buildable, Step};

const PAGE: usize = 2_000;

pub struct Removal<'a> {
    pub context: &'a Context,
    pub index: usize,
    pub named: &'a Key,
    pub traced: &'a Traced,
    pub execute: bool,
    /// If false, all documents are left to the service.
    pub builds: bool,
}

#[derive(Default)]
pub struct Removed {
    /// The row's keys, each with whether it now has no row.
    pub keys: BTreeMap<Key, bool>,
    pub found: BTreeMap<Place, usize>,
    pub deferred: Vec<String>,
    /// Whether the named key is still stored with values, which are then those of a row that has since left it.
    pub has_earlier_row: bool,
}

impl Removed {
    fn count(&mut self, place: Place, copies: usize) {
        if copies > 0 {
            *self.found.entry(place).or_default() += copies;
        }
    }
}

impl Removal<'_> {
    fn projection(&self) -> &Projection {
        &self.context.pipeline.projections()[self.index]
    }

    /// `None`, with nothing written, if the row has had a change that the search has not seen. Such a change may have
    /// taken over unchanged values, and the erasure would not cover it.
    pub async fn run(&self, session: &mut dyn Session) -> Attempt<Option<Removed>> {
        let identities = self.context.deps.store.identities().await?;
        session.begin().await?;
        match self.body(session, &identities).await {
            Ok(removed) if removed.is_none() || !self.execute => {
                session.abort().await;
                Ok(removed)
            }
            outcome => finish(session, outcome).await,
        }
    }

    async fn body(&self, session: &mut dyn Session, identities: &BTreeMap<String, String>) -> Attempt<Option<Removed>> {
        let (context, name) = (self.context, &self.projection().name);
        if self.execute {
            owner::depose(session, context.name()).await?;
        }
        let mut checkpoints = checkpoint::load(session, context.name(), &context.stream_names()).await?;
        if self.execute {
            // First, or busy workers would always have changed some checkpoint in the meantime.
            checkpoint::save(session, &mut checkpoints).await?;
            context.registration.lock_current(session).await?;
        }
        let own = Vec::from_iter(checkpoints.iter().filter(|checkpoint| checkpoint.stream == *name).cloned());
        let (mut removed, earlier) = (Removed::default(), outbox::all_ids(session, context.name()).await?);
        if own.iter().any(|checkpoint| checkpoint.epoch != self.traced.epoch) {
            return Ok(None);
        }
        let Some(pending) = self.wipe_rows(session, &mut removed).await? else { return Ok(None) };
        self.wipe_handoffs(session, &mut removed).await?;
        self.wipe_audit_trail(session, &mut removed).await?;

        let bases = Basis::load(session, &context.stream_names()).await?;
        let is_sound = |view| remains::unsound_input(context, view, &bases, &checkpoints, identities).is_none();
        let views = (0..context.pipeline.views.len()).filter(|view| self.builds && is_sound(*view));
        let views = views.filter_map(|view| Some((view, self.buildable(view, &checkpoints)?))).collect();
        let pending = self.build(session, &views, pending, &mut removed).await?;
        let unsent = Unsent::new(&context.pipeline, self.index, self.named, &removed.keys);
        let events = unsent.clear(session, &earlier).await?;
        removed.count(Place::Event, events);
        if self.execute {
            self.record(session, own, pending).await?;
        }
        Ok(Some(removed))
    }

    /// Wipes the rows and their drafts, and returns the rows' pending keys. `None` as for `run`.
    async fn wipe_rows(&self, session: &mut dyn Session, removed: &mut Removed) -> Attempt<Option<Pending>> {
        let (pipeline, projection) = (&*self.context.pipeline, self.projection());
        let readers = Readers::of(pipeline, Table::Projection(self.index), |_| true);
        let (mut writer, mut drafts, mut pending) =
            (Writer::new(pipeline, self.index), Writes::default(), Pending::default());
        for (key, erasures) in &self.traced.erasures.0 {
            removed.keys.insert(key.clone(), true);
            let row = row::query(projection, &projection.key, vec![key.clone()], None);
            let draft = Query::by_id(reload::DRAFTS, vec![reload::draft_id(&projection.name, key)]);
            for (query, is_draft) in [(row, false), (draft, true)] {
                let Some(document) = session.find(query, usize::MAX).await?.pop() else { continue };
                let before = Row::from_document(&document, projection)?;
                // A new delete marker may be that of a key update, which has taken the values to another key.
                let markers = before.holders().map(|holder| holder.version).filter(|_| !is_draft);
                let mut records = markers.filter(|it| !self.traced.known.contains(it)).chain(records_of(&before));
                if !records.all(|record| erasures.iter().all(|erasure| erasure.follows(&record))) {
                    return Ok(None);
                }
                let mut after = before.clone();
                erasures.iter().for_each(|erasure| erasure.wipe(&mut after));
                removed.keys.extend((!is_draft).then(|| (key.clone(), !after.is_live())));
                let has_values = |row: &Row| row.last().is_some();
                removed.has_earlier_row |=
                    key == self.named && after.holders().chain(after.displaced.as_deref()).any(has_values);
                if after == before {
                    continue;
                }
                let wiped = after.to_document(store::id(&document).into());
                if is_draft {
                    removed.count(Place::Draft, 1);
                    drafts.change(Some(document), Some(wiped));
                    continue;
                }
                removed.count(Place::Row, usize::from(after.columns != before.columns));
                removed.count(Place::DeletedRow, usize::from(after.soft_deleted != before.soft_deleted));
                removed.count(
                    Place::Aside,
                    usize::from((&after.others, &after.displaced) != (&before.others, &before.displaced)),
                );
                readers.note(Some(&document), Some(&wiped), Times::default(), &mut pending);
                writer.put(Some(&document), wiped, &before.version)?;
            }
        }
        writer.store(session, false).await?;
        session.write(reload::DRAFTS, drafts).await.map(|()| Some(pending))
    }

    /// Whether a handoff is the row's, going by either of its keys.
    fn covers(&self, moved: &Move, half: &Handoff) -> bool {
        let (erasures, leaves) = (&self.traced.erasures, moved.from != moved.to);
        erasures.of(&moved.from).any(|it| half.record.is_none_or(|at| it.covers(&at, leaves)))
            || erasures.of(&moved.to).any(|it| half.record.is_none_or(|at| it.covers_arrival(&at)))
    }

    async fn wipe_handoffs(&self, session: &mut dyn Session, removed: &mut Removed) -> Attempt<()> {
        let name = &self.projection().name;
        let move_of = |document: &RawDocument| {
            let (_, rest) = scope_of(store::id(document)).filter(|(scope, _)| scope == name)?;
            let is_erased = |key| self.traced.erasures.0.contains_key(key);
            let (moved, _) = Move::from_id(rest)?;
            (is_erased(&moved.from) || is_erased(&moved.to)).then(|| moved.clone())
        };
        // Binary `_id`s sort by length first, so a projection's handoffs are not next to each other.
        let (mut after, mut has_more) = (None, true);
        while has_more {
            let page = session.page(handoff::COLLECTION, after, PAGE, Fields::Only(Vec::new())).await?;
            (after, has_more) = (page.last().map(|last| store::id(last).into()), page.len() == PAGE);
            let ids: Vec<RawBson> =
                page.iter().filter(|it| move_of(it).is_some()).map(|it| store::id(it).into()).collect();
            let mut writes = Writes::default();
            for document in session.find(Query::by_id(handoff::COLLECTION, ids), usize::MAX).await? {
                let half = Handoff::from_document(&document)?;
                let columns = half.columns.as_ref().map(|_| Default::default());
                let wiped = Handoff { columns, checksum: None, ..half };
                if wiped != half && move_of(&document).is_some_and(|moved| self.covers(&moved, &half)) {
                    writes.replace.push(wiped.to_document(store::id(&document).into()).into());
                }
            }
            removed.count(Place::Handoff, writes.replace.len());
            session.write(handoff::COLLECTION, writes).await?;
        }
        Ok(())
    }

    async fn wipe_audit_trail(&self, session: &mut dyn Session, removed: &mut Removed) -> Attempt<()> {
        let (projection, mut decoder) = (self.projection(), self.context.deps.decoder.clone());
        let history = audit::history(session, self.context.name(), &[&projection.name]).await?;
        for listed in history.iter().filter(|it| it.action != AuditAction::Erase) {
            let Some(mut entry) = audit::whole_entry(session, listed.id).await? else { continue };
            match erase_in_stored(&mut decoder, projection, &mut entry, &self.traced.erasures).await? {
                About::TheRow => removed.count(Place::AuditEntry, 1),
                About::Unknown => removed.count(Place::UnreadableAuditEntry, 1),
                About::OtherRows => continue,
            }
            audit::rewrite(session, &entry).await?;
        }
        Ok(())
    }

    /// `None` unless a step may build the view: it is not paused or halted, and does not wait for a backfill. A
    /// view of whole transactions is left to the service, since the stored rows may be ahead of its transaction marker.
    fn buildable(&self, view: usize, checkpoints: &[Checkpoint]) -> Option<Buildable> {
        let stream = &self.context.streams[self.context.triggers_of(view)];
        let Feeds::View { partitions, since, .. } = stream.feeds else { return None };
        let is_ready = |at: &&Checkpoint| {
            at.stream == stream.name && at.view_since == Some(since) && !at.is_stopped() && !at.awaits_backfill()
        };
        let passes = BTreeMap::from_iter(checkpoints.iter().filter(is_ready).map(|at| (at.partition, at.pass)));
        (passes.len() == partitions as usize && self.context.transactions_of_view(view).is_empty())
            .then_some(Buildable { may_patch: false, passes })
    }

    /// Builds the documents that showed the row, and returns the keys that are left for triggers.
    async fn build(
        &self,
        session: &mut dyn Session,
        views: &BTreeMap<usize, Buildable>,
        mut pending: Pending,
        removed: &mut Removed,
    ) -> Attempt<Pending> {
        let (all, mut step) = (&self.context.pipeline.views, Step::new(self.context, views));
        let (built, left) = step.build(session, pending.clone()).await?;
        pending.keys.retain(|node, _| !built.contains(node));
        pending.merge(left);
        for (view, documents) in step.written() {
            let place = if all[view].is_part() { Place::Totals } else { Place::Documents };
            removed.count(place(all[view].owner.clone()), documents);
        }
        let waiting = BTreeSet::from_iter(pending.keys.keys().map(|(view, _)| *view));
        let waits = |index: &usize| waiting.contains(index) || !all[*index].upstream.is_disjoint(&waiting);
        let deferred = BTreeSet::from_iter((0..all.len()).filter(waits).map(|view| all[view].owner.clone()));
        removed.deferred = deferred.into_iter().collect();
        Ok(pending)
    }

    /// Stores the erasures, the pending keys and the audit entry. `own` are the projection's checkpoints.
    async fn record(&self, session: &mut dyn Session, mut own: Vec<Checkpoint>, mut pending: Pending) -> Attempt<()> {
        let (context, stream) = (self.context, &self.context.streams[self.index]);
        for (key, erasures) in &self.traced.erasures.0 {
            let record_keys = self.traced.record_keys.get(key).into_iter().flatten().cloned();
            for subject in record_keys.chain([Subject::Row(key.clone())]).collect::<Vec<_>>() {
                for new in erasures {
                    erasure::add(session, &stream.name, &subject, new.clone()).await?;
                }
            }
        }
        let keys = self.traced.erasures.0.keys().map(Key::to_string).collect();
        let entry = Entry { keys, code: None, ..entry(AuditAction::Erase, stream, &own)? };
        audit::record(context.deps.store.as_ref(), session, &[entry]).await?;

        // Prefer a partition that is still read. No offset stands for these keys, so `pending_for` holds freshness
        // back.
        let has_left = |at: &&mut Checkpoint| stream.standing(at.partition).is_some_and(|it| it != MemberState::Open);
        let first = own.iter_mut().min_by_key(has_left).ok_or(Fault::Fenced)?;
        let views = BTreeSet::from_iter(pending.views(&context.pipeline).into_iter().chain(first.pending_for.clone()));
        first.pending_for = views.into_iter().collect();
        if let Some(bytes) = &first.pending {
            pending.merge(Pending::from_bytes(bytes, &context.pipeline)?);
        }
        first.set_pending(pending.to_bytes(&context.pipeline)?, first.pending_from.unwrap_or(first.position));
        own.iter_mut().for_each(|checkpoint| checkpoint.has_erasures = true);
        checkpoint::save(session, &mut own).await
    }
}
