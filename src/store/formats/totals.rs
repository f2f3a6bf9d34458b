//! The two kinds of document in a tally's collection. They share it, so that neither can be dropped without the other.
//!
//! A `Member` holds one row's groups and values. A `Total` adds up the members of one group that one trigger partition
//! has written since its last backfill began, so no two writers share a total. A reader merges a group's totals.

use std::collections::BTreeSet;

use bson::raw::cstr;
use bson::spec::BinarySubtype;
use bson::{Binary, RawArrayBuf, RawBson, RawBsonRef, RawDocument, RawDocumentBuf, rawdoc};
use sha2::{Digest, Sha256};

use super::{Bytes, FORMAT, check_format};
use crate::base::error::{EXPRESSION_FAILED, Error, INTERNAL, Result};
use crate::base::value::{Key, Rank, field, fields, put};
use crate::pipeline::expression::Sum;
use crate::pipeline::paths::{self, GROUP, META, TOTALS};
use crate::pipeline::{Aggregate, Tally};
use crate::store::Query;

const SUBTYPE: BinarySubtype = BinarySubtype::UserDefined(0xf6);

/// A trigger partition, with its checkpoint's `pass`. A backfill moves each member to the totals of a new pass, and then
/// deletes the other passes' totals. So it mends totals that were damaged, and readers see right ones throughout.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Writer {
    pub partition: i32,
    pub pass: i32,
}

impl Writer {
    /// The `_id` of this writer's total for these keys. 1.0 and 1.00 get a total each, and a reader shows one of them.
    pub fn total_id(self, keys: &RawDocument) -> RawBson {
        let parts = [&Sha256::digest(keys.as_bytes())[..16], &self.partition.to_be_bytes(), &self.pass.to_be_bytes()];
        RawBson::Binary(Binary { subtype: SUBTYPE, bytes: parts.concat() })
    }

    /// `None` if the `_id` is not a total's.
    pub fn of(id: RawBsonRef<'_>) -> Option<Self> {
        let bytes = id.as_binary().filter(|id| id.subtype == SUBTYPE)?.bytes.get(16..)?;
        let ([partition, pass], []) = bytes.as_chunks() else { return None };
        Some(Self { partition: i32::from_be_bytes(*partition), pass: i32::from_be_bytes(*pass) })
    }
}

fn items<'a>(document: &'a RawDocument, name: &str) -> impl Iterator<Item = RawBsonRef<'a>> + use<'a> {
    field(document, name).and_then(RawBsonRef::as_array).into_iter().flatten().flatten()
}

fn binary(group: &Key) -> RawBson {
    Bytes::from(group.as_bytes().to_vec()).into()
}

/// The query for the totals of some groups.
pub fn query(collection: &str, groups: &[Key]) -> Query {
    let keys = groups.iter().filter_map(|group| Key::new([binary(group).as_raw_bson_ref()]));
    Query::by_keys(collection, &[GROUP], keys.collect())
}

/// A total's group. `None` for a member.
pub fn group_of(document: &RawDocument) -> Option<Key> {
    Key::from_bytes(field(document, GROUP)?.as_binary()?.bytes)
}

/// The order in which values compete for the extreme at `place`: the least rank wins. `None` for null.
fn rank(tally: &Tally, place: usize, value: RawBsonRef<'_>) -> Option<String> {
    let is_max = tally.extremes.get(place).is_some_and(|(_, is_max)| *is_max);
    // Of 1.0 and 1.00, the same one must win however the members came together.
    let form = || crc32fast::hash(RawArrayBuf::from_iter([value]).as_bytes());
    (value != RawBsonRef::Null).then(|| format!("{}{:08x}", Rank::default().then(value, is_max, false).text(), form()))
}

/// A member's document.
#[derive(Clone, Copy)]
pub struct Member<'a>(pub &'a RawDocument);

