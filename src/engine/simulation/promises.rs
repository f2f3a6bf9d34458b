//! The invariants that must hold throughout a run, checked after each commit against what the connector really sent.
//! Failure messages name them:
//! - P1: a checkpoint passes only applied or audited records, and a group offset never passes its checkpoint.
//! - P3: a row never goes back to an older change, nor a checkpoint's offset within an epoch.
//! - P5: a bad record halts its partition at its own offset, and nothing after it is applied.
//! - P6: a freshness marker never claims more than its view contains.
//!
//! `whole` has P9.

use std::collections::BTreeSet;

use bson::{Bson, RawBson, RawDocument};
use serde_json::Value;

use super::connector::{Poison, Sent};
use super::hazard::Hazard;
use super::keys::Layout;
use super::oracle;
use super::source::{Event, PLACEHOLDER, Row};
use super::whole;
use super::world::{NAME, State, Symptom, parse};
use crate::base::clock;
use crate::base::error::{
    BAD_VALUE, DELETE_FROM_OTHER_TABLE, KEY_COLLISION, KEY_SHIFT_UNCLEAR, OUT_OF_ORDER, RECORDS_LOST, ROW_NOT_UNIQUE,
    ROWS_UNCONFIRMED, TOPIC_RECREATED, TRANSACTION_INCOMPLETE, VALUE_UNAVAILABLE,
};
use crate::base::value::Key;
use crate::kafka::Partition;
use crate::pipeline::spec::Deletes;
use crate::store::formats::audit::{self, AuditAction, Entry};
use crate::store::formats::checkpoint::{self, Checkpoint};
use crate::store::formats::evidence::Doubt;
use crate::store::formats::marker::{self, Marker};
use crate::store::formats::registration::{self, Registration};
use crate::store::formats::reload;
use crate::store::formats::row::Version;
use crate::store::memory::inspect::Written;

pub fn json(document: &RawDocument) -> Row {
    let value = Bson::Document(document.try_into().unwrap()).into_relaxed_extjson();
    if let Value::Object(row) = value { row } else { unreachable!() }
}

fn is_live(row: &RawDocument) -> bool {
    row.get_str("__STATE__").unwrap() == "PUBLIC"
}

impl State {
    /// Checks the writes committed since the last call, which are at most one transaction.
    pub fn check_writes(&mut self, process: usize) {
        let journal = self.store.take_journal();
        BTreeSet::from_iter(journal.iter().map(|it| &it.collection))
            .iter()
            .for_each(|it| self.check_one_definition(it));
        self.check_whole(&journal);
        for written in journal {
            if self.trace.is_some() {
                self.note(format_args!("p{process} wrote {} {}", written.collection, describe(&written)));
            }
            let (before, Some(after)) = (written.before.as_deref(), written.after.as_deref()) else { continue };
            match written.collection.as_str() {
                checkpoint::COLLECTION => self.check_checkpoint(before.map(parse), &parse(after)),
                marker::VIEWS => self.check_marker(before.map(parse), &parse(after)),
                registration::PIPELINES => {
                    let (before, after) = (before.map(parse::<Registration>), parse::<Registration>(after));
                    if before.is_none_or(|before| before.stamp != after.stamp) {
                        self.check_swap(&after);
                    }
                }
                name => self.table_of(name).into_iter().for_each(|table| self.check_row(table, before, after)),
            }
        }
    }

    fn broken(&mut self, what: impl std::fmt::Display) {
        self.fail(Symptom::BrokenPromise, what);
    }

    fn event(&self, table: usize, (partition, offset): (i32, i64)) -> &Event {
        &self.connector.sent[&(table, partition, offset)].event
    }

    /// The partition and offset of the record that last changed a row. `prune` stores that offset plus one.
    fn position(&self, table: usize, row: &RawDocument) -> (i32, i64) {
        self.position_in(table, row, row.get_document("_meta").unwrap())
    }

    fn position_in(&self, table: usize, row: &RawDocument, meta: &RawDocument) -> (i32, i64) {
        let (partition, offset) = (meta.get_i32("partition").unwrap(), meta.get_i64("offset").unwrap());
        let sent = self.connector.sent.get(&(table, partition, offset));
        let is_own = sent.is_some_and(|Sent { event, poison, .. }| {
            *poison != Some(Poison::Junk)
                && (event.id.is_null() || [&event.id, &event.old_id].contains(&&json(row)["_id"]))
        });
        (partition, offset - i64::from(!is_own))
    }

