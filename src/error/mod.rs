//! The one error type. Every error carries a code from the catalogue, and the code decides what the service does.
//!
//! Messages name places (a column, an index, an offset) and never quote row contents or secrets.

mod catalogue;
mod fault;
pub mod manual;

use std::fmt;

pub use catalogue::*;
pub use fault::{Attempt, Duplicate, Fault};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What the service does about an error.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    /// Nothing can work until a person changes something.
    Exit,
    /// Something is away. Try again without limit.
    Wait,
    /// A processing error: pause the topic or crash, as configured.
    Halt,
    /// Worth knowing, and already dealt with.
    Warn,
}

/// An entry of the catalogue. An `id` never changes meaning.
#[derive(Debug, PartialEq, Eq)]
pub struct Code {
    pub id: &'static str,
    pub action: Action,
    pub title: &'static str,
    /// What happened, for `explain` and the manual.
    pub meaning: &'static str,
    /// What to do, in a sentence or two. It goes into the log line.
    pub hint: &'static str,
}

impl Code {
    pub fn error(&'static self, message: impl fmt::Display) -> Error {
        Error { code: self, message: message.to_string() }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error {
    pub code: &'static Code,
    pub message: String,
}

impl Error {
    pub fn is(&self, code: &Code) -> bool {
        self.code.id == code.id
    }

    /// Puts the place where the error happened in front of its message.
    pub fn within(self, place: impl fmt::Display) -> Self {
        self.code.error(format_args!("{place}: {}", self.message))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.code.id, self.message)
    }
}

impl std::error::Error for Error {}
