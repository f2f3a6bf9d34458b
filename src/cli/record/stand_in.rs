//! Makes up values for hidden columns that the pipeline reads. Within one recording, equal values get equal stand-ins,
//! so that joins on a hash still match. The hash's key is random and is never printed, so a guess cannot be checked.

use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::base::error::{INTERNAL, Result};

/// A stand-in number is below this, so that it is also valid as a count of days or milliseconds.
const NUMBERS: u64 = 1_000_000;

#[derive(Clone)]
pub struct StandIns([u8; 32]);

impl StandIns {
    pub fn new() -> Result<Self> {
        let mut key = [0; 32];
        openssl::rand::rand_bytes(&mut key).map_err(|error| INTERNAL.error(error))?;
        Ok(Self(key))
    }

    /// Takes and gives JSON text. A value that is neither text nor a number becomes null.
    pub fn of(&self, raw: &str) -> String {
        // A pipeline often joins on `email.trim().lower()`.
        let hash = |text: &str| {
            let digest = Sha256::new_with_prefix(self.0).chain_update(text.trim().to_lowercase()).finalize();
            digest.first_chunk().copied().map_or(0, u64::from_be_bytes)
        };
        let stand_in = match serde_json::from_str(raw) {
            Ok(Value::Number(number)) if number.is_f64() => (((hash(raw) % NUMBERS) as f64) + 0.5).into(),
            Ok(Value::Number(_)) => (hash(raw) % NUMBERS).into(),
            Ok(Value::String(text)) => like(&text, hash(&text)).into(),
            _ => Value::Null,
        };
        stand_in.to_string()
    }
}

/// Text of the same kind, so that casts and expressions can read it: a date, a timestamp, a number or an address.
fn like(text: &str, hash: u64) -> String {
    let date = || format!("{}-{:02}-{:02}", 1970 + hash % 50, 1 + (hash >> 8) % 12, 1 + (hash >> 16) % 28);
    match text.get(..10).map(str::parse::<jiff::civil::Date>) {
        Some(Ok(_)) if text.len() == 10 && text.contains('-') => date(),
        Some(Ok(_)) if text.contains('-') => format!("{}T00:00:00Z", date()),
        _ if text.parse::<f64>().is_ok_and(f64::is_finite) => (hash % NUMBERS).to_string(),
        _ if text.contains('@') => format!("{hash:016x}@example.invalid"),
        _ => format!("{hash:016x}"),
    }
}
