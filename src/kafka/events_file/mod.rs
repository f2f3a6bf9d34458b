//! Events files: recorded Kafka records, one JSON object per line. `reader` finds the objects in a file, `item` tells
//! their kinds apart, and `line` converts a record's content. docs/pipeline.md describes the fields.

mod item;
mod line;
mod reader;

pub use item::{Entry, Item, Schema, incomplete_line, read, record_line};
pub use line::{parse_line, to_json};
pub use reader::objects;

#[cfg(test)]
mod tests;
