//! Folds the topics of a partitioned table into one projection.
//!
//! Debezium takes a snapshot of a partitioned table and of each partition, so every row is in two topics. Changes go to
//! only one of them: the partition's, or the parent's if the publication has `publish_via_partition_root`. A view on
//! the other would look right and never change. So a topic is left out only if the samples show that it is the copy.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::LazyLock;

use itertools::Itertools;
use regex::Regex;

use super::sample::Sample;
use super::table::Table;
use crate::base::error::Result;
use crate::decode::Decoder;

/// A table's name and a partition's suffix, as in `_p3`, `_2030_01`, `_y2030m01`, `_2030q1` and `_default`.
static NUMBERED: LazyLock<Regex> = LazyLock::new(|| {
    let suffix = r"(?:(?:p|part|partition|shard|y|q|m|h)_?)?[0-9]+(?:_?[ymdwqhp]?[0-9]+)*|p?default";
    Regex::new(&format!(r"(?i)^(.*?[^._])_({suffix})$")).expect("a constant pattern")
});

/// The topics of a projection that has several.
pub enum Topics {
    Pattern(String),
    Listed(Vec<String>),
}

/// A topic's sample, and the table that it gives by itself.
pub struct Sampled {
    pub sample: Sample,
    pub table: Table,
}

/// The name of the table that a topic's name makes it a partition of, and the suffix.
fn numbered(topic: &str) -> Option<(&str, &str)> {
    NUMBERED.captures(topic).map(|found| found.extract()).map(|(_, [base, suffix])| (base, suffix))
}

/// Partitions may differ in a column, if they were sampled before and after an `ALTER`.
fn have_same_rows(a: &Table, b: &Table) -> bool {
    let within = |a: &Table, b: &Table| a.columns.iter().all(|column| b.column(&column.name).is_some());
    let (own, other) = (&a.projection, &b.projection);
    (own.format, own.encoding) == (other.format, other.encoding) && (within(a, b) || within(b, a))
}

/// Whether `parent`'s snapshot has rows of `part`, whose name continues the parent's.
fn repeats(parent: &Table, part: &Table) -> bool {
    part.projection.topic.strip_prefix(&parent.projection.topic).is_some_and(|rest| rest.starts_with('_'))
        && !parent.history.snapshot_rows.is_disjoint(&part.history.snapshot_rows)
}

/// Whether two of the tables have a row with the same key at one time, which partitions never do.
fn share_keys(tables: &[&Table]) -> bool {
    let whole = tables.iter().filter(|table| !table.is_partial);
    !tables.iter().flat_map(|table| &table.history.snapshot_keys).all_unique()
        || !whole.flat_map(|table| &table.history.live_keys).all_unique()
}

/// Which side of a partitioned table has all its rows and its changes.
enum Live {
    Partitions,
    /// Neither side has a change yet. Debezium's default is the partitions.
    ProbablyPartitions,
    Parent,
    /// The samples do not show that one side is a copy of the other.
    Unknown,
}

fn live_side(parent: &Table, parts: &[&Table]) -> Live {
    let (own, theirs) = (&parent.history.snapshot_rows, parts.iter().flat_map(|part| &part.history.snapshot_rows));
    let theirs: HashSet<_> = theirs.copied().collect();
    let parts_have_all = own.is_subset(&theirs) || parts.iter().any(|part| part.is_partial);
    let parent_has_all = theirs.is_subset(own) || parent.is_partial;
    match (parent.history.has_changes, parts.iter().any(|part| part.history.has_changes)) {
        _ if own.is_disjoint(&theirs) => Live::Unknown,
        (false, true) if parts_have_all => Live::Partitions,
        (false, false) if parts_have_all => Live::ProbablyPartitions,
        (true, false) if parent_has_all => Live::Parent,
        _ => Live::Unknown,
    }
}

