//! Makes a read on a sharded cluster see every confirmed commit, as a read on a replica set does.
//!
//! A router (mongos) takes a transaction's snapshot at the latest cluster time that it knows, which may be before a
//! commit through another router. Also, a shard may not have finished a commit that the router has confirmed.
//!
//! So every replica queries the shard that holds the checkpoints. After a commit, that query advances the shard's clock
//! past the commit. Before a transaction or a scan, the same query fetches that time.

use bson::{RawDocumentBuf, doc, rawdoc};
use mongodb::{ClientSession, Database};

use super::deadline::in_time;
use crate::store::formats::checkpoint;

pub async fn synchronise(database: &Database, session: &mut ClientSession) -> mongodb::error::Result<()> {
    let mut concern = doc! {"level": "majority"};
    concern.extend(session.operation_time().map(|time| ("afterClusterTime".to_owned(), time.into())));
    let find =
        doc! {"find": checkpoint::COLLECTION, "filter": {"_id": ""}, "singleBatch": true, "readConcern": concern};
    in_time(database.run_command(find).session(session)).await.map(drop)
}

/// Given a session, the read waits until the server has caught up with the session's last operation.
pub fn read_concern(level: &str, after: Option<&ClientSession>) -> RawDocumentBuf {
    match after.and_then(ClientSession::operation_time) {
        Some(time) => rawdoc! {"level": level, "afterClusterTime": time},
        None => rawdoc! {"level": level},
    }
}