    /// The epochs in which the audit trail records `action` for the record at this offset.
    pub fn audited(&self, table: usize, (partition, offset): (i32, i64), action: AuditAction) -> Vec<i32> {
        let own = self.documents::<Entry>(audit::COLLECTION).into_iter().filter(|entry| {
            (self.table_of(&entry.stream), entry.partition, entry.action) == (Some(table), partition, action)
                && (entry.from..entry.to).contains(&offset)
        });
        own.map(|entry| entry.epoch).collect()
    }

    fn is_audited(&self, table: usize, place: (i32, i64), action: AuditAction) -> bool {
        !self.audited(table, place, action).is_empty()
    }

    /// Whether the record is unreadable, and the operator has not yet skipped or replaced it.
    fn is_unresolved_poison(&self, table: usize, place: (i32, i64)) -> bool {
        match self.connector.sent[&(table, place.0, place.1)].poison {
            None => false,
            Some(Poison::Junk) => !self.is_audited(table, place, AuditAction::Skip),
            Some(Poison::Garbled(_)) if self.is_lossy && self.is_audited(table, place, AuditAction::Skip) => false,
            Some(Poison::Garbled(_)) => !self.is_audited(table, place, AuditAction::Replace),
        }
    }

    fn check_row(&mut self, table: usize, before: Option<&RawDocument>, after: &RawDocument) {
        if self.damaged.contains(&table) && self.is_lossy {
            return;
        }
        let place @ (partition, offset) = self.position(table, after);
        // Two cases are exempt from P3. A truncate does not order another table's rows. And after a move, the service
        // cannot read ahead past an unreadable record to find the old table's delete.
        let is_of_another_table = |before: &Event| {
            let after = self.event(table, place);
            if before.id.is_null() {
                before.home != after.home
            } else {
                before.holder != after.holder && self.has_unresolved_poison(table)
            }
        };
        // The delete marker of a row that was never seen live may be replaced by an older marker of a row that was.
        let is_unseen =
            |row: &RawDocument| row.get_document("_meta").unwrap().get_str("birth").is_ok_and(|it| it == "unseen");
        let before = before.filter(|before| is_live(after) || !is_unseen(before));
        // A delete marker stands for all the holders that it remembers.
        let others = after.get_document("_meta").unwrap().get_array("others").into_iter().flatten().flatten();
        let others = others.filter_map(|it| it.as_document()).filter(|_| !is_live(after));
        let newest = others.map(|meta| self.event(table, self.position_in(table, after, meta)).serial).max();
        let displaced = before.and_then(|row| row.get_document("_meta").unwrap().get_document("displaced").ok());
        let was_displaced = displaced.is_some_and(|meta| self.position_in(table, after, meta) == place);
        // In a lossy run delete markers are exempt, because a reload brings back pruned rows.
        if let Some(before) =
            before.filter(|before| is_live(before) || !self.is_lossy).map(|before| self.position(table, before))
            && !is_of_another_table(self.event(table, before))
            && self.event(table, before).serial > self.event(table, place).serial.max(newest.unwrap_or(0))
        {
            // A connector crash can lose a move's delete, so the old table's row reappears until the delete is re-sent.
            // So does a displaced row whose truncate is lost.
            let (old, new) = (self.event(table, before), self.event(table, place));
            let is_cut = (old.holder != new.holder || was_displaced && self.happened.contains(&Hazard::Truncate))
                && self.happened.contains(&Hazard::ConnectorCrash);
            // A reload can read an old tombstone that beats a row from a slow clock. The service must say so at once.
            let is_doubted = |at: &Checkpoint| {
                self.table_of(&at.stream) == Some(table)
                    && at.evidence.doubts.iter().any(|it| it.code == OUT_OF_ORDER.id)
            };
            let is_misdated = new.message.value.is_none()
                && self.happened.contains(&Hazard::ProducerClock)
                && self.checkpoints().iter().any(is_doubted);
            let symptom = if is_cut || is_misdated { Symptom::KnownLimit } else { Symptom::BrokenPromise };
            self.fail(symptom, format_args!("P3: a row of t{table} went back from {before:?} to {place:?}"));
        }
        let mut earlier = self.connector.sent.range((table, partition, 0)..=(table, partition, offset));
        if let Some((&(.., poison), _)) =
            earlier.find(|((.., at), _)| self.is_unresolved_poison(table, (partition, *at)))
        {
            self.broken(format_args!("P5: t{table}/{partition}@{offset} was applied, after the bad record {poison}"));
        }
    }

