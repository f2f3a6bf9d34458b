//! Decides how the views of transactional sources may be built, and what their transaction markers should say.
//!
//! A view is *behind* once it may have triggers. No step builds it then, and its sources' next transactions wait until
//! it has caught up. It does that in one commit if it can. If not, its marker first stops saying `whole`, and its
//! triggers are built in batches. A view waits while a view that it reads is behind or is being backfilled, so each
//! document is whole.

use std::collections::{BTreeMap, BTreeSet};

use crate::base::error::Attempt;
use crate::engine::worker::partitions::{Partitions, State};
use crate::kafka::Partition;
use crate::projection::stage::Context;
use crate::store::Session;
use crate::store::formats::checkpoint::Checkpoint;
use crate::store::formats::transactions::{Ended, TransactionMarker};

/// What is committed of one source.
#[derive(Debug, Clone, Default)]
pub struct Committed {
    pub is_open: bool,
    pub last: Option<Ended>,
    pub topic_id: String,
}

/// By the stream of its transaction topic. A source whose topic has never existed has no entry.
pub type Sources = BTreeMap<usize, Committed>;

/// A trigger partition, as of when no lane had it.
#[derive(Debug, Clone, Copy, Default)]
struct Seen {
    /// Whether it is building its triggers: it is not stopped, and waits for no backfill.
    is_running: bool,
    awaits_backfill: bool,
    has_backfill: bool,
    has_held: bool,
    settled: i64,
}

struct Followed {
    /// The streams of its sources' transaction topics.
    sources: BTreeSet<usize>,
    /// The index of the view that it is a part of, or its own.
    owner: usize,
    partitions: Vec<(Partition, Seen)>,
    is_behind: bool,
    /// While it is behind: the offsets that its partitions must reach.
    ends: Option<BTreeMap<Partition, i64>>,
}

pub struct Views {
    /// By index, so each comes after the views that it reads.
    followed: BTreeMap<usize, Followed>,
    /// As stored, by id. `None` until they have been read.
    markers: Option<BTreeMap<String, TransactionMarker>>,
}

impl Committed {
    pub fn of(checkpoint: &Checkpoint) -> Self {
        let sequence = checkpoint.sequence.as_deref();
        let (is_open, last) = (checkpoint.is_open(), sequence.and_then(|it| it.last.clone()));
        Self { is_open, last, topic_id: checkpoint.topic_id.clone() }
    }
}

impl Views {
    pub fn new(context: &Context) -> Self {
        let views = &context.pipeline.views;
        let follow = |index: usize| {
            let sources = Some(context.transactions_of_view(index)).filter(|sources| !sources.is_empty())?;
            let owner = views.iter().position(|other| other.name == views[index].owner).unwrap_or(index);
            let all =
                Partition::all(&context.streams[context.triggers_of(index)].topic, context.trigger_partitions(index));
            let partitions = all.into_iter().map(|partition| (partition, Seen::default())).collect();
            Some((index, Followed { sources, owner, partitions, is_behind: true, ends: None }))
        };
        Self { followed: (0..views.len()).filter_map(follow).collect(), markers: None }
    }

    /// Call after a take-over, since another replica may have worked meanwhile.
    pub fn forget(&mut self) {
        self.markers = None;
        self.fall_behind(&self.followed.keys().copied().collect());
    }

    /// `views` must include every view that reads one of them.
    pub fn fall_behind(&mut self, views: &BTreeSet<usize>) {
        for (_, view) in self.followed.iter_mut().filter(|(index, _)| views.contains(index)) {
            (view.is_behind, view.ends) = (true, None);
        }
    }

    pub fn of_source(&self, source: usize) -> BTreeSet<usize> {
        self.followed.iter().filter(|(_, view)| view.sources.contains(&source)).map(|(index, _)| *index).collect()
    }

