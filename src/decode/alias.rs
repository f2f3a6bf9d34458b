//! Applies a projection's `aliases`: renames a column from its former name to its present one before the row is read.

use std::collections::HashSet;
use std::sync::Arc;

use super::wire::{Image, Type};
use crate::base::value::Lookup;
use crate::pipeline::Projection;

impl<'a> Image<'a> {
    /// `None` if no name changes. If the image has both names, they are two columns and neither is renamed.
    pub fn renamed(&self, projection: &Projection) -> Option<Self> {
        projection.former_names().next()?;
        let (own, mut taken) = (self.members.lookup(), HashSet::new());
        let renames =
            projection.former_names().filter(|(name, former)| own.has(former) && !own.has(name) && taken.insert(*name));
        let renames: Lookup<'_, &str> = renames.map(|(name, former)| (former.as_str(), name.as_str())).collect();
        if taken.is_empty() {
            return None;
        }
        let members = self.members.renamed(|name| renames.get(name));
        let present = |name: &str| renames.get(name).unwrap_or(name).to_owned();
        let of = match &self.of {
            Type::Struct(fields) => {
                Type::Struct(Arc::new(fields.iter().map(|(name, of)| (present(name), of.clone())).collect()))
            }
            other => other.clone(),
        };
        Some(Self { members, of })
    }
}
