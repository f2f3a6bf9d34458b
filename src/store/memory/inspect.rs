//! Direct access to the in-memory database for the simulation: read committed documents, back up and restore.

use bson::{RawBsonRef, RawDocumentBuf};

use super::MemoryStore;
use super::database::Database;
use super::table::CommitNumber;
use crate::base::value::Key;

/// One committed write.
#[derive(Clone)]
pub struct Written {
    pub collection: String,
    pub before: Option<RawDocumentBuf>,
    pub after: Option<RawDocumentBuf>,
}

pub struct Backup(Database);

impl MemoryStore {
    #[cfg(test)]
    pub fn collections(&self) -> Vec<String> {
        self.database.lock().tables.keys().cloned().collect()
    }

    pub fn documents(&self, collection: &str) -> Vec<RawDocumentBuf> {
        let database = self.database.lock();
        let Some(table) = database.tables.get(collection) else { return Vec::new() };
        table.versions.keys().filter_map(|id| table.at(id, CommitNumber::MAX).cloned()).collect()
    }

    pub fn document(&self, collection: &str, id: RawBsonRef<'_>) -> Option<RawDocumentBuf> {
        self.database.lock().tables.get(collection)?.at(&Key::whole_id(id)?, CommitNumber::MAX).cloned()
    }

    pub fn identity(&self, collection: &str) -> Option<String> {
        Some(self.database.lock().tables.get(collection)?.identity.0.to_string())
    }

    /// The writes committed since the last call.
    pub fn take_journal(&self) -> Vec<Written> {
        std::mem::take(&mut self.database.lock().journal)
    }

    /// Aborts every open transaction, as an election does.
    pub fn step_down(&self) {
        self.database.lock().abort_all();
    }

    pub fn back_up(&self) -> Backup {
        let mut copy = self.database.lock().clone();
        copy.abort_all();
        Backup(copy)
    }

    /// Drops a collection, and puts the backup's copy in its place if there is one.
    pub fn replace(&self, collection: &str, backup: Option<&Backup>) {
        let mut database = self.database.lock();
        database.abort_all();
        database.tables.remove(collection);
        if let Some(mut table) = backup.and_then(|backup| backup.0.tables.get(collection)).cloned() {
            table.identity = Default::default();
            table.versions.values_mut().flatten().for_each(|(written, _)| *written = 0);
            database.tables.insert(collection.to_owned(), table);
        }
    }

    pub fn restore(&self, backup: &Backup) {
        *self.database.lock() = backup.0.clone();
    }
}
