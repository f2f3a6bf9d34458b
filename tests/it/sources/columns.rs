//! Column types and their sort order, renamed and added columns, and data warnings.

use fastrand::Rng;
use serde_json::json;

use crate::support::{Fixture, Record, eventually, snapshot};

const SIZES: [&str; 4] = ["small", "medium", "large", "huge"];

/// Each value is a place in its type's order, or null.
fn parcel(id: usize, [size, at, took, weight, due]: [Option<i64>; 5], labels: &[&str]) -> Record {
    let row = json!({
        "id": id, "depot": id % 2, "size": size.map(|place| SIZES[place as usize]), "at": at.map(|place| place * 70),
        "took": took.map(|place| (place - 3) * 20 * 3_600_000_000), "due": due,
        "weight": weight.map(|place| if place == 39 { json!("NaN") } else { json!(place) }),
    });
    let columns = json!([
        {"field": "size", "type": "string", "name": "io.debezium.data.Enum", "parameters": {"allowed": labels.join(",")}},
        {"field": "at", "type": "int64", "name": "io.debezium.time.MicroTimestamp"},
        {"field": "took", "type": "int64", "name": "io.debezium.time.MicroTime"},
        {"field": "weight", "type": "double"},
    ]);
    Record::row("parcel", row).with_schema(columns)
}

#[test]
fn the_first_rows_of_a_large_group_are_those_of_the_types_order() {
    const SORTS: [&str; 13] = [
        "size",
        "-size",
        "size nulls last",
        "-size, -at",
        "size nulls last, took",
        "at",
        "-at",
        "at nulls last",
        "-took",
        "weight nulls last",
        "-weight",
        "due nulls last, -size",
        "-due nulls first",
    ];
    let embed = |(place, sort)| {
        format!("{{as: s{place}, many: parcel, match: {{depot: id}}, sort: [{sort}], limit: 3, value: id}}")
    };
    let embeds = Vec::from_iter(SORTS.iter().enumerate().map(embed)).join(", ");
    let fixture = Fixture::new("ordered");
    fixture.set_pipeline(&format!(
        "projections: [{{name: depot, topic: depot, key: [id]}}, {{name: parcel, topic: parcel, key: [id]}}]
views: [{{name: depots, from: depot, fields: [], embed: [{embeds}]}}]"
    ));
    fixture.create_topics(&["depot", "parcel"], 2);
    fixture.send([0, 1].map(|id| Record::row("depot", json!({"id": id}))));

    let expected = |rows: &[[Option<i64>; 5]], sizes: [i64; 4]| {
        let document = |depot: usize| {
            let mut document = json!({"_id": depot});
            for (place, sort) in SORTS.iter().enumerate() {
                let rank = |id: usize, term: &str| {
                    let (name, sign) = term.strip_prefix('-').map_or((term, 1), |name| (name, -1));
                    let column = ["size", "at", "took", "weight", "due"].iter().position(|it| name.starts_with(it));
                    match (rows[id][column.unwrap()], column) {
                        (Some(size), Some(0)) => sign * sizes[size as usize],
                        (Some(place), _) => sign * place,
                        (None, _) if term.ends_with("last") => 99,
                        (None, _) if term.ends_with("first") => -99,
                        (None, _) => sign * -99,
                    }
                };
                let mut ids = Vec::from_iter((depot..rows.len()).step_by(2));
                ids.sort_by_key(|id| Vec::from_iter(sort.split(", ").map(|term| rank(*id, term))));
                document[format!("s{place}")] = json!(ids[..3]);
            }
            document
        };
        json!([document(0), document(1)])
    };
    let random = &mut Rng::with_seed(7);
    // The first depot has no nulls.
    let mut values = |id: usize| {
        [4, 40, 10, 40, 9]
            .map(|end| Some(random.i64(..end).rem_euclid(end)).filter(|_| id.is_multiple_of(2) || random.u8(..10) > 0))
    };
    let mut rows = Vec::from_iter((0..400).map(&mut values));
    fixture.send(rows.iter().enumerate().map(|(id, row)| parcel(id, *row, &SIZES)));
    let replica = fixture.start();
    fixture.await_documents("depots", expected(&rows, [0, 1, 2, 3]));
    for id in [0, 1, 2, 3] {
        rows[id] = values(id);
        fixture.send([parcel(id, rows[id], &SIZES)]);
        fixture.await_fresh(&["depots"]);
        assert_eq!(json!(fixture.mongo.documents("depots")), expected(&rows, [0, 1, 2, 3]));
    }

    // MySQL can reorder an enum. One record says so, and every document follows.
    fixture.send([parcel(0, rows[0], &["huge", "small", "large", "medium"])]);
    fixture.await_documents("depots", expected(&rows, [1, 3, 2, 0]));
    assert_eq!(replica.status()["warnings"], json!([]));
    assert!(fixture.mongo.document("parcel", 2)["at"]["$date"].is_string());
}

const TICKETS: &str = "
projections: [{name: ticket, topic: ticket, key: [id], types: {closed: date}}]
views: [{name: open, from: ticket, fields: [], where: closed == null}]";

