//! Carries a Fast Data configuration over.

pub fn warn_of_variables(_env: &crate::settings::Env) {}
