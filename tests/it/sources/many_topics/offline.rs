//! `check` and `preview` on projections with several topics.

use serde_json::json;

use super::{VIEW, sale};
use crate::support::{Fixture, Record};

#[test]
fn check_refuses_topics_that_cannot_be_meant() {
    let fixture = Fixture::new("union-check");
    for (settings, expected) in [
        (&["format: basic"][..], "give exactly one of"),
        (&["topics: []"], "give exactly one of"),
        (&["topics: [a], topicPattern: b"], "give exactly one of"),
        (&["topics: [a, b, a]"], "listed twice"),
        (&["topics: [a, 'b*']"], "'*' is not allowed"),
        (&["topics: [a, b]", "topics: [b]"], "\"t0\" already reads this topic"),
        (&["topicPattern: ''"], "it is empty"),
        (&["topicPattern: 'a)|(b'"], "not a regular expression: unopened group"),
        (&["topicPattern: 'a.*'", "topicPattern: 'a.*'"], "\"t0\" has the same pattern"),
        (&["topicPattern: 'a.*'", "topics: [b, ab]"], "it matches \"ab\", which the projection \"t1\" reads"),
        (&["topics: [a, b], publish: {'topic': b}"], "reads this topic; choose another"),
    ] {
        let each =
            settings.iter().enumerate().map(|(index, own)| format!("\n  - {{name: t{index}, key: [id], {own}}}"));
        fixture.set_pipeline(&format!("projections:{}", String::from_iter(each)));
        let outcome = fixture.cli(&["check"]);
        assert!(outcome.code == Some(1) && outcome.stderr.contains(expected), "{settings:?}: {}", outcome.stderr);
    }
}

#[test]
fn preview_reads_the_listed_topics_or_those_whose_whole_names_match() {
    let fixture = Fixture::new("union-preview");
    let records = || [sale("p2", 1), sale("p1", 2), sale("p1_old", 3), sale("p2", 4), Record::delete("p2", 1)];
    for settings in [fixture.listing(&["p1", "p2", "p3"]), fixture.matching("p1|[^.]+.p2"), fixture.matching(r"p\d")] {
        fixture.set_sales(&settings);
        assert_eq!(
            fixture.preview(VIEW, records()).documents(),
            [json!({"_id": 2, "id": 2}), json!({"_id": 4, "id": 4})]
        );
    }
    let broken = fixture.preview(VIEW, [sale("p1", 1), sale("p2", 2), Record::malformed("p2", 3)]);
    assert!(broken.stderr.contains(&format!("line 3, topic {}", fixture.topic("p2"))), "{}", broken.stderr);
    let silent = fixture.preview(VIEW, [sale("other", 1)]);
    assert!(silent.stdout.is_empty() && silent.stderr.contains(r"p\d"), "{}", silent.stderr);
}

#[test]
fn preview_refuses_a_topic_that_two_patterns_match() {
    let fixture = Fixture::new("union-overlap");
    let (one, other) = (fixture.matching("p.*"), fixture.matching(".*1"));
    fixture.set_pipeline(&format!(
        "projections: [{{name: a, key: [id], {one}}}, {{name: b, key: [id], {other}}}]\nviews: [{{name: {VIEW}, from: a}}]"
    ));
    assert_eq!(fixture.preview(VIEW, [sale("p2", 1), sale("q1", 2)]).documents().len(), 1);
    assert!(fixture.preview(VIEW, [sale("p1", 1)]).failure("FD_RTVU_E2021").contains("of a and b"));
}

#[test]
fn an_update_in_another_topic_continues_a_row_only_if_it_had_the_same_values() {
    let fixture = Fixture::new("shard");
    fixture.set_sales(&fixture.listing(&["p1", "p2"]));
    let after = |before: &str| {
        let created = Record::change("p1", "c", &json!({"id": 1}), &json!({"id": 1, "by": "Ada"})).committed(1);
        let updated = Record::row("p2", json!({"id": 1, "by": "Cy"})).committed(2);
        let updated = updated.with(|value| value["before"] = json!({"id": 1, "by": before}));
        fixture.preview(VIEW, [created, updated])
    };
    assert_eq!(after("Ada").documents(), [json!({"_id": 1, "id": 1, "by": "Cy"})]);
    after("Bo").failure("FD_RTVU_E5020");
}
