//! Formats the human-readable output of `status` and `offsets reset`.

use std::collections::BTreeSet;

use comfy_table::Table;
use comfy_table::presets::NOTHING;

use crate::base::error::{self, ROWS_LEFT_OUT, TOPIC_REMOVED};
use crate::engine::monitor::progress::Progress;
use crate::engine::monitor::status::{Incomplete, Status, TopicState, Warning};
use crate::engine::monitor::swap::SwapState;
use crate::engine::operations::held::HeldDocument;
use crate::engine::operations::reset::Move;
use crate::pipeline::{PART_PREFIX, STAGED_PREFIX};
use crate::store::formats::audit::AuditAction;

fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_preset(NOTHING).set_header(header).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt() + "\n"
}

/// `arguments` identify the pipeline in suggested commands, as in `--pipeline shop`.
pub fn status(status: &Status, arguments: &str) -> String {
    let topics = status.topics.iter().map(|topic| {
        let feeds = topic.projection.clone().or(topic.view.as_ref().map(|view| format!("view {view}")));
        let feeds = feeds.or(topic.transactions_of.as_ref().map(|source| format!("transactions of {source}")));
        [topic.topic.clone(), feeds.unwrap_or_default(), topic.state.name().to_owned(), topic.lag.to_string()]
    });
    let mut text = table(["TOPIC", "FEEDS", "STATE", "LAG"], topics);
    if !status.views.is_empty() {
        let views = status.views.iter().map(|view| {
            let up_to_date = if view.up_to_date { "yes" } else { "no" };
            let staleness = format!("{:.0}s", view.staleness_seconds);
            [view.view.clone(), up_to_date.to_owned(), staleness, view.reason.clone().unwrap_or_default()]
        });
        text += &format!("\n{}", table(["VIEW", "UP TO DATE", "STALENESS", "REASON"], views));
    }
    if status.views.iter().any(|view| !view.transactions.is_empty()) {
        let rows = status.views.iter().flat_map(|view| {
            view.transactions.iter().map(|(source, id)| [view.view.clone(), source.clone(), id.clone()])
        });
        text += &format!("\n{}", table(["VIEW", "SOURCE", "LAST TRANSACTION"], rows));
    }
    for view in &status.views {
        text.extend(view.progress.as_ref().map(|progress| format!("\n{}  {}\n", view.view, bar(progress))));
    }
    let swaps = || status.views.iter().filter_map(|view| Some((&view.view, view.swap.as_ref()?)));
    for (view, swap) in swaps() {
        text += &format!("\n{view} is being swapped for {}\n  {}\n", swap.collection, swap.summary());
        text.extend(swap.progress.as_ref().map(|progress| format!("  {}\n", bar(progress))));
        if swap.state == SwapState::Failed {
            text += "  The old view is still served. Remove the cause, or apply the old spec to cancel the swap.\n";
        }
    }
    let codes = status.views.iter().flat_map(|view| &view.code).chain(swaps().flat_map(|(_, swap)| &swap.code));
    let mut codes = BTreeSet::from_iter(codes);
    // Leave out the codes of halts and incomplete projections, which are printed below in more detail.
    for topic in &status.topics {
        for code in topic.halts.iter().map(|halt| &halt.code).chain(topic.incomplete.iter().map(|it| &it.code)) {
            codes.remove(code);
        }
    }
    for code in codes.into_iter().filter_map(|code| error::find(code)) {
        text += &format!("\n{}: {}\n  hint: {}\n", code.id, code.title, code.hint);
    }
    for topics in status.topics.chunk_by(|a, b| a.projection.is_some() && a.projection == b.projection) {
        for (topic, halt) in topics.iter().flat_map(|topic| topic.halts.iter().map(move |halt| (topic, halt))) {
            text += &format!("\n{} is halted{}, since {}\n", topic.topic, halt.place(), halt.since);
            text += &format!("  {}: {}\n  hint: {}\n  next: {}\n", halt.code, halt.message, halt.hint, halt.next);
        }
        // The rest applies to the whole projection, so it is printed once, from the first topic.
        let (topic, projection) = (&topics[0], topics[0].projection.as_deref().unwrap_or_default());
        let (name, read) = if topics.len() > 1 { (projection, "its topics") } else { (&*topic.topic, &*topic.topic) };
        if let Some(Incomplete { code, message, hint, next }) = &topic.incomplete {
            text += &format!("\n{projection} is not known to equal {read}\n  {code}: {message}\n  hint: {hint}\n");
            let is_remedy = [ROWS_LEFT_OUT.id, TOPIC_REMOVED.id].contains(&code.as_str());
            let lead = if is_remedy { "next" } else { "only if the rows are right" };
            text.extend(next.as_ref().map(|next| format!("  {lead}: {next}\n")));
        }
        if topic.skipped_rows > 0 {
            text += &match topic.transactions_of {
                Some(_) => format!("\nEvents that released transactions of {name} lacked: {}\n", topic.skipped_rows),
                None => format!("\nRows of {name} whose last change was skipped: {}\n", topic.skipped_rows),
            };
        }
        // A view's parts and its staged successor are paused with it.
        if topic.state == TopicState::Paused && ![PART_PREFIX, STAGED_PREFIX].iter().any(|it| topic.topic.contains(it))
        {
            let subject =
                topic.view.as_ref().map_or(format!("--topic {}", topic.topic), |view| format!("--view {view}"));
            text += &format!("\n{name} is paused by an operator\n  next: viewkeeper resume {arguments} {subject}\n");
        }
    }
    for Warning { code, message, hint } in &status.warnings {
        text += &format!("\nwarning {code}: {message}\n  hint: {hint}\n");
    }
    text
}

