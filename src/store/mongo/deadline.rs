//! Gives each call to MongoDB a deadline. The driver has none, so a connection that has gone silent would block its
//! caller for good. The driver closes the connection of a call that is given up.

use std::future::IntoFuture;
use std::time::Duration;

use mongodb::error::{Error as DriverError, Result};

/// Half of the time that MongoDB allows a whole transaction.
pub const DEADLINE: Duration = Duration::from_secs(30);

struct Silence;

/// The call's session must not be used again if the deadline passes.
pub async fn in_time<T>(call: impl IntoFuture<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(DEADLINE, call).await.unwrap_or_else(|_| Err(DriverError::custom(Silence)))
}

pub fn has_passed(error: &DriverError) -> bool {
    error.get_custom::<Silence>().is_some()
}
