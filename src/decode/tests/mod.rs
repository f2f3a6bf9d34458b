//! Helpers for the decoder's tests. The integration tests cover Avro, recorded streams and what the engine does next.

mod foreign;
mod formats;
mod mongodb;
mod properties;
mod times;
mod values;

use bson::{Bson, Document, RawBson};
use futures::FutureExt;
use serde_json::{Value, json};

use super::{Decoder, Event, Kind, Unchanged};
use crate::base::error::Result;
use crate::base::value::{field, shown};
use crate::kafka::Message;
use crate::pipeline::Projection;

/// The object `base`, with the members of `more` on top.
fn with(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

/// A projection keyed by `id`, with these settings on top.
fn projection(settings: Value) -> Projection {
    serde_json::from_value(with(json!({"name": "t", "topic": "t", "key": ["id"]}), settings)).unwrap()
}

/// Empty text stands for no key, or a tombstone.
fn message(key: &str, value: &str) -> Message {
    let bytes = |text: &str| (!text.is_empty()).then(|| text.into());
    Message { key: bytes(key), value: bytes(value), headers: Vec::new() }
}

fn decode(projection: &Projection, message: &Message) -> Result<Event> {
    Decoder::default().decode(projection, message).now_or_never().unwrap()
}

/// An outcome in a line, such as `put 1 {"id":1} from 2 at 7`.
fn describe(outcome: Result<Event>) -> String {
    let changes = match outcome {
        Ok(Event::Changes(changes)) => changes,
        Ok(Event::Truncate { source }) => return format!("truncate at {:?}", source.position),
        Ok(Event::NotARow(reason)) => return format!("not a row: {reason}"),
        Err(error) => return error.to_string().replace("FD_RTVU_", ""),
    };
    let lines = changes.into_iter().map(|change| {
        let (mut line, towards) = match change.kind {
            Kind::Delete => (format!("delete {}", change.key), "to"),
            Kind::Upsert { columns, unchanged } => {
                let row = Bson::from(Document::try_from(columns).unwrap()).into_relaxed_extjson();
                let kept = match unchanged {
                    Unchanged::Named(names) => names.iter().map(|name| format!(" keep {name}")).collect(),
                    Unchanged::Absent => " keep the rest".to_owned(),
                    Unchanged::AbsentIfAny => " keep any rest".to_owned(),
                    Unchanged::Edited(edits) => {
                        edits.iter().fold(" keep the rest".to_owned(), |line, (path, _)| format!("{line} edit {path}"))
                    }
                };
                (format!("put {} {row}{kept}", change.key), "from")
            }
        };
        line.extend(change.moved.map(|key| format!(" {towards} {key}")));
        line.extend(change.source.position.map(|source| format!(" at {source}")));
        line
    });
    lines.collect::<Vec<_>>().join("; ")
}

/// The value of a column with this Kafka Connect schema and this cast, either of which may be missing.
fn column(schema: Option<&Value>, cast: Option<&str>, wire: &str) -> Result<Bson> {
    whole_column(schema, cast, wire).map(|value| shown(value.as_raw_bson_ref()).try_into().unwrap())
}

/// Like `column`, but keeps what plain BSON cannot show, such as digits below the millisecond.
fn whole_column(schema: Option<&Value>, cast: Option<&str>, wire: &str) -> Result<RawBson> {
    let types = cast.map_or(json!({}), |cast| json!({"c": cast}));
    let mut row = format!(r#"{{"id":1,"c":{wire}}}"#);
    if let Some(mut field) = schema.cloned() {
        field["field"] = "c".into();
        row = format!(r#"{{"schema":{},"payload":{row}}}"#, json!({"type": "struct", "fields": [field]}));
    }
    match decode(&projection(json!({"format": "basic", "types": types})), &message("", &row))? {
        Event::Changes(mut changes) => match changes.remove(0).kind {
            Kind::Upsert { columns, .. } => Ok(field(&columns, "c").unwrap().into()),
            Kind::Delete => panic!("a row became a delete"),
        },
        other => panic!("a row became {other:?}"),
    }
}
