//! The body of an ingest transaction for one projection. `apply` reads the stored rows, folds the changes over them,
//! writes the rows that differ, and collects the join keys for which the views need triggers.

#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use bson::{RawBson, RawDocument, RawDocumentBuf};

use super::collision::load_tables;
use super::columns::observe;
use super::computed;
use super::erasure::Erasures;
use super::fold::{Anomaly, Collision, Fold, Item, ReloadFold};
use super::order::{Frontier, Order};
use super::readers::Readers;
use super::records::DecodeState;
use crate::base::error::{Attempt, Fault, ROW_TOO_LARGE, Result};
use crate::base::value::{Key, Lookup, MAX_DOCUMENT_BYTES, fields, put, trimmed};
use crate::decode::Kind;
use crate::pipeline::spec::{Deletes, Format};
use crate::pipeline::{Pipeline, Projection, Table};
use crate::projection::publish::Events;
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::formats::columns::Catalogue;
use crate::store::formats::handoff::{self, Handoff};
use crate::store::formats::pending::Pending;
use crate::store::formats::reload::{self, Reload};
use crate::store::formats::row::{self, Row, Version};
use crate::store::formats::tables::{Tables, Truncates};
use crate::store::{self, MAX_BATCH_READ_BYTES, MAX_READ_BYTES, Query, Session, Writes};

/// One projection's share of a batch.
#[derive(Debug, Clone, Default)]
pub struct Changes {
    pub items: Vec<Item>,
    /// `truncated`, `pass` and `reload` are the same in all of the stream's checkpoints.
    pub truncated: Truncates,
    pub pass: i32,
    pub reload: Option<Reload>,
    /// The source tables known to the batch's partitions.
    pub tables: Tables,
    /// For `gaps`, `superseded`, `complete_until`, `read_ahead_done` and `searched`, see the fields of `Fold`.
    pub gaps: BTreeMap<i32, i64>,
    pub superseded: BTreeMap<i32, i64>,
    pub complete_until: Frontier,
    pub read_ahead_done: bool,
    pub searched: BTreeSet<Key>,
    /// Set when `look_ahead` retries a record. Rows are then deleted and reinserted, so that a unique index sees no
    /// conflict between old and new values.
    pub is_retry: bool,
    /// Rows that a reload has not reached, and that are deleted because another row needs their unique value.
    pub evicted: BTreeSet<Key>,
    /// `seen` and `ambiguous_nulls` are collected from each `DecodeState`. `ambiguous_nulls` holds partition and
    /// offset.
    pub seen: Catalogue,
    pub ambiguous_nulls: BTreeSet<(i32, i64)>,
    /// Whether the batch cannot be halved, and so may read more.
    pub is_unsplittable: bool,
    /// Whether the rows are inserted without being read first. If one exists, its insert fails with `Fenced`.
    pub presumes_new_rows: bool,
    /// Whether any row of the projection has been erased.
    pub has_erasures: bool,
}

/// What the transaction has found so far, across projections.
#[derive(Default)]
pub struct Findings {
    /// The pending keys, by index of the partition batch.
    pub pending: BTreeMap<usize, Pending>,
    /// By projection: how many changes were ignored as older than their rows.
    pub stale: BTreeMap<usize, usize>,
    /// Whether a changed row was stored already.
    pub has_met_stored_rows: bool,
    /// For `awaited`, `collision` and `anomalies`, see the fields of `Fold`.
    pub awaited: BTreeSet<Key>,
    pub collision: Option<(Collision, Tables)>,
    pub anomalies: Vec<(usize, Version, Anomaly)>,
}

impl Changes {
    pub fn under(checkpoint: &Checkpoint) -> Self {
        Self {
            truncated: checkpoint.truncated.clone(),
            pass: checkpoint.pass,
            reload: checkpoint.reload.clone(),
            ..Self::default()
        }
    }

    pub fn merge_state(&mut self, decode_state: &DecodeState) {
        let (partition, evidence) = (decode_state.partition, &decode_state.evidence);
        self.tables.merge(&decode_state.tables);
        self.gaps.extend(evidence.gaps.as_ref().map(|gaps| (partition, gaps.end)));
        self.superseded.insert(partition, evidence.superseded);
    }

