//! Finds columns that look secret, by name or by sampled value. A doubtful column counts as secret: adding a column
//! back is easy, but removing a password from every view and event is not.

use std::sync::LazyLock;

use bson::{RawBson, RawBsonRef};
use regex::Regex;
use serde_json::Value;

use super::names::words;
use super::table::Column;
use crate::base::value::{fields, is_number};

/// These count anywhere in a name, as in `passwordhash` or `X_API_KEY`.
const PARTS: [&str; 17] = [
    "password",
    "passwd",
    "passphrase",
    "passcode",
    "pwhash",
    "credential",
    "apikey",
    "accesskey",
    "privatekey",
    "secretkey",
    "signingkey",
    "encryptionkey",
    "sessionkey",
    "recoverycode",
    "backupcode",
    "cardnumber",
    "securityanswer",
];
/// These count as whole words.
const WORDS: [&str; 9] = ["pwd", "pw", "pin", "otp", "totp", "cvv", "cvc", "ssn", "jwt"];
/// These count as the end of a word, as in `authtoken`, and not for a number, such as `max_tokens`.
const ENDINGS: [&str; 3] = ["secret", "token", "salt"];
/// A name with one of these last words describes a secret without holding it, as in `password_changed_at`.
const ABOUT: [&str; 12] =
    ["id", "at", "on", "date", "time", "count", "type", "length", "expiry", "expire", "enabled", "required"];

/// A password's hash as crypt, Django or Werkzeug write it, a private key, a JSON Web Token, or a URL with a password.
static VALUE: LazyLock<Regex> = LazyLock::new(|| {
    let forms = [
        r"^(\{[a-z0-9]+\})?\$(1|2[abxy]?|5|6|y|P|argon2[a-z]*|scrypt|pbkdf2[a-z0-9-]*)\$\S{20,}$",
        r"^(pbkdf2|scrypt|argon2|bcrypt)[a-z0-9_:]*\$\S{20,}$",
        r"-----BEGIN [A-Z ]*PRIVATE KEY",
        r"^eyJ[A-Za-z0-9_-]+\.[A-Za-z0-9_-]+\.[A-Za-z0-9_-]+$",
        r"^[a-z][a-z0-9+:]*://[^/\s:@]*:[^/\s@]+@",
    ];
    Regex::new(&forms.join("|")).expect("a constant pattern")
});

pub fn looks_secret(column: &Column) -> bool {
    let values: Vec<_> = column.values.iter().map(RawBson::as_raw_bson_ref).collect();
    is_named(&column.name, &values) || values.into_iter().any(holds_secret)
}

/// Whether the name suggests a secret, and the values' types do not rule that out. With no values, the name decides.
fn is_named(name: &str, values: &[RawBsonRef<'_>]) -> bool {
    let words = words(name);
    let all = |test: fn(RawBsonRef<'_>) -> bool| !values.is_empty() && values.iter().copied().all(test);
    if words.last().is_some_and(|last| ABOUT.contains(&last.as_str()))
        || all(|value| matches!(value, RawBsonRef::Boolean(_) | RawBsonRef::DateTime(_)))
    {
        return false;
    }
    let joined = words.concat();
    let has_ending = |word: &String| word == "pass" || ENDINGS.iter().any(|ending| word.ends_with(ending));
    PARTS.iter().any(|part| joined.contains(part))
        || words.iter().any(|word| WORDS.contains(&word.as_str()))
        || words.iter().any(has_ending) && !all(is_number)
}

fn holds_secret(value: RawBsonRef<'_>) -> bool {
    match value {
        RawBsonRef::Document(object) => {
            fields(object).any(|(name, value)| is_named(name.as_str(), &[value]) || holds_secret(value))
        }
        RawBsonRef::Array(items) => items.into_iter().flatten().any(holds_secret),
        // A JSON column without a schema.
        RawBsonRef::String(text)
            if text.starts_with(['{', '['])
                && let Ok(json) = serde_json::from_str::<Value>(text) =>
        {
            let wrapped = bson::serialize_to_raw_document_buf(&serde_json::json!({"": json}));
            wrapped.is_ok_and(|wrapped| holds_secret(RawBsonRef::Document(&wrapped)))
        }
        RawBsonRef::String(text) => VALUE.is_match(text),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_told_from_what_is_said_about_one() {
        let (text, number, flag) = (RawBsonRef::String("x"), RawBsonRef::Int32(7), RawBsonRef::Boolean(true));
        for name in ["password", "PasswordHash", "USER_PWD", "user_pass", "api_key", "resettoken", "client_secret"] {
            assert!(is_named(name, &[text]) && is_named(name, &[]), "{name}");
        }
        for name in ["secretary", "passenger", "token_type", "password_changed_at", "api_key_id", "key", "shipping"] {
            assert!(!is_named(name, &[text]), "{name}");
        }
        assert!(is_named("pin", &[number]) && !is_named("max_tokens", &[number]) && !is_named("has_password", &[flag]));
    }

    #[test]
    fn a_value_can_give_a_column_away() {
        let bcrypt = format!("$2b$12${}", "a".repeat(53));
        for text in [&bcrypt, "postgres://app:x@db/shop", "eyJh.eyJz.c2ln", r#"[{"smtp": {"password": "x"}}]"#] {
            assert!(holds_secret(RawBsonRef::String(text)), "{text}");
        }
        for text in ["$5$", "https://example.com:8443/a@b", "a password", r#"{"theme": "dark"}"#, "{a"] {
            assert!(!holds_secret(RawBsonRef::String(text)), "{text}");
        }
    }
}
