//! Replaces one collection by another, with what users have added to it.

use bson::{Document, RawArrayBuf, RawDocumentBuf, Uuid, doc, rawdoc};
use futures::TryStreamExt;

use super::MongoStore;
use super::deadline::in_time;
use super::faults::{DUPLICATE_KEY, classify};
use super::indexes::{self, NAMESPACE_NOT_FOUND, run_allowing, server_code};
use crate::base::error::{ACCESS_DENIED, Attempt, Fault, INTERNAL, MONGODB_ERROR, MONGODB_UNREACHABLE, SWAP_BLOCKED};
use crate::store::{Fields, Store, id};

const PAGE: usize = 1_000;
const COLLECTION_UUID_MISMATCH: i32 = 361;
const INDEX_BUILD_IN_PROGRESS: i32 = 12587;
/// The options that `collMod` can set on a collection that a view can use.
const OPTIONS: [&str; 4] = ["validator", "validationLevel", "validationAction", "changeStreamPreAndPostImages"];

/// An answer that waiting does not change becomes `SWAP_BLOCKED`.
fn blocked(what: &str, error: mongodb::error::Error) -> Fault {
    let why = match (server_code(&error), classify(error)) {
        (Some(DUPLICATE_KEY), _) => "two of the new documents have the same value".to_owned(),
        (_, Fault::Failed(error)) if error.is(ACCESS_DENIED) || error.is(MONGODB_ERROR) => error.message,
        (Some(code), Fault::Failed(error)) if !error.is(MONGODB_UNREACHABLE) => format!("MongoDB's error {code}"),
        (_, fault) => return fault,
    };
    SWAP_BLOCKED.error(format_args!("cannot {what}: {why}")).into()
}

impl MongoStore {
    fn namespace(&self, collection: &str) -> String {
        format!("{}.{collection}", self.database.name())
    }

    fn rename_command(&self, from: &str, to: &str) -> Document {
        let (from, to) = (self.namespace(from), self.namespace(to));
        doc! {"renameCollection": from, "to": to, "dropTarget": true, "writeConcern": {"w": "majority"}}
    }

    async fn options(&self, collection: &str) -> Attempt<Option<Document>> {
        let command = doc! {"listCollections": 1, "filter": {"name": collection}};
        let listed = in_time(async { self.database.run_cursor_command(command).await?.try_next().await }).await;
        Ok(listed.map_err(classify)?.map(|found| found.get_document("options").cloned().unwrap_or_default()))
    }

    async fn is_sharded_collection(&self, collection: &str) -> Attempt<bool> {
        let stats = in_time(self.database.run_command(doc! {"collStats": collection})).await;
        let stats = stats.map_err(|error| blocked(&format!("run collStats on {collection}"), error))?;
        Ok(stats.get_bool("sharded").unwrap_or_default())
    }

    /// MongoDB does not check stored documents against a new validator, and would refuse their next change.
    async fn has_invalid(&self, collection: &str, validator: &Document) -> Attempt<bool> {
        let validator = RawDocumentBuf::try_from(validator).map_err(|error| INTERNAL.error(error))?;
        let (mut session, mut after) = (self.session().await?, None);
        loop {
            let page = session.page(collection, after, PAGE, Fields::Only(Vec::new())).await?;
            let Some(last) = page.last() else { return Ok(false) };
            after = Some(id(last).into());
            let ids = RawArrayBuf::from_iter(page.iter().map(|document| id(document)));
            let command = rawdoc! {"count": collection, "query": {"_id": {"$in": ids}, "$nor": [validator.clone()]}};
            let counted = in_time(self.database.run_raw_command(command)).await;
            if counted.map_err(|error| blocked("try the validator", error))?.get_i32("n").is_ok_and(|count| count > 0) {
                return Ok(true);
            }
        }
    }

    pub(super) async fn prepare(&self, from: &str, to: &str) -> Attempt<()> {
        // MongoDB checks the privileges before it finds that there is no such collection.
        let rehearsal = self.rename_command("_viewkeeper_absent", "_viewkeeper_absent.too");
        let rehearsed = run_allowing(&self.admin, rehearsal, NAMESPACE_NOT_FOUND).await;
        rehearsed.map_err(|error| blocked("run renameCollection", error))?;

        let Some((old, new)) = self.options(to).await?.zip(self.options(from).await?) else { return Ok(()) };
        let lacking = old.into_iter().filter(|(name, _)| OPTIONS.contains(&name.as_str()) && !new.contains_key(name));
        let lacking = Document::from_iter(lacking);
        let is_lenient = lacking.get_str("validationLevel").is_ok_and(|level| level == "off")
            || lacking.get_str("validationAction").is_ok_and(|action| action == "warn");
        if let Some(validator) = lacking.get_document("validator").ok().filter(|it| !it.is_empty() && !is_lenient)
            && self.has_invalid(from, validator).await?
        {
            let why = format!("cannot copy the validator of {to}: some of the new documents fail it");
            return Err(SWAP_BLOCKED.error(why).into());
        }
        if !lacking.is_empty() {
            let mut command = doc! {"collMod": from};
            command.extend(lacking);
            let modified = in_time(self.database.run_command(command)).await;
            modified.map_err(|error| blocked(&format!("copy the options of {to} with collMod"), error))?;
        }
        for index in indexes::lacking(&self.database, from, to).await? {
            let what = format!("copy the index {} of {to}", index.get_str("name").unwrap_or_default());
            indexes::build(&self.database, from, index).await.map_err(|error| blocked(&what, error))?;
        }
        if self.is_sharded && self.is_sharded_collection(to).await? && !self.is_sharded_collection(from).await? {
            let command = format!("sh.shardCollection({:?}, KEY)", self.namespace(from));
            return Err(SWAP_BLOCKED.error(format_args!("{to} is sharded, and {from} is not; run {command}")).into());
        }
        Ok(())
    }

    pub(super) async fn rename(&self, from: &str, to: &str, identity: &str) -> Attempt<()> {
        let mut command = self.rename_command(from, to);
        command.insert("collectionUUID", Uuid::parse_str(identity).map_err(|error| INTERNAL.error(error))?);
        if let Err(error) = in_time(self.admin.run_command(command)).await {
            return match server_code(&error) {
                Some(COLLECTION_UUID_MISMATCH | NAMESPACE_NOT_FOUND) => Ok(()),
                Some(INDEX_BUILD_IN_PROGRESS) => {
                    Err(MONGODB_UNREACHABLE.error(format_args!("{to} is replaced once its index build ends")).into())
                }
                _ => Err(classify(error)),
            };
        }
        Ok(())
    }
}
