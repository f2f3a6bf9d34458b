//! Makes up values for hidden columns that the pipeline reads. Within one recording, equal values get equal stand-ins,
//! so that joins on a hash still match. The hash's key is random and is never printed, so a guess cannot be checked.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::{Number, Value};
use sha2::{Digest, Sha256};

use super::view_columns::words;
use crate::base::error::{INTERNAL, Result};
use crate::pipeline::spec::Spec;

/// A stand-in number is below this, so that it is also valid as a count of days or milliseconds.
const NUMBERS: u64 = 1_000_000;

#[derive(Clone)]
pub struct StandIns {
    key: [u8; 32],
    /// The words in the pipeline's file. A member's name can be data, as in `{"ann@shop.io": 3}`, so no other is kept.
    public: Arc<HashSet<String>>,
}

impl StandIns {
    pub fn new(spec: &Spec) -> Result<Self> {
        let mut key = [0; 32];
        openssl::rand::rand_bytes(&mut key).map_err(|error| INTERNAL.error(error))?;
        let text = serde_json::to_string(spec).map_err(|error| INTERNAL.error(error))?.replace("\\n", " ");
        Ok(Self { key, public: Arc::new(words(&text).map(str::to_owned).collect()) })
    }

    /// Takes and gives JSON text.
    pub fn of(&self, raw: &str) -> String {
        match serde_json::from_str(raw).unwrap_or_default() {
            // Parsing loses the last digits of a long number.
            Value::Number(number) => self.number(&number, raw),
            other => self.value(other),
        }
        .to_string()
    }

    /// A pipeline often joins on `email.trim().lower()`.
    fn hash(&self, text: &str) -> u64 {
        let digest = Sha256::new_with_prefix(self.key).chain_update(text.trim().to_lowercase()).finalize();
        digest.first_chunk().copied().map_or(0, u64::from_be_bytes)
    }

    fn number(&self, number: &Number, text: &str) -> Value {
        let whole = self.hash(text) % NUMBERS;
        if number.is_f64() { (whole as f64 + 0.5).into() } else { whole.into() }
    }

    /// Arrays and objects keep their shape, also inside text, which is how Debezium sends a JSON column.
    fn value(&self, value: Value) -> Value {
        match value {
            Value::Null => Value::Null,
            // Two stand-ins would give both values away.
            Value::Bool(_) => false.into(),
            Value::Number(number) => self.number(&number, &number.to_string()),
            Value::String(text) => match serde_json::from_str(&text) {
                Ok(inner @ (Value::Array(_) | Value::Object(_))) => self.value(inner).to_string().into(),
                _ => self.text(&text).into(),
            },
            Value::Array(items) => items.into_iter().map(|item| self.value(item)).collect(),
            // Extended JSON, such as `{"$oid": "..."}`, is one value of a kind that has no stand-in.
            Value::Object(members) if members.keys().any(|name| name.starts_with('$')) => Value::Null,
            Value::Object(members) => members.into_iter().map(|(name, it)| (self.name(name), self.value(it))).collect(),
        }
    }

    /// Capitals stay capitals, so that they still equal `code.upper()` on a join's other side.
    fn text(&self, text: &str) -> String {
        let is_capitals = text.contains(char::is_uppercase) && !text.contains(char::is_lowercase);
        let stand_in = like(text, self.hash(text));
        if is_capitals { stand_in.to_uppercase() } else { stand_in }
    }

    fn name(&self, name: String) -> String {
        let is_public = words(&name).next().is_some() && words(&name).all(|word| self.public.contains(word));
        if is_public { name } else { format!("{:016x}", self.hash(&name)) }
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
