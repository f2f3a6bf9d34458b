//! Updates the column catalogues for a new generation.
//!
//! Format 1 had no catalogues, and a quiet table may not show its types for a long time. So such a projection's
//! catalogue starts from the last records that it applied. Those records also show whether this release would decode
//! the stored rows differently.

use std::collections::{BTreeMap, BTreeSet};

use bson::RawBsonRef;

use crate::base::error::{Action, Attempt};
use crate::base::value::{Key, field, fields, shown};
use crate::decode::{Event, Kind};
use crate::kafka::Record;
use crate::pipeline::{Pipeline, Projection};
use crate::projection::columns::observe;
use crate::projection::stage::Dependencies;
use crate::store::formats::basis::Basis;
use crate::store::formats::columns::Catalogue;
use crate::store::formats::reload::{Outdated, Request};
use crate::store::formats::row::{self, Row, Version};
use crate::store::{self, Session};

/// How many of each partition's last records are looked at.
pub const SAMPLE: i64 = 200;

/// Returns the records' catalogue, and a reload request if their decoded values differ from the stored rows.
pub async fn sample(
    deps: &Dependencies,
    session: &mut dyn Session,
    projection: &Projection,
    records: &[Record],
) -> Attempt<(Catalogue, Option<Request>)> {
    let (mut decoder, mut seen, mut rows) = (deps.decoder.clone(), Catalogue::default(), BTreeMap::new());
    for record in records {
        match decoder.decode(projection, &record.message).await {
            Ok(Event::Changes(changes)) => {
                let at = Version { offset: record.offset, time: record.time, ..Version::default() };
                observe::note(&mut seen, &mut Vec::new(), projection, (&changes, &decoder.shape), &at);
                rows.extend(changes.into_iter().map(|change| (change.key, (at, change.kind))));
            }
            Err(error) if error.code.action != Action::Halt => return Err(error.into()),
            _ => {}
        }
    }
    let query = row::query(projection, &projection.key, rows.keys().cloned().collect(), None);
    let mut misread = BTreeSet::new();
    for document in session.find(query, usize::MAX).await? {
        let key = Key::from_id(store::id(&document), projection.key.len());
        let Some((stored, (at, kind))) = Row::from_document_if_ours(&document)?.zip(key.and_then(|key| rows.get(&key)))
        else {
            continue;
        };
        if let (Some(old), Kind::Upsert { columns, .. }) = (&stored.columns, kind)
            && (stored.version.offset, stored.version.time) == (at.offset, at.time)
        {
            // Null may stand for an unchanged value.
            let differs = |name: &str, new| new != RawBsonRef::Null && field(old, name).is_some_and(|old| old != new);
            let differing = fields(columns).filter(|(name, new)| differs(name.as_str(), shown(*new)));
            misread.extend(differing.map(|(name, _)| name.as_str().to_owned()));
        }
    }
    let cause = "the earlier release read some of its values otherwise";
    Ok((seen, (!misread.is_empty()).then(|| Request::recasting(projection, misread, cause))))
}

/// Call this in the transaction that stores `bases`, in which the projections come first.
pub async fn update(
    session: &mut dyn Session,
    pipeline: &Pipeline,
    bases: &mut [Basis],
    samples: &BTreeMap<String, Catalogue>,
) -> Attempt<()> {
    let projections = pipeline.projections();
    let stored = Catalogue::stored(session, &Vec::from_iter(projections)).await?;
    for (index, (stored, basis)) in stored.into_iter().zip(bases).enumerate() {
        let projection = &projections[index];
        // The rows that came after the rename were stored without this column's cast, or without the column.
        let is_missed = |name: &String| projection.columns.is_some() || projection.types.contains_key(name);
        let is_passed = |name: &String| stored.columns.get(name).is_some_and(|column| column.is_gone());
        let missed = projection.former_names().filter(|(name, former)| {
            !stored.aliases.contains(*former) && is_missed(name) && (is_passed(name) || is_passed(former))
        });
        let outdated = Outdated { added: missed.map(|(name, _)| name.clone()).collect(), ..Outdated::default() };
        if !outdated.is_empty() {
            basis.request_reload(Request { outdated, ..Request::reading("a renamed column has been given its alias") });
        }

        let uncovered = stored.shadowed.iter().filter(|(name, column)| projection.stores(name) && !column.is_gone());
        let outdated = Outdated { added: uncovered.map(|(name, _)| name.clone()).collect(), ..Outdated::default() };
        if !outdated.is_empty() {
            let cause = "a computed column no longer takes the place of a source column";
            basis.request_reload(Request { outdated, ..Request::reading(cause) });
        }

        let mut catalogue = stored.clone().under(projection);
        if let Some(sample) = samples.get(&projection.name).filter(|_| stored.token.is_none()) {
            catalogue.is_inherited = true;
            catalogue.merge(projection, sample);
        }
        let coarse = crate::projection::columns::mark_coarse_timestamps(pipeline, index, &mut catalogue);
        if !coarse.is_empty() {
            basis.request_reload(Request::for_coarse_timestamps(projection, coarse));
        }
        if catalogue != stored {
            catalogue.save(session).await?;
        }
    }
    Ok(())
}
