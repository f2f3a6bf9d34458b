//! From projections to view documents: joins, shaping, loads, freshness and published events.

mod basics;
mod chains;
mod events_out;
mod expressions;
mod freshness;
mod held;
mod large_documents;
mod leaks;
mod limits;
mod live;
mod loads;
mod memory;
mod pipeline_changes;
mod shaping;
mod sql;
mod swap;
mod totals;
mod transactions;
mod unique;
