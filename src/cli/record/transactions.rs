//! Ends a recording between two source transactions, because `preview` fails at one that is incomplete.
//!
//! A connector writes to each partition at its own pace. So at any moment the tables may have changes whose END is yet
//! to come, and an END may count changes that are yet to come. Both are found by reading the topics an extra time.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::Range;

use super::BATCH;
use crate::base::error::{Action, Attempt, Result};
use crate::decode::{Boundary, Decoder, Membership, stable_id};
use crate::engine::transactions::is_same_table;
use crate::kafka::{Broker, Partition, Record, fetch_expected};
use crate::pipeline::{Pipeline, Projection};

pub type Bounds = BTreeMap<Partition, Range<i64>>;

/// Changes that are this much older than the newest record are not on their way: their transaction will stay incomplete.
const IN_FLIGHT_MS: i64 = 60_000;

/// Where a record is in its partition.
#[derive(Clone, Copy)]
struct Mark {
    offset: i64,
    time: i64,
}

struct End {
    mark: Mark,
    /// The transaction's stable id.
    id: String,
    /// Each table with the number of its changes.
    counts: Vec<(String, i64)>,
}

/// What one source's topics hold.
#[derive(Default)]
struct Survey {
    ends: Vec<End>,
    /// The ordinals of the changes, by transaction and table.
    ordinals: HashMap<String, HashMap<String, HashSet<i64>>>,
    /// For each partition, the first change of each run of changes from one transaction.
    runs: BTreeMap<Partition, Vec<(Mark, String)>>,
    /// The names of the tables' topics, and the tables that their changes name.
    names: BTreeSet<String>,
    newest: i64,
    has_unreadable: bool,
}

impl Survey {
    fn readable<T>(&mut self, decoded: Result<T>) -> Result<Option<T>> {
        match decoded {
            Err(error) if error.code.action == Action::Halt => {
                self.has_unreadable = true;
                Ok(None)
            }
            decoded => decoded.map(Some),
        }
    }

    fn note_boundary(&mut self, mark: Mark, boundary: Result<Option<Boundary>>) -> Result<()> {
        if let Some(Boundary { id, counts: Some(counts), .. }) = self.readable(boundary)?.flatten() {
            self.ends.push(End { mark, id: stable_id(&id).to_owned(), counts });
        }
        Ok(())
    }

    fn note_change(&mut self, partition: &Partition, mark: Mark, membership: Result<Membership>) -> Result<()> {
        if let Some(Membership::Event { id, table, ordinal, .. }) = self.readable(membership)? {
            let runs = self.runs.entry(partition.clone()).or_default();
            if runs.last().is_none_or(|(_, last)| *last != id) {
                runs.push((mark, id.clone()));
            }
            self.names.insert(table.clone());
            self.ordinals.entry(id).or_default().entry(table).or_default().insert(ordinal);
        }
        Ok(())
    }

    /// An END also counts the changes of tables that the pipeline does not read.
    fn is_complete(&self, End { id, counts, .. }: &End) -> bool {
        counts.iter().filter(|(table, _)| self.names.iter().any(|name| is_same_table(name, table))).all(
            |(table, count)| {
                let own = self.ordinals.get(id).into_iter().flatten().filter(|(name, _)| is_same_table(name, table));
                own.map(|(_, ordinals)| ordinals.len() as i64).sum::<i64>() >= *count
            },
        )
    }

    /// The new ends of the partitions that must be cut, or why no cut will do.
    fn cut(&self, transactions: &Partition) -> Result<BTreeMap<Partition, i64>, String> {
        if self.has_unreadable {
            return Err("a record cannot be read".to_owned());
        }
        let complete = self.ends.iter().take_while(|end| self.is_complete(end)).count();
        let (kept, later) = self.ends.split_at(complete);
        let ids: HashSet<_> = kept.iter().map(|end| &end.id).collect();
        let firsts = Vec::from_iter(self.runs.iter().filter_map(|(partition, runs)| {
            runs.iter().find(|(_, id)| !ids.contains(id)).map(|(mark, id)| (partition, mark, id))
        }));
        let mut left_out = later.iter().map(|end| (&end.mark, &end.id)).chain(firsts.iter().map(|it| (it.1, it.2)));
        if let Some((_, id)) = left_out.find(|(mark, _)| mark.time < self.newest.saturating_sub(IN_FLIGHT_MS)) {
            return Err(format!("the transaction {id} has stayed incomplete"));
        }
        let end = (transactions.clone(), kept.last().map_or(0, |end| end.mark.offset + 1));
        Ok(firsts.into_iter().map(|(partition, mark, _)| (partition.clone(), mark.offset)).chain([end]).collect())
    }
}

