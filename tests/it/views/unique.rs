//! Unique indexes: a real violation halts at the exact record, and valid data never does.

use serde_json::{Value, json};

use crate::support::{Fixture, Record, Replica, eventually_equal, now_ms};

const ON_PROJECTION: &str = "
projections: [{name: user, topic: user, key: [id], indexes: [{columns: [email], unique: true}]}]
views: [{name: users, from: user, fields: [email]}]";

const ON_VIEW: &str = "
projections: [{name: user, topic: user, key: [id]}]
views: [{name: users, from: user, fields: [email], indexes: [{fields: [email], unique: true}]}]";

fn fixture(pipeline: &str) -> Fixture {
    let fixture = Fixture::new("unique");
    fixture.set_pipeline(pipeline);
    fixture.create_topics(&["user"], 2);
    fixture
}

/// Odd and even users are in different partitions.
fn user(id: i64, email: impl Into<Value>) -> Record {
    Record::row("user", json!({"id": id, "email": email.into()})).on(id as i32 % 2)
}

#[track_caller]
fn await_users(fixture: &Fixture, replica: &Replica, expected: &[(i64, Option<&str>)]) {
    let expected: Vec<_> = expected.iter().map(|(id, email)| json!({"_id": id, "email": email})).collect();
    eventually_equal("users", expected, || {
        assert!(replica.is_running(), "valid data halted the service");
        fixture.mongo.documents("users")
    });
}

/// In crash mode, so that even a passing halt fails the test.
fn valid_data_never_halts(pipeline: &str, batch_max_records: &str) {
    let mut fixture = fixture(pipeline);
    fixture.set_env("BATCH_MAX_RECORDS", batch_max_records);
    fixture.send([user(1, "a"), user(2, "b"), user(3, "c"), user(4, Value::Null), user(5, Value::Null)]);
    let replica = fixture.start();
    await_users(&fixture, &replica, &[(1, Some("a")), (2, Some("b")), (3, Some("c")), (4, None), (5, None)]);
    replica.stop();

    // Each step is in Kafka before the service looks, which is free to read the two partitions in any order.
    let step = |records: Vec<Record>, expected: &[(i64, Option<&str>)]| {
        fixture.send(records);
        let replica = fixture.start();
        await_users(&fixture, &replica, expected);
        replica.stop();
    };
    let swap_in_a_partition = vec![user(1, "c"), user(3, "a")];
    step(swap_in_a_partition, &[(1, Some("c")), (2, Some("b")), (3, Some("a")), (4, None), (5, None)]);
    let swap_across_partitions = vec![user(1, "b"), user(2, "c")];
    step(swap_across_partitions, &[(1, Some("b")), (2, Some("c")), (3, Some("a")), (4, None), (5, None)]);
    let delete_then_insert = vec![Record::delete("user", 3).on(1), user(5, "a")];
    step(delete_then_insert, &[(1, Some("b")), (2, Some("c")), (4, None), (5, Some("a"))]);
    // The record that frees the value is far behind in its partition.
    let busy = (0..30).map(|_| user(5, "a"));
    let freed_elsewhere = busy.chain([user(1, "d"), user(4, "b")]).collect();
    step(freed_elsewhere, &[(1, Some("d")), (2, Some("c")), (4, Some("b")), (5, Some("a"))]);
}

#[test]
fn valid_data_never_halts_a_projection() {
    valid_data_never_halts(ON_PROJECTION, "2000");
}

#[test]
fn valid_data_never_halts_a_projection_one_record_at_a_time() {
    valid_data_never_halts(ON_PROJECTION, "1");
}

#[test]
fn valid_data_never_halts_a_view() {
    valid_data_never_halts(ON_VIEW, "2000");
}

#[test]
fn valid_data_never_halts_a_view_one_record_at_a_time() {
    valid_data_never_halts(ON_VIEW, "1");
}