    pub fn order(&self, projection: &Projection) -> Order {
        let may_be_copy = self.reload.as_ref().is_some_and(|reload| reload.request.new_log && !reload.request.renamed);
        Order { may_be_copy, ..Order::of(projection) }
    }
}

/// Drafts or handoffs as they were read: for each key or move, the `_id` and the document, if one exists.
struct Stored<T>(BTreeMap<T, (RawBson, Option<RawDocumentBuf>)>);

impl<T: Ord> Stored<T> {
    async fn read(session: &mut dyn Session, collection: &str, ids: BTreeMap<T, RawBson>) -> Attempt<Self> {
        let found = session.find(Query::by_id(collection, ids.values().cloned().collect()), MAX_READ_BYTES).await?;
        let mut found: BTreeMap<_, _> =
            found.into_iter().map(|document| (Key::new([store::id(&document)]), document)).collect();
        let with_document = |(about, id): (T, RawBson)| {
            let document = found.remove(&Key::new([id.as_raw_bson_ref()]));
            (about, (id, document))
        };
        Ok(Self(ids.into_iter().map(with_document).collect()))
    }

    fn has(&self, about: &T) -> bool {
        self.0.get(about).is_some_and(|(_, document)| document.is_some())
    }

    fn documents(&self) -> impl Iterator<Item = (&T, &RawDocument)> {
        self.0.iter().filter_map(|(about, (_, document))| Some((about, document.as_deref()?)))
    }

    /// The writes that turn each document into what `wanted` returns for it. `None` deletes the document.
    fn writes(self, wanted: impl Fn(&T, RawBson) -> Option<RawDocumentBuf>) -> Result<Writes> {
        let mut writes = Writes::default();
        for (about, (id, before)) in self.0 {
            writes.change(before, wanted(&about, id).map(check_size).transpose()?);
        }
        Ok(writes)
    }
}

/// The stored documents of some rows.
async fn read(
    session: &mut dyn Session,
    projection: &Projection,
    keys: Vec<Key>,
    max_bytes: usize,
) -> Attempt<BTreeMap<Key, RawDocumentBuf>> {
    let found = session.find(row::query(projection, &projection.key, keys, None), max_bytes).await?;
    Ok(found.into_iter().filter_map(|document| Some((row::key_of(projection, &document)?, document))).collect())
}

/// Reads rows without their columns.
pub async fn versions(
    session: &mut dyn Session,
    projection: &Projection,
    keys: impl Iterator<Item = Key>,
) -> Attempt<BTreeMap<Key, Row>> {
    let query = Query::by_id(&projection.name, keys.map(|key| key.to_id(&projection.key)).collect());
    let mut rows = BTreeMap::new();
    for document in session.find(query.fields(row::meta_fields()), usize::MAX).await? {
        rows.extend(row::key_of(projection, &document).zip(Row::from_document_if_ours(&document)?));
    }
    Ok(rows)
}

