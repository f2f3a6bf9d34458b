//! `init`: drafts a pipeline from sample records. The output has topic and column names, but never a row's values.
//!
//! `sample` reads the records. `table` makes a projection for each topic, using `probe`, `key`, `types`, `secrets` and
//! `toast`. `partitions` folds a partitioned table's topics into one, by their `history`. `links` infers foreign keys,
//! `views` nests the tables by their `roles`, and `sources` declares the connectors, with their `transactions`.

mod history;
mod key;
mod links;
mod names;
mod partitions;
mod probe;
mod roles;
pub mod sample;
mod secrets;
mod sources;
mod table;
mod toast;
mod transactions;
mod types;
mod views;

use itertools::Itertools;

use crate::base::error::{Error, NOTHING_TO_DRAFT, Result};
use crate::cli::draft::{Draft, Subject};
use crate::decode::Decoder;
use crate::pipeline::Projection;
use partitions::Sampled;
use sample::Sample;
use table::Table;
use transactions::TransactionTopic;

const MAX_COLUMNS_SHOWN: usize = 100;

pub struct Drafted {
    pub yaml: String,
    pub notes: Vec<String>,
}

/// `roots` names the tables that are to have views. If it is empty, they are guessed.
pub async fn draft(samples: Vec<Sample>, roots: &[String], mut decoder: Decoder) -> Result<Drafted> {
    let (mut tables, mut transactions, mut notes) = (Vec::new(), Vec::new(), Vec::new());
    for sample in samples {
        let within = |error: Error| error.within(&sample.topic);
        if let Some(topic) = TransactionTopic::from_sample(&sample, &mut decoder).await.map_err(within)? {
            transactions.push(topic);
            continue;
        } else if sample.is_unasked {
            continue;
        }
        match Table::from_sample(&sample, &mut decoder).await.map_err(within)? {
            Ok(table) => tables.push(Sampled { sample, table }),
            Err(why) => notes.push(format!("{} is left out: {why}", sample.topic)),
        }
    }
    let mut tables = partitions::fold(tables, &mut decoder, &mut notes).await?;
    if tables.is_empty() {
        notes.extend(transactions.iter().map(|topic| format!("{} holds transactions, not rows", topic.name)));
        return Err(NOTHING_TO_DRAFT.error(format_args!("no topic can be a projection:\n  {}", notes.join("\n  "))));
    }
    let topics: Vec<_> = tables.iter().map(|table| table.projection.topic.as_str()).collect();
    let mut draft = Draft::new(names::pipeline(&topics));
    for (name, table) in names::projections(&topics).into_iter().zip(&mut tables) {
        table.projection.name = name;
    }
    draft.comment(
        Subject::File,
        "Drafted by `viewkeeper init` from each topic's first records. The views are suggestions, made from the \
         columns' names: keep what you need. `viewkeeper check -f FILE` tries your changes.",
    );
    notes.iter().for_each(|note| draft.comment(Subject::File, format!("- {note}.")));

    let mut links = links::find(&tables);
    links.retain(|link| !tables[link.from].has_secret_key && !tables[link.to].has_secret_key);
    for link in &links {
        // A join needs the same type on both sides, so a referring column is not cast on the strength of its values.
        // A cast on a key column stays: it makes a record's key, which has no schema, agree with the row.
        let Projection { key, types, .. } = &mut tables[link.from].projection;
        types.retain(|column, _| key.contains(column) || !link.columns.contains(column));
    }
    let roots: Vec<_> = roots.iter().map(|name| views::root_named(name, &tables)).try_collect()?;
    views::suggest(&tables, &links, &roots, &mut draft);
    for view in draft.spec.views.iter().filter(|view| view.embed.is_empty()) {
        notes.push(format!("no column's name links {} to another table, so its view has no embeds", view.from));
    }
    if draft.spec.views.is_empty() {
        notes.push("no column is named after another topic's key, so no view is suggested".to_owned());
    }
    for (index, table) in tables.iter().enumerate() {
        let unlinked = links::unexplained(index, &tables, &links);
        describe(table, unlinked, &mut draft);
    }

    if !roots.is_empty() {
        leave_out_unused(&mut tables, &mut draft, &mut notes);
    }
    sources::declare(&mut tables, &transactions, &mut draft, &mut notes);
    if tables.iter().any(|table| table.is_postgres) {
        draft.comment(Subject::File, toast::ADVICE);
    }
    for table in &tables {
        notes.extend(table.warnings.iter().map(|warning| format!("{}: {warning}", table.projection.topic)));
        draft.spec.projections.push(table.drafted());
    }
    Ok(Drafted { yaml: draft.to_yaml()?, notes })
}

/// Writes the comments above a table's projection.
fn describe(Table { projection, columns, remarks, warnings, .. }: &Table, unlinked: Vec<String>, draft: &mut Draft) {
    let more = if columns.len() > MAX_COLUMNS_SHOWN { ", ..." } else { "" };
    let columns = columns.iter().take(MAX_COLUMNS_SHOWN).map(|column| &column.name).join(", ");
    let listed = [format!("Columns: {columns}{more}")];
    let warned = warnings.iter().map(|warning| format!("Check this: {warning}."));
    for text in listed.into_iter().chain(warned).chain(remarks.iter().cloned()).chain(unlinked) {
        draft.comment(Subject::Collection(projection.name.clone()), text);
    }
}

/// A projection that no view reads would only copy its table.
fn leave_out_unused(tables: &mut Vec<Table>, draft: &mut Draft, notes: &mut Vec<String>) {
    let views = &draft.spec.views;
    let embedded = views.iter().flat_map(|view| &view.embed).flat_map(|embed| embed.one.iter().chain(&embed.many));
    let used = views.iter().map(|view| &view.from).chain(embedded).collect_vec();
    let unused = tables.extract_if(.., |table| !used.contains(&&table.projection.name));
    let unused = unused.map(|table| table.projection.name).join(", ");
    if !unused.is_empty() {
        let note = format!("no view uses these tables, so they are left out: {unused}");
        draft.comment(Subject::File, format!("- {note}. Without --root, each has a projection."));
        notes.push(note);
    }
}
