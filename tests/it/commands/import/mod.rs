//! `import fast-data`: the imported pipeline gives the documents that Fast Data's configuration describes.

mod joins;
mod refusals;

use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Fixture, Outcome, Record, difference, eventually_equal, read_lines, repository, run, viewkeeper};

const EXAMPLE: [&str; 4] = ["storer.yaml", "erSchema.json", "sv_shop/aggregation.json", "sv_shop/singleViewKey.json"];

/// A folder of configuration, with a pipeline and events beside it.
struct Config(TempDir);

impl Config {
    fn empty() -> Self {
        let folder = TempDir::new().unwrap();
        std::fs::create_dir(folder.path().join("config")).unwrap();
        Self(folder)
    }

    fn example() -> Self {
        let config = Self::empty();
        for name in EXAMPLE {
            config.write(name, std::fs::read(repository("examples/fast-data/config").join(name)).unwrap());
        }
        config
    }

    fn path(&self, name: &str) -> std::path::PathBuf {
        self.0.path().join("config").join(name)
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), contents).unwrap();
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    #[track_caller]
    fn replace(self, name: &str, old: &str, new: &str) -> Self {
        assert!(self.read(name).contains(old), "{name} has no {old}");
        self.write(name, self.read(name).replacen(old, new, 1));
        self
    }

    fn import(&self) -> Outcome {
        run(viewkeeper().args(["import", "fast-data"]).arg(self.path("")))
    }

    #[track_caller]
    fn preview(&self, pipeline: &str, events: &Path, view: &str) -> Value {
        let file = self.0.path().join("pipeline.yaml");
        std::fs::write(&file, pipeline).unwrap();
        let outcome = run(viewkeeper().args(["preview", "--view", view, "--events"]).arg(events).arg("-f").arg(file));
        assert_eq!(outcome.code, Some(0), "{pipeline}{}", outcome.stderr);
        without_times(outcome.documents())
    }
}

#[track_caller]
fn without_times(mut documents: Vec<Value>) -> Value {
    for document in &mut documents {
        for name in ["createdAt", "updatedAt"] {
            let time = document.as_object_mut().unwrap().shift_remove(name);
            assert!(time.is_some_and(|time| time.get("$date").is_some()), "{name} in {document}");
        }
    }
    documents.into()
}

fn shops() -> Value {
    json!([
        {
            "_id": 1, "shopId": 1, "__STATE__": "PUBLIC",
            "place": {"town": "Delft", "country": "NL"},
            "opened": {"$date": "2020-01-01T00:00:00Z"},
            "stock": [
                {"frame": "f1", "maker": "Heron", "class": "race", "repairs": [{"job": 10, "cost": 12.5}]},
                {"frame": "f2", "maker": "Otter", "class": "city", "repairs": [{"job": 13, "cost": 40.25}]},
                {"frame": "f4", "maker": null, "class": "city", "repairs": []},
            ],
        },
        {
            "_id": 2, "shopId": 2, "__STATE__": "PUBLIC",
            "place": {"town": "Gouda", "country": "NL"}, "opened": null, "stock": [],
        },
    ])
}

#[test]
fn three_levels_with_an_alias_a_constant_and_a_select() {
    let config = Config::example();
    let outcome = config.import();
    assert!(outcome.stderr.contains("TWN (not TOWN)"), "{}", outcome.stderr);
    let (pipeline, events) = (outcome.success(), repository("examples/fast-data/events.jsonl"));
    assert_eq!(difference(&shops(), &config.preview(&pipeline, &events, "sv_shop")), None);
}

