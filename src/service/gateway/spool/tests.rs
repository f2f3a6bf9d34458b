//! Tests of the spool's order, size limit, lock and damage checks, on real files.

use tempfile::TempDir;

use super::*;
use crate::base::error::{FORMAT_NEWER, POST_TOO_LARGE, SPOOL_IN_USE, SPOOL_UNUSABLE};

const ALL: BatchLimit = BatchLimit { records: 100, bytes: 1 << 20 };

fn entries(keys: &str) -> Vec<Entry> {
    let entry = |(arrival, key): (i64, char)| {
        let value = (key != 'b').then(|| "row".to_owned());
        Entry { arrival, event_time: "time".to_owned(), key: key.to_string(), value }
    };
    (0..).zip(keys.chars()).map(entry).collect()
}

async fn take(spool: &Spool, topic: &str, limit: BatchLimit) -> String {
    let Some((last, entries)) = spool.next_round(topic, limit).await.unwrap() else { return String::new() };
    spool.remove_through(topic, last).await.unwrap();
    entries.into_iter().map(|entry| entry.key).collect()
}

#[tokio::test]
async fn rounds_keep_the_order_across_a_restart_and_hold_each_key_once() {
    let folder = TempDir::new().unwrap();
    let spool = Spool::open(folder.path(), 1 << 20).unwrap();
    spool.append("t", entries("abcadde")).await.unwrap();
    spool.append("other", entries("ab")).await.unwrap();
    assert_eq!(take(&spool, "t", ALL).await, "abc");
    let before = spool.state().backlogs;
    assert_eq!((before["t"].records, before["t"].oldest), (4, 3));
    spool.close().await;

    let spool = Spool::open(folder.path(), 1 << 20).unwrap();
    assert_eq!(spool.state().backlogs, before);
    spool.append("t", entries("fg")).await.unwrap();
    let (two, tiny) = (BatchLimit { records: 2, ..ALL }, BatchLimit { bytes: 1, ..ALL });
    for (limit, keys) in [(ALL, "ad"), (two, "de"), (tiny, "f"), (ALL, "g"), (ALL, "")] {
        assert_eq!(take(&spool, "t", limit).await, keys);
    }
    assert_eq!(spool.next_round("other", ALL).await.unwrap().unwrap().1, entries("ab"));
}

#[tokio::test]
async fn a_repeated_removal_spares_later_records() {
    let folder = TempDir::new().unwrap();
    let spool = Spool::open(folder.path(), 1 << 20).unwrap();
    spool.append("t", entries("ab")).await.unwrap();
    let (last, _) = spool.next_round("t", ALL).await.unwrap().unwrap();
    spool.remove_through("t", last).await.unwrap();
    spool.append("t", entries("c")).await.unwrap();
    spool.remove_through("t", last).await.unwrap();
    assert_eq!(take(&spool, "t", ALL).await, "c");
}

#[tokio::test]
async fn the_limit_refuses_a_request_whole() {
    let folder = TempDir::new().unwrap();
    let spool = Spool::open(folder.path(), 3 * entries("a")[0].size() as u64).unwrap();
    assert!(spool.append("t", entries("wxyz")).await.unwrap_err().is(POST_TOO_LARGE));
    spool.append("t", entries("cd")).await.unwrap();
    assert!(spool.append("t", entries("xy")).await.unwrap_err().is(SPOOL_FULL));
    assert_eq!(spool.problem(), None);
    spool.append("t", entries("e")).await.unwrap();
    assert!(spool.problem().unwrap().is(SPOOL_FULL));
    assert_eq!(take(&spool, "t", ALL).await, "cde");
    assert_eq!(spool.problem(), None);
}

#[tokio::test]
async fn a_spool_that_is_in_use_newer_or_damaged_is_refused() {
    let folder = TempDir::new().unwrap();
    let refusal = || Spool::open(folder.path(), 1 << 20).err().unwrap();
    let spool = Spool::open(folder.path(), 1 << 20).unwrap();
    spool.append("t", vec![Entry { value: Some("precious".to_owned()), ..entries("a").remove(0) }]).await.unwrap();
    assert!(refusal().is(SPOOL_IN_USE));
    spool.close().await;

    let (format, records) = (folder.path().join("format"), folder.path().join("records.redb"));
    assert_eq!(std::fs::read_to_string(&format).unwrap(), "1\n");
    std::fs::write(&format, "2\n").unwrap();
    assert!(refusal().is(FORMAT_NEWER));
    std::fs::write(&format, "1\n").unwrap();

    let mut bytes = std::fs::read(&records).unwrap();
    let at = bytes.windows(8).position(|window| window == b"precious").unwrap();
    bytes[at] ^= 1;
    for damaged in [&bytes[..], &bytes[..100], &[]] {
        std::fs::write(&records, damaged).unwrap();
        assert!(refusal().is(SPOOL_UNUSABLE));
    }
}
