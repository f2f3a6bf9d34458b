//! Collects the import's errors and notes, so that one run reports all of them.

use std::cell::RefCell;
use std::collections::BTreeSet;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// Fast Data would reject this too. No pipeline is printed.
    Invalid,
    /// This could not be converted. The pipeline is printed without it, and the command exits with 1.
    Lost,
    Note,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Finding {
    pub severity: Severity,
    pub file: String,
    pub line: Option<u64>,
    /// The path of a value within the file, or empty.
    pub place: String,
    pub text: String,
}

/// A set, because a block that is used twice is read twice but should be reported once.
#[derive(Default)]
pub struct Findings(RefCell<BTreeSet<Finding>>);

impl Findings {
    pub fn add(&self, finding: Finding) {
        self.0.borrow_mut().insert(finding);
    }

    pub fn of_file(&self, severity: Severity, file: &str, text: impl ToString) {
        self.add(Finding { severity, file: file.to_owned(), line: None, place: String::new(), text: text.to_string() });
    }

    /// The findings of one severity as lines of text, sorted by file and line.
    pub fn of(&self, severity: Severity) -> Vec<String> {
        let describe = |Finding { file, line, place, text, .. }: &Finding| {
            let line = line.map(|line| format!(", line {line}")).unwrap_or_default();
            format!("{file}{line}{}{place}: {text}", if place.is_empty() { "" } else { ", " })
        };
        self.0.borrow().iter().filter(|finding| finding.severity == severity).map(describe).collect()
    }
}
