//! The column catalogue: the names and types of the columns that each projection's records have had.
//!
//! A change to it is committed with the rows that caused the change, so a build always sees the types of all its rows.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::checkpoint::Checkpoint;
use super::{find_named, is_default, new_token, put};
use crate::base::error::Attempt;
use crate::base::value::Kind;
use crate::decode::{SeenColumn, Traits};
use crate::pipeline::Projection;
use crate::pipeline::spec::Cast;
use crate::store::Session;

pub const COLLECTION: &str = "_viewkeeper_columns";

/// MySQL's limit. Only a schemaless source has more names than this, or longer ones.
const MAX_COLUMNS: usize = 4096;
const MAX_NAME_BYTES: usize = 512;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Catalogue {
    #[serde(rename = "_id")]
    pub projection: String,
    /// `None` until it is stored.
    pub token: Option<i64>,
    /// The `Checkpoint::pass` that the catalogue describes.
    pub pass: i32,
    /// The source's columns and the computed ones.
    pub columns: BTreeMap<String, Column>,
    /// The source's columns that have the name of a computed column.
    #[serde(skip_serializing_if = "is_default")]
    pub shadowed: BTreeMap<String, Column>,
    /// Whether a row has been seen, and not only the keys of deletes.
    pub has_rows: bool,
    /// Whether some columns were left out, because there were too many or their names were too long.
    pub is_full: bool,
    /// The projection has rows from format 1, which kept no catalogue and no digits below the millisecond.
    pub is_inherited: bool,
    /// Whether the source ignores trailing spaces when it compares text, as SQL Server does.
    pub ignores_padding: bool,
    /// The former names that have been merged into their columns.
    pub aliases: BTreeSet<String>,
    /// The Kafka time of the latest snapshot start or end marker. A snapshot clears the warnings from before it.
    pub snapshot_at: Option<i64>,
}

#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Column {
    #[serde_with(skip_apply)]
    pub kinds: BTreeSet<Kind>,
    /// The kinds of the items in the column's arrays.
    pub items: BTreeSet<Kind>,
    pub traits: Traits,
    /// For a computed column: the `Projection::fingerprint` under which the values were seen.
    pub fingerprint: Option<i32>,
    /// The cast that was configured when the values were seen.
    pub cast: Option<Cast>,
    pub width: Option<Width>,
    pub labels: Option<Labels>,
    /// The Kafka time at which the column last disappeared from its table (`true`) or appeared in it (`false`).
    pub gone: Option<(i64, bool)>,
    /// The column that appeared in the same position when this one disappeared, which suggests a rename.
    pub successor: Option<String>,
    /// Each warning, with the Kafka time at which its cause last occurred.
    pub mishaps: BTreeMap<ColumnWarning, i64>,
    /// With format 1 rows: a reload has been requested to get this column's sub-millisecond digits.
    pub is_refined: bool,
}

/// An event that may have left a column wrong in some rows, until a snapshot sends those rows again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum ColumnWarning {
    /// The column stopped arriving.
    Stopped,
    /// A large value became null in an update that had no old row.
    Nulled,
    /// The column was added with a default, which older rows lack.
    Added,
}

/// How many characters a column's text values have.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Width {
    Fixed(u32),
    Varying,
}

/// An enum's labels.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Labels {
    /// The labels in order, separated by NUL. A label that a later schema lacks stays, as rows may still hold it.
    declared: String,
    /// The Kafka time of the record that last changed the labels.
    at: i64,
    /// Values that no schema has listed.
    pub unlisted: BTreeSet<String>,
}

impl Labels {
    /// Unlisted values come last, where `ALTER TYPE ... ADD VALUE` puts them unless it is told otherwise.
    pub fn in_order(&self) -> impl Iterator<Item = &str> {
        self.declared.split('\0').chain(self.unlisted.iter().map(String::as_str))
    }

    /// Whether all the labels of `earlier` are here, in the same order.
    pub fn extends(&self, earlier: &Self) -> bool {
        let mut own = self.in_order();
        earlier.in_order().all(|label| own.any(|known| known == label))
    }

    fn declare(&mut self, declared: &str, at: i64) {
        if self.declared == declared {
            return;
        }
        // One partition may still be reading records from before an `ALTER`, so the later record decides.
        let (later, earlier) = if at >= self.at { (declared, &*self.declared) } else { (&*self.declared, declared) };
        // A label that only `earlier` has stays after the label that it followed there.
        let mut groups = Vec::from_iter([Vec::new()].into_iter().chain(later.split('\0').map(|label| vec![label])));
        let (mut places, mut place) = (BTreeMap::new(), 0);
        later.split('\0').zip(1..).for_each(|(label, place)| _ = places.entry(label).or_insert(place));
        for label in earlier.split('\0') {
            place = *places.entry(label).or_insert_with(|| {
                groups[place].push(label);
                place
            });
        }
        self.unlisted.retain(|label| !places.contains_key(label.as_str()));
        let merged = groups.concat().join("\0");
        if merged != self.declared {
            (self.declared, self.at) = (merged, at.max(self.at));
        }
    }
}

