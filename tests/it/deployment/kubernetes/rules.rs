//! The CRD's validation rules, each against a real API server and against `viewkeeper check`.

use serde_json::{Value, json};

use crate::support::{Cluster, files_below, repository, run_with_input, viewkeeper};

fn resource(spec: &Value) -> Value {
    json!({"apiVersion": "viewkeeper.dev/v1alpha1", "kind": "Pipeline", "metadata": {"name": "rules"}, "spec": spec})
}

fn projection(name: &str) -> Value {
    json!({"name": name, "topic": name, "key": ["id"]})
}

fn valid() -> Value {
    let embed = json!({"as": "b", "one": "b", "match": {"id": "b"}, "flatten": false, "aggregates": {}});
    let groups = json!({"as": "g", "many": "w.x-1", "matchAny": {"ids": "id"}, "group": {"by": ["kind"]}});
    let chained = json!({"name": "u", "from": "v", "embed": [groups], "having": "size(g) > 0", "omit": ["b"]});
    json!({
        "sources": [{"name": "s"}],
        "projections": [projection("a"), projection("b")],
        "views": [{"name": "v", "from": "a", "embed": [embed]}, {"name": "w.x-1", "from": "b"}, chained],
    })
}

/// `valid()`, with these fields set in the object at `pointer`.
fn with(pointer: &str, fields: Value) -> Value {
    let mut spec = valid();
    spec.pointer_mut(pointer).unwrap().as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    spec
}

/// The largest lists, as far as one object in etcd holds them.
fn large(projections: usize, views: usize) -> Value {
    let name = |kind: &str, number: usize| format!("{kind}{number:0>119}");
    let view = |number| json!({"name": name("v", number), "from": name("p", projections - 1)});
    json!({
        "projections": Vec::from_iter((0..projections).map(|number| projection(&name("p", number)))),
        "views": Vec::from_iter((0..views).map(view)),
    })
}

pub fn the_crd_and_the_service_agree(cluster: &Cluster) {
    let create = |text: &str| cluster.kubectl_with_input(&["create", "--dry-run=server", "-f", "-"], text);
    let check = |text: &str| run_with_input(viewkeeper().args(["check", "-f", "-"]), text.as_bytes());

    let examples = files_below(&repository("examples"), "yaml").into_iter();
    let examples =
        examples.filter(|file| file.ends_with("pipeline.yaml")).map(|it| std::fs::read_to_string(it).unwrap());
    let specs = [
        valid(),
        with("/projections/0", json!({"topics": []})),
        large(1000, 200),
        large(1000, 20),
        large(100, 200),
        large(40, 120),
    ];
    for text in specs.iter().map(|spec| resource(spec).to_string()).chain(examples) {
        check(&text).success();
        create(&text).success();
    }

    let (first, view, embed) = ("/projections/0", "/views/0", "/views/0/embed/0");
    let timed = |time: Value| with(first, json!({"orderBy": "eventTime", "eventTime": time}));
    for (spec, message) in [
        (json!({"projections": []}), "at least 1 items"),
        (large(1, 201), "at most 200 items"),
        (with("", json!({"projections": [projection("a"), projection("b"), projection("a")]})), "the same name"),
        (with("/sources/0", json!({"maxSilenceSeconds": 5})), "without `heartbeatTopic`"),
        (with(first, json!({"topics": ["c"]})), "exactly one of `topic`"),
        (with(first, json!({"key": []})), "key in body should have at least 1"),
        (with(first, json!({"topic": "my topic"})), "topic in body should match"),
        (with(first, json!({"topic": "t".repeat(250)})), "Too long"),
        (with(first, json!({"eventTime": {"column": "at"}})), "without `orderBy: eventTime`"),
        (timed(json!({})), "exactly one of `column` and `source`"),
        (with(view, json!({"name": "v."})), "name in body should match"),
        (with(view, json!({"name": "system.v"})), "reserved"),
        (with(view, json!({"name": "w.x-1"})), "two views have the same name"),
        (with(view, json!({"from": "c"})), "must name a projection"),
        (with(view, json!({"indexes": [{"fields": []}]})), "fields in body should have at least 1"),
        (with(embed, json!({"many": "b"})), "exactly one of `one` and `many`"),
        (with(embed, json!({"match": {}})), "a pair of columns"),
        (with(embed, json!({"matchAny": {"c": "c", "d": "d"}})), "at most 1"),
        (with(embed, json!({"group": {"by": ["id"]}})), "need `many`"),
        (with(embed, json!({"limit": 2})), "need `many`"),
        (with(embed, json!({"one": null, "many": "b", "limit": 0})), "greater than or equal to 1"),
        (with(embed, json!({"flatten": true, "value": "id"})), "`flatten` needs"),
        (with(embed, json!({"hidden": true, "into": "x"})), "`hidden` excludes"),
    ] {
        let text = resource(&spec).to_string();
        check(&text).failure("FD_RTVU_E0002");
        create(&text).failure(message);
    }
}
