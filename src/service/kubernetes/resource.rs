//! The `Pipeline` resource and its CRD. Doc comments on the types here become the text of `kubectl explain`.
//!
//! A new status field must be optional, so that a status written by an earlier release stays readable.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::{CustomResource, CustomResourceExt, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::base::error::{INTERNAL, Result};
use crate::pipeline::spec::Spec;

pub const READY: &str = "Ready";
pub const SPEC_APPLIED: &str = "SpecApplied";
pub const HALTED: &str = "Halted";
pub const VIEWS_UP_TO_DATE: &str = "ViewsUpToDate";
/// The condition by which Flux, `helm --wait` and other users of kstatus know that waiting will not help.
pub const STALLED: &str = "Stalled";
/// The annotation in which the chart names the pods that belong to the spec.
pub const ROLLOUT: &str = "viewkeeper.dev/rollout";

// The spec stays raw JSON, so that a spec which this release cannot parse is reported instead of breaking the watch.
#[derive(CustomResource, Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[kube(group = "viewkeeper.dev", version = "v1alpha1", kind = "Pipeline", root = "Resource", namespaced)]
#[kube(status = "Report", doc = "Kafka topics kept as MongoDB collections, and the nested views joined from them.")]
#[kube(
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Halted","type":"string","jsonPath":".status.conditions[?(@.type==\"Halted\")].status"}"#,
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#,
    printcolumn = r#"{"name":"Up-to-date","type":"string","jsonPath":".status.conditions[?(@.type==\"ViewsUpToDate\")].status"}"#,
    printcolumn = r#"{"name":"Lag","type":"integer","jsonPath":".status.lag"}"#,
    printcolumn = r#"{"name":"Stale-seconds","type":"integer","jsonPath":".status.stalenessSeconds"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Message","type":"string","priority":1,"jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#
)]
#[serde(transparent)]
pub struct RawSpec(#[schemars(with = "Spec")] pub serde_json::Value);

/// The state of the pipeline, as one of its replicas last reported it.
#[serde_with::apply(Vec => #[serde(default, skip_serializing_if = "Vec::is_empty")])]
#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    /// The generation of the resource that this status describes.
    pub observed_generation: Option<i64>,
    /// The ROLLOUT_ID of the pod that wrote this status. The annotation viewkeeper.dev/rollout has that of the newest pods.
    pub rollout: Option<String>,
    /// When this status was written. It is not written while nothing changes.
    pub updated_at: Option<Time>,
    /// Ready, SpecApplied, Halted, ViewsUpToDate and Stalled. If an error is the cause, the reason is its error code.
    pub conditions: Vec<Condition>,
    /// The number of records not yet applied, across all topics.
    pub lag: Option<i64>,
    /// How far behind the stalest view is, in seconds.
    pub staleness_seconds: Option<i64>,
    /// The source topics, and each view's trigger topic.
    pub topics: Vec<TopicReport>,
    /// The state of each view.
    pub views: Vec<ViewReport>,
    /// The first 50 warnings about data that is probably wrong.
    pub warnings: Vec<WarningReport>,
    /// The last spec that ran. If the current spec is rejected, a new pod runs this one.
    pub applied: Option<Applied>,
}

#[skip_serializing_none]
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TopicReport {
    /// The topic's name.
    pub topic: String,
    /// One of running, waiting (the topic does not exist yet), paused (by an operator) or halted.
    pub state: String,
    /// The number of records not yet applied. Absent until Kafka has answered.
    pub lag: Option<i64>,
    /// Why the topic is halted.
    pub halt: Option<HaltReport>,
    /// The topic's latest entry in the collection _viewkeeper_audit.
    pub last_reset: Option<ResetReport>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HaltReport {
    /// The error code, which `viewkeeper explain` describes.
    pub code: String,
    /// What went wrong.
    pub message: String,
    /// The halted partition.
    pub partition: i32,
    /// The first offset that has not been applied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<i64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ResetReport {
    /// The audit entry's _id.
    pub id: String,
    /// One of skip, replace, rewind, new-epoch, prune, reload or accept.
    pub action: String,
    /// The partition whose offset moved.
    pub partition: i32,
    /// The offset before the action.
    pub from: i64,
    /// The offset after the action.
    pub to: i64,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ViewReport {
    /// The view's name.
    pub view: String,
    /// Whether the view is keeping up with its topics.
    pub up_to_date: bool,
    /// How far behind the view is, in seconds; 0 while it is up to date.
    pub staleness_seconds: i64,
    /// Why the view is not up to date.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// During a swap: the state of the new view, which is building, ready or failed, and why.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub swap: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WarningReport {
    /// The warning code, such as FD_RTVU_W5001, which `viewkeeper explain` describes.
    pub code: String,
    /// What is probably wrong, with the projection and the column.
    pub message: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Applied {
    /// The generation of the resource that had this spec.
    pub generation: i64,
    /// The spec, as JSON.
    pub spec: String,
}

impl Report {
    pub fn condition(&self, name: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.type_ == name)
    }

    pub fn topic(&self, name: &str) -> Option<&TopicReport> {
        self.topics.iter().find(|topic| topic.topic == name)
    }
}

impl TopicReport {
    /// Identifies a halt by code, partition and offset. The message may differ between retries.
    pub fn halt_identity(&self) -> Option<(&str, i32, Option<i64>)> {
        self.halt.as_ref().map(|halt| (halt.code.as_str(), halt.partition, halt.offset))
    }

    pub fn describe_halt(&self) -> Option<String> {
        let HaltReport { code, message, partition, offset } = self.halt.as_ref()?;
        let offset = offset.map(|offset| format!(" offset {offset}")).unwrap_or_default();
        Some(format!("{code}: {} partition {partition}{offset}: {message}", self.topic))
    }
}

/// The CustomResourceDefinition, as YAML.
pub fn definition() -> Result<String> {
    let mut crd = Resource::crd();
    crd.annotations_mut().extend([
        // Deleting the CRD would delete every Pipeline in the cluster.
        ("helm.sh/resource-policy".into(), "keep".into()),
        // The chart reads this, so that an upgrade never replaces a newer release's CRD.
        ("viewkeeper.dev/version".into(), env!("CARGO_PKG_VERSION").into()),
    ]);
    let mut crd = serde_json::to_value(crd).map_err(|error| INTERNAL.error(error))?;
    let properties = &mut crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"];
    super::rules::add(&mut properties["spec"]);
    // Without a status, kstatus would call a resource that no pod has seen healthy.
    properties["status"]["default"] = serde_json::json!({"observedGeneration": -1});
    serde_saphyr::to_string(&crd).map_err(|error| INTERNAL.error(error))
}
