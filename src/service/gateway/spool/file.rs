//! The spool's file: a redb database with a table for each topic, from sequence number to record. After any error the
//! database must be reopened.

use std::collections::BTreeMap;

use redb::{
    CompactionMode, Database, Error, ReadableDatabase, ReadableTable, TableDefinition, TableError, TableHandle,
};

use super::directory::Directory;
use super::lanes::Lanes;
use super::{Entry, Next, Note, Round, Unsent, size_of};
use crate::base::settings::BatchLimit;

const CACHE_BYTES: usize = 16 << 20;
/// With a smaller backlog, the file can double in size within the space that the directory reserves.
const LONG_BACKLOG_BYTES: u64 = 1 << 20;
/// The B-tree pages that a removal may have to copy, besides the records next to the last one removed.
const BRANCH_BYTES: usize = 128 << 10;
/// A table that exists only within a transaction. Its name is not a legal topic name.
const SCRATCH: TableDefinition<'_, (), &[u8]> = TableDefinition::new("(scratch)");
/// Each topic's unconfirmed send, as JSON.
const UNCONFIRMED: TableDefinition<'_, &str, &[u8]> = TableDefinition::new("(unconfirmed)");

/// Arrival, event time, key and value.
pub type Stored = (i64, &'static str, &'static str, Option<&'static str>);

fn queue(topic: &str) -> TableDefinition<'_, u64, Stored> {
    TableDefinition::new(topic)
}

pub enum Change {
    Append(String, Vec<Entry>),
    Remove(String, Vec<u64>, Note),
}

pub struct Records {
    database: Database,
    pub backlogs: BTreeMap<String, Unsent>,
    /// The next record's sequence number. All topics share one sequence.
    pub next: u64,
    /// The size of the largest record since the spool was last empty.
    largest: usize,
    lanes: BTreeMap<String, Lanes>,
}

impl Records {
    /// Sequence numbers start no lower than `next`, so that a retried removal cannot delete newer records.
    pub fn open(directory: &Directory, mut next: u64) -> Result<Self, Error> {
        let path = directory.records();
        if !path.try_exists()? {
            // Create under another name, then rename: a file that a crash left half written would look damaged.
            let draft = path.with_extension("new");
            std::fs::File::create(&draft)?;
            Database::create(&draft)?.close()?;
            std::fs::rename(&draft, &path)?;
        }
        directory.sync()?;
        let database = Database::builder().set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true).open(path)?;
        let (reading, mut backlogs) = (database.begin_read()?, BTreeMap::new());
        let mut largest = 0;
        for table in reading.list_tables()?.filter(|table| table.name() != UNCONFIRMED.name()) {
            for record in reading.open_table(queue(table.name()))?.iter()? {
                let (number, stored) = record?;
                let (arrival, _, key, value) = stored.value();
                count(&mut backlogs, table.name(), arrival, size_of(key, value));
                next = next.max(number.value() + 1);
                largest = largest.max(size_of(key, value));
            }
        }
        drop(reading);
        Ok(Self { database, backlogs, next, largest, lanes: BTreeMap::new() })
    }

    /// Applies all the changes in one transaction, and returns once it is on disk.
    pub fn commit<'a>(&mut self, changes: impl Iterator<Item = &'a Change>) -> Result<(), Error> {
        let (writing, mut backlogs) = (self.database.begin_write()?, self.backlogs.clone());
        let first = self.next;
        for change in changes {
            match change {
                Change::Append(topic, entries) => {
                    let mut table = writing.open_table(queue(topic))?;
                    for entry in entries {
                        let (key, value) = (entry.key.as_str(), entry.value.as_deref());
                        table.insert(self.next, (entry.arrival, entry.event_time.as_str(), key, value))?;
                        self.next += 1;
                        self.largest = self.largest.max(entry.size());
                        count(&mut backlogs, topic, entry.arrival, entry.size());
                    }
                }
                Change::Remove(topic, numbers, note) => {
                    match note {
                        Note::Keep => {}
                        Note::Set(send) => {
                            let text = serde_json::to_vec(send).map_err(std::io::Error::from)?;
                            writing.open_table(UNCONFIRMED)?.insert(topic.as_str(), text.as_slice())?;
                        }
                        Note::Clear => drop(writing.open_table(UNCONFIRMED)?.remove(topic.as_str())?),
                    }
                    let Some(mut backlog) = backlogs.remove(topic) else { continue };
                    let (mut table, lanes) =
                        (writing.open_table(queue(topic))?, self.lanes.entry(topic.clone()).or_default());
                    for run in numbers.chunk_by(|number, next| number + 1 == *next) {
                        table.retain_in(run[0]..=run[run.len() - 1], |number, (_, _, key, value)| {
                            lanes.remove(key, number);
                            backlog.records -= 1;
                            backlog.bytes -= size_of(key, value) as u64;
                            false
                        })?;
                    }
                    if let Some((_, first)) = table.first()? {
                        backlogs.insert(topic.clone(), Unsent { oldest: first.value().0, ..backlog });
                    }
                }
            }
        }
        // A removal needs free pages, and the file grows only by doubling, which a full disk may not allow. So an
        // append also allocates and frees the space for a removal, and fails if that space is not there.
        if self.next > first && backlogs.values().map(|backlog| backlog.bytes).sum::<u64>() > LONG_BACKLOG_BYTES {
            let mut scratch = writing.open_table(SCRATCH)?;
            drop(scratch.insert_reserve((), BRANCH_BYTES + 2 * self.largest)?);
            scratch.remove(())?;
            writing.delete_table(scratch)?;
        }
        writing.commit()?;
        if backlogs.is_empty() {
            self.largest = 0;
        }
        self.backlogs = backlogs;
        Ok(())
    }

    pub fn next(&mut self, topic: &str, limit: BatchLimit, with_repeats: bool) -> Result<Next, Error> {
        let reading = self.database.begin_read()?;
        if let Some(notes) = if_present(reading.open_table(UNCONFIRMED))?
            && let Some(text) = notes.get(topic)?
        {
            return Ok(Next::Confirm(serde_json::from_slice(text.value()).map_err(std::io::Error::from)?));
        }
        let Some(table) = if_present(reading.open_table(queue(topic)))? else {
            return Ok(Next::Send(Round::default()));
        };
        self.lanes.entry(topic.to_owned()).or_default().round(&table, limit, with_repeats).map(Next::Send)
    }

    /// Gives the free pages back to the file system.
    pub fn shrink(&mut self) -> Result<(), Error> {
        self.database.compact(CompactionMode::Balanced)?;
        Ok(())
    }
}

fn if_present<T>(table: Result<T, TableError>) -> Result<Option<T>, TableError> {
    match table {
        Err(TableError::TableDoesNotExist(_)) => Ok(None),
        table => table.map(Some),
    }
}

fn count(backlogs: &mut BTreeMap<String, Unsent>, topic: &str, arrival: i64, size: usize) {
    let backlog = backlogs.entry(topic.to_owned()).or_insert(Unsent { oldest: arrival, ..Unsent::default() });
    backlog.records += 1;
    backlog.bytes += size as u64;
}
