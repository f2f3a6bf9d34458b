//! Creates and drops viewkeeper's own indexes, whose names start with `viewkeeper_`. Other indexes are left alone.

use bson::{Bson, Document, RawArrayBuf, RawDocumentBuf, doc, rawdoc};
use futures::TryStreamExt;
use mongodb::Database;
use mongodb::error::{Error as DriverError, ErrorKind};

use super::MongoStore;
use super::deadline::{self, in_time};
use super::faults::{DUPLICATE_KEY, classify, fault_in_reply};
use super::unique::{ArrayKeys, flag};
use crate::base::error::{Attempt, Error, Fault, INDEX_FAILED};
use crate::base::value::{Key, put};
use crate::pipeline::indexes::{Index, MAX_INDEXES};
use crate::pipeline::paths::{META, STATE};
use crate::store::formats::row::LIVE;
use crate::store::{Store, id};

const PREFIX: &str = "viewkeeper_";
pub const NAMESPACE_NOT_FOUND: i32 = 26;
const INDEX_NOT_FOUND: i32 = 27;
const NAMESPACE_EXISTS: i32 = 48;
/// An index on the same keys exists under another name, perhaps with other options.
const INDEX_OPTIONS_CONFLICT: i32 = 85;
const TOO_MANY: &str = "the collection has all the 64 indexes that MongoDB allows, as those of an earlier pipeline are \
    dropped only afterwards; remove indexes in one change, and add others in the next";
const PAGE: usize = 100;
/// Every type that a column can have, except null. An array matches by its elements, so an empty array never matches.
const NOT_NULL: [&str; 8] = ["number", "string", "object", "binData", "objectId", "bool", "date", "timestamp"];

pub fn server_code(error: &DriverError) -> Option<i32> {
    match error.kind.as_ref() {
        ErrorKind::Command(command) => Some(command.code),
        _ => None,
    }
}

fn name(index: &Index) -> String {
    let terms = index.paths.iter().map(|(path, descends)| format!("{}{path}", if *descends { "-" } else { "" }));
    let kind = match (index.unique, index.live_only) {
        // Stored format 1 named these "unique", and counted an empty array as a value. The different name makes
        // `retain` drop the old indexes.
        (true, true) => "distinct-live",
        (true, false) => "distinct",
        (false, _) if index.expiry.is_some() => "expiry",
        (false, _) => "by",
    };
    format!("{PREFIX}{kind}:{}", terms.collect::<Vec<_>>().join(","))
}

fn definition(index: &Index) -> Document {
    let each = |value: &dyn Fn(bool) -> Bson| -> Document {
        index.paths.iter().map(|(path, descends)| (path.clone(), value(*descends))).collect()
    };
    let mut definition =
        doc! {"name": name(index), "key": each(&|descends| Bson::Int32(if descends { -1 } else { 1 }))};
    if index.unique {
        definition.insert("unique", true);
        let mut filter = each(&|_| doc! {"$type": &NOT_NULL[..]}.into());
        filter.extend(index.live_only.then(|| (STATE.to_owned(), LIVE.into())));
        filter.insert(format!("{META}.{}", flag(index)), doc! {"$eq": null});
        definition.insert("partialFilterExpression", filter);
    }
    if let Some((flag, seconds)) = index.expiry {
        definition.extend(doc! {"expireAfterSeconds": i64::from(seconds), "partialFilterExpression": {flag: true}});
    }
    definition
}

/// A collection's indexes, or `None` if the collection does not exist.
async fn existing(database: &Database, collection: &str) -> Attempt<Option<Vec<Document>>> {
    match in_time(async { database.run_cursor_command(doc! {"listIndexes": collection}).await?.try_collect().await })
        .await
    {
        Ok(indexes) => Ok(Some(indexes)),
        Err(error) if server_code(&error) == Some(NAMESPACE_NOT_FOUND) => Ok(None),
        Err(error) => Err(classify(error)),
    }
}

fn name_of(stored: &Document) -> &str {
    stored.get_str("name").unwrap_or_default()
}

/// Runs the command. Returns `false`, instead of an error, if it fails with the code `harmless`.
pub async fn run_allowing(database: &Database, command: Document, harmless: i32) -> Result<bool, DriverError> {
    match in_time(database.run_command(command)).await {
        Err(error) if server_code(&error) != Some(harmless) => Err(error),
        outcome => Ok(outcome.is_ok()),
    }
}

