//! Copies the monitor's `Status` into the resource's status. Values that change while the pipeline is idle are left
//! out, so that an idle pipeline causes no writes to the API server.

use super::resource::{HaltReport, Report, ResetReport, TopicReport, ViewReport, WarningReport};
use crate::engine::monitor::status::{Status, TopicState, TopicStatus, ViewStatus, Warning};

const MAX_WARNINGS: usize = 50;

pub fn copy(status: &Status, report: &mut Report) {
    report.topics = status.topics.iter().map(topic).collect();
    report.views = status.views.iter().map(view).collect();
    let warning = |it: &Warning| WarningReport { code: it.code.to_owned(), message: it.message.clone() };
    report.warnings = status.warnings.iter().take(MAX_WARNINGS).map(warning).collect();
    report.lag = report.topics.iter().map(|topic| topic.lag).sum();
    report.staleness_seconds = report.views.iter().map(|view| view.staleness_seconds).max();
}

fn topic(status: &TopicStatus) -> TopicReport {
    // Until Kafka has answered there are no partitions, and the lag is unknown, not 0.
    let known = !status.partitions.is_empty() || status.state == TopicState::Waiting;
    TopicReport {
        topic: status.topic.clone(),
        state: status.state.name().to_owned(),
        lag: known.then_some(status.lag),
        halt: status.halt.clone().map(|halt| HaltReport {
            code: halt.code,
            message: halt.message,
            partition: halt.partition,
            offset: halt.offset,
        }),
        last_reset: status.last_audit.clone().map(|audit| ResetReport {
            id: audit.id,
            action: audit.action,
            partition: audit.partition,
            from: audit.from,
            to: audit.to,
        }),
    }
}

fn view(status: &ViewStatus) -> ViewReport {
    ViewReport {
        view: status.view.clone(),
        up_to_date: status.up_to_date,
        staleness_seconds: if status.up_to_date { 0 } else { status.staleness_seconds.ceil() as i64 },
        reason: status.reason.clone(),
        swap: status.swap.as_ref().map(|swap| swap.summary()),
    }
}
