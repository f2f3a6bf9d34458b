//! CEL expressions over BSON values, for `where` and `computed`. The same inputs always give the same value or failure.
//!
//! The cel crate parses the text, `rewrite` replaces column references with inputs, and `evaluate` walks the tree.
//! `operators` routes each call to viewkeeper's own rules (`decimals`, `lists`, `order`, `time`) or to the crate
//! (`library`). `budget` limits what an evaluation may cost.

mod budget;
mod comparisons;
mod convert;
mod decimals;
mod evaluate;
mod functions;
mod library;
mod lists;
mod numbers;
mod operators;
mod order;
mod patterns;
mod rewrite;
mod sum;
#[cfg(test)]
mod tests;
mod time;

use std::collections::BTreeSet;

use bson::{RawBson, RawBsonRef};
use cel::IdedExpr;
use cel::common::ast::Expr;

use crate::base::value::Kind;
use budget::Budget;
pub use comparisons::Operand;
pub use sum::Sum;

const MAX_LENGTH: usize = 8 * 1024;
/// The parser recurses with large stack frames, so it runs on its own thread with a stack of this size.
const PARSER_STACK: usize = 64 << 20;

/// What an expression reads.
#[derive(Debug, Clone, PartialEq)]
pub enum Input {
    /// A name without a prefix: the embed or aggregate of that name if there is one, or else a column.
    Name(String),
    /// `row.NAME`
    Column(String),
    /// `parent.NAME`
    Parent(String),
}

#[derive(Debug, Clone)]
pub struct Expression {
    /// The parsed expression, in which `inputs[N]` has been replaced by the variable `@inputN`.
    tree: IdedExpr,
    pub inputs: Vec<Input>,
    /// The fields that the expression selects from its inputs or from their items, such as `name` in `shop.name`.
    pub fields: Vec<(Input, String)>,
    /// The operands that the expression orders or adds. Numbers stored as text would give wrong results there.
    pub ordered: Vec<Operand>,
    comparisons: Vec<[Operand; 2]>,
}

impl Expression {
    /// Compiles the text, or returns a message for the user. Without `has_parent`, `parent` is an ordinary name.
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

    /// The comparisons in which each side is an input or has a known kind. An input used as a condition counts as
    /// compared with a boolean. An input passed to `type()` is omitted, because the author expects several kinds there.
    pub fn comparisons(&self) -> &[[Operand; 2]] {
        &self.comparisons
    }

    /// The kind of every result other than null, if the expression's text fixes it.
    pub fn kind(&self) -> Option<Kind> {
        comparisons::result(&self.tree)
    }

    /// Evaluates with the inputs from `read`; a missing input is null. An error names inputs but never quotes a value.
    pub fn evaluate<'a>(&self, read: impl Fn(&Input) -> Option<RawBsonRef<'a>>) -> Result<RawBson, String> {
        self.evaluate_within(Budget::default(), read)
    }

    fn evaluate_within<'a>(
        &self,
        mut budget: Budget,
        read: impl Fn(&Input) -> Option<RawBsonRef<'a>>,
    ) -> Result<RawBson, String> {
        let read = |input| read(input).unwrap_or(RawBsonRef::Null);
        // Copy a lone input directly. Conversion to CEL would lose an integer's width and the order of fields.
        if let Some(only) = self.lone_input() {
            return Ok(read(only).into());
        }
        let of_whole = |why: String| self.explain(&why, &[&self.tree]);
        let inputs = convert::inputs(self.inputs.iter().map(read), &mut budget).map_err(of_whole)?;
        let value = evaluate::Scope::new(inputs, &mut budget).value(&self.tree);
        budget.check().map_err(of_whole)?;
        let value = value.map_err(|failure| self.explain(&failure.why, &failure.causes))?;
        budget.store(&value).and_then(|()| convert::to_bson(&value)).map_err(of_whole)
    }

    /// The input that the whole expression consists of, if it does.
    pub fn lone_input(&self) -> Option<&Input> {
        self.inputs.first().filter(|_| matches!(self.tree.expr, Expr::Ident(_)))
    }

    /// Evaluates the expression as a filter. As in SQL, a null result counts as false.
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
