//! What a change does to its row: an upsert, which may leave some columns as they are, or a delete.

use bson::{RawBson, RawDocumentBuf};

#[derive(Debug, Clone, PartialEq)]
pub enum Kind {
    /// `columns` has each name once, and includes the key columns.
    Upsert {
        columns: RawDocumentBuf,
        unchanged: Unchanged,
    },
    Delete,
}

/// The columns that the record did not carry, and that keep their stored values.
#[derive(Debug, Clone, PartialEq)]
pub enum Unchanged {
    /// These columns, such as unchanged TOAST values. Each is null in `columns`. Empty for a whole row.
    Named(Vec<String>),
    /// Every column that is not in `columns`.
    Absent,
    /// Like `Absent` if the key has a stored row. Otherwise the record inserts the row.
    AbsentIfAny,
    /// Like `Absent`, but with these edits applied inside the stored columns. Each has a dotted MongoDB path.
    Edited(Vec<(String, Edit)>),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Edit {
    Set(RawBson),
    Remove,
    /// Cuts an array to this length.
    Truncate(usize),
}

impl Unchanged {
    /// Whether the change can be applied only on top of a stored row.
    pub fn needs_row(&self) -> bool {
        !matches!(self, Self::AbsentIfAny) && *self != Self::Named(Vec::new())
    }
}
