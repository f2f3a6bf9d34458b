//! Turns MongoDB's errors into faults: outages, conflicts and other routine faults, refusals and processing errors.
//!
//! MongoDB's message about a failed write may quote the document, so only the error code is passed on.

use bson::{RawBsonRef, RawDocument};
use mongodb::error::{Error as DriverError, ErrorKind, WriteFailure};

use super::access;
use crate::base::error::{ACCESS_DENIED, Duplicate, Fault, MONGODB_UNREACHABLE, WRITE_REFUSED};
use crate::base::value::{Key, field, fields};

pub const DUPLICATE_KEY: i32 = 11000;

/// What a server code means, for the codes that do not depend on the data being written.
fn by_code(code: i32, name: &str) -> Option<Fault> {
    Some(match code {
        // LockTimeout, CursorNotFound, WriteConflict, QueryPlanKilled, TransactionTooOld, CursorKilled, SnapshotTooOld,
        // SnapshotUnavailable, NoSuchTransaction, Interrupted (the session was killed).
        24 | 43 | 112 | 175 | 225 | 237 | 239 | 246 | 251 | 11601 => Fault::Conflict,
        // On a sharded cluster, while data moves: StaleDbVersion, StaleChunkHistory, MigrationConflict, StaleConfig.
        249 | 250 | 272 | 13388 => Fault::Conflict,
        // MaxTimeMSExpired, TransactionTooLarge, TransactionExceededLifetimeLimitSeconds,
        // TransactionTooLargeForCache, BSONObjectTooLarge and its two forms for updates.
        50 | 257 | 290 | 388 | 10334 | 17419 | 17420 => Fault::TooLarge,
        // Unauthorized, AuthenticationFailed, and Atlas's code for both.
        13 | 18 | 8000 => ACCESS_DENIED.error(format_args!("MongoDB refused the account: {name} ({code})")).into(),
        _ => return None,
    })
}

/// BadValue, TypeMismatch, Overflow (nesting), InvalidBSON, DollarPrefixedFieldName, InvalidIdField, InvalidDBRef,
/// EmptyFieldName, DottedFieldName, ImmutableField, DocumentValidationFailure, CannotIndexParallelArrays, and what
/// geo, hashed and ambiguous-path indexes say about a value that they cannot hold.
fn is_about_the_data(code: i32) -> bool {
    matches!(code, 2 | 14 | 15 | 22 | 52 | 53 | 55 | 56 | 57 | 66 | 121 | 171 | 16746 | 16755 | 16766 | 17262)
}

fn refused(code: i32) -> Fault {
    let why = match code {
        15 => "it is nested too deeply",
        121 => "it fails the collection's validator",
        171 => "an index spans two of its arrays",
        _ => "its content is not accepted",
    };
    WRITE_REFUSED.error(format_args!("MongoDB refused a document with error {code}: {why}")).into()
}

/// An unknown code is treated as an outage, because waiting and retrying loses no data.
fn from_code(code: i32, name: &str) -> Fault {
    by_code(code, name).unwrap_or_else(|| match is_about_the_data(code) {
        true => refused(code),
        false => MONGODB_UNREACHABLE.error(format_args!("MongoDB answered with error {code} {name}")).into(),
    })
}

pub fn classify(error: DriverError) -> Fault {
    match error.kind.as_ref() {
        ErrorKind::Command(command) => from_code(command.code, &command.code_name),
        ErrorKind::Write(WriteFailure::WriteConcernError(concern)) => unconfirmed(concern.code),
        ErrorKind::Authentication { message, .. } => access::failed_login(message).into(),
        other => access::failed_connection(&other.to_string()).into(),
    }
}

fn unconfirmed(code: i32) -> Fault {
    MONGODB_UNREACHABLE.error(format_args!("a majority did not confirm a write (error {code})")).into()
}

/// Finds a failure in a write command's reply, which says `ok: 1` even if a write failed or was not confirmed.
pub fn fault_in_reply(reply: &RawDocument) -> Option<Fault> {
    let code = |error: &RawDocument| field(error, "code").and_then(RawBsonRef::as_i32).unwrap_or_default();
    let errors = field(reply, "writeErrors").and_then(RawBsonRef::as_array);
    if let Some(error) = errors.and_then(|errors| errors.get_document(0).ok()) {
        return Some(if code(error) == DUPLICATE_KEY { duplicate(error) } else { from_code(code(error), "") });
    }
    field(reply, "writeConcernError").and_then(RawBsonRef::as_document).map(|error| unconfirmed(code(error)))
}

fn duplicate(error: &RawDocument) -> Fault {
    let key_value = || field(error, "keyValue").and_then(RawBsonRef::as_document).into_iter().flat_map(fields);
    let paths: Vec<String> = key_value().map(|(path, _)| path.as_str().to_owned()).collect();
    if paths == ["_id"] {
        // Another writer inserted this `_id` after this attempt found no such document.
        return Fault::Fenced;
    }
    let values = Key::new(key_value().map(|(_, value)| value)).filter(|_| !paths.is_empty());
    Fault::Duplicate(Duplicate { paths, values })
}

#[cfg(test)]
mod tests {
    use bson::rawdoc;

    use super::*;

    #[test]
    fn an_ok_reply_can_still_be_a_failure() {
        assert_eq!(fault_in_reply(&rawdoc! {"ok": 1.0, "n": 1}), None);
        let unconfirmed = fault_in_reply(&rawdoc! {"ok": 1.0, "n": 1, "writeConcernError": {"code": 64}});
        assert!(matches!(unconfirmed, Some(Fault::Failed(error)) if error.is(MONGODB_UNREACHABLE)));
        let invalid = fault_in_reply(&rawdoc! {"ok": 1.0, "writeErrors": [{"code": 121, "errmsg": "secret"}]});
        assert!(matches!(invalid, Some(Fault::Failed(e)) if e.is(WRITE_REFUSED) && !e.message.contains("secret")));
    }

    #[test]
    fn a_duplicate_id_is_a_race_and_not_a_data_error() {
        let reply = |key_value| rawdoc! {"ok": 1.0, "writeErrors": [{"code": 11000, "keyValue": key_value}]};
        assert_eq!(fault_in_reply(&reply(rawdoc! {"_id": 1})), Some(Fault::Fenced));
        let expected = Duplicate { paths: vec!["email".into()], values: Key::new([RawBsonRef::String("a")]) };
        assert_eq!(fault_in_reply(&reply(rawdoc! {"email": "a"})), Some(Fault::Duplicate(expected)));
    }
}
