//! Finds a change's event time under `orderBy: eventTime`: in a column, the source metadata or the gateway's header.
//! Times are microseconds since 1970.

use bson::{RawBson, RawBsonRef};

use super::EVENT_TIME_HEADER;
use super::row::Record;
use super::wire::Image;
use crate::base::clock;
use crate::base::error::{EVENT_TIME_AHEAD, EVENT_TIME_MISSING, Result};
use crate::base::value::Typed;
use crate::pipeline::spec::{EventTime, OrderBy, SourceOrder};

/// Allows for clock skew. A time further ahead is rejected, as it would block the row's changes until then.
const MAX_AHEAD_MICROSECONDS: i64 = 3_600_000_000;

/// Text without a zone is UTC.
pub fn parse(text: &str) -> Option<i64> {
    let in_utc = || jiff::tz::Offset::UTC.to_timestamp(text.parse().ok()?).ok();
    text.parse::<jiff::Timestamp>().ok().or_else(in_utc).map(jiff::Timestamp::as_microsecond)
}

fn of_value(value: RawBsonRef<'_>) -> Option<i64> {
    if let Some(Typed::Instant { millis, nanos }) = Typed::of(value) {
        return Some(millis.saturating_mul(1000).saturating_add(i64::from(nanos / 1000)));
    }
    match value {
        RawBsonRef::DateTime(time) => Some(time.timestamp_millis().saturating_mul(1000)),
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
            // In a delete, connectors fill a text column with empty text.
            RawBson::String(text) if text.is_empty() => Ok(None),
            value => of_value(value.as_raw_bson_ref()).map(Some).ok_or_else(unreadable),
        }
    }

    /// `image` is the new row, or for a delete the old one.
    pub fn event_time(&self, image: Option<&Image<'_>>, is_delete: bool) -> Result<Option<i64>> {
        if self.projection.order_by != OrderBy::EventTime {
            return Ok(None);
        }
        let (time, place) = match &self.projection.event_time {
            // A snapshot row's time and position only say when it was read. Later changes may have lower ones.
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
            Some(time) if time > clock::now().timestamp_millis() * 1000 + MAX_AHEAD_MICROSECONDS => {
                Err(EVENT_TIME_AHEAD.error(format_args!("{place} is over an hour in the future")))
            }
            time => Ok(time),
        }
    }
}
