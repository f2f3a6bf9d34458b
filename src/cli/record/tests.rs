//! Tests of `record` on the in-memory Kafka: which topics it reads, and that no hidden value is printed.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{Choice, write};
use crate::base::error::{BAD_REQUEST, CANNOT_HIDE, Error, RECORDING_INCOMPLETE};
use crate::base::value::relaxed;
use crate::cli::{events, preview};
use crate::decode::Decoder;
use crate::decode::registry::{FetchedSchema, SchemaId};
use crate::kafka::memory::MemoryBroker;
use crate::kafka::{Message, Partition};
use crate::pipeline::Pipeline;

struct Recording {
    pipeline: Pipeline,
    decoder: Decoder,
    lines: Vec<Value>,
    notes: String,
    error: Option<Error>,
}

fn message(key: Value, value: Value) -> Message {
    let bytes = |json: Value| json.as_str().map_or(json.to_string(), str::to_owned).into_bytes();
    Message { key: Some(bytes(key)), value: Some(bytes(value)), headers: Vec::new() }
}

fn create(row: Value) -> Message {
    message(json!({"id": row["id"]}), json!({"op": "c", "after": row, "source": {"connector": "postgresql"}}))
}

fn names(all: &[&str]) -> Vec<String> {
    all.iter().map(|name| name.to_string()).collect()
}

async fn record_with(decoder: Decoder, spec: &str, choice: Choice, records: Vec<(&str, Message)>) -> Recording {
    let text =
        format!("{{apiVersion: viewkeeper.dev/v1alpha1, kind: Pipeline, metadata: {{name: p}}, spec: {{{spec}}}}}");
    let (pipeline, broker) = (crate::pipeline::parse(&text).unwrap(), MemoryBroker::default());
    for (topic, message) in records {
        broker.0.lock().create_topic(topic, 1);
        broker.0.lock().append(&Partition::new(topic, 0), 5, message);
    }
    let (mut lines, mut notes) = (Vec::new(), Vec::new());
    let output = |line| {
        lines.push(line);
        Ok(())
    };
    let outcome = write((&broker, "p"), &pipeline, decoder.clone(), &choice, output, &mut notes).await;
    Recording { pipeline, decoder, lines, notes: notes.join("\n"), error: outcome.err().map(|it| it.into_error()) }
}

/// Records the topic `a`, whose projection has these settings.
async fn record(settings: &str, choice: Choice, messages: impl IntoIterator<Item = Message>) -> Recording {
    let spec = format!("projections: [{{name: a, topic: a, key: [id], {settings}}}]");
    record_with(Decoder::default(), &spec, choice, messages.into_iter().map(|it| ("a", it)).collect()).await
}

impl Recording {
    /// Whether the text is in the output, also inside base64.
    fn shows(&self, text: &str) -> bool {
        let values = self.lines.iter().flat_map(|line| line.as_object().unwrap().values());
        let decoded = values.filter_map(|value| BASE64_STANDARD.decode(value.as_str()?).ok()).flatten();
        format!(
            "{:?} {} {:?} {}",
            self.lines,
            self.notes,
            self.error,
            String::from_utf8_lossy(&Vec::from_iter(decoded))
        )
        .contains(text)
    }

    /// What `preview` makes of the recording, which must be whole and must not show "hush".
    async fn documents(self, name: &str) -> Value {
        assert_eq!(self.error, None);
        assert!(!self.shows("hush"), "{:?}", self.lines);
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, json!(self.lines).to_string()).unwrap();
        let (pipeline, records) = events::replay(self.pipeline.into(), file.path(), &self.decoder).unwrap();
        let built = preview::build(pipeline, self.decoder, records, &[name.to_owned()]).await.unwrap();
        assert_eq!(built.warnings, []);
        let shown = |raw: &bson::RawDocumentBuf| {
            let fields = bson::Document::try_from(raw.clone()).unwrap().into_iter();
            relaxed(bson::Bson::Document(fields.filter(|(name, _)| !name.starts_with('_')).collect()))
        };
        built.collections[0].iter().map(shown).collect()
    }
}

