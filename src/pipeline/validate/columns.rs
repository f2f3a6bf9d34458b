//! Checks the column names that a pipeline uses. A name can be checked for existence only if its projection lists
//! `columns`. Otherwise the service checks the name when rows arrive.

use std::collections::HashSet;

use crate::pipeline::problem::{Place, Problems, nearest};
use crate::pipeline::spec::Projection;

#[derive(Default)]
pub struct Columns<'a> {
    projection: &'a str,
    /// `None` if the columns are unknown.
    all: Option<Vec<String>>,
    omitted: Vec<&'a String>,
}

impl<'a> Columns<'a> {
    /// The columns that a projection stores, including the computed ones.
    pub fn of(projection: Option<&'a Projection>) -> Self {
        let Some(projection) = projection else { return Self::default() };
        let (stores, computed) = (projection.stored(), &projection.computed);
        let stored =
            |listed: &Vec<String>| listed.iter().filter(|name| stores(name)).chain(computed.keys()).cloned().collect();
        let omitted = projection.omit.iter().filter(|name| !computed.contains_key(*name)).collect();
        Self { projection: &projection.name, all: projection.columns.as_ref().map(stored), omitted }
    }

    /// The source columns in a projection's `columns`, and `more`.
    pub fn of_source(projection: &'a Projection, more: impl IntoIterator<Item = &'a str>) -> Self {
        let mut all = projection.columns.clone();
        if let Some(all) = &mut all {
            all.extend(more.into_iter().map(str::to_owned));
        }
        Self { projection: &projection.name, all, omitted: Vec::new() }
    }

    pub fn all(&self) -> Option<&[String]> {
        self.all.as_deref()
    }

    pub fn one(&self, name: &str, place: &Place, problems: &mut Problems) {
        let projection = self.projection;
        if name.is_empty() || name.contains('\0') {
            problems.add(place, "a name cannot be empty or hold NUL");
        } else if name.starts_with('\u{a0}') || name.ends_with('\u{a0}') {
            // Text pasted from a web page can have no-break spaces, and YAML reads them as part of the name.
            problems.add(place, format_args!("{name:?} starts or ends with a no-break space; use a plain one"));
        } else if self.omitted.iter().any(|omitted| *omitted == name) {
            let fix = "use a column of its `computed` instead, or remove the name from its `omit`";
            problems.add(place, format_args!("the projection {projection:?} omits {name:?}; {fix}"));
        } else if let Some(columns) = self.all().filter(|_| !problems.is_full())
            && !columns.iter().any(|column| column == name)
        {
            let near = nearest(name, &columns.iter().map(String::as_str).collect::<Vec<_>>());
            let advice = near.map_or("add it there".to_owned(), |near| format!("did you mean {near:?}?"));
            problems.add(place, format_args!("{name:?} is not among the `columns` of {projection:?}; {advice}"));
        }
    }

    pub fn list<'n>(&self, names: impl Iterator<Item = &'n str>, place: &Place, problems: &mut Problems) {
        let mut seen = HashSet::new();
        for (index, name) in names.enumerate() {
            if seen.insert(name) {
                self.one(name, &place.item(index), problems);
            } else {
                problems.add(&place.item(index), format_args!("{name:?} is listed twice; remove one"));
            }
        }
    }
}
