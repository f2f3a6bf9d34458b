//! The shapes that `init` drafts: a chosen root, link tables, unbounded children and partitioned tables.

use serde_json::{Value, json};

use crate::support::{Outcome, run_with_input, viewkeeper};

/// A Debezium record. The key is `id`, or else the row's first two columns.
fn event(op: &str, table: &str, row: Value) -> String {
    let columns = row.as_object().unwrap().clone().into_iter().take(if row.get("id").is_some() { 1 } else { 2 });
    let value = json!({"op": op, "after": row, "source": {"connector": "postgresql", "table": table}});
    format!("{}\n", json!({"topic": format!("db.public.{table}"), "key": Value::from_iter(columns), "value": value}))
}

fn init(events: &str, roots: &[&str]) -> Outcome {
    let roots = roots.iter().flat_map(|root| ["--root", root]);
    run_with_input(viewkeeper().args(["init", "--events", "-"]).args(roots), events.as_bytes())
}

fn spec(draft: &str) -> Value {
    serde_saphyr::from_str::<Value>(draft).unwrap()["spec"].take()
}

fn preview(draft: &str, events: &str, name: &str) -> Vec<Value> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, draft).unwrap();
    let mut command = viewkeeper();
    command.args(["preview", "--strict", "--events", "-", "--view", name, "-f"]).arg(file.path());
    run_with_input(&mut command, events.as_bytes()).documents()
}

