//! The pipeline file, from YAML text to the join trees that the ingest and build stages use.
//!
//! Read `spec` first: it is the file as users write it. `load` parses the file (`yaml`), checks its keys and types
//! (`shape`) and its rules (`validate`), and resolves it into a `Pipeline` (`plan`) with a `tree` of `Node`s for each
//! `view`. `chain` orders views that read each other, `parts` splits off what keeps their totals, and `origin` traces a
//! field to its column. `indexes` derives the MongoDB indexes, and `expression` compiles and evaluates CEL.

mod cast;
mod chain;
mod formula;
pub mod indexes;
pub mod limits;
mod load;
mod node;
pub mod origin;
mod output;
mod parts;
pub mod paths;
mod plan;
mod problem;
mod projection;
mod reach;
mod shape;
pub mod spec;
mod swap;
pub mod tree;
mod validate;
mod view;
mod yaml;

pub use formula::Formula;
pub use load::{from_spec, load, parse};
pub use node::{Clause, Group, Names, Node, Placement, Table, Term};
pub use output::Aggregate;
pub use parts::Tally;
pub use plan::Pipeline;
use plan::digest;
pub use problem::{Place, nearest, suggestion};
pub use spec::Projection;
pub use swap::STAGED_PREFIX;
pub use view::{PART_PREFIX, TIMESTAMPS, View};
pub use yaml::{Node as YamlNode, documents as yaml_documents};

pub mod expression;
#[cfg(test)]
mod tests;
