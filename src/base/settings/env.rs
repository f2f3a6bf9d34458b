//! Reads environment variables. An empty variable counts as unset, because a blank value in a manifest arrives as one.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::base::error::{Result, VARIABLE_INVALID};
use crate::base::text;

/// A copy of the environment. It does not derive `Debug`, because it holds secrets.
#[derive(Clone, Default)]
pub struct Env(BTreeMap<String, String>);

impl<N: Into<String>, V: Into<String>> FromIterator<(N, V)> for Env {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

impl Env {
    pub fn of_process() -> Self {
        let text = |raw: std::ffi::OsString| raw.to_string_lossy().into_owned();
        std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect()
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    /// The variable's untrimmed value, or the content of the file named by `<name>_FILE` without trailing line breaks.
    pub fn secret(&self, name: &str) -> Result<Option<String>> {
        let by_file = format!("{name}_FILE");
        match (self.0.get(name).filter(|value| !value.is_empty()), self.text(&by_file)) {
            (Some(_), Some(_)) => Err(VARIABLE_INVALID.error(format_args!("set {name} or {by_file}, not both"))),
            (value, None) => Ok(value.cloned()),
            (None, Some(path)) => match text::read_file(path) {
                Ok(text) => Ok(Some(text.trim_end_matches(['\r', '\n']).to_owned())),
                Err(error) => Err(VARIABLE_INVALID.error(format_args!("{by_file}: cannot read {path}: {error}"))),
            },
        }
    }

    pub fn number<T: FromStr + PartialOrd + Display>(
        &self,
        name: &str,
        default: T,
        range: RangeInclusive<T>,
    ) -> Result<T> {
        let Some(text) = self.text(name) else { return Ok(default) };
        text.parse().ok().filter(|number| range.contains(number)).ok_or_else(|| {
            let (least, most) = (range.start(), range.end());
            VARIABLE_INVALID.error(format_args!("{name} is {text:?}; it takes a whole number from {least} to {most}"))
        })
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        let Some(text) = self.text(name) else { return Ok(default) };
        let refusal = |_| VARIABLE_INVALID.error(format_args!("{name} is {text:?}; it takes true or false"));
        text.to_ascii_lowercase().parse().map_err(refusal)
    }
}
