//! Seeded random input: damaged records cause no panic, and numbers and dates agree with other libraries.

use base64::prelude::{BASE64_STANDARD, Engine};
use bson::Bson;
use fastrand::Rng;
use num_bigint::BigInt;

use super::{column, whole_column};
use crate::base::value::Typed;
use crate::decode::fuzz;

#[test]
fn a_damaged_record_is_read_or_refused() {
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.fuzz/seeds")).unwrap();
    let mut records: Vec<_> = files.map(|file| std::fs::read(file.unwrap().path()).unwrap()).collect();
    records.sort();
    let unread = records.iter().filter(|record| fuzz::decode(record) == 0).count();
    assert_eq!(unread, 1, "every seed but the Avro schema is a good record");
    let pieces = [
        "",
        "0",
        "-",
        "9999999999999999999",
        "e9",
        ".",
        "null",
        "[]",
        "{}",
        "\\",
        "\\u0000",
        "\\ud800",
        "é",
        "\0",
        "id",
    ];
    for seed in 0..3000 {
        let mut random = Rng::with_seed(seed);
        let mut record = random.choice(&records).unwrap().clone();
        for _ in 0..random.usize(1..3) {
            let (start, donor) = (random.usize(..record.len()), random.choice(&records).unwrap());
            let from = random.usize(..donor.len());
            let piece = match random.u8(..4) {
                0 => vec![random.u8(..)],
                1 => donor[from..donor.len().min(from + random.usize(..24))].to_vec(),
                _ => random.choice(pieces).unwrap().into(),
            };
            record.splice(start..record.len().min(start + random.usize(..4)), piece);
        }
        assert!(std::panic::catch_unwind(|| fuzz::decode(&record)).is_ok(), "seed {seed}");
    }
}

#[test]
fn a_decimal_keeps_every_digit() {
    for seed in 0..2000 {
        let mut random = Rng::with_seed(seed);
        let digits: String = (0..random.usize(1..45)).map(|_| random.digit(10)).collect();
        let unscaled = digits.parse::<BigInt>().unwrap() * if random.bool() { 1 } else { -1 };
        let scale = random.i32(0..50);
        let wire = format!("\"{}\"", BASE64_STANDARD.encode(BigInt::to_signed_bytes_be(&unscaled)));
        let found = column(None, Some(&format!("decimal({scale})")), &wire).unwrap();
        match (format!("{unscaled}E-{scale}").parse(), found) {
            (Ok(expected), found) => assert_eq!(found, Bson::Decimal128(expected), "seed {seed}"),
            (Err(_), Bson::String(text)) => {
                assert_eq!(text.replace('.', "").parse(), Ok(unscaled), "seed {seed}");
                assert_eq!(text.split_once('.').map_or(0, |(_, fraction)| fraction.len()), scale as usize);
            }
            (_, found) => panic!("seed {seed}: rounded to {found}"),
        }
    }
}

#[test]
fn a_printed_double_stays_that_double() {
    let mut random = Rng::with_seed(1);
    for double in (0..2000).map(|_| f64::from_bits(random.u64(..))).filter(|double| double.is_finite()) {
        for wire in [format!("{double:e}"), format!("{double:.16e}")] {
            assert_eq!(column(None, None, &wire), Ok(Bson::Double(double)), "{wire}");
        }
    }
}

#[test]
fn an_instant_is_the_same_in_text_and_in_microseconds() {
    let mut random = Rng::with_seed(1);
    for _ in 0..2000 {
        let micros = random.i64(-62_000_000_000_000_000..253_000_000_000_000_000);
        let offset = jiff::tz::Offset::from_seconds(random.i32(-720..840) * 60).unwrap();
        let text = jiff::Timestamp::from_microsecond(micros).unwrap().display_with_offset(offset).to_string();
        for wire in [format!("\"{text}\""), micros.to_string()] {
            let expected = Typed::instant(micros.div_euclid(1000), micros.rem_euclid(1000) as i32 * 1000);
            assert_eq!(whole_column(None, Some("timestamp(us)"), &wire), Ok(expected), "{wire}");
        }
    }
}
