//! Makes a sharded cluster read what has been committed, as a replica set does.
//!
//! A router takes a transaction's snapshot at the latest cluster time that it has heard of, which may be from before a
//! commit through another router. And a shard may not have finished a commit that the router has confirmed.
//!
//! So every replica goes through one agreed shard, by looking for a document that lives there. After a commit, that
//! read takes the shard's clock past the commit. Before a transaction or a scan, it brings that time back.

use bson::{RawDocumentBuf, doc, rawdoc};
use mongodb::{ClientSession, Database};

use super::faults::classify;
use crate::base::error::Attempt;
use crate::store::formats::checkpoint;

pub async fn synchronise(database: &Database, session: &mut ClientSession) -> Attempt<()> {
    let mut concern = doc! {"level": "majority"};
    concern.extend(session.operation_time().map(|time| ("afterClusterTime".to_owned(), time.into())));
    let find =
        doc! {"find": checkpoint::COLLECTION, "filter": {"_id": ""}, "singleBatch": true, "readConcern": concern};
    database.run_command(find).session(session).await.map(drop).map_err(classify)
}

/// With a session, the read waits for all that the session has seen.
pub fn read_concern(level: &str, after: Option<&ClientSession>) -> RawDocumentBuf {
    match after.and_then(ClientSession::operation_time) {
        Some(time) => rawdoc! {"level": level, "afterClusterTime": time},
        None => rawdoc! {"level": level},
    }
}
