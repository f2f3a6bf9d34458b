//! Random pipelines over random changes, through `preview` and on real servers.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use serde_json::Value;

use super::draw::{self, View};
use super::shop;
use super::source::Source;
use crate::sources::postgres::Postgres;
use crate::sources::seeded;
use crate::support::{Fixture, difference, eventually};

const PREVIEW_SEEDS: u64 = 30;
/// How many seeds' views one running pipeline has.
const LIVE_SEEDS: u64 = 3;

fn seeds(usual: u64) -> Vec<u64> {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let all = || (0..number("VIEWKEEPER_SQL_SEEDS").unwrap_or(usual)).collect();
    number("VIEWKEEPER_SQL_SEED").map_or_else(all, |seed| vec![seed])
}

fn pipeline<'a>(views: impl IntoIterator<Item = &'a View>) -> String {
    format!("{}\nviews:{}", shop::PROJECTIONS, views.into_iter().map(|view| format!("\n  - {}", view.spec)).join(""))
}

/// PostgreSQL's documents for each view.
fn answers(postgres: &Postgres, views: &[View]) -> Vec<Vec<Value>> {
    let query =
        |View { name, sql, .. }: &View| format!("{sql}SELECT coalesce(jsonb_agg(document), '[]') FROM {name};\n");
    let lines = postgres.sql(&format!("SET jit = off;\n{}", views.iter().map(query).join("")));
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The first document that differs.
fn differing(expected: &[Value], found: &[Value]) -> Option<String> {
    let by_id = |documents: &[Value]| {
        let sorted = documents.iter().cloned().update(Value::sort_all_objects);
        BTreeMap::from_iter(sorted.map(|document| (document["_id"].to_string(), document)))
    };
    let counts = (expected.len() != found.len()).then(|| format!("{} documents, not {}", found.len(), expected.len()));
    let (expected, found) = (by_id(expected), by_id(found));
    let differs = |id: &String| {
        let [expected, found] = [&expected, &found].map(|all| all.get(id).unwrap_or(&Value::Null));
        Some(format!("_id {id}{}\nPostgreSQL: {expected}\nviewkeeper: {found}", difference(expected, found)?))
    };
    expected.keys().chain(found.keys()).find_map(differs).or(counts)
}

/// What a failure prints. The last of `views` is at fault, and may read the others.
fn report(seed: u64, views: &[View], fault: &str) -> String {
    let (name, sql) = (&views[views.len() - 1].name, views.iter().map(|view| &view.sql).join("\n"));
    format!("{}\n\n{sql}\nVIEWKEEPER_SQL_SEED={seed} fails in {name}: {fault}\n", pipeline(views))
}

#[test]
fn previews_of_random_pipelines_equal_postgresqls_answers() {
    let (fixture, random) = (Fixture::new("sql-preview"), &mut seeded());
    let source = Source::start(&fixture, &shop::schema(random), &shop::names(), 1);
    source.postgres.sql(&[shop::changes(random, 60), shop::truncate(random), shop::changes(random, 120)].concat());
    let (postgres, records) = source.record(&fixture);

    let (seeds, mut failed, mut filled, mut features) = (seeds(PREVIEW_SEEDS), Vec::new(), Vec::new(), BTreeSet::new());
    for &seed in &seeds {
        let views = draw::views(seed);
        for (at, (view, expected)) in views.iter().zip(answers(&postgres, &views)).enumerate() {
            fixture.set_pipeline(&pipeline(&views[..=at]));
            let outcome = fixture.preview(&view.name, records.iter().cloned());
            let fault =
                if outcome.code == Some(0) { differing(&expected, &outcome.documents()) } else { Some(outcome.stderr) };
            if let Some(fault) = fault {
                eprintln!("{}", report(seed, &views[..=at], &fault));
                failed.push(seed);
                break;
            }
            filled.push(expected.len() > 1);
            features.extend(view.features.iter().filter(|_| !expected.is_empty()).cloned());
            features.extend(expected.iter().any(|it| it["_id"].is_null()).then(|| "a null key".to_owned()));
        }
    }
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
    if seeds.len() as u64 >= PREVIEW_SEEDS {
        let missing = wanted().filter(|feature| !features.contains(feature)).collect_vec();
        assert!(missing.is_empty(), "no view with documents has {missing:?}");
        let count = filled.iter().filter(|is_filled| **is_filled).count();
        assert!(count * 3 > filled.len() * 2, "only {count} of {} views have several documents", filled.len());
    }
}

/// The features that the usual seeds must draw: each beginning, with each of its endings.
fn wanted() -> impl Iterator<Item = String> {
    const ORDERED: &[&str] = &["Integer", "Decimal", "Text", "Time", "Enum"];
    const DERIVED: &[&str] = &["a column", "a computed field", "an aggregate", "a flattened field"];
    const WANTED: &[(&[&str], &[&str])] = &[
        (&["a root at depth", "an embed at depth"], &["0", "1", "2"]),
        (&["a view grouped by", "an embed grouped by"], &["0 keys", "1 keys", "2 keys"]),
        (&["a view grouped by", "an embed grouped by", "an aggregate of", "sort with a limit on"], DERIVED),
        (&["aggregates of a hidden", "aggregates of a shown"], &["embed", "embed in an embed"]),
        (&["sum of", "avg of"], &["Integer", "Decimal"]),
        (&["min of", "max of", "countDistinct of"], ORDERED),
        (&["having of a view on", "having of an embed on"], &["a missing row", "an aggregate", "a computed field"]),
        (&["matchAny on"], &["the parent's array", "the row's array", "two arrays"]),
        (&["match on"], &["a projection's computed column", "a view's _id", "Time", "Enum"]),
        (&["omit on"], &["a view", "an embed"]),
        (&["a null"], &["key"]),
    ];
    WANTED.iter().flat_map(|(starts, ends)| starts.iter().cartesian_product(*ends).map(|(a, b)| format!("{a} {b}")))
}

#[test]
fn random_pipelines_equal_postgresqls_answers_after_replicas_are_killed() {
    seeds(LIVE_SEEDS).chunks(LIVE_SEEDS as usize).for_each(run_with_kills);
}

fn run_with_kills(seeds: &[u64]) {
    let (mut fixture, random) = (Fixture::new("sql-live"), &mut seeded());
    (0..seeds[0]).for_each(|_| *random = random.fork());
    // For the changes during a wait. How many there are depends on timing.
    let background = &mut random.fork();
    let drawn = seeds.iter().map(|&seed| (seed, draw::views(seed))).collect_vec();
    fixture.set_env("TRIGGER_TOPIC_PARTITIONS", "2");
    fixture.set_pipeline(&pipeline(drawn.iter().flat_map(|(_, views)| views)));
    let source = Source::start(&fixture, &shop::schema(random), &shop::names(), 3);
    let mut replicas = vec![fixture.start(), fixture.start()];

    // There is no second look: a view that is called up to date must be right.
    let compare = || {
        source.await_sent();
        fixture.await_fresh(&drawn.iter().flat_map(|(_, views)| views).map(|view| view.name.as_str()).collect_vec());
        for (seed, views) in &drawn {
            for (at, (view, expected)) in views.iter().zip(answers(&source.postgres, views)).enumerate() {
                if let Some(fault) = differing(&expected, &fixture.mongo.documents(&view.name)) {
                    panic!("{}", report(*seed, &views[..=at], &fault));
                }
            }
        }
    };
    compare();
    for is_replaced in [true, false] {
        fixture.await_members(2);
        let applied = || replicas[0].metrics().sum("viewkeeper_records_applied_total", &[]);
        let before = applied();
        source.postgres.sql(&[shop::changes(random, 60), shop::truncate(random), shop::changes(random, 60)].concat());
        eventually("the replica to be killed is at work", || {
            source.postgres.sql(&shop::changes(background, 5));
            applied() > before
        });
        replicas.remove(0).kill();
        replicas.extend(is_replaced.then(|| fixture.start()));
        source.postgres.sql(&shop::changes(random, 60));
        compare();
    }
    // A sole owner writes rows and documents in one transaction, which is other code.
    replicas[0].await_metric("viewkeeper_sole_owner", &[], 1.0);
    (0..20).for_each(|_| _ = source.postgres.sql(&shop::changes(random, 3)));
    compare();
    fixture.cli(&["verify"]).success();
}
