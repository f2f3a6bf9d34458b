//! Keeps totals without recounting. `pipeline::parts` says what a tally is, and `store::formats::totals` what it stores.
//!
//! `member` makes a row's member document, as `assemble` makes any other view's. `adjust` writes members and their
//! totals in one transaction. Each adjustment is the difference between one stored member and its successor, so
//! replays, crashes and moves cannot count a row twice. `read` merges a group's totals for the view that shows them.

mod adjust;
pub mod member;
mod read;

pub use adjust::{adjust, recount};
pub use read::read;
