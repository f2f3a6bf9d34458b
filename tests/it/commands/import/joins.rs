//! Imports each form of Fast Data condition, dependency and mapping, and checks the resulting documents.

use serde_json::{Map, Value, json};

use super::Config;
use crate::support::{Record, difference};

/// Each table's key is `id`. A row with `gone` is deleted after it is written.
fn tables() -> Value {
    json!({
        "people": [
            {"id": 1, "name": "Ada", "job": "doctor", "partner": 2, "limit": 10, "born": 1000000000050_i64,
             "home": "{\"zip\": {\"code\": 7}}", "odd name": "it's", "likes": [15, 11, 11, 14, null]},
            {"id": 2, "name": "Bo", "job": "pilot", "partner": null, "limit": null, "born": "nonsense", "home": "3"},
        ],
        "doctors": [{"id": 1, "role": "surgeon", "ward": 5}],
        "pilots": [{"id": 1, "role": "student"}, {"id": 2, "role": "captain"}],
        "wards": [{"id": 5, "floor": 3}],
        "pets": [
            {"id": 11, "owner": 1, "kind": "cat", "age": 3, "sitter": 2, "fans": [1, 2], "tag": {"zip": 7},
             "seen": "2001-09-09T01:46:40.050Z", "visits": [{"by": 1, "fee": 5}, {"by": 2, "fee": 50}]},
            {"id": 12, "owner": 1, "kind": "dog", "age": 12.5, "sitter": 1, "fans": 2, "tag": {"zip": [8, 7]},
             "visits": [{"by": 1, "fee": 50}, 3]},
            {"id": 13, "owner": 1, "kind": null, "age": "old", "fans": [], "tag": 7, "visits": {"by": 2, "fee": 50}},
            {"id": 14, "owner": 1, "kind": "cat", "age": 1, "gone": true},
            {"id": 15, "owner": 2, "kind": "eel", "age": null, "sitter": 1, "fans": [1], "visits": []},
        ],
        "toys": [{"id": 21, "pet": 11}],
    })
}

fn config(pets: Value, blocks: Value) -> Config {
    let projection = |(name, rows): (&String, &Value)| {
        let cast = |column: &str| match column {
            "born" => "castUnixTimestampToISOString",
            "home" => "castToObject",
            _ => "identity",
        };
        let field = |column: &String| (column.clone(), json!({"targetField": column, "castFunction": cast(column)}));
        let fields: Map<_, _> = rows[0].as_object().unwrap().keys().map(field).collect();
        (name.clone(), json!({"topics": {"ingestion": {"name": name}}, "primaryKeys": ["id"], "fieldsMapping": fields}))
    };
    let projections: Map<_, _> = tables().as_object().unwrap().iter().map(projection).collect();
    let edge =
        |name: &str, many: bool, filter: Value| json!({"conditions": {name: {"oneToMany": many, "condition": filter}}});
    let relations = json!({
        "people": {"outgoing": {
            "people": edge("partner", false, json!({"id": "partner"})),
            "doctors": edge("doctor", false, json!({"id": "id"})),
            "pilots": edge("pilot", false, json!({"id": "id"})),
            "pets": edge("pets", true, pets),
        }},
        "doctors": {"outgoing": {"wards": edge("ward", false, json!({"id": "ward"}))}},
        "pets": {"outgoing": {"toys": edge("toys", true, json!({"pet": "id"}))}},
    });
    let config = Config::empty();
    config.write("config.json", json!({"version": 2, "projections": projections}).to_string());
    config.write("erSchema.json", json!({"version": "1.0.0", "config": relations}).to_string());
    config.write("sv/aggregation.json", json!({"version": "1.3.0", "config": blocks}).to_string());
    config
}

/// Asserts the field `x` of the two people's documents.
#[track_caller]
fn assert_x(config: &Config, expected: Value) {
    let mut events = String::new();
    for (topic, rows) in tables().as_object().unwrap() {
        for row in rows.as_array().unwrap() {
            let key = json!({"id": row["id"]});
            // With these digits it is stored as a decimal.
            let value = row.to_string().replace("12.5", "12.50000000000000000001");
            events += &Record::raw(topic, key.to_string(), value).event_line();
            events.extend(row.get("gone").map(|_| Record::tombstone(topic, &key).event_line()));
        }
    }
    let (file, pipeline) = (config.0.path().join("events.jsonl"), config.import().success());
    std::fs::write(&file, events).unwrap();
    let documents = config.preview(&pipeline, &file, "sv");
    let actual = documents.as_array().unwrap().iter().map(|document| document["x"].clone()).collect();
    assert_eq!(difference(&expected, &actual), None, "{pipeline}");
}

