//! What orders a change under `orderBy: eventTime`: microseconds since 1970, or the source's position.

use bson::RawBsonRef;

use super::EVENT_TIME_HEADER;
use super::row::Record;
use super::wire::{Object, Payload};
use crate::clock;
use crate::error::{EVENT_TIME_AHEAD, EVENT_TIME_MISSING, Result};
use crate::pipeline::Projection;
use crate::pipeline::spec::{EventTime, Format, OrderBy, SourceOrder};

/// Clocks differ a little. Anything later would freeze its row until that time.
const MOST_AHEAD_MICROSECONDS: i64 = 3_600_000_000;

/// Text without a zone is UTC.
fn parse(text: &str) -> Option<i64> {
    let in_utc = || jiff::tz::Offset::UTC.to_timestamp(text.parse().ok()?).ok();
    text.parse::<jiff::Timestamp>().ok().or_else(in_utc).map(jiff::Timestamp::as_microsecond)
}

fn of_value(value: RawBsonRef<'_>) -> Option<i64> {
    match value {
        RawBsonRef::DateTime(time) => Some(time.timestamp_millis().saturating_mul(1000)),
        RawBsonRef::Int32(millis) => Some(i64::from(millis) * 1000),
        RawBsonRef::Int64(millis) => Some(millis.saturating_mul(1000)),
        RawBsonRef::String(text) => parse(text),
        _ => None,
    }
}

/// When the source says that the change was made, if the projection goes by that.
pub fn of_source(projection: &Projection, value: &Payload<'_>) -> Option<i64> {
    projection.event_time.as_ref().filter(|stated| stated.source == Some(SourceOrder::Timestamp))?;
    let Payload::Object(value) = value else { return None };
    let read = |fields: &Object<'_>, prefix: &str| {
        let number = |name| fields.get(&format!("{prefix}{name}"))?.integer();
        number("ts_us").or_else(|| Some(number("ts_ms")?.saturating_mul(1000)))
    };
    match projection.format {
        Format::Debezium => read(&value.members.object("source")?, ""),
        Format::GoldenGate => parse(&value.members.text("op_ts")?),
        _ => read(&value.members, "__source_"),
    }
}

impl Record<'_> {
    pub fn time_column(&self) -> Option<&str> {
        self.projection.event_time.as_ref()?.column.as_deref()
    }

    fn header_time(&self) -> Option<i64> {
        let (_, bytes) = self.headers.iter().rfind(|(name, _)| name == EVENT_TIME_HEADER)?;
        parse(str::from_utf8(bytes).ok()?)
    }

    /// `cell` is the value of the time column.
    pub fn event_time(
        &self,
        cell: Option<RawBsonRef<'_>>,
        position: Option<i64>,
        is_delete: bool,
    ) -> Result<Option<i64>> {
        if self.projection.order_by != OrderBy::EventTime {
            return Ok(None);
        }
        let (time, place) = match &self.projection.event_time {
            Some(EventTime { source: Some(SourceOrder::Position), .. }) if position.is_some() || is_delete => {
                return Ok(position);
            }
            Some(EventTime { source: Some(SourceOrder::Position), .. }) => (None, "the source's position".to_owned()),
            Some(EventTime { source: Some(_), .. }) => (self.source_time, "the source's timestamp".to_owned()),
            Some(EventTime { column: Some(column), .. }) => {
                let time = cell.and_then(of_value);
                // A delete's columns may be made-up zeros.
                let time = if is_delete { time.filter(|time| *time != 0).or_else(|| self.header_time()) } else { time };
                (time, format!("the column {column:?}"))
            }
            _ => (self.header_time(), format!("the header {EVENT_TIME_HEADER}")),
        };
        match time {
            None if !is_delete => Err(EVENT_TIME_MISSING.error(format_args!("{place} is missing, or is not a time"))),
            Some(time) if time > clock::now().timestamp_millis() * 1000 + MOST_AHEAD_MICROSECONDS => {
                Err(EVENT_TIME_AHEAD.error(format_args!("{place} is over an hour in the future")))
            }
            time => Ok(time),
        }
    }
}
