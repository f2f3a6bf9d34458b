//! `init`: drafts a pipeline from sample records. The output has topic and column names, but never a row's values.
//!
//! `sample` reads the records. `table` makes a projection for each topic, using `probe`, `key`, `types`, `secrets` and
//! `toast`. `sources` declares the connectors, `links` infers foreign keys, and `views` nests the tables.

mod key;
mod links;
mod names;
mod probe;
pub mod sample;
mod secrets;
mod sources;
mod table;
mod toast;
mod types;
mod views;

use crate::base::error::{NOTHING_TO_DRAFT, Result};
use crate::cli::draft::{Draft, Subject};
use crate::decode::Decoder;
use crate::pipeline::Projection;
use sample::Sample;
use table::Table;

const MAX_COLUMNS_SHOWN: usize = 100;

pub struct Drafted {
    pub yaml: String,
    pub notes: Vec<String>,
}

pub async fn draft(samples: Vec<Sample>, mut decoder: Decoder) -> Result<Drafted> {
    let (mut tables, mut notes) = (Vec::new(), Vec::new());
    for sample in samples {
        match Table::from_sample(&sample, &mut decoder).await.map_err(|error| error.within(&sample.topic))? {
            Ok(mut table) => {
                table.projection.source = sample.connector;
                tables.push(table);
            }
            Err(why) => notes.push(format!("{} is left out: {why}", sample.topic)),
        }
    }
    if tables.is_empty() {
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

    sources::declare(&mut tables, &mut draft, &mut notes);
    if tables.iter().any(|table| table.is_postgres) {
        draft.comment(Subject::File, toast::ADVICE);
    }

    let mut links = links::find(&tables);
    links.retain(|link| !tables[link.from].has_secret_key && !tables[link.to].has_secret_key);
    for link in &links {
        // A join needs the same type on both sides, so a referring column is not cast on the strength of its values.
        // A cast on a key column stays: it makes a record's key, which has no schema, agree with the row.
        let Projection { key, types, .. } = &mut tables[link.from].projection;
        types.retain(|column, _| key.contains(column) || !link.columns.contains(column));
    }
    for (index, table) in tables.iter().enumerate() {
        let Table { projection, columns, remarks, warnings, .. } = table;
        let more = if columns.len() > MAX_COLUMNS_SHOWN { ", ..." } else { "" };
        let columns: Vec<_> = columns.iter().take(MAX_COLUMNS_SHOWN).map(|column| column.name.as_str()).collect();
        let listed = [format!("Columns: {}{more}", columns.join(", "))];
        let warned = warnings.iter().map(|warning| format!("Check this: {warning}."));
        let unlinked = links::unexplained(index, &tables, &links);
        for text in listed.into_iter().chain(warned).chain(remarks.iter().cloned()).chain(unlinked) {
            draft.comment(Subject::Collection(projection.name.clone()), text);
        }
        notes.extend(warnings.iter().map(|warning| format!("{}: {warning}", projection.topic)));
        draft.spec.projections.push(projection.clone());
    }
    views::suggest(&tables, &links, &mut draft);
    if draft.spec.views.is_empty() {
        notes.push("no column is named after another topic's key, so no view is suggested".to_owned());
    }
    Ok(Drafted { yaml: draft.to_yaml()?, notes })
}
