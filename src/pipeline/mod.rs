//! The pipeline file, from YAML text to the join trees that the ingest and build stages use.
//!
//! Read `spec` first: it is the file as users write it. `load` parses the file (`yaml`), checks its keys and types
//! (`shape`) and its rules (`validate`), and resolves it into a `Pipeline` (`plan`) with a tree of `Node`s for each
//! view. `indexes` derives the MongoDB indexes, and `expression` compiles and evaluates CEL.

mod cast;
pub mod indexes;
pub mod limits;
mod load;
mod node;
mod output;
pub mod paths;
mod plan;
mod problem;
mod projection;
mod shape;
pub mod spec;
mod validate;
mod yaml;

pub use load::{from_spec, load, parse};
pub use node::{Node, Placement, Table};
pub use output::Aggregate;
pub use plan::{Pipeline, TIMESTAMPS, View};
pub use problem::{Place, nearest, suggestion};
pub use spec::Projection;
pub use yaml::{Node as YamlNode, documents as yaml_documents};

pub mod expression;
#[cfg(test)]
mod tests;
