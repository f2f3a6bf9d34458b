//! Finds values by name in logarithmic time. Calling `field` or `contains` for each column of a row is quadratic.

use bson::{RawBsonRef, RawDocument};

use super::fields;

/// Up to this many entries, a scan is quicker than sorting them.
const FEW: usize = 32;

/// If a name comes twice, its first value counts.
pub struct Lookup<'a, T = ()>(Vec<(&'a str, T)>);

impl<'a, T> FromIterator<(&'a str, T)> for Lookup<'a, T> {
    fn from_iter<I: IntoIterator<Item = (&'a str, T)>>(entries: I) -> Self {
        let mut entries = Vec::from_iter(entries);
        if entries.len() > FEW {
            entries.sort_by_key(|(name, _)| *name);
        }
        Self(entries)
    }
}

impl<T: Copy> Lookup<'_, T> {
    pub fn get(&self, name: &str) -> Option<T> {
        let found = match self.0.len() {
            ..=FEW => self.0.iter().find(|(known, _)| *known == name),
            _ => self.0.get(self.0.partition_point(|(known, _)| *known < name)).filter(|(known, _)| *known == name),
        };
        found.map(|(_, value)| *value)
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }
}

impl<'a> Lookup<'a> {
    pub fn names<S: AsRef<str> + ?Sized + 'a>(names: impl IntoIterator<Item = &'a S>) -> Self {
        names.into_iter().map(|name| (name.as_ref(), ())).collect()
    }
}

impl<'a> Lookup<'a, RawBsonRef<'a>> {
    pub fn fields(document: &'a RawDocument) -> Self {
        fields(document).map(|(name, value)| (name.as_str(), value)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_value_of_a_name_is_found_among_few_or_many() {
        for count in [0, 1, FEW / 2, FEW / 2 + 1, 1000] {
            let names = Vec::from_iter((0..count).map(|place| format!("c{place}")));
            let lookup: Lookup<'_, usize> = names.iter().chain(&names).map(String::as_str).zip(0..).collect();
            assert!(names.iter().enumerate().all(|(place, name)| lookup.get(name) == Some(place)));
            assert!(!["", "c", "c00", "d"].iter().any(|name| lookup.has(name)));
        }
    }
}
