//! Events files: recorded Kafka records, one JSON object per line. `line` converts one record and `reader` reads a
//! whole file. docs/pipeline.md describes the fields.

mod line;
mod reader;

use crate::kafka::Message;
pub use line::{parse_line, to_json};
pub use reader::read;

#[derive(Debug, Clone, PartialEq)]
pub struct Entry {
    /// The line on which the record starts, counted from 1.
    pub line: usize,
    pub topic: String,
    pub message: Message,
}

#[cfg(test)]
mod tests;