/// Applies the changes of the projection at `index`, inside the caller's transaction. Collects pending keys only for
/// `views`. Returns `Changes::seen` with the computed columns added, and the columns whose large value may have been
/// nulled by mistake, each with the record's time.
pub async fn apply<'a>(
    session: &mut dyn Session,
    pipeline: &Pipeline,
    index: usize,
    changes: &'a Changes,
    views: &[usize],
    findings: &mut Findings,
) -> Attempt<(Cow<'a, Catalogue>, Vec<(String, i64)>)> {
    let (projection, pass) = (&pipeline.projections()[index], changes.pass);
    let reread = changes.reload.clone().filter(|reload| reload.request.reads);
    let mut fold = Fold {
        order: changes.order(projection),
        key: projection.key.clone(),
        projection: projection.clone(),
        truncated: changes.truncated.clone(),
        tables: changes.tables.clone(),
        has_several_topics: !projection.topics.is_empty() || projection.topic_pattern.is_some(),
        sends_tombstones: projection.format == Format::Debezium,
        read_ahead_until: if changes.is_retry { changes.complete_until.clone() } else { Frontier::default() },
        read_ahead_done: changes.read_ahead_done,
        searched: changes.searched.clone(),
        gaps: changes.gaps.clone(),
        is_soft: projection.deletes == Deletes::Soft,
        complete_until: changes.complete_until.clone(),
        superseded: changes.superseded.clone(),
        reloading: reread.map(|reload| ReloadFold { reload, shown: BTreeMap::new() }),
        ..Fold::default()
    };
    // Read the new keys of key updates too. In a key shift, the row there tells which row has left the old key.
    let deletes = changes.items.iter().filter(|item| item.change.kind == Kind::Delete);
    let new_keys = deletes.filter_map(|item| item.change.moved.as_ref());
    let keys: BTreeSet<_> =
        changes.items.iter().map(|item| &item.change.key).chain(&changes.evicted).chain(new_keys).collect();
    let max_bytes = if changes.is_unsplittable { MAX_READ_BYTES } else { MAX_BATCH_READ_BYTES };
    let stored = match changes.presumes_new_rows {
        true => BTreeMap::new(),
        false => read(session, projection, keys.iter().copied().cloned().collect(), max_bytes).await?,
    };
    findings.has_met_stored_rows |= !stored.is_empty();
    for (key, document) in &stored {
        match &mut fold.reloading {
            None => drop(fold.rows.insert(key.clone(), Row::from_document(document, projection)?)),
            // A reload overwrites a document that viewkeeper did not write.
            Some(reloading) => match Row::from_document_if_ours(document)? {
                Some(row) if row.pass == pass => drop(fold.rows.insert(key.clone(), row)),
                row => reloading.shown.extend(row.map(|row| (key.clone(), row))),
            },
        }
    }
    // In a reload, the rows that it has not reached are folded from their drafts.
    let unreached = fold.reloading.iter().flat_map(|reloading| reloading.shown.keys());
    let drafts = unreached.map(|key| (key.clone(), reload::draft_id(&projection.name, key))).collect();
    let drafts = Stored::read(session, reload::DRAFTS, drafts).await?;
    for (key, document) in drafts.documents() {
        let draft = Row::from_document(document, projection)?;
        if draft.pass == pass {
            fold.rows.extend(fold.without_truncated(draft).map(|draft| (key.clone(), draft)));
        }
    }
    // Two partitions could change such a key at once without a write conflict: one begins its draft, and the other
    // replaces its row. One of them is not the row's own partition, so that one writes both documents.
    let is_contested = |item: &&Item| {
        let shown = fold.reloading.as_ref().and_then(|reloading| reloading.shown.get(&item.change.key));
        shown.is_some_and(|row| row.version.partition != item.version.partition) && !drafts.has(&item.change.key)
    };
    let contested: BTreeMap<_, _> =
        changes.items.iter().filter(is_contested).map(|item| (&item.change.key, item.version)).collect();
    let moves = changes.items.iter().filter_map(Item::key_update);
    let moves = moves.map(|moved| (moved.clone(), moved.id(&projection.name, pass)));
    let handoffs = Stored::read(session, handoff::COLLECTION, moves.collect()).await?;
    for (moved, document) in handoffs.documents() {
        fold.handoffs.insert(moved.clone(), Handoff::from_document(document)?);
    }

    // A partial update may need values from a row that still has a column's former name.
    fold.rows.values_mut().for_each(|row| rename(row, projection));
    let before = |key: &Key| fold.rows.get(key).and_then(|row| Some((&row.version, row.columns.as_deref()?)));
    let items = if changes.ambiguous_nulls.is_empty() { &[][..] } else { &changes.items };
    let nulled =
        observe::nulled(items, before, |record| changes.ambiguous_nulls.contains(&(record.partition, record.offset)));
    let rows = fold.rows.values().chain(fold.reloading.iter().flat_map(|reloading| reloading.shown.values()));
    let mut versions = rows.map(|row| &row.version).chain(changes.items.iter().map(|item| &item.version));
    // With rows of several tables, the fold needs the renames that other partitions have seen.
    let first = versions.find_map(|version| version.source.table);
    if versions.any(|version| version.source.table.is_some_and(|table| Some(table) != first)) {
        load_tables(session, &pipeline.name, &projection.name, &mut fold.tables).await?;
    }

    if changes.has_erasures {
        let rows = changes.items.iter().map(|item| (&item.change.key, item.record_key.as_ref())).collect();
        fold.erasures = Erasures::load(session, projection, rows).await?;
    }

    // The findings are passed on even if the fold fails, because `look_ahead` needs them.
    let folded = fold.apply(&fold.erasures.apply(&changes.items));
    findings.awaited.append(&mut fold.awaited);
    findings.anomalies.append(&mut fold.anomalies);
    findings.collision = fold.collision.take().map(|collision| (collision, fold.tables.clone()));
    findings.stale.insert(index, fold.stale);
    folded?;

    let mut shown = fold.reloading.map(|reloading| reloading.shown).unwrap_or_default();
    fold.rows.values_mut().for_each(|row| row.pass = pass);
    // Write the rows that the fold changed, and collect their old and new join keys.
    let readers = Readers::of(pipeline, Table::Projection(index), |view| views.contains(&view));
    let (mut writer, mut seen) = (Writer::new(pipeline, index), Cow::Borrowed(&changes.seen));
    for (key, (part, time)) in &fold.touched {
        let row = match shown.get_mut(key) {
            Some(row) => fold.emptied.contains(key).then_some(row),
            None => fold.rows.get_mut(key),
        };
        let (before, Some(row)) = (stored.get(key).map(|document| &**document), row) else { continue };
        if let Some(reload) = &changes.reload {
            apply_settings(row, projection, reload)?;
        }
        if !projection.computed.is_empty() {
            observe::note_computed(seen.to_mut(), projection, row);
        }
        let after = check_size(row.to_document(key.to_id(&projection.key)))?;
        readers.note(before, Some(&after), *time, findings.pending.entry(*part).or_default());
        writer.put(before, after, &row.version)?;
        if !shown.contains_key(key) {
            fold.rows.remove(key);
        }
    }
    for (key, row) in shown.iter().filter(|(key, _)| changes.evicted.contains(key) && !fold.emptied.contains(key)) {
        let marker = Row { version: row.version, pass: row.pass, ..Row::default() };
        writer.put(Some(&stored[key]), marker.to_document(key.to_id(&projection.key)), &row.version)?;
    }
    // Only its insert proves that a row was new.
    if changes.presumes_new_rows && writer.writes.insert.len() < keys.len() {
        return Err(Fault::Fenced);
    }
    let unchanged = contested.keys().filter(|key| shown.contains_key(key)).map(|key| stored[key].clone().into());
    session
        .write(&projection.name, Writes { replace: unchanged.collect(), reinserts: true, ..Writes::default() })
        .await?;
    writer.store(session, changes.is_retry).await?;

    let draft = |key: &Key, id| match shown.contains_key(key) {
        true => Some(fold.rows.get(key)?.to_document(id)),
        false => Some(Row { version: *contested.get(key)?, pass, ..Row::default() }.to_document(id)),
    };
    session.write(reload::DRAFTS, drafts.writes(draft)?).await?;
    // The old row may not have been converted to the present settings yet.
    for columns in fold.handoffs.values_mut().flat_map(|half| &mut half.columns) {
        *columns = computed::convert_aside(projection, columns);
    }
    let handoffs = handoffs.writes(|moved, id| Some(fold.handoffs.get(moved)?.to_document(id)))?;
    session.write(handoff::COLLECTION, handoffs).await.map(|()| (seen, nulled))
}