fn ticket(id: i64, column: &str, is_closed: bool) -> Record {
    Record::row("ticket", json!({"id": id, column: is_closed.then_some("2030-01-31")}))
}

#[test]
fn a_rename_halts_at_its_record_and_an_alias_mends_rows_that_have_left_the_topic() {
    let fixture = Fixture::new("rename").pausing();
    fixture.set_pipeline(TICKETS);
    fixture.create_topics(&["ticket"], 1);
    let (topic, replica) = (fixture.topic("ticket"), fixture.start());
    fixture.send([ticket(1, "closed", true), ticket(2, "closed", false)]);
    fixture.await_up_to_date("open");
    fixture.kafka.delete_records(&topic, 0, 2);

    fixture.send([ticket(3, "ended", true), ticket(4, "ended", false)]);
    let halt = fixture.await_halt(&topic, "FD_RTVU_E5030");
    assert_eq!(halt["offset"], 2);
    assert!(halt["message"].as_str().unwrap().contains("ticket.closed"), "{halt}");
    assert_eq!(fixture.mongo.ids("open"), [2]);

    replica.stop();
    fixture.set_pipeline(&TICKETS.replace("closed", "ended").replace("types", "aliases: {ended: [closed]}, types"));
    let replica = fixture.start();
    fixture.await_ids("open", [2, 4]);
    fixture.await_up_to_date("open");
    assert_eq!(fixture.mongo.ids("open"), [2, 4]);
    let row = fixture.mongo.document("ticket", 1);
    assert_eq!((&row["ended"], row.get("closed")), (&json!({"$date": "2030-01-31T00:00:00Z"}), None));
    assert_eq!(replica.status()["warnings"], json!([]));
}

#[test]
fn a_partition_that_is_behind_an_added_column_has_not_lost_it() {
    let fixture = Fixture::new("behind");
    fixture.set_pipeline(TICKETS);
    fixture.create_topics(&["ticket"], 2);
    let replica = fixture.start();
    fixture.send([ticket(1, "closed", true).on(0)]);
    fixture.await_up_to_date("open");
    fixture.send([Record::row("ticket", json!({"id": 2})).on(1), ticket(3, "closed", false).on(1)]);
    fixture.await_ids("open", [2, 3]);
    fixture.await_up_to_date("open");
    assert_eq!(replica.status()["warnings"], json!([]));
}

#[test]
fn a_clash_that_triggers_no_document_still_halts_its_view_until_a_cast_mends_it() {
    let pipeline = "
projections: [{name: shelf, topic: shelf, key: [id]}, {name: book, topic: book, key: [id]}]
views: [{name: shelves, from: shelf, embed: [{as: books, many: book, match: {shelf: id}, value: id}]}]";
    let fixture = Fixture::new("clash").pausing();
    fixture.set_pipeline(pipeline);
    fixture.create_topics(&["shelf", "book"], 1);
    let replica = fixture.start();
    fixture.send([Record::row("shelf", json!({"id": 1}))]);
    fixture.await_up_to_date("shelves");
    fixture.send([Record::row("book", json!({"id": 7, "shelf": "1"}))]);
    fixture.await_halt(&fixture.trigger_topic("shelves"), "FD_RTVU_E6005");
    fixture.await_doubt(&replica, "shelves", "FD_RTVU_E6005");

    replica.stop();
    fixture.set_pipeline(&pipeline.replace("topic: book,", "topic: book, types: {shelf: int},"));
    let _replica = fixture.start();
    fixture.await_documents("shelves", json!([{"_id": 1, "id": 1, "books": [7]}]));
    fixture.await_up_to_date("shelves");
}

#[test]
fn a_warning_is_logged_once_and_shown_until_it_is_mended() {
    const CODE: &str = "FD_RTVU_W5002";
    let fixture = Fixture::new("warned").with_items(1);
    let records = [Record::row("item", json!({"id": 1, "colour": "red"})), Record::row("item", json!({"id": 2}))];
    fixture.send(records.clone());
    let replica = fixture.start();
    assert!(replica.await_log(CODE)["message"].as_str().unwrap().contains("item.colour"));
    fixture.send([Record::row("item", json!({"id": 3}))]);
    fixture.await_up_to_date("item_view");
    assert_eq!(replica.logged(CODE).len(), 1);
    assert_eq!(replica.status()["warnings"][0]["code"], CODE);
    assert!(fixture.cli(&["status"]).stdout.contains(&format!("warning {CODE}: item.colour")));
    replica.await_metric("viewkeeper_warnings_total", &[("code", CODE)], 1.0);
    replica.await_metric("viewkeeper_warnings", &[("code", CODE)], 1.0);
    replica.await_route("/-/check-up", 200);

    let lax = fixture.preview("item_view", records);
    let strict = fixture.cli(&["preview", "--events", "events.jsonl", "--view", "item_view", "--strict"]);
    assert!(lax.stderr.contains(CODE), "{}", lax.stderr);
    assert_eq!((lax.code, strict.code, &lax.stdout), (Some(0), Some(1), &strict.stdout));

    fixture.send(snapshot(1, [1, 2, 3].map(|id| Record::row("item", json!({"id": id})))));
    eventually("the warning ends", || replica.status()["warnings"] == json!([]));
}
