//! Builds one object of a view document, field by field: the document itself, or an embedded element. A dotted name
//! that the view defines is nested: `address.city` becomes `{"address": {"city": …}}`.

use std::collections::HashSet;

use bson::{RawBson, RawBsonRef, RawDocument, RawDocumentBuf};

use crate::base::value::{field, fields, put, with_capacity};
use crate::pipeline::paths::META;

/// Up to this many fields, `has` scans them.
const FEW_FIELDS: usize = 32;

#[derive(Default)]
pub struct Object<'a> {
    flat: RawDocumentBuf,
    /// How many fields `push` has added to `flat`.
    count: usize,
    /// The names in `flat`, once `has` has been asked about a wide object.
    names: Option<HashSet<String>>,
    /// The fields with dotted names. `finish` groups them into objects.
    nested: Vec<(&'a str, RawBson)>,
    /// Only in the root: columns named `_id` or `_meta`. The document uses those names, so they go in `_meta.columns`.
    reserved: Option<RawDocumentBuf>,
}

impl<'a> Object<'a> {
    pub fn root(id: RawBson) -> Self {
        Self { flat: bson::rawdoc! {"_id": id}, reserved: Some(RawDocumentBuf::new()), ..Self::default() }
    }

    /// An embedded element, with room for this many bytes.
    pub fn element(bytes: usize) -> Self {
        Self { flat: with_capacity(bytes), ..Self::default() }
    }

    /// Adds a field under its column's name. A dot in that name does not nest.
    pub fn column(&mut self, name: &str, value: RawBsonRef<'_>) {
        match &mut self.reserved {
            Some(reserved) if name == "_id" || name == META => {
                if field(reserved, name).is_none() {
                    put(reserved, name, value);
                }
            }
            _ => self.push(name, value),
        }
    }

    /// Adds a field under a name that the view defines. Dots in that name nest.
    pub fn named(&mut self, name: &'a str, value: RawBsonRef<'_>) {
        if name.contains('.') { self.nested.push((name, value.into())) } else { self.push(name, value) }
    }

    fn push(&mut self, name: &str, value: RawBsonRef<'_>) {
        put(&mut self.flat, name, value);
        self.count += 1;
        if let Some(names) = &mut self.names {
            names.insert(name.to_owned());
        }
    }

    pub fn has(&mut self, name: &str) -> bool {
        if self.count <= FEW_FIELDS {
            return field(&self.flat, name).is_some();
        }
        let names = || fields(&self.flat).map(|(name, _)| name.as_str().to_owned()).collect();
        self.names.get_or_insert_with(names).contains(name)
    }

    pub fn bytes(&self) -> usize {
        self.flat.as_bytes().len()
    }

    /// Returns the object, and the columns in `reserved`.
    pub fn finish(mut self) -> (RawDocumentBuf, RawDocumentBuf) {
        let mut nested = self.nested;
        while let Some((outer, _)) = nested.first().and_then(|(name, _)| name.split_once('.')) {
            let inside = |name: &'a str| name.strip_prefix(outer)?.strip_prefix('.');
            let mut inner = Self::default();
            for (name, value) in nested.extract_if(.., |(name, _)| inside(name).is_some()) {
                inner.named(inside(name).unwrap_or(name), value.as_raw_bson_ref());
            }
            put(&mut self.flat, outer, RawBsonRef::Document(&inner.finish().0));
        }
        (self.flat, self.reserved.unwrap_or_default())
    }
}

/// A copy of an object without the fields at these dotted paths. A path through an array applies to each item.
pub fn without(object: &RawDocument, paths: &[&str]) -> RawDocumentBuf {
    fn within(value: RawBsonRef<'_>, paths: &[&str]) -> RawBson {
        match value {
            RawBsonRef::Document(inner) if !paths.is_empty() => without(inner, paths).into(),
            RawBsonRef::Array(items) if !paths.is_empty() => {
                RawBson::Array(items.into_iter().flatten().map(|item| within(item, paths)).collect())
            }
            _ => value.into(),
        }
    }
    let inside =
        |name: &str| Vec::from_iter(paths.iter().filter_map(|path| path.strip_prefix(name)?.strip_prefix('.')));
    let kept = fields(object).filter(|(name, _)| !paths.contains(&name.as_str()));
    kept.map(|(name, value)| (name, within(value, &inside(name.as_str())))).collect()
}
