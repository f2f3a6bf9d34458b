//! Checks the types of the columns that a projection's computed columns read.
//!
//! An enum, a time and a decimal of over 34 digits are stored as text, and that is what these expressions see. A view
//! orders them by the catalogue, but a stored result could not follow a change of that order.

use crate::base::error::{Error, TYPES_CONFLICT};
use crate::decode::Traits;
use crate::pipeline::expression::Operand;
use crate::pipeline::{Formula, Projection};
use crate::store::formats::columns::Catalogue;

/// Rejects each comparison whose result would differ from that in a view.
pub fn check(projection: &Projection, catalogue: &Catalogue) -> Vec<Error> {
    let mut found = Vec::new();
    for (name, formula) in &projection.computed {
        let Ok(expression) = formula.expression() else { continue };
        for operand in expression.ordered.iter().chain(expression.comparisons().iter().flatten()) {
            let Operand::Input(input) = operand else { continue };
            let input = Formula::column(input);
            let Some(column) = catalogue.source(input) else { continue };
            let what = match () {
                () if column.labels.is_some() && expression.ordered.contains(operand) => "an enum",
                () if column.traits.contains(Traits::TIME) => "a time",
                () if column.traits.contains(Traits::DECIMAL | Traits::UNRULY) => "a decimal with NaN or many digits",
                () => continue,
            };
            found.push(TYPES_CONFLICT.error(format_args!(
                "the computed column {}.{name} compares or adds {input}, {what}, which it may see as text; compute it \
                 in a view, or write string({input}) or double({input}) if that is meant",
                projection.name
            )));
        }
    }
    found
}
