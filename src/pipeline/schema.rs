//! The JSON Schema of a pipeline file. `shape` checks files against it, and the `schema` command prints it for editors.

use schemars::generate::SchemaSettings;
use schemars::transform::{RecursiveTransform, Transform};
use schemars::{Schema, json_schema};
use serde_json::{Map, Value, json};

use super::spec::Spec;

const API_VERSION: &str = "viewkeeper.dev/v1alpha1";
pub const KIND: &str = "Pipeline";

/// The keys that Kubernetes adds to `metadata`. They are allowed so that the output of `kubectl get -o yaml` loads.
const METADATA: [&str; 14] = [
    "namespace",
    "labels",
    "annotations",
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "finalizers",
    "generateName",
    "generation",
    "managedFields",
    "ownerReferences",
    "resourceVersion",
    "selfLink",
    "uid",
];

/// The whole resource, without references. It is in draft 7, which editors support best.
pub fn resource() -> Schema {
    let settings = SchemaSettings::draft07().with(|it| (it.inline_subschemas, it.meta_schema) = (true, None));
    let name = "The pipeline's name. It is part of the names of its consumer group and its trigger topics.";
    let mut metadata = Map::from_iter([("name".to_owned(), json!({"description": name, "type": "string"}))]);
    metadata.extend(METADATA.map(|name| (name.to_owned(), json!({"description": "For Kubernetes only."}))));
    json_schema!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "viewkeeper pipeline",
        "type": "object",
        "required": ["apiVersion", "kind", "metadata", "spec"],
        "additionalProperties": false,
        "patternProperties": {"^x-": {"description": "Ignored, so that it can hold YAML anchors."}},
        "properties": {
            "apiVersion": {"description": "The version of this format.", "type": "string", "enum": [API_VERSION]},
            "kind": {"description": "The kind of Kubernetes resource.", "type": "string", "enum": [KIND]},
            "metadata": {
                "description": "The pipeline's name, and what Kubernetes keeps about a resource.",
                "type": "object",
                "required": ["name"],
                "additionalProperties": false,
                "properties": metadata,
            },
            "spec": settings.into_generator().into_root_schema_for::<Spec>(),
            "status": {"description": "Written by the service in Kubernetes, and ignored in a file."},
        },
    })
}

/// `resource`, with standard keywords only, and with the rules of `validate` that help most while typing.
pub fn for_editors() -> Value {
    let mut schema = resource();
    let mut adapt = RecursiveTransform(|schema: &mut Schema| {
        let has = |name: &str| schema.get("properties").is_some_and(|all| all.get(name).is_some());
        let choices = [&["topic", "topics", "topicPattern"][..], &["one", "many"]];
        if let Some(names) = choices.into_iter().find(|names| names.iter().all(|name| has(name))) {
            schema.insert("oneOf".to_owned(), names.iter().map(|name| json!({"required": [name]})).collect());
        }
        if schema.remove("format").is_some_and(|format| format == "uint32") {
            schema.insert("minimum".to_owned(), 1.into());
            schema.insert("maximum".to_owned(), u32::MAX.into());
        }
        schema.remove("nullable");
        schema.remove("x-kubernetes-preserve-unknown-fields");
    });
    adapt.transform(&mut schema);
    schema.to_value()
}
