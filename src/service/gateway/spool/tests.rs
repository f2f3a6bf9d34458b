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

async fn round(spool: &Spool, topic: &str, limit: BatchLimit, with_repeats: bool) -> Round {
    let Next::Send(round) = spool.next(topic, limit, with_repeats).await.unwrap() else { panic!("unconfirmed") };
    round
}

/// Removes a round, and gives its keys with the repeats in upper case.
async fn take(spool: &Spool, topic: &str, limit: BatchLimit, with_repeats: bool) -> String {
    let Round { firsts, repeats } = round(spool, topic, limit, with_repeats).await;
    assert!(repeats.iter().all(|(_, entry, first)| entry.key == firsts[*first].1.key));
    let repeats = repeats.into_iter().map(|(number, entry, _)| (number, entry.key.to_uppercase()));
    let (mut numbers, keys): (Vec<_>, String) =
        firsts.into_iter().map(|(number, entry)| (number, entry.key)).chain(repeats).unzip();
    numbers.sort_unstable();
    spool.remove(topic, &numbers, Note::Keep).await.unwrap();
    keys
}

#[tokio::test]
async fn rounds_keep_each_keys_order_across_a_restart_and_serve_every_key_before_a_repeat() {
    let folder = TempDir::new().unwrap();
    let spool = Spool::open(folder.path(), 1 << 20).unwrap();
    spool.append("t", entries("abcadadea")).await.unwrap();
    spool.append("other", entries("ab")).await.unwrap();
    assert_eq!(take(&spool, "t", ALL, false).await, "abcde");
    let before = spool.state().backlogs;
    assert_eq!((before["t"].records, before["t"].oldest), (4, 3));
    spool.close().await;

    let spool = Spool::open(folder.path(), 1 << 20).unwrap();
    assert_eq!(spool.state().backlogs, before);
    spool.append("t", entries("fggag")).await.unwrap();
    let (five, tiny) = (BatchLimit { records: 5, ..ALL }, BatchLimit { bytes: 1, ..ALL });
    for (limit, keys) in [(five, "adfgA"), (tiny, "a"), (ALL, "gaG"), (ALL, "")] {
        assert_eq!(take(&spool, "t", limit, true).await, keys);
    }
    let others = round(&spool, "other", ALL, true).await.firsts;
    assert_eq!(Vec::from_iter(others.into_iter().map(|(_, entry)| entry)), entries("ab"));
}

#[tokio::test]
async fn a_repeated_removal_spares_later_records() {
    let folder = TempDir::new().unwrap();
    let spool = Spool::open(folder.path(), 1 << 20).unwrap();
    spool.append("t", entries("a")).await.unwrap();
    let numbers = [round(&spool, "t", ALL, true).await.firsts[0].0];
    spool.remove("t", &numbers, Note::Keep).await.unwrap();
    spool.append("t", entries("a")).await.unwrap();
    spool.remove("t", &numbers, Note::Keep).await.unwrap();
    assert_eq!(take(&spool, "t", ALL, true).await, "a");
}

#[tokio::test]
async fn an_unconfirmed_send_outlasts_a_restart_and_comes_before_any_round() {
    let folder = TempDir::new().unwrap();
    let spool = Spool::open(folder.path(), 1 << 20).unwrap();
    spool.append("t", entries("aaaa")).await.unwrap();
    let send = Unconfirmed { id: u64::MAX, partitions: [(3, (70, vec![1, 2, 3]))].into() };
    spool.remove("t", &[0], Note::Set(send.clone())).await.unwrap();
    spool.close().await;

    let spool = Spool::open(folder.path(), 1 << 20).unwrap();
    assert!(matches!(spool.next("t", ALL, false).await.unwrap(), Next::Confirm(found) if found == send));
    spool.remove("t", &[1], Note::Clear).await.unwrap();
    assert_eq!(take(&spool, "t", ALL, true).await, "aA");
}

#[tokio::test]
async fn a_spool_of_format_1_opens_whole_and_is_stamped_anew() {
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("format"), "1\n").unwrap();
    let database = redb::Database::create(folder.path().join("records.redb")).unwrap();
    let writing = database.begin_write().unwrap();
    let queue = redb::TableDefinition::<u64, (i64, &str, &str, Option<&str>)>::new("t");
    for (number, key) in [(7, "a"), (8, "a"), (11, "b")] {
        writing.open_table(queue).unwrap().insert(number, (0, "time", key, Some("row"))).unwrap();
    }
    writing.commit().unwrap();
    drop(database);

    let spool = Spool::open(folder.path(), 1 << 20).unwrap();
    assert_eq!(std::fs::read_to_string(folder.path().join("format")).unwrap(), "2\n");
    assert_eq!(take(&spool, "t", ALL, true).await, "abA");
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
    assert_eq!(take(&spool, "t", ALL, true).await, "cde");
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
    assert_eq!(std::fs::read_to_string(&format).unwrap(), "2\n");
    std::fs::write(&format, "3\n").unwrap();
    assert!(refusal().is(FORMAT_NEWER));
    std::fs::write(&format, "2\n").unwrap();

    let mut bytes = std::fs::read(&records).unwrap();
    let at = bytes.windows(8).position(|window| window == b"precious").unwrap();
    bytes[at] ^= 1;
    for damaged in [&bytes[..], &bytes[..100], &[]] {
        std::fs::write(&records, damaged).unwrap();
        assert!(refusal().is(SPOOL_UNUSABLE));
    }
}
