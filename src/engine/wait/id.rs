//! Matches a transaction's id, as an application has it, with the ids in Debezium's END records.

use crate::base::error::{BAD_REQUEST, Result};
use crate::decode::stable_id;

const MAX_BYTES: usize = 1_024;
const UUID_LENGTH: usize = 36;

#[derive(Debug, Clone)]
pub struct TransactionId {
    /// The `key`s that its END may have.
    keys: Vec<String>,
}

/// The form in which ids are compared. Tools print a GTID's UUID in either case.
pub fn key(id: &str) -> String {
    stable_id(id).to_ascii_lowercase()
}

/// Whether this is a set such as `UUID:1-57`, which `@@gtid_executed` gives.
fn is_gtid_set(text: &str) -> bool {
    let is_uuid =
        |text: &str| text.len() == UUID_LENGTH && text.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
    text.split_once(':').is_some_and(|(server, numbers)| is_uuid(server) && numbers.contains(['-', ',']))
}

impl TransactionId {
    pub fn parse(text: &str) -> Result<Self> {
        let given = text.trim();
        if is_gtid_set(given) {
            return Err(BAD_REQUEST.error("the transaction is a set of GTIDs; give the GTID of one transaction"));
        }
        if given.is_empty() || given.len() > MAX_BYTES || given.contains(char::is_control) {
            return Err(BAD_REQUEST.error(format_args!("a transaction's id is one line of 1 to {MAX_BYTES} bytes")));
        }
        let whole = key(given);
        // `pg_current_xact_id()` has an epoch above the 32 bits that Debezium sees. An Oracle XID can be all digits too.
        let xid = whole.parse::<u64>().ok().map(|full| (full as u32).to_string()).filter(|xid| *xid != whole);
        Ok(Self { keys: [whole].into_iter().chain(xid).collect() })
    }

    pub fn keys(&self) -> &[String] {
        &self.keys
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SERVER: &str = "3e11fa47-71ca-11e1-9e33-c80aa9429562";

    fn matches(given: &str, end: &str) -> bool {
        TransactionId::parse(given).unwrap().keys().contains(&key(end))
    }

    #[test]
    fn an_applications_id_matches_its_end() {
        for given in ["845", " 845\n", "845:1", "4294968141", "8589935437:7"] {
            assert!(matches(given, "845:32354224") && !matches(given, "8450:845"), "{given}");
        }
        assert!(matches(&format!("{}:23", SERVER.to_uppercase()), &format!("{SERVER}:23")));
        assert!(!matches(&format!("{SERVER}:2"), &format!("{SERVER}:23")));
        assert!(matches("0500130012030000", "0500130012030000"));
        assert!(matches("0-1-100", "0-1-100"));
    }

    #[test]
    fn what_names_no_single_transaction_is_refused() {
        for given in ["", " ", "1\n2", &"9".repeat(2_000), &format!("{SERVER}:1-57"), &format!("{SERVER}:1,{SERVER}:2")]
        {
            assert!(TransactionId::parse(given).is_err(), "{given}");
        }
    }
}
