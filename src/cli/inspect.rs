//! The `inspect` command: its arguments, the keys in them, and the result as text.

use bson::RawBson;
use clap::Args;
use itertools::Itertools;
use serde_json::Value;

use super::args::Source;
use super::{key, operate, print};
use crate::base::error::{Attempt, BAD_REQUEST};
use crate::base::settings::Env;
use crate::base::value::Key;
use crate::engine::operations::inspect::{self, Cause, Inspection, Position, Request, State, TracedRow};
use crate::pipeline::{Pipeline, Table};
use crate::projection::stage::Context;
use crate::store::Session;
use crate::store::formats::{skipped, totals};
use crate::view::trace::Verdict;

#[derive(Args)]
#[command(after_help = "Examples:\n  viewkeeper inspect -f pipeline.yaml --view customer_view --id 2\n  \
    viewkeeper inspect -f pipeline.yaml --view customer_view --id 2 --row orders=101\n\n\
    A key of several columns is its values with commas between, as in 101,2. Write '\"42\"' to insist on text.")]
pub struct Inspect {
    #[command(flatten)]
    source: Source,
    /// A view of the pipeline
    #[arg(long)]
    view: String,
    /// The document's _id: its root row's key, or its group's
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    id: String,
    /// Say why this row of a projection or view is in the document, or is not. May be repeated
    #[arg(long, value_name = "TABLE=KEY")]
    row: Vec<String>,
    /// The most rows to list
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = clap::value_parser!(u16).range(1..=5_000))]
    max_rows: u16,
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

pub async fn inspect(env: &Env, args: Inspect) -> Attempt<()> {
    let context = args.source.attach(env).await?;
    let staged = context.pipeline.whole_views().find(|(_, view)| view.is_staged() && view.name == args.view);
    let view = staged.map_or_else(|| operate::view(&context, &args.view), |(index, _)| Ok(index))?;
    let mut session = context.deps.store.session().await?;
    let (pipeline, session) = (&context.pipeline, session.as_mut());
    let id = resolve(pipeline, session, Table::View(view), &args.id).await?;
    let root = key_of(&id, pipeline.views[view].key.len())?;
    let mut rows = Vec::new();
    for row in &args.row {
        let (table, text) = table_of(&context, view, row)?;
        let columns = if let Table::Projection(index) = table { pipeline.projections()[index].key.len() } else { 1 };
        rows.push((table, key_of(&resolve(pipeline, session, table, text).await?, columns)?));
    }
    let inspection = inspect::inspect(&context, &Request { view, root, rows, max_rows: args.max_rows.into() }).await?;
    Ok(match args.json {
        true => print(format_args!("{:#}\n", serde_json::json!(inspection))),
        false => print(text(&inspection, &context.deps.arguments)),
    }?)
}

fn key_of(id: &RawBson, columns: usize) -> Attempt<Key> {
    Ok(Key::from_id(id.as_raw_bson_ref(), columns).ok_or_else(|| BAD_REQUEST.error("no _id can hold such a key"))?)
}

/// Splits `TABLE=KEY`. The table must be one that the view reads, directly or through other views.
fn table_of<'a>(context: &Context, view: usize, row: &'a str) -> Attempt<(Table, &'a str)> {
    let (pipeline, view) = (&context.pipeline, &context.pipeline.views[view]);
    let views = view.upstream.iter().filter(|&&read| !pipeline.views[read].is_part()).map(|&read| Table::View(read));
    let tables = view.projections.iter().map(|&read| Table::Projection(read)).chain(views).collect_vec();
    let named = |(name, key)| Some((*tables.iter().find(|table| pipeline.collection(**table) == name)?, key));
    Ok(row.split_once('=').and_then(named).ok_or_else(|| {
        let names = tables.iter().map(|table| pipeline.collection(*table)).join(", ");
        BAD_REQUEST.error(format_args!("--row {row:?} is not TABLE=KEY with a table that {} reads: {names}", view.name))
    })?)
}

/// The `_id` that typed text stands for in a table. A view has the `_id`s of its root's table, so of several readings
/// this takes the one that any of those tables knows, and otherwise the most literal.
async fn resolve(pipeline: &Pipeline, session: &mut dyn Session, table: Table, text: &str) -> Attempt<RawBson> {
    let below =
        |table: &Table| if let Table::View(view) = table { Some(pipeline.views[*view].root().table) } else { None };
    let tables = std::iter::successors(Some(table), below).collect_vec();
    let columns = match tables[..] {
        [.., Table::Projection(index)] => &pipeline.projections()[index].key[..],
        [.., Table::View(grouped), _] => &pipeline.views[grouped].key,
        _ => &[],
    };
    let readings = key::readings(text, columns)?;
    for table in tables {
        let collection = pipeline.collection(table);
        let mut known = match table {
            Table::Totals(_) => {
                let found = session.find(totals::query(collection, &readings), usize::MAX).await?;
                found.iter().filter_map(|total| totals::group_of(total)).collect_vec()
            }
            _ => Vec::from_iter(key::stored(session, collection, columns, &readings).await?),
        };
        if known.is_empty() && matches!(table, Table::Projection(_)) {
            known.extend(skipped::records(session, collection, readings.iter()).await?.into_keys());
        }
        if let Some(key) = readings.iter().find(|key| known.contains(key)) {
            return Ok(key.to_id(columns));
        }
    }
    Ok(readings[0].to_id(columns))
}

