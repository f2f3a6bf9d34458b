//! Checks that the columns that a pipeline names exist, and warns of columns that may be wrong in some rows.

use crate::base::error::{
    COLUMN_GONE, COLUMN_MISSPELT, COLUMN_STOPPED, COLUMN_UNSEEN, DEFAULT_MISSED, Error, VALUE_NULLED,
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
    pipeline.projections()[index].named_columns().any(|(_, name)| name == column) || pipeline.views.iter().any(in_view)
}

pub fn gone(subject: &str, projection: &Projection, column: &str) -> Error {
    COLUMN_GONE.error(format_args!(
        "{subject} names {}.{column}, which the table no longer has; if it was renamed, give the projection \
         `aliases: {{NEW_NAME: [{column}]}}` and use the new name, and if it was dropped, stop using it",
        projection.name
    ))
}

/// `subject` is what names the column, such as "`types`".
pub fn check(subject: &str, projection: &Projection, catalogue: &Catalogue, column: &str) -> Option<Error> {
    if let Some(known) = catalogue.columns.get(column) {
        return known.is_gone().then(|| gone(subject, projection, column)).or_else(|| {
            let is_former = |old: &Column| old.is_gone() && old.mishaps.contains_key(&ColumnWarning::Stopped) && old.successor.as_deref() == Some(column);
            let (former, _) = catalogue.columns.iter().find(|(_, old)| is_former(old))?;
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
    let present = catalogue.columns.iter().filter(|(_, known)| !known.is_gone());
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

/// The warnings about stored columns that have stopped, been nulled or been added since the last snapshot.
pub fn mishaps(projection: &Projection, catalogue: &Catalogue) -> Vec<Error> {
    let (mut found, stores) = (Vec::new(), projection.stored());
    for (name, column) in catalogue.columns.iter().filter(|(name, _)| stores(name)) {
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