/// The tables by topic name, each partitioned table as one. `notes` gets the topics that are left out.
pub async fn fold(all: Vec<Sampled>, decoder: &mut Decoder, notes: &mut Vec<String>) -> Result<Vec<Table>> {
    let topics = all.iter().map(|it| it.sample.topic.clone()).collect_vec();
    let mut all: BTreeMap<_, _> = topics.iter().cloned().zip(all).collect();
    let mut families = BTreeMap::<&str, Vec<&String>>::new();
    for topic in &topics {
        // Partitions by list have any suffix, so only their rows give them away.
        let by_rows = || topics.iter().find(|parent| repeats(&all[*parent].table, &all[topic].table));
        let base = by_rows().map(String::as_str).or(numbered(topic).map(|(base, _)| base));
        base.into_iter().for_each(|base| families.entry(base).or_default().push(topic));
    }
    let mut folded = Vec::new();
    for (base, mut members) in families {
        let fits = |member: &Sampled| all.get(base).is_none_or(|parent| have_same_rows(&parent.table, &member.table));
        members.retain(|topic| all.get(*topic).is_some_and(fits));
        // A partition that has partitions of its own is a copy too.
        let table = |topic: &String| &all[topic].table;
        let is_copy = |own: &&String| {
            !table(own).history.has_changes && members.iter().any(|other| repeats(table(own), table(other)))
        };
        let (copies, members): (Vec<_>, Vec<_>) = members.iter().copied().partition(is_copy);
        let parts = members.iter().map(|topic| table(topic)).collect_vec();
        let Some(first) = parts.first() else { continue };
        let parent = all.get(base).map(|it| &it.table);
        let is_alike = |part: &&Table| have_same_rows(first, part) && part.projection.key == first.projection.key;
        if !parts.iter().all(is_alike) || parent.is_none() && parts.len() == 1 {
            continue;
        }
        let names = shortly(&members);
        if share_keys(&parts) {
            notes.push(format!("{names} are not folded into one projection: some of their keys are the same"));
            continue;
        }
        let side = parent.map(|parent| live_side(parent, &parts));
        let (left_out, warning) = match side {
            Some(Live::Parent) => {
                let names = shortly(&[members.clone(), copies.clone()].concat());
                notes.push(format!(
                    "{names} are left out: they hold only a snapshot of rows of {base}, which has the changes"
                ));
                members.iter().chain(&copies).for_each(|topic| drop(all.remove(*topic)));
                continue;
            }
            // One table beside another may be an archive or a backup.
            Some(Live::Unknown | Live::ProbablyPartitions) if members.len() == 1 => {
                let warning = format!(
                    "{names} has the same columns. If that is its partition, keep only the topic that gets the changes"
                );
                all.entry(base.to_owned()).and_modify(|parent| parent.table.warnings.push(warning));
                continue;
            }
            Some(Live::Unknown) => {
                let warning = format!(
                    "{base} has the same columns, and the samples do not show that either is a copy of the other. If \
                     it is their parent, keep only the side that gets the changes, and give that side a snapshot"
                );
                (None, Some(warning))
            }
            Some(Live::ProbablyPartitions) => {
                let warning = format!(
                    "no change has been sent yet. If the publication has publish_via_partition_root, the changes will \
                     go to the parent's topic: then read `topic: {base}` instead"
                );
                (Some(base), Some(warning))
            }
            Some(Live::Partitions) => (Some(base), None),
            None => (None, None),
        };
        for topic in left_out.into_iter().chain(copies.iter().map(|topic| topic.as_str())) {
            notes.push(format!("{topic} is left out: it holds only a snapshot of the rows that its partitions have"));
            all.remove(topic);
        }
        let name = if all.contains_key(base) { format!("{base}_partitions") } else { base.to_owned() };
        let samples = members.iter().filter_map(|topic| Some(all.remove(*topic)?.sample));
        match Table::from_sample(&Sample::joined(name, samples), decoder).await? {
            Ok(mut table) => {
                let (topics, remark) = topics_of(base, &members, &topics);
                table.topics = Some(topics);
                table.remarks.push(format!("The partitions of one table: {names}. {remark}"));
                table.warnings.extend(warning);
                folded.push(table);
            }
            Err(why) => notes.push(format!("{names} are left out: {why}")),
        }
    }
    let tables = all.into_values().map(|it| it.table).chain(folded);
    Ok(tables.sorted_by(|a, b| a.projection.topic.cmp(&b.projection.topic)).collect())
}

fn shortly(topics: &[&String]) -> String {
    match topics {
        [first, .., last] if topics.len() > 3 => format!("{first} to {last} ({} topics)", topics.len()),
        _ => topics.iter().join(", "),
    }
}

/// A pattern that will match later partitions too, unless it would match another of `all`. Also gives a remark.
fn topics_of(base: &str, members: &[&String], all: &[String]) -> (Topics, &'static str) {
    let form = |topic: &&String| {
        let (_, suffix) = numbered(topic).filter(|(own, _)| *own == base)?;
        let runs = suffix.chars().chunk_by(char::is_ascii_digit);
        Some(
            runs.into_iter()
                .map(|(is_number, run)| if is_number { "[0-9]+".into() } else { String::from_iter(run) })
                .join(""),
        )
    };
    // A default partition has no topic for as long as it is empty.
    let forms: Option<BTreeSet<_>> = members.iter().map(form).chain([Some("default".to_owned())]).collect();
    let pattern = forms.map(|forms| format!("{}_({})", base.replace('.', "[.]"), forms.iter().join("|")));
    let fits = |pattern: &String| {
        let whole = Regex::new(&format!("^{pattern}$"));
        whole.is_ok_and(|whole| all.iter().all(|topic| whole.is_match(topic) == members.contains(&topic)))
    };
    match pattern.filter(fits) {
        Some(pattern) => (Topics::Pattern(pattern), "A new partition is read if its name fits the pattern."),
        None => {
            let listed = Topics::Listed(members.iter().map(|topic| topic.to_string()).collect());
            (listed, "Add any partition that is empty now or is created later, or its rows will be missing.")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn common_names_of_partitions_are_recognised() {
        for suffix in ["p3", "p2030_01", "2030_01_31", "y2030m01", "2030q1", "2030_q1", "part_7", "default", "P01"] {
            assert_eq!(numbered(&format!("db.v2.sale_line_{suffix}")), Some(("db.v2.sale_line", suffix)));
        }
        for topic in ["db.address2", "db.sale_line", "db.sale_v2", "db_1.sale", "db._1", "db.sale_p1_old"] {
            assert_eq!(numbered(topic), None, "{topic}");
        }
    }
}