fn text(found: &Inspection, arguments: &str) -> String {
    let (view, id) = (&found.view, &found.id);
    let mut lines = match &found.stored {
        Some(stored) => vec![format!("The document {id} of {view}:\n{stored:#}\n")],
        None => vec![format!("{view} has no document {id}.\n")],
    };
    let state = match found.state {
        State::Equal => "It equals a fresh build.",
        State::Absent => "A fresh build gives none either.",
        State::Different => "It DIFFERS from a fresh build:",
        State::Missing => "It is MISSING, since a fresh build gives:",
        State::Extra => "It is EXTRA: a fresh build gives no document.",
        State::Unbuildable => "A fresh build FAILS:",
    };
    lines.push(state.to_owned());
    let side = |value: &Option<Value>| value.as_ref().map_or("nothing".to_owned(), Value::to_string);
    let differences = found.differences.iter();
    lines
        .extend(differences.map(|it| format!("  {}: stored {}, fresh {}", it.path, side(&it.stored), side(&it.fresh))));
    lines.extend(found.fresh.iter().filter(|_| found.state == State::Missing).map(|fresh| format!("{fresh:#}")));
    lines
        .extend(found.error.iter().map(|error| format!("  {}: {}\n  hint: {}", error.code, error.message, error.hint)));
    lines.extend(found.cause.map(|cause| match cause {
        Cause::Held => "The document is held: the service tries it again, and the others go on.".to_owned(),
        Cause::Halted => "The view is halted, so its documents are not being written.".to_owned(),
        Cause::Paused => "The view is paused, so its documents are not being written.".to_owned(),
        Cause::Rebuilding => "The view is being built again, or waits for that.".to_owned(),
        Cause::Lag => {
            "The view has changes waiting, which may explain this. Look again once it has caught up.".to_owned()
        }
        Cause::Unknown => "Kafka does not answer, so it is not known whether lag explains this.".to_owned(),
        Cause::Unexplained => {
            format!("No lag or halt explains this.\n  next: viewkeeper verify {arguments} --view {view} --repair")
        }
    }));

    lines.push("\nRows, as a fresh build takes them:".to_owned());
    lines.extend(found.rows.iter().map(|it| row(it, view)));
    lines.extend(
        found.rows_cut.then(|| "  There are more rows. Raise --max-rows, or ask for one with --row.".to_owned()),
    );
    lines.extend(found.more_left_out.iter().map(|embed| format!("  More rows may be left out of {embed}.")));
    lines.extend((!found.asked.is_empty()).then(|| "\nThe rows that you asked about:".to_owned()));
    lines.extend(found.asked.iter().map(|it| row(it, view)));

    lines.push(match &found.reason {
        Some(reason) => format!("\nThe view is not up to date: {reason}"),
        None => "\nThe view is up to date.".to_owned(),
    });
    for topic in &found.behind {
        let halt = topic.halt.as_ref().map(|halt| format!(": {halt}")).unwrap_or_default();
        lines.push(format!("  {} is {}, with a lag of {}{halt}", topic.topic, topic.state.name(), topic.lag));
    }
    let skipped = found.skipped_rows;
    lines.extend((skipped > 0).then(|| format!("  Rows of its projections whose last change was skipped: {skipped}")));
    lines.join("\n") + "\n"
}

fn place(Position { topic, partition, offset, earlier_log, .. }: &Position) -> String {
    let log = if *earlier_log { " (of a log that is no longer read)" } else { "" };
    format!("{topic}, partition {partition}, offset {offset}{log}")
}

fn row(row: &TracedRow, inspected: &str) -> String {
    let indent = "  ".repeat(row.depth + 1);
    let role = match (row.embed.as_str(), row.view == inspected) {
        ("", true) => "root".to_owned(),
        ("", false) => format!("root of {}", row.view),
        (embed, _) => embed.to_owned(),
    };
    let key = row.key.as_ref().map(|key| format!(" {key}")).unwrap_or_default();
    let record = row.record.as_ref().map(|record| format!(", from {}", place(record))).unwrap_or_default();
    let fate = match row.verdict {
        Verdict::Included if row.detail.is_empty() => "included".to_owned(),
        Verdict::Included => format!("included: {}", row.detail),
        Verdict::Fails => format!("FAILS: {}", row.detail),
        Verdict::Unknown => format!("UNKNOWN: {}", row.detail),
        _ => format!("LEFT OUT: {}", row.detail),
    };
    let skipped = row.skipped.iter().map(|it| format!("\n{indent}  its last change was SKIPPED, at {}", place(it)));
    format!("{indent}{role}: {}{key}{record}: {fate}{}", row.table, String::from_iter(skipped))
}