fn each(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

fn blog() -> String {
    // The lowest ids are the latest.
    let comment =
        |id: i64| json!({"id": id, "article_id": 1, "user_id": 1, "created_at": format!("2030-01-{:02}", 20 - id)});
    let rows = [
        ("users", json!({"id": 1, "name": "Ada"})),
        ("user_address", json!({"id": 1, "user_id": 1, "created_at": "2030-01-01"})),
        ("article", json!({"id": 1, "title": "Tea", "comment_count": 0})),
        ("tag", json!({"id": 7, "label": "drinks"})),
        ("article_tag", json!({"article_id": 1, "tag_id": 7, "created_at": "2030-01-01"})),
        ("vote", json!({"article_id": 1, "user_id": 1, "stars": 5})),
        ("setting", json!({"id": 1, "text": "a"})),
    ];
    rows.into_iter()
        .chain((1..=12).map(|id| ("comment", comment(id))))
        .map(|(table, row)| event("r", table, row))
        .collect()
}

#[test]
fn a_root_gets_its_links_and_a_count_and_the_latest_of_what_piles_up() {
    let events = blog();
    let draft = init(&events, &["Articles", "public.tag"]).success();
    assert_eq!(each(&spec(&draft)["views"], "name"), json!(["article_view", "tag_view"]));
    assert_eq!(
        each(&spec(&draft)["projections"], "name"),
        json!(["article", "article_tag", "comment", "tag", "users", "vote"])
    );

    let article = preview(&draft, &events, "article_view").remove(0);
    assert_eq!(article["tags"], json!([{"id": 7, "label": "drinks"}]));
    assert_eq!(json!([article["comment_count"], article["comment_count_total"]]), json!([0, 12]));
    assert_eq!(each(&article["latest_comments"], "id"), Value::from_iter(1..=10));
    assert_eq!(
        article["votes"],
        json!([{"article_id": 1, "user_id": 1, "stars": 5, "user": {"id": 1, "name": "Ada"}}])
    );
    let tag = preview(&draft, &events, "tag_view").remove(0);
    assert_eq!(json!([tag["article_count"], each(&tag["latest_articles"], "title")]), json!([1, ["Tea"]]));

    let guessed = spec(&init(&events, &[]).success());
    assert_eq!(each(&guessed["views"], "name"), json!(["article_view", "users_view"]));
    let paths = json!(["all_comments", "latest_comments", "latest_comments.article", "addresses"]);
    assert_eq!(each(&guessed["views"][1]["embed"], "as"), paths);
}

#[test]
fn a_link_table_may_have_any_times_and_a_second_way_to_its_rows_is_named_for_its_column() {
    for times in
        [json!({}), json!({"joined_at": "2030-01-01T00:00:00Z"}), json!({"from": "2030-01-01", "left_at": null})]
    {
        let mut member = json!({"team_id": 3, "person_id": 1});
        member.as_object_mut().unwrap().extend(times.as_object().unwrap().clone());
        let rows = [
            ("people", json!({"id": 1, "name": "Ada"})),
            ("people", json!({"id": 2, "name": "Bo"})),
            ("teams", json!({"id": 3, "name": "Red", "lead_person_id": 2})),
            ("teams", json!({"id": 4, "name": "Blue", "lead_person_id": 1})),
            ("team_members", member),
        ];
        let events = rows.map(|(table, row)| event("r", table, row)).concat();
        for roots in [&[][..], &["people", "teams"]] {
            let draft = init(&events, roots).success();
            assert_eq!(each(&spec(&draft)["views"], "name"), json!(["people_view", "teams_view"]), "{times}");
            let (ada, red) = (&preview(&draft, &events, "people_view")[0], &preview(&draft, &events, "teams_view")[0]);
            assert_eq!(
                [each(&ada["teams"], "name"), each(&ada["teams_as_lead"], "name")],
                [json!(["Red"]), json!(["Blue"])]
            );
            assert_eq!(json!([red["lead_person"]["name"], each(&red["people"], "name")]), json!(["Bo", ["Ada"]]));
        }
    }
}

#[test]
fn a_root_must_name_one_table() {
    assert!(init(&blog(), &["artcle"]).failure("FD_RTVU_E0006").contains("did you mean \"article\"?"));
    let twice = blog() + &blog().replace("db.public.", "db.old.");
    assert!(init(&twice, &["tag"]).failure("FD_RTVU_E0006").contains("old_tag or public_tag"));
    assert!(init(&blog(), &["setting"]).stderr.contains("has no embeds"));
}

#[test]
fn a_partitioned_table_is_read_where_its_changes_go() {
    let row = |op, table, id: i64| event(op, table, json!({"id": id, "customer_id": 1, "amount": op}));
    let snapshot = |parts: [&'static str; 2]| {
        [("sale", 1), ("sale", 2), (parts[0], 1), (parts[1], 2)].map(|(it, id)| row("r", it, id))
    };
    let (by_month, by_zone) =
        (snapshot(["sale_p2030_01", "sale_p2030_02"]).concat(), snapshot(["sale_east", "sale_west"]).concat());
    let pattern = json!("db[.]public[.]sale_(default|p[0-9]+_[0-9]+)");
    let (parent, zones) = (json!("db.public.sale"), json!(["db.public.sale_east", "db.public.sale_west"]));
    let in_partition = by_month.clone() + &row("u", "sale_p2030_02", 2);
    // The change is beyond the sample.
    let long = |table| String::from_iter((3..1003).map(|id| row("r", table, id)));
    let in_parent = [by_month.clone(), long("sale"), long("sale_p2030_02"), row("u", "sale", 2)].concat();
    for (events, topics, note) in [
        (in_partition.clone(), json!([pattern]), "db.public.sale is left out"),
        (in_parent, json!([parent]), "db.public.sale, which has the changes"),
        (by_month.clone(), json!([pattern]), "no change has been sent yet"),
        (by_zone + &row("u", "sale_east", 1), json!([zones]), "db.public.sale is left out"),
        (in_partition.clone() + &row("r", "sale_p2030", 1), json!([pattern]), "db.public.sale_p2030 is left out"),
        (in_partition.clone() + &row("u", "sale", 1), json!([parent, pattern]), "do not show that either is a copy"),
        (row("r", "sale", 3) + &in_partition, json!([parent, pattern]), "do not show that either is a copy"),
        (
            row("c", "sale_1", 1) + &row("c", "sale_2", 1),
            json!(["db.public.sale_1", "db.public.sale_2"]),
            "keys are the same",
        ),
        (
            row("c", "sale", 1) + &row("r", "sale_2020", 2),
            json!([parent, "db.public.sale_2020"]),
            "has the same columns",
        ),
    ] {
        let outcome = init(&events, &[]);
        assert!(outcome.stderr.contains(note), "{note}: {outcome:#?}");
        let read = |it: &Value| ["topic", "topics", "topicPattern"].iter().find_map(|name| it.get(name)).cloned();
        let projections = spec(&outcome.success())["projections"].take();
        assert_eq!(Value::from_iter(projections.as_array().unwrap().iter().map(read)), topics, "{note}");
    }

    let events = in_partition + &event("r", "customer", json!({"id": 1}));
    let draft = init(&events, &["customer"]).success();
    let customer = preview(&draft, &(events + &row("c", "sale_p2031_01", 3)), "customer_view").remove(0);
    assert_eq!(json!([customer["sale_count"], each(&customer["latest_sales"], "amount")]), json!([3, ["c", "u", "r"]]));
}
