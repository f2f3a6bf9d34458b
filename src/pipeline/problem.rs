//! Collects the mistakes in a pipeline, each with its path, so that one run of `check` reports many at once.

use std::fmt::{self, Display};

use itertools::Itertools;

use crate::base::error::{PIPELINE_INVALID, Result};

const MAX_SHOWN: usize = 20;

/// A path into the resource, such as `spec.views[0].from`.
#[derive(Debug, Clone, Default)]
pub struct Place(pub Vec<Step>);

#[derive(Debug, Clone)]
pub enum Step {
    Key(String),
    Item(usize),
}

impl Place {
    pub fn key(&self, name: &str) -> Self {
        Self([&self.0[..], &[Step::Key(name.to_owned())]].concat())
    }

    pub fn item(&self, index: usize) -> Self {
        Self([&self.0[..], &[Step::Item(index)]].concat())
    }
}

impl Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(depth, step)| match step {
            Step::Key(name) => write!(f, "{}{}", if depth == 0 { "" } else { "." }, name.escape_debug()),
            Step::Item(index) => write!(f, "[{index}]"),
        })
    }
}

#[derive(Default)]
pub struct Problems(Vec<(Place, String)>);

impl Problems {
    pub fn add(&mut self, place: &Place, message: impl Display) {
        // Keep one more than is shown, so that the report can say that there are more.
        if !self.is_full() {
            self.0.push((place.clone(), message.to_string()));
        }
    }

    pub fn is_full(&self) -> bool {
        self.0.len() > MAX_SHOWN
    }

    /// Fails if there are any problems. `locate` gives a place's line and column, if the pipeline came from a file.
    pub fn finish(self, locate: impl Fn(&Place) -> Option<(u64, u64)>) -> Result<()> {
        let found = self.0.iter().map(|(place, message)| (locate(place), place, message));
        let shown = found.sorted_by_key(|(position, ..)| *position).take(MAX_SHOWN);
        let mut lines = shown.map(|(position, place, message)| match position {
            Some((line, column)) if place.0.is_empty() => format!("line {line}, column {column}: {message}"),
            Some((line, column)) => format!("line {line}, column {column}, {place}: {message}"),
            None => format!("{place}: {message}"),
        });
        let lines = lines.join("\n  ");
        Err(PIPELINE_INVALID.error(match self.0.len() {
            0 => return Ok(()),
            1 => lines,
            _ if self.is_full() => format!("the first {MAX_SHOWN} problems:\n  {lines}"),
            count => format!("{count} problems:\n  {lines}"),
        }))
    }
}

/// The valid name that `wrong` is most likely a typo for, if any is close enough.
pub fn nearest<'a>(wrong: &str, valid: &[&'a str]) -> Option<&'a str> {
    let plain = |name: &str| name.chars().take(128).collect::<String>().to_lowercase().replace(['_', '-'], "");
    let wrong = plain(wrong);
    let distances = valid.iter().map(|name| (strsim::osa_distance(&wrong, &plain(name)), *name));
    let (distance, name) = distances.min_by_key(|(distance, _)| *distance)?;
    (distance <= wrong.len().div_ceil(3)).then_some(name)
}

/// Advice for a message: "did you mean" with the nearest valid name, or else a list of the valid names.
pub fn suggestion(wrong: &str, valid: &[&str]) -> String {
    let begun = valid.iter().filter(|name| wrong.len() > 2 && name.starts_with(wrong)).exactly_one().ok();
    match begun.copied().or_else(|| nearest(wrong, valid)) {
        Some(name) => format!("did you mean {name:?}?"),
        None if valid.is_empty() => "there are none".to_owned(),
        None if valid.len() > 16 => format!("use one of {}, ...", valid[..16].join(", ")),
        None => format!("use one of {}", valid.join(", ")),
    }
}
