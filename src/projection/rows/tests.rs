//! Tests of concurrent ingest transactions, on the in-memory store.

use bson::{DateTime, RawBsonRef, rawdoc};

use super::*;
use crate::decode::{Change, Source, Unchanged};
use crate::projection::fold::Origin;
use crate::store::Store;
use crate::store::formats::reload::Request;
use crate::store::memory::MemoryStore;

/// A change of row 1. A reload has a `pass` above 0.
fn changes(partition: i32, at: i64, pass: i32) -> Changes {
    let source = Source { position: Some(at), time: Some(at), ..Source::default() };
    let kind = Kind::Upsert { columns: rawdoc! {"id": 1, "at": at}, unchanged: Unchanged::Named(Vec::new()) };
    let change = Change::new(Key::new([RawBsonRef::Int32(1)]).unwrap(), source, kind);
    let item =
        Item::new(change, Version { partition, offset: at, time: at, source, ..Version::default() }, Origin::Batch);
    let request = Request::reading("an operator asked");
    let reload =
        Reload { request, since: DateTime::MIN, until: 0, trimmed: false, compacted: false, is_overtaken: false };
    Changes { items: vec![item], pass, reload: (pass > 0).then_some(reload), ..Changes::default() }
}

/// The stored row is from partition 0. One batch has an earlier change of it, and the other a later one.
#[tokio::test]
async fn a_draft_and_the_row_that_replaces_it_are_not_written_at_once() {
    let spec = serde_json::json!({"projections": [{"name": "t", "topic": "t", "key": ["id"]}]});
    let pipeline = crate::pipeline::from_spec("shop".to_owned(), serde_json::from_value(spec).unwrap()).unwrap();
    let write = async |session: &mut dyn Session, changes: Changes| {
        apply(session, &pipeline, 0, &changes, &[], &mut Findings::default()).await.map(drop)
    };
    for (earlier, later) in [(0, 1), (1, 0), (1, 2)] {
        let store = MemoryStore::default();
        let (mut first, mut second) = (store.session().await.unwrap(), store.session().await.unwrap());
        write(first.as_mut(), changes(0, 5, 0)).await.unwrap();

        first.begin().await.unwrap();
        second.begin().await.unwrap();
        write(first.as_mut(), changes(earlier, 4, 1)).await.unwrap();
        let written = write(second.as_mut(), changes(later, 6, 1)).await;
        first.commit().await.unwrap();
        assert!(written.is_err() || second.commit().await.is_err(), "partitions {earlier} and {later}");
    }
}
