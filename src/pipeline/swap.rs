//! Plans a pipeline whose changed views are built beside the ones that they will replace (`rollout: swap`).
//!
//! An *outgoing* view keeps its name and its old definition, and is served meanwhile. Its new definition is a *staged*
//! view: an ordinary one, whose name has `STAGED_PREFIX`. Views that read each other are replaced together, because an
//! old view must go on reading old documents.

use std::collections::BTreeSet;
use std::sync::Arc;

use itertools::Itertools;

use super::spec::{self, Rollout, Spec};
use super::{Pipeline, View, from_spec};
use crate::base::error::{PIPELINE_INVALID, Result};

/// No name of a user's may begin like this.
pub const STAGED_PREFIX: &str = "_viewkeeper_next.";

type Names<'a> = BTreeSet<&'a str>;

/// Adds what `more` finds, until it finds nothing new.
fn closure<'a>(mut names: Names<'a>, more: impl Fn(&Names<'a>) -> Vec<&'a str>) -> Names<'a> {
    loop {
        let known = names.len();
        names.extend(more(&names));
        if names.len() == known {
            return names;
        }
    }
}

fn readers<'a>(views: &'a [spec::View], names: &Names<'_>) -> Vec<&'a str> {
    views.iter().filter(|view| view.tables().any(|table| names.contains(table))).map(|view| &*view.name).collect()
}

impl Spec {
    /// The outgoing views, and the views that read them.
    fn swapped<'a>(&'a self, outgoing: &'a [spec::View]) -> Names<'a> {
        closure(outgoing.iter().map(|view| &*view.name).collect(), |names| readers(&self.views, names))
    }

    /// The views that applications read while these outgoing views wait to be replaced.
    pub fn served(&self, outgoing: &[spec::View]) -> Vec<spec::View> {
        let swapped = self.swapped(outgoing);
        self.views.iter().filter(|view| !swapped.contains(&*view.name)).chain(outgoing).cloned().collect()
    }

    /// Those of the views that are `served` now which stay until this spec's are ready to replace them.
    pub fn outgoing(&self, served: &[spec::View]) -> Vec<spec::View> {
        let content = |views: &[spec::View], name: &str| views.iter().find(|it| it.name == name).map(|it| it.content());
        let names = served.iter().chain(&self.views).map(|view| &*view.name);
        let edited = names.filter(|name| content(served, name) != content(&self.views, name)).collect();
        let changed = closure(edited, |names| readers(&self.views, names));

        let asks = self.views.iter().filter(|view| view.rollout == Rollout::Swap).map(|view| &*view.name);
        let asks = asks.filter(|name| changed.contains(name) && served.iter().any(|old| old.name == *name));
        // A view that lost a reader would be rebuilt in place, for its `_meta`. So the old readers stay too.
        let swapped = closure(asks.collect(), |names| {
            let read = served.iter().filter(|old| names.contains(&*old.name)).flat_map(spec::View::tables);
            read.filter(|table| changed.contains(table))
                .chain(readers(&self.views, names))
                .chain(readers(served, names))
                .collect()
        });
        served.iter().filter(|old| swapped.contains(&*old.name)).cloned().collect()
    }
}

impl Pipeline {
    /// This spec's pipeline while these views wait to be replaced. With none, it is the pipeline as written.
    pub fn with_outgoing(self: &Arc<Self>, outgoing: Vec<spec::View>) -> Result<Arc<Self>> {
        if outgoing == self.outgoing {
            return Ok(self.clone());
        }
        let refusal = |why: String| {
            let names = outgoing.iter().map(|view| &view.name).join(", ");
            PIPELINE_INVALID.error(format_args!("cannot swap {names}: {why}, or use `rollout: inPlace`"))
        };
        let mut both = Spec { views: self.spec.served(&outgoing), ..self.spec.clone() };
        from_spec(self.name.clone(), both.clone()).map_err(|error| {
            let name = |text: String, (place, view): (usize, &spec::View)| {
                text.replace(&format!("spec.views[{place}]"), &format!("the old {}", view.name))
            };
            let why = both.views.iter().enumerate().fold(error.message, name);
            refusal(format!(
                "the old definition must run meanwhile, and does not fit the new projections ({why}). Keep what it \
                 reads until the swap has ended"
            ))
        })?;

        let swapped = self.spec.swapped(&outgoing);
        for mut view in self.spec.views.iter().filter(|view| swapped.contains(&*view.name)).cloned() {
            if view.publish.is_some() {
                let why =
                    format!("{} would be swapped too, and a swap publishes no events; remove its `publish`", view.name);
                return Err(refusal(why));
            }
            let embedded = view.embed.iter_mut().flat_map(|embed| embed.one.iter_mut().chain(&mut embed.many));
            let names = embedded.chain([&mut view.from, &mut view.name]);
            names.filter(|name| swapped.contains(name.as_str())).for_each(|name| name.insert_str(0, STAGED_PREFIX));
            both.views.push(view);
        }
        Ok(Arc::new(Self { spec: self.spec.clone(), outgoing, ..Self::plan(self.name.clone(), both)? }))
    }