    fn check_checkpoint(&mut self, before: Option<Checkpoint>, after: &Checkpoint) {
        let reached = self.reached.entry((after.stream.clone(), after.partition)).or_default();
        *reached = after.offset.max(*reached);
        let is_same_halt = before.as_ref().is_some_and(|before| before.halt == after.halt);
        let from = before.filter(|before| before.epoch == after.epoch).map_or(0, |before| before.offset);
        if after.offset < from {
            self.broken(format_args!("P3: the checkpoint {} went back from {from} to {}", after.id, after.offset));
        }
        self.has_realigned |= after.sequence.as_ref().is_some_and(|it| it.is_realigning || !it.released.is_empty());
        self.has_skipped_ends |= after.stream == whole::STREAM && after.has_left_admission();
        self.may_have_resumed |= after.sequence.iter().flat_map(|it| &it.begun).any(|it| it.again_at.is_some());
        let table = self.table_of(&after.stream);
        if let Some(halt) = &after.halt {
            let record =
                table.zip(halt.offset).and_then(|(table, at)| self.connector.sent.get(&(table, after.partition, at)));
            let is_loss = [RECORDS_LOST.id, TOPIC_RECREATED.id, VALUE_UNAVAILABLE.id].contains(&halt.code.as_str());
            // Until the service notices a dropped collection, unchanged values seem never to have been stored.
            let is_damaged = table.is_some_and(|table| self.damaged.contains(&table));
            let is_known = table.is_some_and(|table| self.is_known_limit(table, &halt.code));
            // The halt ends by itself once the connector is back, or the records can be read.
            let delays = [Hazard::ConnectorCrash, Hazard::OpenTransaction];
            let is_late = delays.iter().any(|hazard| self.happened.contains(hazard)) || self.may_need_release();
            if halt.code == TRANSACTION_INCOMPLETE.id && is_late
                || is_loss && (self.is_lossy || is_damaged && halt.code == VALUE_UNAVAILABLE.id && !is_known)
                || is_damaged && halt.code == ROW_NOT_UNIQUE.id && !is_known
                // A restore of the partition has since removed the bad record. Another may have its offset by now.
                || is_damaged && halt.code == BAD_VALUE.id && (record.is_none() || is_same_halt)
            {
                return;
            } else if halt.code != BAD_VALUE.id || record.is_none_or(|record| record.poison.is_none()) {
                let what = format!("{} halted at {:?} on valid data: {}", after.id, halt.offset, halt.error());
                self.fail(if is_known { Symptom::KnownLimit } else { Symptom::Halted }, what);
            } else if halt.offset != Some(after.position) {
                self.broken(format_args!("P5: {} halted at {:?} but is at {}", after.id, halt.offset, after.position));
            }
        }
        // After partitions are added, a key can return to an earlier partition and keep an outdated TOAST value.
        // A connector crash can delay a row's arrival under a key until the key's other row has left, with one record.
        // An update whose earlier values a connector crash has cut off gives way to a snapshot that follows it.
        let has = |hazard| self.happened.contains(&hazard);
        let is_excused = |doubt: &&Doubt| {
            doubt.code == OUT_OF_ORDER.id
                && (has(Hazard::AddedPartition) || has(Hazard::ConnectorCrash) && has(Hazard::KeyShift))
                || doubt.code == ROWS_UNCONFIRMED.id && has(Hazard::ConnectorCrash) && after.evidence.superseded > 0
                || doubt.code == ROWS_UNCONFIRMED.id && table.is_some_and(|table| self.damaged.contains(&table))
        };
        // The snapshot that makes up for overtaken values has no deleted rows.
        let is_soft = table.is_some_and(|table| self.source.tables[table].projection.deletes == Deletes::Soft);
        let may_lose = is_soft && after.evidence.superseded > 0 && table.is_some_and(|at| self.may_overtake_values(at));
        let has_lost_values = |doubt: &Doubt| may_lose && doubt.code == ROWS_UNCONFIRMED.id;
        let expects_no_doubt = !self.is_lossy && self.snapshot_requested_at.is_none();
        if let Some(doubt) =
            after.evidence.doubts.iter().find(|doubt| has_lost_values(doubt) || expects_no_doubt && !is_excused(doubt))
        {
            let is_known = table.is_some_and(|table| {
                has_lost_values(doubt)
                    || doubt.code == ROWS_UNCONFIRMED.id && self.is_known_limit(table, VALUE_UNAVAILABLE.id)
                    // The delete's create is behind an unreadable record, in the key's former partition.
                    || doubt.code == DELETE_FROM_OTHER_TABLE.id
                        && has(Hazard::AddedPartition)
                        && self.has_unresolved_poison(table)
            });
            let symptom = if is_known { Symptom::KnownLimit } else { Symptom::Halted };
            self.fail(symptom, format_args!("{} is in doubt over valid data: {doubt:?}", after.id));
        }
        let Some(table) = table.filter(|table| !self.damaged.contains(table) && !self.is_lossy) else { return };
        if let Some(offset) = (from..after.offset).find(|offset| !self.is_applied(table, after, *offset)) {
            self.broken(format_args!("P1: {} passed offset {offset}, which is neither applied nor audited", after.id));
        }
    }

