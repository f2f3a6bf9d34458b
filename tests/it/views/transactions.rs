//! `transactionTopic`, on records that a test sends in the order that it chooses. `sources::bank` has real connectors.

use std::collections::{BTreeMap, BTreeSet};

use bson::{Document, Timestamp, doc};
use serde_json::{Value, json};

use crate::support::{
    Fixture, Record, Replica, TRANSACTIONS, block_on, eventually, eventually_equal, snapshot, transaction,
};

const INCOMPLETE: &str = "FD_RTVU_E2030";
const SPLIT: &str = "viewkeeper_split_transactions_total";
const SOURCE: &str = "sources: [{name: bank, transactionTopic: PREFIX.transaction, maxSilenceSeconds: 3}]";
const BANK: &str = "
projections:
  - {name: account, topic: account, key: [id]}
  - {name: entry, topic: entry, key: [id], onTruncate: apply, types: {amount: long}}
views:
  - name: accounts
    from: account
    fields: [balance]
    embed: [{as: entries, many: entry, match: {account_id: id}, value: amount}]
  - {name: total, from: accounts, group: {aggregates: {money: sum(balance)}}}
";

fn set(fixture: &Fixture, has_setting: bool) {
    let source = if has_setting { SOURCE.replace("PREFIX", &fixture.name) } else { String::new() };
    fixture.set_pipeline(&format!("{source}{BANK}"));
}

fn bank(label: &str) -> Fixture {
    let fixture = Fixture::new(label).pausing();
    set(&fixture, true);
    fixture.create_topics(&["account", "entry", "audit"], 3);
    fixture.create_topics(&[TRANSACTIONS], 1);
    fixture
}

fn account(id: i64, balance: i64) -> Record {
    Record::row("account", json!({"id": id, "balance": balance}))
}

fn entry(id: i64, account: i64, amount: i64) -> Record {
    Record::row("entry", json!({"id": id, "account_id": account, "amount": amount}))
}

/// The transaction with this number moves 10 from the account 1 to the account 2. The first opens them.
fn transfer(number: i64) -> Vec<Record> {
    let (moved, id) = ((number - 1) * 10, number * 2);
    let entries = [entry(id, 1, -10), entry(id + 1, 2, 10)].into_iter().filter(|_| number > 1);
    let unread = Record::row("audit", json!({"id": number}));
    transaction(number, [account(1, 100 - moved), account(2, moved), unread].into_iter().chain(entries))
}

fn after(number: i64) -> Value {
    let (moved, count) = ((number - 1) * 10, number as usize - 1);
    json!([
        {"_id": 1, "balance": 100 - moved, "entries": vec![-10; count]},
        {"_id": 2, "balance": moved, "entries": vec![10; count]},
    ])
}

fn last_transaction(fixture: &Fixture) -> Option<i64> {
    let marker = fixture.mongo.document("_viewkeeper_transactions", "accounts/bank");
    marker["transaction"].as_str().filter(|_| marker["whole"] == true)?.split_once(':')?.0.parse().ok()
}

#[track_caller]
fn await_transaction(fixture: &Fixture, number: i64) {
    eventually_equal("the view's last transaction", number, || last_transaction(fixture));
}

fn opened(fixture: &Fixture) -> Replica {
    fixture.send(transfer(1));
    let replica = fixture.start();
    await_transaction(fixture, 1);
    fixture.await_up_to_date("total");
    replica
}

fn now(fixture: &Fixture) -> Timestamp {
    let time = fixture.mongo.command(doc! {"ping": 1}).get_timestamp("operationTime").unwrap();
    Timestamp { increment: time.increment + 1, ..time }
}

/// For each commit since then that wrote to `accounts`: how many documents it wrote, and whether it wrote the marker.
fn commits(fixture: &Fixture, since: Timestamp) -> Vec<(usize, bool)> {
    block_on(fixture.mongo.collection("last").insert_one(doc! {})).unwrap();
    let names = doc! {"$in": ["accounts", "_viewkeeper_transactions", "last"]};
    let stages = [doc! {"$match": {"ns.coll": names}}, doc! {"$project": {"ns": 1, "clusterTime": 1}}];
    let mut commits = BTreeMap::<Timestamp, (usize, bool)>::new();
    block_on(async {
        let watch = fixture.mongo.database.watch().pipeline(stages).start_at_operation_time(since);
        let mut stream = watch.await.unwrap().with_type::<Document>();
        loop {
            let Some(event) = stream.next_if_any().await.unwrap() else { continue };
            let commit = commits.entry(event.get_timestamp("clusterTime").unwrap()).or_default();
            match event.get_document("ns").unwrap().get_str("coll").unwrap() {
                "accounts" => commit.0 += 1,
                "last" => return,
                _ => commit.1 = true,
            }
        }
    });
    commits.into_values().filter(|(documents, _)| *documents > 0).collect()
}

