//! Gets one record past an obstacle that a later record removes: a unique value that another row has yet to give up,
//! or an unchanged value that is still under the row's old key, or in the partition that its key has left.
//!
//! Partitions advance on their own, so valid data meets such obstacles, and two partitions can be each other's. Waiting
//! could deadlock. Instead the later changes of the few rows involved are fetched and applied along with the record.
//! Row versions make that safe: when their own partition gets there, those changes are no longer news.

use std::collections::{BTreeMap, BTreeSet};

use super::fold::{Item, Origin};
use super::rows::{Changes, Findings};
use super::{Ingest, version};
use crate::decode::{Change, Event, Kind};
use crate::error::{Action, Attempt, Duplicate, Fault, ROW_NOT_UNIQUE, VALUE_UNAVAILABLE};
use crate::log::{Partition, fetch_expected};
use crate::pipeline::spec::OnTruncate;
use crate::state::audit::Replacements;
use crate::state::checkpoint;
use crate::store::{self, Fields, Query, Session};
use crate::value::Key;
use crate::worker::{Part, Patience};

/// How many offsets of each partition the first look covers. It grows fourfold until it finds help or the log ends.
const FIRST_WINDOW: i64 = 4_096;
/// The most changes, and bytes of them, that are held for one record. The search gives up there.
const MOST_FOUND: (usize, usize) = (50_000, 64 << 20);

/// What a look has found.
struct Sighting {
    items: Vec<Item>,
    /// The record time up to which it saw every partition.
    complete_until: i64,
    /// Whether a longer look could find no more.
    is_last: bool,
}

impl Ingest {
    /// Applies a part's only record, which has failed alone with `fault`.
    pub(super) async fn look_ahead(
        &mut self,
        session: &mut dyn Session,
        part: &mut Part,
        own: Changes,
        (mut fault, mut findings): (Fault, Findings),
    ) -> Attempt<()> {
        let deployment = self.deployment.clone();
        let projection = &deployment.pipeline.projections()[part.stream];
        let mut involved = BTreeSet::new();
        let (mut window, mut saw_the_end) = (FIRST_WINDOW, false);
        loop {
            let known = involved.len();
            let error = match fault {
                Fault::Duplicate(Duplicate { paths, values }) => {
                    let query = Query::by_keys(&projection.name, &paths, values.into_iter().collect());
                    let holders = session.find(query.fields(Fields::Only(Vec::new())), usize::MAX).await?;
                    involved
                        .extend(holders.iter().filter_map(|row| Key::from_id(store::id(row), projection.key.len())));

                    ROW_NOT_UNIQUE.error(format_args!(
                        "another row of {} has the same {}",
                        projection.name,
                        paths.join(", ")
                    ))
                }
                Fault::Failed(error) if error.is(VALUE_UNAVAILABLE) && !findings.awaited.is_empty() => error,
                other => return Err(other),
            };
            involved.append(&mut findings.awaited);
            involved.extend(own.items.iter().map(|item| item.change.key.clone()));
            if involved.len() == known {
                if saw_the_end {
                    return Err(Patience::verdict(part, deployment.site.tuning.grace, error));
                }
                window = window.saturating_mul(4);
            }

            let Sighting { mut items, complete_until, is_last } =
                self.later_changes(session, part, &involved, window).await?;
            saw_the_end = is_last;
            items.splice(0..0, own.items.iter().cloned());
            in_log_order(&mut items);
            let changes =
                Changes { items, truncated: own.truncated, complete_until: Some(complete_until), careful: true };
            let changes = BTreeMap::from([(part.stream, changes)]);
            findings = Findings::default();
            match self.commit(session, std::slice::from_mut(part), &changes, &mut findings).await {
                Err(again) => fault = again,
                done => return done,
            }
        }
    }

