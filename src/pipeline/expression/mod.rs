//! CEL expressions over BSON values. Pure: the same inputs give the same value, or the same failure.

mod comparisons;
mod convert;
mod decimals;
mod evaluate;
mod functions;
mod library;
mod numbers;
mod operators;
mod order;
mod rewrite;
#[cfg(test)]
mod tests;
mod time;

use std::collections::BTreeSet;

use bson::{RawBson, RawBsonRef};
use cel::IdedExpr;
use cel::common::ast::Expr;

pub use comparisons::Operand;
pub use numbers::sum;

const MAX_LENGTH: usize = 8 * 1024;
/// The parser recurses with large frames.
const PARSER_STACK: usize = 64 << 20;

/// What an expression reads.
#[derive(Debug, Clone, PartialEq)]
pub enum Input {
    /// A bare name: an embed or aggregate if there is one, and else a column.
    Name(String),
    /// `row.NAME`
    Column(String),
    /// `parent.NAME`
    Parent(String),
}

#[derive(Debug)]
pub struct Expression {
    /// With each input replaced by the variable of its place in `inputs`.
    tree: IdedExpr,
    pub inputs: Vec<Input>,
    /// The fields that it selects from its inputs, or from their items.
    pub fields: Vec<(Input, String)>,
    /// What it orders or adds up, which goes wrong on numbers in text.
    pub ordered: Vec<Operand>,
    comparisons: Vec<[Operand; 2]>,
}

impl Expression {
    /// Without `has_parent`, `parent` is a name like any other. The error says what is wrong.
    pub fn compile(text: &str, has_parent: bool) -> Result<Self, String> {
        if text.len() > MAX_LENGTH {
            return Err(format!("it has over {MAX_LENGTH} bytes; split it up"));
        }
        let compile = || {
            let mut tree = library::ENV.parser().parse(text).map_err(|errors| match errors.errors.first() {
                Some(first) => {
                    let is_sql =
                        text.to_ascii_lowercase().split(' ').any(|word| ["=", "<>", "and", "or", "is"].contains(&word));
                    let advice = if is_sql { "; write == and &&, != and ||" } else { "" };
                    format!("it is not CEL: at character {}, {:.200}{advice}", first.pos.1.max(1), first.msg)
                }
                None => "it is not CEL".to_owned(),
            })?;
            let inputs = rewrite::rewrite(&mut tree, has_parent)?;
            let (fields, comparisons) = (comparisons::fields(&tree, &inputs), comparisons::find(&tree, &inputs));
            Ok(Self { ordered: comparisons::ordered(&tree, &inputs), tree, inputs, fields, comparisons })
        };
        std::thread::scope(|scope| {
            let parser = std::thread::Builder::new().stack_size(PARSER_STACK).spawn_scoped(scope, compile);
            parser.map_err(|error| error.to_string())?.join().unwrap_or_else(|_| Err("it is not CEL".to_owned()))
        })
    }

    /// The comparisons of which each side is an input or of a known kind. An input that is used as a condition counts
    /// as compared with a boolean. An input that is passed to `type()` is left out: its author expects several kinds.
    pub fn comparisons(&self) -> &[[Operand; 2]] {
        &self.comparisons
    }

    /// A missing input is null. The error names the inputs at fault, and quotes no value.
    pub fn evaluate<'a>(&self, read: impl Fn(&Input) -> Option<RawBsonRef<'a>>) -> Result<RawBson, String> {
        let read = |input| read(input).unwrap_or(RawBsonRef::Null);
        // A copy keeps what CEL has no room for: an integer's width, and the order of fields.
        if let (Expr::Ident(_), [only]) = (&self.tree.expr, &self.inputs[..]) {
            return Ok(read(only).into());
        }
        let inputs = self.inputs.iter().map(|input| convert::to_cel(read(input))).collect();
        let value = evaluate::Scope::new(inputs).value(&self.tree);
        let value = value.map_err(|failure| self.explain(&failure.why, &failure.causes))?;
        convert::to_bson(&value).map_err(|why| self.explain(&why, &[&self.tree]))
    }

    /// As a filter. Like SQL's, it takes a null result for false.
    pub fn holds<'a>(&self, read: impl Fn(&Input) -> Option<RawBsonRef<'a>>) -> Result<bool, String> {
        match self.evaluate(read)? {
            RawBson::Boolean(holds) => Ok(holds),
            RawBson::Null => Ok(false),
            _ => Err(self.explain("it gives neither true nor false", &[&self.tree])),
        }
    }

    fn explain(&self, why: &str, causes: &[&IdedExpr]) -> String {
        let places = causes.iter().flat_map(|cause| rewrite::descendants(cause)).filter_map(rewrite::place);
        let names = BTreeSet::from_iter(places).into_iter().map(|place| match &self.inputs[place] {
            Input::Name(name) | Input::Column(name) => name.clone(),
            Input::Parent(name) => format!("parent.{name}"),
        });
        match &names.collect::<Vec<_>>()[..] {
            [] => why.to_owned(),
            [only] => format!("{why}; see the value of {only}"),
            [others @ .., last] => format!("{why}; see the values of {} and {last}", others.join(", ")),
        }
    }
}