/// A transaction's writes to one projection, with their events.
pub struct Writer<'a> {
    projection: &'a Projection,
    pub writes: Writes,
    events: Events<'a>,
}

impl<'a> Writer<'a> {
    pub fn new(pipeline: &'a Pipeline, index: usize) -> Self {
        let (projection, events) = (&pipeline.projections()[index], Events::of_projection(pipeline, index));
        Self { projection, writes: Writes::default(), events }
    }

    /// Writes a row if it differs. `record` is the record that the event names as its cause.
    pub fn put(&mut self, before: Option<&RawDocument>, after: RawDocumentBuf, record: &Version) -> Result<()> {
        self.publish(before, &after, record)?;
        self.writes.change(before.map(ToOwned::to_owned), Some(after));
        Ok(())
    }

    /// Replaces the row with a delete marker at `version`. `document` may lack columns that are not kept or published.
    pub fn remove(&mut self, document: &RawDocument, row: &Row, version: Version) -> Result<()> {
        let soft_deleted = row.last().filter(|_| self.projection.deletes == Deletes::Soft);
        let marker = Row { version, soft_deleted, pass: row.pass, others: row.others.clone(), ..Row::default() };
        let marker = marker.to_document(store::id(document).into());
        self.publish(Some(document), &marker, &row.version)?;
        // A whole replace: the difference from a partial `document` would leave the columns in place.
        self.writes.replace.extend((*marker != *document).then(|| marker.into()));
        Ok(())
    }

