//! What goes into the decoder and what comes out, whatever the format.

use super::{Before, Kind, Operation, Source};
use crate::base::value::Key;

#[derive(Debug, Clone, PartialEq)]
pub enum Event {
    /// One change; or two, a delete and then an upsert, where one message changes a row's key.
    Changes(Vec<Change>),
    /// Every older row is gone. Whether that is applied is not the decoder's choice.
    Truncate { source: Source },
    /// A record that is known not to be a row. The text is a metric label, such as "heartbeat".
    NotARow(&'static str),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Change {
    pub key: Key,
    pub source: Source,
    /// Under `orderBy: eventTime`: microseconds since 1970. A delete or a snapshot's row may have none.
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
