//! Why an attempt at a batch or transaction failed. Most faults are routine: the worker retries, reads its state again
//! or splits the batch, and the user sees nothing. `Failed` carries an `Error` with a code.

use super::{Error, INTERNAL};
use crate::base::value::Key;

pub type Attempt<T> = Result<T, Fault>;

#[derive(Debug, Clone, PartialEq)]
pub enum Fault {
    /// The transaction conflicted with another. Nothing was written, and the same attempt may succeed next time.
    Conflict,
    /// Another writer has acted since the attempt read its state: a checkpoint's token changed, a document was created
    /// or deleted, or another producer took over the transactional id.
    Fenced,
    /// A topic, partition or offset that the attempt relied on was deleted, replaced or only just created.
    TopicChanged,
    /// The write was or may have been made, and then something failed. A blind retry could apply the write twice.
    Unfinished,
    /// The batch has a record that would hold up the others: a truncate, or one that waits for the schema registry.
    NeedsOwnBatch,
    /// The batch is too large or too slow for one transaction. Half of the batch may succeed.
    TooLarge,
    /// A unique index rejected a write.
    Duplicate(Duplicate),
    /// A record cannot be applied until other records are. It is retried later, and is not yet known to be an error.
    RetryLater,
    Failed(Error),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Duplicate {
    /// The index's fields.
    pub paths: Vec<String>,
    /// The duplicate values, used to find the document that already has them. They are row data, so never log them.
    pub values: Option<Key>,
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Fault {
    /// Whether the attempt only had an outdated picture of the stored state, so that a retry that reads again may work.
    pub fn is_retryable(&self) -> bool {
        matches!(self, Self::Conflict | Self::Fenced | Self::TopicChanged | Self::Unfinished)
    }

    /// For callers that have already handled every routine fault they expect. Any other becomes an internal error.
    pub fn into_error(self) -> Error {
        match self {
            Self::Failed(error) => error,
            Self::Duplicate(duplicate) => INTERNAL.error(format_args!("unexpected duplicate in {:?}", duplicate.paths)),
            routine => INTERNAL.error(format_args!("unexpected fault: {routine:?}")),
        }
    }
}
