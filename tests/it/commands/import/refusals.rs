//! What cannot be imported is listed by file and location, and a broken configuration gets an error code.

use serde_json::{Value, json};

use super::{Config, EXAMPLE};
use crate::support::{Record, repository, run, run_with_input, viewkeeper};

const STORER: &str = EXAMPLE[0];
const RELATIONS: &str = EXAMPLE[1];
const BLOCKS: &str = EXAMPLE[2];

#[test]
fn all_that_is_lost_is_listed_and_the_rest_works() {
    let config = Config::example()
        .replace(BLOCKS, "shops.OPENED", "__fromFile__[opened]")
        .replace(BLOCKS, r#""joinDependency": "b","#, r#""joinDependency": "b", "sort": {"FRAME": 1},"#)
        .replace(BLOCKS, r#""frame": "b.FRAME","#, r#""frame": "b.FRAME", "seen": "b.updatedAt","#)
        .replace(RELATIONS, r#"{"$gt": "__integer__[0]"}"#, r#"{"$mod": [2, 0]}"#)
        .replace(STORER, "castToFloat", "toEuros")
        .replace(STORER, "enableSoftDelete", "enableSoftDeletes");
    config.write("sv_shop/validator.js", "module.exports = () => true");
    let outcome = config.import();
    let pipeline = outcome.stdout.clone();
    let message = outcome.failure("FD_RTVU_E0102");
    for place in [
        "sv_shop/aggregation.json, line 12, config.SV_CONFIG.mapping.opened: opened is user JavaScript",
        "config.STOCK.sort: unknown key",
        "config.STOCK.mapping.seen: projections do not have",
        "config.REPAIRS.mapping.job: left out with repairs",
        "erSchema.json, line 17, config.bikes.outgoing.repairs.conditions.bike_paid_repairs.condition.COST.$mod:",
        "storer.yaml, line 40, projections.repairs.fieldsMapping.COST.castFunction:",
        "settings.enableSoftDeletes: unknown key; did you mean \"enableSoftDelete\"?",
        "sv_shop/validator.js: user code",
    ] {
        assert!(message.contains(place), "{place} in {message}");
    }
    assert!(pipeline.contains("# NOT CARRIED OVER:") && pipeline.contains("validator.js"));
    let documents = config.preview(&pipeline, &repository("examples/fast-data/events.jsonl"), "sv_shop");
    assert_eq!(documents[0]["stock"][0], json!({"frame": "f1", "maker": "Heron", "class": "race"}));
}

#[test]
fn without_the_storer_topics_and_keys_are_declared_guesses() {
    let config = Config::example();
    std::fs::remove_file(config.path(STORER)).unwrap();
    let outcome = config.import();
    for expected in ["topic: shops.ingestion\n      key: [SHOP_NO]", "key: [FRAME]", "key: [CODE]"] {
        assert!(outcome.stdout.contains(expected), "{expected} in {outcome:#?}");
    }
    assert_eq!(outcome.failure("FD_RTVU_E0102").matches("are guesses").count(), 4);
}

#[test]
fn a_link_tables_key_is_never_one_of_its_halves() {
    // Whether each condition has `oneToMany`: books to links, links to authors, and authors to links, if it is there.
    for (to_links, to_authors, back) in [
        (true, false, None),
        (true, true, None),
        (true, false, Some(false)),
        (true, true, Some(true)),
        (false, false, None),
        (false, false, Some(false)),
    ] {
        let edge = |many: bool, filter| json!({"conditions": {"on": {"oneToMany": many, "condition": filter}}});
        let mut relations = json!({
            "books": {"outgoing": {"links": edge(to_links, json!({"book": "isbn"}))}},
            "links": {"outgoing": {"authors": edge(to_authors, json!({"code": "author"}))}},
        });
        if let Some(many) = back {
            relations["authors"] = json!({"outgoing": {"links": edge(many, json!({"author": "code"}))}});
        }
        let root =
            json!({"type": "projection", "on": "_identifier", "identifierQueryMapping": {"isbn": "_identifier.isbn"}});
        let blocks = json!({
            "SV_CONFIG": {"dependencies": {"books": root, "LINKS": {"type": "config"}}, "mapping": {"by": "LINKS"}},
            "LINKS": {
                "joinDependency": "links",
                "dependencies": {"links": {"type": "projection", "on": "on"}},
                "mapping": {"author": "links.author"},
            },
        });
        let config = Config::empty();
        config.write("erSchema.json", json!({"version": "1.0.0", "config": relations}).to_string());
        config.write("sv/aggregation.json", json!({"version": "1.3.0", "config": blocks}).to_string());
        let outcome = config.import();
        for expected in ["links.ingestion\n      key: [FILL_IN_THE_KEY]", "books.ingestion\n      key: [isbn]"] {
            assert!(outcome.stdout.contains(expected), "{expected} in {relations}: {outcome:#?}");
        }

        // Unfinished, it stops at the first link. With the key filled in, it has both.
        let link = |author: &str| {
            let row = json!({"book": 1, "author": author}).to_string();
            Record::raw("links.ingestion", row.clone(), row).event_line()
        };
        let book = Record::raw("books.ingestion", r#"{"isbn":1}"#, r#"{"isbn":1}"#).event_line();
        let events = config.0.path().join("events.jsonl");
        std::fs::write(&events, [book, link("a"), link("b")].concat()).unwrap();
        let mut preview = viewkeeper();
        preview.args(["preview", "--view", "sv", "-f", "-", "--events"]).arg(&events);
        assert!(run_with_input(&mut preview, outcome.stdout.as_bytes()).failure("FD_RTVU_E5").contains("FILL_IN"));
        let finished = config.preview(&outcome.stdout.replace("FILL_IN_THE_KEY", "book, author"), &events, "sv");
        assert_eq!(finished[0]["by"], json!([{"author": "a"}, {"author": "b"}]));
    }
}

#[test]
fn a_broken_configuration_prints_no_pipeline() {
    for (file, old, new, expected) in [
        (BLOCKS, r#""job": "repairs.JOB""#, r#""job": "STOCK""#, "blocks contain each other: STOCK > REPAIRS > STOCK"),
        (BLOCKS, r#""REPAIRS": {"#, r#""REPAIR": {"#, "there is no block \"REPAIR\"; did you mean \"REPAIRS\"?"),
        (BLOCKS, "SV_CONFIG", "CONFIG", "`SV_CONFIG` is missing"),
        (BLOCKS, "bike_maker", "bike_makr", "did you mean \"bike_maker\"?"),
        (BLOCKS, r#""useAlias": "b""#, r#""useAlias": "c""#, "no such dependency called \"c\""),
        (BLOCKS, r#""joinDependency": "b""#, r#""joinDependency": "bikes""#, "there is no dependency \"bikes\""),
        (BLOCKS, "b.FRAME", "bike.FRAME", "there is no dependency \"bike\""),
        (BLOCKS, "__integer__[11]", "__integer__[x]", "not a whole number"),
        (BLOCKS, r#""maker": "#, r#""frame": "#, "duplicate"),
        (
            BLOCKS,
            r#""STOCK"
"#,
            "\"STOCK\",\n",
            "not valid JSON: trailing comma at line 14",
        ),
        (RELATIONS, r#"{"CODE": "MAKER_REF"}"#, "{}", "the condition is empty"),
        (STORER, "primaryKeys: [JOB]", "primaryKeys: JOB", "primaryKeys: expected a list, found text"),
        (STORER, "cycles.shops.ingestion", "'{{TOPIC}}'", "would be refused"),
    ] {
        let outcome = Config::example().replace(file, old, new).import();
        assert_eq!(outcome.stdout, "", "{new}");
        let message = outcome.failure("FD_RTVU_E0101");
        assert!(message.contains(expected), "{expected} in {message}");
    }
    Config::empty().import().failure("FD_RTVU_E0101");
    run(viewkeeper().args(["import", "fast-data"]).arg(Config::empty().path("absent"))).failure("FD_RTVU_E0001");
    let config = Config::example();
    std::fs::remove_file(config.path(RELATIONS)).unwrap();
    assert!(config.import().failure("FD_RTVU_E0101").contains("erSchema.json is missing"));
}

fn pointers(value: &Value, at: String, found: &mut Vec<String>) {
    match value {
        Value::Object(entries) => entries.iter().for_each(|(key, inner)| pointers(inner, format!("{at}/{key}"), found)),
        Value::Array(items) => {
            items.iter().enumerate().for_each(|(n, inner)| pointers(inner, format!("{at}/{n}"), found))
        }
        _ => {}
    }
    found.push(at);
}

#[test]
fn a_wrong_shape_anywhere_in_the_aggregation_is_reported() {
    let config = Config::example();
    let (whole, mut places): (Value, _) = (serde_json::from_str(&config.read(BLOCKS)).unwrap(), Vec::new());
    pointers(&whole, String::new(), &mut places);
    assert!(places.len() > 50);
    for place in places {
        let mut damaged = whole.clone();
        *damaged.pointer_mut(&place).unwrap() = json!([[7]]);
        config.write(BLOCKS, damaged.to_string());
        let outcome = config.import();
        assert!(outcome.code == Some(1) && outcome.stderr.contains("error: FD_RTVU_E010"), "{place}: {outcome:#?}");
    }
}
