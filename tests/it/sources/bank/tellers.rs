//! The bank's tables and its workload, in SQL that both PostgreSQL and MySQL run.
//!
//! Each teller is one session. All tellers move money between the shared accounts, and each also has a till: an account
//! that only it uses, so that it can give the till a new key. Every statement finds its row by key, and a transaction
//! locks the shared accounts in order, so the sessions never deadlock.

use std::collections::BTreeMap;

use fastrand::Rng;

pub const TELLERS: i64 = 3;
const SHARED: i64 = 20;
pub const ACCOUNTS: i64 = SHARED + TELLERS;
pub const OPENING_BALANCE: i64 = 1_000;
const BRANCHES: i64 = 4;
/// A teller with more transfers than this undoes some, so that reading the views stays quick.
const MAX_TRANSFERS: usize = 40;

/// An account keeps its `holder` when its key changes. A `version` counts the commits that changed its row.
pub fn schema() -> String {
    let account = |id| format!("INSERT INTO account VALUES ({id}, {id}, {}, {OPENING_BALANCE}, 0);\n", id % BRANCHES);
    let teller = |id| format!("INSERT INTO teller VALUES ({id}, 0, 0);\n");
    let tables = "
CREATE TABLE account (id int PRIMARY KEY, holder int, branch int, balance int, version int);
CREATE TABLE entry (id int PRIMARY KEY, account_id int, transfer_id int, amount int);
CREATE TABLE transfer (id int PRIMARY KEY, teller_id int, amount int);
CREATE TABLE teller (id int PRIMARY KEY, transfer_count int, version int);
CREATE TABLE memo (id int PRIMARY KEY, body json);
";
    tables.to_owned() + &String::from_iter((0..ACCOUNTS).map(account).chain((0..TELLERS).map(teller)))
}

#[derive(Clone)]
struct Transfer {
    id: i64,
    /// The id of each entry, the holder of its account, and its amount.
    entries: [(i64, i64, i64); 2],
}

#[derive(Clone)]
pub struct Teller {
    id: i64,
    till: i64,
    last_id: i64,
    transfers: Vec<Transfer>,
    /// How many of its transactions were committed.
    pub version: i64,
}

/// A transaction that is being written.
#[derive(Default)]
struct Draft {
    statements: Vec<String>,
    /// What each holder gains.
    gains: BTreeMap<i64, i64>,
}

impl Teller {
    pub fn new(id: i64) -> Self {
        Self { id, till: SHARED + id, last_id: (id + 1) * 10_000_000, transfers: Vec::new(), version: 0 }
    }

    fn new_id(&mut self) -> i64 {
        self.last_id += 1;
        self.last_id
    }

    fn account(&self, holder: i64) -> i64 {
        if holder < SHARED { holder } else { self.till }
    }

    fn transfer(&mut self, random: &mut Rng, draft: &mut Draft) {
        let (id, amount) = (self.new_id(), random.i64(1..100));
        let from = if random.u8(..4) == 0 { SHARED } else { random.i64(0..SHARED) };
        let to = (from + random.i64(1..=SHARED)) % (SHARED + 1);
        let entries = [(self.new_id(), from, -amount), (self.new_id(), to, amount)];
        draft.statements.push(format!("INSERT INTO transfer VALUES ({id}, {}, {amount})", self.id));
        for (entry, holder, amount) in entries {
            let account = self.account(holder);
            draft.statements.push(format!("INSERT INTO entry VALUES ({entry}, {account}, {id}, {amount})"));
            *draft.gains.entry(holder).or_default() += amount;
        }
        self.transfers.push(Transfer { id, entries });
    }

    fn undo(&mut self, random: &mut Rng, draft: &mut Draft) {
        let Transfer { id, entries } = self.transfers.swap_remove(random.usize(..self.transfers.len()));
        draft.statements.push(format!("DELETE FROM transfer WHERE id = {id}"));
        for (entry, holder, amount) in entries {
            draft.statements.push(format!("DELETE FROM entry WHERE id = {entry}"));
            *draft.gains.entry(holder).or_default() -= amount;
        }
    }

    /// A key update, which also moves the till to another group.
    fn renumber_till(&mut self, random: &mut Rng, draft: &mut Draft) {
        let (old, new, branch) = (self.till, self.new_id(), random.i64(0..BRANCHES));
        draft.statements.push(format!("UPDATE account SET id = {new}, branch = {branch} WHERE id = {old}"));
        for (entry, ..) in self.transfers.iter().flat_map(|it| it.entries).filter(|(_, holder, _)| *holder == SHARED) {
            draft.statements.push(format!("UPDATE entry SET account_id = {new} WHERE id = {entry}"));
        }
        draft.gains.entry(SHARED).or_default();
        self.till = new;
    }

    fn memo(&mut self, bytes: usize) -> String {
        format!("INSERT INTO memo VALUES ({}, '\"{}\"')", self.new_id(), "x".repeat(bytes))
    }

    /// The statements of the whole transaction. The last ones change the balances, and then the teller.
    fn finish(&mut self, Draft { mut statements, gains }: Draft) -> Vec<String> {
        statements.extend(gains.into_iter().map(|(holder, gain)| {
            let id = self.account(holder);
            format!("UPDATE account SET balance = balance + {gain}, version = version + 1 WHERE id = {id}")
        }));
        self.version += 1;
        let (id, count, version) = (self.id, self.transfers.len(), self.version);
        statements.push(format!("UPDATE teller SET transfer_count = {count}, version = {version} WHERE id = {id}"));
        statements
    }

    /// A random transaction. Some are rolled back, and some change only `memo`, which no pipeline reads.
    pub fn transaction(&mut self, random: &mut Rng) -> String {
        let (before, mut draft) = (self.clone(), Draft::default());
        match random.u8(..20) {
            0 => return script(&[self.memo(1)], "COMMIT"),
            1..3 => self.renumber_till(random, &mut draft),
            3 => (0..10).for_each(|_| self.transfer(random, &mut draft)),
            4..8 => {
                self.transfer(random, &mut draft);
                draft.statements.push(self.memo(1));
            }
            _ if self.transfers.len() > MAX_TRANSFERS => (0..2).for_each(|_| self.undo(random, &mut draft)),
            _ => self.transfer(random, &mut draft),
        }
        let statements = self.finish(draft);
        if random.u8(..10) > 0 {
            return script(&statements, "COMMIT");
        }
        *self = before;
        script(&statements, "ROLLBACK")
    }

    /// A transfer with a memo of this size between the changes of its two balances. Also gives the transfer's id.
    pub fn transfer_around_memo(&mut self, random: &mut Rng, bytes: usize) -> (String, i64) {
        let mut draft = Draft::default();
        self.transfer(random, &mut draft);
        let mut statements = self.finish(draft);
        statements.insert(statements.len() - 2, self.memo(bytes));
        (script(&statements, "COMMIT"), self.transfers.last().unwrap().id)
    }
}

fn script(statements: &[String], end: &str) -> String {
    format!("BEGIN;\n{};\n{end};\n", statements.join(";\n"))
}