impl<'a> Member<'a> {
    /// A member that is not counted yet. `keys` has a document for each of its groups.
    ///
    /// `values` are those of the tally's sums and extremes, or the error that the row gave. An error is kept as one more
    /// extreme, after the tally's own, and halts only a view that shows the group.
    pub fn document(
        tally: &Tally,
        id: RawBson,
        keys: Vec<RawDocumentBuf>,
        values: Result<(Vec<RawBsonRef<'_>>, Vec<RawBsonRef<'_>>), &Error>,
    ) -> RawDocumentBuf {
        let failure = values.as_ref().err().map(|error| RawArrayBuf::from_iter([&*error.message, error.detailed()]));
        let (sums, mut extremes) = values.unwrap_or_default();
        extremes.resize(tally.extremes.len(), RawBsonRef::Null);
        extremes.push(failure.as_ref().map_or(RawBsonRef::Null, Into::into));
        let (keys, sums) = (RawArrayBuf::from_iter(keys), RawArrayBuf::from_iter(sums));
        let mut document = rawdoc! {"_id": id, "keys": keys, "sums": sums};
        for (place, value) in extremes.iter().enumerate() {
            // MongoDB sorts a boolean after all text.
            let rank = rank(tally, place, *value);
            put(&mut document, &paths::extreme(place), rank.as_deref().map_or(true.into(), Into::into));
        }
        document.append(cstr!("extremes"), RawArrayBuf::from_iter(extremes));
        put(&mut document, META, (&rawdoc! {"format": FORMAT}).into());
        document
    }

    pub fn counted_by(self, writer: Writer) -> RawDocumentBuf {
        let totals = RawArrayBuf::from_iter(self.keys().map(|keys| writer.total_id(keys)));
        let mut document = self.0.to_owned();
        put(&mut document, TOTALS, (&totals).into());
        document
    }

    pub fn uncounted(self) -> RawDocumentBuf {
        fields(self.0).filter(|(name, _)| name.as_str() != TOTALS).collect()
    }

    fn keys(self) -> impl Iterator<Item = &'a RawDocument> {
        items(self.0, "keys").filter_map(RawBsonRef::as_document)
    }

    /// The `_id`s of the totals that count this member, each as a key.
    pub fn total_ids(self) -> impl Iterator<Item = Key> {
        items(self.0, TOTALS).filter_map(Key::whole_id)
    }

    /// Each of `total_ids`, with the keys of that total's group.
    pub fn totals(self) -> impl Iterator<Item = (Key, &'a RawDocument)> {
        self.total_ids().zip(self.keys())
    }
}

#[derive(Debug, Clone, Default)]
pub struct Total {
    pub keys: RawDocumentBuf,
    pub count: i64,
    sums: Vec<Sum>,
    extremes: Vec<RawBson>,
    /// The places in `extremes` whose member has left. They must be looked up again before the total is stored.
    pub outdated: BTreeSet<usize>,
}

impl Total {
    pub fn new(keys: &RawDocument) -> Self {
        Self { keys: keys.to_owned(), ..Self::default() }
    }

    pub fn from_document(document: &RawDocument) -> Result<Self> {
        check_format(document, "a total")?;
        let sum = |sum: RawBsonRef<'_>| bson::deserialize_from_slice(sum.as_document()?.as_bytes()).ok();
        let read = || {
            Some(Self {
                count: field(document, "count")?.as_i64()?,
                sums: items(document, "sums").map(sum).collect::<Option<_>>()?,
                extremes: items(document, "extremes").map(Into::into).collect(),
                ..Self::new(field(document, "keys")?.as_document()?)
            })
        };
        read().ok_or_else(|| INTERNAL.error("a stored total is damaged; drop its collection, which is then rebuilt"))
    }

    pub fn group(&self) -> Option<Key> {
        Key::nullable(fields(&self.keys).map(|(_, value)| value))
    }

    /// `None` if no member is left.
    pub fn to_document(&self, tally: &Tally, id: &Key) -> Result<Option<RawDocumentBuf>> {
        let Some(group) = self.group().filter(|_| self.count > 0) else { return Ok(None) };
        let sum = |place| bson::serialize_to_raw_document_buf(self.sums.get(place).unwrap_or(&Sum::default()));
        let sums: Result<RawArrayBuf, _> = (0..tally.sums.len()).map(sum).collect();
        Ok(Some(rawdoc! {
            "_id": id.to_id(&[String::new()]),
            "group": binary(&group),
            "keys": self.keys.clone(),
            "count": self.count,
            "sums": sums.map_err(|error| INTERNAL.error(error))?,
            "extremes": RawArrayBuf::from_iter((0..=tally.extremes.len()).map(|place| self.extreme(place))),
            "format": FORMAT,
        }))
    }

