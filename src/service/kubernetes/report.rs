//! Computes the resource's next status from the service's health and the stored status, without I/O.
//!
//! What a replica does not know yet keeps its stored value. For example, a halt stays in the status while a replica
//! starts, so that a restart does not look like a resume.

use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

use super::resource::{Applied, HALTED, READY, Report, SPEC_APPLIED, STALLED, VIEWS_UP_TO_DATE};
use super::select::Observed;
use super::summary;
use crate::base::error::{COLLECTION_TAKEN, Code, Error, INDEX_FAILED, KEY_CHANGED};
use crate::service::Health;

/// Kubernetes's limit on an Event's note. Condition messages are cut to the same length.
const MAX_MESSAGE_BYTES: usize = 1024;
/// The start-up errors that mean the spec is rejected.
const SPEC_ERRORS: [&Code; 3] = [KEY_CHANGED, COLLECTION_TAKEN, INDEX_FAILED];

#[derive(Clone, Copy)]
pub enum Phase<'a> {
    Running,
    Stopped,
    Failed(&'a Error),
}

/// A condition's status (`None` is Unknown), reason and message.
#[derive(Clone)]
struct ConditionState(Option<bool>, String, String);

fn condition_state(status: impl Into<Option<bool>>, reason: &str, message: impl Into<String>) -> ConditionState {
    ConditionState(status.into(), reason.to_owned(), message.into())
}

pub fn shorten(mut text: String) -> String {
    if text.len() > MAX_MESSAGE_BYTES {
        text.truncate(text.floor_char_boundary(MAX_MESSAGE_BYTES - 3));
        text.push_str("...");
    }
    text
}

/// Leaves `updated_at` unchanged, so that the result equals the stored status when nothing has changed.
pub fn compose(seen: &Observed, health: &Health, phase: Phase, rollout: Option<&str>, now: Timestamp) -> Report {
    let mut report =
        Report { observed_generation: Some(seen.generation), rollout: rollout.map(Into::into), ..seen.report.clone() };
    if let Some(status) = &health.status {
        summary::copy(status, &mut report);
    }
    let runs = health.running.as_ref().is_some_and(|running| seen.wants(running));
    if runs {
        report.applied = Some(Applied { generation: seen.generation, spec: seen.resource.spec.0.to_string() });
    }

    let spec = spec_applied(seen, health, phase, runs, rollout);
    // A pod that an upgrade is replacing may refuse a spec that its successor accepts.
    let stalled = match spec.0 == Some(false) && seen.is_meant_for(rollout) {
        true => condition_state(true, &spec.1, &spec.2),
        false => condition_state(false, "NotRefused", "The newest pods have not refused the spec"),
    };
    let halted = halted(&report);
    let conditions = [
        (READY, ready(&report, health, phase, &spec, &halted)),
        (VIEWS_UP_TO_DATE, views_up_to_date(&report, health, phase, &spec)),
        (SPEC_APPLIED, spec),
        (HALTED, halted),
        (STALLED, stalled),
    ];
    let condition = |(name, ConditionState(status, reason, message)): (&str, ConditionState)| {
        let status = status.map_or("Unknown", |holds| if holds { "True" } else { "False" });
        let unchanged = seen.report.condition(name).filter(|before| before.status == status);
        Condition {
            type_: name.to_owned(),
            status: status.to_owned(),
            reason,
            message: shorten(message),
            observed_generation: Some(seen.generation),
            last_transition_time: unchanged.map_or(Time(now), |before| before.last_transition_time.clone()),
        }
    };
    report.conditions = conditions.map(condition).into();
    report
}

fn spec_applied(seen: &Observed, health: &Health, phase: Phase, runs: bool, rollout: Option<&str>) -> ConditionState {
    let fatal = match phase {
        // With no earlier pipeline running, a replica exits on a rejected spec. Recording the rejection lets its next
        // start fall back to the last applied spec.
        Phase::Failed(error) if health.running.is_none() => {
            Some(error).filter(|error| SPEC_ERRORS.contains(&error.code))
        }
        _ => None,
    };
    if runs {
        return condition_state(true, "Applied", "The spec runs");
    }
    if let Some(error) = seen.refusal(health).or(fatal) {
        return condition_state(false, error.code.id, &error.message);
    }
    // Pods of another rollout may have another release or other settings, so their verdict does not carry over.
    match seen.verdict().filter(|_| seen.report.rollout.as_deref() == rollout) {
        Some(before) => condition_state(before.status == "True", &before.reason, &before.message),
        None => condition_state(None, "Applying", "The spec is valid, and does not run yet"),
    }
}

