//! `test`: runs folders of cases against a pipeline, with no servers. A case has events, and expects documents,
//! warnings or a halt. Nothing passes by default: a case that asserts nothing, or that cannot be read, fails.
//!
//! `folder` finds the cases and reads their files, `documents` reads and writes the expected documents, and `diff`
//! compares them with those that `preview` builds.

mod diff;
mod documents;
mod duplicates;
mod folder;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Args;
use itertools::Itertools;

use super::offline::count;
use super::preview::{self, Built};
use super::{args, events, print};
use crate::base::error::{Action, CASE_INVALID, CASES_FAILED, Error, Fault, Result, VARIABLE_INVALID};
use crate::decode::Decoder;
use crate::pipeline::Pipeline;
use documents::Collection;
use folder::Case;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    pipeline: args::File,
    /// A case, or a folder that holds cases at any depth
    #[arg(value_name = "DIR", required = true)]
    folders: Vec<PathBuf>,
    /// Write the documents that differ as the expected ones. A case that expects none yet gets those of every view
    #[arg(long)]
    update: bool,
}

#[derive(Default)]
struct Report {
    has_failed: bool,
    has_written: bool,
    lines: Vec<String>,
    /// The collections whose documents the case expects.
    checked: Vec<String>,
}

impl Report {
    fn fail(&mut self, line: impl Into<String>) {
        self.has_failed = true;
        self.lines.push(line.into());
    }
}

pub async fn test(options: Options) -> Result<()> {
    let pipeline = Arc::new(Pipeline::load_strict(&options.pipeline.file)?);
    let cases: Vec<_> = options.folders.iter().map(|root| folder::find(root)).flatten_ok().try_collect()?;
    let (mut failed, mut updated, mut checked) = (0, 0, BTreeSet::new());
    for case in &cases {
        let mut report = Report::default();
        if let Err(error) = run(&pipeline, case, options.update, &mut report).await {
            report.fail(error.to_string());
            report.lines.push(format!("hint: {}", error.code.hint));
        }
        let (verdict, tally) = match report {
            Report { has_failed: true, .. } => ("FAILED", Some(&mut failed)),
            Report { has_written: true, .. } => ("updated", Some(&mut updated)),
            _ => ("ok", None),
        };
        tally.into_iter().for_each(|tally| *tally += 1);
        let lines = report.lines.iter().map(|line| format!("  {line}\n")).join("");
        // If the reader has gone, the exit code must still tell the result.
        super::print_or_drop(format_args!("{verdict:7} {}\n{lines}", case.display()))?;
        checked.extend(report.checked);
    }
    if failed > 0 {
        return Err(CASES_FAILED.error(format_args!("{failed} of {} failed", count(cases.len(), "case"))));
    }
    let untested = pipeline.spec.views.iter().map(|view| &view.name).filter(|name| !checked.contains(*name)).join(", ");
    if !untested.is_empty() {
        eprintln!("note: no case expects documents of {untested}");
    }
    let updated = if options.update { format!(", {updated} updated") } else { String::new() };
    print(format_args!("{} passed{updated}\n", count(cases.len(), "case")))
}

async fn run(pipeline: &Arc<Pipeline>, folder: &Path, update: bool, report: &mut Report) -> Result<()> {
    let mut case = Case::read(folder, pipeline)?;
    if case.expected.is_empty() && case.halt.is_none() {
        if update {
            case.expect_all(pipeline);
        } else if case.warnings.is_empty() {
            let why = "the case asserts nothing; `test --update` writes the documents that its events give";
            return Err(CASE_INVALID.error(why));
        }
    }
    // No registry: a case must give the same result on every machine.
    let decoder = Decoder::default();
    let (replayed, records) = events::replay(pipeline.clone(), &case.events, &decoder)?;
    let names = case.expected.keys().cloned().collect_vec();
    let built = match preview::build(replayed, decoder, records, &names).await.map_err(Fault::into_error) {
        Ok(built) => built,
        Err(error) => return judge_error(&case, error, report),
    };
    if built.records == 0 {
        let topics = built.unread_topics.iter().take(5).join(", ");
        let found = if topics.is_empty() { "it is empty".to_owned() } else { format!("it has {topics}") };
        let why = format!("{} has no record of a topic that the pipeline reads; {found}", case.events.display());
        return Err(CASE_INVALID.error(why));
    }
    if !built.unread_topics.is_empty() {
        report.lines.push(format!("note: the pipeline does not read {}", built.unread_topics.iter().join(", ")));
    }
    if let Some(code) = case.halt {
        report.fail(format!("expected a halt with {}, but every record was applied", code.id));
        return Ok(());
    }
    judge_warnings(&case, &built, report);
    for ((name, file), documents) in case.expected.iter().zip(built.collections) {
        let collection = Collection::new(pipeline, name);
        let (actual, expected) = (collection.shown(documents)?, collection.read(file));
        let differences = expected.map(|expected| diff::documents(&expected, &collection.comparable(&actual)));
        report.checked.push(name.clone());
        match differences {
            Ok(differences) if differences.is_empty() => {}
            differences if update => {
                documents::write(file, &actual)?;
                report.has_written = true;
                report.lines.push(format!("wrote {} to {}", count(actual.len(), "document"), file.display()));
                report.lines.extend(differences.unwrap_or_default().iter().map(|line| format!("  {line}")));
            }
            differences => {
                let differences = differences?;
                report.fail(format!("{name} differs from {}:", file.display()));
                report.lines.extend(differences.iter().map(|line| format!("  {line}")));
            }
        }
    }
    Ok(())
}

fn judge_error(case: &Case, error: Error, report: &mut Report) -> Result<()> {
    let halt = error.to_string();
    match case.halt {
        _ if error.is(VARIABLE_INVALID) => {
            let why =
                "the events lack the schema of an Avro record; `test` asks no registry, so make them with `record`";
            return Err(CASE_INVALID.error(why));
        }
        _ if error.code.action != Action::Halt => return Err(error),
        None => return Err(error.within("the pipeline halts")),
        Some(code) if !error.is(code) => report.fail(format!("expected a halt with {}, but got {halt}", code.id)),
        Some(_) => {
            if let Some(text) = case.message.as_ref().filter(|text| !halt.contains(*text)) {
                report.fail(format!("expected a halt that says {text:?}, but got {halt}"));
            }
        }
    }
    Ok(())
}

/// The warnings must be exactly the expected ones. `--update` never accepts one: a person should read it first.
fn judge_warnings(case: &Case, built: &Built, report: &mut Report) {
    for warning in built.warnings.iter().filter(|warning| !case.warnings.contains(&warning.code)) {
        report.fail(format!("unexpected warning {warning}"));
        report.lines.push(format!("  if it is right, put `warnings: [{}]` in case.yaml", warning.code.id));
    }
    for code in case.warnings.iter().filter(|code| !built.warnings.iter().any(|warning| warning.is(code))) {
        report.fail(format!("expected the warning {}, but there was none", code.id));
    }
}
