//! Converts a block's dependency to nodes of the view's tree: finds the condition that its `on` names, and the
//! dependency that it joins from.

use super::block::{Binding, Reader, Rows, Scope};
use super::condition::{self, Join};
use super::expr::OUT_OF_REACH;
use super::located::{At, all};
use super::relations::{Relation, infer_key};
use super::sources::STATE;
use super::tree::ROOT;
use crate::pipeline::spec::Deletes;
use crate::pipeline::suggestion;

pub const IDENTIFIER: &str = "_identifier";
pub const KEYS: [&str; 6] = ["type", "on", "aliasOf", "useAlias", "identifierQueryMapping", "onStates"];

/// The projection that a dependency reads.
pub fn collection<'a>(name: &'a str, body: &At<'a>) -> &'a str {
    body.value["aliasOf"].as_str().unwrap_or(name)
}

/// Reads `identifierQueryMapping` as pairs of a field and the identifier's key that it must equal. Returns `Some(None)`
/// if there is no mapping, and `None` after reporting a problem.
pub fn identifier_mapping<'a>(body: &At<'a>) -> Option<Option<Vec<(&'a str, &'a str)>>> {
    let Some(mapping) = body.get("identifierQueryMapping") else { return Some(None) };
    let pair = |(field, at): (&'a str, At<'a>)| {
        let key = at.text()?.strip_prefix("_identifier.");
        Some((field, key.or_else(|| at.lost("only a key of the identifier can stand here"))?))
    };
    all(mapping.entries()?.into_iter().map(pair)).map(Some)
}

