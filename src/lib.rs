//! viewkeeper keeps projections and nested views in MongoDB from Kafka change streams.
//!
//! The product is the `viewkeeper` binary. This library offers nothing but its entry point.

mod decode;
mod error;
mod events;
mod pipeline;
mod registry;
mod settings;
mod text;
mod value;

pub fn main() {}
