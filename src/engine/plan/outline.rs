//! Reads off what the registration and the completeness check have decided for each projection and view, and chooses
//! the ones to rehearse. Does no I/O.

use itertools::Itertools;
use serde::Serialize;

use super::Rehearsal;
use super::report::{Change, ProjectionPlan, ViewPlan};
use crate::engine::completeness::steps::Step;
use crate::pipeline::spec::Rollout;
use crate::pipeline::{Table, View};
use crate::projection::stage::Feeds;
use crate::store::formats::checkpoint::Checkpoint;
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
        for (index, view) in pipeline.declared_views() {
            let plan = self.outline_view(index, view);
            self.report.views.push(plan);
        }

        let Some(old) = self.running.as_ref().map(|running| &running.pipeline.spec) else { return };
        let (action, is_gone) =
            (Change::Removed, |name: &&String| !self.context.stream_names().contains(&name.as_str()));
        let projections = old.projections.iter().map(|it| &it.name).filter(is_gone).cloned();
        self.report.projections.extend(projections.map(|name| ProjectionPlan { name, action, ..Default::default() }));
        let views = old.views.iter().map(|it| &it.name).filter(is_gone).cloned();
        self.report.views.extend(views.map(|name| ViewPlan { name, action, ..Default::default() }));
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

    /// Whether this generation brings the view's definition.
    fn is_redefined(&self, view: usize) -> bool {
        let (generation, stream) = (self.context.registration.generation, self.context.triggers_of(view));
        matches!(self.context.streams[stream].feeds, Feeds::View { since, .. } if since == generation)
    }

    /// Whether the view's stored documents are not what the service will make of them, whatever the change.
    fn is_unfinished(&self, view: usize) -> bool {
        let index = self.context.triggers_of(view);
        let (stream, sample) = (&self.context.streams[index], &self.sample);
        sample.is_backfilling(stream)
            || sample.findings[index].step.is_some()
            || sample.stored.of(stream).iter().any(Checkpoint::is_stopped)
    }

    fn choose_views(&mut self) {
        let views = &self.context.pipeline.views;
        let is_affected = |index: &usize| {
            self.is_redefined(*index) || views[*index].projections.iter().any(|read| self.chosen.contains(read))
        };
        let affected = (0..views.len()).filter(is_affected).collect_vec();
        let inputs = affected.iter().flat_map(|&index| views[index].upstream.iter().copied());
        let is_unreliable =
            |index: &usize| views[*index].upstream.iter().chain([index]).any(|&it| self.is_unfinished(it));
        let chosen = inputs.filter(is_unreliable).chain(affected.iter().copied()).collect_vec();
        self.chosen.extend(chosen.into_iter().map(|index| self.context.triggers_of(index)));
    }

    fn outline_view(&self, index: usize, view: &View) -> ViewPlan {
        let pipeline = &self.context.pipeline;
        let old =
            self.running.iter().flat_map(|it| it.pipeline.declared_views()).find(|(_, old)| old.name == view.name);
        let mut plan = ViewPlan { name: view.name.clone(), on_error: view.spec.on_error, ..ViewPlan::default() };
        let Some((_, old)) = old else { return ViewPlan { action: Change::Added, ..plan } };
        plan.because.extend(naming(&changed_settings(&old.spec, &view.spec)));

        let tables = view.written.iter().map(|node| node.table).unique_by(|table| pipeline.collection(*table));
        for name in tables.filter(|table| !matches!(table, Table::Projection(_))).map(|it| pipeline.collection(it)) {
            let read = self.report.views.iter().find(|it| it.name == name && it.action == Change::Rebuilt);
            let is_passed_on = self.is_redefined(index) && read.is_some();
            plan.because.extend(is_passed_on.then(|| format!("it reads the view {name}, which is rebuilt")));
        }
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
            let rollout = if self.is_redefined(index) { view.spec.rollout } else { Rollout::InPlace };
            (plan.action, plan.rollout) = (Change::Rebuilt, Some(rollout));
        } else if is_chosen || !plan.because.is_empty() {
            plan.action = Change::Updated;
        }
        if is_chosen && plan.because.is_empty() {
            plan.because.push(match plan.action {
                Change::Rebuilt => "this release builds it differently".to_owned(),
                _ => "it is stopped or not fully built, and a changed view reads it".to_owned(),
            });
        }
        plan
    }
}
