//! Moves one topic's records from the spool to Kafka, in batches called rounds.
//!
//! If a crash or a rejection causes records to be re-sent, a key can get `v1, v1, v2`, but never `v1, v2, v1`. So a
//! round has two steps, and the records of each are removed from the spool before the next begins:
//!
//! 1. The *firsts*, one record of each key. They can be re-sent at any time.
//! 2. The *repeats*, the records that follow those. The spool notes them as unconfirmed beforehand, and each carries a
//!    header. If their send is interrupted, the topic is read back, and only the records that it lacks are re-sent.
//!
//! A topic that the gateway may not read gets only firsts.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Gateway;
use super::spool::{Entry, Next, Note, Round, Unconfirmed};
use crate::base::error::{KAFKA_UNREACHABLE, Result};
use crate::base::settings::BatchLimit;
use crate::base::telemetry::{self, KafkaLocation};

const ROUND: BatchLimit = BatchLimit { records: 5_000, bytes: 1 << 20 };
/// The least time between rounds that keep up with the senders. More rounds would only take CPU and disk from them.
const ROUND_EVERY: Duration = Duration::from_millis(10);
const RETRY_AFTER: Duration = Duration::from_secs(1);
const SLOW: Duration = Duration::from_secs(30);
/// On a repeat: the id of its send, and its sequence number.
const SEND_HEADER: &str = "viewkeeper.send";

pub async fn run(gateway: Arc<Gateway>, topic: String) {
    let Gateway { spool, topics, .. } = &*gateway;
    let mut records = ROUND.records;
    loop {
        spool.await_records(&topic).await;
        if topics.is_absent(&topic) {
            sleep(RETRY_AFTER).await;
            continue;
        }
        let (began, state) = (Instant::now(), spool.state());
        // Kafka applies the topic's `max.message.bytes` to a whole batch.
        let limit = BatchLimit { records, bytes: ROUND.bytes.min(topics.size_limit(&topic)) };
        // A full disk may have no room for the note.
        let with_repeats = topics.may_read(&topic) && state.failure.is_none();
        let outcome = match spool.next(&topic, limit, with_repeats).await {
            Ok(Next::Confirm(send)) => confirm(&gateway, &topic, send).await,
            Ok(Next::Send(round)) if !round.firsts.is_empty() => {
                let size = round.firsts.len() + round.repeats.len();
                let outcome = forward(&gateway, &topic, round).await;
                // Retry one at a time: records before the rejected one get through, and later ones are not re-sent.
                records = if outcome.is_ok() { ROUND.records.min(records * 2) } else { 1 };
                if outcome.is_err() && size > 1 {
                    continue;
                }
                if state.backlogs.get(&topic).is_some_and(|backlog| backlog.records <= size as u64) {
                    sleep_until(began + ROUND_EVERY).await;
                }
                outcome
            }
            // The spool logs its own failures.
            _ => {
                sleep(RETRY_AFTER).await;
                continue;
            }
        };
        if let Err(error) = outcome {
            telemetry::report(&error, KafkaLocation::topic(&topic));
            if !error.is(KAFKA_UNREACHABLE) {
                topics.set_rejection(&topic, Some(error));
            }
            sleep(RETRY_AFTER).await;
        }
    }
}

async fn forward(gateway: &Gateway, topic: &str, Round { firsts, repeats }: Round) -> Result<()> {
    // Both steps use one producer. A broker checks for gaps only in the records of a producer that it knows.
    let sender = if repeats.is_empty() { gateway.kafka.plain() } else { gateway.kafka.gapless() }?;
    let (numbers, messages): (Vec<_>, Vec<_>) =
        firsts.into_iter().map(|(number, entry)| (number, (None, entry.into_message()))).unzip();
    let places = patiently(gateway, topic, sender.send(topic, &messages)).await?;
    if repeats.is_empty() {
        remove(gateway, topic, &numbers, Note::Keep).await;
        return Ok(());
    }

    let mut send = Unconfirmed { id: fastrand::u64(..), partitions: BTreeMap::new() };
    let prefix = header_prefix(&send);
    let label = |(number, entry, first): (u64, Entry, usize)| {
        let ((partition, offset), mut message) = (places[first], entry.into_message());
        send.partitions.entry(partition).or_insert((offset + 1, Vec::new())).1.push(number);
        message.headers.push((SEND_HEADER.to_owned(), format!("{prefix}{number}").into()));
        (number, (Some(partition), message))
    };
    let (repeated, messages): (Vec<_>, Vec<_>) = repeats.into_iter().map(label).unzip();
    if remove(gateway, topic, &numbers, Note::Set(send)).await {
        patiently(gateway, topic, sender.send(topic, &messages)).await?;
        remove(gateway, topic, &repeated, Note::Clear).await;
    }
    Ok(())
}

fn header_prefix(send: &Unconfirmed) -> String {
    format!("{:016x}-", send.id)
}

/// Removes the records that an interrupted send wrote. A partition that has one of them has had all the earlier ones,
/// even if compaction has since deleted those.
async fn confirm(gateway: &Gateway, topic: &str, send: Unconfirmed) -> Result<()> {
    let mut written = Vec::new();
    for (&partition, (from, numbers)) in &send.partitions {
        let last = gateway.kafka.last_header(topic, (partition, *from), SEND_HEADER, header_prefix(&send)).await?;
        let last: Option<u64> = last.and_then(|number| number.parse().ok());
        written.extend(numbers.iter().take_while(|&&number| Some(number) <= last));
    }
    written.sort_unstable();
    tracing::info!(topic, records = written.len(), "found the records of an interrupted send in the topic");
    remove(gateway, topic, &written, Note::Clear).await;
    Ok(())
}

/// Takes records that Kafka has out of the spool, however long that takes. Returns whether the note is sure to have
/// changed as well.
async fn remove(gateway: &Gateway, topic: &str, numbers: &[u64], note: Note) -> bool {
    gateway.topics.set_rejection(topic, None);
    gateway.counters.forwarded(topic, numbers.len());
    let clears = matches!(note, Note::Clear);
    if gateway.spool.remove(topic, numbers, note).await.is_ok() {
        return true;
    }
    // Scattered records need more free pages than a full disk may have, so go one unbroken run at a time.
    let mut runs = numbers.chunk_by(|number, next| number + 1 == *next).peekable();
    while let Some(run) = runs.next() {
        let is_last = runs.peek().is_none();
        let note = || if clears && is_last { Note::Clear } else { Note::Keep };
        while gateway.spool.remove(topic, run, note()).await.is_err() {
            sleep(RETRY_AFTER).await;
        }
    }
    false
}

/// Never abandons a slow send, because its records could then reach Kafka after later ones.
async fn patiently<T>(gateway: &Gateway, topic: &str, sending: impl Future<Output = T>) -> T {
    let mut sending = pin!(sending);
    loop {
        match timeout(SLOW, &mut sending).await {
            Ok(outcome) => return outcome,
            Err(_) if gateway.topics.kafka_is_up() => {
                let why = "records are not being acknowledged; check the topic's leaders and in-sync replicas";
                telemetry::report(&KAFKA_UNREACHABLE.error(why), KafkaLocation::topic(topic));
            }
            Err(_) => {}
        }
    }
}
