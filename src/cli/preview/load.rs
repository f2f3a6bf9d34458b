//! Puts an events file's records into the in-memory Kafka, each in its partition and with its timestamp.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::base::error::Result;
use crate::kafka::Partition;
use crate::kafka::events_file::Entry;
use crate::kafka::memory::MemoryBroker;
use crate::projection::stage::Context;

#[derive(Default)]
pub struct Loaded {
    /// For each partition, the line in the events file of each offset.
    lines: BTreeMap<Partition, Vec<usize>>,
    /// The file's topics that the pipeline does not read.
    pub unread_topics: BTreeSet<String>,
}

impl Loaded {
    pub fn line(&self, partition: &Partition, offset: i64) -> Option<usize> {
        self.lines.get(partition)?.get(usize::try_from(offset).ok()?).copied()
    }

    pub fn has_topic(&self, topic: &str) -> bool {
        self.lines.range(Partition::new(topic, 0)..).next().is_some_and(|(partition, _)| partition.topic == topic)
    }

    pub fn records(&self) -> usize {
        self.lines.values().map(Vec::len).sum()
    }
}

/// A line may lack `partition` and `timestamp`, as when a person adds it to a recording. Its record then goes where a
/// producer would put it: in the partition of its key's last record, and later than all the records before it.
pub fn load(context: &Context, broker: &MemoryBroker, events: impl Iterator<Item = Result<Entry>>) -> Result<Loaded> {
    let (mut loaded, mut streams, mut places) = (Loaded::default(), BTreeMap::new(), HashMap::new());
    let (mut latest, mut is_placed) = (0_i64, false);
    for entry in events {
        let Entry { line, topic, partition, time, message } = entry?;
        let fed = streams.entry(topic.clone()).or_insert_with(|| {
            context.streams.iter().find(|stream| context.view(stream).is_none() && stream.wants(&topic))
        });
        let Some(stream) = fed else {
            loaded.unread_topics.insert(topic);
            continue;
        };
        is_placed |= partition.is_some() || time.is_some();
        let number = match (is_placed, partition) {
            (false, _) => 0,
            (true, None) => places.get(&(topic.clone(), message.key.clone())).copied().unwrap_or(0),
            (true, Some(number)) => *places.entry((topic.clone(), message.key.clone())).insert_entry(number).get(),
        };
        // In a union too, the file orders the records that the source does not.
        let time = time.unwrap_or(if is_placed || stream.members.is_some() { latest.saturating_add(1) } else { 0 });
        latest = latest.max(time);
        let (partition, mut state) = (Partition::new(&topic, number), broker.0.lock());
        if !state.segments.contains_key(&partition) {
            state.create_topic(&topic, number + 1);
        }
        state.append(&partition, time, message);
        loaded.lines.entry(partition).or_default().push(line);
    }
    Ok(loaded)
}
