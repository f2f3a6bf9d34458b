//! Why an attempt at a batch or transaction failed. Most faults are routine and never reach a user.

use super::{Error, INTERNAL};
use crate::base::value::Key;

pub type Attempt<T> = Result<T, Fault>;

#[derive(Debug, Clone, PartialEq)]
pub enum Fault {
    /// Another transaction was in the way. Nothing was written, and the same attempt may work next time.
    Conflict,
    /// What the attempt relied on has changed: a token, a topic, an offset. Start again from the checkpoint.
    Stale,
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
    /// For callers that have dealt with every routine fault that their operation can meet.
    pub fn into_error(self) -> Error {
        match self {
            Self::Failed(error) => error,
            Self::Duplicate(duplicate) => INTERNAL.error(format_args!("unexpected duplicate in {:?}", duplicate.paths)),
            routine => INTERNAL.error(format_args!("unexpected fault: {routine:?}")),
        }
    }
}
