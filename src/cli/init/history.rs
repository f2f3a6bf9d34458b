//! What a topic's sample shows of its rows' past: which came with a snapshot, which are still there, and whether any
//! has changed. `partitions` tells a copy of a table from the table by that.

use std::collections::HashSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use bson::RawDocument;

use crate::base::value::{Key, fields};
use crate::decode::{Change, Event, Kind};

#[derive(Default)]
pub struct History {
    /// A hash of each row of a snapshot.
    pub snapshot_rows: HashSet<u64>,
    pub snapshot_keys: HashSet<Key>,
    /// The keys that have a row at the end of the sample.
    pub live_keys: HashSet<Key>,
    /// Whether a record is not from a snapshot.
    pub has_changes: bool,
}

/// The same for any order of the columns, because a partition's order may differ from its parent's.
fn hash(row: &RawDocument) -> u64 {
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    fields(row).map(|(name, value)| hasher.hash_one((name.as_str(), Key::new([value])))).fold(0, u64::wrapping_add)
}

impl History {
    pub fn note(&mut self, event: &Event) {
        self.note_later(event);
        let Event::Changes(changes) = event else { return };
        for Change { key, kind, source, .. } in changes {
            let Kind::Upsert { columns, .. } = kind else {
                self.live_keys.remove(key);
                continue;
            };
            self.live_keys.insert(key.clone());
            if source.snapshot.is_some() {
                self.snapshot_rows.insert(hash(columns));
                self.snapshot_keys.insert(key.clone());
            }
        }
    }

    /// For a record from the topic's end, beyond the sample.
    pub fn note_later(&mut self, event: &Event) {
        self.has_changes |= match event {
            Event::Changes(changes) => changes.iter().any(|change| change.source.snapshot.is_none()),
            Event::Truncate { .. } => true,
            Event::NotARow(what) => *what == "tombstone",
        };
    }
}
