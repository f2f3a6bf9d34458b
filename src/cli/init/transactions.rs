//! Recognises a connector's transaction topic, and decides whether a pipeline could run with it.

use super::probe;
use super::sample::Sample;
use super::table::Table;
use crate::base::error::{Action, Result};
use crate::decode::{Decoder, Membership};
use crate::pipeline::Projection;
use crate::pipeline::spec::{Encoding, Format};

pub struct TransactionTopic {
    pub name: String,
    partitions: i32,
    encoding: Encoding,
    /// The source's time of its last transaction, in microseconds.
    latest: Option<i64>,
}

impl TransactionTopic {
    /// The records decide, because a table can be called `transaction` too.
    pub async fn from_sample(sample: &Sample, decoder: &mut Decoder) -> Result<Option<Self>> {
        let Some(last) = sample.newest().next() else { return Ok(None) };
        let encoding = probe::encoding(last.value.as_deref().unwrap_or_default());
        let boundary = readable(decoder.boundary(&Projection { encoding, ..Projection::default() }, last).await)?;
        Ok(boundary.flatten().map(|boundary| Self {
            name: sample.topic.clone(),
            partitions: sample.partitions,
            encoding,
            latest: boundary.time.map(|millis| millis.saturating_mul(1_000)),
        }))
    }

    /// The connector's `topic.prefix`. Its `topic.transaction` setting gives the last part of the name.
    pub fn connector(&self) -> &str {
        self.name.rsplit_once('.').map_or("", |(prefix, _)| prefix)
    }

    /// Why a pipeline with these tables would be refused or would halt, if their source had this topic.
    pub fn obstacle(&self, tables: &[&Table]) -> Option<String> {
        if self.partitions > 1 {
            return Some(
                "it has several partitions, so the order of the commits is lost. Create it again with one".into(),
            );
        }
        tables.iter().find_map(|Table { projection, unlabelled_at, .. }| {
            let why = if projection.format != Format::Debezium {
                "does not have Debezium's envelope, which names each change's transaction"
            } else if projection.encoding != self.encoding {
                "has another encoding"
            } else if self.latest.is_some() && *unlabelled_at > self.latest {
                "has a later change that names no transaction. Set the connector's provide.transaction.metadata to true"
            } else {
                return None;
            };
            Some(format!("{} {why}", projection.topic))
        })
    }
}

/// The source's time of the newest sampled change that names no transaction, in microseconds.
pub async fn last_unlabelled(sample: &Sample, projection: &Projection, decoder: &mut Decoder) -> Result<Option<i64>> {
    let mut latest = None;
    for message in sample.newest() {
        if let Some(Membership::Unlabelled(source)) = readable(decoder.membership(projection, message).await)? {
            latest = latest.max(source.time);
        }
    }
    Ok(latest)
}

/// `None` if the record is at fault. Other errors stay errors, as when the schema registry is unreachable.
fn readable<T>(decoded: Result<T>) -> Result<Option<T>> {
    match decoded {
        Err(error) if error.code.action == Action::Halt => Ok(None),
        decoded => decoded.map(Some),
    }
}