    fn has_unresolved_poison(&self, table: usize) -> bool {
        let mut records = self.connector.sent.keys().filter(|(of, ..)| *of == table);
        records.any(|&(_, partition, offset)| self.is_unresolved_poison(table, (partition, offset)))
    }

    /// Whether a halt with this code is one of the known halts on valid data.
    pub fn is_known_limit(&self, table: usize, code: &str) -> bool {
        // Reading ahead stops at an unreadable record, so it misses the change that frees a unique value or a key, or
        // that supplies a TOAST value.
        let has_unresolved_poison = self.has_unresolved_poison(table);
        let misses_changes = [Hazard::Blackout, Hazard::LostRecords].iter().any(|it| self.happened.contains(it));
        [ROW_NOT_UNIQUE.id, KEY_COLLISION.id, KEY_SHIFT_UNCLEAR.id, VALUE_UNAVAILABLE.id].contains(&code)
            && has_unresolved_poison
            // The connector has missed the delete of the key's other row, or retention has taken it.
            || code == KEY_SHIFT_UNCLEAR.id && misses_changes
            || code == VALUE_UNAVAILABLE.id && self.may_overtake_values(table)
    }

    /// Whether a key may be reused in its new partition before a key update in the old one has passed on its TOAST
    /// values.
    pub fn may_overtake_values(&self, table: usize) -> bool {
        self.happened.contains(&Hazard::AddedPartition) && self.source.has_key_updates_and_omitted_values(table)
    }

    /// Whether the projection reflects this record, or a later one for the same row.
    fn is_applied(&self, table: usize, checkpoint: &Checkpoint, offset: i64) -> bool {
        let Some(sent) = self.connector.sent.get(&(table, checkpoint.partition, offset)) else { return true };
        if self.is_unresolved_poison(table, (checkpoint.partition, offset)) {
            return false;
        }
        let covers = |place| self.event(table, place).serial >= sent.event.serial;
        if sent.poison == Some(Poison::Junk) {
            return true;
        }
        let (is_own, any_table) = (|place| self.event(table, place).home == sent.event.home, Version::default());
        let mut truncates = checkpoint.truncated.of(&any_table).map(|at| (at.partition, at.offset));
        let is_truncated = truncates.any(|place| is_own(place) && covers(place));
        if sent.event.id.is_null() {
            let rows = self.store.documents(&checkpoint.stream);
            let mut live = rows.iter().filter(|row| is_live(row)).map(|row| self.position(table, row));
            return is_truncated && live.all(|place| covers(place) || !is_own(place));
        }
        // An update whose omitted values are lost gives way to a snapshot, and the projection is incomplete until then.
        let omits_values =
            sent.event.message.value.as_ref().is_some_and(|value| String::from_utf8_lossy(value).contains(PLACEHOLDER));
        let is_doubted = checkpoint.evidence.doubts.iter().any(|doubt| doubt.code == ROWS_UNCONFIRMED.id);
        if omits_values && is_doubted && offset < checkpoint.evidence.superseded {
            return true;
        }
        let is_tombstone = sent.event.message.value.is_none();
        let id = RawBson::try_from(Bson::try_from(sent.event.id.clone()).unwrap()).unwrap();
        let Some(row) = self.store.document(&checkpoint.stream, id.as_raw_bson_ref()) else {
            return is_truncated || is_tombstone;
        };
        // Earlier rows with this key have their versions in `_meta`: the stored row's, or its draft's during a reload.
        let key = Key::from_id(id.as_raw_bson_ref(), self.source.tables[table].projection.key.len()).unwrap();
        // An erased record has no values to apply, and leaves no trace while an earlier row still has its key.
        let is_erased = |entry: &Entry| {
            entry.stream == checkpoint.stream
                && entry.keys.contains(&key.to_string())
                && sent.at <= entry.at.timestamp_millis()
        };
        let draft = self.store.document(reload::DRAFTS, reload::draft_id(&checkpoint.stream, &key).as_raw_bson_ref());
        let is_covered = |document: &RawDocument| {
            let meta = document.get_document("_meta").unwrap();
            let others =
                meta.get_array("others").into_iter().flatten().map(|other| other.unwrap().as_document().unwrap());
            let mut holders = others.chain(meta.get_document("displaced")).chain([meta]);
            holders.any(|holder| covers(self.position_in(table, &row, holder)))
        };
        let is_shared = self.source.tables[table].layout != Layout::Plain;
        is_truncated
            || is_tombstone && !is_live(&row)
            || is_covered(&row)
            || is_shared && draft.is_some_and(|draft| is_covered(&draft))
            || is_live(&row) && self.documents::<Entry>(audit::COLLECTION).iter().any(is_erased)
    }