#[test]
fn an_incomplete_transaction_halts_until_its_rest_arrives_or_it_is_released() {
    let fixture = bank("incomplete");
    let (replica, log) = (opened(&fixture), fixture.topic(TRANSACTIONS));
    fixture.cli(&["release", "--topic", &log, "--execute"]).failure("has not halted");

    let mut second = transfer(2);
    let late = second.remove(4);
    fixture.send(second);
    let halt = fixture.await_halt(&log, INCOMPLETE);
    assert_eq!(halt["message"], "the transaction 2 lacks 1 of its 2 events of the table public.entry");
    fixture.await_doubt(&replica, "total", INCOMPLETE);
    assert_eq!(Value::from(fixture.mongo.documents("accounts")), after(1));
    let since = now(&fixture);
    fixture.send([late]);
    await_transaction(&fixture, 2);
    assert_eq!(commits(&fixture, since), [(2, true)]);
    assert_eq!(Value::from(fixture.mongo.documents("accounts")), after(2));
    fixture.await_up_to_date("total");

    let mut third = transfer(3);
    third.remove(5);
    fixture.send(third.into_iter().chain(transfer(4)));
    let halt = fixture.await_halt(&log, INCOMPLETE);
    assert!(fixture.cli(&["inspect", "--view", "accounts", "--id", "2"]).stdout.contains(INCOMPLETE));
    assert!(fixture.follow(&halt["next"], "").success().contains("dry run"));
    assert_eq!((last_transaction(&fixture), fixture.audit()), (Some(2), vec![]));
    fixture.runbook(&[("TOPIC", &log)], "viewkeeper release -f pipeline.yaml --topic $TOPIC --execute").success();
    await_transaction(&fixture, 4);
    assert_eq!(fixture.mongo.document("accounts", 2), json!({"_id": 2, "balance": 30, "entries": [10, 10]}));
    let audit = fixture.audit();
    assert_eq!(Vec::from_iter(audit.iter().map(|it| it.get_str("action").unwrap())), ["release"]);
    assert_eq!(audit[0].get_array("keys").unwrap(), &["3".into()]);
    let await_skipped =
        |count| eventually_equal("the skipped rows", count, || fixture.marker("total")["skippedRows"].take());
    await_skipped(1);
    let in_metric = || replica.metrics().sum("viewkeeper_skipped_rows", &[("topic", &log)]);
    eventually_equal("the metric", 1.0, in_metric);
    assert!(fixture.cli(&["status"]).stdout.contains(&format!("released transactions of {log} lacked: 1")));
    fixture.runbook(&[("TOPIC", &log)], "viewkeeper accept -f pipeline.yaml --topic $TOPIC --execute").success();
    await_skipped(0);

    let mut fifth = transfer(5);
    fifth.pop();
    fixture.send(fifth);
    let halt = fixture.await_halt(&log, INCOMPLETE);
    assert!(halt["message"].as_str().unwrap().starts_with("the transaction 5 has no END"), "{halt}");
    fixture.follow(&halt["next"], "--execute").success();
    eventually_equal("the marker names it", "5", || {
        fixture.mongo.document("_viewkeeper_transactions", "accounts/bank")["transaction"].take()
    });

    let filtered = (6..=7).flat_map(transfer).filter(|record| record.topic != "entry");
    fixture.send(filtered);
    fixture.follow(&fixture.await_halt(&log, INCOMPLETE)["next"], "--all --execute").success();
    await_transaction(&fixture, 7);
    fixture.await_up_to_date("total");
}

