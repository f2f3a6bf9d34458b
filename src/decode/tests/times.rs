//! Dates and times in the connectors' less common modes. Each must equal the same value in the usual mode.

use bson::{Bson, DateTime};
use serde_json::{Value, json};

use super::{column, with};

fn named(plain: &str, name: &str) -> Value {
    json!({"type": plain, "name": format!("io.debezium.time.{name}")})
}

#[test]
fn structured_types_are_dates_and_times() {
    let day = json!({"year": 2024, "month": 2, "day": 29, "specialValue": null});
    let clock = json!({"hour": 23, "minute": 5, "second": 9});
    let both = with(day.clone(), clock.clone());
    let iso = |text: &str| (named("string", "IsoTimestamp"), json!(text));
    for (name, parts, (usual, wire)) in [
        ("Date", day.clone(), iso("2024-02-29")),
        ("Date", with(day.clone(), json!({"year": -43, "day": 1})), iso("-0043-02-01")),
        ("Date", json!({"year": 0, "month": 0, "day": 0}), (named("int32", "Date"), Value::Null)),
        ("Date", json!({"year": null, "specialValue": "NEGATIVE_INFINITY"}), iso("-infinity")),
        ("Timestamp", json!({"specialValue": "POSITIVE_INFINITY"}), iso("infinity")),
        ("Timestamp", with(both.clone(), json!({"nanos": 123_456_700})), iso("2024-02-29T23:05:09.1234567")),
        (
            "TimestampPrecision6SourceColumn_c",
            with(both.clone(), json!({"year": 294_276, "picoseconds": 500_000_000_000_i64})),
            iso("+294276-02-29T23:05:09.5"),
        ),
        ("ZonedTimestamp", with(both, json!({"offsetSeconds": -3630, "zoneId": "X"})), iso("2024-03-01T00:05:39Z")),
        ("Time", with(clock.clone(), json!({"nanos": 1000})), (named("int64", "MicroTime"), json!(83_109_000_001_i64))),
        (
            "ZonedTime",
            with(clock, json!({"nanos": 0, "offsetSeconds": 19_800})),
            (named("string", "ZonedTime"), json!("23:05:09+05:30")),
        ),
    ] {
        let schema = named("struct", &format!("Structured{name}"));
        let expected = column(Some(&usual), None, &wire.to_string()).unwrap();
        assert_eq!(column(Some(&schema), None, &parts.to_string()), Ok(expected), "{parts}");
    }

    let (schema, wire) = (named("struct", "StructuredDate"), day.to_string());
    let date = Bson::from(DateTime::from_millis(1_709_164_800_000));
    assert_eq!(column(Some(&schema), Some("timestamp"), &wire), Ok(date.clone()));
    assert_eq!(column(None, Some("date"), &wire), Ok(date));
    assert_eq!(column(Some(&schema), Some("json"), &wire).unwrap().into_relaxed_extjson(), day);
    for bad in [r#"{"year":2023,"month":2,"day":29}"#, r#"{"year":2023}"#, r#"{"hour":-1}"#, "{}", "7"] {
        assert!(column(Some(&schema), None, bad).unwrap_err().to_string().contains("E5002"), "{bad}");
    }
}

#[test]
fn infinity_is_known_as_iso_text() {
    for (millis, texts) in [
        (i64::MAX, ["-5877611-06-21Z", "+292278994-08-16Z", "+294247-01-10T04:00:25.2Z"]),
        (i64::MIN, ["-5877611-06-22Z", "+292269055-12-02Z", "-290308-12-21T19:59:27.6Z"]),
    ] {
        for text in texts {
            let found = column(Some(&named("string", "IsoDate")), None, &json!(text).to_string());
            assert_eq!(found, Ok(DateTime::from_millis(millis).into()), "{text}");
        }
    }
}

#[test]
fn connects_time_may_have_64_bits() {
    let time =
        |plain| column(Some(&json!({"type": plain, "name": "org.apache.kafka.connect.data.Time"})), None, "90500");
    assert_eq!(time("int64").unwrap(), time("int32").unwrap());
}
