//! The time of day, for everything that the stages and the monitor store. The simulation puts its own in its place.

use bson::DateTime;

#[cfg(test)]
thread_local! {
    /// When set, the time of day is the time that tokio's clock has run since this instant.
    pub static EPOCH: std::cell::Cell<Option<tokio::time::Instant>> = const { std::cell::Cell::new(None) };
}

pub fn now() -> DateTime {
    #[cfg(test)]
    if let Some(epoch) = EPOCH.get() {
        return DateTime::from_millis(epoch.elapsed().as_millis() as i64);
    }
    DateTime::now()
}
