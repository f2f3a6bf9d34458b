//! The process's wall clock. Freshness does not use it, but MongoDB's clock. The simulation tests replace both clocks
//! with tokio's virtual time.

use bson::DateTime;

#[cfg(test)]
thread_local! {
    /// When set, the wall clock reads the time that has elapsed on tokio's clock since this instant.
    pub static EPOCH: std::cell::Cell<Option<tokio::time::Instant>> = const { std::cell::Cell::new(None) };
    /// How many milliseconds the replicas' clocks are ahead of the in-memory store's clock.
    pub static SKEW: std::cell::Cell<i64> = const { std::cell::Cell::new(0) };
}

pub fn now() -> DateTime {
    #[cfg(test)]
    return DateTime::from_millis(exact().timestamp_millis() + SKEW.get());
    #[cfg(not(test))]
    exact()
}

/// The time without the simulated skew. The in-memory store uses this clock.
pub fn exact() -> DateTime {
    #[cfg(test)]
    if let Some(epoch) = EPOCH.get() {
        return DateTime::from_millis(epoch.elapsed().as_millis() as i64);
    }
    DateTime::now()
}

/// Negative if `to` is the earlier.
pub fn millis_between(from: DateTime, to: DateTime) -> i64 {
    to.timestamp_millis().saturating_sub(from.timestamp_millis())
}
