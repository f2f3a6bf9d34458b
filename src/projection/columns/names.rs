//! Checks that the columns that a pipeline names exist, and warns of columns that may be wrong in some rows.

use std::fmt::Display;

use crate::base::error::{
    COLUMN_GONE, COLUMN_MISSPELT, COLUMN_STOPPED, COLUMN_UNSEEN, DEFAULT_MISSED, Error, OMITTED_RENAMED, VALUE_NULLED,
};
use crate::pipeline::paths::STATE;
use crate::pipeline::{Pipeline, Projection, Table, View, nearest, tree};
use crate::store::formats::columns::{Catalogue, Column, ColumnWarning};

/// Whether a projection's settings or a view name one of its columns.
pub fn is_named(pipeline: &Pipeline, index: usize, column: &str) -> bool {
    let in_view = |view: &View| {
        let mut places = (0..view.written.len()).filter(|&place| view.written[place].table == Table::Projection(index));
        places.any(|place| tree::named_columns(&view.written, place).contains(&column))
    };
    // An outgoing view must not stop the topic from which its replacement is built.
    let mut views = pipeline.views.iter().filter(|view| !pipeline.is_outgoing(view));
    pipeline.projections()[index].named_columns().any(|(_, name)| name == column) || views.any(in_view)
}

pub fn gone(subject: &str, projection: &Projection, column: &str) -> Error {
    COLUMN_GONE.error(format_args!(
        "{subject} names {}.{column}, which the table no longer has; if it was renamed, give the projection \
         `aliases: {{NEW_NAME: [{column}]}}` and use the new name, and if it was dropped, stop using it",
        projection.name
    ))
}

/// Checks the columns that a projection's own settings name.
pub fn of_settings(projection: &Projection, catalogue: &Catalogue) -> impl Iterator<Item = Error> {
    let check = move |setting, column| check_source(&format!("`{setting}`"), projection, catalogue, column);
    let renamed = projection.withheld().filter_map(|column| {
        let known = catalogue.source(column).filter(|known| known.is_gone())?;
        let successor = known.successor.as_ref().filter(|name| projection.stores(name))?;
        Some(OMITTED_RENAMED.error(format_args!(
            "{}.{column} must not be stored, and `{successor}` has taken its place in the table",
            projection.name
        )))
    });
    let omitted = projection.omit.iter().filter_map(|name| {
        let advice = "omit the whole column and keep what you need in `computed`, or omit the path in the view";
        check_path("`omit`", projection, catalogue, name, advice)
            .or_else(|| check_omitted("`omit`", projection, catalogue, name, &[]))
    });
    let named = projection.named_columns().filter_map(move |(setting, column)| check(setting, column));
    renamed.chain(omitted).chain(named)
}

/// Checks a name in `omit`, beside those in `omitted`. The column may have been dropped, but a misspelt name would let
/// the real column through.
pub fn check_omitted(
    subject: &str,
    projection: &Projection,
    catalogue: &Catalogue,
    column: &str,
    omitted: &[String],
) -> Option<Error> {
    let finding = check_source(subject, projection, catalogue, column).filter(|finding| !finding.is(COLUMN_GONE))?;
    let is_kept = |name: &&str| {
        projection.stores(name) && !omitted.iter().any(|it| it == name) && !projection.key.iter().any(|it| it == name)
    };
    let kept = catalogue.sources().filter(|(_, known)| !known.is_gone()).map(|(name, _)| name.as_str()).filter(is_kept);
    let near =
        nearest(column, &Vec::from_iter(kept)).filter(|_| finding.is(COLUMN_UNSEEN) && !projection.is_schemaless());
    Some(near.map_or(finding, |near| {
        OMITTED_RENAMED
            .error(format_args!("{subject} names {}.{column}, while the rows have `{near}`", projection.name))
    }))
}

/// Checks that a column's name is not meant as a path inside another column.
pub fn check_path(
    subject: &str,
    projection: &Projection,
    catalogue: &Catalogue,
    name: &str,
    advice: impl Display,
) -> Option<Error> {
    let exists = |name| catalogue.source(name).is_some() || projection.computed.contains_key(name);
    (!exists(name) && exists(tree::head(name)) && !catalogue.is_full).then(|| {
        let (table, outer) = (&projection.name, tree::head(name));
        COLUMN_MISSPELT.error(format_args!(
            "{subject} names {table}.{name}, but it takes a column, and not a path inside `{outer}`; {advice}"
        ))
    })
}

/// Checks a stored column. `subject` is what names it, such as "the view orders".
pub fn check(subject: &str, projection: &Projection, catalogue: &Catalogue, column: &str) -> Option<Error> {
    if projection.computed.contains_key(column) { None } else { check_source(subject, projection, catalogue, column) }
}

fn check_source(subject: &str, projection: &Projection, catalogue: &Catalogue, column: &str) -> Option<Error> {
    if let Some(known) = catalogue.source(column) {
        return known.is_gone().then(|| gone(subject, projection, column)).or_else(|| {
            let is_former = |old: &Column| old.is_gone() && old.mishaps.contains_key(&ColumnWarning::Stopped) && old.successor.as_deref() == Some(column);
            let (former, _) = catalogue.sources().find(|(_, old)| is_former(old))?;
            Some(COLUMN_GONE.error(format_args!(
                "{subject} names {}.{column}, which took the place of `{former}`, and older rows lack it; if that was a \
                 rename, give the projection `aliases: {{{column}: [{former}]}}`, and if not, take a snapshot first",
                projection.name
            )))
        });
    }
    // A schemaless row from format 1 may have a field that no record has had since.
    let is_unsure = catalogue.is_full || catalogue.is_inherited && projection.is_schemaless();
    if !catalogue.has_rows || is_unsure || column == STATE {
        return None;
    }
    let present = catalogue.sources().filter(|(_, known)| !known.is_gone());
    let (names, table) = (Vec::from_iter(present.map(|(name, _)| name.as_str())), &projection.name);
    let twin = names.iter().copied().find(|name| name.to_lowercase() == column.to_lowercase());
    Some(match twin {
        Some(twin) if !projection.is_schemaless() => {
            COLUMN_MISSPELT.error(format_args!("{subject} names {table}.{column}, while the rows have `{twin}`"))
        }
        _ => {
            let near = twin.or_else(|| nearest(column, &names)).map(|near| format!("; the nearest is `{near}`"));
            let near = near.unwrap_or_default();
            COLUMN_UNSEEN.error(format_args!("{subject} names {table}.{column}, which no row has{near}"))
        }
    })
}

/// The warnings about needed columns that have stopped, been nulled or been added since the last snapshot.
pub fn mishaps(projection: &Projection, catalogue: &Catalogue) -> Vec<Error> {
    let (mut found, is_needed) = (Vec::new(), projection.needed());
    for (name, column) in catalogue.sources().filter(|(name, _)| is_needed(name)) {
        let table = &projection.name;
        found.extend(column.mishaps.keys().map(|warning| match warning {
            ColumnWarning::Stopped => COLUMN_STOPPED.error(format_args!(
                "{table}.{name} has stopped arriving, so rows that change lose it while the others keep it"
            )),
            ColumnWarning::Nulled => VALUE_NULLED.error(format_args!(
                "a large value of {table}.{name} became null in an update that may not have changed it; give the table \
                 REPLICA IDENTITY FULL"
            )),
            ColumnWarning::Added => DEFAULT_MISSED.error(format_args!(
                "{table}.{name} was added with a default, which older rows lack until they change; take a snapshot"
            )),
        }));
    }
    found
}