/// The connector dies in the middle of a swap. Only its heartbeats tell that from a duplicate.
fn a_clash_waits_for_a_dead_connector(pipeline: &str, code: &str) {
    let fixture = fixture(pipeline);
    fixture.set_pipeline(&format!("sources: [{{name: db, heartbeatTopic: {}}}]{pipeline}", fixture.topic("beat")));
    fixture.create_topics(&["beat"], 1);
    let beat = || Record::raw("beat", "{}", r#"{"ts_ms":1}"#);
    fixture.send([user(1, "a"), user(2, "b"), beat()]);
    let replica = fixture.start();
    await_users(&fixture, &replica, &[(1, Some("a")), (2, Some("b"))]);
    fixture.send([user(1, "b")]);
    replica.await_log("FD_RTVU_E2019");
    fixture.send([beat(), user(1, "b"), user(2, "a")]);
    await_users(&fixture, &replica, &[(1, Some("b")), (2, Some("a"))]);

    fixture.send([user(3, "a"), beat().at(now_ms() + 60_000)]);
    replica.await_log(code);
    assert_ne!(replica.exit_code(), Some(0));
}

#[test]
fn a_clash_in_a_projection_waits_for_a_dead_connector() {
    a_clash_waits_for_a_dead_connector(ON_PROJECTION, "FD_RTVU_E4003");
}

#[test]
fn a_clash_in_a_view_waits_for_a_dead_connector() {
    a_clash_waits_for_a_dead_connector(ON_VIEW, "FD_RTVU_E6002");
}

#[test]
fn a_duplicate_row_halts_at_its_record_and_a_fix_at_the_source_heals_it() {
    let fixture = fixture(ON_PROJECTION).pausing();
    let topic = fixture.topic("user");
    fixture.send([user(2, "secret@example.com"), user(4, "b"), user(6, "secret@example.com"), user(8, "d")]);
    let replica = fixture.start();
    let halt = fixture.await_halt(&topic, "FD_RTVU_E4003");
    assert_eq!((&halt["partition"], &halt["offset"]), (&json!(0), &json!(2)));
    assert!(halt["message"].as_str().unwrap().contains("email"), "{halt}");
    assert_eq!(fixture.mongo.ids("user"), [2, 4]);
    fixture.await_committed("user", 0, 2);
    assert!(!replica.log_text().contains("secret@") && !halt.to_string().contains("secret@"));

    fixture.send([user(6, "c")]);
    let healed = [(2, Some("secret@example.com")), (4, Some("b")), (6, Some("c")), (8, Some("d"))];
    await_users(&fixture, &replica, &healed);
    assert!(fixture.audit().is_empty());
}

#[test]
fn a_duplicate_document_halts_the_view_while_its_projection_flows() {
    let fixture = fixture(ON_VIEW).pausing();
    let replica = fixture.start();
    fixture.send([user(1, "secret@example.com")]);
    fixture.await_ids("users", [1]);
    fixture.send([user(2, "secret@example.com")]);
    fixture.await_halt(&fixture.trigger_topic("users"), "FD_RTVU_E6002");
    fixture.await_stale("users", "FD_RTVU_E6002");
    fixture.send([user(3, "c")]);
    fixture.await_ids("user", 1..=3);
    assert!(!replica.log_text().contains("secret@"));

    fixture.send([user(2, "b")]);
    await_users(&fixture, &replica, &[(1, Some("secret@example.com")), (2, Some("b")), (3, Some("c"))]);
    replica.await_route("/-/check-up", 200);
}

#[test]
fn a_duplicate_that_both_a_trigger_and_a_rebuild_meet_halts_the_view() {
    let fixture = fixture(ON_VIEW).pausing();
    let replica = fixture.start();
    fixture.send([user(1, "a")]);
    fixture.await_ids("users", [1]);
    fixture.await_fresh(&["users"]);

    // The rebuild reaches user 2 while that user's trigger is still in its grace period.
    fixture.send([user(2, "a")]);
    fixture.await_ids("user", [1, 2]);
    fixture.cli(&["rebuild", "--view", "users"]).success();
    fixture.await_halt(&fixture.trigger_topic("users"), "FD_RTVU_E6002");

    fixture.send([user(2, "b")]);
    await_users(&fixture, &replica, &[(1, Some("a")), (2, Some("b"))]);
    fixture.await_fresh(&["users"]);
}

#[test]
fn an_index_that_the_stored_rows_break_is_refused_at_the_start() {
    let fixture = fixture("projections: [{name: user, topic: user, key: [id]}]");
    fixture.send([user(1, "secret@example.com"), user(2, "secret@example.com")]);
    let replica = fixture.start();
    fixture.await_ids("user", [1, 2]);
    replica.stop();

    fixture.set_pipeline(ON_PROJECTION);
    let refused = fixture.start();
    assert_eq!(refused.exit_code(), Some(1));
    refused.await_log("FD_RTVU_E4005");
    assert!(!refused.log_text().contains("secret@"));
}

/// Lists that share nothing but nulls and emptiness.
fn lists() -> Vec<Record> {
    let lists = json!([[], [], [null], [null], ["a", null], ["b", null, "b"], [null, "c"], ["d"]]);
    (1..).zip(lists.as_array().unwrap()).map(|(id, list)| user(id, list.clone())).collect()
}

fn only_values_in_arrays_clash(pipeline: &str, halted: fn(&Fixture) -> String, code: &str) {
    let fixture = fixture(pipeline).pausing();
    fixture.send(lists());
    let replica = fixture.start();
    fixture.await_ids("users", 1..=8);
    assert_eq!(fixture.mongo.document("users", 5), json!({"_id": 5, "email": ["a", null]}));
    fixture.await_fresh(&["users"]);
    fixture.cli(&["verify"]).success();
    assert!(replica.logged(code).is_empty());

    // A value clashes whichever of its holders has a null beside it.
    for (id, clash) in [(9, json!(["a"])), (10, json!(["d", null])), (11, json!([null, "c"]))] {
        fixture.send([user(id, clash)]);
        fixture.await_halt(&halted(&fixture), code);
        assert!(fixture.mongo.document("users", id).is_null());
        fixture.send([user(id, json!([null, id.to_string()]))]);
        fixture.await_ids("users", 1..=id);
        fixture.await_fresh(&["users"]);
    }
}

#[test]
fn only_values_in_a_rows_arrays_clash() {
    only_values_in_arrays_clash(ON_PROJECTION, |fixture| fixture.topic("user"), "FD_RTVU_E4003");
}

#[test]
fn only_values_in_a_documents_arrays_clash() {
    only_values_in_arrays_clash(ON_VIEW, |fixture| fixture.trigger_topic("users"), "FD_RTVU_E6002");
}

#[test]
fn an_index_over_an_embed_is_added_to_stored_documents_with_nulls_and_empty_arrays() {
    let pipeline = "
projections: [{name: user, topic: user, key: [id]}, {name: phone, topic: phone, key: [id]}]
views: [{name: users, from: user, indexes: [], embed: [{as: phones, many: phone, match: {user: id}}]}]";
    let phone = |id: i64, user: i64, area: i64, number: Option<i64>| {
        Record::row("phone", json!({"id": id, "user": user, "area": area, "number": number}))
    };
    let fixture = fixture(pipeline);
    fixture.create_topics(&["phone"], 1);
    fixture.send((1..=4).map(|id| user(id, "a")));
    // Each pair differs, though both users have both areas and both numbers.
    fixture.send([phone(1, 1, 1, Some(7)), phone(2, 1, 2, Some(8)), phone(3, 1, 1, None)]);
    fixture.send([phone(4, 2, 1, Some(8)), phone(5, 2, 2, Some(7)), phone(6, 2, 1, None)]);
    let replica = fixture.start();
    fixture.await_fresh(&["users"]);
    replica.stop();

    let with_index =
        |fields: &str| pipeline.replace("indexes: []", &format!("indexes: [{{fields: [{fields}], unique: true}}]"));
    fixture.set_pipeline(&with_index("phones.number"));
    let refused = fixture.start();
    assert_eq!(refused.exit_code(), Some(1));
    refused.await_log("FD_RTVU_E4005");

    fixture.set_pipeline(&with_index("phones.area, phones.number"));
    let _replica = fixture.start();
    fixture.send([phone(7, 3, 1, None), phone(8, 3, 3, Some(7)), user(5, "a")]);
    fixture.await_fresh(&["users"]);
    assert_eq!(fixture.mongo.document("users", 3)["phones"].as_array().unwrap().len(), 2);
    fixture.cli(&["verify"]).success();
}

#[test]
fn the_index_of_an_earlier_release_gives_way() {
    let fixture = fixture(ON_VIEW);
    let filter = bson::doc! {"email": {"$type": ["string", "array"]}};
    let index = bson::doc! {
        "name": "viewkeeper_unique:email", "key": {"email": 1}, "unique": true, "partialFilterExpression": filter,
    };
    fixture.mongo.command(bson::doc! {"createIndexes": "users", "indexes": [index]});
    fixture.send(lists());
    let _replica = fixture.start();
    fixture.await_ids("users", 1..=8);
}
