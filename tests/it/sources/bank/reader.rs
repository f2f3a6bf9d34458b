//! An application that reads all the bank's views in one snapshot, again and again, and checks the bank's invariants.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bson::doc;
use futures::TryStreamExt;
use mongodb::error::Result;
use mongodb::{ClientSession, Database};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::task::JoinHandle;

use super::tellers::{ACCOUNTS, OPENING_BALANCE};
use crate::support::{Fixture, block_on};

/// Leaves the cores to the servers.
const PAUSE: Duration = Duration::from_millis(10);

/// `statements` is nested, `branches` is grouped, and `bank` reads `branches`.
pub const VIEWS: &str = "
views:
  - name: statements
    from: account
    embed:
      - {as: entries, many: entry, match: {account_id: id}, fields: [amount]}
      - {as: entries.transfer, one: transfer, match: {id: transfer_id}, fields: [id, amount]}
  - name: tellers
    from: teller
    embed: [{as: transfers, many: transfer, match: {teller_id: id}, value: id}]
  - name: branches
    from: account
    group: {by: [branch], aggregates: {money: sum(balance), accounts: count, version: sum(version)}}
  - name: bank
    from: branches
    group: {by: [], aggregates: {money: sum(money), accounts: sum(accounts), version: sum(version)}}";

#[derive(Deserialize)]
struct Statement {
    holder: i64,
    balance: i64,
    version: i64,
    entries: Vec<Entry>,
}

#[derive(Deserialize)]
struct Entry {
    amount: i64,
    transfer: Option<Transfer>,
}

#[derive(Deserialize)]
struct Transfer {
    id: i64,
    amount: i64,
}

#[derive(Deserialize)]
struct Teller {
    id: i64,
    transfer_count: usize,
    version: i64,
    transfers: Vec<i64>,
}

#[derive(Debug, Default, Deserialize)]
struct Totals {
    money: i64,
    accounts: i64,
    version: i64,
}