    pub fn observe(&mut self, partitions: &Partitions) {
        for (partition, seen) in self.followed.values_mut().flat_map(|view| &mut view.partitions) {
            *seen = match partitions.slots.get(partition).map(|slot| &slot.state) {
                Some(State::Busy { .. }) => continue,
                Some(State::Ready(claim)) => {
                    let at = &claim.part.checkpoint;
                    Seen {
                        is_running: at.halt.is_none() && !at.awaits_backfill(),
                        awaits_backfill: at.awaits_backfill(),
                        has_backfill: at.backfill.is_some(),
                        has_held: at.held > 0,
                        settled: at.settled(),
                    }
                }
                _ => Seen::default(),
            };
        }
    }

    /// Notes which views have caught up. No partition may be waiting to be taken over, as it may have triggers to send.
    pub async fn settle(&mut self, context: &Context, session: &mut dyn Session, sources: &Sources) -> Attempt<()> {
        if self.markers.is_none() {
            let stored = TransactionMarker::load_all(session, context.name()).await?;
            self.markers = Some(stored.into_iter().map(|marker| (marker.id.clone(), marker)).collect());
        }
        for index in self.catching_up(context, sources) {
            if self.reads_one_behind(context, index).next().is_some() {
                continue;
            }
            let Some(view) = self.followed.get_mut(&index) else { continue };
            if view.ends.is_none() {
                let all = view.partitions.iter().map(|(partition, _)| partition.clone()).collect();
                view.ends = Some(context.deps.broker.high_watermarks(all).await?);
            }
            let end = |partition| view.ends.as_ref().and_then(|ends| ends.get(partition)).copied();
            view.is_behind = view.partitions.iter().any(|(it, seen)| end(it).is_none_or(|end| seen.settled < end));
        }
        Ok(())
    }

    fn any(&self, index: usize, holds: impl Fn(&Seen) -> bool) -> bool {
        self.followed.get(&index).is_some_and(|view| view.partitions.iter().any(|(_, seen)| holds(seen)))
    }

    pub fn is_behind(&self, index: usize) -> bool {
        self.followed.get(&index).is_some_and(|view| view.is_behind)
    }

    fn reads_one_behind(&self, context: &Context, index: usize) -> impl Iterator<Item = usize> {
        context.pipeline.views[index].upstream.iter().copied().filter(|read| self.is_behind(*read))
    }

    fn is_open(&self, index: usize, sources: &Sources) -> bool {
        let mut own = self.followed.get(&index).into_iter().flat_map(|view| &view.sources);
        own.any(|source| sources.get(source).is_some_and(|source| source.is_open))
    }

    /// Whether what the view reads may mix several states: a source is open, or a view is being backfilled.
    fn has_mixed_inputs(&self, context: &Context, index: usize, sources: &Sources) -> bool {
        self.is_open(index, sources)
            || context.pipeline.views[index].upstream.iter().any(|&read| self.any(read, |seen| seen.has_backfill))
    }

    /// Whether the view is behind, and nothing keeps it or the views that it reads from catching up.
    fn can_catch_up(&self, context: &Context, index: usize, sources: &Sources) -> bool {
        self.is_behind(index)
            && !self.has_mixed_inputs(context, index, sources)
            && self.reads_one_behind(context, index).chain([index]).all(|it| !self.any(it, |seen| !seen.is_running))
    }

    pub fn catching_up(&self, context: &Context, sources: &Sources) -> Vec<usize> {
        self.followed.keys().copied().filter(|index| self.can_catch_up(context, *index, sources)).collect()
    }

    /// Whether some documents are wrong whatever the triggers say: they are being backfilled, or held.
    fn is_unfinished(&self, context: &Context, index: usize) -> bool {
        let mut all = context.pipeline.views[index].upstream.iter().copied().chain([index]);
        all.any(|it| self.any(it, |seen| seen.has_backfill || seen.has_held))
    }

    /// Whether a marker tells the view's readers that its documents are all of one moment.
    pub fn is_called_whole(&self, context: &Context, index: usize) -> bool {
        let Some(view) = self.followed.get(&index) else { return false };
        let name = &context.pipeline.views[view.owner].name;
        self.markers.as_ref().is_none_or(|all| all.values().any(|marker| marker.view == *name && marker.whole))
    }

