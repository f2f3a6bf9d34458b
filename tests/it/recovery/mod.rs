//! What goes wrong and how the service recovers: bad records, outages, crashes, lost data and upgrades.

mod completeness;
mod faults;
pub mod halts;
mod outages;
mod skips;
mod stalls;
mod start_offsets;
mod upgrade;
