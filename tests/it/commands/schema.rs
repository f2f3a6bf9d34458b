//! `schema` prints a JSON Schema that an independent validator accepts, and that agrees with `check`.

use serde_json::{Value, json};

use crate::support::{code_blocks, files_below, repository, run, viewkeeper};

fn validator() -> impl Fn(&Value) -> Result<(), String> {
    let (mut schemas, mut compiler) = (boon::Schemas::new(), boon::Compiler::new());
    compiler.add_resource("urn:pipeline", run(viewkeeper().arg("schema")).json()).unwrap();
    let schema = compiler.compile("urn:pipeline", &mut schemas).unwrap();
    move |pipeline| schemas.validate(pipeline, schema).map_err(|error| format!("{error:#}"))
}

fn read(path: &std::path::Path) -> String {
    std::fs::read_to_string(path).unwrap()
}

/// The manual shows whole pipelines, and parts of a spec.
fn as_pipeline(yaml: &str) -> Option<Value> {
    let mut found: Value = serde_saphyr::from_str(yaml).ok()?;
    if found["kind"] == "Pipeline" {
        return Some(found);
    }
    if found[0].get("from").is_some() {
        found = json!({"views": found});
    }
    let is_spec = found["projections"].is_array() || found["views"].is_array();
    let spec = found.as_object_mut().filter(|_| is_spec)?;
    spec.entry("projections").or_insert(json!([]));
    Some(json!({"apiVersion": "viewkeeper.dev/v1alpha1", "kind": "Pipeline", "metadata": {"name": "p"}, "spec": spec}))
}

#[test]
fn every_pipeline_in_the_examples_and_the_manual_is_valid() {
    let pages = files_below(&repository("docs"), "md").into_iter().chain([repository("README.md")]);
    let blocks = pages.flat_map(|page| code_blocks(&read(&page), "yaml"));
    let texts = files_below(&repository("examples"), "yaml").into_iter().map(|file| read(&file)).chain(blocks);
    let (pipelines, validate) = (Vec::from_iter(texts.filter_map(|text| as_pipeline(&text))), validator());
    assert!(pipelines.len() >= 15, "{}", pipelines.len());
    pipelines.iter().for_each(|pipeline| assert_eq!(validate(pipeline), Ok(()), "{pipeline}"));
}

#[test]
fn a_mistake_at_any_level_is_rejected() {
    let (shop, validate) = (read(&repository("examples/shop/pipeline.yaml")), validator());
    let with = |old, new| validate(&serde_saphyr::from_str(&shop.replacen(old, new, 1)).unwrap());
    for (old, new) in [
        ("spec:", "specs: {}\nspec:"),
        ("kind: Pipeline", "kind: pipeline"),
        ("  name: shop", "  name: shop\n  nmae: shop"),
        ("  views:", "  view:"),
        ("key: [id]", "key: [id], omitt: [a]"),
        ("key: [id]", "key: id"),
        ("key: [id]", "key: [id], format: debezum"),
        ("key: [id]", "key: [id], keyEncoding: proto"),
        ("key: [id]", "key: [id], topics: [a]"),
        ("key: [id]", "key: [id], publish: {topic: a, keyOnly: true}"),
        ("topic: shop.public.customer, ", ""),
        ("price: decimal", "price: decimel"),
        ("fields: [name, city]", "feilds: [name, city]"),
        ("fields: [name, city]", "group: {bye: [city]}"),
        ("match:", "mach:"),
        ("many: orders", "many: orders\n          one: orders"),
        ("sort: [-id]", "limit: 0"),
    ] {
        assert!(with(old, new).is_err(), "{new}");
    }
    assert_eq!(with("spec:", "x-anchors: [1]\nstatus: {a: 1}\nspec:"), Ok(()));
    assert_eq!(with("fields: [name, city]", "constants: {a: null, b: {c: [1]}}"), Ok(()));
}

#[test]
fn every_field_has_a_description_and_every_object_is_closed() {
    fn fields(schema: &Value) -> usize {
        let inner = schema["anyOf"].as_array().into_iter().flatten().chain(schema.get("items"));
        let own = schema["properties"].as_object().into_iter().flatten().map(|(name, field)| {
            assert!(field["description"].is_string() && schema["additionalProperties"] == false, "{name}");
            1 + fields(field)
        });
        own.chain(inner.map(fields)).sum()
    }
    assert!(fields(&run(viewkeeper().arg("schema")).json()) > 80);
}
