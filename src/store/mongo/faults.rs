//! Turns MongoDB's errors into faults: outages, conflicts and other routine faults, refusals and processing errors.
//!
//! MongoDB's message about a failed write may quote the document, so only the error code is passed on.

use bson::{RawBsonRef, RawDocument};
use mongodb::error::{Error as DriverError, ErrorKind, WriteFailure};

use super::access;
use super::deadline::{self, DEADLINE};
use crate::base::error::{
    ACCESS_DENIED, Duplicate, Fault, MONGODB_ERROR, MONGODB_SILENT, MONGODB_UNREACHABLE, WRITE_REFUSED,
};
use crate::base::value::{Key, field, fields};

pub const DUPLICATE_KEY: i32 = 11000;
const ATLAS_ERROR: i32 = 8000;
/// The session was killed, as a partition's next owner does.
const INTERRUPTED: i32 = 11601;

/// What a server code means, for the codes that do not depend on the data being written.
fn by_code(code: i32, name: &str) -> Option<Fault> {
    Some(match code {
        // LockTimeout, CursorNotFound, WriteConflict, QueryPlanKilled, TransactionTooOld, CursorKilled, SnapshotTooOld,
        // SnapshotUnavailable, NoSuchTransaction.
        24 | 43 | 112 | 175 | 225 | 237 | 239 | 246 | 251 | INTERRUPTED => Fault::Conflict,
        // On a sharded cluster, while data moves: StaleDbVersion, StaleChunkHistory, MigrationConflict, StaleConfig.
        249 | 250 | 272 | 13388 => Fault::Conflict,
        // MaxTimeMSExpired, TransactionTooLarge, TransactionExceededLifetimeLimitSeconds,
        // TransactionTooLargeForCache, BSONObjectTooLarge and its two forms for updates.
        50 | 257 | 290 | 388 | 10334 | 17419 | 17420 => Fault::TooLarge,
        // Unauthorized, AuthenticationFailed, and Atlas's code for both.
        13 | 18 | ATLAS_ERROR => {
            ACCESS_DENIED.error(format_args!("MongoDB refused the account: {name} ({code})")).into()
        }
        _ => return None,
    })
}

/// BadValue, TypeMismatch, Overflow (nesting), InvalidBSON, DollarPrefixedFieldName, InvalidIdField, InvalidDBRef,
/// EmptyFieldName, DottedFieldName, ImmutableField, DocumentValidationFailure, CannotIndexParallelArrays, and what
/// geo, hashed and ambiguous-path indexes say about a value that they cannot hold.
fn is_about_the_data(code: i32) -> bool {
    matches!(code, 2 | 14 | 15 | 22 | 52 | 53 | 55 | 56 | 57 | 66 | 121 | 171 | 16746 | 16755 | 16766 | 17262)
}

/// The codes of an outage: a server or shard that cannot be reached or is shutting down, an election, a majority that
/// is missing, a server that sheds load, and a disk that is full.
fn is_outage(code: i32) -> bool {
    matches!(code, 6 | 7 | 89 | 91 | 133 | 202 | 262 | 279 | 317 | 384 | 9001 | 11600)
        || matches!(code, 46 | 63 | 109 | 150 | 189 | 211 | 10107 | 11602 | 13435 | 13436)
        || matches!(code, 64 | 100 | 134 | 365 | 462 | 371 | 14031)
}

fn refused(code: i32) -> Fault {
    let why = match code {
        15 => "it is nested too deeply",
        121 => "it fails the collection's validator",
        171 => "an index spans two of its arrays",
        263 => "the collection is capped or a time series, and a transaction cannot write to those",
        _ => "its content is not accepted",
    };
    WRITE_REFUSED.error(format_args!("MongoDB refused a document with error {code}: {why}")).into()
}

/// `message` is only searched. A code that is not known may pass, so the caller retries it for a while.
fn from_code(code: i32, name: &str, message: &str) -> Fault {
    if code == ATLAS_ERROR && message.contains("quota") {
        return MONGODB_UNREACHABLE.error("the Atlas cluster is over its storage quota, and refuses writes").into();
    }
    let answer = || format!("MongoDB answered with error {code} {name}").trim_end().to_owned();
    by_code(code, name).unwrap_or_else(|| match () {
        () if is_about_the_data(code) || code == 263 => refused(code),
        () if is_outage(code) => MONGODB_UNREACHABLE.error(answer()).into(),
        () => MONGODB_ERROR.error(answer()).into(),
    })
}