impl Column {
    pub fn is_gone(&self) -> bool {
        self.gone.is_some_and(|(_, is_gone)| is_gone)
    }

    fn add_width(&mut self, width: Option<Width>) {
        self.width = match (self.width, width) {
            (Some(own), Some(other)) if own != other => Some(Width::Varying),
            (own, other) => own.or(other),
        };
    }

    fn add_labels<'a>(&mut self, declared: &str, at: i64, unlisted: impl Iterator<Item = &'a String>) {
        let labels =
            self.labels.get_or_insert_with(|| Labels { declared: declared.to_owned(), at, ..Labels::default() });
        labels.declare(declared, at);
        for label in unlisted {
            if labels.unlisted.len() < MAX_COLUMNS && labels.in_order().all(|known| known != label) {
                labels.unlisted.insert(label.clone());
            }
        }
    }

    /// Adds what one record shows of the column. `at` is the record's Kafka time.
    pub fn see(&mut self, seen_column: &SeenColumn, at: i64) {
        self.kinds.extend(seen_column.kind);
        self.items.extend(&seen_column.items);
        self.traits |= seen_column.traits;
        self.add_width(seen_column.width.map(Width::Fixed));
        if let Some(declared) = &seen_column.labels {
            self.add_labels(declared, at, seen_column.unlisted.iter());
        }
    }

    fn merge(&mut self, later: &Self) {
        self.kinds.extend(&later.kinds);
        self.items.extend(&later.items);
        self.traits |= later.traits;
        self.add_width(later.width);
        if let Some(labels) = &later.labels {
            self.add_labels(&labels.declared, labels.at, labels.unlisted.iter());
        }
        self.gone = later.gone.filter(|(at, _)| self.gone.is_none_or(|(own, _)| *at >= own)).or(self.gone);
        self.successor = later.successor.clone().or(self.successor.take());
        later.mishaps.iter().for_each(|(warning, at)| self.add_warning(*warning, *at));
    }

    fn add_warning(&mut self, warning: ColumnWarning, at: i64) {
        self.mishaps.entry(warning).and_modify(|last| *last = at.max(*last)).or_insert(at);
    }
}

impl Catalogue {
    /// A column of the source, even if a computed column has its name.
    pub fn source(&self, name: &str) -> Option<&Column> {
        self.shadowed.get(name).or_else(|| self.columns.get(name).filter(|column| column.fingerprint.is_none()))
    }

    pub fn sources(&self) -> impl Iterator<Item = (&String, &Column)> {
        self.columns.iter().filter(|(_, column)| column.fingerprint.is_none()).chain(&self.shadowed)
    }

    /// The entry of a computed column.
    pub fn computed_entry(&mut self, projection: &Projection, name: &str) -> &mut Column {
        let new = || Column { fingerprint: projection.fingerprint(name), ..Column::default() };
        self.columns.entry(name.to_owned()).or_insert_with(new)
    }

    /// The entry of a source column. `None` if there is no room for another name.
    pub fn entry(&mut self, projection: &Projection, name: &str) -> Option<&mut Column> {
        let columns = if projection.computed.contains_key(name) { &mut self.shadowed } else { &mut self.columns };
        if !columns.contains_key(name) {
            if columns.len() >= MAX_COLUMNS || name.len() > MAX_NAME_BYTES {
                self.is_full = true;
                return None;
            }
            columns.insert(name.into(), Column { cast: projection.types.get(name).copied(), ..Column::default() });
        }
        columns.get_mut(name)
    }

    /// Drops the warnings about records from before `end`.
    fn clear_warnings_before(&mut self, end: i64) {
        self.columns
            .values_mut()
            .chain(self.shadowed.values_mut())
            .for_each(|column| column.mishaps.retain(|_, at| *at >= end));
    }

    pub fn note_snapshot(&mut self, at: i64) {
        self.snapshot_at = self.snapshot_at.max(Some(at));
        self.clear_warnings_before(at.saturating_add(1));
    }

    pub fn note_nulled(&mut self, column: &str, at: i64) {
        // Debezium sends a placeholder for an unchanged JSON value, so a null there is real.
        let column = self.columns.get_mut(column).filter(|column| !column.traits.contains(Traits::JSON));
        if let Some(column) = column.filter(|_| self.snapshot_at <= Some(at)) {
            column.add_warning(ColumnWarning::Nulled, at);
        }
    }

