//! Turns queries and writes into raw MongoDB commands, split so that each is small enough to send. The driver's bulk
//! API is not used because it would parse every document into a tree.

use bson::raw::cstr;
use bson::{RawArrayBuf, RawBson, RawBsonRef, RawDocumentBuf, rawdoc};
use itertools::Itertools;

use super::difference;
use crate::base::value::{Key, fields, index_order, put};
use crate::store::{Fields, Filter, Query, Replace, Writes, id};

/// The size at which a command is split, since it must fit in one BSON document. A larger item gets its own command.
const MAX_BYTES: usize = 4 * 1024 * 1024;
const MAX_ITEMS: usize = 10_000;
/// The planner's time for `$or` grows faster than the number of clauses.
const MAX_CLAUSES: usize = 250;
/// Without an explicit batch size, a cursor's first batch holds only 101 documents.
pub const CURSOR_BATCH: i32 = 10_000;
/// A scan's pages are small, so that the caller can do other work between pages.
pub const SCAN_PAGE: i32 = 1_000;

fn chunks(items: impl Iterator<Item = impl Into<RawBson>>, most: usize) -> Vec<RawArrayBuf> {
    let (mut chunks, mut count) = (Vec::<RawArrayBuf>::new(), 0);
    for item in items.map(Into::into) {
        let bytes = match &item {
            RawBson::Document(document) => document.as_bytes().len(),
            RawBson::String(text) => text.len(),
            _ => 0,
        };
        match chunks.last_mut() {
            Some(chunk) if count < most && chunk.as_bytes().len() + bytes <= MAX_BYTES => chunk.push(item),
            _ => {
                count = 0;
                chunks.push([item].into_iter().collect());
            }
        }
        count += 1;
    }
    chunks
}

fn one_of(path: &str, values: impl Iterator<Item = RawBson>) -> Vec<RawDocumentBuf> {
    let filter = |values: RawArrayBuf| {
        let mut filter = RawDocumentBuf::new();
        put(&mut filter, path, RawBsonRef::Document(&rawdoc! {"$in": values}));
        filter
    };
    // MongoDB would sort an unsorted `$in` list itself, at greater cost.
    let values = values.sorted_unstable_by(|a, b| index_order(a.as_raw_bson_ref(), b.as_raw_bson_ref()));
    chunks(values, MAX_ITEMS).into_iter().map(filter).collect()
}

fn filters(filter: Filter) -> Vec<RawDocumentBuf> {
    match filter {
        Filter::Ids(ids) => one_of("_id", ids.into_iter()),
        Filter::Keys { paths, mut keys } => {
            let Some((last, leading)) = paths.split_last() else { return Vec::new() };
            // Keys that differ only in their last value share a clause.
            let prefix = |key: &Key| Key::new(key.values().take(leading.len()));
            keys.sort_by_cached_key(prefix);
            let clauses = keys.chunk_by(|a, b| leading.is_empty() || prefix(a) == prefix(b)).flat_map(|group| {
                let mut clauses = one_of(last, group.iter().filter_map(|key| key.values().last()).map(RawBson::from));
                for clause in &mut clauses {
                    // No field name in a key starts with `$`, so MongoDB cannot mistake a value for an operator.
                    leading.iter().zip(group[0].values()).for_each(|(path, value)| put(clause, path, value));
                }
                clauses
            });
            if leading.is_empty() {
                return clauses.collect();
            }
            chunks(clauses, MAX_CLAUSES).into_iter().map(|clauses| rawdoc! {"$or": clauses}).collect()
        }
    }
}

fn find(collection: &str, filter: RawDocumentBuf, wanted: &Fields, batch: i32) -> RawDocumentBuf {
    let mut projection = RawDocumentBuf::new();
    match wanted {
        Fields::All => {}
        Fields::Only(names) => {
            let names = names.iter().map(String::as_str).filter(|name| *name != "_id");
            names.chain(["_id"]).for_each(|name| put(&mut projection, name, RawBsonRef::Int32(1)));
        }
        Fields::Without(names) => names.iter().for_each(|name| put(&mut projection, name, RawBsonRef::Int32(0))),
    }
    rawdoc! {"find": collection, "filter": filter, "projection": projection, "batchSize": batch}
}

pub fn finds(query: Query, batch: i32) -> Vec<RawDocumentBuf> {
    let command = |filter| {
        let mut command = find(&query.collection, filter, &query.fields, batch);
        if let Some(limit) = query.limit {
            let mut sort = RawDocumentBuf::new();
            for (path, descends) in &query.sort {
                put(&mut sort, path, RawBsonRef::Int32(if *descends { -1 } else { 1 }));
            }
            if !query.sort.is_empty() {
                command.append(cstr!("sort"), sort);
                // Under the collection's own collation, the first rows by text could be other rows.
                command.append(cstr!("collation"), rawdoc! {"locale": "simple"});
            }
            command.append(cstr!("limit"), i64::try_from(limit).unwrap_or(i64::MAX));
        }
        command
    };
    filters(query.filter).into_iter().map(command).collect()
}

