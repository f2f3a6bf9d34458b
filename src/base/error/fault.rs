//! Why an attempt at a batch or transaction failed. Most faults are routine and never reach a user.

use super::{Error, INTERNAL};
use crate::base::value::Key;

pub type Attempt<T> = Result<T, Fault>;

#[derive(Debug, Clone, PartialEq)]
pub enum Fault {
    /// Another transaction was in the way. Nothing was written, and the same attempt may work next time.
    Conflict,
    /// Somebody else has written since the attempt read: a checkpoint's token has changed, a document has appeared or
    /// gone, or another producer has taken over the transactional id.
    Fenced,
    /// A topic, a partition or an offset that the attempt relied on is gone, has been replaced or has just been created.
    TopicChanged,
    /// The write was or may have been made, and something failed afterwards. To repeat it blindly could apply it twice.
    Unfinished,
    /// The batch holds a truncate, which must be applied on its own.
    MustGoAlone,
    /// Too large or too slow for one transaction. Half of it may work.
    TooLarge,
    /// A unique index refused a write.
    Duplicate(Duplicate),
    /// One record cannot be applied until others are. It is not yet known to be an error.
    NotYet,
    Failed(Error),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Duplicate {
    /// The index's fields.
    pub paths: Vec<String>,
    /// The contested values, by which their holder is found. Row content: never logged.
    pub values: Option<Key>,
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Fault {
    /// Whether nothing is wrong but the attempt's picture of the stored state, so that one that reads again may work.
    pub fn is_retryable(&self) -> bool {
        matches!(self, Self::Conflict | Self::Fenced | Self::TopicChanged | Self::Unfinished)
    }

    /// For callers that have dealt with every routine fault that their operation can meet.
    pub fn into_error(self) -> Error {
        match self {
            Self::Failed(error) => error,
            Self::Duplicate(duplicate) => INTERNAL.error(format_args!("unexpected duplicate in {:?}", duplicate.paths)),
            routine => INTERNAL.error(format_args!("unexpected fault: {routine:?}")),
        }
    }
}
