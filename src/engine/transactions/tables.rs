//! Tells which of the tables in an END the pipeline reads, so that only their events are waited for. A table is read
//! if Debezium's default name for its topic is, or if one of its records has been seen, as behind a topic router.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use crate::pipeline::Pipeline;

/// The most names that are kept, of each kind.
const MAX_NAMES: usize = 10_000;

#[derive(Default)]
pub struct Tables {
    /// The pipeline, and the index of the source.
    source: Option<(Arc<Pipeline>, usize)>,
    seen: BTreeSet<String>,
    /// The projections whose records have been seen.
    seen_in: BTreeSet<usize>,
    answers: HashMap<String, bool>,
}

/// Whether a name from a record's `source`, such as `shop.public.orders`, is this one from an END: `public.orders`.
pub fn is_same_table(a: &str, b: &str) -> bool {
    let ends_in =
        |long: &str, short| long.strip_suffix(short).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
    ends_in(a, b) || ends_in(b, a)
}

impl Tables {
    pub fn of(pipeline: Arc<Pipeline>, source: usize) -> Self {
        Self { source: Some((pipeline, source)), ..Self::default() }
    }

    pub fn learn(&mut self, projection: usize, table: &str) {
        if !table.is_empty() && !self.seen.contains(table) && self.seen.len() < MAX_NAMES {
            self.seen.insert(table.to_owned());
            self.seen_in.insert(projection);
            self.answers.clear();
        }
    }

    pub fn is_read(&mut self, table: &str) -> bool {
        if let Some(answer) = self.answers.get(table) {
            return *answer;
        }
        let answer = self.seen.iter().any(|seen| is_same_table(seen, table)) || self.is_named_by_a_topic(table);
        if self.answers.len() < MAX_NAMES {
            self.answers.insert(table.to_owned(), answer);
        }
        answer
    }

    fn is_named_by_a_topic(&self, table: &str) -> bool {
        let Some((pipeline, source)) = &self.source else { return false };
        let own = pipeline.spec.sources[*source].transaction_topic.as_deref().unwrap_or_default();
        let prefix = own.rsplit_once('.').map_or(own, |(prefix, _)| prefix);
        let table = table.replace(|c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c), "_");
        // Oracle's topics leave the database out.
        let short = table.split_once('.').map(|(_, rest)| rest).filter(|rest| rest.contains('.'));
        let readers =
            short.into_iter().chain([&*table]).flat_map(|name| pipeline.claimants(&format!("{prefix}.{name}")));
        let readers = BTreeSet::from_iter(readers);
        // A router often only drops the schema or changes the prefix. Its first record settles what a topic holds.
        let is_renamed = |topic: &String| {
            let is_default = topic.strip_prefix(prefix).is_some_and(|rest| rest.matches('.').count() > 1);
            !is_default && topic.rsplit('.').next() == table.rsplit('.').next()
        };
        pipeline.projections_of(*source).any(|index| {
            readers.contains(&index)
                || !self.seen_in.contains(&index)
                    && pipeline.projections()[index].listed_topics().iter().any(is_renamed)
        })
    }
}