/// The page includes `from`, as it uses `min`. `$gt` matches only one BSON type, and `_id`s may have several types.
pub fn page(collection: &str, from: Option<RawBson>, limit: usize, wanted: &Fields) -> RawDocumentBuf {
    let mut command = find(collection, rawdoc! {}, wanted, CURSOR_BATCH);
    command.append(cstr!("hint"), rawdoc! {"_id": 1});
    command.append(cstr!("sort"), rawdoc! {"_id": 1});
    command.append(cstr!("limit"), limit as i64);
    if let Some(from) = from {
        command.append(cstr!("min"), rawdoc! {"_id": from});
    }
    command
}

fn has_dollar_name(value: RawBsonRef<'_>) -> bool {
    match value {
        RawBsonRef::Document(document) => {
            fields(document).any(|(name, value)| name.as_str().starts_with('$') || has_dollar_name(value))
        }
        RawBsonRef::Array(items) => items.into_iter().flatten().any(has_dollar_name),
        _ => false,
    }
}

fn by_id<T>(items: Vec<T>, document: fn(&T) -> &RawDocumentBuf) -> impl Iterator<Item = T> {
    let with_ids = items.into_iter().map(move |item| (RawBson::from(id(document(&item))), item));
    with_ids.sorted_by(|(a, _), (b, _)| index_order(a.as_raw_bson_ref(), b.as_raw_bson_ref())).map(|(_, item)| item)
}

/// One write, in the form that both MongoDB's single-collection commands and `bulkWrite` need.
enum Statement {
    Delete(RawDocumentBuf),
    /// A filter, and a document or a `$set`.
    Update(RawDocumentBuf, RawDocumentBuf),
    Insert(RawDocumentBuf),
}

/// One collection's statements: deletes, then updates, then inserts.
pub struct Statements {
    collection: String,
    all: Vec<Statement>,
}

impl Statements {
    pub fn new(collection: String, mut writes: Writes) -> Self {
        // An insert accepts a field name that starts with `$`, but an update does not.
        writes.reinsert(|document| {
            document.as_bytes().contains(&b'$') && has_dollar_name(RawBsonRef::Document(document))
        });
        // Sorted by `_id`, neighbours in the index are written together, and new documents are stored in reading order.
        let (replaces, inserts) = (by_id(writes.replace, |it| &it.after), by_id(writes.insert, |it| it));
        let update = |Replace { before, after, token }| {
            let mut filter = rawdoc! {"_id": RawBson::from(id(&after))};
            token.into_iter().for_each(|token| filter.append(cstr!("token"), token));
            Statement::Update(filter, before.and_then(|before| difference::update(&before, &after)).unwrap_or(after))
        };
        let deletes = one_of("_id", writes.delete.into_iter()).into_iter().map(Statement::Delete);
        Self { collection, all: deletes.chain(replaces.map(update)).chain(inserts.map(Statement::Insert)).collect() }
    }

    /// How many documents the updates must match.
    pub fn updates(&self) -> usize {
        self.all.iter().filter(|statement| matches!(statement, Statement::Update(..))).count()
    }

    pub fn into_commands(self) -> Vec<RawDocumentBuf> {
        let (collection, mut kinds) = (self.collection.as_str(), [Vec::new(), Vec::new(), Vec::new()]);
        for statement in self.all {
            match statement {
                Statement::Delete(filter) => kinds[0].push(rawdoc! {"q": filter, "limit": 0}),
                Statement::Update(filter, change) => kinds[1].push(rawdoc! {"q": filter, "u": change}),
                Statement::Insert(document) => kinds[2].push(document),
            }
        }
        let [deletes, updates, inserts] = kinds.map(|kind| chunks(kind.into_iter(), MAX_ITEMS).into_iter());
        (deletes.map(|chunk| rawdoc! {"delete": collection, "deletes": chunk}))
            .chain(updates.map(|chunk| rawdoc! {"update": collection, "updates": chunk}))
            .chain(inserts.map(|chunk| rawdoc! {"insert": collection, "documents": chunk}))
            .collect()
    }
}

/// Whether the statements are for several collections, and small enough for one `bulk_write`.
pub fn fit_one_bulk_write(all: &[Statements]) -> bool {
    let statements = || all.iter().flat_map(|statements| &statements.all);
    let bytes = |statement: &Statement| match statement {
        Statement::Delete(one) | Statement::Insert(one) => one.as_bytes().len(),
        Statement::Update(filter, change) => filter.as_bytes().len() + change.as_bytes().len(),
    };
    all.len() > 1 && statements().count() <= MAX_ITEMS && statements().map(bytes).sum::<usize>() <= MAX_BYTES
}

/// One command for the `admin` database of MongoDB 8.0 or later.
pub fn bulk_write(database: &str, all: Vec<Statements>) -> RawDocumentBuf {
    let (mut operations, mut namespaces) = (RawArrayBuf::new(), RawArrayBuf::new());
    for (index, Statements { collection, all }) in (0_i32..).zip(all) {
        namespaces.push(rawdoc! {"ns": format!("{database}.{collection}")});
        for statement in all {
            operations.push(match statement {
                Statement::Delete(filter) => rawdoc! {"delete": index, "filter": filter, "multi": true},
                Statement::Update(filter, change) => rawdoc! {"update": index, "filter": filter, "updateMods": change},
                Statement::Insert(document) => rawdoc! {"insert": index, "document": document},
            });
        }
    }
    rawdoc! {"bulkWrite": 1, "errorsOnly": true, "ops": operations, "nsInfo": namespaces}
}
