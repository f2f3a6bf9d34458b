//! Reads erSchema.json, the named join conditions between projections, and infers keys from those conditions.

use std::collections::BTreeSet;

use super::condition::is_field;
use super::located::At;

pub struct Relation<'a> {
    pub name: &'a str,
    pub from: &'a str,
    pub to: &'a str,
    pub is_many: bool,
    /// A MongoDB filter on `to`.
    pub condition: At<'a>,
}

pub fn read<'a>(file: &At<'a>) -> Vec<Relation<'a>> {
    let mut relations = Vec::new();
    for (from, origin) in file.config(0).and_then(|config| config.entries()).unwrap_or_default() {
        origin.object(&["outgoing"]);
        for (to, pair) in origin.entries_of("outgoing") {
            pair.object(&["conditions"]);
            for (name, at) in pair.entries_of("conditions") {
                if let Some(condition) = at.object(&["condition", "oneToMany"]).and_then(|at| at.need("condition")) {
                    relations.push(Relation { name, from, to, is_many: at.flag("oneToMany") == Some(true), condition });
                }
            }
        }
    }
    relations
}

impl Relation<'_> {
    /// The fields on one side of the condition's equalities: those of `from` if `of_from`, otherwise those of `to`.
    fn side(&self, of_from: bool) -> Vec<String> {
        let pairs = self.condition.value.as_object().into_iter().flatten();
        let pairs = pairs.filter_map(|(to, from)| Some((to.as_str(), from.as_str().filter(|from| is_field(from))?)));
        let fields: BTreeSet<_> = pairs.map(|(to, from)| if of_from { from } else { to }.to_owned()).collect();
        fields.into_iter().collect()
    }

    fn has_only_equalities(&self) -> bool {
        self.condition.value.as_object().is_some_and(|terms| terms.len() == self.side(false).len())
    }
}

/// Whether a `oneToMany` condition shows that several rows of the projection can have the same values in `fields`.
pub fn are_shared(relations: &[Relation<'_>], projection: &str, fields: &[String]) -> bool {
    let mut many = relations.iter().filter(|relation| relation.is_many && relation.to == projection);
    many.any(|relation| fields.iter().all(|field| relation.side(false).contains(field)))
}

/// The projection's key, as far as the conditions show it. Empty if they are ambiguous, because a key with too few
/// fields would merge different rows.
pub fn infer_key(relations: &[Relation<'_>], projection: &str) -> Vec<String> {
    let (many, single): (Vec<_>, Vec<_>) = relations.iter().partition(|relation| relation.is_many);
    let owning: BTreeSet<_> = many.iter().filter(|own| own.from == projection).map(|own| own.side(true)).collect();
    let lookups: Vec<_> = single.into_iter().filter(|own| own.to == projection).collect();
    // A lookup by `code` and a constant `language` finds one row, but `code` alone is then not a key.
    if !lookups.iter().all(|lookup| lookup.has_only_equalities()) {
        return Vec::new();
    }
    let looked_up: BTreeSet<_> = lookups.iter().map(|lookup| lookup.side(false)).collect();
    // A link table is on the "many" side, and its other condition often lacks `oneToMany` or has it the wrong way
    // round. So a projection on a "many" side must show the same key in its outgoing and its incoming conditions.
    let is_child = many.iter().any(|own| own.to == projection);
    let agreed = !is_child || looked_up == owning;
    match Vec::from_iter(looked_up.union(&owning))[..] {
        [only] if agreed && !only.concat().contains('.') && !are_shared(relations, projection, only) => only.clone(),
        _ => Vec::new(),
    }
}
