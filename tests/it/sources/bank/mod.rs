//! Whole source transactions, on live PostgreSQL and MySQL. A bank's `tellers` move money while the service and the
//! connector crash, and a `reader` checks the views all the while. A second pipeline reads the same topics without
//! `transactionTopic`, to prove that the reader notices a torn transaction.

mod reader;
mod tellers;

use fastrand::Rng;
use serde_json::Value;

use super::connect::{Connect, Source};
use super::mysql::MySql;
use super::postgres::Postgres;
use super::scenario::{heartbeat_topic, repeated};
use crate::support::{Fixture, Replica, eventually, eventually_equal, eventually_some, now_ms};
use reader::{Reader, VIEWS};
use tellers::{TELLERS, Teller};

const TABLES: [&str; 4] = ["account", "entry", "transfer", "teller"];
/// More than a producer sends by default. It compresses to less than a broker accepts.
const LARGE_MEMO: usize = 1_200_000;
const ALLOW_LARGE_MEMO: &str = "producer.override.max.request.size=4000000";

trait Database: Source + Sync {
    /// What precedes a table's name in its topic.
    const SCHEMA: &str;
    /// The connector's settings with which the database can still send the changes after an earlier offset.
    const REWINDABLE: &[&str];

    /// Runs a script in a session of its own.
    fn session(&self, script: &str) -> String;
}

impl Database for Postgres {
    const SCHEMA: &str = "public";
    const REWINDABLE: &[&str] = &["lsn.flush.mode=manual"];

    fn session(&self, script: &str) -> String {
        self.sql(script)
    }
}

impl Database for MySql {
    const SCHEMA: &str = "shop";
    const REWINDABLE: &[&str] = &[];

    fn session(&self, script: &str) -> String {
        self.sql(script)
    }
}

struct Bank<'a, D> {
    database: &'a D,
    tellers: Vec<Teller>,
    random: Rng,
}

impl<D: Database> Bank<'_, D> {
    /// Each teller runs this many transactions, at the same time as the others.
    fn work(&mut self, transactions: usize) {
        let (database, random) = (self.database, &mut self.random);
        let script = |teller: &mut Teller| String::from_iter((0..transactions).map(|_| teller.transaction(random)));
        let scripts = Vec::from_iter(self.tellers.iter_mut().map(script));
        std::thread::scope(|scope| scripts.iter().for_each(|script| drop(scope.spawn(|| database.session(script)))));
    }

    fn commits(&self) -> i64 {
        self.tellers.iter().map(|teller| teller.version).sum()
    }

    /// Keeps working until the views show a commit that is yet to be made, and leaves more on their way.
    #[track_caller]
    fn work_until_shown(&mut self, reader: &Reader) {
        let before = self.commits();
        eventually("the views show new commits", || {
            self.work(2);
            reader.seen_whole().commits > before
        });
        self.work(15);
    }

    #[track_caller]
    fn await_shown(&self, reader: &Reader) {
        eventually_equal("the commits in the views", self.commits(), || reader.seen_whole().commits);
    }
}

/// Gives `fixture` a pipeline on the topics of the connector that is named after `connector`.
fn set_pipeline<D: Database>(fixture: &Fixture, connector: &Fixture, setting: &str) {
    let heartbeats = heartbeat_topic(connector);
    // On a busy machine, a connector can take longer to restart than the default allows.
    let source = format!("{{name: bank, heartbeatTopic: {heartbeats}, maxSilenceSeconds: 600, {setting}}}");
    let projections = TABLES.map(|table| {
        format!("{{name: {table}, \"topic\": {}, key: [id]}}", connector.topic(&format!("{}.{table}", D::SCHEMA)))
    });
    fixture.set_pipeline(&format!("sources: [{source}]\nprojections: [{}]{VIEWS}", projections.join(", ")));
}

/// `kill -9` of the replica that does the work, after which a new one joins the other.
fn kill_active(fixture: &Fixture, replicas: &mut Vec<Replica>) {
    let is_active = |replica: &Replica| replica.metrics().sum("viewkeeper_sole_owner", &[]) == Some(1.0);
    replicas.remove(eventually_some("a replica is active", || replicas.iter().position(is_active))).kill();
    replicas.push(fixture.start());
}

