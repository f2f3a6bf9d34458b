//! What to do about a failed job. Does no I/O.
//!
//! A batch that fails is halved until the failing record is alone. If offset 7 of 0 to 9 fails, then 0 to 6 are applied
//! and the partition halts at 7.

use std::time::Duration;

use tokio::time::Instant;

use crate::base::error::{Action, Error, Fault, MONGODB_ERROR, MONGODB_SILENT, NO_PROGRESS, REGISTRY_UNREACHABLE};
use crate::projection::stage::PartitionBatch;

/// How long an error that MongoDB is not known to recover from is retried.
pub const ERROR_PATIENCE: Duration = Duration::from_secs(15);
/// The same for conflicts and missed deadlines. A killed process's transaction can cause conflicts for 90 seconds.
const CONFLICT_PATIENCE: Duration = Duration::from_secs(150);
/// Fewer failures than this are not a pattern, however long they took.
const MIN_FAILURES: u32 = 5;
/// How soon a record that waits for other records, or for the schema registry, is retried.
const RETRY_DELAY: Duration = Duration::from_millis(500);

/// What a partition's recent failures have shown. It outlasts a restart of the partition.
#[derive(Debug, Default)]
pub struct Trouble {
    /// The records below each of these offsets have failed together. The lowest offset is last.
    bounds: Vec<i64>,
    pub has_page_failed: bool,
    /// When the failures with no known cause began, and how many there have been since the last success.
    streak: Option<(Instant, u32)>,
}

#[derive(Debug, PartialEq)]
pub enum Remedy {
    /// Try the same work again.
    Repeat,
    /// Try the work again in a job of its own, and then half of it.
    Split,
    /// Try again later. The error, if any, is to be reported.
    Wait(Duration, Option<Error>),
    /// Take the partition over again.
    Restart,
    Halt(Error),
    /// Drop every connection and claim. If the error is no outage, the service exits.
    Reconnect(Error),
}

/// Whether less work, or another way of doing it, might succeed where the same again would not.
pub fn is_about_the_work(fault: &Fault) -> bool {
    match fault {
        Fault::Failed(error) => {
            error.code.action == Action::Halt || error.is(MONGODB_ERROR) || error.is(MONGODB_SILENT)
        }
        fault => !fault.is_retryable(),
    }
}

impl Trouble {
    /// The offset below which the next batch must stay, if that batch is a retry.
    pub fn bound(&self) -> Option<i64> {
        self.bounds.last().copied()
    }

    /// Whether the work has failed more than once with no known cause, so that less of it might succeed.
    pub fn is_stubborn(&self) -> bool {
        self.streak.is_some_and(|(_, failures)| failures > 1)
    }

    pub fn retry_below(&mut self, offset: i64) {
        if self.bound().is_none_or(|bound| offset < bound) {
            self.bounds.push(offset);
        }
    }

    pub fn split(&mut self, part: &PartitionBatch) {
        let middle = part.records.get(part.records.len() / 2).filter(|_| part.is_retry && part.records.len() > 1);
        match part.is_background {
            true => self.has_page_failed = true,
            false => self.retry_below(middle.map_or(part.next, |record| record.offset)),
        }
    }

    pub fn succeeded(&mut self, part: &PartitionBatch) {
        self.streak = None;
        if part.is_background {
            self.has_page_failed = false;
        } else {
            let position = part.checkpoint.position;
            self.bounds.retain(|bound| *bound > position && position < part.end);
        }
    }

    /// Counts a failure whose cause is not known. Gives the error to halt with, once retrying has proved useless.
    fn count(&mut self, part: &PartitionBatch, patience: Duration, what: &str) -> Option<Remedy> {
        let (since, failures) = self.streak.get_or_insert((Instant::now(), 0));
        *failures += 1;
        let is_hopeless = part.is_indivisible() && *failures >= MIN_FAILURES && since.elapsed() >= patience;
        let seconds = since.elapsed().as_secs();
        is_hopeless.then(|| Remedy::Halt(NO_PROGRESS.error(format_args!("for {seconds} seconds, {what}"))))
    }

    /// `was_alone` means that the job ran as the sole owner's, which may have lost only that standing.
    pub fn remedy(&mut self, fault: Fault, part: &PartitionBatch, was_alone: bool) -> Remedy {
        match fault {
            Fault::Conflict | Fault::Fenced if was_alone => Remedy::Repeat,
            fault if fault.is_retryable() => {
                let what = format!("each attempt has lost to another writer ({fault:?})");
                self.count(part, CONFLICT_PATIENCE, &what).unwrap_or(Remedy::Restart)
            }
            Fault::Failed(error) if error.is(MONGODB_ERROR) => {
                self.count(part, ERROR_PATIENCE, &error.message).unwrap_or(Remedy::Restart)
            }
            Fault::Failed(error) if error.is(MONGODB_SILENT) => {
                self.count(part, CONFLICT_PATIENCE, &error.message).unwrap_or(Remedy::Reconnect(error))
            }
            Fault::Failed(error) if error.is(REGISTRY_UNREACHABLE) && part.is_retry => {
                Remedy::Wait(RETRY_DELAY, Some(error))
            }
            Fault::Failed(error) if error.code.action != Action::Halt && !error.is(REGISTRY_UNREACHABLE) => {
                self.streak = None;
                Remedy::Reconnect(error)
            }
            _ if !part.is_indivisible() => Remedy::Split,
            Fault::RetryLater => {
                self.streak = None;
                Remedy::Wait(RETRY_DELAY, None)
            }
            fault => Remedy::Halt(fault.into_error()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::error::MONGODB_UNREACHABLE;

    /// After how many seconds of one failure a second a single record halts.
    async fn halts_after(fault: impl Fn(u64) -> Fault) -> Option<u64> {
        let (mut trouble, part) = (Trouble::default(), PartitionBatch { is_retry: true, ..PartitionBatch::default() });
        for second in 0..1_000 {
            if let Remedy::Halt(error) = trouble.remedy(fault(second), &part, false) {
                assert!(error.is(NO_PROGRESS), "{error}");
                return Some(second);
            }
            tokio::time::advance(Duration::from_secs(1)).await;
        }
        None
    }

    #[tokio::test(start_paused = true)]
    async fn only_retries_that_mongodb_answers_end_in_a_halt() {
        let outage = || Fault::from(MONGODB_UNREACHABLE.error("down"));
        assert_eq!(halts_after(|_| MONGODB_ERROR.error("error 987").into()).await, Some(15));
        assert_eq!(halts_after(|_| Fault::Conflict).await, Some(150));
        assert_eq!(halts_after(|_| MONGODB_SILENT.error("no answer").into()).await, Some(150));
        assert_eq!(halts_after(|_| outage()).await, None);
        assert_eq!(halts_after(|second| if second % 100 == 0 { outage() } else { Fault::Conflict }).await, None);
        assert_eq!(halts_after(|_| Fault::RetryLater).await, None);
    }
}
