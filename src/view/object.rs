//! One object of a document, while it is being put together.

use bson::{RawBson, RawBsonRef, RawDocument, RawDocumentBuf};

use crate::base::value::{field, put};
use crate::pipeline::paths::META;

#[derive(Default)]
pub struct Object<'a> {
    flat: RawDocumentBuf,
    /// By dotted name. They are grouped at the end.
    nested: Vec<(&'a str, RawBson)>,
    /// Of the root: its columns that are named like the document's own fields.
    aside: Option<RawDocumentBuf>,
}

impl<'a> Object<'a> {
    pub fn root(id: RawBson) -> Self {
        Self { flat: bson::rawdoc! {"_id": id}, nested: Vec::new(), aside: Some(RawDocumentBuf::new()) }
    }

    /// Under a column's own name, in which a dot is just a character.
    pub fn column(&mut self, name: &str, value: RawBsonRef<'_>) {
        match &mut self.aside {
            Some(aside) if name == "_id" || name == META => {
                if field(aside, name).is_none() {
                    put(aside, name, value);
                }
            }
            _ => put(&mut self.flat, name, value),
        }
    }

    /// Under a name that the view gives.
    pub fn named(&mut self, name: &'a str, value: RawBsonRef<'_>) {
        if name.contains('.') { self.nested.push((name, value.into())) } else { put(&mut self.flat, name, value) }
    }

    pub fn has(&self, name: &str) -> bool {
        field(&self.flat, name).is_some()
    }

    pub fn bytes(&self) -> usize {
        self.flat.as_bytes().len()
    }

    /// The object, and what was set aside.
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
        (self.flat, self.aside.unwrap_or_default())
    }
}

/// A field of a finished object, by its own name or a dotted one.
pub fn pick<'a>(object: &'a RawDocument, name: &str) -> Option<RawBsonRef<'a>> {
    field(object, name).or_else(|| {
        let (outer, rest) = name.split_once('.')?;
        pick(field(object, outer)?.as_document()?, rest)
    })
}
