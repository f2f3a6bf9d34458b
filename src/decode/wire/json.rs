//! Parses JSON one level at a time, without copying. Numbers stay text, so no digit is lost before their type is known.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::fmt;

use itertools::Itertools;
use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::Result;
use serde_json::value::RawValue;

use crate::base::value::Lookup;

/// The most entries in an array or object. More would not fit in BSON, and listing them takes many times their size.
const MAX_ENTRIES: usize = 2_000_000;

fn check_count<E: Error>(entries: usize) -> std::result::Result<(), E> {
    if entries > MAX_ENTRIES { Err(E::custom(format_args!("over {MAX_ENTRIES} entries"))) } else { Ok(()) }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Json<'a> {
    Null,
    Bool(bool),
    Number(&'a str),
    Text(Cow<'a, str>),
    /// An array or an object is kept as well-formed JSON text, to be parsed when needed.
    Array(&'a str),
    Object(&'a str),
}

impl<'a> Json<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        Self::of(serde_json::from_str::<&RawValue>(text)?.get())
    }

    /// Reads a well-formed member or item. Fails only on a string whose escapes are not valid Unicode.
    pub fn of(raw: &'a str) -> Result<Self> {
        Ok(match raw.as_bytes() {
            [b'n', ..] => Self::Null,
            [b't', ..] => Self::Bool(true),
            [b'f', ..] => Self::Bool(false),
            [b'[', ..] => Self::Array(raw),
            [b'{', ..] => Self::Object(raw),
            [b'"', inside @ .., b'"'] if !inside.contains(&b'\\') => Self::Text(raw[1..raw.len() - 1].into()),
            [b'"', ..] => Self::Text(Cow::Owned(serde_json::from_str(raw)?)),
            _ => Self::Number(raw),
        })
    }

    pub fn items(array: &'a str) -> Result<Vec<Self>> {
        let mut items = Vec::new();
        Self::each_item(array, |item| {
            items.push(item);
            Ok(())
        })
        .map(|()| items)
    }

    /// Calls `each` with an array's items until it fails, without listing them.
    pub fn each_item<E: From<serde_json::Error>>(
        array: &'a str,
        mut each: impl FnMut(Self) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        struct Items<F>(F);

        impl<'de, E, F: FnMut(&'de str) -> std::result::Result<(), E>> Visitor<'de> for Items<F> {
            type Value = std::result::Result<(), E>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an array")
            }

            fn visit_seq<A: SeqAccess<'de>>(mut self, mut array: A) -> std::result::Result<Self::Value, A::Error> {
                let (mut count, mut outcome) = (0, Ok(()));
                while let Some(item) = array.next_element::<&RawValue>()? {
                    count += 1;
                    check_count(count)?;
                    outcome = outcome.and_then(|()| self.0(item.get()));
                }
                Ok(outcome)
            }
        }

        serde_json::Deserializer::from_str(array).deserialize_seq(Items(|raw| each(Self::of(raw)?)))?
    }

    pub fn into_text(self) -> Option<Cow<'a, str>> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    /// A whole number, bare or in quotes.
    pub fn integer(&self) -> Option<i64> {
        match self {
            Self::Number(digits) => digits.parse().ok(),
            Self::Text(digits) => digits.parse().ok(),
            _ => None,
        }
    }

    /// What to call this value in an error message, which must not quote data.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Bool(_) => "a boolean",
            Self::Number(_) => "a number",
            Self::Text(_) => "text",
            Self::Array(_) => "an array",
            Self::Object(_) => "an object",
        }
    }
}

/// An object's members in order, each name once.
#[derive(Debug, Default)]
pub struct Object<'a> {
    members: Vec<(Cow<'a, str>, &'a str)>,
    /// Whether a name came twice. The last value was kept, as PostgreSQL does in a JSON column.
    pub has_duplicates: bool,
}

impl<'a> Object<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        serde_json::from_str(text)
    }

    pub fn len(&self) -> usize {
        self.members.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &'a str)> {
        self.members.iter().map(|(name, raw)| (name.as_ref(), *raw))
    }

    pub fn raw(&self, name: &str) -> Option<&'a str> {
        self.members.iter().find(|member| member.0 == name).map(|member| member.1)
    }

    /// For finding many members. `raw` scans them all.
    pub fn lookup(&self) -> Lookup<'_, &'a str> {
        self.iter().collect()
    }

    pub fn has(&self, name: &str) -> bool {
        self.raw(name).is_some()
    }

    pub fn get(&self, name: &str) -> Option<Json<'a>> {
        Json::of(self.raw(name)?).ok()
    }

    pub fn text(&self, name: &str) -> Option<Cow<'a, str>> {
        self.get(name)?.into_text()
    }

    pub fn object(&self, name: &str) -> Option<Self> {
        Self::parse(self.raw(name).filter(|raw| raw.starts_with('{'))?).ok()
    }

    /// Adds a member unless there is one of that name.
    pub fn insert_if_absent(&mut self, name: &str, raw: &'a str) {
        if !self.has(name) {
            self.members.push((name.to_owned().into(), raw));
        }
    }

    /// Like `insert_if_absent`, for many members.
    pub fn extend_if_absent<'n>(&mut self, members: impl IntoIterator<Item = (&'n str, &'a str)>) {
        let mut members = members.into_iter().peekable();
        if members.peek().is_none() {
            return;
        }
        let (own, mut added) = (self.lookup(), HashSet::new());
        let absent = members.filter(|(name, _)| !own.has(name) && added.insert(*name));
        let absent = Vec::from_iter(absent.map(|(name, raw)| (name.to_owned().into(), raw)));
        self.members.extend(absent);
    }

    /// A copy in which members have the names that `new` gives them. No member may have such a name already.
    pub fn renamed<'n>(&self, new: impl Fn(&str) -> Option<&'n str>) -> Self {
        let name = |old: &Cow<'a, str>| new(old).map_or_else(|| old.clone(), |new| new.to_owned().into());
        Self { members: self.members.iter().map(|(old, raw)| (name(old), *raw)).collect(), ..*self }
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&str) -> bool) {
        self.members.retain(|(name, _)| keep(name));
    }

    fn from_members(members: Vec<(Cow<'a, str>, &'a str)>) -> Self {
        // For the few members of most objects, comparing each pair is quicker than sorting.
        let distinct = |(at, member): (usize, &(Cow<'a, str>, _))| members[..at].iter().all(|m| m.0 != member.0);
        let is_distinct = match members.len() {
            ..=64 => members.iter().enumerate().all(distinct),
            _ => members.iter().map(|member| &member.0).sorted_unstable().tuple_windows().all(|(a, b)| a != b),
        };
        if is_distinct {
            return Self { members, has_duplicates: false };
        }
        let mut object = Self::default();
        let mut places = HashMap::with_capacity(members.len());
        for (name, raw) in members {
            let place = *places.entry(name.clone()).or_insert(object.len());
            match object.members.get_mut(place) {
                Some(earlier) => (earlier.1, object.has_duplicates) = (raw, true),
                None => object.members.push((name, raw)),
            }
        }
        object
    }
}

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        #[derive(serde::Deserialize)]
        struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

        struct Members;

        impl<'de> Visitor<'de> for Members {
            type Value = Object<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> std::result::Result<Object<'de>, A::Error> {
                let mut members = Vec::with_capacity(16);
                while let Some((Name(name), value)) = map.next_entry::<Name, &RawValue>()? {
                    members.push((name, value.get()));
                    check_count(members.len())?;
                }
                Ok(Object::from_members(members))
            }
        }

        deserializer.deserialize_map(Members)
    }
}
