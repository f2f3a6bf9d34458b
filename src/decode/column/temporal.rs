//! Converts dates and times. A BSON date holds milliseconds in UTC, so a finer timestamp becomes a `Typed::Instant`.

use bson::{DateTime, RawBson};

use super::{Mismatch, Result};
use crate::base::value::Typed;
use crate::pipeline::spec::Unit;

const DAY_MILLIS: i64 = 86_400_000;
/// The Gregorian calendar repeats every 400 years.
const CYCLE_DAYS: i64 = 146_097;

/// How Debezium sends PostgreSQL's infinities. A date has one value in a snapshot and another from the WAL.
const INFINITE_DAYS: [i64; 2] = [-622_191_234, -2_147_472_692];
const MINUS_INFINITE_DAYS: [i64; 2] = [-625_821_272, -2_147_472_691];
const INFINITE: i64 = 9_223_372_036_825_200_000;
const MINUS_INFINITE: i64 = -9_223_372_036_832_400_000;
/// The prefixes of the same values under `time.precision.mode=isostring`: a date in a snapshot, a date from the WAL,
/// and a timestamp.
const INFINITE_TEXTS: [&str; 3] = ["+292278994-", "-5877611-06-21", "+294247-01-10T04:00:25.2Z"];
const MINUS_INFINITE_TEXTS: [&str; 3] = ["+292269055-", "-5877611-06-22", "-290308-12-21T19:59:27.6Z"];

fn at(millis: i64) -> RawBson {
    RawBson::DateTime(DateTime::from_millis(millis))
}

fn per_second(unit: Unit) -> i64 {
    match unit {
        Unit::Seconds => 1,
        Unit::Millis => 1_000,
        Unit::Micros => 1_000_000,
        Unit::Nanos => 1_000_000_000,
    }
}

pub fn date(days: i64) -> Result {
    match i32::try_from(days) {
        Ok(_) if INFINITE_DAYS.contains(&days) => Ok(at(i64::MAX)),
        Ok(_) if MINUS_INFINITE_DAYS.contains(&days) => Ok(at(i64::MIN)),
        Ok(_) => Ok(at(days * DAY_MILLIS)),
        Err(_) => Err(Mismatch::Not("a number of days; an instant needs timestamp(UNIT)")),
    }
}

pub fn timestamp(count: i64, unit: Unit) -> Result {
    let is = |infinity: i64| count == infinity || (unit == Unit::Millis && count == infinity / 1000);
    if is(INFINITE) || is(MINUS_INFINITE) {
        return Ok(at(if count > 0 { i64::MAX } else { i64::MIN }));
    }
    from_nanos(i128::from(count) * i128::from(1_000_000_000 / per_second(unit)))
}

fn from_nanos(nanos: i128) -> Result {
    let millis = nanos.div_euclid(1_000_000).try_into().map_err(|_| Mismatch::Not("within the range of dates"))?;
    Ok(Typed::instant(millis, nanos.rem_euclid(1_000_000) as i32))
}

/// BSON has no time of day, so it is text. MySQL's may be negative, or over 24 hours.
pub fn time(count: i64, unit: Unit) -> String {
    let per_second = per_second(unit).unsigned_abs();
    let (seconds, rest) = (count.unsigned_abs() / per_second, count.unsigned_abs() % per_second);
    let fraction = format!(".{:09}", rest * (1_000_000_000 / per_second));
    let fraction = fraction.trim_end_matches('0').trim_end_matches('.');
    let sign = if count < 0 { "-" } else { "" };
    format!("{sign}{:02}:{:02}:{:02}{fraction}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

/// Parses ISO 8601, also with the space or colon that SQL and GoldenGate put before the time. No offset means UTC. The
/// parser is our own because date libraries stop at the year 9999, and PostgreSQL does not.
pub fn iso(text: &str) -> Result {
    match text.trim_ascii() {
        "infinity" | "+infinity" => Ok(at(i64::MAX)),
        "-infinity" => Ok(at(i64::MIN)),
        text if INFINITE_TEXTS.iter().any(|start| text.starts_with(start)) => Ok(at(i64::MAX)),
        text if MINUS_INFINITE_TEXTS.iter().any(|start| text.starts_with(start)) => Ok(at(i64::MIN)),
        text => from_nanos(Cursor(text).instant().ok_or(Mismatch::Not("an ISO 8601 date or timestamp"))?),
    }
}

struct Cursor<'a>(&'a str);

impl<'a> Cursor<'a> {
    fn take(&mut self, any_of: &[char]) -> bool {
        self.0.strip_prefix(any_of).map(|rest| self.0 = rest).is_some()
    }

    fn digits(&mut self, most: usize) -> &'a str {
        let digits;
        (digits, self.0) = self.0.split_at(self.0.bytes().take(most).take_while(u8::is_ascii_digit).count());
        digits
    }

    fn two_digits(&mut self, most: i64) -> Option<i64> {
        Some(self.digits(2)).filter(|digits| digits.len() == 2)?.parse().ok().filter(|number| *number <= most)
    }

    fn sign(&mut self) -> Option<i64> {
        if self.take(&['-']) { Some(-1) } else { self.take(&['+']).then_some(1) }
    }

    /// In nanoseconds since 1970.
    fn instant(&mut self) -> Option<i128> {
        let (mut millis, mut nanos) = (self.days()? * DAY_MILLIS, 0);
        if self.take(&['T', 't', ' ', ':']) {
            nanos = self.clock()?;
            self.take(&[' ']);
        }
        if let Some(sign) = self.sign() {
            millis -= sign * self.offset()?;
        } else {
            self.take(&['Z', 'z']);
        }
        self.0.is_empty().then_some(i128::from(millis) * 1_000_000 + i128::from(nanos))
    }

    fn days(&mut self) -> Option<i64> {
        let sign = self.sign().unwrap_or(1);
        let year = sign * Some(self.digits(7)).filter(|digits| digits.len() >= 4)?.parse::<i64>().ok()?;
        let month = self.take(&['-']).then(|| self.two_digits(12))??;
        let day = self.take(&['-']).then(|| self.two_digits(31))??;
        let in_cycle = jiff::civil::Date::new(year.rem_euclid(400) as i16, month as i8, day as i8).ok()?;
        let since_epoch = in_cycle.duration_since(jiff::civil::date(1970, 1, 1)).as_hours() / 24;
        Some(since_epoch + year.div_euclid(400) * CYCLE_DAYS)
    }

    fn clock(&mut self) -> Option<i64> {
        let minutes = self.two_digits(23)? * 60 + self.take(&[':']).then(|| self.two_digits(59))??;
        let seconds = if self.take(&[':']) { self.two_digits(59)? } else { 0 };
        let fraction = if self.take(&['.']) { Some(self.digits(12)).filter(|digits| !digits.is_empty())? } else { "" };
        let digits = fraction.bytes().chain([b'0'; 9]).take(9);
        Some(digits.fold(minutes * 60 + seconds, |sum, digit| sum * 10 + i64::from(digit - b'0')))
    }

    fn offset(&mut self) -> Option<i64> {
        let mut seconds = self.two_digits(23)? * 3600;
        for weight in [60, 1] {
            if self.take(&[':']) || !self.0.is_empty() {
                seconds += self.two_digits(59)? * weight;
            }
        }
        Some(seconds * 1000)
    }
}
