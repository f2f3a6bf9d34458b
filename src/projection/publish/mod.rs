//! Outgoing events: `pr-update` for a projection's rows, and `sv-update` for a view's documents.
//!
//! An event is stored in the outbox in the same transaction as its write, so a crash cannot separate them.
//! `engine::publisher`, on one replica, then sends the stored events in order and removes them. `erasure` takes an
//! erased row out of the events that are still stored.

mod erasure;
mod event;
mod json;

pub use erasure::Unsent;
pub use event::Events;
