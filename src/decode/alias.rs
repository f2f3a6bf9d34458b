//! Applies a projection's `aliases`: renames a column from its former name to its present one before the row is read.

use std::sync::Arc;

use super::wire::{Image, Object, Type};
use crate::pipeline::Projection;

impl<'a> Image<'a> {
    /// `None` if no name changes. If the image has both names, they are two columns and neither is renamed.
    pub fn renamed(&self, projection: &Projection) -> Option<Self> {
        let mut renames: Vec<(&String, &String)> = Vec::new();
        for (name, former) in projection.former_names() {
            let is_free = !self.members.has(name) && renames.iter().all(|(taken, _)| *taken != name);
            renames.extend((is_free && self.members.has(former)).then_some((name, former)));
        }
        renames.first()?;
        let present =
            |name: &str| renames.iter().find(|(_, former)| *former == name).map_or(name, |(new, _)| new).to_owned();
        let mut members = Object::default();
        members.has_duplicates = self.members.has_duplicates;
        self.members.iter().for_each(|(name, raw)| members.insert_if_absent(&present(name), raw));
        let of = match &self.of {
            Type::Struct(fields) => {
                Type::Struct(Arc::new(fields.iter().map(|(name, of)| (present(name), of.clone())).collect()))
            }
            other => other.clone(),
        };
        Some(Self { members, of })
    }
}
