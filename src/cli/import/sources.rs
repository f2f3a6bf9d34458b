//! The imported projections and views, looked up by the names that Fast Data's files use for them and their fields.

use std::collections::BTreeMap;

use super::cel::Kind;
use super::located::At;
use crate::cli::draft::{Draft, Subject};
use crate::pipeline::spec::{Deletes, Format};
use crate::pipeline::{Projection, suggestion};

pub const STATE: &str = "__STATE__";
/// A placeholder for a key that the files do not give. No row has this column, so no row is stored under a wrong key.
const UNKNOWN_KEY: &str = "FILL_IN_THE_KEY";
/// What Fast Data adds to each record of a projection, besides its state.
pub const METADATA: [&str; 7] = [
    "_id",
    "createdAt",
    "updatedAt",
    "timestamp",
    "__internal__kafkaInfo",
    "__internal__counter",
    "__internal__counterType",
];

#[derive(Clone)]
pub struct Column {
    /// The column's name in the source table. The projection keeps this name, not the `targetField`.
    pub name: String,
    pub kind: Kind,
}

#[derive(Default)]
pub struct Source {
    /// Fast Data's name for the projection. `projection.name` is the name of its collection.
    pub name: String,
    pub projection: Projection,
    /// By `targetField`. None if no file declares the projection.
    pub fields: Option<BTreeMap<String, Column>>,
    /// Whether this is an imported view. Only the `name` and the `key` of its `projection` then apply.
    pub is_view: bool,
    /// Whether this is a view that maps its own `__STATE__`.
    pub maps_state: bool,
}

impl Source {
    pub fn is_called(&self, name: &str) -> bool {
        self.name == name || self.projection.name == name
    }

    /// Replaces a guessed key with the placeholder if several rows turn out to share all of its columns.
    pub fn drop_key_if_shared(&mut self, is_shared: impl Fn(&String) -> bool) {
        if self.fields.is_none() && self.projection.key.iter().all(is_shared) {
            self.projection.key = vec![UNKNOWN_KEY.to_owned()];
        }
    }

    pub fn find(&self, field: &str) -> Option<Column> {
        let untyped = || Column { name: field.to_owned(), kind: Kind::Anything };
        let column = match &self.fields {
            Some(fields) => fields.get(field).cloned(),
            None => (!METADATA.contains(&field) && !field.contains('.')).then(untyped),
        }?;
        let is_single = column.kind == Kind::Anything && self.projection.key.contains(&column.name);
        Some(if is_single { Column { kind: Kind::Unknown, ..column } } else { column })
    }

    pub fn column(&self, field: &str, at: &At<'_>) -> Option<Column> {
        self.find(field).or_else(|| {
            let known: Vec<_> = self.fields.iter().flatten().map(|(name, _)| name.as_str()).collect();
            at.lost(match field {
                _ if METADATA.contains(&field) => format!("projections do not have Fast Data's own field {field}"),
                _ if field.contains('.') => {
                    format!("{field:?} is inside a column, so it needs a `computed` column")
                }
                _ => format!("{} has no field {field:?}; {}", self.name, suggestion(field, &known)),
            })
        })
    }
}

#[derive(Default)]
pub struct Sources {
    pub all: Vec<Source>,
    /// The first `systemOfRecords` in the files, which becomes the pipeline's name.
    pub system: Option<String>,
}

impl Sources {
    pub fn find(&self, name: &str) -> Option<usize> {
        let by_collection = self.all.iter().position(|source| source.projection.name == name);
        by_collection.or_else(|| self.all.iter().position(|source| source.name == name))
    }

    /// The index of the named projection. If no file declares it, adds a guessed one, with `key` unless that is empty.
    pub fn get(&mut self, name: &str, key: Vec<String>, at: &At<'_>) -> usize {
        self.find(name).unwrap_or_else(|| {
            let key = if key.is_empty() { vec![UNKNOWN_KEY.to_owned()] } else { key };
            at.lose(format_args!(
                "no Projection Storer configuration declares {name}, so its `topic`, `key` and `format` are guesses \
                 and it has no casts"
            ));
            let (name, format, deletes) = (name.to_owned(), Format::Basic, Deletes::Soft);
            let topic = format!("{name}.ingestion");
            let projection = Projection { name: name.clone(), topic, key, format, deletes, ..Projection::default() };
            self.all.push(Source { name, projection, ..Source::default() });
            self.all.len() - 1
        })
    }

    pub fn add_to(self, draft: &mut Draft) {
        for Source { projection, fields, .. } in self.all.into_iter().filter(|source| !source.is_view) {
            let mut comment = |text| draft.comment(Subject::Collection(projection.name.clone()), text);
            if fields.is_none() {
                comment("Guessed: correct `topic`, `key` and `format`. `viewkeeper init` reads them from the topic.");
            }
            if projection.key == [UNKNOWN_KEY] {
                comment("The conditions do not tell its key. List all of the key's columns: too few would lose rows.");
            }
            if !projection.computed.is_empty() {
                comment("Joins use the `computed` columns. Direct readers of the projection see them too.");
            }
            if projection.publish.is_some() {
                comment("Remove `publish` while Fast Data still writes to that topic.");
            }
            draft.spec.projections.push(projection);
        }
    }
}
