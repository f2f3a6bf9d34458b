//! The state of a reload, which recomputes a projection's rows from the start of its topic: the request, each
//! partition's progress, and the drafts.

use std::collections::BTreeSet;

use bson::{DateTime, RawBson};
use serde::{Deserialize, Serialize};

use super::scoped_id;
use crate::base::value::Key;
use crate::pipeline::Projection;
use crate::pipeline::spec::{Deletes, Format, OnEnvelope};

/// A *draft* is a row as a reload has recomputed it so far. It is kept here until it catches up with the stored row.
pub const DRAFTS: &str = "_viewkeeper_drafts";

pub fn draft_id(projection: &str, key: &Key) -> RawBson {
    scoped_id(projection, &[key.as_bytes()])
}

/// Why a reload is needed, and what it must do.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    /// Text that follows "because" in messages.
    pub cause: String,
    /// Whether the topic must be read again. If not, the stored rows are only converted to the new settings.
    pub reads: bool,
    pub outdated: Outdated,
    /// The settings may give a record another key than before.
    pub rekeyed: bool,
    /// Rows or deletes have been lost, so the stored rows cannot make up for records that retention has deleted.
    pub lost: bool,
    /// The topic is not the one that the rows came from: it was recreated or changed.
    pub new_log: bool,
    /// The new topic also has a different name, so it is not a copy of the old one.
    pub renamed: bool,
    /// An operator asked: every row that the topic does not hold is removed.
    pub exact: bool,
}

/// The columns whose stored values differ from what the present settings would produce.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Outdated {
    pub all: bool,
    /// Columns whose cast has changed.
    pub recast: BTreeSet<String>,
    /// Columns that were not stored before.
    pub added: BTreeSet<String>,
}

/// One partition's share of a reload.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Reload {
    pub request: Request,
    pub since: DateTime,
    /// The reload reads the partition at least up to this offset.
    pub until: i64,
    /// Whether retention has deleted any records of the topic.
    pub trimmed: bool,
    pub compacted: bool,
    /// Retention has deleted records that the reload had not read yet, so it must start again.
    pub is_overtaken: bool,
}

impl Outdated {
    pub fn everything() -> Self {
        Self { all: true, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Whether `chosen` accepts any of the outdated columns.
    pub fn any(&self, chosen: impl Fn(&str) -> bool) -> bool {
        self.all || self.recast.iter().chain(&self.added).any(|column| chosen(column))
    }
}

impl Request {
    pub fn reading(cause: &str) -> Self {
        Self { cause: cause.to_owned(), reads: true, ..Self::default() }
    }

    /// For columns whose timestamps format 1 cut to milliseconds.
    pub fn for_coarse_timestamps(projection: &Projection, columns: BTreeSet<String>) -> Self {
        let cause = "the pipeline compares timestamps that the earlier release cut to milliseconds";
        Self::recasting(projection, columns, cause)
    }

    /// For columns whose stored values differ from what their records now decode to.
    pub fn recasting(projection: &Projection, columns: BTreeSet<String>, cause: &str) -> Self {
        Self {
            rekeyed: projection.key.iter().any(|column| columns.contains(column)),
            outdated: Outdated { recast: columns, ..Outdated::default() },
            ..Self::reading(cause)
        }
    }

    /// Merges two requests into one that satisfies both.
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

    /// The reload that a change of settings needs, if any. A new encoding needs none, as it only decides whether a
    /// record can be read. Nor does a new topic, which halts until an operator resets the offsets.
    pub fn between(old: &Projection, new: &Projection) -> Option<Self> {
        // A new alias only renames stored columns. A removed alias cannot be undone without reading the topic.
        let is_renamed = new.former_names().any(|(name, former)| old.current_name(former) != name);
        let old = &old.renamed(new);
        let unaliased = old.former_names().filter(|(name, former)| new.current_name(former) != *name);
        let unaliased = unaliased.flat_map(|(name, former)| [name, former]);
        // Adding `or null` changes nothing, because every stored value fitted the cast without it.
        let is_recast = |column: &&String| match (old.types.get(*column), new.types.get(*column)) {
            (Some(old), Some(new)) => old.target != new.target || old.or_null && !new.or_null,
            _ => true,
        };
        let format =
            |projection: &Projection| if projection.format == Format::Db2 { Format::Basic } else { projection.format };
        let is_needed = new.needed();
        let casts = old.types.keys().chain(new.types.keys()).filter(|column| is_needed(column));
        let recast: BTreeSet<_> = casts.filter(is_recast).chain(unaliased).cloned().collect();
        // The stored rows are enough for a new expression, unless it reads a value that they lack.
        let changed = new.computed.iter().filter(|(name, formula)| old.computed.get(*name) != Some(formula));
        let listed = new.columns.iter().flatten().map(String::as_str).chain(old.withheld());
        let wanted =
            listed.filter(|column| new.stores(column)).chain(changed.flat_map(|(_, formula)| formula.inputs()));
        let wanted = wanted.chain(new.inputs().filter(|column| recast.contains(*column)));
        let added = wanted.filter(|column| !old.stores(column)).map(str::to_owned).collect();
        let outdated = Outdated {
            all: format(old) != format(new)
                || old.unavailable_value_placeholder != new.unavailable_value_placeholder
                || old.updates != new.updates && new.format != Format::GoldenGate
                // From `halt` to `store` needs no reload, because no envelope has been stored.
                || (old.on_envelope, new.on_envelope) == (OnEnvelope::Store, OnEnvelope::Halt)
                || (old.order_by, &old.event_time) != (new.order_by, &new.event_time)
                || old.columns.is_some() && new.columns.is_none(),
            recast,
            added,
        };
        let reads = !outdated.is_empty() || (old.deletes, new.deletes) == (Deletes::Hard, Deletes::Soft);
        let loses_columns = match &old.columns {
            Some(columns) => columns.iter().any(|column| old.stores(column) && !new.stores(column)),
            None => new.columns.is_some() || new.omit.iter().any(|column| old.stores(column)),
        };
        (reads || is_renamed || loses_columns || old.computed != new.computed || old.deletes != new.deletes).then(
            || Self {
                reads,
                rekeyed: format(old) != format(new) || new.key.iter().any(|column| outdated.recast.contains(column)),
                outdated,
                ..Self::reading("its settings have changed")
            },
        )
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
    fn a_computed_column_needs_the_topic_only_for_a_value_that_is_not_stored() {
        let (lower, masked) = (json!({"computed": {"b": "a + 'x'"}}), json!({"computed": {"a": "size(a)"}}));
        let omitted = json!({"computed": {"b": "a + 'x'"}, "omit": ["a"]});
        for (old, new, reads) in [
            (&json!({}), &lower, false),
            (&lower, &json!({}), false),
            (&json!({}), &masked, false),
            (&json!({}), &omitted, false),
            (&lower, &omitted, false),
            (&omitted, &json!({"omit": ["a"]}), false),
            (&masked, &json!({}), true),
            (&omitted, &lower, true),
            (&json!({"omit": ["a"]}), &omitted, true),
            (&masked, &json!({"computed": {"a": "size(a) + 1"}}), true),
            (&masked, &json!({"computed": {"a": "size(a)"}, "types": {"a": "string"}}), true),
        ] {
            assert_eq!(between(old.clone(), new.clone()).map(|request| request.reads), Some(reads), "{old} {new}");
        }
        assert_eq!(between(omitted.clone(), omitted), None);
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
