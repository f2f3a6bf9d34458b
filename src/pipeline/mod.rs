//! The pipeline: the file as users write it (`spec`), and the join trees that the stages work from (`plan`).

mod cast;
pub mod indexes;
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
pub use node::{Node, Placement};
pub use output::Aggregate;
pub use plan::{Pipeline, TIMESTAMPS, View};
pub use problem::{Place, nearest, suggestion};
pub use spec::Projection;
pub use yaml::{Node as YamlNode, documents as yaml_documents};

pub mod expression;
#[cfg(test)]
mod tests;