fn root(mut dependencies: Value, x: Value) -> Value {
    dependencies["people"] = json!({"type": "projection", "on": "_identifier"});
    json!({"dependencies": dependencies, "mapping": {"x": x}})
}

fn on(condition: &str) -> Value {
    json!({"type": "projection", "on": condition})
}

fn partner() -> Value {
    json!({"type": "projection", "aliasOf": "people", "on": "partner"})
}

fn pets(dependency: Value, mapping: Value) -> Value {
    json!({"joinDependency": "pets", "dependencies": {"pets": dependency}, "mapping": mapping})
}

fn owned() -> Value {
    json!({"owner": "id"})
}

fn select(operator: &str, operands: Value, value: Value, default: Value) -> Value {
    json!({"_select": {"options": [{"when": {operator: operands}, "value": value}], "default": default}})
}

fn pets_on(condition: Value) -> Config {
    let root = root(json!({"PETS": {"type": "config"}}), json!("PETS"));
    config(condition, json!({"SV_CONFIG": root, "PETS": pets(on("pets"), json!({"id": "pets.id"}))}))
}

/// Asserts which pets the condition joins to each of the two people.
#[track_caller]
fn assert_pets(condition: Value, expected: [&[i32]; 2]) {
    let rows = |ids: &&[i32]| ids.iter().map(|id| json!({"id": id})).collect::<Value>();
    assert_x(&pets_on(condition), expected.iter().map(rows).collect());
}

#[test]
fn conditions_select_what_mongodb_would() {
    let cases: [(Value, [&[i32]; 2]); 10] = [
        (json!({"kind": "__constant__[cat]"}), [&[11], &[]]),
        (json!({"kind": null}), [&[13], &[]]),
        (json!({"kind": {"$ne": "__string__[cat]"}}), [&[12, 13], &[15]]),
        (json!({"kind": {"$gt": "__string__[cat]"}}), [&[12], &[15]]),
        (json!({"age": {"$gte": "__integer__[3]", "$lt": 12}}), [&[11], &[]]),
        (json!({"age": {"$lte": "limit"}}), [&[11], &[]]),
        (json!({"age": {"$not": {"$gt": 5}}}), [&[11, 13], &[15]]),
        (json!({"kind": {"$nin": ["__string__[cat]", null]}}), [&[12], &[15]]),
        (json!({"$or": [{"age": "limit"}, {"kind": {"$in": ["__string__[dog]"]}}]}), [&[12], &[]]),
        (json!({"$and": [{"age": {"$gt": 1}}, {"$nor": [{"id": "__integer__[11]"}]}]}), [&[12], &[]]),
    ];
    for (mut condition, expected) in cases {
        condition["owner"] = json!({"$eq": "id"});
        assert_pets(condition, expected);
    }
}

#[test]
fn joins_go_through_arrays() {
    assert_pets(json!({"id": {"$in": "likes"}}), [&[11, 15], &[]]);
    assert_pets(json!({"id": {"$in": "likes"}, "owner": "id"}), [&[11], &[]]);
    assert_pets(json!({"fans": "id"}), [&[11, 15], &[11, 12]]);
    assert_pets(json!({"fans": {"$elemMatch": {"$eq": "id"}}}), [&[11, 15], &[11]]);
    assert_pets(json!({"visits": {"$elemMatch": {"by": "id", "fee": {"$gt": 10}}}}), [&[12], &[11]]);
    // Without `$elemMatch`, each test may hold for a different item.
    assert_pets(json!({"visits.by": "id", "visits.fee": {"$gt": 10}}), [&[11, 12], &[11, 13]]);
}

#[test]
fn a_test_on_an_array_holds_for_any_item() {
    assert_pets(json!({"owner": "id", "fans": 2}), [&[11, 12], &[]]);
    assert_pets(json!({"owner": "id", "fans": {"$ne": 2}}), [&[13], &[15]]);
    assert_pets(json!({"owner": "id", "fans": {"$lt": 2}}), [&[11], &[15]]);
    assert_pets(json!({"owner": "id", "fans": {"$nin": "likes"}}), [&[11, 12, 13], &[15]]);
    assert_pets(json!({"owner": "id", "tag.zip": null}), [&[13], &[15]]);
}