    pub fn check_commit(&mut self, partition: &Partition, offset: i64) {
        let stream =
            partition.topic.trim_start_matches(&format!("viewkeeper.{NAME}.")).trim_start_matches("source.").to_owned();
        let stream = if partition.topic == whole::TOPIC { whole::STREAM.to_owned() } else { stream };
        if self.reached.get(&(stream, partition.number)).is_none_or(|reached| offset > *reached) {
            self.broken(format_args!("P1: offset {offset} of {partition:?} was committed, beyond its checkpoint"));
        }
    }

    /// Checks P6: when `fresh_as_of` changes, the view must contain every change that was sent before that time.
    fn check_marker(&mut self, before: Option<Marker>, after: &Marker) {
        let moved = after.fresh_as_of.filter(|_| before.is_none_or(|before| before.fresh_as_of != after.fresh_as_of));
        let Some(fresh) = moved.map(|fresh| fresh.timestamp_millis()) else { return };
        let Some((spec, view)) = self.definition(&after.view) else { return };

        let tables = oracle::sources(&spec, &view.name);
        let checkpoints = self.checkpoints();
        let is_read = |&(table, partition, offset): &(usize, i32, i64)| {
            checkpoints.iter().any(|checkpoint| {
                checkpoint.partition == partition
                    && checkpoint.offset > offset
                    && self.table_of(&checkpoint.stream) == Some(table)
            })
        };
        let mut relevant = self.connector.sent.iter().filter(|((table, ..), _)| tables.contains(table));
        let is_quiet = self.connector.is_done(&self.source)
            && relevant.clone().all(|(_, sent)| sent.at < fresh)
            && self.damaged_at < fresh
            && self.skipped.is_empty();
        let is_unfinished = |(_, Sent { event: start, at, .. }): &(_, &Sent)| {
            let same_snapshot = self.connector.sent.values().filter(|sent| sent.event.serial == start.serial);
            let is_end = |marker: &str| {
                marker.starts_with("last") || marker == "first_in_data_collection" && start.snapshot == Some("first")
            };
            *at < fresh
                && start.snapshot.is_some_and(|marker| marker.starts_with("first"))
                && !same_snapshot.filter_map(|sent| sent.event.snapshot).any(is_end)
        };
        let unfinished = relevant.clone().find(is_unfinished).filter(|_| !self.is_lossy);
        let unread = relevant.find(|(place, sent)| sent.at < fresh && !is_read(place) && self.damaged_at < fresh);
        let fault = unread
            .map(|(place, _)| format!("the record {place:?} is unread"))
            .or(unfinished.map(|(place, _)| format!("the snapshot from {place:?} has not ended")))
            .or((fresh > clock::exact().timestamp_millis()).then(|| "that is in the future".to_owned()));
        // The view can be compared with the oracle only if nothing has changed since `fresh`.
        if let Some(fault) = fault.or_else(|| is_quiet.then(|| self.view_difference(&spec, &view, &after.view))?) {
            self.broken(format_args!("P6: {} is marked fresh as of {fresh}, but {fault}", after.view));
        }
    }
}

fn describe(written: &Written) -> String {
    let Some(after) = &written.after else {
        return format!("removed {}", json(written.before.as_ref().unwrap())["_id"]);
    };
    let mut document = json(after);
    // An audit entry's id does not come from the seed, so it would make a replay's trace differ.
    document.retain(|name, value| match name.as_str() {
        "_id" => written.collection != audit::COLLECTION,
        "entry" => written.collection != audit::HEADS,
        "counted" | "pending" | "owner" | "format" | "pipeline" | "stream" | "spec" | "token" => false,
        _ => !value.is_null() || !written.collection.starts_with('_'),
    });
    Value::from(document).to_string().replace('"', "")
}
