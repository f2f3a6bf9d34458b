//! Tells the liveness probe whether any of the watched tasks is stuck.
//!
//! Every wait in such a task has a deadline, so a healthy task wakes up regularly, even during an outage. A task that
//! has not woken for minutes waits for something that will never come, or computes without end.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// When each watched task last woke up, by a number of its own.
#[derive(Clone, Default)]
pub struct Pulse(Arc<Mutex<BTreeMap<usize, Instant>>>);

struct Watched<'a>(&'a Pulse, usize);

impl Drop for Watched<'_> {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}

impl Pulse {
    pub async fn watch<T>(self, task: impl Future<Output = T>) -> T {
        let watched = {
            let mut all = self.0.lock();
            let number = all.last_key_value().map_or(0, |(last, _)| last + 1);
            all.insert(number, Instant::now());
            Watched(&self, number)
        };
        let mut task = pin!(task);
        std::future::poll_fn(|context| {
            self.0.lock().insert(watched.1, Instant::now());
            task.as_mut().poll(context)
        })
        .await
    }

    /// The longest time for which a task has not woken up.
    pub fn silence(&self) -> Duration {
        self.0.lock().values().map(Instant::elapsed).max().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_busy_task_does_not_hide_a_stuck_one() {
        let pulse = Pulse::default();
        tokio::spawn(pulse.clone().watch(async {
            loop {
                sleep(Duration::from_secs(7)).await;
            }
        }));
        let stuck = tokio::spawn(pulse.clone().watch(std::future::pending::<()>()));
        sleep(Duration::from_secs(100)).await;
        assert_eq!(pulse.silence().as_secs(), 100);
        stuck.abort();
        assert!(stuck.await.is_err());
        assert_eq!(pulse.silence().as_secs(), 2);
    }
}
