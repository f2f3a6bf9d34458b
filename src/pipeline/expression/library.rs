//! Runs single calls in the cel crate, and rewords the crate's errors so that they never quote row data.

use std::sync::{Arc, LazyLock};

use cel::common::ast::{CallExpr, Expr, LiteralValue};
use cel::{Context, Env, ExecutionError, IdedExpr, Value, extensions};

use super::convert::kind;
use super::rewrite;

pub const DIVISION_BY_ZERO: &str = "division by zero";

pub static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib();
    for extension in [extensions::strings, extensions::math, extensions::encoders] {
        env.add_extension(extension).expect("the library's extensions do not clash");
    }
    Arc::new(env)
});

static CONTEXT: LazyLock<Context<'static, 'static>> = LazyLock::new(|| Context::with_env(ENV.clone()));

/// Evaluates a literal, or the name of a type.
pub fn constant(tree: &IdedExpr) -> Result<Value, String> {
    match &tree.expr {
        Expr::Literal(LiteralValue::Int(number)) => Ok(Value::Int(*number.inner())),
        Expr::Literal(LiteralValue::Boolean(flag)) => Ok(Value::Bool(*flag.inner())),
        _ => CONTEXT.resolve(tree).map_err(|_| "a name is neither a column nor a type".to_owned()),
    }
}

/// For a method, the target is the first of `values`. A missing list index or map key gives null.
pub fn call(name: &str, is_method: bool, values: &[Value]) -> Result<Value, String> {
    let mut scope = CONTEXT.new_inner_scope();
    // A literal is much cheaper than a variable.
    let mut operands = values.iter().enumerate().map(|(place, value)| match value {
        Value::Int(number) => rewrite::node(Expr::Literal(LiteralValue::Int((*number).into()))),
        Value::Float(number) => rewrite::node(Expr::Literal(LiteralValue::Double((*number).into()))),
        _ => {
            let name = rewrite::variable(place);
            scope.add_variable_from_value(name.clone(), value.clone());
            rewrite::name(name)
        }
    });
    let target = if is_method { operands.next().map(Box::new) } else { None };
    let call = CallExpr { func_name: name.to_owned(), target, args: operands.collect() };
    match scope.resolve(&rewrite::node(Expr::Call(call))) {
        // Convert to UTC. Otherwise `getHours()` and the like would use the offset in the timestamp's text.
        Ok(Value::Timestamp(time)) => Ok(Value::Timestamp(time.to_utc().fixed_offset())),
        Err(ExecutionError::NoSuchKey(_) | ExecutionError::IndexOutOfBounds(_)) => Ok(Value::Null),
        outcome => outcome.map_err(|error| explain(&error, name, values)),
    }
}

/// Describes a failure without the cel crate's own message, which quotes the values.
fn explain(error: &ExecutionError, name: &str, values: &[Value]) -> String {
    use ExecutionError as E;
    match error {
        E::DivisionByZero(_) | E::RemainderByZero(_) => DIVISION_BY_ZERO.to_owned(),
        E::Overflow(..) => "an integer is out of range; decimal(x) has room for more".to_owned(),
        E::FunctionError { function, .. } => bad_argument(function),
        _ => {
            let kinds = values.iter().map(kind).collect::<Vec<_>>().join(" and ");
            if name.starts_with(char::is_alphabetic) {
                format!("{name}() cannot take {kinds}")
            } else {
                format!("`{}` cannot take {kinds}", name.replace(['_', '@'], ""))
            }
        }
    }
}

pub fn bad_argument(function: &str) -> String {
    let needs = match function {
        "timezone" => return "a time zone must be a name such as Europe/Rome or an offset such as +02:00".to_owned(),
        "int" | "uint" => "a number that fits in 64 bits, or the text of a whole one",
        "double" => "a number, or the text of one",
        "decimal" => "a number or the text of one, and from 0 to 34 places",
        "bool" => "text such as true or false",
        "string" => "bytes that are UTF-8",
        "timestamp" => "text such as 2030-01-31T08:00:00Z, or seconds since 1970, within the years 1 to 9999",
        "duration" => "text such as 1h30m, of up to 292 years",
        "substring" | "charAt" | "indexOf" | "lastIndexOf" => "a position within the text",
        "slice" => "a start and an end within the list, in that order",
        "flatten" => "a depth of 0 or more",
        "matches" => "a valid regular expression",
        "format" => "a value of the right type for each % clause",
        "base64.decode" => "text in base64",
        "value" => "an optional that has a value",
        _ => return format!("{function}() cannot take this value"),
    };
    format!("{function}() needs {needs}")
}
