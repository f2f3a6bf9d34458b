//! A reload: why it is wanted, how far a partition is with it, and the rows that it has not finished folding.

use std::collections::BTreeSet;

use bson::{DateTime, RawBson};
use serde::{Deserialize, Serialize};

use super::scoped_id;
use crate::base::value::Key;
use crate::pipeline::Projection;
use crate::pipeline::spec::{Deletes, Format, OnEnvelope};

/// Holds a row's earlier states, in the shape of a projection's document, until the reload has caught up with it.
pub const DRAFTS: &str = "_viewkeeper_drafts";

pub fn draft_id(projection: &str, key: &Key) -> RawBson {
    scoped_id(projection, &[key.as_bytes()])
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    /// In words, to follow "because".
    pub cause: String,
    /// If not, the stored rows suffice, and only lose what the settings no longer keep.
    pub reads: bool,
    pub outdated: Outdated,
    /// The settings may give a record another key than before.
    pub rekeyed: bool,
    /// Rows or deletes have been lost, so the stored rows cannot make up for a trimmed log.
    pub lost: bool,
    /// The topic is another log than the one that the rows came from.
    pub new_log: bool,
    /// It has another name too, so it is no copy of that log.
    pub renamed: bool,
    /// An operator asked: every row that the topic does not hold is removed.
    pub exact: bool,
}

/// The columns whose stored values are not what the present settings make of their records.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Outdated {
    pub all: bool,
    /// They have another cast.
    pub recast: BTreeSet<String>,
    /// They were not stored.
    pub added: BTreeSet<String>,
}

/// One partition's share.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Reload {
    pub request: Request,
    pub since: DateTime,
    /// The partition is read at least up to here.
    pub until: i64,
    /// Whether retention has taken any of the topic.
    pub trimmed: bool,
    pub compacted: bool,
    /// Retention has taken records that it had yet to read, so it must begin again.
    pub is_overtaken: bool,
}