impl<'a> Reader<'a, '_> {
    pub fn dependency(&mut self, name: &'a str, at: &At<'a>, scope: &Scope<'a>, is_join: bool) -> Binding {
        let mut resolve = || {
            let kind = at.need("type")?;
            match kind.text()? {
                "projection" => self.projection(name, at, scope, is_join).map(Binding::Rows),
                "config" if self.blocks.get(name).is_some() => at.object(&["type"]).map(|_| Binding::Block),
                "config" if at.get("_select").is_some() => at.lost("a choice between blocks goes in the mapping"),
                "config" => {
                    let blocks: Vec<_> = self.blocks.entries()?.into_iter().map(|(name, _)| name).collect();
                    at.invalid(format_args!("there is no block {name:?}; {}", suggestion(name, &blocks)))
                }
                other => kind.invalid(format_args!("unknown type; {}", suggestion(other, &["projection", "config"]))),
            }
        };
        resolve().unwrap_or(Binding::Lost)
    }

    /// The conditions that a dependency's `on` can mean. Names are unique only within a pair of projections.
    fn named(&self, name: &'a str, body: &At<'a>) -> impl Iterator<Item = &Relation<'a>> {
        let (on, to) = (body.value["on"].as_str(), collection(name, body));
        self.relations.iter().flatten().filter(move |relation| Some(relation.name) == on && relation.to == to)
    }

    fn reads(&self, node: usize, projection: &str) -> bool {
        self.sources.all[self.tree.nodes[node].source].is_called(projection)
    }

    /// The dependencies in scope that a condition can join from: the one that `useAlias` names, or else the one named
    /// after the projection `from`, or else that projection's aliases, innermost first.
    fn origins(&self, from: &str, body: &At<'a>, scope: &Scope<'a>) -> Vec<(&'a str, Binding)> {
        let fits = |binding: &Binding| match binding {
            Binding::Rows(rows) => rows.nodes().into_iter().any(|node| self.reads(node, from)),
            other => matches!(other, Binding::Lost),
        };
        let alias = body.value["useAlias"].as_str();
        let fitting = scope.names.iter().rev().filter(|(_, binding)| fits(binding)).cloned();
        match fitting.clone().find(|(name, _)| *name == alias.unwrap_or(from)) {
            Some(named) => vec![named],
            None if alias.is_some() => Vec::new(),
            None => fitting.filter(|(_, binding)| matches!(binding, Binding::Rows(_))).collect(),
        }
    }

    /// Whether the dependency that this one joins from is already in scope.
    pub fn is_ready(&self, name: &'a str, at: &At<'a>, scope: &Scope<'a>) -> bool {
        let mut relations = self.named(name, at).peekable();
        relations.peek().is_none() || relations.any(|relation| !self.origins(relation.from, at, scope).is_empty())
    }

    fn projection(&mut self, name: &'a str, body: &At<'a>, scope: &Scope<'a>, is_join: bool) -> Option<Rows> {
        self.count_steps(1)?;
        if let Some(select) = body.get("_select") {
            body.object(&["type", "_select"]);
            let each = |reader: &mut Self, body: &At<'a>| reader.projection(name, body, scope, is_join);
            return self.select(&select, scope, Rows::Nothing, each).map(Rows::Select);
        }
        body.object(&KEYS)?;
        all(["aliasOf", "useAlias"].iter().filter_map(|key| body.get(key)).map(|alias| alias.text()))?;
        let (on, to) = (body.need("on")?, collection(name, body));
        let key = infer_key(self.relations.as_deref().unwrap_or_default(), to);
        let source = self.sources.get(to, key, body);
        let states = self.states(body, source)?;
        if on.text()? == IDENTIFIER {
            let join = Join { matches: self.by_identifier(body, source)?, ..states };
            let root = self.tree.reach(scope.level, ROOT, self.sources).or_else(|| body.lost(OUT_OF_REACH))?;
            return Some(Rows::Node(self.tree.add(name, source, Some(root), is_join, join)));
        }
        if let Some(mapping) = body.get("identifierQueryMapping") {
            mapping.note("it has no effect without \"on\": \"_identifier\"");
        }
        let (from, is_many, condition, origin) = self.relation(name, body, &on, scope)?;
        match (is_many, is_join) {
            (true, false) => on.lose(
                "it is oneToMany but not the joinDependency, so only its first row is read; choose that row with \
                 `sort`, or make the embed a `many`",
            ),
            (false, true) => on.note("the condition lacks oneToMany, but as the joinDependency it gives every match"),
            _ => {}
        }
        let Some(start) = origin.nodes().into_iter().find(|node| self.reads(*node, from)) else { return Some(origin) };
        let join =
            condition::translate(&condition, &mut self.sources.all, self.tree.nodes[start].source, source, states)?;
        if is_join {
            self.sources.all[source].drop_key_if_shared(|column| join.matches.contains_key(column));
        }
        self.below(&origin, &mut |reader, node| {
            if !reader.reads(node, from) {
                return Some(Rows::Nothing);
            }
            let parent = reader.tree.reach(scope.level, node, reader.sources).or_else(|| body.lost(OUT_OF_REACH))?;
            Some(Rows::Node(reader.tree.add(name, source, Some(parent), is_join, join.clone())))
        })
    }

    /// Replaces each node in `rows` with the result of `each`, in every branch of a `_select`.
    fn below(&mut self, rows: &Rows, each: &mut impl FnMut(&mut Self, usize) -> Option<Rows>) -> Option<Rows> {
        match rows {
            Rows::Node(node) => each(self, *node),
            Rows::Nothing => Some(Rows::Nothing),
            Rows::Select(select) => {
                self.count_steps(1 + select.size())?;
                select.try_map(|rows| self.below(rows, each)).map(Rows::Select)
            }
        }
    }

    /// Resolves `on`. Returns the condition's `from`, `oneToMany` and filter, and the rows that it joins from.
    fn relation(
        &self,
        name: &'a str,
        body: &At<'a>,
        on: &At<'a>,
        scope: &Scope<'a>,
    ) -> Option<(&'a str, bool, At<'a>, Rows)> {
        let (wanted, to) = (on.text()?, collection(name, body));
        let relations = self.relations.as_ref().or_else(|| self.blocks.invalid("its erSchema.json is missing"))?;
        let Some(first) = self.named(name, body).next() else {
            let known: Vec<_> = relations.iter().filter(|own| own.to == to).map(|own| own.name).collect();
            return on.invalid(format_args!("no condition {wanted:?} leads to {to}; {}", suggestion(wanted, &known)));
        };
        for &Relation { from, is_many, ref condition, .. } in self.named(name, body) {
            let origins = self.origins(from, body, scope);
            let Some((origin, binding)) = origins.first() else { continue };
            if origins.len() > 1 {
                on.note(format_args!("several dependencies are {from}; without useAlias it starts from {origin}"));
            }
            let Binding::Rows(rows) = binding else { return on.lost(format_args!("left out with {origin}")) };
            return Some((from, is_many, condition.clone(), rows.clone()));
        }
        if scope.names.iter().any(|(_, binding)| matches!(binding, Binding::Lost)) {
            return on.lost(format_args!("left out, as no dependency on {} was carried over", first.from));
        }
        on.invalid(match body.value["useAlias"].as_str() {
            Some(alias) => format!("it starts from {}, and there is no such dependency called {alias:?}", first.from),
            None => format!("it starts from {}, which is not a dependency here", first.from),
        })
    }

    /// Converts `onStates` to a `Join` that filters by state. The caller adds the `matches`.
    pub fn states(&self, body: &At<'a>, source: usize) -> Option<Join> {
        let source = &self.sources.all[source];
        let wants_others = body.get("onStates").is_some_and(|states| *states.value != serde_json::json!(["PUBLIC"]));
        if source.maps_state || source.is_view && wants_others {
            return body.lost("the states of a view's documents are not carried over; test them with `where`");
        }
        let Some(at) = body.get("onStates") else { return Some(Join::default()) };
        let states = at.texts()?;
        let is_soft = source.projection.deletes == Deletes::Soft;
        let absent = states.iter().filter(|state| **state != "PUBLIC" && (**state != "DELETED" || !is_soft));
        absent.for_each(|state| at.note(format_args!("no row of this projection is ever in the state {state:?}")));
        let include_deleted = is_soft && states.contains(&"DELETED");
        let tests = match (states.contains(&"PUBLIC"), include_deleted) {
            (true, _) => Vec::new(),
            (false, true) => vec![format!("row.{STATE} == 'DELETED'")],
            (false, false) => vec!["false".to_owned()],
        };
        Some(Join { tests, include_deleted, ..Join::default() })
    }

    /// The `match` of a second dependency on `_identifier`. It joins to the root, which holds the identifier's values.
    fn by_identifier(&self, body: &At<'a>, source: usize) -> Option<std::collections::BTreeMap<String, String>> {
        let unmapped = || self.identifier.iter().map(|(key, _)| (key.as_str(), key.as_str())).collect();
        let pairs: Vec<(&str, &str)> = identifier_mapping(body)?.unwrap_or_else(unmapped);
        let pair = |(field, key): (&str, &str)| {
            let root = self.identifier.iter().find(|(own, _)| own == key);
            let root = root.or_else(|| body.lost(format_args!("the root has no field for the identifier's {key:?}")));
            Some((self.sources.all[source].column(field, body)?.name, root?.1.clone()))
        };
        let matches = all(pairs.into_iter().map(pair))?;
        if matches.is_empty() { body.lost("it matches on no field") } else { Some(matches.into_iter().collect()) }
    }
}
