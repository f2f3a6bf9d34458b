//! The crate's error type. Every error has a code from `codes`, and the code's `Action` decides what the service does.
//! `fault` has the routine failures of a batch, and `manual` formats the codes for users.
//!
//! A message says where the error is (a column, an index, an offset) and never quotes row data or secrets. A row's key
//! goes only into `detail`.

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
    /// Exit the process. Nothing can work until a person changes something.
    Exit,
    /// Retry indefinitely, for example while a server is unreachable.
    Wait,
    /// Halt: pause the topic or exit, as `PAUSE_TOPIC_CONSUMPTION_ON_ERROR` says.
    Halt,
    /// Continue, but mark the affected views as not up to date.
    NotUpToDate,
    /// Report the problem and continue.
    Warn,
}

/// An error code and its documentation. An `id` never changes meaning.
#[derive(Debug, PartialEq, Eq)]
pub struct Code {
    pub id: &'static str,
    pub action: Action,
    pub title: &'static str,
    /// What happened, for `explain` and the manual.
    pub meaning: &'static str,
    /// What to do, in a few sentences. The hint goes into the log line.
    pub hint: &'static str,
}

impl Code {
    /// Whether this is a `W` code, which warns about data that is probably wrong.
    pub fn is_warning(&self) -> bool {
        self.id.starts_with("FD_RTVU_W")
    }

    /// An error about one row. `message` is called twice: with "" for the message, and with " KEY" for `detail`.
    pub fn for_row(&'static self, key: impl fmt::Display, message: impl Fn(&str) -> String) -> Error {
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
    /// The message with the row's key added. For logs and commands only: people without access to the data can read the
    /// HTTP port and the Kubernetes resource.
    pub detail: Option<String>,
}

impl Error {
    pub fn is(&self, code: &Code) -> bool {
        self.code.id == code.id
    }

    /// Prefixes the message with where the error happened, as in "pipeline.yaml: ...".
    pub fn within(self, place: impl fmt::Display) -> Self {
        let placed = |message| format!("{place}: {message}");
        Self { code: self.code, message: placed(self.message), detail: self.detail.map(placed) }
    }

    pub fn detailed(&self) -> &str {
        self.detail.as_ref().unwrap_or(&self.message)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.code.id, self.detailed())
    }
}

impl std::error::Error for Error {}
