//! The `plan` command: its arguments, its progress on standard error, and the plan as text.

use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::Args;
use itertools::Itertools;
use parking_lot::Mutex;
use serde_json::Value;

use super::args::File;
use super::print;
use crate::base::error::Attempt;
use crate::base::settings::Env;
use crate::engine::plan::report::{
    Change, Documents, Effect, Example, Outcome, Problem, ProjectionPlan, Report, Rows, ViewPlan,
};
use crate::engine::plan::{self, Options};
use crate::pipeline::Pipeline;
use crate::pipeline::spec::Rollout;
use crate::service::Servers;

const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);
/// The text shows this many failures of a view, and this many characters of a document. The JSON has all.
const MAX_FAILURES: usize = 20;
const MAX_CHARACTERS: usize = 600;

#[derive(Args)]
#[command(after_help = "Example:\n  viewkeeper plan -f pipeline.yaml\n\n\
    Exits with 1 if the service would refuse the pipeline, if a record or a document would fail, if a projection would \
    be incomplete, or if the change does not fit in --max-memory.")]
pub struct Plan {
    #[command(flatten)]
    pipeline: File,
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
    /// How many documents of each view to show before and after
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u16).range(..=100))]
    examples: u16,
    /// The most memory for rows and documents, in MiB
    #[arg(long, value_name = "MIB", default_value_t = 1024, value_parser = clap::value_parser!(u32).range(1..))]
    max_memory: u32,
    /// Only list the changes and check the columns' types. Reads no rows, so it is quick at any size
    #[arg(long)]
    outline: bool,
}

pub async fn plan(env: &Env, args: Plan) -> Attempt<()> {
    let pipeline = Arc::new(Pipeline::load_strict(&args.pipeline.file)?);
    let servers = Servers::from_env(env, &pipeline.name, String::new())?;
    let last = Mutex::new((String::new(), Instant::now()));
    let progress = |stage: &str, done: i64, total: i64| {
        let mut last = last.lock();
        if last.0 != stage || last.1.elapsed() >= PROGRESS_INTERVAL {
            *last = (stage.to_owned(), Instant::now());
            eprintln!("{stage}{}", if total > 0 { format!(": {done} of {}", total.max(done)) } else { String::new() });
        }
    };
    let (max_bytes, examples) = ((args.max_memory as usize).saturating_mul(1 << 20), args.examples.into());
    let options = Options { max_bytes, examples, is_outline: args.outline, progress: &progress };
    let mongo = servers.mongo().await?;
    let report = plan::plan(servers.deps_on(mongo.clone()), &mongo, pipeline, options).await?;
    match args.json {
        true => print(format_args!("{:#}\n", serde_json::json!(report)))?,
        false => print(text(&report))?,
    }
    Ok(report.verdict()?)
}

fn text(report: &Report) -> String {
    let name = &report.pipeline;
    let heading = match (report.running_generation, report.outcome) {
        (Some(generation), Outcome::Unchanged) => {
            return format!("No change: this is generation {generation} of the pipeline {name}.\n");
        }
        (Some(generation), _) => format!("The pipeline {name}, compared with its generation {generation}:"),
        (None, _) => format!("The pipeline {name} has not run against this database, so everything is new:"),
    };
    let mut sections = vec![vec![heading]];
    sections.push(problems("REFUSED", &report.refusals));
    sections.extend(report.projections.iter().filter(|it| it.action != Change::Unchanged).map(projection));
    sections.extend(report.views.iter().filter(|it| it.action != Change::Unchanged).map(view));
    let indexes = report.indexes.iter();
    sections.push(
        indexes.map(|it| format!("{} index {} on {}", <&str>::from(it.action), it.name, it.collection)).collect(),
    );
    sections.push(problems("warning", &report.warnings));
    sections.push(report.not_checked.iter().map(|it| format!("Not checked: {}: {}", it.subject, it.reason)).collect());
    let closing = match report.outcome {
        Outcome::Fails => "This change would fail.",
        Outcome::Unknown => "No failure was found, but not everything was checked.",
        Outcome::Works | Outcome::Unchanged => "This change would work on the data as it is now.",
    };
    sections.push(vec![format!("{closing} Nothing was written.")]);
    sections.iter().filter(|lines| !lines.is_empty()).map(|lines| lines.join("\n") + "\n").join("\n")
}

