//! What orders a change under `orderBy: eventTime`: microseconds since 1970.

use bson::{RawBson, RawBsonRef};

use super::EVENT_TIME_HEADER;
use super::row::Record;
use super::wire::{Image, Json};
use crate::clock;
use crate::error::{EVENT_TIME_AHEAD, EVENT_TIME_MISSING, Result};
use crate::pipeline::spec::{EventTime, OrderBy, SourceOrder};

/// Clocks differ a little. Anything later would freeze its row until that time.
const MOST_AHEAD_MICROSECONDS: i64 = 3_600_000_000;

/// Text without a zone is UTC.
pub fn parse(text: &str) -> Option<i64> {
    let in_utc = || jiff::tz::Offset::UTC.to_timestamp(text.parse().ok()?).ok();
    text.parse::<jiff::Timestamp>().ok().or_else(in_utc).map(jiff::Timestamp::as_microsecond)
}

/// `json` is what the value was made from, and may be finer than a stored date's milliseconds.
fn of_value(value: RawBsonRef<'_>, json: &Json<'_>) -> Option<i64> {
    match value {
        RawBsonRef::DateTime(time) => {
            let written = if let Json::Text(text) = json { parse(text) } else { None };
            let counts = json.integer().into_iter().flat_map(|count| [count, count.div_euclid(1000)]);
            let finer =
                written.into_iter().chain(counts).find(|micros| micros.div_euclid(1000) == time.timestamp_millis());
            finer.or(Some(time.timestamp_millis().saturating_mul(1000)))
        }
        RawBsonRef::Int32(millis) => Some(i64::from(millis) * 1000),
        RawBsonRef::Int64(millis) => Some(millis.saturating_mul(1000)),
        RawBsonRef::String(text) => parse(text),
        _ => None,
    }
}

impl Record<'_> {
    fn header_time(&self) -> Result<Option<i64>> {
        let Some((_, bytes)) = self.headers.iter().rfind(|(name, _)| name == EVENT_TIME_HEADER) else {
            return Ok(None);
        };
        let unreadable =
            || EVENT_TIME_MISSING.error(format_args!("the header {EVENT_TIME_HEADER} is not RFC 3339 text"));
        str::from_utf8(bytes).ok().and_then(parse).map(Some).ok_or_else(unreadable)
    }

    fn column_time(&self, image: Option<&Image<'_>>, column: &str) -> Result<Option<i64>> {
        let Some((image, json)) = image.and_then(|image| Some((image, image.members.get(column)?))) else {
            return Ok(None);
        };
        let unreadable = || {
            EVENT_TIME_MISSING.error(format_args!(
                "the column {column:?} holds {} that is not a time; a cast under `types` may make it one",
                json.kind()
            ))
        };
        match self.value(column, &json, self.type_of(image, column, 0))? {
            RawBson::Null => Ok(None),
            // What a delete makes up for a text column.
            RawBson::String(text) if text.is_empty() => Ok(None),
            value => of_value(value.as_raw_bson_ref(), &json).map(Some).ok_or_else(unreadable),
        }
    }

    /// `image` is the row, or what a delete carries of it.
    pub fn event_time(&self, image: Option<&Image<'_>>, is_delete: bool) -> Result<Option<i64>> {
        if self.projection.order_by != OrderBy::EventTime {
            return Ok(None);
        }
        let (time, place) = match &self.projection.event_time {
            // A snapshot's row has the time and position of its reading, which later changes may be below.
            Some(EventTime { source: Some(_), .. }) if self.source.snapshot.is_some() => return Ok(None),
            Some(EventTime { source: Some(SourceOrder::Position), .. }) => match self.source.position {
                Some(_) => return Ok(None),
                None => (None, "the source's position".to_owned()),
            },
            Some(EventTime { source: Some(_), .. }) => (self.source.time, "the source's timestamp".to_owned()),
            Some(EventTime { column: Some(column), .. }) => match self.column_time(image, column)? {
                // A delete's columns may be made-up zeros.
                None | Some(0) if is_delete => (self.header_time()?, "the event time".to_owned()),
                time => (time, format!("the column {column:?}")),
            },
            _ => (self.header_time()?, format!("the event time (the header {EVENT_TIME_HEADER})")),
        };
        match time {
            None if !is_delete => Err(EVENT_TIME_MISSING.error(format_args!("{place} is missing"))),
            Some(time) if time > clock::now().timestamp_millis() * 1000 + MOST_AHEAD_MICROSECONDS => {
                Err(EVENT_TIME_AHEAD.error(format_args!("{place} is over an hour in the future")))
            }
            time => Ok(time),
        }
    }
}
