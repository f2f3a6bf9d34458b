//! `At`: a JSON value with its location in a file. An accessor that meets the wrong shape records a finding at that
//! location and returns `None`, so that the import continues and reports every problem.

use std::fmt::Display;

use serde_json::Value;

use super::files::File;
use super::findings::{Finding, Findings, Severity};
use crate::pipeline::{Place, suggestion};

#[derive(Clone)]
pub struct At<'a> {
    pub file: &'a File,
    pub value: &'a Value,
    place: Place,
    findings: &'a Findings,
}

impl<'a> At<'a> {
    pub fn top(file: &'a File, findings: &'a Findings) -> Self {
        Self { file, value: &file.value, place: Place::default(), findings }
    }

    fn report(&self, severity: Severity, text: impl Display) {
        let (file, line) = (self.file.name.clone(), self.file.tree.locate(&self.place).map(|(line, _)| line));
        self.findings.add(Finding { severity, file, line, place: self.place.to_string(), text: text.to_string() });
    }

    pub fn invalid<T>(&self, text: impl Display) -> Option<T> {
        self.report(Severity::Invalid, text);
        None
    }

    pub fn lost<T>(&self, text: impl Display) -> Option<T> {
        self.lose(text);
        None
    }

    /// Like `lost`, for a caller that continues with the rest of the value.
    pub fn lose(&self, text: impl Display) {
        self.report(Severity::Lost, text);
    }

    pub fn note(&self, text: impl Display) {
        self.report(Severity::Note, text);
    }

    /// Reports the wrong type. The message never includes the value, which may be a secret.
    pub fn expected<T>(&self, wanted: &str) -> Option<T> {
        let found = match self.value {
            Value::Null => "null",
            Value::Bool(_) => "a boolean",
            Value::Number(_) => "a number",
            Value::String(_) => "text",
            Value::Array(_) => "a list",
            Value::Object(_) => "an object",
        };
        self.invalid(format_args!("expected {wanted}, found {found}"))
    }

    /// Null counts as absent.
    pub fn get(&self, key: &str) -> Option<Self> {
        let value = self.value.get(key).filter(|value| !value.is_null())?;
        Some(Self { value, place: self.place.key(key), ..*self })
    }

    pub fn need(&self, key: &str) -> Option<Self> {
        match self.value {
            Value::Object(_) => self.get(key).or_else(|| self.invalid(format_args!("`{key}` is missing"))),
            _ => self.expected("an object"),
        }
    }

    pub fn entries(&self) -> Option<Vec<(&'a str, Self)>> {
        let entries = self.value.as_object().or_else(|| self.expected("an object"))?;
        let member = |key, value| Self { value, place: self.place.key(key), ..*self };
        Some(entries.iter().map(|(key, value)| (key.as_str(), member(key, value))).collect())
    }

    /// The entries of a member that may be absent.
    pub fn entries_of(&self, key: &str) -> Vec<(&'a str, Self)> {
        self.get(key).and_then(|member| member.entries()).unwrap_or_default()
    }

    pub fn items(&self) -> Option<Vec<Self>> {
        let items = self.value.as_array().or_else(|| self.expected("a list"))?;
        Some(items.iter().enumerate().map(|(at, value)| Self { value, place: self.place.item(at), ..*self }).collect())
    }

    pub fn text(&self) -> Option<&'a str> {
        self.value.as_str().or_else(|| self.expected("text"))
    }

    pub fn texts(&self) -> Option<Vec<&'a str>> {
        all(self.items()?.iter().map(Self::text))
    }

    pub fn flag(&self, key: &str) -> Option<bool> {
        let member = self.get(key)?;
        member.value.as_bool().or_else(|| member.expected("true or false"))
    }

    /// Checks that the value is an object, and reports each key outside `known` as not converted.
    pub fn object(&self, known: &[&str]) -> Option<&Self> {
        for (key, member) in self.entries()?.into_iter().filter(|(key, _)| !known.contains(key)) {
            member.lose(format_args!("unknown key; {}", suggestion(key, known)));
        }
        Some(self)
    }

    /// The `config` member of a file whose known versions are 1.0 to 1.`latest`.
    pub fn config(&self, latest: u32) -> Option<Self> {
        self.object(&["version", "config", "$schema"])?;
        if let Some(version) = self.get("version")
            && let Some(text) = version.text()
            && !(0..=latest).any(|minor| text.starts_with(&format!("1.{minor}.")))
        {
            version.lose(format_args!("only versions up to 1.{latest} are known, and it was read as one of them"));
        }
        self.need("config")
    }
}

/// Collects the items, or gives `None` if any is `None`. It does not stop early, so every item reports its problems.
pub fn all<T>(items: impl IntoIterator<Item = Option<T>>) -> Option<Vec<T>> {
    let visited: Vec<_> = items.into_iter().collect();
    visited.into_iter().collect()
}