/// Builds an index. Returns `false` if the collection has an index on the same keys under another name.
pub async fn build(database: &Database, collection: &str, definition: Document) -> Result<bool, DriverError> {
    // By default a build waits for every voting member, and so for ever while one is down.
    let command = doc! {"createIndexes": collection, "indexes": [definition], "commitQuorum": "majority"};
    loop {
        match run_allowing(database, command.clone(), INDEX_OPTIONS_CONFLICT).await {
            // A build may take hours. It outlives its connection, and the same command waits for it again.
            Err(error) if deadline::has_passed(&error) => drop(in_time(database.run_command(doc! {"ping": 1})).await?),
            outcome => return outcome,
        }
    }
}

/// Whether a stored index is on the same keys, and is partial exactly if this one is.
fn has_same_keys(stored: &Document, index: &Index) -> bool {
    let wanted = definition(index);
    // As a `Key`, since the shell writes a direction as 1.0.
    let keys = |of: &Document| Key::new([(&RawDocumentBuf::try_from(of.get_document("key").ok()?).ok()?).into()]);
    let filter = |of: &Document| of.contains_key("partialFilterExpression");
    keys(stored) == keys(&wanted) && filter(stored) == filter(&wanted)
}

fn failure(collection: &str, index: &Index, why: &str) -> Error {
    INDEX_FAILED.error(format_args!("{} on {collection}: {why}", name(index)))
}

/// Why another index on the same keys cannot stand in for this one, if it cannot.
fn flaw(stored: &Document, index: &Index) -> Option<String> {
    if !has_same_keys(stored, index) {
        return None;
    }
    let why = match () {
        () if stored.get_bool("hidden").is_ok_and(|is_hidden| is_hidden) => {
            "is hidden, so queries would scan the collection"
        }
        () if stored.contains_key("expireAfterSeconds") != index.expiry.is_some() => "differs in its TTL",
        () => return None,
    };
    Some(format!("the index {} has the same keys but {why}; drop it, or change it with collMod", name_of(stored)))
}

pub async fn create(store: &MongoStore, collection: &str, indexes: &[Index]) -> Attempt<usize> {
    let database = &store.database;
    let stored = existing(database, collection).await?;
    // Creating an index creates its collection.
    if stored.is_none() && indexes.is_empty() {
        run_allowing(database, doc! {"create": collection}, NAMESPACE_EXISTS).await.map_err(classify)?;
    }
    let (stored, mut created) = (stored.unwrap_or_default(), 0);
    for index in indexes {
        let failed = |why: &str| -> Fault { failure(collection, index, why).into() };
        let own = stored.iter().find(|stored| name_of(stored) == name(index));
        let mut outcome = if own.is_some() { Ok(false) } else { build(database, collection, definition(index)).await };
        let duplicate = || failed("two stored documents have the same value");
        if outcome.as_ref().is_err_and(|error| server_code(error) == Some(DUPLICATE_KEY)) {
            let flagged = flag_stored(store, collection, index).await;
            flagged.map_err(|fault| if matches!(fault, Fault::Duplicate(_)) { duplicate() } else { fault })?;
            outcome = build(database, collection, definition(index)).await;
        }
        let is_new = outcome.map_err(|error| match server_code(&error) {
            Some(DUPLICATE_KEY) => duplicate(),
            Some(67) if stored.len() + created >= MAX_INDEXES => failed(TOO_MANY),
            // BadValue, CannotCreateIndex, IndexKeySpecsConflict, CannotIndexParallelArrays.
            Some(code @ (2 | 67 | 86 | 171)) => failed(&format!("MongoDB refused it with error {code}")),
            _ => classify(error),
        })?;
        let mut others = stored.iter().filter(|_| !is_new && own.is_none());
        others.find_map(|other| flaw(other, index)).map_or(Ok(()), |why| Err(failed(&why)))?;
        created += usize::from(is_new);
    }
    Ok(created)
}

