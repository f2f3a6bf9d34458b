//! Turns a record's bytes into a change to one row. It never guesses: what it cannot read is a coded error.

mod event;

pub use event::{Change, Event, Kind, Message, Unchanged};

use crate::error::{Result, UNKNOWN_SHAPE};
use crate::pipeline::Projection;

/// Each worker has its own clone.
#[derive(Clone, Default)]
pub struct Decoder {}

impl Decoder {
    /// An error whose action is `Wait` says nothing about the record, which is tried again.
    pub async fn decode(&mut self, projection: &Projection, _message: &Message) -> Result<Event> {
        Err(UNKNOWN_SHAPE.error(format_args!("{} has no known format", projection.topic)))
    }
}