fn halted(report: &Report) -> ConditionState {
    let Some(first) = report.topics.iter().find_map(|topic| topic.halt.as_ref()) else {
        return condition_state(false, "NoHalt", "No topic is halted");
    };
    condition_state(true, &first.code, report.topics.iter().filter_map(|topic| topic.describe_halt()).join("; "))
}

fn ready(
    report: &Report,
    health: &Health,
    phase: Phase,
    spec: &ConditionState,
    halted: &ConditionState,
) -> ConditionState {
    let topics = |state: &str| report.topics.iter().filter(|it| it.state == state).map(|it| &it.topic).join(", ");
    let (paused, waiting) = (topics("paused"), topics("waiting"));
    match phase {
        _ if halted.0 == Some(true) => condition_state(false, &halted.1, &halted.2),
        Phase::Failed(error) => condition_state(false, error.code.id, &error.message),
        _ if spec.0 == Some(false) => spec.clone(),
        Phase::Stopped => not_reporting(),
        _ if is_unavailable(health) => condition_state(false, "Unavailable", health.problems.join("; ")),
        _ if spec.0.is_none() => condition_state(false, &spec.1, &spec.2),
        _ if !paused.is_empty() => condition_state(false, "Paused", format!("An operator paused {paused}")),
        // A missing topic leaves `Ready` true. Its effect on the views shows in `ViewsUpToDate`.
        _ if !waiting.is_empty() => {
            condition_state(true, "Running", format!("These topics do not exist yet: {waiting}"))
        }
        _ => condition_state(true, "Running", "Every topic is being read"),
    }
}

fn views_up_to_date(report: &Report, health: &Health, phase: Phase, spec: &ConditionState) -> ConditionState {
    let behind = report.views.iter().filter(|view| !view.up_to_date);
    let mut reasons: Vec<_> =
        behind.map(|view| format!("{}: {}", view.view, view.reason.as_deref().unwrap_or("behind"))).collect();
    let declared = health.running.iter().flat_map(|running| &running.spec.views);
    let unreported = declared.filter(|view| !report.views.iter().any(|reported| reported.view == view.name));
    reasons.extend(unreported.map(|view| format!("{}: not built yet", view.name)));
    let swaps = report.views.iter().filter_map(|it| Some(format!("{}: {}", it.view, it.swap.as_ref()?))).join("; ");
    match phase {
        // The views that run may be fresh, but they are not the views that the resource describes.
        _ if spec.0 == Some(false) => spec.clone(),
        _ if !reasons.is_empty() => condition_state(false, "Behind", reasons.join("; ")),
        _ if !swaps.is_empty() => condition_state(false, "Swapping", swaps),
        Phase::Stopped | Phase::Failed(_) => not_reporting(),
        _ if is_unavailable(health) => condition_state(None, "Unavailable", health.problems.join("; ")),
        _ if spec.0.is_none() => spec.clone(),
        _ => condition_state(true, "UpToDate", "Every view is up to date"),
    }
}

fn is_unavailable(health: &Health) -> bool {
    !health.ready || health.status.is_none()
}

fn not_reporting() -> ConditionState {
    condition_state(None, "NotReporting", "The replica that wrote this status has ended, and no other has taken over")
}

