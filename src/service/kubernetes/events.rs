//! Derives Kubernetes Events from the difference between two statuses: `running` to `halted` gives `Halted`.
//!
//! The earlier status is the stored one, not a replica's memory, so a change of leader loses or duplicates no Event.

use super::resource::{Report, SPEC_APPLIED, TopicReport};

#[derive(Debug, PartialEq)]
pub struct NewEvent {
    pub warning: bool,
    pub reason: &'static str,
    pub note: String,
}

pub fn between(before: &Report, after: &Report) -> Vec<NewEvent> {
    let mut notices = Vec::from_iter(spec_event(before, after));
    for topic in &after.topics {
        let before = before.topic(&topic.topic);
        notices.extend(before.and_then(|before| reset(before, topic)));
        notices.extend(state(before, topic));
    }
    notices
}

fn spec_event(before: &Report, after: &Report) -> Option<NewEvent> {
    let now = after.condition(SPEC_APPLIED)?;
    let then = before.condition(SPEC_APPLIED);
    if then.is_some_and(|then| then.status == now.status && then.observed_generation == now.observed_generation) {
        return None;
    }
    let generation = now.observed_generation?;
    let (warning, reason, note) = match now.status.as_str() {
        "True" => (false, "SpecApplied", format!("Generation {generation} runs")),
        "False" => (true, "SpecRefused", format!("{}: generation {generation}: {}", now.reason, now.message)),
        _ => return None,
    };
    Some(NewEvent { warning, reason, note })
}

fn reset(before: &TopicReport, after: &TopicReport) -> Option<NewEvent> {
    let reset = after.last_reset.as_ref().filter(|&reset| before.last_reset.as_ref() != Some(reset))?;
    let place = format!("{} partition {}", after.topic, reset.partition);
    let note = format!("{place}: {} from offset {} to {}", reset.action, reset.from, reset.to);
    Some(NewEvent { warning: false, reason: "OffsetReset", note })
}

fn state(before: Option<&TopicReport>, after: &TopicReport) -> Option<NewEvent> {
    let topic = &after.topic;
    let was = before.map_or("running", |before| before.state.as_str());
    if after.halt.is_some() {
        let changed = before.is_none_or(|before| before.halt_identity() != after.halt_identity());
        let note = after.describe_halt().filter(|_| changed)?;
        return Some(NewEvent { warning: true, reason: "Halted", note });
    }
    let (reason, note) = match (was, after.state.as_str()) {
        ("paused", "paused") => return None,
        (_, "paused") => ("Paused", format!("An operator paused {topic}")),
        ("halted" | "paused", "running") => ("Resumed", format!("{topic} runs again")),
        _ => return None,
    };
    Some(NewEvent { warning: false, reason, note })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::service::kubernetes::resource::{HaltReport, ResetReport};

    fn report(state: &str, offset: Option<i64>, reset: Option<&str>) -> Report {
        let halt = offset.map(|_| HaltReport { code: "E".into(), message: "m".into(), partition: 0, offset });
        let last_reset =
            reset.map(|id| ResetReport { id: id.into(), action: "skip".into(), partition: 0, from: 4, to: 5 });
        let topic = TopicReport { topic: "t".into(), state: state.into(), lag: None, halt, last_reset };
        Report { topics: vec![topic], ..Report::default() }
    }

    fn reasons(before: &Report, after: &Report) -> Vec<&'static str> {
        between(before, after).iter().map(|notice| notice.reason).collect()
    }

    #[test]
    fn each_change_is_told_once() {
        let halted = report("halted", Some(4), None);
        assert_eq!(reasons(&Report::default(), &halted), ["Halted"]);
        assert_eq!(reasons(&halted, &halted), [""; 0]);
        assert_eq!(reasons(&halted, &report("running", None, Some("a"))), ["OffsetReset", "Resumed"]);
        assert_eq!(reasons(&halted, &report("halted", Some(5), Some("a"))), ["OffsetReset", "Halted"]);
        assert_eq!(reasons(&report("running", None, Some("a")), &report("paused", None, Some("a"))), ["Paused"]);
    }

    #[test]
    fn a_reset_from_before_the_resource_existed_is_not_news() {
        assert_eq!(reasons(&Report::default(), &report("running", None, Some("a"))), [""; 0]);
    }
}