    fn extreme(&self, place: usize) -> RawBsonRef<'_> {
        self.extremes.get(place).map_or(RawBsonRef::Null, RawBson::as_raw_bson_ref)
    }

    fn sum(&mut self, place: usize) -> &mut Sum {
        self.sums.resize_with(self.sums.len().max(place + 1), Sum::default);
        &mut self.sums[place]
    }

    fn tally(&mut self, member: Member<'_>, times: i64) {
        self.count += times;
        // A member holds only values that can be added.
        items(member.0, "sums").enumerate().for_each(|(place, value)| _ = self.sum(place).add(value, times));
    }

    pub fn add(&mut self, tally: &Tally, member: Member<'_>) {
        self.tally(member, 1);
        self.offer_member(tally, member);
    }

    pub fn remove(&mut self, tally: &Tally, member: Member<'_>) {
        self.tally(member, -1);
        for (place, value) in items(member.0, "extremes").enumerate().filter(|(_, value)| *value != RawBsonRef::Null) {
            if rank(tally, place, value) == rank(tally, place, self.extreme(place)) {
                self.outdated.insert(place);
            }
        }
        if self.count <= 0 {
            *self = Self::new(&self.keys);
        }
    }

    /// Empties the outdated extremes and returns their places, so that the members can be offered again.
    pub fn forget_outdated(&mut self) -> BTreeSet<usize> {
        self.outdated.iter().for_each(|place| self.extremes[*place] = RawBson::Null);
        std::mem::take(&mut self.outdated)
    }

    pub fn offer_member(&mut self, tally: &Tally, member: Member<'_>) {
        items(member.0, "extremes").enumerate().for_each(|(place, value)| self.offer(tally, place, value));
    }

    /// Keeps the value if it is at least as extreme as the one so far. No remaining member can then beat it.
    fn offer(&mut self, tally: &Tally, place: usize, value: RawBsonRef<'_>) {
        let Some(new) = rank(tally, place, value) else { return };
        if rank(tally, place, self.extreme(place)).is_none_or(|known| new <= known) {
            self.extremes.resize(self.extremes.len().max(place + 1), RawBson::Null);
            self.extremes[place] = value.into();
            self.outdated.remove(&place);
        }
    }

    pub fn merge(&mut self, tally: &Tally, other: &Self) {
        if self.count == 0 || other.keys.as_bytes() < self.keys.as_bytes() {
            self.keys = other.keys.clone();
        }
        self.count += other.count;
        other.sums.iter().enumerate().for_each(|(place, sum)| self.sum(place).merge(sum));
        (0..other.extremes.len()).for_each(|place| self.offer(tally, place, other.extreme(place)));
    }

    /// The error of a member that could not be evaluated, if there is one.
    pub fn failure(&self, tally: &Tally) -> Option<Error> {
        let mut texts = self.extreme(tally.extremes.len()).as_array()?.into_iter().flatten();
        let mut next = || texts.next()?.as_str();
        let error = EXPRESSION_FAILED.error(next()?);
        Some(Error { detail: next().map(str::to_owned), ..error })
    }

    pub fn result(&self, tally: &Tally, aggregate: &Aggregate) -> Result<RawBson, String> {
        let sum = |name| self.sums.get(tally.sums.iter().position(|own| own == name)?);
        let extreme = |name: &String, is_max| {
            let place = tally.extremes.iter().position(|own| (&own.0, own.1) == (name, is_max));
            Ok(place.map_or(RawBson::Null, |place| self.extreme(place).into()))
        };
        match aggregate {
            Aggregate::Count | Aggregate::CountDistinct(_) => Ok(RawBson::Int64(self.count)),
            Aggregate::Sum(name) => sum(name).map_or(Ok(RawBson::Null), Sum::total),
            Aggregate::Avg(name) => sum(name).map_or(Ok(RawBson::Null), Sum::average),
            Aggregate::Min(name) => extreme(name, false),
            Aggregate::Max(name) => extreme(name, true),
        }
    }
}
