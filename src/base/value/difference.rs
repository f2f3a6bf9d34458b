//! Finds the places where two documents differ.

use bson::{Bson, RawBsonRef, RawDocument};
use itertools::Itertools;
use serde_json::Value;

use super::{field, fields, is_identical, relaxed};

/// A dotted path such as `orders.2.status`, with the value on each side. `None` means that a side has none there.
#[derive(Debug, PartialEq)]
pub struct Difference {
    pub path: String,
    pub sides: [Option<Value>; 2],
}

/// Types count, so 1 differs from 1.0. If only the order of fields differs, the whole object is the difference.
pub fn differences(a: &RawDocument, b: &RawDocument) -> Vec<Difference> {
    let mut found = Vec::new();
    collect(String::new(), [Some(a.into()), Some(b.into())], &mut found);
    found
}

fn collect(path: String, sides: [Option<RawBsonRef<'_>>; 2], found: &mut Vec<Difference>) {
    if is_identical(sides[0], sides[1]) {
        return;
    }
    let (known, below) =
        (found.len(), |step: &str| if path.is_empty() { step.into() } else { format!("{path}.{step}") });
    match sides {
        [Some(RawBsonRef::Document(a)), Some(RawBsonRef::Document(b))] => {
            for name in fields(a).chain(fields(b)).map(|(name, _)| name.as_str()).unique() {
                collect(below(name), [field(a, name), field(b, name)], found);
            }
        }
        [Some(RawBsonRef::Array(a)), Some(RawBsonRef::Array(b))] => {
            for (place, items) in a.into_iter().flatten().zip_longest(b.into_iter().flatten()).enumerate() {
                collect(below(&place.to_string()), items.left_and_right().into(), found);
            }
        }
        _ => {}
    }
    if found.len() == known {
        let sides = sides.map(|side| side.and_then(|value| Bson::try_from(value).ok()));
        let plain = sides.clone().map(|side| side.map(relaxed));
        let exact = || sides.map(|side| side.map(Bson::into_canonical_extjson));
        found.push(Difference { path, sides: if plain[0] == plain[1] { exact() } else { plain } });
    }
}

#[cfg(test)]
mod tests {
    use bson::rawdoc;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_difference_is_named_by_its_path_and_shows_a_type_that_differs() {
        let a = rawdoc! {"n": 1_i32, "lines": [{"q": 1}, {"q": 2}], "gone": null};
        let b = rawdoc! {"n": 1_i64, "lines": [{"q": 3}]};
        let found = differences(&a, &b).into_iter().map(|it| (it.path, it.sides)).collect_vec();
        let expected = [
            ("n", [Some(json!({"$numberInt": "1"})), Some(json!({"$numberLong": "1"}))]),
            ("lines.0.q", [Some(json!(1)), Some(json!(3))]),
            ("lines.1", [Some(json!({"q": 2})), None]),
            ("gone", [Some(Value::Null), None]),
        ];
        assert_eq!(found, expected.map(|(path, sides)| (path.to_owned(), sides)));
        assert_eq!(differences(&a, &a), []);
    }
}
