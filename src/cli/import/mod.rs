//! `import fast-data`: converts a Fast Data configuration to a pipeline. Everything that it reads ends up in the
//! pipeline or is reported in the `findings`.
//!
//! Start with `fast_data` below. `files` finds the files, and `located` reads values from them. `storer` fills
//! `sources` with the projections. `view` converts each aggregation.json: `block` and `dependency` build a `tree` of
//! joins from the conditions in `relations`, and `mapping` adds the fields.

mod block;
mod cel;
mod condition;
mod dependency;
mod expr;
mod files;
mod findings;
mod link;
mod located;
mod mapping;
mod relations;
mod sources;
mod storer;
mod tree;
mod variables;
mod view;

use std::path::Path;

use crate::base::error::{Error, IMPORT_INCOMPLETE, IMPORT_INVALID, PIPELINE_INVALID, Result};
use crate::cli::draft::{Draft, Subject};
use files::{Files, Role};
use findings::{Findings, Severity};
use sources::Sources;
pub use variables::warn_of_variables;

pub struct Imported {
    pub yaml: String,
    /// What was converted with a difference in behaviour, or is not needed.
    pub notes: Vec<String>,
    /// An error that lists what could not be converted.
    pub incomplete: Option<Error>,
}

fn listed(lines: &[String]) -> String {
    format!("{} {}:\n  {}", lines.len(), if lines.len() == 1 { "place" } else { "places" }, lines.join("\n  "))
}

pub fn fast_data(folder: &Path) -> Result<Imported> {
    let findings = Findings::default();
    let files = Files::read(folder, &findings)?;
    let mut sources = Sources::default();
    files.all(Role::Storer).for_each(|file| storer::read(&file, &mut sources));
    let views = view::read_all(&files, &mut sources);
    files.all(Role::Updates).for_each(|file| storer::read_updates(&file, &mut sources));
    files.report_unused();

    let (invalid, lost) = (findings.of(Severity::Invalid), findings.of(Severity::Lost));
    if !invalid.is_empty() {
        let also = if lost.is_empty() { String::new() } else { format!("\nand not carried over, {}", listed(&lost)) };
        return Err(IMPORT_INVALID.error(format_args!("{}{also}", listed(&invalid))));
    }
    let mut draft = Draft::new(sources.system.as_deref().unwrap_or(&files.folder_name));
    draft.comment(Subject::File, "Imported from Fast Data by `viewkeeper import fast-data`.");
    let notes = findings.of(Severity::Note);
    for (heading, lines) in [("NOT CARRIED OVER:", &lost), ("Notes:", &notes)] {
        if !lines.is_empty() {
            draft.comment(Subject::File, "");
            draft.comment(Subject::File, heading);
            lines.iter().for_each(|line| draft.comment(Subject::File, format!("- {line}")));
        }
    }
    sources.add_to(&mut draft);
    views.into_iter().for_each(|view| view.add_to(&mut draft));
    let yaml = draft.to_yaml().map_err(|error| match error.is(PIPELINE_INVALID) {
        true => IMPORT_INVALID.error(format_args!("the pipeline that it gives would be refused: {}", error.message)),
        false => error,
    })?;
    let incomplete =
        (!lost.is_empty()).then(|| IMPORT_INCOMPLETE.error(format_args!("not carried over, {}", listed(&lost))));
    Ok(Imported { yaml, notes, incomplete })
}