    /// The changes to these rows that no partition has applied yet.
    async fn later_changes(
        &mut self,
        session: &mut dyn Session,
        part: &Part,
        keys: &BTreeSet<Key>,
        window: i64,
    ) -> Attempt<Sighting> {
        let deployment = self.deployment.clone();
        let (stream, projection) = (&deployment.streams[part.stream], &deployment.pipeline.projections()[part.stream]);
        let checkpoints = checkpoint::glance(session, deployment.name(), &[&stream.name]).await?;
        let replacements = Replacements::load(session, &part.checkpoint).await?;
        let topic = deployment
            .describe(stream)
            .await?
            .filter(|topic| topic.id == part.checkpoint.topic_id)
            .ok_or(Fault::Stale)?;

        let (mut reader, mut stops, mut ended) =
            (deployment.site.log.reader()?, BTreeMap::<Partition, i64>::new(), true);
        // Of each partition not yet read to its end: that end, and the latest record time seen.
        let mut unfinished = BTreeMap::new();
        for (partition, bounds) in deployment.site.log.bounds(stream.partitions(&topic)).await? {
            let position = checkpoints
                .iter()
                .find(|checkpoint| checkpoint.partition == partition.number)
                .map_or(0, |c| c.position.max(bounds.start.min(c.offset)));
            let from = if partition.number == part.checkpoint.partition { part.next } else { position };
            // Beyond records that retention has taken, nothing may be applied.
            if bounds.contains(&from) {
                reader.start(&partition, from)?;
                ended &= from.saturating_add(window) >= bounds.end;
                let own = part.records.first().filter(|_| partition.number == part.checkpoint.partition);
                unfinished.insert(partition.number, (bounds.end, own.map_or(i64::MIN, |record| record.time)));
                stops.insert(partition, bounds.end.min(from.saturating_add(window)));
            }
        }

        let (mut found, mut bytes) = (Vec::new(), 0);
        while !stops.is_empty() {
            for mut run in fetch_expected(reader.as_mut(), deployment.site.tuning.batch).await? {
                let Some(&stop) = stops.get(&run.partition) else { continue };
                let mut blocked = false;
                replacements.apply(run.partition.number, &mut run.records);
                for record in &run.records {
                    unfinished.entry(run.partition.number).and_modify(|(_, time)| *time = record.time.max(*time));
                    let (changes, origin) = match self.decoder.decode(projection, &record.message).await {
                        Ok(Event::Changes(changes)) => (changes, Origin::Ahead),
                        Ok(Event::NotARow(_)) => continue,
                        Ok(Event::Truncate { source }) if projection.on_truncate == OnTruncate::Apply => {
                            let delete = |key: &Key| Change {
                                key: key.clone(),
                                source,
                                event: None,
                                moved: None,
                                kind: Kind::Delete,
                            };
                            (keys.iter().map(delete).collect(), Origin::TruncateAhead)
                        }
                        Err(error) if error.code.action != Action::Halt => return Err(error.into()),
                        // That partition will halt here, so nothing after it may be applied.
                        _ => {
                            blocked = true;
                            break;
                        }
                    };
                    for change in changes.into_iter().filter(|change| keys.contains(&change.key)) {
                        let version =
                            version(part.checkpoint.epoch, run.partition.number, record, change.source, change.event);
                        bytes += record.bytes();
                        found.push(Item { change, version, part: 0, origin });
                    }
                }
                unfinished.retain(|number, (end, _)| *number != run.partition.number || blocked || run.next < *end);
                if blocked || run.next >= stop {
                    stops.remove(&run.partition);
                    reader.stop(&run.partition)?;
                }
            }
            if found.len() > MOST_FOUND.0 || bytes > MOST_FOUND.1 {
                ended = true;
                break;
            }
        }
        let complete_until = unfinished.into_values().map(|(_, time)| time).min().unwrap_or(i64::MAX);
        Ok(Sighting { items: found, complete_until, is_last: ended })
    }
}

/// Interleaves partitions by record time, and keeps each one's own order even where its times go backwards.
fn in_log_order(items: &mut Vec<Item>) {
    let mut latest = BTreeMap::new();
    let timed = |item: Item| {
        let time = latest.entry(item.version.partition).or_insert((i64::MIN, None));
        *time = (item.version.time, item.version.source).max(*time);
        (*time, item)
    };
    let mut timed: Vec<_> = items.drain(..).map(timed).collect();
    timed.sort_by_key(|(time, _)| *time);
    items.extend(timed.into_iter().map(|(_, item)| item));
}