impl Outdated {
    pub fn everything() -> Self {
        Self { all: true, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Whether a column that `chosen` picks is among them.
    pub fn any(&self, chosen: impl Fn(&str) -> bool) -> bool {
        self.all || self.recast.iter().chain(&self.added).any(|column| chosen(column))
    }
}

impl Request {
    pub fn reading(cause: &str) -> Self {
        Self { cause: cause.to_owned(), reads: true, ..Self::default() }
    }

    /// For columns whose timestamps format 1 cut to milliseconds.
    pub fn refining(projection: &Projection, columns: BTreeSet<String>) -> Self {
        Self::recasting(
            projection,
            columns,
            "the pipeline compares timestamps that the earlier release cut to milliseconds",
        )
    }

    /// For columns whose stored values are no longer what their records give.
    pub fn recasting(projection: &Projection, columns: BTreeSet<String>, cause: &str) -> Self {
        Self {
            rekeyed: projection.key.iter().any(|column| columns.contains(column)),
            outdated: Outdated { recast: columns, ..Outdated::default() },
            ..Self::reading(cause)
        }
    }

    /// One reload that answers both.
    pub fn and(mut self, earlier: Option<Self>) -> Self {
        let Some(earlier) = earlier else { return self };
        self.outdated.all |= earlier.outdated.all;
        self.outdated.recast.extend(earlier.outdated.recast);
        self.outdated.added.extend(earlier.outdated.added);
        self.reads |= earlier.reads;
        self.rekeyed |= earlier.rekeyed;
        self.lost |= earlier.lost;
        self.new_log |= earlier.new_log;
        self.renamed |= earlier.renamed;
        self.exact |= earlier.exact;
        self
    }

    /// What a change of settings calls for, if anything. An encoding decides only whether a record can be read, and
    /// another topic halts until an operator resets it.
    pub fn between(old: &Projection, new: &Projection) -> Option<Self> {
        // A new alias only renames what is stored. One that is taken away cannot be undone in the rows.
        let is_renamed = new.former_names().any(|(name, former)| old.present_name(former) != name);
        let old = &old.renamed(new);
        let unaliased = old.former_names().filter(|(name, former)| new.present_name(former) != *name);
        let unaliased = unaliased.flat_map(|(name, former)| [name, former]);
        // Without `or null`, every stored value did fit its cast.
        let is_recast = |column: &&String| match (old.types.get(*column), new.types.get(*column)) {
            (Some(old), Some(new)) => old.target != new.target || old.or_null && !new.or_null,
            _ => true,
        };
        let format =
            |projection: &Projection| if projection.format == Format::Db2 { Format::Basic } else { projection.format };
        let casts = old.types.keys().chain(new.types.keys()).filter(|column| new.stores(column));
        let outdated = Outdated {
            all: format(old) != format(new)
                || old.unavailable_value_placeholder != new.unavailable_value_placeholder
                || old.updates != new.updates && new.format != Format::GoldenGate
                // The other way, no envelope has been let through.
                || (old.on_envelope, new.on_envelope) == (OnEnvelope::Store, OnEnvelope::Halt)
                || (old.order_by, &old.event_time) != (new.order_by, &new.event_time)
                || old.columns.is_some() && new.columns.is_none(),
            recast: casts.filter(is_recast).chain(unaliased).cloned().collect(),
            added: new.columns.iter().flatten().filter(|column| !old.stores(column)).cloned().collect(),
        };
        let reads = !outdated.is_empty() || (old.deletes, new.deletes) == (Deletes::Hard, Deletes::Soft);
        let loses_columns = match &old.columns {
            Some(columns) => columns.iter().any(|column| !new.stores(column)),
            None => new.columns.is_some(),
        };
        (reads || is_renamed || loses_columns || old.deletes != new.deletes).then(|| Self {
            reads,
            rekeyed: format(old) != format(new) || new.key.iter().any(|column| outdated.recast.contains(column)),
            outdated,
            ..Self::reading("its settings have changed")
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn between(old: Value, new: Value) -> Option<Request> {
        let [old, new] = [old, new].map(|mut settings| {
            (settings["name"], settings["topic"], settings["key"]) = (json!("p"), json!("t"), json!(["id"]));
            serde_json::from_value(settings).unwrap()
        });
        Request::between(&old, &new)
    }

    #[test]
    fn settings_that_leave_the_rows_as_they_are_reload_nothing() {
        let same = json!({"encoding": "avro", "onTruncate": "apply", "allowMissingTopic": true, "source": "shop"});
        assert_eq!(between(json!({}), same), None);
        assert_eq!(between(json!({"types": {"a": "int"}}), json!({"types": {"a": "int or null"}})), None);
        assert_eq!(between(json!({"columns": ["id", "a"]}), json!({"columns": ["a", "id"]})), None);
        assert_eq!(between(json!({"format": "basic"}), json!({"format": "db2"})), None);
    }

    #[test]
    fn another_reading_of_updates_or_envelopes_reloads_where_it_changes_rows() {
        let (partial, store) = (json!({"updates": "partial"}), json!({"onEnvelope": "store"}));
        for (old, new) in [(json!({}), partial.clone()), (partial, json!({})), (store.clone(), json!({}))] {
            assert!(between(old, new).is_some_and(|request| request.reads && request.outdated.all));
        }
        assert_eq!(between(json!({}), store), None);
        let golden_gate = |updates| json!({"format": "golden-gate", "updates": updates});
        assert_eq!(between(golden_gate("whole"), golden_gate("partial")), None);
    }

    #[test]
    fn only_what_the_stored_rows_lack_needs_the_topic() {
        assert!(!between(json!({}), json!({"columns": ["id"]})).unwrap().reads);
        assert!(!between(json!({"deletes": "soft"}), json!({})).unwrap().reads);
        let added = between(json!({"columns": ["id"]}), json!({"columns": ["id", "a"]})).unwrap();
        assert!(added.reads && !added.rekeyed && added.outdated.any(|name| name == "a"));
        assert!(between(json!({}), json!({"types": {"id": "string"}})).unwrap().rekeyed);
    }
}
