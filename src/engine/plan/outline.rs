//! Reads off what the registration and the completeness check have decided for each projection and view, and chooses
//! the ones to rehearse. Does no I/O.

use itertools::Itertools;
use serde::Serialize;

use super::Rehearsal;
use super::report::{Change, ProjectionPlan, ViewPlan};
use crate::engine::completeness::steps::Step;
use crate::pipeline::View;
use crate::pipeline::spec::Rollout;
use crate::projection::stage::Feeds;
use crate::store::formats::checkpoint::{Checkpoint, Halt};
use crate::store::formats::reload::Request;

/// The settings of a projection that decide nothing about its rows.
const NOT_OF_ROWS: [&str; 3] = ["indexes", "publish", "source"];

/// The names of the settings that differ.
fn changed_settings<T: Serialize>(old: &T, new: &T) -> Vec<String> {
    let [old, new] = [old, new].map(|settings| serde_json::json!(settings));
    let names = [&new, &old].into_iter().filter_map(|it| it.as_object()).flat_map(|it| it.keys()).unique();
    names.filter(|name| old.get(name) != new.get(name)).cloned().collect()
}

fn naming(settings: &[String]) -> Option<String> {
    (!settings.is_empty()).then(|| format!("its settings have changed: {}", settings.join(", ")))
}

