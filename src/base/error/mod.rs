//! The one error type. Every error carries a code from the catalogue, and the code decides what the service does.
//!
//! Messages name places (a column, an index, an offset) and never quote row contents or secrets. A row's
//! key goes only into `detail`.

mod codes;
mod fault;
pub mod manual;

use std::fmt;

pub use codes::*;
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
    /// Work goes on, but the views that are affected are not up to date.
    Doubt,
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
    /// Whether it is about data that is probably wrong, and not an error.
    pub fn is_warning(&self) -> bool {
        self.id.starts_with("FD_RTVU_W")
    }

    /// An error about one row. `message` is given the row's key with a space in front, or nothing.
    pub fn about(&'static self, key: impl fmt::Display, message: impl Fn(&str) -> String) -> Error {
        Error { code: self, message: message(""), detail: Some(message(&format!(" {key}"))) }
    }

    pub fn error(&'static self, message: impl fmt::Display) -> Error {
        Error { code: self, message: message.to_string(), detail: None }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Error {
    pub code: &'static Code,
    pub message: String,
    /// The message with the key of the row that it is about. For logs and commands: never for the HTTP port or for
    /// Kubernetes, which need no login to the data.
    pub detail: Option<String>,
}

impl Error {
    pub fn is(&self, code: &Code) -> bool {
        self.code.id == code.id
    }

    /// Puts the place where the error happened in front of its message.
    pub fn within(self, place: impl fmt::Display) -> Self {
        let placed = |message| format!("{place}: {message}");
        Self { code: self.code, message: placed(self.message), detail: self.detail.map(placed) }
    }

    pub fn in_full(&self) -> &str {
        self.detail.as_ref().unwrap_or(&self.message)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.code.id, self.in_full())
    }
}

impl std::error::Error for Error {}