pub fn held(documents: &[HeldDocument]) -> String {
    const SHOWN: usize = 10;
    let mut text = String::new();
    for own in documents.chunk_by(|a, b| a.collection == b.collection) {
        let HeldDocument { view, collection, .. } = &own[0];
        let place = if view == collection { view.clone() } else { format!("{view}, in {collection}") };
        text += &format!("\nHeld documents of {place}: {}\n", own.len());
        for HeldDocument { root, code, message, since, .. } in own.iter().take(SHOWN) {
            text += &format!("  {root}, since {since}: {code}: {message}\n");
        }
        if own.len() > SHOWN {
            text += "  `status --json` lists them all.\n";
        }
    }
    text
}

fn bar(progress: &Progress) -> String {
    const WIDTH: usize = 30;
    let filled = "#".repeat((progress.ratio * WIDTH as f64) as usize);
    let percent = (progress.ratio * 100.0).floor();
    let remaining = progress.remaining_seconds.map(|seconds| jiff::SignedDuration::from_secs(seconds as i64));
    let estimate = remaining.map(|time| format!(", about {time:#} left")).unwrap_or_default();
    format!("{} [{filled:.<WIDTH$}] {percent:.0}%{estimate}", progress.phase)
}

pub fn moves(moves: &[Move]) -> String {
    let rows = moves.iter().map(|Move { partition, from, to, action }| {
        let effect = match action {
            None => "no change".to_owned(),
            Some(AuditAction::NewEpoch) => "starts a new epoch".to_owned(),
            Some(AuditAction::Rewind) => format!("reads {} again", offsets(*to, *from)),
            Some(_) => format!("SKIPS {}", offsets(*from, *to)),
        };
        [partition.topic.clone(), partition.number.to_string(), from.to_string(), to.to_string(), effect]
    });
    table(["TOPIC", "PARTITION", "FROM", "TO", "EFFECT"], rows)
}

fn offsets(start: i64, end: i64) -> String {
    if end == start + 1 { format!("offset {start}") } else { format!("offsets {start} to {}", end - 1) }
}
