//! The process's own time of day, for what it merely records. Freshness goes by the store's clock instead.
//! The simulation puts its own time in the place of both.

use bson::DateTime;

#[cfg(test)]
thread_local! {
    /// When set, the time of day is the time that tokio's clock has run since this instant.
    pub static EPOCH: std::cell::Cell<Option<tokio::time::Instant>> = const { std::cell::Cell::new(None) };
    /// By how many milliseconds the replicas' clocks are ahead.
    pub static SKEW: std::cell::Cell<i64> = const { std::cell::Cell::new(0) };
}

pub fn now() -> DateTime {
    #[cfg(test)]
    return DateTime::from_millis(exact().timestamp_millis() + SKEW.get());
    #[cfg(not(test))]
    exact()
}

/// The clock of the store in memory.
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
