//! Retries a MongoDB operation that lost a race with another writer.

use std::time::Duration;

use crate::base::error::{Attempt, Fault, MONGODB_UNREACHABLE};

/// Paces the attempts of an operation that races with others for the same documents.
#[derive(Default)]
pub struct Contention {
    attempts: u64,
}

impl Contention {
    /// Waits and returns `Ok` if the fault is a lost race that is worth another attempt.
    pub async fn absorb(&mut self, fault: Fault) -> Attempt<()> {
        if !matches!(fault, Fault::Conflict | Fault::Stale) {
            return Err(fault);
        }
        self.attempts += 1;
        // Long enough in all for the transaction of a killed process to expire.
        if self.attempts > 1_500 {
            return Err(MONGODB_UNREACHABLE.error("other writers kept getting in the way").into());
        }
        tokio::time::sleep(Duration::from_millis(fastrand::u64(1..=(self.attempts * 5).min(150)))).await;
        Ok(())
    }
}

/// Repeats an attempt until it has not lost a race. A macro, because the attempt borrows its session anew each time.
macro_rules! contend {
    ($attempt:expr) => {{
        let mut contention = $crate::store::contention::Contention::default();
        loop {
            match $attempt.await {
                Ok(value) => break Ok(value),
                Err(fault) => {
                    if let Err(fault) = contention.absorb(fault).await {
                        break Err(fault);
                    }
                }
            }
        }
    }};
}
pub(crate) use contend;