#[test]
fn transactions_that_are_sent_again_change_nothing_even_after_a_kill() {
    let fixture = bank("resent");
    let replica = opened(&fixture);
    fixture.send((2..=4).flat_map(transfer));
    await_transaction(&fixture, 4);
    replica.kill();

    // As up to Debezium 3.6.0: the connector resumes in the middle of 2, and counts only the rest.
    let since = now(&fixture);
    fixture.send(transaction(2, [entry(5, 2, 10)]).into_iter().chain((3..=5).flat_map(transfer)));
    let _replica = fixture.start();
    await_transaction(&fixture, 5);
    fixture.await_up_to_date("total");
    assert_eq!(commits(&fixture, since), [(2, true)]);
    assert_eq!(Value::from(fixture.mongo.documents("accounts")), after(5));
}

#[test]
fn a_bad_record_holds_its_whole_transaction() {
    let fixture = bank("bad");
    let (_replica, entries) = (opened(&fixture), fixture.topic("entry"));
    let mut third = transfer(3);
    let good = third[5].value.clone().unwrap();
    third[5] = third[5].clone().with(|value| value["after"]["amount"] = "ten".into());
    fixture.send(transfer(2).into_iter().chain(third).chain(transfer(4)));
    fixture.await_state(&entries, "halted");
    fixture.await_stale("total", "is halted");
    assert_eq!((last_transaction(&fixture), Value::from(fixture.mongo.documents("accounts"))), (Some(2), after(2)));

    let (since, file) = (now(&fixture), fixture.write("good.json", good));
    fixture.cli(&["resume", "--topic", &entries, "--replace-value", file.to_str().unwrap()]).success();
    await_transaction(&fixture, 4);
    assert_eq!(BTreeSet::from_iter(commits(&fixture, since)), [(2, true)].into());

    // Not even its transaction can be read from this one, and the operator skips it.
    let mut fifth = transfer(5);
    fifth[5] = Record::malformed("entry", 11);
    fixture.send(fifth);
    let partition = fixture.await_halt(&entries, "FD_RTVU_E5002")["partition"].to_string();
    assert_eq!(Value::from(fixture.mongo.documents("accounts")), after(4));
    let skip = ["offsets", "reset", "--topic", &entries, "--partition", &partition, "--shift-by", "1", "--execute"];
    fixture.cli(&skip).success();
    await_transaction(&fixture, 5);
    assert_eq!(fixture.mongo.document("accounts", 2), json!({"_id": 2, "balance": 40, "entries": [10, 10, 10]}));
}

#[test]
fn ten_thousand_rows_and_a_truncate_each_take_one_commit() {
    let fixture = bank("wide");
    let (replica, since) = (opened(&fixture), now(&fixture));
    fixture.send(transaction(2, (3..10_003).map(|id| account(id, 1))));
    await_transaction(&fixture, 2);
    fixture.send(transaction(3, (1..=50).map(|id| entry(id, id, 1))));
    await_transaction(&fixture, 3);
    let truncate = Record { key: None, ..Record::change("entry", "t", &Value::Null, &Value::Null) };
    fixture.send(transaction(4, [truncate, entry(51, 51, 1)]));
    await_transaction(&fixture, 4);
    assert_eq!(commits(&fixture, since), [(10_000, true), (50, true), (51, true)]);
    assert_eq!(fixture.mongo.documents("total")[0]["money"], 10_100);
    assert_eq!(replica.metrics().sum(SPLIT, &[]), Some(0.0));
}

/// Sends one transaction of twice this many rows, and checks that no write shows half of it.
fn beyond_the_limit(fixture: &Fixture, accounts: i64) -> Replica {
    let replica = opened(fixture);
    let validator = doc! {"$expr": {"$or": [{"$lte": ["$_id", 2]}, {"$eq": ["$balance", {"$sum": "$entries"}]}]}};
    fixture.mongo.command(doc! {"collMod": "accounts", "validator": validator});
    let total = doc! {"money": {"$in": [100, 100 + accounts * 7]}};
    fixture.mongo.command(doc! {"collMod": "total", "validator": total});
    let ids = || 3..3 + accounts;
    let records = transaction(2, ids().map(|id| account(id, 7)).chain(ids().map(|id| entry(id, id, 7))));
    records.chunks(20_000).for_each(|chunk| drop(fixture.send(chunk.to_vec())));
    await_transaction(fixture, 2);
    fixture.await_up_to_date("total");
    assert_eq!(fixture.mongo.documents("total")[0]["money"], 100 + accounts * 7);
    assert_eq!(replica.logged("FD_RTVU_E4002"), [] as [Value; 0]);
    assert_eq!(replica.metrics().sum(SPLIT, &[("view", "accounts")]), Some(1.0));
    replica
}

