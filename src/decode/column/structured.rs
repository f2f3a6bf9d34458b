//! Reads Debezium's `time.precision.mode=structured`, in which a date or a time is a struct of its parts.

use super::{Mismatch, Result, temporal};
use crate::decode::wire::{Json, Object, Type};
use crate::pipeline::spec::Unit;

/// Calls `then` with the value as another precision mode would send it, so that the same conversions and casts apply.
pub fn read(json: &Json<'_>, then: impl FnOnce(&Json<'_>, &Type) -> Result) -> Result {
    let mismatch = || Mismatch::Not("the parts of a date or a time");
    let Json::Object(raw) = json else { return Err(mismatch()) };
    let parts = Object::parse(raw)?;
    match parts.text("specialValue").as_deref() {
        Some("POSITIVE_INFINITY") => return then(&Json::Text("infinity".into()), &Type::IsoTimestamp),
        Some("NEGATIVE_INFINITY") => return then(&Json::Text("-infinity".into()), &Type::IsoTimestamp),
        Some(_) => return Err(mismatch()),
        None => {}
    }
    // `None` for a part that the type lacks.
    let part = |name, range: std::ops::RangeInclusive<i64>| match parts.get(name) {
        None | Some(Json::Null) => Ok(None),
        Some(number) => number.integer().filter(|number| range.contains(number)).map(Some).ok_or_else(mismatch),
    };
    let (hour, minute, second) = (part("hour", 0..=24)?, part("minute", 0..=59)?, part("second", 0..=59)?);
    let seconds = hour.unwrap_or(0) * 3600 + minute.unwrap_or(0) * 60 + second.unwrap_or(0);
    let picoseconds = part("picoseconds", 0..=999_999_999_999)?;
    let nanos = part("nanos", 0..=999_999_999)?.or(picoseconds.map(|count| count / 1000)).unwrap_or(0);
    let offset = part("offsetSeconds", -86_399..=86_399)?;
    let since_midnight = seconds * 1_000_000_000 + nanos;
    let time = || format!("{}{}", temporal::time(since_midnight, Unit::Nanos), zone(offset.unwrap_or(0)));
    match (part("year", -9_999_999..=9_999_999)?, part("month", 0..=12)?, part("day", 0..=31)?) {
        // MySQL's zero dates are null in the other modes too.
        (Some(_), Some(0), Some(_)) | (Some(_), Some(_), Some(0)) => then(&Json::Null, &Type::IsoTimestamp),
        (Some(year), Some(month), Some(day)) => {
            let sign = if year < 0 { "-" } else { "" };
            let time = hour.map_or_else(String::new, |_| format!("T{}", time()));
            then(&Json::Text(format!("{sign}{:04}-{month:02}-{day:02}{time}", year.abs()).into()), &Type::IsoTimestamp)
        }
        (None, None, None) if hour.is_some() && offset.is_some() => then(&Json::Text(time().into()), &Type::Text),
        (None, None, None) if hour.is_some() => {
            then(&Json::Number(&since_midnight.to_string()), &Type::Time(Unit::Nanos))
        }
        _ => Err(mismatch()),
    }
}

fn zone(offset: i64) -> String {
    let seconds = offset.abs();
    let clock = format!("{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
    match offset {
        0 => "Z".to_owned(),
        _ => format!("{}{}", if offset < 0 { '-' } else { '+' }, clock.strip_suffix(":00").unwrap_or(&clock)),
    }
}