    /// Adds a write's event. The stored row may still have a column that the projection has begun to withhold.
    fn publish(&mut self, before: Option<&RawDocument>, after: &RawDocument, record: &Version) -> Result<()> {
        let projection = self.projection;
        let old = before.filter(|_| projection.publish.is_some() && projection.withholds());
        let Some((old, mut row)) = old.zip(old.map_or(Ok(None), Row::from_document_if_ours)?) else {
            return self.events.row(before, after, record);
        };
        rename(&mut row, projection);
        values(&mut row).for_each(|columns| *columns = computed::without_unstored(projection, columns));
        self.events.row(Some(&row.to_document(store::id(old).into())), after, record)
    }

    pub async fn store(mut self, session: &mut dyn Session, is_retry: bool) -> Attempt<()> {
        self.events.store(session).await?;
        self.writes.reinserts = is_retry || self.projection.indexes.iter().any(|index| index.unique);
        session.write(&self.projection.name, self.writes).await
    }
}

fn values(row: &mut Row) -> impl Iterator<Item = &mut RawDocumentBuf> {
    let displaced = row.displaced.iter_mut().flat_map(|displaced| &mut displaced.columns);
    let others = row.others.iter_mut().flat_map(|other| &mut other.soft_deleted);
    row.columns.iter_mut().chain(row.soft_deleted.iter_mut().chain(others).map(|(_, columns)| columns)).chain(displaced)
}

/// Renames a row's columns according to `aliases`. If the row has both names, they are two columns and both stay.
fn rename(row: &mut Row, projection: &Projection) {
    let current = projection.current_names();
    for columns in values(row).filter(|_| !projection.aliases.is_empty()) {
        let (own, mut taken, mut renamed) = (Lookup::fields(columns), BTreeSet::new(), RawDocumentBuf::new());
        for (name, value) in fields(columns) {
            let present = current.get(name.as_str()).filter(|present| !own.has(present) && taken.insert(*present));
            put(&mut renamed, present.unwrap_or(name.as_str()), value);
        }
        *columns = trimmed(renamed);
    }
}

/// Converts a row to the present settings: renames its columns, computes the computed ones, and drops the values that
/// are no longer kept.
pub fn apply_settings(row: &mut Row, projection: &Projection, reload: &Reload) -> Result<()> {
    rename(row, projection);
    if projection.deletes == Deletes::Hard {
        row.soft_deleted = None;
        row.others.iter_mut().for_each(|other| other.soft_deleted = None);
    }
    let outdated = &reload.request.outdated;
    let is_whole = !projection.inputs().any(|input| outdated.any(|column| column == input));
    for columns in values(row) {
        *columns = match is_whole {
            true => computed::convert(projection, columns, true)?,
            // The reload replaces these values or reports the row, so an expression may fail on them.
            false => computed::convert_aside(projection, columns),
        };
    }
    Ok(())
}

fn check_size(document: RawDocumentBuf) -> Result<RawDocumentBuf> {
    match document.as_bytes().len() {
        bytes if bytes > MAX_DOCUMENT_BYTES => Err(ROW_TOO_LARGE.error(format_args!("the row takes {bytes} bytes"))),
        _ => Ok(document),
    }
}
