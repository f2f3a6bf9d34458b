//! Sends the events in the outbox to Kafka. Every replica runs a `Sender`, but only the holder of a lease sends.
//!
//! The lease's expiry only keeps replicas from competing. The order of events rests on two fences. Opening the
//! `EventProducer` stops every earlier holder from sending, and writing the lease after that stops them from removing
//! events from the outbox.

use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::base::clock;
use crate::base::error::{ACCESS_DENIED, Action, Attempt, EVENTS_UNSENT, Fault, Result};
use crate::base::telemetry::{self, metrics};
use crate::kafka::EventProducer;
use crate::projection::stage::Context;
use crate::store::formats::outbox::{self, Lease};
use crate::store::{Session, transaction};

const POLL: Duration = Duration::from_millis(50);
const WATCH: Duration = Duration::from_millis(500);
/// How many times per lease duration an idle holder renews its lease.
const RENEWALS: u32 = 4;
const MAX_EVENT_BATCHES: usize = 32;
const MAX_BYTES: usize = 16 * 1024 * 1024;

pub struct Sender {
    context: Arc<Context>,
    /// The lease as last read or written, and when this replica first saw it in that state.
    seen: Option<(Lease, Instant)>,
    /// Whether this replica wrote that lease.
    is_holder: bool,
    event_producer: Option<Box<dyn EventProducer>>,
}

impl Sender {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, seen: None, is_holder: false, event_producer: None }
    }

    /// Runs until `stop`. If the pipeline publishes nothing, runs only until earlier generations' events are sent.
    pub async fn run(mut self, stop: CancellationToken) -> Result<()> {
        let mut wait = Duration::ZERO;
        while stop.run_until_cancelled(sleep(wait)).await.is_some() {
            wait = match self.turn().await {
                Ok(Some(wait)) => wait,
                Ok(None) => break,
                Err(Fault::Failed(error)) if error.code.action == Action::Exit => return Err(error),
                Err(fault) => {
                    self.event_producer = None;
                    if let Fault::Failed(error) = fault {
                        telemetry::report(&error, None);
                    }
                    WATCH
                }
            };
        }
        if let Some((lease, _)) = self.seen.as_ref().filter(|_| self.is_holder)
            && let Ok(mut session) = self.context.deps.store.session().await
        {
            // If this fails, the lease expires.
            let _ = Lease::write(session.as_mut(), self.context.name(), Some(lease), true).await;
        }
        Ok(())
    }

    /// Returns how long to wait before the next turn, or `None` if there will never be work again.
    async fn turn(&mut self) -> Attempt<Option<Duration>> {
        let context = self.context.clone();
        let mut session = context.deps.store.session().await?;
        let (session, name) = (session.as_mut(), context.name());
        let since = outbox::waiting_since(session, name).await?;
        metrics::events_waiting(since.map_or(0, |since| clock::now().timestamp_millis() - since.timestamp_millis()));
        if since.is_none() && !context.pipeline.publishes() {
            return Ok(None);
        }
        if self.event_producer.is_none() && !self.take_over(session).await? {
            return Ok(Some(WATCH));
        }
        if since.is_some() {
            self.send(session).await?;
            return Ok(Some(Duration::ZERO));
        }
        if self.seen.as_ref().is_some_and(|(_, since)| since.elapsed() >= context.deps.tuning.sender_lease / RENEWALS) {
            self.renew(session).await?;
        }
        Ok(Some(POLL))
    }

    async fn take_over(&mut self, session: &mut dyn Session) -> Attempt<bool> {
        let (stored, expiry) =
            (Lease::load(session, self.context.name()).await?, self.context.deps.tuning.sender_lease);
        if stored.as_ref() != self.seen.as_ref().map(|(lease, _)| lease) {
            (self.seen, self.is_holder) = (stored.map(|lease| (lease, Instant::now())), false);
        }
        if !self.is_holder && self.seen.as_ref().is_some_and(|(lease, since)| !lease.free && since.elapsed() < expiry) {
            return Ok(false);
        }
        // Write the lease twice: first to decide which replica continues, and again once the producer is open.
        self.renew(session).await?;
        let event_producer = self.context.deps.broker.event_producer().await?;
        self.renew(session).await?;
        self.event_producer = Some(event_producer);
        Ok(true)
    }

    async fn renew(&mut self, session: &mut dyn Session) -> Attempt<()> {
        let seen = self.seen.as_ref().map(|(lease, _)| lease);
        let lease = Lease::write(session, self.context.name(), seen, false).await?;
        (self.seen, self.is_holder) = (Some((lease, Instant::now())), true);
        Ok(())
    }

    async fn send(&mut self, session: &mut dyn Session) -> Attempt<()> {
        let context = self.context.clone();
        // Read in a transaction: a scan without a snapshot could miss an earlier event and find a later one.
        let mut limit = MAX_EVENT_BATCHES;
        let event_batches = loop {
            match transaction!(session, outbox::oldest(session, context.name(), limit, MAX_BYTES)) {
                Err(Fault::TooLarge) if limit > 1 => limit = 1,
                found => break found?,
            }
        };
        let ids = outbox::ids(&event_batches);
        let topics = event_batches.iter().map(|event_batch| event_batch.topic.clone()).sorted().dedup().collect_vec();
        let existing = context.deps.broker.describe(topics.clone()).await.map_err(|fault| match fault {
            // Not fatal: projections and views need no access to the event topics, and keep running.
            Fault::Failed(error) if error.is(ACCESS_DENIED) => EVENTS_UNSENT.error(error.message).into(),
            other => other,
        })?;
        if let Some(missing) = topics.iter().find(|topic| !existing.contains_key(*topic)) {
            telemetry::report(&EVENTS_UNSENT.error(format_args!("the topic {missing} does not exist")), None);
            sleep(WATCH).await;
            return self.renew(session).await;
        }
        let events = event_batches.into_iter().flat_map(|event_batch| {
            event_batch.events.into_iter().map(move |event| (event_batch.topic.clone(), event.into_message()))
        });
        self.event_producer.as_mut().ok_or(Fault::Fenced)?.send(events.collect()).await?;

        transaction!(session, async {
            self.renew(session).await?;
            outbox::remove(session, ids).await
        })
    }
}
