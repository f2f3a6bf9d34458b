//! The rules of `pipeline::validate` that the API server can check, so that `kubectl apply` and Helm reject such a spec.
//!
//! A rule here must never reject a spec that the service accepts. The API server refuses a CRD whose CEL rules could be
//! too costly for the longest lists. That leaves out most rules that compare items, such as an embed's projection.

use serde_json::{Value, json};

use crate::pipeline::limits::*;

/// Only this many projections have their name compared with all the others.
const COMPARED_NAMES: usize = 32;

fn rules(all: &[(&str, &str)]) -> Value {
    let all: Vec<_> = all.iter().map(|(rule, message)| json!({"rule": rule, "message": message})).collect();
    json!({"x-kubernetes-validations": all})
}

/// Keywords to add, each with the paths of the fields that get them. `*` stands for a list's items.
fn keywords() -> Vec<(&'static [&'static str], Value)> {
    let first: Vec<_> = (0..COMPARED_NAMES).collect();
    let unique = format!("{first:?}.all(i, i >= size(self) || self.exists_one(p, p.name == self[i].name))");
    vec![
        (&["projections"], json!({"minItems": 1})),
        (&["projections", "sources"], json!({"maxItems": MAX_PROJECTIONS})),
        (&["views"], json!({"maxItems": MAX_VIEWS})),
        (&["views.*.embed"], json!({"maxItems": MAX_EMBEDS})),
        (&["projections.*.topics"], json!({"maxItems": MAX_TOPICS})),
        (&["projections.*.indexes", "views.*.indexes"], json!({"maxItems": MAX_INDEXES})),
        (
            &["projections.*.key", "projections.*.indexes.*.columns", "views.*.indexes.*.fields"],
            json!({"minItems": 1, "maxItems": MAX_INDEX_FIELDS}),
        ),
        (&["views.*.embed.*.match"], json!({"maxProperties": MAX_INDEX_FIELDS})),
        (&["views.*.embed.*.matchAny"], json!({"maxProperties": 1})),
        (&["views.*.embed.*.limit", "sources.*.maxSilenceSeconds"], json!({"minimum": 1})),
        (
            &["projections.*.name", "views.*.name", "views.*.from"],
            json!({"maxLength": MAX_COLLECTION_NAME_LENGTH, "pattern": r"^[\w-]+(\.[\w-]+)*$"}),
        ),
        (
            &[
                "projections.*.topic",
                "projections.*.topics.*",
                "projections.*.publish.topic",
                "views.*.publish.topic",
                "sources.*.heartbeatTopic",
                "sources.*.transactionTopic",
            ],
            json!({"maxLength": MAX_TOPIC_LENGTH, "pattern": r"^[\w.-]*$"}),
        ),
        (
            &["projections.*.name", "views.*.name"],
            rules(&[(
                "!self.startsWith('_viewkeeper') && !self.startsWith('system.')",
                "collections that start with _viewkeeper or system. are reserved",
            )]),
        ),
        (&["projections"], rules(&[(&unique, "two projections have the same name")])),
        (&["views"], rules(&[("self.all(a, self.exists_one(b, a.name == b.name))", "two views have the same name")])),
        (
            &[""],
            // The first clause keeps the largest pipelines within the API server's limit at run time.
            rules(&[(
                "!has(self.views) || size(self.views) * (size(self.projections) + size(self.views)) > 20000 \
                 || self.views.all(v, v.from in self.projections.map(p, p.name) || v.from in self.views.map(w, w.name))",
                "each view's `from` must name a projection or a view",
            )]),
        ),
        (
            &["sources.*"],
            rules(&[(
                "!has(self.maxSilenceSeconds) || has(self.heartbeatTopic) || has(self.transactionTopic)",
                "`maxSilenceSeconds` does nothing without `heartbeatTopic` or `transactionTopic`",
            )]),
        ),
        (
            &["projections.*"],
            rules(&[
                (
                    "(has(self.topic) && self.topic != '' ? 1 : 0) + (has(self.topics) && size(self.topics) > 0 ? 1 : 0) \
                     + (has(self.topicPattern) ? 1 : 0) == 1",
                    "give exactly one of `topic`, `topics` and `topicPattern`",
                ),
                (
                    "!has(self.eventTime) || has(self.orderBy) && self.orderBy == 'eventTime'",
                    "`eventTime` does nothing without `orderBy: eventTime`",
                ),
            ]),
        ),
        (
            &["projections.*.eventTime"],
            rules(&[("has(self.column) != has(self.source)", "give exactly one of `column` and `source`")]),
        ),
        (
            &["views.*"],
            rules(&[(
                "!has(self.publish) || !has(self.rollout) || self.rollout != 'swap'",
                "a swap publishes no events; remove `rollout` or `publish`",
            )]),
        ),
        (
            &["views.*.embed.*"],
            rules(&[
                ("has(self.one) != has(self.many)", "name the projection or view in exactly one of `one` and `many`"),
                (
                    "has(self.match) && size(self.match) > 0 || has(self.matchAny) && size(self.matchAny) > 0",
                    "give a pair of columns in `match` or `matchAny`",
                ),
                (
                    "!has(self.one) || !has(self.limit) && !has(self.group) \
                     && (!has(self.aggregates) || size(self.aggregates) == 0)",
                    "`group`, `limit` and `aggregates` need `many`",
                ),
                (
                    "!has(self.flatten) || !self.flatten || !(has(self.many) || has(self.value) || has(self.into))",
                    "`flatten` needs `one`, and excludes `value` and `into`",
                ),
                (
                    "!has(self.hidden) || !self.hidden || !(has(self.into) || has(self.flatten) && self.flatten)",
                    "`hidden` excludes `into` and `flatten`",
                ),
            ]),
        ),
    ]
}

/// Adds the rules to the OpenAPI schema of `spec`.
pub fn add(spec: &mut Value) {
    for (paths, keywords) in keywords() {
        for path in paths {
            let field = path.split_terminator('.').fold(&mut *spec, |schema, name| match name {
                "*" => &mut schema["items"],
                _ => &mut schema["properties"][name],
            });
            for (keyword, value) in keywords.as_object().into_iter().flatten() {
                field[keyword] = value.clone();
            }
        }
    }
}
