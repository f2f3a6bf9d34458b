//! Retries a MongoDB operation that lost a race with another writer.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};

/// The delays between attempts. They total about two minutes, enough for a killed process's transaction to expire.
pub fn delays() -> impl Iterator<Item = Duration> {
    let delays = ExponentialBuilder::new().with_min_delay(Duration::from_millis(2));
    delays.with_max_delay(Duration::from_millis(50)).with_jitter().with_max_times(1_500).build()
}

/// Awaits the expression again after each retryable fault, and reports an outage if the delays run out. This is a macro
/// because each attempt borrows the session mutably, which the closure of `backon`'s `retry` cannot do.
macro_rules! retry_on_conflict {
    ($attempt:expr) => {{
        let mut delays = $crate::store::retry::delays();
        loop {
            match ($attempt.await, delays.next()) {
                (Err(fault), Some(delay)) if fault.is_retryable() => tokio::time::sleep(delay).await,
                (Err(fault), None) if fault.is_retryable() => {
                    let outage =
                        $crate::base::error::MONGODB_UNREACHABLE.error("other writers kept getting in the way");
                    break Err($crate::base::error::Fault::Failed(outage));
                }
                (outcome, _) => break outcome,
            }
        }
    }};
}
pub(crate) use retry_on_conflict;
