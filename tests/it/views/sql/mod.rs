//! Compares every document of a view with PostgreSQL's answer to the equivalent query: for random pipelines, and for
//! the cookbook's.

mod cookbook;
mod draw;
mod field;
mod random;
mod shop;
mod source;
mod terms;
