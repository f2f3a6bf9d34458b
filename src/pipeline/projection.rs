//! Queries on a projection's settings: which columns it stores, which it names, and what their former names are.

use super::spec::{Cast, Format, Projection, direction};
use crate::base::value::Lookup;

impl Projection {
    /// Whether rows may differ in their columns and column types. The key `_id` implies that the source is MongoDB.
    pub fn is_schemaless(&self) -> bool {
        matches!(self.format, Format::Basic | Format::Db2) || self.key == ["_id"]
    }

    /// Whether rows keep a source column's value. A computed column takes the place of a source column of its name.
    pub fn stores(&self, column: &str) -> bool {
        self.columns.as_ref().is_none_or(|columns| columns.iter().any(|name| name == column)) && !self.drops(column)
    }

    fn drops(&self, column: &str) -> bool {
        self.computed.contains_key(column) || self.omit.iter().any(|name| name == column)
    }

    /// Like `stores`, for testing all the columns of a row.
    pub fn stored(&self) -> impl Fn(&str) -> bool {
        let listed = self.columns.as_ref().map(Lookup::names);
        move |column| listed.as_ref().is_none_or(|listed| listed.has(column)) && !self.drops(column)
    }

    /// The source columns that the computed columns read. A name may come twice.
    pub fn inputs(&self) -> impl Iterator<Item = &str> {
        self.computed.values().flat_map(|formula| formula.inputs())
    }

    /// Tests whether a source column's value is needed, to be stored or to compute a column.
    pub fn needed(&self) -> impl Fn(&str) -> bool {
        let (stores, inputs) = (self.stored(), Lookup::names(self.inputs()));
        move |column| stores(column) || inputs.has(column)
    }

    /// The source columns that must be in nothing that the service stores: those in `omit`, and those that a computed
    /// column masks, as in `email: sha256(email)`.
    pub fn withheld(&self) -> impl Iterator<Item = &str> {
        self.omit.iter().map(String::as_str).chain(self.inputs().filter(|name| self.computed.contains_key(*name)))
    }

    pub fn withholds(&self) -> bool {
        self.withheld().next().is_some()
    }

    /// A hash of what decides a computed column's value: its expression, and the casts of its inputs.
    pub fn fingerprint(&self, column: &str) -> Option<i32> {
        let (formula, mut hasher) = (self.computed.get(column)?, crc32fast::Hasher::new());
        hasher.update(formula.text.as_bytes());
        for (name, cast) in formula.inputs().filter_map(|name| self.types.get_key_value(name)) {
            hasher.update(format!("\0{name}\0{}", Cast { or_null: false, ..*cast }).as_bytes());
        }
        Some(hasher.finalize().cast_signed())
    }

    /// The source columns that the settings rely on, as (setting, column). Key columns are not listed for `key` or
    /// `columns`, because a record that lacks one fails with its own error. An omitted column may be dropped from its
    /// table, so it is listed only if a computed column reads it.
    pub fn named_columns(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let listed =
            self.columns.iter().flatten().filter(|name| !self.key.contains(name)).map(|name| ("columns", name));
        let cast = self.types.keys().map(|name| ("types", name));
        let aliased = self.aliases.keys().map(|name| ("aliases", name));
        let timed = self.event_time.iter().flat_map(|time| &time.column).map(|name| ("eventTime", name));
        let indexed = self.indexes.iter().flat_map(|index| &index.columns).map(|term| ("indexes", direction(term).0));
        let named = listed.chain(cast).chain(aliased).chain(timed).map(|(setting, name)| (setting, name.as_str()));
        named.chain(indexed).filter(|(_, name)| !self.drops(name)).chain(self.inputs().map(|name| ("computed", name)))
    }

    /// Each alias, as (current name, former name).
    pub fn former_names(&self) -> impl Iterator<Item = (&String, &String)> {
        self.aliases.iter().flat_map(|(name, old_names)| old_names.iter().map(move |former| (name, former)))
    }

    /// The present name for each former one.
    pub fn current_names(&self) -> Lookup<'_, &str> {
        self.former_names().map(|(name, former)| (former.as_str(), name.as_str())).collect()
    }

    pub fn current_name<'a>(&'a self, name: &'a str) -> &'a str {
        self.former_names().find(|(_, former)| *former == name).map_or(name, |(present, _)| present)
    }

    /// A copy of these settings in which each column has the name that the aliases of `later` give it.
    pub fn renamed(&self, later: &Self) -> Self {
        let (mut settings, present) = (self.clone(), |name: &String| later.current_name(name).to_owned());
        let timed = settings.event_time.iter_mut().flat_map(|time| &mut time.column);
        settings
            .columns
            .iter_mut()
            .flatten()
            .chain(timed)
            .chain(&mut settings.omit)
            .for_each(|name| *name = present(name));
        settings.types = self.types.iter().map(|(name, cast)| (present(name), *cast)).collect();
        settings.aliases = self.aliases.iter().map(|(name, old_names)| (present(name), old_names.clone())).collect();
        settings
    }
}
