//! erSchema.json: the named conditions between projections.

use super::at::At;
use super::condition::is_field;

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

/// The fields on the "one" side of one of a projection's relations, which are most often its key.
pub fn likely_key(relations: &[Relation<'_>], projection: &str) -> Vec<String> {
    let side = |relation: &Relation<'_>, is_from: bool| {
        let pairs = relation.condition.value.as_object().into_iter().flatten();
        let pairs = pairs.filter_map(|(to, from)| Some((to.as_str(), from.as_str().filter(|from| is_field(from))?)));
        let mut fields: Vec<_> = pairs.map(|(to, from)| if is_from { from } else { to }.to_owned()).collect();
        fields.sort();
        fields.dedup();
        fields
    };
    let owning = relations.iter().filter(|relation| relation.is_many && relation.from == projection);
    let looked_up = relations.iter().filter(|relation| !relation.is_many && relation.to == projection);
    let mut sides = owning.map(|relation| side(relation, true)).chain(looked_up.map(|relation| side(relation, false)));
    sides.find(|fields| !fields.is_empty()).unwrap_or_default()
}
