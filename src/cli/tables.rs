//! The tables that commands print for people.

use comfy_table::Table;
use comfy_table::presets::NOTHING;

use crate::monitor::load::Progress;
use crate::monitor::status::{Status, TopicState};
use crate::ops::reset::Move;
use crate::state::audit::Intervention;

fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_preset(NOTHING).set_header(header).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt() + "\n"
}

pub fn status(status: &Status) -> String {
    let topics = status.topics.iter().map(|topic| {
        let feeds = topic.projection.clone().or(topic.view.as_ref().map(|view| format!("view {view}")));
        [topic.topic.clone(), feeds.unwrap_or_default(), topic.state.name().to_owned(), topic.lag.to_string()]
    });
    let mut text = table(["TOPIC", "FEEDS", "STATE", "LAG"], topics);
    if !status.views.is_empty() {
        let views = status.views.iter().map(|view| {
            let up_to_date = if view.up_to_date { "yes" } else { "no" };
            [
                view.view.clone(),
                up_to_date.to_owned(),
                format!("{:.0}s", view.staleness_seconds),
                view.reason.clone().unwrap_or_default(),
            ]
        });
        text += &format!("\n{}", table(["VIEW", "UP TO DATE", "STALENESS", "REASON"], views));
    }
    for view in &status.views {
        text.extend(view.progress.as_ref().map(|progress| format!("\n{}  {}\n", view.view, bar(progress))));
    }
    for topic in &status.topics {
        if let Some(halt) = &topic.halt {
            text += &format!("\n{} is halted{}, since {}\n", topic.topic, halt.place(), halt.since);
            text += &format!("  {}: {}\n  hint: {}\n  next: {}\n", halt.code, halt.message, halt.hint, halt.next);
        }
        if topic.state == TopicState::Paused {
            let subject =
                topic.view.as_ref().map_or(format!("--topic {}", topic.topic), |view| format!("--view {view}"));
            text +=
                &format!("\n{} is paused by an operator\n  next: viewkeeper resume -f FILE {subject}\n", topic.topic);
        }
    }
    text
}

fn bar(progress: &Progress) -> String {
    const WIDTH: usize = 30;
    let filled = "#".repeat((progress.ratio * WIDTH as f64) as usize);
    let estimate = progress
        .remaining_seconds
        .map(|seconds| format!(", about {:#} left", jiff::SignedDuration::from_secs(seconds as i64)));
    format!(
        "{} [{filled:.<WIDTH$}] {:.0}%{}",
        progress.phase,
        (progress.ratio * 100.0).floor(),
        estimate.unwrap_or_default()
    )
}

pub fn moves(topic: &str, moves: &[Move]) -> String {
    let rows = moves.iter().map(|Move { partition, from, to, action }| {
        let effect = match action {
            None => "no change".to_owned(),
            Some(Intervention::NewEpoch) => "starts a new epoch".to_owned(),
            Some(Intervention::Rewind) => format!("reads {} again", offsets(*to, *from)),
            Some(_) => format!("SKIPS {}", offsets(*from, *to)),
        };
        [topic.to_owned(), partition.to_string(), from.to_string(), to.to_string(), effect]
    });
    table(["TOPIC", "PARTITION", "FROM", "TO", "EFFECT"], rows)
}

fn offsets(start: i64, end: i64) -> String {
    if end == start + 1 { format!("offset {start}") } else { format!("offsets {start} to {}", end - 1) }
}