pub fn silence() -> Fault {
    MONGODB_SILENT.error(format_args!("a call to MongoDB got no answer for {} seconds", DEADLINE.as_secs())).into()
}

pub fn classify(error: DriverError) -> Fault {
    match error.kind.as_ref() {
        _ if deadline::has_passed(&error) => silence(),
        ErrorKind::Command(command) => match from_code(command.code, &command.code_name, &command.message) {
            // MongoDB labels the errors that are worth a retry.
            Fault::Failed(unknown) if unknown.is(MONGODB_ERROR) && !error.labels().is_empty() => {
                MONGODB_UNREACHABLE.error(unknown.message).into()
            }
            fault => fault,
        },
        ErrorKind::Write(WriteFailure::WriteConcernError(concern)) => unconfirmed(concern.code),
        ErrorKind::Authentication { message, .. } => access::failed_login(message).into(),
        other => access::failed_connection(&other.to_string()).into(),
    }
}

fn unconfirmed(code: i32) -> Fault {
    if code == INTERRUPTED {
        return Fault::Unfinished;
    }
    MONGODB_UNREACHABLE.error(format_args!("a majority did not confirm a write (error {code})")).into()
}

/// Finds a failure in a write command's reply, which says `ok: 1` even if a write failed or was not confirmed.
pub fn fault_in_reply(reply: &RawDocument) -> Option<Fault> {
    let code = |error: &RawDocument| field(error, "code").and_then(RawBsonRef::as_i32).unwrap_or_default();
    let of_bulk_write = || field(field(reply, "cursor")?.as_document()?, "firstBatch");
    let errors = field(reply, "writeErrors").or_else(of_bulk_write).and_then(RawBsonRef::as_array);
    if let Some(error) = errors.and_then(|errors| errors.get_document(0).ok()) {
        let message = field(error, "errmsg").and_then(RawBsonRef::as_str).unwrap_or_default();
        return Some(if code(error) == DUPLICATE_KEY { duplicate(error) } else { from_code(code(error), "", message) });
    }
    field(reply, "writeConcernError").and_then(RawBsonRef::as_document).map(|error| unconfirmed(code(error)))
}

fn duplicate(error: &RawDocument) -> Fault {
    let key_value = || field(error, "keyValue").and_then(RawBsonRef::as_document).into_iter().flat_map(fields);
    let paths: Vec<String> = key_value().map(|(path, _)| path.as_str().to_owned()).collect();
    if paths == ["_id"] && field(error, "collation").is_some() {
        let why = "the collection's default collation treats its key as equal to another key";
        return WRITE_REFUSED.error(format_args!("MongoDB refused a document: {why}")).into();
    }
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
        let taken_over = fault_in_reply(&rawdoc! {"ok": 1.0, "n": 1, "writeConcernError": {"code": 11601}});
        assert_eq!(taken_over, Some(Fault::Unfinished));
        let invalid = fault_in_reply(&rawdoc! {"ok": 1.0, "writeErrors": [{"code": 121, "errmsg": "secret"}]});
        assert!(matches!(invalid, Some(Fault::Failed(e)) if e.is(WRITE_REFUSED) && !e.message.contains("secret")));
    }

    #[test]
    fn only_a_known_code_is_an_outage() {
        let code = |code, message| from_code(code, "", message).into_error().code;
        assert_eq!(code(10107, "not primary"), MONGODB_UNREACHABLE);
        assert_eq!(code(987_654, "new"), MONGODB_ERROR);
        assert_eq!(code(8000, "you are over your space quota, using 513 MB of 512 MB"), MONGODB_UNREACHABLE);
        assert_eq!(code(8000, "user is not allowed to do action [insert]"), ACCESS_DENIED);
    }

    #[test]
    fn a_duplicate_id_is_a_race_and_not_a_data_error() {
        let reply = |key_value| rawdoc! {"ok": 1.0, "writeErrors": [{"code": 11000, "keyValue": key_value}]};
        assert_eq!(fault_in_reply(&reply(rawdoc! {"_id": 1})), Some(Fault::Fenced));
        let expected = Duplicate { paths: vec!["email".into()], values: Key::new([RawBsonRef::String("a")]) };
        assert_eq!(fault_in_reply(&reply(rawdoc! {"email": "a"})), Some(Fault::Duplicate(expected)));
    }
}