fn views_show_only_whole_transactions<D: Database>(label: &str, database: &D) {
    let (fixture, control) = (Fixture::new(label), Fixture::new("bank-control"));
    set_pipeline::<D>(&fixture, &fixture, &format!("transactionTopic: {}", fixture.topic("transaction")));
    set_pipeline::<D>(&control, &fixture, "");
    let mut bank = Bank { database, tellers: (0..TELLERS).map(Teller::new).collect(), random: super::seeded() };
    database.session(&tellers::schema());
    bank.work(20);
    let connect = Connect::start_with(&fixture, database, D::REWINDABLE);
    let (mut replicas, control_replica) = (vec![fixture.start(), fixture.start()], control.start());
    let (reader, control_reader) = (Reader::start(&fixture), Reader::start(&control));

    // A steady trickle gives the reader many states to check. The later bursts leave a backlog at each crash.
    for _ in 0..30 {
        bank.work(1);
        bank.await_shown(&reader);
    }
    bank.work_until_shown(&reader);
    kill_active(&fixture, &mut replicas);
    bank.work_until_shown(&reader);
    assert_eq!(fixture.kafka.partitions(&fixture.topic("transaction")), Some(1));

    let tables = TABLES.map(|table| format!("{}.{table}", D::SCHEMA));
    connect.snapshot_incrementally(database, &tables.each_ref().map(String::as_str), || bank.work(2));
    // From an earlier offset the connector would repeat a snapshot.
    let now = now_ms() / 1_000;
    let seconds = |offset: &Value| offset["ts_sec"].as_i64().or(offset["ts_usec"].as_i64().map(|it| it / 1_000_000));
    let earlier = connect.await_offsets(|offset| seconds(offset) > Some(now), || bank.work(1));
    bank.work(15);

    // The connector fails at a record that is too large, so Kafka has one side of a transfer and not the other.
    let (script, transfer) = bank.tellers[0].transfer_around_memo(&mut bank.random, LARGE_MEMO);
    database.session(&script);
    let midway = connect.await_failure("RecordTooLargeException");
    eventually("without the setting, half of the transfer shows", || {
        let seen = control_reader.seen();
        seen.transfers.contains(&transfer) && seen.is_torn
    });
    let without = control_reader.seen();
    drop((control_reader, control_replica));
    eventually_equal("the commits before the transfer", bank.commits() - 1, || reader.seen_whole().commits);
    kill_active(&fixture, &mut replicas);
    bank.work(15);

    // The next worker sends the rest of the transfer. Its successors send changes again: one from the middle of that
    // transaction, and one from well before it.
    let start = || Connect::start_with(&fixture, database, &[D::REWINDABLE, &[ALLOW_LARGE_MEMO]].concat());
    let mut connect = start();
    for offsets in [midway, earlier] {
        bank.work_until_shown(&reader);
        connect.crash_back_to(&offsets);
        bank.work(15);
        connect = start();
    }
    kill_active(&fixture, &mut replicas);
    bank.work_until_shown(&reader);

    bank.await_shown(&reader);
    fixture.await_up_to_date("bank");
    let shown = fixture.mongo.documents("statements");
    let shown = shown.iter().map(|account| format!("{} {}\n", account["id"], account["balance"]));
    assert_eq!(String::from_iter(shown), database.session("SELECT concat(id, ' ', balance) FROM account ORDER BY id"));
    fixture.cli(&["verify"]).success();
    let repeats = repeated(&fixture, &fixture.topic(&tables[0]));
    assert!(repeats > 0, "the connector sent nothing twice");
    let with = reader.seen_whole();
    println!("{} commits, and {repeats} changes of accounts sent again", bank.commits());
    println!("with transactionTopic: {} reads of {} states, none torn", with.reads, with.advances);
    println!("without: {} of {} reads torn, the first so: {:?}", without.torn, without.reads, without.first_tears);
}

#[test]
fn no_read_is_torn_on_postgresql() {
    views_show_only_whole_transactions("bank-postgres", &Postgres::start());
}

#[test]
fn no_read_is_torn_on_mysql() {
    views_show_only_whole_transactions("bank-mysql", &MySql::start());
}
