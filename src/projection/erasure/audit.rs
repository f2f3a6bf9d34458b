//! Takes an erased row's values out of the audit trail: the copy of a failed record, and the value that replaced it.

use super::Erasures;
use crate::base::error::{Attempt, Result};
use crate::decode::{Change, Decoder};
use crate::kafka::{Message, Record};
use crate::pipeline::Projection;
use crate::projection::records::identify;
use crate::store::Session;
use crate::store::formats::audit::{Entry, ErasedChange};
use crate::store::formats::erasure::Subject;
use crate::store::formats::row::Version;

/// What a copy in an audit entry is about.
#[derive(Debug, PartialEq)]
pub enum About {
    TheRow,
    OtherRows,
    /// Neither the key nor the value can be read, so it may be about any row.
    Unknown,
}

/// The changes in an entry's record and in its replacement. `None` if there is a copy, and it names no row.
async fn changes(decoder: &mut Decoder, projection: &Projection, entry: &Entry) -> Result<[Option<Vec<Change>>; 2]> {
    let original = entry.record.as_ref().map(|record| record.message());
    let with_value = |value: &[u8]| Message { value: Some(value.to_vec()), ..original.clone().unwrap_or_default() };
    let mut found = [Some(Vec::new()), Some(Vec::new())];
    for (message, found) in [original.clone(), entry.replacement.as_deref().map(with_value)].iter().zip(&mut found) {
        if let Some(message) = message {
            *found = identify(decoder, projection, message).await?;
        }
    }
    Ok(found)
}

/// Removes the entry's copies if an erasure covers them. `time` is the record's. A replacement leaves its keys and
/// positions behind, so that a replay still gets past the record.
fn remove_covered(entry: &mut Entry, changes: [Option<Vec<Change>>; 2], erasures: &Erasures, time: i64) -> About {
    let offset = entry.record.as_ref().map_or(entry.from, |record| record.offset);
    let place = Version { epoch: entry.epoch, partition: entry.number(), offset, time, ..Version::default() };
    let is_covered = |change: &Change| erasures.cover(change, &Version { source: change.source, ..place });
    if !changes.iter().flatten().flatten().any(is_covered) {
        let is_unknown = changes[0].is_none() && changes[1].as_ref().is_none_or(Vec::is_empty);
        return if is_unknown { About::Unknown } else { About::OtherRows };
    }
    entry.record = None;
    if entry.replacement.take().is_some() {
        let [original, replaced] = changes;
        let erased = |change: Change| ErasedChange {
            key: change.key.as_bytes().to_vec().into(),
            source: change.source,
            event: change.event,
        };
        entry.erased = replaced.filter(|it| !it.is_empty()).or(original).into_iter().flatten().map(erased).collect();
        entry.computed = None;
    }
    About::TheRow
}

/// For an entry from before the erasures. The copy of a record that names no row is removed too.
pub async fn erase_in_stored(
    decoder: &mut Decoder,
    projection: &Projection,
    entry: &mut Entry,
    erasures: &Erasures,
) -> Result<About> {
    let changes = changes(decoder, projection, entry).await?;
    let about = remove_covered(entry, changes, erasures, i64::MIN);
    entry.record.take_if(|_| about == About::Unknown);
    Ok(about)
}

/// For an entry that is about to be stored, because an operator skips or replaces `record`.
pub async fn erase_in_new(
    session: &mut dyn Session,
    decoder: &mut Decoder,
    projection: &Projection,
    entry: &mut Entry,
    record: &Record,
) -> Attempt<()> {
    let changes = changes(decoder, projection, entry).await?;
    let subject = record.message.key.as_deref().map(Subject::of_record);
    let rows = changes.iter().flatten().flatten().map(|change| (&change.key, subject.as_ref())).collect();
    let erasures = Erasures::load(session, projection, rows).await?;
    remove_covered(entry, changes, &erasures, record.time);
    Ok(())
}
