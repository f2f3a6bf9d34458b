//! Creates and drops the service's own indexes, which it knows by their names. All others are left alone.

use bson::{Bson, Document, doc};
use mongodb::Database;
use mongodb::error::{Error as DriverError, ErrorKind};

use super::faults::{DUPLICATE_KEY, classify};
use crate::error::{Attempt, Fault, INDEX_FAILED};
use crate::state::row::{LIVE, STATE};
use crate::store::Index;

const PREFIX: &str = "viewkeeper_";
const NAMESPACE_NOT_FOUND: i32 = 26;
const INDEX_NOT_FOUND: i32 = 27;
const NAMESPACE_EXISTS: i32 = 48;
/// The same index is there under another name.
const INDEX_OPTIONS_CONFLICT: i32 = 85;
/// Every type that a column can have, but null.
const NOT_NULL: [&str; 9] = ["number", "string", "object", "array", "binData", "objectId", "bool", "date", "timestamp"];

fn server_code(error: &DriverError) -> Option<i32> {
    match error.kind.as_ref() {
        ErrorKind::Command(command) => Some(command.code),
        _ => None,
    }
}

fn name(index: &Index) -> String {
    let terms = index.paths.iter().map(|(path, descends)| format!("{}{path}", if *descends { "-" } else { "" }));
    let kind = match (index.unique, index.live_only) {
        (true, true) => "unique-live",
        (true, false) => "unique",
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
        definition.insert("partialFilterExpression", filter);
    }
    if let Some((flag, seconds)) = index.expiry {
        definition.extend(doc! {"expireAfterSeconds": i64::from(seconds), "partialFilterExpression": {flag: true}});
    }
    definition
}

/// `None` when the collection does not exist.
async fn existing(database: &Database, collection: &str) -> Attempt<Option<Vec<String>>> {
    match database.collection::<Document>(collection).list_index_names().await {
        Ok(names) => Ok(Some(names)),
        Err(error) if server_code(&error) == Some(NAMESPACE_NOT_FOUND) => Ok(None),
        Err(error) => Err(classify(error)),
    }
}

/// Returns whether the command did anything.
async fn run_allowing(database: &Database, command: Document, harmless: i32) -> Result<bool, DriverError> {
    match database.run_command(command).await {
        Err(error) if server_code(&error) != Some(harmless) => Err(error),
        outcome => Ok(outcome.is_ok()),
    }
}

pub async fn create(database: &Database, collection: &str, indexes: &[Index]) -> Attempt<usize> {
    let names = existing(database, collection).await?;
    // Creating an index creates its collection.
    if names.is_none() && indexes.is_empty() {
        run_allowing(database, doc! {"create": collection}, NAMESPACE_EXISTS).await.map_err(classify)?;
    }
    let (names, mut created) = (names.unwrap_or_default(), 0);
    for index in indexes.iter().filter(|index| !names.contains(&name(index))) {
        let failed =
            |why: &str| -> Fault { INDEX_FAILED.error(format_args!("{} on {collection}: {why}", name(index))).into() };
        let command = doc! {"createIndexes": collection, "indexes": [definition(index)]};
        let outcome = run_allowing(database, command, INDEX_OPTIONS_CONFLICT).await;
        created += usize::from(outcome.map_err(|error| match server_code(&error) {
            Some(DUPLICATE_KEY) => failed("two stored documents have the same value"),
            // BadValue, CannotCreateIndex, IndexKeySpecsConflict, CannotIndexParallelArrays.
            Some(code @ (2 | 67 | 86 | 171)) => failed(&format!("MongoDB refused it with error {code}")),
            _ => classify(error),
        })?);
    }
    Ok(created)
}

pub async fn retain(database: &Database, collection: &str, indexes: &[Index]) -> Attempt<()> {
    for found in existing(database, collection).await?.unwrap_or_default() {
        if found.starts_with(PREFIX) && indexes.iter().all(|index| name(index) != found) {
            let command = doc! {"dropIndexes": collection, "index": found};
            run_allowing(database, command, INDEX_NOT_FOUND).await.map_err(classify)?;
        }
    }
    Ok(())
}