impl Rehearsal<'_> {
    pub(super) fn outline(&mut self) {
        let pipeline = self.context.pipeline.clone();
        (0..pipeline.projections().len()).for_each(|index| self.outline_projection(index));
        self.choose_views();
        self.note_standing_halts();
        for (index, view) in pipeline.whole_views().filter(|(_, view)| !pipeline.is_outgoing(view)) {
            let plan = self.outline_view(index, view);
            self.report.views.push(plan);
        }

        let (Some(old), new) = (self.running.as_ref().map(|running| &running.pipeline), &pipeline.spec) else { return };
        for old in old.projections().iter().filter(|old| new.projections.iter().all(|it| it.name != old.name)) {
            let (name, action) = (old.name.clone(), Change::Removed);
            self.report.projections.push(ProjectionPlan { name, action, ..Default::default() });
        }
        for (_, old) in old.declared_views().filter(|(_, old)| new.views.iter().all(|it| it.name != old.name)) {
            self.report.views.push(ViewPlan { name: old.name.clone(), action: Change::Removed, ..Default::default() });
        }
    }

    /// The reload that a projection is about to begin, is asked to do, or is in.
    fn reload(&self, index: usize) -> Option<&Request> {
        let (stream, stored) = (&self.context.streams[index], &self.sample.stored);
        match (&self.sample.findings[index].step, stored.of(stream).first()?) {
            (Some(Step::Reload { request, .. }), _) => Some(request),
            (_, first) => {
                let wanted = stored.bases.get(&stream.name).and_then(|basis| basis.wanted.as_ref());
                wanted.or(first.reload.as_ref().map(|reload| &reload.request))
            }
        }
    }

    fn outline_projection(&mut self, index: usize) {
        let new = &self.context.pipeline.projections()[index];
        let old = self.running.iter().flat_map(|it| it.pipeline.projections()).find(|old| old.name == new.name);
        let settings = old.map(|old| changed_settings(old, new)).unwrap_or_default();
        let reload = self.reload(index);
        let action = match reload {
            _ if old.is_none() => Change::Added,
            Some(request) if request.reads => Change::Reloaded,
            Some(_) => Change::Converted,
            None if settings.is_empty() => Change::Unchanged,
            None => Change::Updated,
        };
        let named = naming(&settings);
        let cause = reload.map(|it| it.cause.clone()).filter(|it| !named.iter().any(|named| named.starts_with(it)));
        let is_chosen = old.is_none() || reload.is_some() || settings.iter().any(|it| !NOT_OF_ROWS.contains(&&**it));
        let (name, because) = (new.name.clone(), named.into_iter().chain(cause).collect());
        self.chosen.extend(is_chosen.then_some(index));
        self.report.projections.push(ProjectionPlan { name, action, because, ..Default::default() });
    }

    /// Whether the view's definition is not the one that is served now.
    fn is_redefined(&self, view: usize) -> bool {
        let (generation, stream) = (self.context.registration.generation, self.context.triggers_of(view));
        self.context.pipeline.views[view].is_staged()
            || matches!(self.context.streams[stream].feeds, Feeds::View { since, .. } if since == generation)
    }

    /// Whether the view's stored documents are not what the service will make of them, whatever the change.
    fn is_unfinished(&self, view: usize) -> bool {
        let index = self.context.triggers_of(view);
        let (stream, sample) = (&self.context.streams[index], &self.sample);
        sample.is_backfilling(stream)
            || sample.findings[index].step.is_some()
            || sample.problem(index).is_some()
            || sample.stored.of(stream).iter().any(Checkpoint::is_stopped)
    }

    fn choose_views(&mut self) {
        let views = &self.context.pipeline.views;
        let is_unreliable =
            |index: &usize| views[*index].upstream.iter().chain([index]).any(|&it| self.is_unfinished(it));
        // A new index or `onError` rebuilds nothing, but applies to the documents that have yet to be built.
        let is_edited = |view: &View| self.running.iter().any(|it| !it.pipeline.spec.views.contains(&view.spec));
        let is_affected = |index: &usize| {
            self.is_redefined(*index)
                || views[*index].projections.iter().any(|read| self.chosen.contains(read))
                || !views[*index].is_part() && is_edited(&views[*index]) && is_unreliable(index)
        };
        let is_staying = |index: &usize| !self.context.pipeline.is_outgoing(&views[*index]);
        let affected = (0..views.len()).filter(is_staying).filter(is_affected).collect_vec();
        let inputs = affected.iter().flat_map(|&index| views[index].upstream.iter().copied());
        let chosen = inputs.filter(is_unreliable).chain(affected.iter().copied()).collect_vec();
        self.chosen.extend(chosen.into_iter().map(|index| self.context.triggers_of(index)));
    }

    /// Warns of what is broken now, and is not rehearsed because the change does not touch it.
    fn note_standing_halts(&mut self) {
        let (context, stored) = (&self.context, &self.sample.stored);
        for (index, stream) in context.streams.iter().enumerate().filter(|(index, _)| !self.chosen.contains(index)) {
            let halt = stored.of(stream).iter().find_map(|at| at.halt.as_ref()).map(Halt::error);
            let held = || self.sample.problem(index).filter(|_| stored.held(stream) > 0).cloned();
            let place = format!("{} fails now, apart from this change", context.owner(stream).unwrap_or(&stream.name));
            self.report.warnings.extend(halt.or_else(held).map(|error| (&error.within(place)).into()));
        }
    }

    fn outline_view(&self, index: usize, view: &View) -> ViewPlan {
        let (pipeline, name) = (&self.context.pipeline, view.declared_name());
        let running = || self.running.iter().flat_map(|it| it.pipeline.whole_views()).map(|(_, old)| old);
        let mut plan = ViewPlan { name: name.to_owned(), on_error: view.spec.on_error, ..ViewPlan::default() };
        let Some(old) = running().find(|old| old.name == name) else {
            plan.because.extend(view.is_staged().then(|| "it appears when the views that it reads are swapped".into()));
            return ViewPlan { action: Change::Added, ..plan };
        };
        // A staged view's own spec has the staged names.
        let written = pipeline.spec.views.iter().find(|it| it.name == name).unwrap_or(&view.spec);
        plan.because.extend(naming(&changed_settings(&old.spec, written)));
        if !view.is_staged() && running().any(|old| old.is_staged() && old.declared_name() == name) {
            plan.because.push("the swap that is under way is cancelled".to_owned());
        }
        let is_rebuilt =
            |read: &&str| self.report.views.iter().any(|it| it.name == *read && it.action == Change::Rebuilt);
        let rebuilt = written.tables().unique().filter(is_rebuilt).filter(|_| self.is_redefined(index));
        plan.because.extend(rebuilt.map(|read| format!("it reads the view {read}, which is rebuilt")));
        for read in view.projections.iter().filter(|read| self.chosen.contains(read)) {
            let ProjectionPlan { name, action, .. } = &self.report.projections[*read];
            plan.because.push(format!("it depends on the projection {name}, which is {}", <&str>::from(action)));
        }
        let ranks = |view: &View| view.is_read.then(|| view.rankings.iter().map(|it| it.rank_name()).collect_vec());
        if ranks(old) != ranks(view) {
            plan.because.push("other views need something else from its `_meta`".to_owned());
        }

        let is_chosen = self.chosen.contains(&self.context.triggers_of(index));
        if self.is_redefined(index) || view.projections.iter().any(|&read| self.reload(read).is_some()) {
            let rollout = if view.is_staged() { Rollout::Swap } else { Rollout::InPlace };
            (plan.action, plan.rollout) = (Change::Rebuilt, Some(rollout));
        } else if is_chosen || !plan.because.is_empty() {
            plan.action = Change::Updated;
        }
        if is_chosen && plan.because.is_empty() {
            plan.because.push(match plan.action {
                Change::Rebuilt => "this release builds it differently".to_owned(),
                _ => "it is stopped, or has documents that are not built, and a changed view reads it".to_owned(),
            });
        }
        plan
    }
}
