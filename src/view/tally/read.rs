//! Reads a tally's groups as rows. A group has a total for each trigger partition, however many members it has.

use std::collections::{BTreeMap, BTreeSet};

use bson::{RawDocument, RawDocumentBuf};

use crate::base::error::{Attempt, EXPRESSION_FAILED};
use crate::base::value::{Key, put};
use crate::pipeline::{Node, Tally};
use crate::store::Session;
use crate::store::formats::table;
use crate::store::formats::totals::{Total, group_of};
use crate::view::read::{Room, Rows};
use crate::view::select::Scope;

/// A root's row has the group's keys. Any other node's row has that node's aggregates. An empty group has no row.
pub async fn read(
    session: &mut dyn Session,
    scope: Scope<'_>,
    (node, tally): (&Node, &Tally),
    keys: BTreeSet<Key>,
    room: &mut Room,
) -> Attempt<Rows> {
    let mut groups = BTreeMap::<Key, Total>::new();
    let mut merge = |document: &RawDocument| {
        let total = Total::from_document(document)?;
        group_of(document).into_iter().for_each(|group| groups.entry(group).or_default().merge(tally, &total));
        Ok(())
    };
    let query = table::query(scope.pipeline, node, &node.columns, keys.into_iter().collect(), None);
    session.find_each(query, &mut merge).await?;

    let mut rows = Rows::new();
    for (group, total) in groups {
        total.failure(tally).map_or(Ok(()), Err)?;
        let mut row = if node.parent.is_none() { total.keys.clone() } else { RawDocumentBuf::new() };
        for (name, aggregate) in &node.aggregates {
            let (view, field) = (&scope.view.owner, aggregate.field().map_or("", String::as_str));
            let failed = |why: String| {
                let message =
                    |key: &str| format!("in the view {view}, the total of {field} fails for the group{key}: {why}");
                EXPRESSION_FAILED.for_row(&group, message)
            };
            put(&mut row, name, total.result(tally, aggregate).map_err(failed)?.as_raw_bson_ref());
        }
        room.take(std::slice::from_ref(&row))?;
        rows.insert(group, vec![row]);
    }
    Ok(rows)
}
