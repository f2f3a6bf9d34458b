//! A change's place in the source's log, as one number. It orders the changes of one row, not those of a stream.

use crate::decode::wire::{Json, Object};

/// From an envelope's `source`.
pub fn of(source: &Object<'_>) -> Option<i64> {
    read(|name| source.get(name))
}

/// From the fields that ExtractNewRecordState's `add.fields` puts in a row.
pub fn of_added_fields(row: &Object<'_>) -> Option<i64> {
    if !row.iter().any(|(name, _)| name.starts_with("__") && name != "__deleted") {
        return None;
    }
    read(|name| row.get(&format!("__source_{name}")).or_else(|| row.get(&format!("__{name}"))))
}

fn read<'a>(field: impl Fn(&str) -> Option<Json<'a>>) -> Option<i64> {
    let number = |name| field(name)?.integer();
    let text = |name| if let Json::Text(text) = field(name)? { Some(text) } else { None };
    let mysql = || pack(&[(text("file")?.rsplit('.').next()?.parse().ok()?, 27), (number("pos")?, 36)]);
    let sql_server = || {
        let lsn = text("change_lsn").or_else(|| text("commit_lsn"))?;
        let mut parts = lsn.split(':').map(|part| i64::from_str_radix(part, 16).ok());
        pack(&[(parts.next()??, 25), (parts.next()??, 26), (parts.next()??, 12)])
    };
    let mongodb = || pack(&[(number("ts_ms")? / 1000, 33), (number("ord")?, 30)]);
    // PostgreSQL has `lsn`, and Oracle `scn`.
    number("lsn").or_else(|| number("scn")).or_else(mysql).or_else(sql_server).or_else(mongodb)
}

/// Joins numbers of the given widths in bits. One that does not fit gives no position rather than a wrong one.
fn pack(parts: &[(i64, u32)]) -> Option<i64> {
    parts.iter().try_fold(0, |sum, &(part, bits)| (0..1 << bits).contains(&part).then_some(sum << bits | part))
}
