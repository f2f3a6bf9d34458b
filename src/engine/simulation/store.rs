//! Wraps the in-memory MongoDB so that every call goes through `faults`.

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use bson::{DateTime, RawBson, RawDocumentBuf};
use futures::FutureExt;
use tokio::time::{Instant, sleep, sleep_until};

use super::faults::{Call, outage};
use super::process::Handle;
use super::world::{Server, State};
use crate::base::error::Attempt;
use crate::pipeline::indexes::Index;
use crate::store::memory::MemoryStore;
use crate::store::{Fields, Pages, Query, Session, Store, Visit, Writes};

/// MongoDB aborts a transaction after a minute. Here the limit only needs to be longer than a stall.
const TRANSACTION_LIFETIME: Duration = Duration::from_secs(2);

fn call(name: &'static str, is_work: bool) -> Call {
    Call { server: Server::Store, name, is_work }
}

impl State {
    pub fn expire_transactions(&mut self) {
        for (session, _) in self.transactions.extract_if(.., |_, began| began.elapsed() > TRANSACTION_LIFETIME) {
            self.store.kill_sessions(&session).now_or_never();
        }
    }
}

impl Handle {
    fn store(&self) -> MemoryStore {
        self.world.state().store.clone()
    }
}

#[async_trait]
impl Store for Handle {
    async fn session(&self) -> Attempt<Box<dyn Session>> {
        Ok(Box::new(Remote { handle: self.clone(), session: self.store().session().await?, in_transaction: false }))
    }

    async fn scan(&self, query: Query) -> Attempt<Box<dyn Pages>> {
        let store = self.store();
        let found = self.call(call("scan", true), async { store.scan(query).await?.next().await }).await?;
        Ok(Box::new(Cursor { handle: self.clone(), rest: found.unwrap_or_default() }))
    }

    async fn now(&self) -> Attempt<DateTime> {
        self.call(call("now", false), self.store().now()).await
    }

    async fn identities(&self) -> Attempt<BTreeMap<String, String>> {
        self.call(call("identities", false), self.store().identities()).await
    }

    async fn count(&self, collection: &str) -> Attempt<i64> {
        self.call(call("count", false), self.store().count(collection)).await
    }

    async fn kill_sessions(&self, sessions: &[u8]) -> Attempt<()> {
        self.call(call("kill_sessions", false), self.store().kill_sessions(sessions)).await
    }

    async fn create_indexes(&self, collection: &str, indexes: &[Index]) -> Attempt<usize> {
        self.call(call("create_indexes", false), self.store().create_indexes(collection, indexes)).await
    }

    async fn retain_indexes(&self, collection: &str, indexes: &[Index]) -> Attempt<()> {
        self.call(call("retain_indexes", false), self.store().retain_indexes(collection, indexes)).await
    }

    async fn drop_collection(&self, collection: &str) -> Attempt<()> {
        self.call(call("drop_collection", false), self.store().drop_collection(collection)).await
    }

    async fn rename_collection(&self, from: &str, to: &str, identity: &str) -> Attempt<()> {
        self.call(call("rename_collection", true), self.store().rename_collection(from, to, identity)).await
    }
}

struct Cursor {
    handle: Handle,
    rest: Vec<RawDocumentBuf>,
}

#[async_trait]
impl Pages for Cursor {
    async fn next(&mut self) -> Attempt<Option<Vec<RawDocumentBuf>>> {
        if self.rest.is_empty() {
            return Ok(None);
        }
        let page = self.rest.split_off(fastrand::usize(..self.rest.len()));
        self.handle.call(call("next", true), async { Ok(Some(page)) }).await
    }
}

struct Remote {
    handle: Handle,
    session: Box<dyn Session>,
    in_transaction: bool,
}

impl Remote {
    /// Switches to a new session, and returns the old one with its transaction still open.
    async fn abandon(&mut self) -> Box<dyn Session> {
        std::mem::replace(&mut self.session, self.handle.store().session().await.unwrap())
    }

    async fn leave_open(&mut self) {
        let session = self.abandon().await;
        tokio::spawn(sleep(TRANSACTION_LIFETIME).map(|()| drop(session)));
    }
}

#[async_trait]
impl Session for Remote {
    fn id(&self) -> Vec<u8> {
        self.session.id()
    }

    async fn begin(&mut self) -> Attempt<()> {
        self.handle.before(call("begin", true)).await?;
        self.handle.world.state().transactions.insert(self.id(), Instant::now());
        self.in_transaction = true;
        self.session.begin().await
    }

    async fn commit(&mut self) -> Attempt<()> {
        let call = call("commit", true);
        self.in_transaction = false;
        if let Err(fault) = self.handle.before(call).await {
            self.leave_open().await;
            return Err(fault);
        }
        if let Some(until) = self.handle.late_write_at(call) {
            let (mut session, handle) = (self.abandon().await, self.handle.clone());
            tokio::spawn(async move {
                sleep_until(until).await;
                let _ = session.commit().await;
                handle.world.state().check_writes(handle.id);
            });
            return Err(outage(Server::Store));
        }
        self.handle.world.state().transactions.remove(&self.id());
        let outcome = self.session.commit().await;
        self.handle.after(call, outcome).await
    }

    async fn abort(&mut self) {
        if !std::mem::take(&mut self.in_transaction) {
            return;
        }
        if self.handle.before(call("abort", true)).await.is_err() {
            return self.leave_open().await;
        }
        self.handle.world.state().transactions.remove(&self.id());
        self.session.abort().await;
    }

    async fn find_each(&mut self, query: Query, visit: Visit<'_>) -> Attempt<()> {
        self.handle.call(call("find", self.in_transaction), self.session.find_each(query, visit)).await
    }

    async fn page(
        &mut self,
        collection: &str,
        after: Option<RawBson>,
        limit: usize,
        fields: Fields,
    ) -> Attempt<Vec<RawDocumentBuf>> {
        self.handle.call(call("page", self.in_transaction), self.session.page(collection, after, limit, fields)).await
    }

    async fn write_all(&mut self, all: Vec<(String, Writes)>) -> Attempt<()> {
        self.handle.call(call("write", self.in_transaction), self.session.write_all(all)).await
    }
}