/// Reads `transactions`, and the partitions in `tables`, each of which comes with its projection.
async fn survey(
    broker: &dyn Broker,
    decoder: &mut Decoder,
    (transactions, tables): (&Partition, &[(&Partition, &Projection)]),
    bounds: &Bounds,
) -> Attempt<Survey> {
    let names = tables.iter().map(|(partition, _)| partition.topic.clone()).collect();
    let (mut survey, mut reader) = (Survey { names, ..Survey::default() }, broker.reader()?);
    let own = tables.first().map(|(_, projection)| (transactions, *projection));
    for (partition, projection) in own.iter().chain(tables).filter(|(partition, _)| !bounds[partition].is_empty()) {
        let Range { start: mut next, end } = bounds[partition];
        reader.start(partition, next)?;
        while next < end {
            let runs = fetch_expected(reader.as_mut(), BATCH).await?;
            for run in runs.into_iter().filter(|run| run.partition == **partition) {
                next = run.next;
                for Record { offset, time, message } in run.records.into_iter().filter(|it| it.offset < end) {
                    let mark = Mark { offset, time };
                    survey.newest = survey.newest.max(time);
                    match *partition == transactions {
                        true => survey.note_boundary(mark, decoder.boundary(projection, &message).await)?,
                        false => survey.note_change(partition, mark, decoder.membership(projection, &message).await)?,
                    }
                }
            }
        }
        reader.stop(partition)?;
    }
    Ok(survey)
}

/// Lowers the ends in `bounds` to the end of the last complete transaction of the transaction topic `topic`. If that
/// cannot be done, it removes that topic from `bounds`. `topics` gives each topic's projection. Returns a note.
pub async fn cut(
    (broker, decoder): (&dyn Broker, &mut Decoder),
    pipeline: &Pipeline,
    topic: &str,
    topics: &BTreeMap<String, usize>,
    bounds: &mut Bounds,
) -> Attempt<Option<String>> {
    let transactions = Partition::new(topic, 0);
    let tables = bounds.keys().filter(|partition| partition.topic != topic).filter_map(|partition| {
        let projection = &pipeline.projections()[topics[&partition.topic]];
        let is_own = pipeline.spec.source_of(projection)?.transaction_topic.as_deref() == Some(topic);
        is_own.then_some((partition, projection))
    });
    let tables = Vec::from_iter(tables);
    let ends = if bounds.contains_key(&Partition::new(topic, 1)) {
        Err("it has several partitions".to_owned())
    } else if tables.iter().map(|(partition, _)| *partition).chain([&transactions]).any(|it| bounds[it].start > 0) {
        Err("Kafka has deleted records of its transactions".to_owned())
    } else {
        survey(broker, decoder, (&transactions, &tables), bounds).await?.cut(&transactions)
    };
    Ok(match ends {
        Ok(ends) => {
            let note =
                format!("the recording ends with the last complete transaction of {topic}; later ones are left out");
            let is_shortened = ends.iter().any(|(partition, end)| *end < bounds[partition].end);
            bounds.extend(ends.into_iter().map(|(partition, end)| (partition, 0..end)));
            is_shortened.then_some(note)
        }
        Err(why) => {
            bounds.retain(|partition, _| partition.topic != topic);
            Some(left_out(topic, &why))
        }
    })
}

pub fn left_out(topic: &str, why: &str) -> String {
    format!("{topic} is left out, because {why}. The recording may end in the middle of a transaction")
}