#[test]
fn beyond_the_limit_each_document_is_still_whole() {
    let mut fixture = bank("split");
    fixture.set_env("TRANSACTION_MAX_CHANGES", "200");
    fixture.set_env("BATCH_MAX_RECORDS", "50");
    beyond_the_limit(&fixture, 1_500);
}

#[test]
#[ignore = "long: make soak"]
fn soak_with_a_transaction_of_a_million_rows() {
    let (fixture, began) = (bank("million"), std::time::Instant::now());
    let peak = beyond_the_limit(&fixture, 500_000).peak_resident_bytes() >> 20;
    println!("A transaction of a million rows took {:.0?}, and the peak was {peak} MiB.", began.elapsed());
    assert!(peak < 512);
}

#[test]
fn the_setting_is_added_to_a_running_pipeline_and_removed() {
    let fixture = bank("added");
    set(&fixture, false);
    fixture.send(snapshot(0, [account(1, 50), account(2, 50)]).into_iter().chain([account(1, 51).committed(0)]));
    let replica = fixture.start();
    let mut second = transfer(2);
    let rest = second.split_off(3);
    fixture.send(transfer(1).into_iter().chain(second));
    eventually_equal("half a transfer", json!({"_id": 2, "balance": 10, "entries": []}), || {
        fixture.mongo.document("accounts", 2)
    });
    replica.stop();

    set(&fixture, true);
    let replica = fixture.start();
    fixture.send(rest.into_iter().chain(transfer(3)));
    await_transaction(&fixture, 3);
    assert_eq!(Value::from(fixture.mongo.documents("accounts")), after(3));
    fixture.send(transfer(4).drain(..3));
    fixture.await_halt(&fixture.topic(TRANSACTIONS), INCOMPLETE);
    replica.stop();

    set(&fixture, false);
    let _replica = fixture.start();
    fixture.await_up_to_date("total");
    assert_eq!(fixture.mongo.document("accounts", 2)["balance"], 30);
    assert_eq!(fixture.mongo.documents("_viewkeeper_transactions"), [] as [Value; 0]);
}

#[test]
fn a_connector_without_the_setting_and_a_topic_with_two_partitions_are_named() {
    let fixture = Fixture::new("unset").pausing();
    set(&fixture, true);
    fixture.create_topics(&["account", "entry", "audit"], 1);
    fixture.send(snapshot(0, [account(1, 50), account(2, 50)]));
    let (replica, log) = (fixture.start(), fixture.topic(TRANSACTIONS));
    fixture.await_up_to_date("total");
    fixture.send([account(1, 51).committed(0)]);
    fixture.await_doubt(&replica, "total", "FD_RTVU_E2034");

    fixture.create_topics(&[TRANSACTIONS], 2);
    fixture.await_halt(&log, "FD_RTVU_E2032");
    fixture.kafka.delete_topic(&log);
    fixture.create_topics(&[TRANSACTIONS], 1);
    fixture.send(transfer(1));
    await_transaction(&fixture, 1);

    fixture.send([account(1, 0).committed(1).source(json!({"lsn": 20_000_000, "sequence": null}))]);
    fixture.await_halt(&log, "FD_RTVU_E2031");
    fixture.send(transfer(2));
    await_transaction(&fixture, 2);
    fixture.await_up_to_date("total");
}

#[test]
fn a_transaction_topic_that_never_appears_halts_a_first_load() {
    let fixture = Fixture::new("typo").pausing();
    set(&fixture, true);
    fixture.create_topics(&["account", "entry", "audit"], 1);
    let (boundaries, changes): (Vec<_>, _) = transfer(1).into_iter().partition(|record| record.topic == TRANSACTIONS);
    fixture.send(changes);
    let replica = fixture.start();
    fixture.await_doubt(&replica, "total", "FD_RTVU_E2031");
    fixture.create_topics(&[TRANSACTIONS], 1);
    fixture.send(boundaries);
    await_transaction(&fixture, 1);
    fixture.await_up_to_date("total");
}