    /// Whether the view's triggers and background work must wait.
    pub fn is_withheld(&self, context: &Context, index: usize, sources: &Sources) -> bool {
        self.followed.contains_key(&index)
            && (self.has_mixed_inputs(context, index, sources)
                || self.reads_one_behind(context, index).next().is_some()
                || (self.is_behind(index) || self.is_unfinished(context, index))
                    && self.is_called_whole(context, index))
    }

    /// Whether a step may build the view.
    pub fn is_current(&self, context: &Context, index: usize, sources: &Sources) -> bool {
        let mut all = context.pipeline.views[index].upstream.iter().copied().chain([index]);
        !self.has_mixed_inputs(context, index, sources)
            && !all.any(|it| self.is_behind(it) || self.any(it, |seen| !seen.is_running || seen.has_held))
    }

    /// Whether a backfill that has yet to begin will build all the view's documents.
    pub fn awaits_backfill(&self, index: usize) -> bool {
        !self.any(index, |seen| !seen.awaits_backfill)
    }

    /// The views to bring up to date in one commit: all that can be, or only the first one with its parts.
    pub fn for_one_commit(&self, context: &Context, sources: &Sources, is_single: bool) -> BTreeSet<usize> {
        let (candidates, mut chosen) = (self.catching_up(context, sources), BTreeSet::new());
        for &owner in candidates.iter().filter(|index| self.followed[index].owner == **index) {
            let is_covered = |read: usize| chosen.contains(&read) || self.followed[&read].owner == owner;
            if self.is_called_whole(context, owner)
                && !self.is_unfinished(context, owner)
                && self.reads_one_behind(context, owner).all(is_covered)
                && (chosen.is_empty() || !is_single)
            {
                chosen.extend(candidates.iter().filter(|index| self.followed[index].owner == owner));
            }
        }
        chosen
    }

    pub fn caught_up(&mut self, views: &BTreeSet<usize>) {
        self.followed.iter_mut().for_each(|(index, view)| view.is_behind &= !views.contains(index));
    }

    /// The markers that must be written, each with whether it is stored. The commit brings the views in `built` up to
    /// date, and those in `split` are about to be built in batches.
    pub fn changed_markers(
        &self,
        context: &Context,
        sources: &Sources,
        (built, split): (&BTreeSet<usize>, &BTreeSet<usize>),
    ) -> Vec<(TransactionMarker, bool)> {
        let Some(stored) = &self.markers else { return Vec::new() };
        let mut changed = Vec::new();
        for (stream, source) in context.transaction_streams() {
            let (Some(committed), source) = (sources.get(&stream), &context.pipeline.spec.sources[source].name) else {
                continue;
            };
            for (&index, _) in self.followed.iter().filter(|(at, it)| it.owner == **at && it.sources.contains(&stream))
            {
                let view = &context.pipeline.views[index].name;
                let id = TransactionMarker::id_of(view, source);
                let (old, is_finished) = (stored.get(&id), !self.is_unfinished(context, index));
                let new = if !self.is_behind(index) || built.contains(&index) {
                    let (transaction, offset) = committed.last.clone().map(|last| (last.id, last.offset)).unzip();
                    let (pipeline, view, source) = (context.name().to_owned(), view.clone(), source.clone());
                    let topic_id = committed.topic_id.clone();
                    TransactionMarker { id, pipeline, view, source, transaction, offset, topic_id, whole: is_finished }
                } else if let Some(old) = old {
                    let may_stay = self.is_open(index, sources) || self.can_catch_up(context, index, sources);
                    let whole = old.whole && is_finished && may_stay && !split.contains(&index);
                    TransactionMarker { whole, ..old.clone() }
                } else {
                    continue;
                };
                changed.extend((old != Some(&new)).then_some((new, old.is_some())));
            }
        }
        changed
    }

    pub fn stored(&mut self, markers: Vec<(TransactionMarker, bool)>) {
        if let Some(stored) = &mut self.markers {
            stored.extend(markers.into_iter().map(|(marker, _)| (marker.id.clone(), marker)));
        }
    }
}
