//! The service's settings, read once from the environment.

mod env;

pub use env::Env;
