//! The fold for erased rows. A covered change has no values, and leaves a delete marker with `Row::is_erased`.
//!
//! A later change brings the row back. The values that it omits as unchanged were erased, so they become null and do
//! not halt the topic. Where earlier values are passed around, as in a handoff, an empty document stands for them.

use bson::{RawBsonRef, RawDocument, RawDocumentBuf};

use super::{Fold, Item};
use crate::base::error::Result;
use crate::base::value::field;
use crate::decode::{Kind, Operation, Unchanged};
use crate::projection::computed;
use crate::projection::order::reflects;
use crate::projection::records::no_values;
use crate::store::formats::row::Row;

impl Item {
    /// The same change without any value.
    pub fn erased(mut self) -> Self {
        if self.change.kind != Kind::Delete {
            self.change.kind = no_values();
        }
        (self.change.before, self.results, self.is_erased) = (None, None, true);
        self
    }
}

impl Fold {
    /// Applies a covered change. It never removes a live row that is not covered: at most it displaces that row, as in
    /// a key shift.
    pub(super) fn apply_erased(&mut self, item: &Item) -> Result<()> {
        let (key, row) = (&item.change.key, self.rows.get(&item.change.key));
        let is_other = |row: &&Row| row.is_live() && !self.erasures.of(key).any(|it| it.covers(&row.version, false));
        let is_later = |row: &Row| {
            self.order.is_before(&row.version, &item.version) && !reflects(&row.version.source, &item.change.source)
        };
        let displaced = match row.filter(is_other) {
            None => row.and_then(|row| row.displaced.clone()),
            Some(other) if item.arrives() && is_later(other) => {
                Some(Box::new(Row { version: other.version, columns: other.columns.clone(), ..Row::default() }))
            }
            Some(_) => {
                self.stale += 1;
                return Ok(());
            }
        };
        self.apply_to_row(item)?;
        self.rows.entry(key.clone()).and_modify(|row| row.displaced = displaced);
        Ok(())
    }

    /// Whether the change's row is stored as erased, perhaps under its table's former name.
    fn is_erased(&self, item: &Item) -> bool {
        match self.rows.get(&item.change.key) {
            Some(row) => row.is_erased && !self.is_truncated(&row.version),
            None => self.scratch.has_erased_neighbour && item.change.operation == Some(Operation::Update),
        }
    }

    /// Whether a delete, if it is half of a key update, takes an erased row to its new key for the first time.
    pub(super) fn moves_erased_row(&self, item: &Item) -> bool {
        let row = self.rows.get(&item.change.key);
        (self.is_erased(item) || item.is_erased && !item.is_tombstone())
            && row.is_none_or(|row| !reflects(&row.version.source, &item.change.source))
    }

    /// Whether an upsert has no values, or omits some that were erased. `earlier` is where they would come from.
    pub(super) fn lacks_erased_values(&self, item: &Item, earlier: Option<&RawDocument>) -> bool {
        let is_erased = || item.change.moved.is_none() && self.is_erased(item);
        item.is_erased || item.is_partial() && earlier.map_or_else(is_erased, RawDocument::is_empty)
    }

    /// The row that such an upsert makes. `None` if the row stays erased: the change is covered, only edits parts of
    /// values, or has a computed column that fails on a null.
    pub(super) fn without_erased_values(&self, item: &Item) -> Option<RawDocumentBuf> {
        let Kind::Upsert { columns, unchanged } = &item.change.kind else { return None };
        if item.is_erased || item.is_edit() {
            return None;
        }
        let is_omitted = |input: &str| match unchanged {
            Unchanged::Named(names) => names.iter().any(|name| name == input),
            _ => field(columns, input).is_none(),
        };
        let projection = &self.projection;
        let row = computed::to_store(projection, columns, |name, formula| {
            let result = item.results.as_deref().and_then(|results| computed::current(projection, results, name));
            // Later updates keep this null. An input that is stored would have them evaluate the expression.
            let is_lost = formula.inputs().any(|input| is_omitted(input) && !projection.stores(input));
            Ok(result.or(is_lost.then_some(RawBsonRef::Null)).map(Some))
        });
        row.ok()
    }
}
