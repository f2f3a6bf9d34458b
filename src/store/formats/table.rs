//! Reads any table as rows: a projection, a view, or the groups of a tally.

use bson::{RawDocument, RawDocumentBuf};

use super::{document, row, totals};
use crate::base::value::Key;
use crate::pipeline::paths::{GROUP, needs_escape};
use crate::pipeline::{Node, Pipeline, Table};
use crate::store::{Fields, Query};

/// The query for the rows of a node's table whose `columns` form one of the keys. It may return others too. `wanted`
/// names the columns to read, or is `None` for all.
pub fn query(pipeline: &Pipeline, node: &Node, columns: &[String], keys: Vec<Key>, wanted: Option<&[String]>) -> Query {
    let collection = pipeline.collection(node.table);
    match node.table {
        Table::Projection(index) => row::query(&pipeline.projections()[index], columns, keys, wanted),
        Table::Totals(_) => {
            totals::query(collection, &keys).fields(wanted.map_or(Fields::All, |_| Fields::Only(vec![GROUP.into()])))
        }
        Table::View(_) => {
            let query = match columns == node.key {
                true => Query::by_id(collection, keys.iter().map(|key| key.to_id(columns)).collect()),
                // An `_id` is the one field that keeps a timestamp's digits below the millisecond.
                false if columns.iter().any(|column| column == "_id") => {
                    let place = columns.iter().take_while(|column| *column != "_id").count();
                    Query::by_id(
                        collection,
                        keys.iter().filter_map(|key| key.values().nth(place)).map(Into::into).collect(),
                    )
                }
                false => Query::by_keys(collection, columns, Key::all_indexed(keys)),
            };
            let wanted = wanted.filter(|wanted| wanted.iter().all(|column| column == "_id" || !needs_escape(column)));
            let only =
                |wanted: &[String]| Fields::Only(wanted.iter().cloned().chain([document::TYPES.into()]).collect());
            query.fields(wanted.map_or(Fields::All, only))
        }
    }
}

/// A stored document's columns as a node sees them. `None` if the node sees no row there.
pub fn seen_by(node: &Node, document: &RawDocument) -> Option<RawDocumentBuf> {
    match node.table {
        Table::Projection(_) => row::seen_by(node, document),
        Table::View(_) => Some(document::row(node, document)),
        Table::Totals(_) => None,
    }
}