#[test]
fn the_imported_pipeline_runs_and_warns_of_variables_without_their_values() {
    let mut fixture = Fixture::new("import");
    fixture.set_env("KAFKA_USE_LATEST_DEQUEUE_STRATEGY", "true");
    fixture.set_env("INVARIANT_TOPIC_MAP", "a-private-value");
    fixture.set_env("USE_UPSERT", "");
    fixture.set_pipeline(&Config::example().import().success());
    let topics = ["shops", "bikes", "makers", "repairs"].map(|name| format!("cycles.{name}.ingestion"));
    fixture.create_topics(&topics.each_ref().map(String::as_str), 2);
    let replica = fixture.start();
    fixture.send(read_lines(&repository("examples/fast-data/events.jsonl")).map(|line| {
        let event: Value = serde_json::from_str(&line).unwrap();
        let value = (!event["value"].is_null()).then(|| event["value"].to_string().into());
        Record { value, ..Record::tombstone(event["topic"].as_str().unwrap(), &event["key"]) }
    }));
    eventually_equal("sv_shop", shops(), || without_times(fixture.mongo.documents("sv_shop")));

    let warnings = replica.logged("FD_RTVU_E0103");
    let names: Vec<_> =
        warnings.iter().map(|line| line["message"].as_str().unwrap().split(' ').next().unwrap()).collect();
    assert_eq!(names, ["KAFKA_USE_LATEST_DEQUEUE_STRATEGY", "INVARIANT_TOPIC_MAP"]);
    assert!(warnings.iter().all(|line| line["level"] == "WARN") && !replica.log_text().contains("a-private-value"));
}

#[test]
fn files_are_read_as_people_save_them() {
    let expected = Config::example().import().success();
    let utf16 =
        |text: String, bytes: fn(u16) -> [u8; 2]| format!("\u{feff}{text}").encode_utf16().flat_map(bytes).collect();
    let savers: [&dyn Fn(String) -> Vec<u8>; 4] = [
        &|text| format!("\u{feff}{}", text.replace('\n', "\r\n")).into(),
        &|text| utf16(text.replace('\n', "\r\n"), u16::to_le_bytes),
        &|text| utf16(text, u16::to_be_bytes),
        &|text| if text.starts_with('{') { text.replace("  ", "\t") } else { text }.into(),
    ];
    for save in savers {
        let config = Config::example();
        EXAMPLE.iter().for_each(|name| config.write(name, save(config.read(name))));
        // As in a mounted ConfigMap.
        config.write("sv_shop/..data/aggregation.json", std::fs::read(config.path(EXAMPLE[2])).unwrap());
        assert_eq!(config.import().success(), expected);
    }
}

#[test]
fn names_formats_and_events_out_come_from_the_companions() {
    let config = Config::example()
        .replace("storer.yaml", "type: db2", "type: golden-gate")
        .replace("storer.yaml", "shops.ingestion}", "shops.ingestion}\n      prUpdate: {name: shops.pr-update}")
        .replace("storer.yaml", "primaryKeys: [CODE]", "primaryKeys: [CODE]\n    customStorageNamespace: brands")
        .replace("storer.yaml", "version: 2", "version: 2\nstorage: {configuration: {url: 'mongodb://a:hunter2@db'}}");
    let paths = json!({"paths": [{"path": ["bikes", "shops"], "identifier": {"SHOP_NO": "SHOP_NO"}}]});
    config
        .write("projectionChangesSchema.json", json!({"version": "1.0.0", "config": {"sv_store": paths}}).to_string());
    config.write(
        "kafkaProjectionUpdates.json",
        r#"{"bikes": {"updatesTopic": "bikes.out", "strategy": "__automatic__"}}"#,
    );
    config.write("sv_other/aggregation.json", config.read("sv_shop/aggregation.json"));
    let outcome = config.import();
    assert!(outcome.stderr.contains("set the MONGODB_ variables") && !format!("{outcome:?}").contains("hunter2"));
    let pipeline = outcome.success();
    for expected in [
        "format: golden-gate",
        "publish: {topic: shops.pr-update, version: v2.0.0, source: cycles}",
        "publish: {topic: bikes.out, source: cycles}",
        "one: brands",
        "- name: sv_store\n",
        "indexes: [{fields: [shopId]}]",
    ] {
        assert!(pipeline.contains(expected), "{expected} in {pipeline}");
    }
    assert_eq!(pipeline.matches("timestamps: true").count(), 2);
}
