//! The functions that an expression may call, checked when it is compiled. The cel crate has no type checker, and would
//! find a wrong call only when it evaluates a row.

use crate::base::value::Kind::{self, Binary, Bool, Date, Number, Text};

/// Each entry: names, the minimum and maximum number of arguments, and the result's kind if that is fixed. A method's
/// name starts with a dot, and its target does not count as an argument.
pub const FUNCTIONS: &[(&str, usize, usize, Option<Kind>)] = &[
    ("int uint double size", 1, 1, Some(Number)),
    ("decimal", 1, 2, Some(Number)),
    ("string strings.quote base64.encode sha256", 1, 1, Some(Text)),
    ("bytes base64.decode", 1, 1, Some(Binary)),
    ("bool math.isInf math.isNaN math.isFinite", 1, 1, Some(Bool)),
    ("timestamp", 1, 1, Some(Date)),
    ("duration dyn type optional.of optional.ofNonZeroValue", 1, 1, None),
    ("matches", 2, 2, Some(Bool)),
    ("math.ceil math.floor math.round math.trunc math.abs math.sign math.sqrt math.bitNot", 1, 1, Some(Number)),
    ("math.bitAnd math.bitOr math.bitXor math.bitShiftLeft math.bitShiftRight", 2, 2, Some(Number)),
    ("optional.none .value", 0, 0, None),
    (".hasValue", 0, 0, Some(Bool)),
    (".or .orValue", 1, 1, None),
    (".size", 0, 0, Some(Number)),
    (".contains .startsWith .endsWith .matches", 1, 1, Some(Bool)),
    (".lowerAscii .upperAscii .lower .upper .trim", 0, 0, Some(Text)),
    (".reverse", 0, 0, None),
    (".charAt .format", 1, 1, Some(Text)),
    (".indexOf .lastIndexOf", 1, 2, Some(Number)),
    (".join", 0, 1, Some(Text)),
    (".replace", 2, 3, Some(Text)),
    (".split", 1, 2, Some(Kind::Array)),
    (".distinct .sort", 0, 0, Some(Kind::Array)),
    (".flatten", 0, 1, Some(Kind::Array)),
    (".slice", 2, 2, Some(Kind::Array)),
    (".substring", 1, 2, Some(Text)),
    (".getFullYear .getMonth .getDayOfYear .getDayOfMonth .getDate .getDayOfWeek", 0, 1, Some(Number)),
    (".getHours .getMinutes .getSeconds .getMilliseconds", 0, 1, Some(Number)),
];

pub struct Function {
    fewest: usize,
    most: usize,
    pub gives: Option<Kind>,
}

pub fn find(name: &str, is_method: bool) -> Option<Function> {
    let name = if is_method { format!(".{name}") } else { name.to_owned() };
    let found = FUNCTIONS.iter().find(|(names, ..)| names.split(' ').any(|known| known == name));
    found.map(|&(_, fewest, most, gives)| Function { fewest, most, gives })
}

pub fn check(name: &str, is_method: bool, arguments: usize) -> Result<(), String> {
    let Some(Function { fewest, most, .. }) = find(name, is_method) else {
        return Err(match (find(name, !is_method), is_method) {
            (Some(_), true) => format!("there is no method {name}(); write {name}(x)"),
            (Some(_), false) => format!("there is no function {name}(); write x.{name}()"),
            (None, _) if format!("{name}(x)").parse::<crate::pipeline::Aggregate>().is_ok() || name == "count" => {
                format!("there is no function {name}(); give the total a name under `aggregates`, and use that")
            }
            (None, _) => format!("there is no function {name}()"),
        });
    };
    let wanted = match (fewest, most) {
        _ if (fewest..=most).contains(&arguments) => return Ok(()),
        (0, 0) => "no arguments".to_owned(),
        (1, 1) => "1 argument".to_owned(),
        _ if fewest == most => format!("{most} arguments"),
        _ => format!("{fewest} or {most} arguments"),
    };
    Err(format!("{name}() takes {wanted}, not {arguments}"))
}
