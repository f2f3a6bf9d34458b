//! Writes the error for a key collision, naming the tables or record key columns in which the two rows differ.

use super::fold::Collision;
use crate::base::error::{Attempt, Error, KEY_COLLISION};
use crate::decode::SHARD_COLUMN;
use crate::projection::stage::{Context, PartitionBatch};
use crate::store::Session;
use crate::store::formats::checkpoint;
use crate::store::formats::row::Version;
use crate::store::formats::tables::Tables;

/// Adds to `tables` the source tables from all of the projection's checkpoints.
pub async fn load_tables(session: &mut dyn Session, pipeline: &str, stream: &str, tables: &mut Tables) -> Attempt<()> {
    let checkpoints = checkpoint::load_without_pending(session, pipeline, &[stream]).await?;
    checkpoints.iter().for_each(|at| tables.merge(&at.tables));
    Ok(())
}

/// `tables` must include the tables first seen in this batch, which no checkpoint has yet.
pub fn describe(context: &Context, part: &PartitionBatch, collision: &Collision, tables: &Tables) -> Error {
    let (projection, [a, b]) = (&context.pipeline.projections()[part.stream], &collision.rows);
    let topic = |row: &Version| context.streams[part.stream].in_kafka(row.partition).topic;
    let table = |row: &Version| match tables.name(row.source.table) {
        Some(name) if a.topic() == b.topic() => name.to_owned(),
        Some(name) => format!("{name} (topic {})", topic(row)),
        None if a.topic() != b.topic() => format!("the topic {}", topic(row)),
        None => format!("the table of offset {} of partition {}", row.offset, row.partition),
    };
    let differs = |column: &&String| match column.as_str() {
        SHARD_COLUMN => a.source.shard != b.source.shard,
        _ => !a.is_same_record_key(b),
    };
    let columns = Vec::from_iter(collision.extra.iter().filter(differs).map(|column| format!("`{column:.128}`")));
    let rows = match a.is_same_table(b) {
        true => "two rows".to_owned(),
        false => format!("a row of {} and a row of {}", table(a), table(b)),
    };
    let cause = match columns.is_empty() {
        true => String::new(),
        false if collision.extra.iter().any(|column| projection.key.contains(column)) => {
            format!("; their records' keys differ in {} until it is cast, so take its cast away", columns.join(", "))
        }
        false => format!("; their records' keys also have {}, which tells them apart", columns.join(", ")),
    };
    KEY_COLLISION.error(format_args!("{rows} have the same key {:?} in {}{cause}", projection.key, projection.name))
}
