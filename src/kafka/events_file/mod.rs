//! Events files: recorded Kafka records, one JSON object a line. docs/pipeline.md describes the fields.

mod line;
mod reader;

use crate::kafka::Message;
pub use line::{recognise, to_json};
pub use reader::read;

#[derive(Debug, Clone, PartialEq)]
pub struct Entry {
    /// Where the record starts in the file, from 1.
    pub line: usize,
    pub topic: String,
    pub message: Message,
}

#[cfg(test)]
mod tests;
