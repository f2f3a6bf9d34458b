//! The `erase` command. The work is done in `engine::operations::erase`; this file has the arguments and the report.

use std::time::Duration;

use clap::Args;
use itertools::Itertools;

use super::args::Source;
use super::{key, print};
use crate::base::error::{Attempt, BAD_REQUEST, VALUES_REMAIN};
use crate::base::settings::Env;
use crate::engine::operations::erase::{self, Erased, Place, Remainder};

#[derive(Args)]
#[command(after_help = "Example:
  viewkeeper erase -f pipeline.yaml --projection customer --key 42
  viewkeeper erase -f pipeline.yaml --projection customer --key 42 --execute")]
pub struct Erase {
    #[command(flatten)]
    source: Source,
    /// The projection that has the row
    #[arg(long, value_name = "NAME")]
    projection: String,
    /// The row's key. For several columns: their values with commas between, or a JSON object
    #[arg(long, allow_hyphen_values = true)]
    key: String,
    /// Remove the values. Exits with 1, and says where, if any may remain
    #[arg(long)]
    execute: bool,
    /// How long to wait for the service to rebuild documents and send events
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    timeout: u64,
}

fn place(place: &Place, projection: &str) -> String {
    match place {
        Place::Row => format!("rows of {projection}"),
        Place::DeletedRow => format!("soft-deleted rows of {projection}"),
        Place::Aside => format!("rows of {projection} with a copy in _meta"),
        Place::Draft => "drafts of a reload".to_owned(),
        Place::Handoff => "handoffs of key updates".to_owned(),
        Place::AuditEntry => "audit entries".to_owned(),
        Place::UnreadableAuditEntry => "audit entries with an unreadable record, which may be this row's".to_owned(),
        Place::Documents(view) => format!("documents of {view}"),
        Place::Totals(view) => format!("documents behind the totals of {view}"),
        Place::Event => "unsent events".to_owned(),
    }
}

fn remainder(remainder: &Remainder) -> String {
    match remainder {
        Remainder::EarlierRow => {
            "the row stored under the key: unread records give that row another key, so it was left as it is".to_owned()
        }
        Remainder::View { name, why } => format!("the view {name}: {why}"),
        Remainder::Events { name, count } => format!("unsent events of {name} ({count}), until they are in Kafka"),
        Remainder::Unused(name) => {
            format!("the collection {name}, which is no longer maintained: `viewkeeper drop-unused` drops it")
        }
    }
}

fn report(args: &Erase, Erased { keys, records, found, deferred, remains }: &Erased) -> String {
    let mut lines = vec![format!("The row of {} with the key {}", args.projection, keys[0])];
    if keys.len() > 1 {
        lines.push(format!("By key updates it has also had: {}", keys[1..].iter().join("; ")));
    }
    let heading = match args.execute {
        _ if found.is_empty() && remains.is_empty() => "No stored copy of its values was found.",
        _ if found.is_empty() => "The projection leads to no stored copy of its values.",
        true => "Its values were removed from:",
        false => "Its values are in:",
    };
    lines.push(heading.to_owned());
    lines.extend(found.iter().map(|(at, count)| format!("  {}: {count}", place(at, &args.projection))));
    if !deferred.is_empty() {
        lines.push(format!("Views whose documents are left to the service: {}", deferred.join(", ")));
    }
    lines.push(format!("Records under its keys that stay in Kafka: {records}"));
    if keys.len() == 1 {
        lines.push("No record marks a key update of it. If it has had another key, erase that key too.".to_owned());
    }
    if !remains.is_empty() {
        lines.push(format!("Its values may {} in:", if args.execute { "still be" } else { "also be" }));
        lines.extend(remains.iter().map(|it| format!("  {}", remainder(it))));
    }
    let closing = match args.execute {
        true if remains.is_empty() => "Done: no projection, view or other collection of the pipeline has the values.",
        true => "The erasure is stored, and this is kept in _viewkeeper_audit.",
        false => "This was a dry run. Add --execute to erase them.",
    };
    format!("{}\n{closing}\n", lines.join("\n"))
}

pub async fn erase(env: &Env, args: Erase) -> Attempt<()> {
    let context = args.source.attach(env).await?;
    let projections = context.pipeline.projections();
    let Some((index, projection)) = projections.iter().find_position(|it| it.name == args.projection) else {
        let known = projections.iter().map(|it| &it.name).join(", ");
        let message = format!("the pipeline has no projection {}; it has {known}", args.projection);
        return Err(BAD_REQUEST.error(message).into());
    };
    let mut readings = key::readings(&args.key, &projection.key)?;
    let mut session = context.deps.store.session().await?;
    if let Some(stored) = key::stored(session.as_mut(), &projection.name, &projection.key, &readings).await? {
        readings = vec![stored];
    }
    let request = erase::Erase {
        projection: index,
        readings: &readings,
        execute: args.execute,
        timeout: Duration::from_secs(args.timeout),
        progress: &|line| eprintln!("{line}"),
    };
    let erased = erase::erase(&context, request).await?;
    print(report(&args, &erased))?;
    if args.execute && !erased.remains.is_empty() {
        return Err(VALUES_REMAIN.error(erased.remains.iter().map(remainder).join("; ")).into());
    }
    Ok(())
}
