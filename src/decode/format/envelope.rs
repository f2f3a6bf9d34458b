//! Recognises change events of another format or tool, such as Maxwell. Storing them as rows would miss deletes. An
//! event must match a whole signature, because an ordinary table may have a column called `op`, `data` or `table`.

use crate::base::error::{Error, FOREIGN_ENVELOPE, Result, UNKNOWN_SHAPE};
use crate::decode::row::Record;
use crate::decode::wire::{Image, Object, Type};
use crate::pipeline::spec::{Format, OnEnvelope};

/// The kind of value that a signature requires of a member.
#[derive(Clone, Copy)]
enum Expected {
    Anything,
    Text,
    Number,
    Flag,
    Object,
    ObjectOrNull,
    /// An object with these members.
    ObjectWith(&'static [&'static str]),
    Array,
    OneOf(&'static [&'static str]),
}

struct Signature {
    name: &'static str,
    /// Each must be present under one of its names. The rarest is first, so an ordinary row costs only that check.
    members: &'static [(&'static [&'static str], Expected)],
    fix: Fix,
}

enum Fix {
    /// viewkeeper reads such events, but under another `format`.
    Format(Format, &'static str),
    Source(&'static str),
}

const IMAGES: &[&str] = &["before", "after"];
const ORACLE_OPERATIONS: Expected = Expected::OneOf(&["I", "U", "D", "T", "R"]);
const DEBEZIUM_OPERATIONS: Expected = Expected::OneOf(&["c", "r", "u", "d", "t"]);
const MAXWELL_OPERATIONS: Expected =
    Expected::OneOf(&["insert", "update", "delete", "bootstrap-start", "bootstrap-insert", "bootstrap-complete"]);
const DEBEZIUM: Fix = Fix::Format(Format::Debezium, "debezium");
const GOLDEN_GATE: Fix = Fix::Format(Format::GoldenGate, "golden-gate");
const CLOUD_EVENTS: Fix = Fix::Source(
    "set the connector's value.converter to JsonConverter or AvroConverter in place of CloudEventsConverter, and \
     `format: debezium`",
);
const USE_DEBEZIUM: Fix = Fix::Source("capture the table with Debezium, and set `format: debezium`");

const SIGNATURES: [Signature; 11] = [
    Signature {
        name: "Debezium's envelope",
        members: &[(&["op"], DEBEZIUM_OPERATIONS), (&["source"], Expected::Object), (IMAGES, Expected::Anything)],
        fix: DEBEZIUM,
    },
    Signature {
        name: "GoldenGate's envelope",
        members: &[
            (&["op_type"], ORACLE_OPERATIONS),
            (&["pos"], Expected::Anything),
            (&["table", "op_ts"], Expected::Text),
            (IMAGES, Expected::ObjectOrNull),
        ],
        fix: GOLDEN_GATE,
    },
    Signature {
        name: "in GoldenGate's row format",
        members: &[
            (&["op_type"], ORACLE_OPERATIONS),
            (&["pos"], Expected::Anything),
            (&["table"], Expected::Text),
            (&["op_ts"], Expected::Text),
        ],
        fix: Fix::Source(
            "set the handler's format=json or avro_op (messageFormatting=op in the Kafka Connect handler), and \
             `format: golden-gate`",
        ),
    },
    Signature {
        name: "a change event of Confluent's Oracle CDC connector",
        members: &[(&["op_type"], ORACLE_OPERATIONS), (&["scn"], Expected::Anything), (&["table"], Expected::Text)],
        fix: Fix::Source(
            "set its output.op.type.field=__op, output.op.type.delete.value=d and output.op.type.truncate.value=t, \
             and `format: debezium-flat`",
        ),
    },
    Signature {
        name: "a change event of Canal",
        members: &[
            (&["isDdl"], Expected::Flag),
            (&["data"], Expected::Anything),
            (&["type"], Expected::Text),
            (&["database"], Expected::Anything),
            (&["table"], Expected::Anything),
        ],
        fix: Fix::Source("capture the table with Debezium (in TiCDC, protocol=debezium), and set `format: debezium`"),
    },
    Signature {
        name: "a change event of Maxwell",
        members: &[
            (&["database"], Expected::Text),
            (&["table"], Expected::Text),
            (&["type"], MAXWELL_OPERATIONS),
            (&["ts"], Expected::Number),
            (&["data"], Expected::Object),
        ],
        fix: Fix::Source("capture the table with Debezium's MySQL connector, and set `format: debezium`"),
    },
    Signature {
        name: "a CloudEvents envelope",
        members: &[
            (&["specversion"], Expected::OneOf(&["1.0", "0.3"])),
            (&["id"], Expected::Text),
            (&["source"], Expected::Text),
            (&["type"], Expected::Text),
            // A table's JSON column is text.
            (&["data"], Expected::Object),
        ],
        fix: CLOUD_EVENTS,
    },
    Signature {
        name: "a CloudEvents envelope",
        members: &[(&["specversion"], Expected::Text), (&["iodebeziumop", "data_base64"], Expected::Text)],
        fix: CLOUD_EVENTS,
    },
    Signature {
        name: "an event of a MongoDB change stream",
        members: &[
            (&["operationType"], Expected::OneOf(&["insert", "update", "replace", "delete"])),
            (&["documentKey"], Expected::Anything),
            (&["ns"], Expected::Object),
        ],
        fix: Fix::Source("capture the collection with Debezium's MongoDB connector, and set `format: debezium`"),
    },
    Signature {
        name: "a change event of AWS DMS",
        members: &[(&["metadata"], Expected::ObjectWith(&["record-type", "operation"]))],
        fix: USE_DEBEZIUM,
    },
    Signature {
        name: "a change event of wal2json",
        members: &[
            (&["action"], Expected::OneOf(&["I", "U", "D"])),
            (&["table"], Expected::Text),
            (&["columns", "identity"], Expected::Array),
        ],
        fix: USE_DEBEZIUM,
    },
];

/// These names are common, so the value must also have no other members.
const APICURIO: Signature = Signature {
    name: "in the wrapper of Apicurio's ExtJsonConverter",
    members: &[(&["schemaId"], Expected::Number), (&["payload"], Expected::Object)],
    fix: Fix::Source("set the connector's key.converter and value.converter to JsonConverter"),
};

impl Expected {
    fn accepts(self, raw: &str) -> bool {
        match self {
            Self::Anything => true,
            Self::Text => raw.starts_with('"'),
            Self::Number => raw.starts_with(|first: char| first.is_ascii_digit()),
            Self::Flag => matches!(raw, "true" | "false"),
            Self::Object => raw.starts_with('{'),
            Self::ObjectOrNull => raw.starts_with('{') || raw == "null",
            Self::ObjectWith(names) => {
                raw.starts_with('{') && Object::parse(raw).is_ok_and(|inner| names.iter().all(|name| inner.has(name)))
            }
            Self::Array => raw.starts_with('['),
            Self::OneOf(texts) => raw.starts_with('"') && texts.contains(&raw.trim_matches('"')),
        }
    }
}

impl Signature {
    fn fits(&self, value: &Object<'_>) -> bool {
        let has = |name: &&str, holds: Expected| value.raw(name).is_some_and(|raw| holds.accepts(raw));
        self.members.iter().all(|(names, holds)| names.iter().any(|name| has(name, *holds)))
    }
}

/// The error for a value that is a change event of a format other than the projection's.
pub fn foreign(record: &Record<'_>, value: &Object<'_>) -> Option<Error> {
    let (name, fix) = match SIGNATURES.iter().find(|shape| shape.fits(value)) {
        Some(shape) => (shape.name, &shape.fix),
        None if value.len() == 2 && APICURIO.fits(value) => (APICURIO.name, &APICURIO.fix),
        None if value.len() == 1 => return foreign(record, &value.object("payload").filter(|inner| inner.len() > 1)?),
        None => ("an envelope", generic_envelope(record, value)?),
    };
    Some(match fix {
        Fix::Format(format, _) if *format == record.projection.format => return None,
        Fix::Format(_, format) => {
            UNKNOWN_SHAPE.error(format_args!("the value is {name}, not a row; it looks like `format: {format}`"))
        }
        Fix::Source(fix) => FOREIGN_ENVELOPE.error(format_args!("the value is {name}, not a row; {fix}")),
    })
}

/// Recognises any other envelope: the key columns are inside `before` or `after`, not at the top level as in a row.
fn generic_envelope(record: &Record<'_>, value: &Object<'_>) -> Option<&'static Fix> {
    let is_keyed = |row: &Object<'_>| record.projection.key.iter().all(|column| row.has(column));
    if is_keyed(value) || !IMAGES.iter().any(|name| value.object(name).is_some_and(|image| is_keyed(&image))) {
        return None;
    }
    let has = |name, operations: Expected| value.raw(name).is_some_and(|raw| operations.accepts(raw));
    Some(match (has("op", DEBEZIUM_OPERATIONS), has("op_type", ORACLE_OPERATIONS)) {
        (true, _) => &DEBEZIUM,
        (_, true) => &GOLDEN_GATE,
        _ => &Fix::Source("have the source send Debezium's envelope, or bare rows and tombstones"),
    })
}

/// Rejects a row in which each value has a wrapper, such as `{"value": 1, "set": true}` or `{"string": "x"}`.
pub fn reject_wrapped_values(record: &Record<'_>, row: &Image<'_>) -> Result<()> {
    let why = match record.projection.on_envelope {
        OnEnvelope::Halt if has_yugabyte_cells(&row.members) => {
            "the row's values are YugabyteDB's {value, set} cells; add the connector's PGCompatible transform, with \
             REPLICA IDENTITY FULL, or its YBExtractNewRecordState, with `format: debezium-flat` and `updates: partial`"
        }
        OnEnvelope::Halt if matches!(row.of, Type::Any) && has_avro_unions(record, &row.members) => {
            "the row is in Avro's JSON encoding, as a console consumer prints it, with values under the names of their \
             types; read the original topic with `encoding: avro`"
        }
        _ => return Ok(()),
    };
    Err(FOREIGN_ENVELOPE.error(why))
}

/// An unchanged column is a plain null. The flattening transform's `__` fields are not wrapped either.
fn has_yugabyte_cells(row: &Object<'_>) -> bool {
    let is_cell = |raw: &str| {
        raw.starts_with('{')
            && Object::parse(raw).is_ok_and(|cell| {
                cell.len() == 2 && cell.has("value") && cell.raw("set").is_some_and(|set| Expected::Flag.accepts(set))
            })
    };
    let mut values = row.iter().filter(|(name, raw)| *raw != "null" && !name.starts_with("__")).peekable();
    values.peek().is_some() && values.all(|(_, raw)| is_cell(raw))
}

/// Avro writes a union's value as `{"string": "x"}`, and a nullable row as `{"shop.item.Value": {…}}`.
fn has_avro_unions(record: &Record<'_>, row: &Object<'_>) -> bool {
    let is_record = |name: &str, raw: &str| name.rsplit('.').next() == Some("Value") && raw.starts_with('{');
    if let (1, Some((name, raw))) = (row.len(), row.iter().next())
        && is_record(name, raw)
    {
        return Object::parse(raw).is_ok_and(|inner| record.projection.key.iter().all(|column| inner.has(column)));
    }
    // `Some(true)` for a union's primitive branch, `Some(false)` for another branch, and `None` for any other object.
    let branch = |raw: &str| {
        // Check the first member's name before parsing, so that a large object is seldom parsed twice.
        let name = raw.split('"').nth(1)?;
        let (is_primitive, accepts): (bool, fn(&str) -> bool) = match name {
            "string" | "bytes" => (true, |raw| Expected::Text.accepts(raw)),
            "int" | "long" => (true, |raw| raw.parse::<i64>().is_ok()),
            "float" | "double" => (true, |raw| raw.parse::<f64>().is_ok()),
            "boolean" => (true, |raw| Expected::Flag.accepts(raw)),
            _ if name.contains('.') || matches!(name, "array" | "map") => (false, |_| true),
            _ => return None,
        };
        accepts(Object::parse(raw).ok().filter(|union| union.len() == 1)?.raw(name)?).then_some(is_primitive)
    };
    let mut objects = row.iter().filter(|(_, raw)| raw.starts_with('{'));
    objects.try_fold(false, |any, (_, raw)| Some(any | branch(raw)?)) == Some(true)
}