struct Snapshot {
    statements: Vec<Statement>,
    tellers: Vec<Teller>,
    /// What each view but `tellers` adds up to.
    totals: [(&'static str, Totals); 3],
}

async fn find<T: DeserializeOwned + Send + Sync>(on: &Database, at: &mut ClientSession, view: &str) -> Result<Vec<T>> {
    on.collection(view).find(doc! {}).session(&mut *at).await?.stream(at).try_collect().await
}

fn sum(parts: impl IntoIterator<Item = Totals>) -> Totals {
    parts.into_iter().fold(Totals::default(), |all, part| Totals {
        money: all.money + part.money,
        accounts: all.accounts + part.accounts,
        version: all.version + part.version,
    })
}

impl Snapshot {
    async fn read(database: &Database) -> Result<Self> {
        let session = &mut database.client().start_session().snapshot(true).await?;
        let statements: Vec<Statement> = find(database, session, "statements").await?;
        let accounts = statements.iter().map(|it| Totals { money: it.balance, accounts: 1, version: it.version });
        let totals = [
            ("statements", sum(accounts)),
            ("branches", sum(find(database, session, "branches").await?)),
            ("bank", sum(find(database, session, "bank").await?)),
        ];
        Ok(Self { statements, totals, tellers: find(database, session, "tellers").await? })
    }

    /// Each way in which this is a state that the source never had.
    fn tears(&self) -> Vec<String> {
        let (mut tears, mut transfers) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for Statement { holder, balance, entries, .. } in &self.statements {
            let expected = OPENING_BALANCE + entries.iter().map(|entry| entry.amount).sum::<i64>();
            if *balance != expected {
                tears.push(format!("holder {holder} has {balance}, but entries for {expected}"));
            }
            for Entry { amount, transfer } in entries {
                match transfer {
                    Some(it) if it.amount == amount.abs() => transfers.entry(it.id).or_default().push(*amount),
                    _ => tears.push(format!("holder {holder} has an entry of {amount} without its transfer")),
                }
            }
        }
        for (id, amounts) in transfers.iter().filter(|(_, amounts)| !matches!(amounts[..], [a, b] if a + b == 0)) {
            tears.push(format!("transfer {id} has the entries {amounts:?}"));
        }
        for teller in self.tellers.iter().filter(|it| it.transfers.len() != it.transfer_count) {
            tears.push(format!("teller {} counts {} of {:?}", teller.id, teller.transfer_count, teller.transfers));
        }
        if !transfers.keys().eq(&self.transfers()) {
            tears.push("`tellers` and `statements` have different transfers".to_owned());
        }
        let whole = (ACCOUNTS * OPENING_BALANCE, ACCOUNTS, self.totals[0].1.version);
        if self.totals.iter().any(|(_, it)| (it.money, it.accounts, it.version) != whole) {
            tears.push(format!("the totals are {:?}", self.totals));
        }
        tears
    }

    fn transfers(&self) -> BTreeSet<i64> {
        self.tellers.iter().flat_map(|teller| &teller.transfers).copied().collect()
    }

    /// The counters that only grow at the source, by name.
    fn versions(&self) -> impl Iterator<Item = (String, i64)> {
        let accounts = self.statements.iter().map(|it| (format!("holder {}", it.holder), it.version));
        let tellers = self.tellers.iter().map(|it| (format!("teller {}", it.id), it.version));
        accounts.chain(tellers).chain(self.totals.iter().map(|(view, it)| (view.to_string(), it.version)))
    }
}

#[derive(Clone, Default)]
pub struct Seen {
    pub reads: usize,
    /// How many reads showed more commits than the read before.
    pub advances: usize,
    /// How many reads broke an invariant or went back, and how the first did.
    pub torn: usize,
    pub first_tears: Vec<String>,
    /// Of the last read: whether it was torn, how many of the tellers' commits it showed, and its transfers.
    pub is_torn: bool,
    pub commits: i64,
    pub transfers: BTreeSet<i64>,
    highest: BTreeMap<String, i64>,
}

impl Seen {
    fn note(&mut self, snapshot: &Snapshot) {
        let mut tears = snapshot.tears();
        for (name, version) in snapshot.versions() {
            let highest = self.highest.entry(name.clone()).or_default();
            if version < *highest {
                tears.push(format!("{name} went back from version {highest} to {version}"));
            }
            *highest = version.max(*highest);
        }
        let commits = snapshot.tellers.iter().map(|teller| teller.version).sum();
        self.reads += 1;
        self.advances += usize::from(commits > self.commits);
        (self.is_torn, self.commits, self.transfers) = (!tears.is_empty(), commits, snapshot.transfers());
        self.torn += usize::from(self.is_torn);
        if self.first_tears.is_empty() {
            self.first_tears = tears;
        }
    }
}

/// Reads until it is dropped.
pub struct Reader {
    seen: Arc<Mutex<Seen>>,
    task: JoinHandle<()>,
}

impl Reader {
    /// Waits until the views are up to date, because their first load appears document by document.
    pub fn start(fixture: &Fixture) -> Self {
        ["statements", "tellers", "branches", "bank"].into_iter().for_each(|view| fixture.await_up_to_date(view));
        let (seen, database) = (Arc::new(Mutex::new(Seen::default())), fixture.mongo.database.clone());
        let notes = seen.clone();
        let read = async move {
            loop {
                let snapshot = Snapshot::read(&database).await.unwrap();
                notes.lock().unwrap().note(&snapshot);
                tokio::time::sleep(PAUSE).await;
            }
        };
        let (task,) = block_on(async { (tokio::spawn(read),) });
        Self { seen, task }
    }

    #[track_caller]
    pub fn seen(&self) -> Seen {
        assert!(!self.task.is_finished(), "the reader has failed");
        self.seen.lock().unwrap().clone()
    }

    /// Fails if any read so far was torn.
    #[track_caller]
    pub fn seen_whole(&self) -> Seen {
        let seen = self.seen();
        assert!(
            seen.torn == 0,
            "{} of {} reads were torn, the first so: {:#?}",
            seen.torn,
            seen.reads,
            seen.first_tears
        );
        seen
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.task.abort();
    }
}