#[test]
fn joins_use_computed_columns() {
    assert_pets(json!({"tag.zip": "home.zip.code"}), [&[11, 12], &[]]);
    assert_pets(json!({"seen": "born"}), [&[11], &[]]);
    assert_pets(json!({"kind": "__string__[cat]"}), [&[11], &[11]]);
    assert_pets(json!({"id": {"$in": [12, "__integer__[15]"]}}), [&[12, 15], &[12, 15]]);
    assert_pets(json!({"$or": [{"owner": "id"}, {"sitter": "id"}]}), [&[11, 12, 13, 15], &[11, 15]]);
    assert_pets(json!({"$or": [{"sitter": "id", "age": 3}, {"sitter": 1}]}), [&[12, 15], &[11, 12, 15]]);
    assert_pets(json!({"sitter": {"$in": ["id", "partner"]}}), [&[11, 12, 15], &[11]]);
}

#[test]
fn a_condition_that_no_join_covers_is_left_out() {
    for (condition, advice) in [
        (json!({"age": {"$lt": "limit"}}), "a join needs an equality"),
        (json!({"kind": {"$in": ["job", null]}}), "a join needs an equality"),
        (json!({"$nor": [{"owner": "id"}]}), "a join needs an equality"),
        (json!({"$or": [{"owner": "id"}, {"age": {"$gt": 1}}]}), "an embed for each branch"),
        (json!({"$or": [{"owner": "id"}, {"kind": "job"}]}), "an embed for each branch"),
        (json!({"fans.0": "id"}), "a `computed` column"),
    ] {
        let outcome = pets_on(condition).import();
        assert!(!outcome.stdout.contains("many:"), "{}", outcome.stdout);
        assert!(outcome.failure("FD_RTVU_E0102").contains(advice), "{advice}");
    }
}

#[test]
fn the_root_may_accept_states_that_no_row_has() {
    let with = |states: Value| {
        let mut root = root(json!({}), json!("people.name"));
        root["dependencies"]["people"]["onStates"] = states;
        config(owned(), json!({"SV_CONFIG": root}))
    };
    assert_x(&with(json!(["PUBLIC", "DRAFT"])), json!(["Ada", "Bo"]));
    for states in [json!(["PUBLIC", "DELETED"]), json!(["DRAFT"])] {
        assert!(with(states).import().failure("FD_RTVU_E0102").contains("each live row"));
    }
}

