//! How far a topic's partitions have been read, which tells whether a change may have unread changes before it.

use std::cmp::Ordering;

use super::across_partitions;
use crate::store::formats::row::Version;

/// The last record read from each partition that has more. Records are compared in the source's order where they have
/// positions, since Kafka's timestamps claim too much after the producer's clock has been set back.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Frontier(
    /// `None` if nothing is known of some partition.
    Option<Vec<Version>>,
);

impl Frontier {
    /// No partition has unread records.
    pub const END: Self = Self(Some(Vec::new()));

    /// Whether every change before `change` has been read.
    pub fn has_reached(&self, change: &Version) -> bool {
        self.is_everywhere(change, Ordering::is_le)
    }

    /// Whether every change up to and including `change` has been read.
    pub fn has_passed(&self, change: &Version) -> bool {
        self.is_everywhere(change, Ordering::is_lt)
    }

    fn is_everywhere(&self, change: &Version, holds: fn(Ordering) -> bool) -> bool {
        self.0.as_ref().is_some_and(|all| all.iter().all(|last| holds(across_partitions(change, last))))
    }
}

impl FromIterator<Option<Version>> for Frontier {
    fn from_iter<T: IntoIterator<Item = Option<Version>>>(last_records: T) -> Self {
        Self(last_records.into_iter().collect())
    }
}
