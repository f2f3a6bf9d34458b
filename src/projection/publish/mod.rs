//! Events out: `pr-update` for a projection's rows, and `sv-update` for a view's documents.
//!
//! An event is stored in the transaction of the write that it tells of, so no crash can part them. One replica then
//! sends the stored events in order, and removes them.

mod event;
mod json;

pub use event::Events;
