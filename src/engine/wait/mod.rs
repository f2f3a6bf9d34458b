//! Read your own writes: waits until a view holds a source transaction, or all that is in Kafka now. It only reads, and
//! needs no worker in its process, so the command `wait` and every replica's `/-/wait` share it.
//!
//! `Waits::wait` queues a waiter. One `watcher` polls the servers for all the waiters together, and is idle without any.
//! It looks transactions up in an `index` of the transaction topic, by their `id`.

mod id;
mod index;
mod watcher;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::base::error::{BAD_REQUEST, Error, Result, WAIT_INTERRUPTED, WAIT_TIMED_OUT};
use crate::engine::monitor::freshness;
use crate::projection::stage::Context;
use id::TransactionId;
use watcher::{Waiter, Watcher};

pub const DEFAULT_TIMEOUT_SECONDS: &str = "30";

#[derive(Debug, Clone)]
pub struct Request {
    pub view: String,
    /// Without one, the wait is for all that is in Kafka now.
    pub transaction: Option<String>,
    /// The transaction's source. Needed only if several of the view's sources have a `transactionTopic`.
    pub source: Option<String>,
    /// The timeout counts from `began`.
    pub began: Instant,
    pub timeout: Duration,
}

/// A transaction of the source with this name, whose transaction topic is this stream.
#[derive(Debug, Clone)]
struct Transaction {
    source: String,
    stream: usize,
    id: TransactionId,
}

#[derive(Debug, PartialEq)]
enum Verdict {
    Holds,
    /// With what is missing.
    NotYet(String),
    Failed(Error),
}

pub struct Waits {
    context: Arc<Context>,
    /// The waiters that the watcher has yet to take.
    arrivals: Mutex<Vec<Waiter>>,
    arrived: Notify,
    ended: CancellationToken,
}

impl fmt::Debug for Waits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Waits").finish_non_exhaustive()
    }
}

/// Reads a timeout in seconds, such as `2.5`.
pub fn timeout(text: &str, most: Duration) -> Result<Duration> {
    let timeout = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    timeout.filter(|timeout| !timeout.is_zero() && *timeout <= most).ok_or_else(|| {
        BAD_REQUEST.error(format_args!("the timeout is a number of seconds, above 0 and at most {}", most.as_secs()))
    })
}

impl Request {
    /// What is waited for, in words.
    pub fn goal(&self) -> String {
        let named = |id: &String| format!("the transaction {}", id.trim());
        self.transaction.as_ref().map_or("all that was in Kafka".to_owned(), named)
    }

    fn transaction(&self, context: &Context, view: usize) -> Result<Option<Transaction>> {
        let Some(id) = self.transaction.as_deref().map(TransactionId::parse).transpose()? else {
            return self.source.as_ref().map_or(Ok(None), |_| Err(BAD_REQUEST.error("a source needs a transaction")));
        };
        let sources = freshness::transactional_sources(context, view);
        let (name, names) = (&self.view, sources.iter().map(|(_, source)| source).join(", "));
        let is_meant = |(_, source): &&(usize, &str)| self.source.as_ref().is_none_or(|named| named == source);
        let problem = match (sources.iter().filter(is_meant).exactly_one(), &self.source) {
            (Ok(&(stream, source)), _) => return Ok(Some(Transaction { source: source.to_owned(), stream, id })),
            _ if sources.is_empty() => {
                format!("no source of {name} has a transactionTopic; wait without a transaction")
            }
            (_, Some(named)) => format!("{name} shows no transactions of a source {named:?}, only of: {names}"),
            (_, None) => format!("{name} shows the transactions of several sources; name one of: {names}"),
        };
        Err(BAD_REQUEST.error(problem))
    }
}

impl Waits {
    /// Starts the watcher, which runs until `stop` is cancelled.
    pub fn start(context: Arc<Context>, stop: &CancellationToken) -> Arc<Self> {
        let ended = stop.child_token();
        let waits =
            Arc::new(Self { context, arrivals: Mutex::default(), arrived: Notify::new(), ended: ended.clone() });
        let watcher = Watcher::new(waits.clone());
        tokio::spawn(async move {
            let _even_after_a_panic = ended.drop_guard_ref();
            ended.run_until_cancelled(watcher.run()).await
        });
        waits
    }

    /// Returns once the view holds what is asked for. Dropping the future ends the wait.
    pub async fn wait(&self, request: &Request) -> Result<()> {
        let view = self.context.pipeline.declared_view(&request.view)?;
        let transaction = request.transaction(&self.context, view)?;
        let (sender, mut verdict) = watch::channel(Verdict::NotYet("MongoDB and Kafka have yet to answer".to_owned()));
        {
            let mut arrivals = self.arrivals.lock();
            // While a server keeps the watcher waiting, nothing else removes those who have left.
            arrivals.retain(Waiter::is_waiting);
            arrivals.push(Waiter::new(view, transaction, sender));
        }
        self.arrived.notify_one();
        let decided = verdict.wait_for(|verdict| !matches!(verdict, Verdict::NotYet(_)));
        let _ = tokio::time::timeout_at(request.began + request.timeout, self.ended.run_until_cancelled(decided)).await;
        match &*verdict.borrow() {
            Verdict::Holds => Ok(()),
            Verdict::Failed(error) => Err(error.clone()),
            Verdict::NotYet(_) if self.ended.is_cancelled() => {
                Err(WAIT_INTERRUPTED.error("the replica is stopping, or changing to another version of the pipeline"))
            }
            Verdict::NotYet(why) => {
                let (view, goal, seconds) = (&request.view, request.goal(), request.timeout.as_secs_f64());
                Err(WAIT_TIMED_OUT.error(format_args!("after {seconds} s, {view} is not known to hold {goal}: {why}")))
            }
        }
    }
}