#[test]
fn a_view_reads_another_view() {
    let aggregation = |root: &str, mapping: Value| {
        let block = json!({"dependencies": {root: on("_identifier")}, "mapping": mapping});
        json!({"config": {"SV_CONFIG": block}}).to_string()
    };
    let with = |card: Value| {
        let x = json!({"kind": "pets.about.kind", "state": "pets.__STATE__"});
        let cards = pets(json!({"type": "projection", "aliasOf": "sv_card", "on": "cards"}), x);
        let root = root(json!({"P": {"type": "config"}}), json!("P"));
        let edge = r#""outgoing":{"sv_card":{"conditions":{"cards":{"oneToMany":true,"condition":{"of":"id"}}}},"#;
        let config = config(owned(), json!({"SV_CONFIG": root, "P": cards}));
        config.write("sv_card/aggregation.json", aggregation("pets", card));
        config.replace("erSchema.json", r#""outgoing":{"#, edge)
    };
    let mut card = json!({"of": "pets.owner", "about": {"kind": "pets.kind"}});
    let shown = |kind: Value| json!({"kind": kind, "state": "PUBLIC"});
    let expected = json!([[shown("cat".into()), shown("dog".into()), shown(Value::Null)], [shown("eel".into())]]);
    assert_x(&with(card.clone()), expected);
    card["__STATE__"] = "pets.kind".into();
    assert!(with(card).import().failure("FD_RTVU_E0102").contains("the states of a view's documents"));

    let config = config(owned(), json!({}));
    config.write("sv/aggregation.json", aggregation("sv_person", json!({"x": "sv_person.called"})));
    config.write("sv_person/aggregation.json", aggregation("people", json!({"called": "people.name"})));
    assert_x(&config, json!(["Ada", "Bo"]));
}

#[test]
fn states_choose_deleted_rows() {
    let dependency = json!({"type": "projection", "on": "pets", "onStates": ["DELETED"]});
    let block = pets(dependency, json!({"kind": "pets.kind", "state": "pets.__STATE__", "of": "people.__STATE__"}));
    let config = config(owned(), json!({"SV_CONFIG": root(json!({"P": {"type": "config"}}), json!("P")), "P": block}));
    assert_x(&config, json!([[{"kind": "cat", "state": "DELETED", "of": "PUBLIC"}], []]));
}

#[test]
fn a_select_chooses_a_dependency_and_others_follow_it() {
    let body = |alias: &str, on: &str| json!({"aliasOf": alias, "on": on});
    let is_doctor = json!(["people.job", "__string__[doctor]"]);
    let mut job = select("==", is_doctor, body("doctors", "doctor"), body("pilots", "pilot"));
    job["type"] = "projection".into();
    let x = json!({"role": "JOB.role", "ward": "JOB.ward", "floor": "wards.floor"});
    let mut root = root(json!({"wards": on("ward"), "JOB": job}), x);
    root["dependencyOrder"] = json!(["people", "JOB", "wards"]);
    let expected =
        json!([{"role": "surgeon", "ward": 5, "floor": 3}, {"role": "captain", "ward": null, "floor": null}]);
    assert_x(&config(owned(), json!({"SV_CONFIG": root})), expected);
}

#[test]
fn an_array_may_start_from_an_alias_or_be_chosen() {
    let theirs = pets(json!({"type": "projection", "on": "pets", "useAlias": "partner"}), json!({"id": "pets.id"}));
    let chosen = select("==", json!(["partner.name", null]), json!("OWN"), json!({"who": "partner.name"}));
    let dependencies = json!({"partner": partner(), "THEIRS": {"type": "config"}, "OWN": {"type": "config"}});
    let root = root(dependencies, json!({"theirs": "THEIRS", "own": "OWN", "chosen": chosen}));
    let own = pets(on("pets"), json!({"id": "pets.id"}));
    let expected = json!([
        {"theirs": [{"id": 15}], "own": [{"id": 11}, {"id": 12}, {"id": 13}], "chosen": {"who": "Bo"}},
        {"theirs": [], "own": [{"id": 15}], "chosen": [{"id": 15}]},
    ]);
    assert_x(&config(owned(), json!({"SV_CONFIG": root, "THEIRS": theirs, "OWN": own})), expected);
}

#[test]
fn an_inner_block_sees_every_outer_dependency() {
    let mapping =
        json!({"kind": "pets.kind", "owner": "people.name", "partner": "partner.name", "role": "pilots.role"});
    let toys = json!({"joinDependency": "toys", "dependencies": {"toys": on("toys"), "pilots": on("pilot")}, "mapping": mapping});
    let mut pets = pets(on("pets"), json!({"toys": "TOYS"}));
    pets["dependencies"]["TOYS"] = json!({"type": "config"});
    let root = root(json!({"partner": partner(), "PETS": {"type": "config"}}), json!("PETS"));
    let toy = json!({"kind": "cat", "owner": "Ada", "partner": "Bo", "role": "student"});
    let expected = json!([[{"toys": [toy]}, {"toys": []}, {"toys": []}], [{"toys": []}]]);
    assert_x(&config(owned(), json!({"SV_CONFIG": root, "PETS": pets, "TOYS": toys})), expected);
}

#[test]
fn mappings_of_every_form() {
    let x = json!({
        "name": "people.name", "again": "people.name", "odd": "people.odd name", "born": "people.born",
        "zip": "people.home.zip.code", "yes": "__boolean__[true]", "seven": "__integer__[7]", "none": {},
        "quoted": select(">", json!(["people.limit", "__integer__[5]"]), json!("__string__[a'\"\\\n]"), Value::Null),
        "part": "PART", "same": "pilots.role",
    });
    let part = json!({"dependencies": {"doctors": on("doctor")}, "mapping": {"role": "doctors.role"}});
    let root = root(json!({"PART": {"type": "config"}}), x);
    let mut blocks = json!({"SV_CONFIG": root, "PART": part});
    blocks["SV_CONFIG"]["dependencies"]["pilots"] = on("_identifier");
    let expected = json!([
        {"name": "Ada", "again": "Ada", "odd": "it's", "born": "2001-09-09T01:46:40.050Z", "zip": 7, "yes": true,
         "seven": 7, "none": {}, "quoted": "a'\"\\\n", "part": {"role": "surgeon"}, "same": "student"},
        {"name": "Bo", "again": "Bo", "odd": null, "born": null, "zip": null, "yes": true,
         "seven": 7, "none": {}, "quoted": null, "part": {"role": null}, "same": "captain"},
    ]);
    assert_x(&config(owned(), blocks), expected);
}

#[test]
fn blocks_that_double_at_each_step_are_refused() {
    let mut blocks = json!({"SV_CONFIG": root(json!({"B0": {"type": "config"}}), json!("B0")), "B14": {"mapping": {}}});
    for depth in 0..14 {
        let next = format!("B{}", depth + 1);
        let mapping = json!({"a": next, "b": next, "c": next, "d": next});
        blocks[format!("B{depth}")] = json!({"dependencies": {next: {"type": "config"}}, "mapping": mapping});
    }
    assert!(config(owned(), blocks).import().failure("FD_RTVU_E0101").contains("far more than one view can hold"));
}
