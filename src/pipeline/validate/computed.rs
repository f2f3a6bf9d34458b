//! Checks a projection's `computed` and `omit`.

use super::at_most;
use super::columns::Columns;
use crate::pipeline::limits::MAX_COMPUTED;
use crate::pipeline::paths::needs_escape;
use crate::pipeline::problem::{Place, Problems, nearest};
use crate::pipeline::spec::Projection;

pub fn check(projection: &Projection, place: &Place, problems: &mut Problems) {
    let (any, time) = (Columns::of(None), projection.event_time.as_ref().and_then(|time| time.column.as_ref()));
    any.list(projection.omit.iter().map(String::as_str), &place.key("omit"), problems);
    for (number, name) in projection.omit.iter().enumerate() {
        let place = place.key("omit").item(number);
        if projection.key.contains(name) {
            problems.add(&place, format_args!("{name:?} is a key column, and every row stores its key; remove it"));
        } else if time == Some(name) {
            problems.add(&place, format_args!("{name:?} is the `eventTime`, which every row stores; remove it"));
        }
    }
    if !at_most(projection.computed.len(), MAX_COMPUTED, &place.key("computed"), problems) {
        return;
    }
    for (name, formula) in &projection.computed {
        let place = place.key("computed").key(name);
        any.one(name, &place, problems);
        if projection.key.contains(name) {
            problems.add(&place, "a key column cannot be computed, as a delete has only the key; choose another name");
        } else if time == Some(name) {
            problems.add(&place, "the `eventTime` column cannot be computed; choose another name");
        } else if needs_escape(name) {
            problems.add(&place, "the name is reserved, has a dot or starts with \"$\"; choose another");
        }
        if let Err(why) = formula.expression() {
            problems.add(&place, why);
        }
        for input in formula.inputs() {
            any.one(input, &place, problems);
            let is_misspelt = name.len() <= input.len() + 1 && nearest(name, &[input]).is_some();
            if is_misspelt && projection.stores(input) && formula.text.contains("sha256") {
                let fix =
                    format!("to mask it, name this column {input:?}, or to keep both, {:?}", format!("{input}_hash"));
                problems.add(&place, format_args!("{input:?} would be stored beside its hash; {fix}"));
            }
            let is_only_computed = projection.computed.get(input).is_some_and(|it| it.inputs().all(|own| own != input));
            if is_only_computed && !projection.omit.iter().any(|omitted| omitted == input) {
                let fix = "repeat its expression here, or add the name to `omit` if the source has such a column too";
                problems.add(&place, format_args!("an expression cannot read the computed column {input:?}; {fix}"));
            }
        }
    }
}
