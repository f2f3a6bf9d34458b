//! What is stored for a source with a `transactionTopic`: two parts of checkpoints, and each view's transaction marker.

use serde::{Deserialize, Serialize};

use super::{find, is_default, overwrite};
use crate::base::error::Attempt;
use crate::base::value::Key;
use crate::decode::Source;
use crate::store::{Query, Session, Writes};

pub const MARKERS: &str = "_viewkeeper_transactions";

/// In the checkpoint of each of the source's partitions, and of its transaction topic.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Admission {
    /// The records below this offset have been matched with their transactions, and may be applied. A checkpoint that
    /// is beyond it was moved by something else, such as an operator's skip.
    pub until: i64,
    /// The changes below this offset may be from before the connector provided transaction metadata.
    pub unlabelled_until: i64,
    /// Partitions, each with the offset of the furthest record that was applied ahead of its turn.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ahead: Vec<(i32, i64)>,
}

/// In the checkpoint of a transaction topic: what is known at its offset, once the admitted records are applied.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Sequence {
    /// While set, the rows may be in the middle of a transaction, so no document is built from them.
    pub is_open: bool,
    /// Set until the partitions, which something else has moved, are at the end of one transaction again.
    pub is_realigning: bool,
    /// A hash of the source's projections and their topics. A new one has a history that must be realigned.
    pub topics: i64,
    pub begun: Option<Begun>,
    /// For the transaction whose END is the next record: each table, with the ordinals that have been admitted.
    pub ordinals: Vec<(String, Ordinals)>,
    /// Whether snapshot rows or changes without metadata have been admitted since the last transaction.
    pub has_loose_rows: bool,
    pub last: Option<Ended>,
    /// The last event's transaction and source position, to recognise events that are sent again.
    pub last_event: Option<(String, Source)>,
    /// The latest source time of any transaction so far, in microseconds.
    pub latest: Option<i64>,
    /// The last few transactions that an operator has released.
    pub released: Vec<String>,
    /// While the topic has halted for one transaction: its id, and how many events it is known to lack.
    pub awaited: Option<(String, i64)>,
    /// How many events the released transactions lacked, at least one for each release. `accept` clears it.
    pub missing_events: i64,
}

/// A set of numbers from 1, as the first and last of each run, in order.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Ordinals(Vec<(i64, i64)>);

/// The first BEGIN whose END has not been passed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Begun {
    pub id: String,
    pub offset: i64,
    /// The record's time in Kafka, if a connector that may have resumed in the middle has sent this BEGIN again.
    pub again_at: Option<i64>,
    /// Whether a restarted connector is repeating earlier transactions, and so will repeat this one from its start.
    pub is_replayed: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Ended {
    /// As the END record has it.
    pub id: String,
    pub offset: i64,
    /// The latest source time of any END so far, in milliseconds.
    pub latest: Option<i64>,
}

/// Which of a source's transactions a view shows. Applications read it. It is written in the commit that writes the
/// documents, and is apart from the freshness marker, whose writers would conflict with those commits.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TransactionMarker {
    #[serde(rename = "_id")]
    pub id: String,
    pub pipeline: String,
    pub view: String,
    pub source: String,
    /// The last transaction that the view holds, with the offset of its END and the id of the transaction topic.
    pub transaction: Option<String>,
    pub offset: Option<i64>,
    pub topic_id: String,
    /// False while the documents change one after another, so that they do not all show that transaction.
    pub whole: bool,
}

impl Ordinals {
    /// How many of the numbers up to `last` are in the set.
    pub fn count(&self, last: i64) -> i64 {
        self.0.iter().map(|(from, to)| (last.min(*to) - from + 1).max(0)).sum()
    }

    /// Whether no smaller number is missing.
    pub fn is_next(&self, ordinal: i64) -> bool {
        ordinal - 1 <= self.0.first().filter(|(from, _)| *from == 1).map_or(0, |(_, to)| *to)
    }

    pub fn runs(&self) -> usize {
        self.0.len()
    }

    pub fn insert(&mut self, ordinal: i64) {
        let from = self.0.partition_point(|(_, last)| *last < ordinal - 1);
        let to = self.0.partition_point(|(first, _)| first - 1 <= ordinal);
        let joined = self.0[from..to].iter().fold((ordinal, ordinal), |all, run| (all.0.min(run.0), all.1.max(run.1)));
        self.0.splice(from..to, [joined]);
    }
}

impl Admission {
    pub fn note_ahead(&mut self, partition: i32, offset: i64) {
        match self.ahead.iter_mut().find(|(own, _)| *own == partition) {
            Some((_, furthest)) => *furthest = offset.max(*furthest),
            None => self.ahead.push((partition, offset)),
        }
    }
}

impl TransactionMarker {
    pub fn id_of(view: &str, source: &str) -> String {
        format!("{view}/{source}")
    }

    pub async fn load_all(session: &mut dyn Session, pipeline: &str) -> Attempt<Vec<Self>> {
        let key = Key::new([bson::RawBsonRef::String(pipeline)]);
        find(session, Query::by_keys(MARKERS, &["pipeline"], key.into_iter().collect())).await
    }

    /// Call it in a transaction. `is_stored` spares the marker a delete and an insert.
    pub async fn save(&self, session: &mut dyn Session, is_stored: bool) -> Attempt<()> {
        match is_stored {
            true => {
                session.write(MARKERS, Writes { replace: vec![super::write(self)?.into()], ..Writes::default() }).await
            }
            false => overwrite(session, MARKERS, &self.id, self).await,
        }
    }
}
