//! Checks the column names that a pipeline uses. A name can be checked for existence only if its projection lists
//! `columns`. Otherwise the service checks the name when rows arrive.

use std::collections::HashSet;

use crate::pipeline::problem::{Place, Problems, nearest};
use crate::pipeline::spec::Projection;

/// A projection's name and its `columns`, or `None` if the columns are unknown.
pub struct Columns<'a>(Option<(&'a str, &'a [String])>);

impl<'a> Columns<'a> {
    pub fn of(projection: Option<&'a Projection>) -> Self {
        Self(projection.and_then(|projection| Some((&*projection.name, projection.columns.as_deref()?))))
    }

    pub fn all(&self) -> Option<&'a [String]> {
        self.0.map(|(_, columns)| columns)
    }

    pub fn one(&self, name: &str, place: &Place, problems: &mut Problems) {
        if name.is_empty() || name.contains('\0') {
            problems.add(place, "a name cannot be empty or hold NUL");
        } else if name.starts_with('\u{a0}') || name.ends_with('\u{a0}') {
            // Text pasted from a web page can have no-break spaces, and YAML reads them as part of the name.
            problems.add(place, format_args!("{name:?} starts or ends with a no-break space; use a plain one"));
        } else if let Some((projection, columns)) = self.0.filter(|_| !problems.is_full())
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