/// Whether the statuses differ in more than numbers and messages. Such a change is written immediately.
pub fn is_significant_change(before: &Report, after: &Report) -> bool {
    fn essentials(report: &Report) -> impl PartialEq {
        let conditions: Vec<_> = report.conditions.iter().map(|it| (&it.status, &it.reason)).collect();
        let topics: Vec<_> =
            report.topics.iter().map(|it| (&it.topic, &it.state, it.halt_identity(), &it.last_reset)).collect();
        let views: Vec<_> = report.views.iter().map(|it| &it.view).collect();
        (report.observed_generation, &report.rollout, conditions, topics, views, report.lag.is_some())
    }
    essentials(before) != essentials(after)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::base::error::ACCESS_DENIED;
    use crate::service::kubernetes::events;
    use crate::service::kubernetes::resource::ROLLOUT;
    use crate::service::kubernetes::select::tests::{seen, spec};

    fn composed(seen: &Observed, health: &Health, phase: Phase) -> Report {
        compose(seen, health, phase, None, Timestamp::UNIX_EPOCH)
    }

    fn shown(report: &Report, name: &str) -> String {
        report.condition(name).map(|it| format!("{} {}", it.status, it.reason)).unwrap()
    }

    #[test]
    fn a_replica_that_starts_keeps_the_halt_and_says_nothing_new() {
        let halt = json!({"code": "FD_RTVU_E5002", "message": "m", "partition": 0, "offset": 4});
        let stored = json!({"topics": [{"topic": "t", "state": "halted", "lag": 1, "halt": halt}]});
        let seen = seen(1, spec("a"), stored);
        let report = composed(&seen, &Health::default(), Phase::Running);
        assert_eq!(shown(&report, HALTED), "True FD_RTVU_E5002");
        assert_eq!(shown(&report, READY), "False FD_RTVU_E5002");
        assert_eq!(events::between(&seen.report, &report), []);
    }

    #[test]
    fn only_a_spec_that_runs_is_kept_as_applied() {
        let (old, new) = (seen(1, spec("old"), Value::Null), seen(2, spec("new"), Value::Null));
        let mut health = Health { running: old.wanted.clone().ok(), ..Health::default() };
        assert_eq!(composed(&old, &health, Phase::Running).applied.unwrap().spec, spec("old").to_string());
        assert_eq!(shown(&composed(&new, &health, Phase::Running), SPEC_APPLIED), "Unknown Applying");

        health.refused = Some((new.wanted.clone().unwrap(), KEY_CHANGED.error("no")));
        let report = composed(&new, &health, Phase::Running);
        assert_eq!(shown(&report, SPEC_APPLIED), "False FD_RTVU_E0004");
        assert_eq!(shown(&report, VIEWS_UP_TO_DATE), "False FD_RTVU_E0004");
        assert_eq!(shown(&report, STALLED), "True FD_RTVU_E0004");
        assert_eq!(report.applied, None);
    }

    #[test]
    fn a_views_parts_need_no_report() {
        let mut grouped = spec("a");
        grouped["views"] = json!([{"name": "v", "from": grouped["projections"][0]["name"], "group": {"by": ["id"]}}]);
        let seen = seen(1, grouped, json!({"views": [{"view": "v", "upToDate": true, "stalenessSeconds": 0}]}));
        let health = Health { running: Some(seen.wanted.clone().unwrap()), ..Health::default() };
        // A view with no report would make this "False Behind".
        assert_eq!(shown(&composed(&seen, &health, Phase::Running), VIEWS_UP_TO_DATE), "Unknown Unavailable");
    }

    #[test]
    fn only_the_newest_pods_refusal_is_final() {
        let mut seen = seen(2, spec("new"), Value::Null);
        seen.resource.metadata.annotations = Some([(ROLLOUT.to_owned(), "b".to_owned())].into());
        let refused = Some((seen.wanted.clone().unwrap(), KEY_CHANGED.error("no")));
        let by = |seen: &Observed, rollout, refused| {
            compose(
                seen,
                &Health { refused, ..Health::default() },
                Phase::Running,
                Some(rollout),
                Timestamp::UNIX_EPOCH,
            )
        };
        assert_eq!(shown(&by(&seen, "b", refused.clone()), STALLED), "True FD_RTVU_E0004");

        seen.report = by(&seen, "a", refused);
        assert_eq!(shown(&seen.report, SPEC_APPLIED), "False FD_RTVU_E0004");
        assert_eq!(shown(&seen.report, STALLED), "False NotRefused");
        assert_eq!(shown(&by(&seen, "b", None), SPEC_APPLIED), "Unknown Applying");
    }

    #[test]
    fn a_fatal_error_is_the_reason() {
        let error = ACCESS_DENIED.error("é".repeat(2000));
        let report = composed(&seen(1, spec("a"), Value::Null), &Health::default(), Phase::Failed(&error));
        assert_eq!(shown(&report, READY), "False FD_RTVU_E0007");
        assert_eq!(shown(&report, SPEC_APPLIED), "Unknown Applying");
        assert!(report.condition(READY).unwrap().message.len() <= MAX_MESSAGE_BYTES);
    }

    #[test]
    fn figures_alone_are_not_news() {
        let before = Report { lag: Some(1), ..Report::default() };
        assert!(!is_significant_change(&before, &Report { lag: Some(2), ..before.clone() }));
        assert!(is_significant_change(&before, &Report { observed_generation: Some(2), ..before.clone() }));
    }
}