#[tokio::test]
async fn an_unstored_column_is_in_no_value_key_or_header() {
    let row = json!({"id": 1, "name": "Ada", "pin": "hush"});
    let wide = json!({"id": 1, "pin": "hush"});
    let envelope = json!({"op": "u", "before": row, "after": row, "source": {"query": "set pin = 'hush'"}});
    let flat = json!({"id": 1, "name": "Ada", "pin": "hush", "__deleted": "false"});
    let headers =
        vec![("copy".to_owned(), b"hush".to_vec()), ("__debezium.oldkey".to_owned(), wide.to_string().into())];
    for hiding in ["omit: [pin]", "columns: [id, name]", "omit: [code], aliases: {code: [pin]}"] {
        for (format, key, value) in [
            ("debezium", wide.clone(), envelope.clone()),
            ("debezium", json!({"schema": null, "payload": wide}), json!({"schema": null, "payload": envelope})),
            ("debezium", json!("Struct{id=1,pin=hush}"), envelope.clone()),
            ("golden-gate", json!("1_hush"), json!({"op_type": "I", "after": row})),
            ("debezium-flat", wide.clone(), flat.clone()),
            ("basic", json!(1), row.clone()),
        ] {
            let message = Message { headers: headers.clone(), ..message(key, value) };
            let recording = record(&format!("format: {format}, {hiding}"), Choice::default(), [message]).await;
            assert!(recording.notes.contains("the recording has no values"), "{format}: {:?}", recording.error);
            assert_eq!(recording.documents("a").await, json!([{"id": 1, "name": "Ada"}]), "{format}, {hiding}");
        }
    }
    let added = message(json!({"id": 1}), json!({"id": 1, "pin": 1, "__op": "u", "__before_pin": "hush"}));
    assert!(!record("format: debezium-flat, omit: [pin]", Choice::default(), [added]).await.shows("hush"));
    let document =
        message(json!({"id": "1"}), json!({"op": "c", "after": r#"{"_id": 1, "age": 2, "pin": {"a": "hush"}}"#}));
    let spec = "projections: [{name: a, topic: a, key: [_id], columns: [_id, age]}]";
    let recording = record_with(Decoder::default(), spec, Choice::default(), vec![("a", document)]).await;
    assert_eq!(recording.documents("a").await, json!([{"age": 2}]));
}

#[tokio::test]
async fn masked_columns_still_join_and_differ_between_recordings() {
    let spec = "projections: [
        {name: a, topic: a, key: [id], types: {born: date, card: json}, omit: [born, card],
         computed: {mail: sha256(mail.lower()), known: born != null, has_card: card != null}},
        {name: b, topic: b, key: [id], computed: {mail: sha256(mail.lower())}}],
        views: [{name: v, from: a, fields: [known], embed: [{as: b, many: b, match: {mail: mail}, value: id}]}]";
    let recorded = || {
        let person =
            |id, mail| ("a", create(json!({"id": id, "mail": mail, "born": "1901-02-03", "card": "[\"hush\"]"})));
        let ticket = ("b", create(json!({"id": 7, "mail": "Ann@hush.io"})));
        record_with(
            Decoder::default(),
            spec,
            Choice::default(),
            vec![person(1, "ann@hush.io"), person(2, "hush"), ticket],
        )
    };
    let (first, second) = (recorded().await, recorded().await);
    assert!(first.lines != second.lines && !first.shows("1901"));
    assert!(first.notes.contains("for a.born, a.card, a.mail, the recording has made-up values"), "{}", first.notes);
    assert_eq!(first.documents("v").await, json!([{"b": [7], "known": true}, {"b": [], "known": true}]));
}

#[tokio::test]
async fn what_a_view_omits_or_masks_is_hidden_unless_it_joins_a_key() {
    let spec = "projections: [{name: a, topic: a, key: [id]}, {name: b, topic: b, key: [id]}], views: [
        {name: u, from: a, rename: {phone: tel}, computed: {mail: sha256(mail)}},
        {name: v, from: u, omit: [tel, mail, b.cost], embed: [{as: b, many: b, match: {a_id: id}, omit: [a_id]}]},
        {name: w, from: a, fields: [], embed: [{as: b, many: b, match: {sender: mail}, value: id}]}]";
    let a = create(json!({"id": 1, "name": "Ada", "phone": "hush", "mail": "hush"}));
    let records = vec![("a", a), ("b", create(json!({"id": 7, "a_id": 1, "cost": "hush", "sender": "hush"})))];
    let recorded = || record_with(Decoder::default(), spec, Choice::default(), records.clone());
    assert!(recorded().await.notes.contains("omits or masks b.a_id, but"));
    let page = recorded().await.documents("v").await;
    assert_eq!(json!([page[0]["name"], page[0]["b"][0]["id"]]), json!(["Ada", 7]));
    assert_eq!(recorded().await.documents("w").await, json!([{"b": [7]}]));
}

#[tokio::test]
async fn an_avro_record_is_rewritten_as_avro() {
    use apache_avro::types::Value as Avro;
    let (text, stamp) =
        (json!(["null", "string"]), json!({"type": "string", "connect.name": "io.debezium.time.ZonedTimestamp"}));
    let level = json!({"type": "enum", "name": "Level", "symbols": ["low", "high"]});
    let types = [
        ("id", json!("int")),
        ("pin", json!("string")),
        ("mail", text),
        ("seen", stamp),
        ("level", level),
        ("scan", json!("bytes")),
    ];
    let row =
        json!({"type": "record", "name": "Row", "fields": types.map(|(name, of)| json!({"name": name, "type": of}))});
    let fields = json!([
        {"name": "op", "type": "string"},
        {"name": "before", "type": ["null", row]},
        {"name": "after", "type": ["null", "Row"]},
    ]);
    let schema = json!({"type": "record", "name": "Envelope", "fields": fields});
    let of =
        |fields: Vec<(&str, Avro)>| Avro::Record(fields.into_iter().map(|(name, it)| (name.to_owned(), it)).collect());
    let row = Avro::Union(
        1,
        Box::new(of(vec![
            ("id", 1.into()),
            ("pin", "hush".into()),
            ("mail", Avro::Union(1, Box::new("a@hush.io".into()))),
            ("seen", "1999-01-01T00:00:00Z".into()),
            ("level", Avro::Enum(1, "high".into())),
            ("scan", Avro::Bytes(b"hush".into())),
        ])),
    );
    let layout = apache_avro::Schema::parse(schema.clone()).unwrap();
    let writer = apache_avro::writer::datum::GenericDatumWriter::builder(&layout).build().unwrap();
    let datum =
        writer.write_value_to_vec(of(vec![("op", "u".into()), ("before", row.clone()), ("after", row)])).unwrap();
    let decoder = Decoder::default();
    let fetched = FetchedSchema { kind: "AVRO".into(), schema: schema.to_string(), references: Vec::new() };
    assert!(decoder.provide_schema(SchemaId::Number(1), fetched));
    let spec = "projections: [{name: a, topic: a, key: [id], encoding: avro, omit: [pin, mail, seen, level, scan],
        computed: {host: \"mail.endsWith('@example.invalid')\", was_seen: seen != null, is_low: \"level == 'low'\"}}]";
    let message = Message { value: Some([&[0, 0, 0, 0, 1], &datum[..]].concat()), ..Message::default() };
    let recording = record_with(decoder, spec, Choice::default(), vec![("a", message)]).await;
    assert!(!recording.shows("1999"));
    assert_eq!(recording.documents("a").await, json!([{"id": 1, "host": true, "is_low": true, "was_seen": true}]));
}

#[tokio::test]
async fn what_may_hold_a_hidden_value_stops_the_recording() {
    let good = || create(json!({"id": 1, "pin": "hush"}));
    let unreadable = message(json!({"id": 2}), json!(r#"{"op":"c","after":{"pin":"hush"#));
    let foreign = message(json!({"id": 2}), json!({"data": {"id": 2, "pin": "hush"}}));
    for bad in [unreadable, foreign, create(json!({"id": 2, "renamed": "hush"}))] {
        let recording = record("omit: [pin]", Choice::default(), [good(), bad.clone()]).await;
        assert!(!recording.shows("hush") && recording.shows("a, partition 0, offset 1"), "{:?}", recording.error);
        assert_eq!(recording.lines[1..], [json!({"incomplete": CANNOT_HIDE.id})]);
        assert!(record("omit: [pin]", Choice { raw: true, ..Choice::default() }, [bad]).await.shows("hush"));
    }
    for settings in ["omit: [pn]", "omit: [Pin]", "omit: [pin.x]"] {
        let recording = record(settings, Choice::default(), [good()]).await;
        assert!(recording.lines.is_empty() && recording.error.unwrap().is(CANNOT_HIDE), "{settings}");
    }
    let bare = message(json!(1), json!({"id": 1, "pin": 1}));
    assert!(record("format: basic, omit: [pn]", Choice::default(), [bare]).await.error.unwrap().is(CANNOT_HIDE));
    let choice = Choice { allow_missing: names(&["a.pin"]), ..Choice::default() };
    let recording = record("omit: [pin]", choice, [create(json!({"id": 2})), good()]).await;
    assert!(recording.error.is_none() && !recording.shows("hush"));
}

#[tokio::test]
async fn options_hide_and_keep_single_columns() {
    let with = |hide: &[&str], keep: &[&str]| {
        let choice = Choice { hide: names(hide), keep: names(keep), ..Choice::default() };
        record("omit: [pin]", choice, [create(json!({"id": 1, "name": "Ada", "pin": "hush"}))])
    };
    let swapped = with(&["a.name"], &["a.pin"]).await;
    assert!(swapped.error.is_none() && swapped.shows("hush") && !swapped.shows("Ada"));
    for (hide, keep) in [(&["a.id"][..], &[][..]), (&["b.name"], &[]), (&["name"], &[]), (&["a.name"], &["a.name"])] {
        assert!(with(hide, keep).await.error.unwrap().is(BAD_REQUEST), "{hide:?}");
    }
    assert!(with(&["a.nmae"], &[]).await.error.unwrap().is(CANNOT_HIDE));
}

#[tokio::test]
async fn topics_are_chosen_by_list_pattern_and_view() {
    let spec = "projections: [{name: a, topics: [a1, a2], key: [id]}, {name: b, topicPattern: '.*b.?', key: [id]},
        {name: c, topic: c, key: [id], allowMissingTopic: true}], views: [{name: of_b, from: b}]";
    let all = ["a1", "a2", "a2", "b1", "b2", "other", "viewkeeper.p.of_b"];
    let topics = async |present: &[&str], choice| {
        let records = present.iter().map(|topic| (*topic, create(json!({"id": 1})))).collect();
        let Recording { lines, error, .. } = record_with(Decoder::default(), spec, choice, records).await;
        error.map_or(Ok(json!(Vec::from_iter(lines.iter().map(|line| &line["topic"])))), |error| Err(error.code))
    };
    let choose = |topic: &[&str], view: &[&str]| Choice { topic: names(topic), view: names(view), ..Choice::default() };
    assert_eq!(topics(&all, Choice::default()).await, Ok(json!(all[..5])));
    assert_eq!(topics(&all, choose(&["a1"], &["of_b"])).await, Ok(json!(["a1", "b1", "b2"])));
    assert_eq!(topics(&all, Choice { limit: 1.try_into().ok(), ..choose(&[], &["a"]) }).await, Ok(json!(["a1", "a2"])));
    assert_eq!(topics(&all, choose(&["other"], &[])).await, Err(BAD_REQUEST));
    assert_eq!(topics(&all, choose(&[], &["of_c"])).await, Err(BAD_REQUEST));
    assert_eq!(topics(&all, choose(&["b3"], &[])).await, Err(RECORDING_INCOMPLETE));
    assert_eq!(topics(&all[1..], Choice::default()).await, Err(RECORDING_INCOMPLETE));
    assert_eq!(topics(&all[..3], Choice::default()).await, Err(RECORDING_INCOMPLETE));
}

/// Records a row of `u` whose `email` is the `mail` of a row of `o`. The other arguments go into the pipeline.
async fn record_joined(u: &str, o: &str, views: &str, choice: Choice) -> Recording {
    let spec = format!(
        "projections: [{{name: u, topic: u, key: [id], {u}}}, {{name: o, topic: o, key: [id], {o}}}], views: [{views}]"
    );
    let info = json!({"mail": "bo@hush.example"}).to_string();
    let mut user = json!({"id": 1, "email": "Bo@hush.example"});
    if u.contains("info") {
        user = json!({"id": 1, "info": info});
    }
    let order = json!({"id": 7, "uid": 1, "mail": if o.is_empty() { "bo@hush.example" } else { "Bo@hush.example" }});
    record_with(Decoder::default(), &spec, choice, vec![("u", create(user)), ("o", create(order))]).await
}

#[tokio::test]
async fn hiding_follows_a_join_through_computed_columns() {
    let view = |embed: &str| format!("{{name: v, from: o, fields: [], embed: [{{as: u, value: id, {embed}}}]}}");
    let on = |pair: &str| view(&format!("one: u, match: {{{pair}}}"));
    let (user, order) = ("computed: {mk: email.lower()}", "computed: {mk: mail.lower()}");
    let (hashed, hidden_user) = ("computed: {mk: sha256(mail.lower())}", &format!("omit: [email], {user}"));
    let by_view = "{name: w, from: u, computed: {k: email.lower()}}, ".to_owned() + &view("one: w, match: {k: mail}");
    let (own, others) = ("computed: {mk: string(id) + email}", "computed: {mk: string(uid) + mail}");
    for (u, o, views, hide) in [
        ("computed: {email: sha256(email.lower())}", hashed, on("email: mk"), None),
        (hidden_user, "", on("mk: mail"), None),
        ("columns: [id], computed: {mk: email.lower()}", "", on("mk: mail"), None),
        ("omit: [info], types: {info: json}, computed: {mk: info.mail}", "", on("mk: mail"), None),
        (user, &format!("omit: [mail], {order}"), on("mk: mk"), None),
        (user, order, on("mk: mk") + ", {name: w, from: u, omit: [email]}", None),
        (user, order, on("mk: mk") + ", {name: w, from: u, omit: [mk]}", None),
        (user, order, on("mk: mk"), Some("u.email")),
        (user, order, on("mk: mk"), Some("o.mk")),
        (own, others, on("mk: mk"), Some("u.email")),
        ("", "", by_view, Some("u.email")),
        (hidden_user, "", view("one: u, match: {id: uid}, where: mk == parent.mail"), None),
    ] {
        let choice = Choice { hide: names(hide.as_slice()), ..Choice::default() };
        let recording = record_joined(u, o, &views, choice).await;
        assert!(recording.notes.contains("o.mail"), "{u}; {views}: {} {:?}", recording.notes, recording.error);
        assert_eq!(recording.documents("v").await, json!([{"u": 1}]), "{u}; {views}");
    }
}

#[tokio::test]
async fn a_hidden_column_that_is_joined_to_a_key_needs_a_choice() {
    let spec = |hiding: &str, omitted: &str| {
        format!(
            "projections: [{{name: u, topic: u, key: [id], computed: {{mk: email.lower()}}, {hiding}}},
            {{name: o, topic: o, key: [id]}}], views: [{{name: w, from: u, omit: [{omitted}]}},
            {{name: v, from: u, fields: [], embed: [{{as: o, one: o, match: {{id: mk}}, value: total}}]}}]"
        )
    };
    let with = async |spec: String, keep: &[&str]| {
        let rows = vec![("u", create(json!({"id": 1, "email": "Bo"}))), ("o", create(json!({"id": "bo", "total": 7})))];
        record_with(Decoder::default(), &spec, Choice { keep: names(keep), ..Choice::default() }, rows).await
    };
    let refused = with(spec("omit: [email]", "mk"), &[]).await;
    assert!(refused.lines.is_empty() && refused.shows("--keep u.email") && refused.shows("--keep o.id"));
    assert!(refused.error.unwrap().is(CANNOT_HIDE));
    assert_eq!(with(spec("omit: [email]", "mk"), &["u.email"]).await.documents("v").await, json!([{"o": 7}]));
    for recording in [with(spec("omit: [email]", "mk"), &["o.id"]).await, with(spec("", "email"), &[]).await] {
        assert!(recording.shows("the join of u.email (made up) with o.id (real) will not match"));
        assert!(!recording.shows("Bo"));
    }
}

#[tokio::test]
async fn a_skipped_record_is_left_out() {
    let bad = message(json!({"id": 2}), json!(r#"{"op":"c","after":{"pin":"hush"#));
    let messages = || [bad.clone(), create(json!({"id": 1, "pin": "hush"}))];
    let error = record("omit: [pin]", Choice::default(), messages()).await.error.unwrap();
    assert!(error.to_string().contains("add --skip a:0:0") && !error.code.hint.contains("--raw"), "{error}");
    let skip = ["a:0:0", "a:1:1"].map(|place| place.parse().unwrap()).into();
    let recording = record("omit: [pin]", Choice { skip, ..Choice::default() }, messages()).await;
    assert!(recording.shows("--skip left out a:0:0") && recording.shows("--skip a:1:1 matches no record"));
    assert_eq!(recording.documents("a").await, json!([{"id": 1}]));
    for text in ["a", "a:0", ":0:0", "a:0:-1", "a:x:0", "a:0:0:0"] {
        assert!(text.parse::<super::Place>().is_err(), "{text}");
    }
}

#[tokio::test]
async fn a_json_column_keeps_its_shape_and_no_value() {
    let info = json!({"ssn": "hush", "ok": true, "tags": ["hush", 1], "hush": {"ok": "hush"}});
    let computed = "computed: {ok: info.ok, tags: size(info.tags)}";
    for (value, types) in [(info.clone(), ""), (info.to_string().into(), "types: {info: json},")] {
        let row = || create(json!({"id": 1, "info": value}));
        let recording = record(&format!("{types} omit: [info], {computed}"), Choice::default(), [row()]).await;
        assert!(recording.notes.contains("for a.info, the recording has made-up values"), "{}", recording.notes);
        assert_eq!(recording.documents("a").await, json!([{"id": 1, "ok": false, "tags": 2}]));

        let spec = format!(
            "projections: [{{name: a, topic: a, {types} key: [id]}}],
            views: [{{name: v, from: a, omit: [info.ssn], {computed}}}]"
        );
        let recording = record_with(Decoder::default(), &spec, Choice::default(), vec![("a", row())]).await;
        assert_eq!(recording.documents("v").await[0]["info"]["ok"], false);
    }
    let row = create(json!({"id": 1, "info": {"$oid": "hush"}}));
    let recording = record("", Choice { hide: names(&["a.info"]), ..Choice::default() }, [row]).await;
    assert!(recording.notes.contains("for a.info, the recording has null where"), "{}", recording.notes);
}

const WHOLE: &str = "sources: [{name: s, transactionTopic: s.transaction}],
    projections: [{name: a, topic: s.public.a, key: [id], omit: [pin]}, {name: b, topic: s.public.b, key: [id]}]";

/// The records of a transaction that inserts the row `id` into `a`, `b` and a table that is not read.
fn transaction(id: i64) -> [(&'static str, Message); 4] {
    let change = |table| {
        let source = json!({"connector": "postgresql", "db": "d", "schema": "public", "table": table, "lsn": id});
        let block = json!({"id": format!("{id}:1"), "data_collection_order": 1});
        let row = json!({"id": id, "pin": (table == "a").then_some("hush")});
        message(json!({"id": id}), json!({"op": "c", "after": row, "source": source, "transaction": block}))
    };
    let counts = ["a", "b", "c"].map(|table| json!({"data_collection": format!("public.{table}"), "event_count": 1}));
    let boundary = |status, counts| {
        let id = format!("{id}:2");
        ("s.transaction", message(json!({"id": id}), json!({"status": status, "id": id, "data_collections": counts})))
    };
    let (begin, end) = (boundary("BEGIN", Value::Null), boundary("END", json!(counts)));
    [begin, ("s.public.a", change("a")), ("s.public.b", change("b")), end]
}

#[tokio::test]
async fn a_recording_ends_with_the_last_complete_transaction() {
    // Whether the second transaction's BEGIN, its two changes and its END have reached Kafka.
    for arrived in 0..16 {
        let second = transaction(2).into_iter().enumerate().filter(|(place, _)| arrived >> place & 1 == 1);
        let records = transaction(1).into_iter().chain(second.map(|(_, record)| record)).collect();
        let recording = record_with(Decoder::default(), WHOLE, Choice::default(), records).await;
        let is_complete = arrived >= 14;
        assert_eq!(recording.notes.contains("later ones are left out"), arrived > 0 && !is_complete, "{arrived}");
        assert_eq!(recording.lines.len(), 4 + if is_complete { u32::count_ones(arrived) as usize } else { 0 });
        let ids = if is_complete { json!([{"id": 1}, {"id": 2}]) } else { json!([{"id": 1}]) };
        assert_eq!(recording.documents("a").await, ids, "{arrived}");
    }
}

#[tokio::test]
async fn a_recording_that_lacks_changes_has_no_transaction_topic() {
    let records = || [transaction(1), transaction(2)].concat();
    for choice in [
        Choice { view: names(&["a"]), ..Choice::default() },
        Choice { limit: 2.try_into().ok(), ..Choice::default() },
        Choice { skip: vec!["s.public.b:0:0".parse().unwrap()], ..Choice::default() },
    ] {
        let recording = record_with(Decoder::default(), WHOLE, choice, records()).await;
        assert!(recording.notes.contains("s.transaction is left out, because the options"), "{}", recording.notes);
        assert_eq!(recording.documents("a").await, json!([{"id": 1}, {"id": 2}]));
    }
    // A cut before the bad record would hide it from a case that expects the halt.
    let mut records = records();
    records[6].1.value = Some(b"{".into());
    let recording = record_with(Decoder::default(), WHOLE, Choice::default(), records).await;
    assert!(recording.lines.len() == 4 && recording.shows("because a record cannot be read"), "{}", recording.notes);
}