    /// Adds what later records have shown.
    pub fn merge(&mut self, projection: &Projection, later: &Self) {
        later.snapshot_at.into_iter().for_each(|at| self.note_snapshot(at));
        for (name, column) in later.columns.iter().chain(&later.shadowed) {
            match column.fingerprint {
                Some(_) => self.computed_entry(projection, name).merge(column),
                None => self.entry(projection, name).into_iter().for_each(|own| own.merge(column)),
            }
        }
        self.clear_warnings_before(self.snapshot_at.unwrap_or(i64::MIN));
        self.has_rows |= later.has_rows;
        self.is_full |= later.is_full;
        self.ignores_padding |= later.ignores_padding;
    }

    /// Resets the catalogue when a reload has begun a new pass. Keeps the traits and labels, which order the rows that
    /// the reload may not reach. Keeps `gone` too, if retention may have deleted the record that showed it.
    pub fn reset_for_pass(&mut self, checkpoint: &Checkpoint) {
        if std::mem::replace(&mut self.pass, checkpoint.pass) == checkpoint.pass {
            return;
        }
        let reload = checkpoint.reload.as_ref();
        let keeps_losses = reload.is_some_and(|it| it.trimmed && !it.request.new_log && !it.request.outdated.all);
        // An exact reload leaves no format 1 rows.
        self.is_inherited &= !reload.is_some_and(|reload| reload.request.exact);
        self.snapshot_at = None;
        for column in self.columns.values_mut().chain(self.shadowed.values_mut()) {
            let Column { traits, fingerprint, cast, labels, is_refined, gone, .. } = std::mem::take(column);
            let traits = traits - Traits::NUMERIC_TEXT - Traits::PADDED;
            *column = Column {
                traits,
                fingerprint,
                cast,
                labels,
                is_refined,
                gone: gone.filter(|_| keeps_losses),
                ..Column::default()
            };
        }
    }

    /// Adapts the catalogue to the projection's present settings: renames columns that have aliases, and forgets what
    /// was seen under a different cast or expression.
    pub fn under(mut self, projection: &Projection) -> Self {
        let computed = self.columns.extract_if(.., |_, column| column.fingerprint.is_some());
        let computed = Vec::from_iter(computed.filter(|(name, it)| it.fingerprint == projection.fingerprint(name)));
        self.columns.append(&mut self.shadowed);
        let target = |cast: Option<&Cast>| cast.map(|cast| cast.target);
        let is_current =
            |name: &str, column: &Column| target(column.cast.as_ref()) == target(projection.types.get(name));
        let merged = std::mem::take(&mut self.aliases);
        let mut renamed = Vec::new();
        for (name, former) in projection.former_names() {
            self.aliases.insert(former.clone());
            renamed.extend((!merged.contains(former)).then(|| (name, self.columns.remove(former))));
        }
        for (name, column) in self.columns.iter_mut().filter(|(name, column)| !is_current(name, column)) {
            *column = Column { cast: projection.types.get(name).copied(), gone: column.gone, ..Column::default() };
        }
        self.shadowed.extend(self.columns.extract_if(.., |name, _| projection.computed.contains_key(name)));
        self.columns.extend(computed);
        for (name, former) in renamed {
            if let Some((former, column)) = former.and_then(|former| Some((former, self.entry(projection, name)?))) {
                if is_current(name, &former) {
                    column.merge(&former);
                }
                (column.gone, column.successor) = (None, None);
                column.mishaps.retain(|warning, _| *warning == ColumnWarning::Nulled);
            }
        }
        for name in projection.withheld().filter(|name| self.source(name).is_some()).collect::<Vec<_>>() {
            let labels = self.entry(projection, name).and_then(|column| column.labels.as_mut());
            labels.into_iter().for_each(|labels| labels.unlisted.clear());
        }
        self
    }

    /// The stored catalogue of each projection, or an empty one.
    pub async fn stored(session: &mut dyn Session, projections: &[&Projection]) -> Attempt<Vec<Self>> {
        let names: Vec<_> = projections.iter().map(|projection| projection.name.as_str()).collect();
        let found: Vec<Self> = find_named(session, COLLECTION, &names).await?;
        let mut found: BTreeMap<_, _> = found.into_iter().map(|it| (it.projection.clone(), it)).collect();
        let new = |name: &str| Self { projection: name.to_owned(), ..Self::default() };
        Ok(names.into_iter().map(|name| found.remove(name).unwrap_or_else(|| new(name))).collect())
    }

    /// The catalogues of the `chosen` projections, by index, adapted to the present settings.
    pub async fn load(
        session: &mut dyn Session,
        all: &[Projection],
        chosen: BTreeSet<usize>,
    ) -> Attempt<BTreeMap<usize, Self>> {
        let stored = Self::stored(session, &Vec::from_iter(chosen.iter().map(|&index| &all[index]))).await?;
        Ok(chosen.into_iter().zip(stored).map(|(index, stored)| (index, stored.under(&all[index]))).collect())
    }

    /// Fails if the catalogue has been written since it was read.
    pub async fn save(&mut self, session: &mut dyn Session) -> Attempt<()> {
        let read_with = self.token.replace(new_token());
        put(session, COLLECTION, read_with, self).await
    }
}