fn problems(lead: &str, all: &[Problem]) -> Vec<String> {
    all.iter().map(|Problem { code, message, hint }| format!("{lead} {code}: {message}\n  hint: {hint}")).collect()
}

fn head(kind: &str, name: &str, (action, how): (Change, &str), because: &[String]) -> Vec<String> {
    let how = if action == Change::Removed { ", and its collection stays" } else { how };
    let reasons = because.iter().map(|reason| format!("  {reason}"));
    [format!("{kind} {name}: {}{how}", <&str>::from(action))].into_iter().chain(reasons).collect()
}

fn hints<'a>(problems: impl Iterator<Item = &'a Problem>) -> impl Iterator<Item = String> {
    problems.map(|problem| problem.hint).unique().map(|hint| format!("  hint: {hint}"))
}

fn projection(plan: &ProjectionPlan) -> Vec<String> {
    let mut lines = head("projection", &plan.name, (plan.action, ""), &plan.because);
    lines.extend(plan.rows.iter().map(|Rows { now, after }| format!("  rows: {now} now, {after} afterwards")));
    match &plan.incomplete {
        Some(Problem { code, message, .. }) => lines.push(format!("  INCOMPLETE {code}: {message}")),
        None => lines.extend(plan.rows.iter().map(|_| "  it would be complete".to_owned())),
    }
    for failure in &plan.failures {
        let place = [
            failure.topic.as_ref().map(|topic| format!(" at {topic}")),
            failure.partition.map(|partition| format!(" partition {partition}")),
            failure.offset.map(|offset| format!(" offset {offset}")),
        ];
        let Problem { code, message, .. } = &failure.problem;
        lines.push(format!("  HALTS{}: {code}: {message}", place.iter().flatten().join(",")));
    }
    lines.extend(hints(plan.incomplete.iter().chain(plan.failures.iter().map(|it| &it.problem))));
    lines
}

fn view(plan: &ViewPlan) -> Vec<String> {
    let how = match plan.rollout {
        Some(Rollout::InPlace) => " in place",
        Some(Rollout::Swap) => " beside the old one, and then swapped in",
        None => "",
    };
    let mut lines = head("view", &plan.name, (plan.action, how), &plan.because);
    if let Some(Documents { now, after, added, changed, removed, failing }) = plan.documents {
        let failing = if failing > 0 { format!(", {failing} failing") } else { String::new() };
        let changes = format!("{added} added, {changed} changed, {removed} removed{failing}");
        lines.push(format!("  documents: {now} now, {after} afterwards ({changes})"));
    }
    lines.extend(plan.examples.iter().flat_map(example));
    for failure in plan.failures.iter().take(MAX_FAILURES) {
        let effect = if failure.effect == Effect::Hold { "HOLDS" } else { "HALTS" };
        let id = failure.id.as_ref().map(|id| format!(" at the document {id}")).unwrap_or_default();
        lines.push(format!("  {effect}{id}: {}: {}", failure.problem.code, failure.problem.message));
    }
    let more = plan.failures.len().saturating_sub(MAX_FAILURES);
    lines.extend((more > 0).then(|| format!("  and {more} more, which --json lists")));
    let is_stuck = plan.rollout == Some(Rollout::Swap) && !plan.failures.is_empty();
    lines.extend(is_stuck.then(|| "  the swap would not happen, and the old view would stay in service".to_owned()));
    lines.extend(hints(plan.failures.iter().map(|it| &it.problem)));
    lines
}

fn example(Example { id, before, after, paths }: &Example) -> Vec<String> {
    let brief = |document: &Option<Value>| match document.as_ref().map(Value::to_string) {
        Some(text) if text.chars().count() > MAX_CHARACTERS => format!("{text:.MAX_CHARACTERS$}..."),
        text => text.unwrap_or_else(|| "no document".to_owned()),
    };
    let places = if paths.is_empty() { String::new() } else { format!(" differs in {}", paths.join(", ")) };
    vec![
        format!("  document {id}{places}"),
        format!("    before: {}", brief(before)),
        format!("    after:  {}", brief(after)),
    ]
}