/// Sets the flag that `unique` describes on documents written before the index was declared, and fails if their values
/// conflict. Each page is checked before it is flagged, so that a retry finds the same conflict.
async fn flag_stored(store: &MongoStore, collection: &str, index: &Index) -> Attempt<()> {
    let (mut session, mut after) = (store.session().await?, None);
    loop {
        let (mut array_keys, mut ids) = (ArrayKeys::new(index), RawArrayBuf::new());
        let page = session.page(collection, after, PAGE, array_keys.fields()).await?;
        let Some(last) = page.last() else { return Ok(()) };
        after = Some(id(last).into());
        page.iter().filter(|document| array_keys.add(document)).for_each(|document| ids.push(id(document)));
        array_keys.check(session.as_mut(), collection).await?;
        if !ids.is_empty() {
            let mut set = RawDocumentBuf::new();
            put(&mut set, &format!("{META}.{}", flag(index)), true.into());
            let update = rawdoc! {"q": {"_id": {"$in": ids}}, "u": {"$set": set}, "multi": true};
            let reply = store.database.run_raw_command(rawdoc! {"update": collection, "updates": [update]}).as_raw();
            fault_in_reply(&in_time(reply).await.map_err(classify)?).map_or(Ok(()), Err)?;
        }
    }
}

fn is_obsolete(stored: &str, wanted: &[Index]) -> bool {
    stored.starts_with(PREFIX) && wanted.iter().all(|index| name(index) != stored)
}

/// What `create` and `retain` would do to a collection.
#[derive(Default)]
pub struct IndexChanges {
    /// The indexes to build, each with its name, and the names of those to drop.
    pub missing: Vec<(String, Index)>,
    pub obsolete: Vec<String>,
    /// The errors of `create` that do not depend on the documents.
    pub refusals: Vec<Error>,
    /// The first field of each stored index that any query can use.
    pub leading: Vec<String>,
}

impl MongoStore {
    /// Changes nothing.
    pub async fn index_changes(&self, collection: &str, wanted: &[Index]) -> Attempt<IndexChanges> {
        let (stored, mut changes) =
            (existing(&self.database, collection).await?.unwrap_or_default(), IndexChanges::default());
        for index in wanted.iter().filter(|index| stored.iter().all(|stored| name_of(stored) != name(index))) {
            // MongoDB builds a second index on the same keys only if the two differ in one of these options.
            let (own, options) = (definition(index), ["unique", "sparse", "collation", "partialFilterExpression"]);
            let is_alike = |other: &&Document| options.iter().all(|option| other.get(option) == own.get(option));
            let why = match stored.iter().filter(is_alike).find(|other| has_same_keys(other, index)) {
                Some(other) => flaw(other, index),
                None => {
                    changes.missing.push((name(index), index.clone()));
                    (stored.len() + changes.missing.len() == MAX_INDEXES + 1).then(|| TOO_MANY.to_owned())
                }
            };
            changes.refusals.extend(why.map(|why| failure(collection, index, &why)));
        }
        changes.obsolete.extend(stored.iter().map(name_of).filter(|it| is_obsolete(it, wanted)).map(str::to_owned));
        let is_general =
            |it: &&Document| !it.contains_key("partialFilterExpression") && it.get_bool("hidden").ok() != Some(true);
        changes.leading.extend(
            stored.iter().filter(is_general).filter_map(|it| it.get_document("key").ok()?.keys().next().cloned()),
        );
        Ok(changes)
    }
}

pub async fn retain(database: &Database, collection: &str, indexes: &[Index]) -> Attempt<()> {
    for found in existing(database, collection).await?.unwrap_or_default().iter().map(name_of) {
        if is_obsolete(found, indexes) {
            let command = doc! {"dropIndexes": collection, "index": found};
            run_allowing(database, command, INDEX_NOT_FOUND).await.map_err(classify)?;
        }
    }
    Ok(())
}

/// The definitions of the indexes that users have made on `model`, and that `collection` does not have.
pub async fn lacking(database: &Database, collection: &str, model: &str) -> Attempt<Vec<Document>> {
    let present = existing(database, collection).await?.unwrap_or_default();
    let is_lacking = |name: &str| !name.starts_with(PREFIX) && present.iter().all(|index| name_of(index) != name);
    Ok(existing(database, model).await?.into_iter().flatten().filter(|index| is_lacking(name_of(index))).collect())
}
