//! The Prometheus series that describe the whole pipeline: lag, halts and freshness. `docs/monitoring.md` lists them.

use super::status::{Status, TopicState};
use crate::base::error;
use crate::base::telemetry::metrics::{MetricSet, applied, built, largest};

/// Creates the series again for each scrape, so that a removed topic or view leaves none behind.
pub fn render(status: &Status) -> String {
    let family = MetricSet::default();
    let partition = ["topic", "partition"];
    let lag = family.gauge("viewkeeper_consumer_lag", "Records not yet applied.", &partition);
    let offset = family.gauge("viewkeeper_checkpoint_offset", "The next offset to apply.", &partition);
    let start = family.gauge("viewkeeper_log_start_offset", "The first offset that Kafka still holds.", &partition);
    let paused =
        family.gauge("viewkeeper_topic_paused", "1 while an error or an operator has paused the topic.", &["topic"]);
    let missing = family.gauge("viewkeeper_topic_missing", "1 while the topic does not exist.", &["topic"]);
    let incomplete = family.gauge(
        "viewkeeper_projection_incomplete",
        "1 while the projection is not known to equal its topic, with the code that says why.",
        &["topic", "projection", "code"],
    );
    let skipped = family.gauge(
        "viewkeeper_skipped_rows",
        "Rows whose last change an operator skipped.",
        &["topic", "projection"],
    );
    let warnings = family.gauge("viewkeeper_warnings", "How many warnings stand now, by code.", &["code"]);
    for code in error::all().into_iter().filter(|code| code.is_warning()) {
        let standing = status.warnings.iter().filter(|warning| warning.code == code.id).count();
        warnings.with_label_values(&[code.id]).set(standing as f64);
    }
    let silent = family.gauge("viewkeeper_source_silent", "1 while the source's heartbeats are overdue.", &["source"]);
    status.sources.iter().for_each(|source| silent.with_label_values(&[&source.name]).set(f64::from(source.silent)));
    for topic in &status.topics {
        if let Some(projection) = &topic.projection {
            let code = topic.incomplete.as_ref().map_or("", |incomplete| &incomplete.code);
            incomplete.with_label_values(&[&topic.topic, projection, code]).set(f64::from(!code.is_empty()));
        }
        if topic.view.is_none() {
            let projection = topic.projection.as_deref().unwrap_or_default();
            skipped.with_label_values(&[&topic.topic, projection]).set(topic.skipped_rows as f64);
        }
        paused.with_label_values(&[&topic.topic]).set(f64::from(topic.state.is_stopped()));
        missing.with_label_values(&[&topic.topic]).set(f64::from(topic.state == TopicState::Waiting));
        applied(&topic.topic, 0);
        for each in &topic.partitions {
            let labels = [&topic.topic, &each.partition.to_string()];
            for (gauge, value) in [(&lag, each.lag), (&offset, each.offset), (&start, each.start)] {
                gauge.with_label_values(&labels).set(value as f64);
            }
        }
    }
    let staleness =
        family.gauge("viewkeeper_view_staleness_seconds", "Time since the view was last known complete.", &["view"]);
    let up_to_date = family.gauge("viewkeeper_view_up_to_date", "1 if the view's marker says so.", &["view"]);
    let size = family.gauge(
        "viewkeeper_view_document_max_bytes",
        "The largest document built here in the last hour or two.",
        &["view"],
    );
    let progress = family.gauge(
        "viewkeeper_view_progress_ratio",
        "How far the view's load or backfill is; 1 when there is none.",
        &["view"],
    );
    let remaining = family.gauge(
        "viewkeeper_view_progress_remaining_seconds",
        "The estimated time left in that phase; 0 when there is none.",
        &["view"],
    );
    let held =
        family.gauge("viewkeeper_view_held_documents", "Documents that cannot be built, and are held.", &["view"]);
    let swap = family.gauge("viewkeeper_view_swap", "1 during a swap, with the new view's state.", &["view", "state"]);
    for view in &status.views {
        let staged = view.swap.as_ref().and_then(|swap| swap.progress.as_ref());
        let (labels, load) = ([&view.view], view.progress.as_ref().or(staged));
        held.with_label_values(&labels).set(f64::from(view.held));
        let state = view.swap.as_ref().map_or("", |swap| swap.state.into());
        swap.with_label_values(&[&view.view, state]).set(f64::from(view.swap.is_some()));
        progress.with_label_values(&labels).set(load.map_or(1.0, |load| load.ratio));
        remaining.with_label_values(&labels).set(load.map_or(0.0, |load| load.remaining_seconds.unwrap_or(f64::NAN)));
        built(&view.view, &[], 0);
        staleness.with_label_values(&labels).set(view.staleness_seconds);
        up_to_date.with_label_values(&labels).set(f64::from(view.up_to_date));
        size.with_label_values(&labels).set(largest(&view.view, 0) as f64);
    }
    let age = family.gauge("viewkeeper_lag_sample_age_seconds", "Time since Kafka's end offsets were last read.", &[]);
    age.with_label_values::<&str>(&[]).set(status.sample_age_seconds);
    family.text()
}
