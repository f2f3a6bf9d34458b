//! Carries changes to an Avro datum's JSON form back into the datum. A field may not allow null, so null becomes the
//! empty value of the field's type.

use apache_avro::types::Value;

use super::{Json, Object, Type};

/// `old` is the JSON that `value` was written as, and `new` is that JSON with some values replaced.
pub fn patch(value: &mut Value, of: &Type, old: &str, new: &str) -> Option<()> {
    if old == new {
        return Some(());
    }
    match (value, Json::of(new).ok()?) {
        (Value::Union(_, inner), _) if !matches!(of, Type::Union(_)) => patch(inner, of, old, new)?,
        (Value::Record(fields), Json::Object(new)) => {
            let (old, new) = (Object::parse(old).ok()?, Object::parse(new).ok()?);
            for (place, (name, value)) in fields.iter_mut().enumerate() {
                patch(value, of.member(name, place), old.raw(name)?, new.raw(name)?)?;
            }
        }
        (Value::String(text), Json::Text(new)) if matches!(of, Type::Text) => *text = new.into_owned(),
        (Value::Int(number), Json::Number(new)) => *number = new.parse().ok()?,
        (Value::Long(number), Json::Number(new)) => *number = new.parse().ok()?,
        (value, _) => empty(value, of),
    }
    Some(())
}

fn empty(value: &mut Value, of: &Type) {
    let text = match of {
        Type::Enum(labels) => labels.split('\0').next().unwrap_or_default(),
        Type::NumericText => "0",
        Type::IsoTimestamp => "1970-01-01T00:00:00Z",
        Type::Json => "null",
        _ => "",
    };
    match value {
        Value::Union(branch, inner) => match of {
            Type::Union(branches) => empty(inner, branches.get(*branch as usize).unwrap_or(&Type::Any)),
            _ => empty(inner, of),
        },
        Value::Record(fields) => {
            fields.iter_mut().enumerate().for_each(|(place, (name, value))| empty(value, of.member(name, place)));
        }
        Value::Boolean(flag) => *flag = false,
        Value::Int(number) => *number = 0,
        Value::Long(number) => *number = 0,
        Value::Float(number) => *number = 0.0,
        Value::Double(number) => *number = 0.0,
        Value::String(own) => *own = text.to_owned(),
        Value::Enum(..) => *value = Value::Enum(0, text.to_owned()),
        // A decimal needs at least one byte.
        Value::Bytes(bytes) => *bytes = vec![0],
        Value::Fixed(_, bytes) => bytes.fill(0),
        Value::Array(items) => items.clear(),
        Value::Map(entries) => entries.clear(),
        // The layout has no logical types. If one did appear, the writer would reject the null.
        _ => *value = Value::Null,
    }
}