#[test]
fn one_source_waits_and_the_others_go_on() {
    let fixture = bank("sources");
    let name = &fixture.name;
    fixture.set_pipeline(&format!(
        "
sources:
  - {{name: bank, transactionTopic: {name}.transaction}}
  - {{name: crm, transactionTopic: {name}.crm.transaction}}
  - {{name: plain}}
projections:
  - {{name: account, topic: account, key: [id], source: bank}}
  - {{name: entry, topic: entry, key: [id], source: bank}}
  - {{name: owner, topic: owner, key: [id], source: crm}}
  - {{name: note, topic: note, key: [id], source: plain}}
views:
  - name: accounts
    from: account
    fields: [balance]
    embed:
      - {{as: entries, many: entry, match: {{account_id: id}}, value: amount}}
      - {{as: owner, one: owner, match: {{id: id}}, value: name}}
      - {{as: note, one: note, match: {{id: id}}, value: text}}"
    ));
    fixture.create_topics(&["owner", "note", "crm.transaction"], 1);
    fixture.send(transfer(1));
    let _replica = fixture.start();
    await_transaction(&fixture, 1);

    let mut second = transfer(2);
    let late = second.remove(4);
    let in_crm = |it: Record| Record { topic: it.topic.replace(TRANSACTIONS, "crm.transaction"), ..it };
    let owner = transaction(9, [Record::row("owner", json!({"id": 1, "name": "A"}))]).into_iter().map(in_crm);
    fixture.send(second.into_iter().chain(owner).chain([Record::row("note", json!({"id": 1, "text": "B"}))]));
    let expected = json!({"_id": 1, "balance": 100, "entries": [], "owner": "A", "note": "B"});
    eventually_equal("the other sources' changes", expected, || fixture.mongo.document("accounts", 1));
    fixture.send([late]);
    await_transaction(&fixture, 2);
    eventually("crm's marker names its own transaction", || {
        fixture.mongo.document("_viewkeeper_transactions", "accounts/crm")["transaction"] == "9:100000000"
    });
    fixture.await_up_to_date("accounts");
}

#[test]
fn preview_applies_whole_transactions_and_names_an_incomplete_one() {
    let fixture = Fixture::new("rehearsed");
    set(&fixture, true);
    assert_eq!(Value::from(fixture.preview("accounts", (1..=3).flat_map(transfer)).documents()), after(3));
    let mut records = Vec::from_iter((1..=3).flat_map(transfer));
    records.remove(records.len() - 2);
    assert!(fixture.preview("accounts", records).failure(INCOMPLETE).contains("the transaction 3 lacks 1 of its 2"));
}

#[test]
fn a_plan_checks_the_transaction_topic() {
    let fixture = Fixture::new("planned");
    set(&fixture, true);
    fixture.create_topics(&["account", "entry"], 1);
    let plan = || serde_json::from_str::<Value>(&fixture.cli(&["plan", "--json"]).stdout).unwrap();
    let (missing, log) = (plan(), fixture.topic(TRANSACTIONS));
    assert_eq!(missing["outcome"], "unknown");
    assert_eq!(missing["notChecked"][0]["subject"], format!("the transaction topic {log}"));
    fixture.create_topics(&[TRANSACTIONS], 2);
    assert_eq!(plan()["refusals"][0]["code"], "FD_RTVU_E2032");
    fixture.kafka.delete_topic(&log);
    fixture.create_topics(&[TRANSACTIONS], 1);
    assert_eq!(plan()["outcome"], "works");
}

#[test]
fn an_erase_leaves_the_documents_to_the_service() {
    let fixture = bank("erased");
    let replica = opened(&fixture);
    fixture.send((2..=3).flat_map(transfer));
    await_transaction(&fixture, 3);
    let erase = |key, timeout| {
        fixture.cli(&["erase", "--projection", "entry", "--key", key, "--execute", "--timeout", timeout])
    };
    erase("5", "240").success();
    assert_eq!(fixture.mongo.document("accounts", 2)["entries"], json!([10]));

    replica.stop();
    erase("7", "1").failure("FD_RTVU_E0020");
    assert_eq!(fixture.mongo.document("accounts", 2)["entries"], json!([10]));
    let _replica = fixture.start();
    fixture.send(transfer(4));
    await_transaction(&fixture, 4);
    assert_eq!(fixture.mongo.document("accounts", 2), json!({"_id": 2, "balance": 30, "entries": [10]}));
    erase("7", "240").success();
}
