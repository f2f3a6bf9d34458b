//! What the import has to say, gathered so that one run shows all of it.

use std::cell::RefCell;
use std::collections::BTreeSet;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Weight {
    /// Fast Data would not take it either. No pipeline is printed.
    Invalid,
    /// The pipeline lacks it.
    Lost,
    Note,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Finding {
    pub weight: Weight,
    pub file: String,
    pub line: Option<u64>,
    /// A path into the file, or nothing.
    pub place: String,
    pub text: String,
}

/// A block that is used twice is read twice, and reported once.
#[derive(Default)]
pub struct Findings(RefCell<BTreeSet<Finding>>);

impl Findings {
    pub fn add(&self, finding: Finding) {
        self.0.borrow_mut().insert(finding);
    }

    pub fn of_file(&self, weight: Weight, file: &str, text: impl ToString) {
        self.add(Finding { weight, file: file.to_owned(), line: None, place: String::new(), text: text.to_string() });
    }

    /// By file and line.
    pub fn of(&self, weight: Weight) -> Vec<String> {
        let describe = |Finding { file, line, place, text, .. }: &Finding| {
            let line = line.map(|line| format!(", line {line}")).unwrap_or_default();
            format!("{file}{line}{}{place}: {text}", if place.is_empty() { "" } else { ", " })
        };
        self.0.borrow().iter().filter(|finding| finding.weight == weight).map(describe).collect()
    }
}
