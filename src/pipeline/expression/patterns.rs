//! Runs `matches`. The cel crate would compile the regular expression again for each item of a macro, at a cost that
//! its length does not show.

use std::collections::HashMap;

use regex::{Regex, RegexBuilder};

use super::budget::Budget;
use super::library;

/// The sizes that a compiled pattern is tried at, since it does not tell its own. The last is the regex crate's limit.
const SIZES: [usize; 4] = [8 << 10, 128 << 10, 1 << 20, 10 << 20];
const MAX_CACHED: usize = 32;
const MAX_CACHED_BYTES: usize = 16 << 20;

/// The patterns that one evaluation has compiled, each with its size. `None` for one that is not valid.
#[derive(Default)]
pub struct Patterns(HashMap<String, (Option<Regex>, usize)>);

impl Patterns {
    pub fn matches(&mut self, text: &str, pattern: &str, budget: &mut Budget) -> Result<bool, String> {
        budget.step((text.len() + 4) * (pattern.len() + 4) / 256)?;
        if !self.0.contains_key(pattern) {
            if self.0.len() >= MAX_CACHED || self.0.values().map(|(_, size)| size).sum::<usize>() > MAX_CACHED_BYTES {
                self.0.clear();
            }
            self.0.insert(pattern.to_owned(), compile(pattern, budget)?);
        }
        self.0[pattern].0.as_ref().map(|regex| regex.is_match(text)).ok_or_else(|| library::bad_argument("matches"))
    }
}

fn compile(pattern: &str, budget: &mut Budget) -> Result<(Option<Regex>, usize), String> {
    for size in SIZES {
        // The parser's tree has a node for each character.
        budget.borrow(2 * size + 256 * pattern.len())?;
        match RegexBuilder::new(pattern).size_limit(size).build() {
            Err(regex::Error::CompiledTooBig(_)) => {}
            outcome => return Ok((outcome.ok(), size)),
        }
    }
    Ok((None, 0))
}