    /// The staged views and their parts, each with its index.
    pub fn staged_views(&self) -> impl Iterator<Item = (usize, &View)> {
        self.views.iter().enumerate().filter(|(_, view)| view.is_staged())
    }

    /// Whether a view, or the view that it is a part of, is being replaced.
    pub fn is_outgoing(&self, view: &View) -> bool {
        self.outgoing.iter().any(|old| old.name == view.owner)
    }
}

impl View {
    pub fn is_staged(&self) -> bool {
        self.owner.starts_with(STAGED_PREFIX)
    }

    /// The name in the pipeline file of the view that this is, or is a part of.
    pub fn declared_name(&self) -> &str {
        self.owner.strip_prefix(STAGED_PREFIX).unwrap_or(&self.owner)
    }

    /// The name that the collection has after the swap. Unless the view is staged, that is its name now.
    pub fn final_name(&self) -> String {
        if self.is_staged() { self.name.replacen(STAGED_PREFIX, "", 1) } else { self.name.clone() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pipeline::parse;

    fn pipeline(projections: &[&str], views: &str) -> Arc<Pipeline> {
        let projections =
            projections.iter().map(|name| format!("{{name: {name}, topic: {name}, key: [id]}}")).join(", ");
        let spec = format!("{{projections: [{projections}], views: [{views}]}}");
        let text =
            format!("{{apiVersion: viewkeeper.dev/v1alpha1, kind: Pipeline, metadata: {{name: p}}, spec: {spec}}}");
        Arc::new(parse(&text).unwrap())
    }

    fn swapping(old: &Pipeline, new: &Arc<Pipeline>) -> Result<Arc<Pipeline>> {
        new.with_outgoing(new.spec.outgoing(&old.spec.served(&old.outgoing)))
    }

    fn names(old: &str, new: &str) -> String {
        let running = swapping(&pipeline(&["t"], old), &pipeline(&["t"], new)).unwrap();
        running.views.iter().map(|view| view.name.replace(STAGED_PREFIX, "+")).sorted().join(" ")
    }

    #[test]
    fn only_a_changed_view_that_is_served_is_staged() {
        let old = "{name: a, from: t}";
        assert_eq!(names(old, "{name: a, from: t, rollout: swap, indexes: [{fields: [x]}]}"), "a");
        assert_eq!(names(old, "{name: a, from: t, fields: [x]}"), "a");
        assert_eq!(names(old, "{name: b, from: t, rollout: swap}"), "b");
        assert_eq!(names(old, "{name: a, from: t, fields: [x], rollout: swap}"), "+a a");
    }

    #[test]
    fn views_that_read_each_other_are_staged_together() {
        let old = "{name: a, from: t}, {name: b, from: a}, {name: c, from: t}";
        let new = "{name: a, from: t, fields: [x]}, {name: b, from: a, rollout: swap}, {name: c, from: t, fields: [x]}";
        assert_eq!(names(old, new), "+a +b a b c");
        let new = "{name: a, from: t, fields: [x], rollout: swap}, {name: b, from: a}, {name: d, from: b}";
        assert_eq!(names(old, new), "+a +b +d a b");
        assert_eq!(names(old, "{name: a, from: t, fields: [x], rollout: swap}"), "+a a b");
        // The old b needs the removed a.
        assert_eq!(names(old, "{name: b, from: t, rollout: swap}"), "+b a b");
        assert_eq!(names(old, "{name: a, from: t}, {name: b, from: a, fields: [x], rollout: swap}"), "+b a b");
    }

    #[test]
    fn the_old_spec_cancels_and_a_third_replaces_only_the_staged_view() {
        let version =
            |field: &str| pipeline(&["t"], &format!("{{name: a, from: t, fields: [{field}], rollout: swap}}"));
        let running = swapping(&version("x"), &version("w")).unwrap();
        assert_eq!(running.views[0].definition, version("x").views[0].definition);
        assert!(swapping(&running, &version("x")).unwrap().outgoing.is_empty());
        assert_eq!(swapping(&running, &version("z")).unwrap().outgoing, version("x").spec.views);
    }

    #[test]
    fn a_swap_that_cannot_keep_its_promise_is_refused() {
        let old = pipeline(&["t"], "{name: a, from: t}");
        let error = swapping(&old, &pipeline(&["u"], "{name: a, from: u, rollout: swap}")).unwrap_err();
        assert!(error.message.contains("the old a.from") && error.message.contains("Keep what it reads"), "{error}");
        let new = "{name: a, from: t, fields: [x], rollout: swap}, {name: b, from: a, publish: {topic: out}}";
        let error = swapping(&old, &pipeline(&["t"], new)).unwrap_err();
        assert!(error.message.contains("b would be swapped too"), "{error}");
    }
}
