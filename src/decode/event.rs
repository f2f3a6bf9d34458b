//! The decoder's output: what one record means, in the same form for every format.

use super::{Before, Kind, Operation, Source};
use crate::base::value::Key;

#[derive(Debug, Clone, PartialEq)]
pub enum Event {
    /// Usually one change. A key update in a single record gives two: a delete and then an upsert.
    Changes(Vec<Change>),
    /// The table was truncated. Ingest decides whether to apply that.
    Truncate { source: Source },
    /// A record that is known not to be a row. The text is a metric label, such as "heartbeat".
    NotARow(&'static str),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Change {
    pub key: Key,
    pub source: Source,
    /// The event time under `orderBy: eventTime`, in microseconds since 1970. A delete or a snapshot row may have none.
    pub event: Option<i64>,
    /// The row's other key when this change is one half of a key update: the new one on the delete, the old one on
    /// the upsert. It is the change's own key if only the table or a column in `extra` has changed.
    pub moved: Option<Key>,
    pub kind: Kind,
    pub operation: Option<Operation>,
    /// The columns of the record's key that the projection's key lacks.
    pub extra: Vec<String>,
    pub before: Option<Before>,
}

impl Change {
    pub fn new(key: Key, source: Source, kind: Kind) -> Self {
        Self { key, source, event: None, moved: None, kind, operation: None, extra: Vec::new(), before: None }
    }
}
