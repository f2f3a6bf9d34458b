//! Collects what tells apart two source rows that have the same projection key: the other columns of the record's key,
//! the router's table identifier, and the row's values before the change. Also reads a key update's headers.

use bson::RawDocumentBuf;

use super::row::Record;
use super::source::hash;
use super::wire::{self, Image, Json, Object, Part, Payload};
use super::{Change, Kind, Source, Unchanged};
use crate::base::value::{Key, Lookup, fields, put, trimmed};
use crate::pipeline::spec::{Encoding, Target};

/// Debezium's topic router adds this column to a record's key. It holds the table's original topic.
pub const SHARD_COLUMN: &str = "__dbz__physicalTableIdentifier";

/// The values that a row had before a change. Some connectors make them up.
#[derive(Debug, Clone, PartialEq)]
pub struct Before {
    pub columns: RawDocumentBuf,
    /// Whether `columns` has only what changed, so the other columns equal the new row's. If false, they are unknown.
    pub is_difference: bool,
}

impl Before {
    /// If `columns` has only what changed, fills in the other columns from the change.
    pub fn whole(mut self, change: &Kind) -> Self {
        let after = change.stated().filter(|_| self.is_difference).unwrap_or_default();
        let own = Lookup::fields(&self.columns);
        for (name, value) in Vec::from_iter(fields(&after).filter(|(name, _)| !own.has(name.as_str()))) {
            self.columns.append(name, value);
        }
        Self { is_difference: false, ..self }
    }
}

impl Kind {
    /// The columns whose values the change carries.
    pub fn stated(&self) -> Option<RawDocumentBuf> {
        let Self::Upsert { columns, unchanged } = self else { return None };
        let left_out = Lookup::names(if let Unchanged::Named(names) = unchanged { &names[..] } else { &[] });
        Some(trimmed(fields(columns).filter(|(name, _)| !left_out.has(name.as_str())).collect()))
    }
}

/// A value's text, without JSON's quotes and escapes.
fn spelling(raw: &str) -> std::borrow::Cow<'_, str> {
    if let Ok(Json::Text(text)) = Json::of(raw) { text } else { raw.into() }
}

impl Record<'_> {
    /// The members of the record's key that the projection's key lacks.
    fn extra(&self) -> impl Iterator<Item = (&str, &str)> {
        let columns = &self.projection.key;
        let wider = match &self.key {
            Ok(Payload::Object(key)) if key.members.len() > columns.len() => Some(&key.members),
            _ => None,
        };
        let wider = wider.filter(|members| columns.iter().all(|column| members.has(column)));
        wider.into_iter().flat_map(Object::iter).filter(|(name, _)| !columns.iter().any(|column| column == name))
    }

    /// What a cast drops from the record's key, by column: the leading zero of "01", or a long number's digits.
    fn dropped(&self) -> impl Iterator<Item = (&str, &str)> {
        let members = if let Ok(Payload::Object(key)) = &self.key { Some(&key.members) } else { None };
        let cast = self.projection.key.iter().filter_map(|name| Some((name, self.projection.types.get(name)?)));
        cast.filter_map(move |(name, cast)| {
            let (raw, name) = (members?.raw(name)?, name.as_str());
            match (cast.target, raw.strip_prefix('"')) {
                (Target::Double, _) if raw.bytes().filter(u8::is_ascii_digit).count() > 15 => Some((name, raw)),
                (Target::Int | Target::Long | Target::Double | Target::Decimal(None), Some(text)) => {
                    Some((name, &text[..text.len() - text.trim_start_matches(['0', '+', ' ']).len()]))
                }
                _ => None,
            }
        })
    }

    /// The record's change to the row with this key.
    pub fn change(&self, key: Key, event: Option<i64>, kind: Kind) -> Change {
        let mut extra: Vec<_> = self.extra().chain(self.dropped()).collect();
        extra.sort_unstable();
        let (shard, columns): (Vec<_>, Vec<_>) = extra.iter().partition(|(name, _)| *name == SHARD_COLUMN);
        let values = |members: &[(&str, &str)]| hash(members.iter().map(|(_, raw)| Some(spelling(raw))));
        let names = hash(columns.iter().map(|(name, _)| Some((*name).into())));
        let rest = names.zip(values(&columns)).map(|(names, values)| Source::join(names, values));
        let source = Source { rest, shard: values(&shard), operation: None, ..self.source };
        let extra = extra.into_iter().map(|(name, _)| name.to_owned()).collect();
        Change { event, operation: self.source.operation, extra, ..Change::new(key, source, kind) }
    }

    /// The row's other key, from a key update's header. It equals `own` if only an extra column of the key has changed.
    /// An unreadable header is not an error here: the record halts later if it needs a value from under that key.
    pub fn other_key(&self, header: &str, own: &Key) -> Option<Key> {
        let mut other = self.header(header)?;
        // The topic router adds its column to the record's key but not to the header.
        if let Ok(Payload::Object(key)) = &self.key
            && let Some(shard) = key.members.raw(SHARD_COLUMN)
        {
            other.members.insert_if_absent(SHARD_COLUMN, shard);
        }
        // A decimal is a number in a header, but base64 in a key with no schema. Ignore a header that differs so.
        let is_text = |value: bson::RawBsonRef<'_>| value.as_str().is_some();
        self.key_in(&other).ok()?.filter(|key| key.values().map(is_text).eq(own.values().map(is_text)))
    }

    /// For a key update that keeps the projection's key: whether only the spelling changed, as from 1.0 to 1.00.
    pub fn is_respelled(&self, header: &str) -> bool {
        let (Some(other), Ok(Payload::Object(key))) = (self.header(header), &self.key) else { return true };
        let other = other.members.lookup();
        let differs = |(name, own): (&str, &str)| other.get(name).is_some_and(|raw| spelling(raw) != spelling(own));
        key.members.iter().any(differs) && !self.extra().any(differs)
    }

    fn header(&self, name: &str) -> Option<Image<'_>> {
        let (_, bytes) = self.headers.iter().rfind(|(header, _)| header == name)?;
        match wire::unpack_json(Part::Key, Encoding::Json, bytes, &mut Default::default()) {
            Ok(Payload::Object(image)) => Some(image.renamed(self.projection).unwrap_or(image)),
            _ => None,
        }
    }

    /// Reads the old values: only those that differ from `after`, if both images have the same columns. A value that
    /// cannot be read is left unknown.
    pub fn before(&self, before: &Image<'_>, after: Option<&Image<'_>>) -> Before {
        let names = |image| Object::iter(image).map(|(name, _)| name);
        let after = after.filter(|after| names(&after.members).eq(names(&before.members)));
        let (mut news, mut is_difference) = (after.map(|after| after.members.iter()), after.is_some());
        let (mut columns, is_needed) = (RawDocumentBuf::new(), self.projection.needed());
        for (place, (column, raw)) in before.members.iter().enumerate() {
            let is_same = news.as_mut().and_then(Iterator::next).is_some_and(|(_, new)| new == raw);
            if is_same || self.projection.key.iter().any(|name| name == column) || !is_needed(column) {
                continue;
            }
            let json = Json::of(raw).ok().filter(|json| !self.placeholder.is(json) && !column.contains('\0'));
            match json.and_then(|json| self.value(column, &json, self.type_of(before, column, place)).ok()) {
                Some(value) => put(&mut columns, column, value.as_raw_bson_ref()),
                None => is_difference = false,
            }
        }
        Before { columns: trimmed(columns), is_difference }
    }
}
