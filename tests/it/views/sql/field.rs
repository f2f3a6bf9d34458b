//! A value under its two names, the pipeline's and SQL's, and the SQL that shows it as the manual says a document does.

use itertools::Itertools;

/// They give relaxed Extended JSON. `average` rounds to 34 digits, and keeps at least the scale of the values.
pub const FUNCTIONS: &str = r#"
CREATE FUNCTION exact(numeric) RETURNS jsonb STRICT RETURN jsonb_build_object('$numberDecimal', $1::text);
CREATE FUNCTION exact_key(numeric) RETURNS jsonb STRICT
  RETURN CASE WHEN $1 % 1 = 0 THEN to_jsonb(trim_scale($1)) ELSE exact(trim_scale($1)) END;
CREATE FUNCTION instant(timestamptz) RETURNS jsonb STRICT RETURN jsonb_build_object('$date',
  regexp_replace(to_char($1 AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.MS'), '\.?0+$', '') || 'Z');
CREATE FUNCTION instant_key(timestamptz) RETURNS jsonb STRICT RETURN CASE extract(microseconds FROM $1)::int % 1000
  WHEN 0 THEN instant($1)
  ELSE jsonb_build_object('date', instant($1), 'extraNanos', extract(microseconds FROM $1)::int % 1000 * 1000) END;
CREATE FUNCTION average(mean numeric, places int) RETURNS numeric STRICT RETURN (
  SELECT round(short, greatest(places, scale(short)))
  FROM trim_scale(round(mean, 33 - floor(log(coalesce(nullif(abs(mean), 0), 1)))::int)) short);
CREATE FUNCTION fold(text) RETURNS text RETURN lower($1 COLLATE pg_c_utf8);
"#;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// A small integer. All tables take their keys from one range, so any two such fields can be joined.
    Id,
    /// An array of those.
    Ids,
    Integer,
    Decimal,
    /// A decimal that may have been rounded, so it is not used in arithmetic.
    Average,
    Text,
    /// Text in lower case.
    Login,
    Time,
    Enum,
    Flag,
    /// What an embed shows.
    Nested,
}

impl Kind {
    pub fn is_ordered(self) -> bool {
        !matches!(self, Self::Ids | Self::Flag | Self::Nested)
    }
}

#[derive(Clone, Debug)]
pub struct Field {
    pub name: String,
    /// In a [`Table`], `@` stands for the table's alias.
    pub sql: String,
    pub kind: Kind,
    /// Where it comes from, such as "a column" or "an aggregate".
    pub origin: &'static str,
    /// Its value in a flattened embed that matches no row.
    pub absent: &'static str,
}

impl Field {
    pub fn new(name: impl Into<String>, sql: impl Into<String>, kind: Kind, origin: &'static str) -> Self {
        Self { name: name.into(), sql: sql.into(), kind, origin, absent: "NULL" }
    }

    pub fn column(name: &str, kind: Kind) -> Self {
        Self::new(name, format!("@.{name}"), kind, "a column")
    }

    pub fn json(&self) -> String {
        match self.kind {
            Kind::Decimal | Kind::Average => format!("exact({})", self.sql),
            Kind::Time => format!("instant({})", self.sql),
            _ => format!("to_jsonb({})", self.sql),
        }
    }

    fn key_json(&self) -> String {
        self.json().replacen("exact(", "exact_key(", 1).replacen("instant(", "instant_key(", 1)
    }
}

/// A projection or a view, as a reader sees it.
#[derive(Clone)]
pub struct Table {
    pub name: String,
    pub columns: Vec<Field>,
    pub key: Vec<Field>,
    /// 0 for a projection, and for a view one more than the deepest table that it reads.
    pub depth: usize,
}

/// The fields, for the table that has this alias.
pub fn aliased(fields: &[Field], alias: &str) -> Vec<Field> {
    fields.iter().map(|field| Field { sql: field.sql.replace('@', alias), ..field.clone() }).collect()
}

pub fn object(fields: &[Field]) -> String {
    object_of(fields, Field::json)
}

/// The `_id` of a document with this key.
pub fn id(key: &[Field]) -> String {
    if let [only] = key { only.key_json() } else { object_of(key, Field::key_json) }
}

/// A PostgreSQL function takes at most 100 arguments.
fn object_of(fields: &[Field], json: fn(&Field) -> String) -> String {
    let pairs = |some: &[Field]| some.iter().map(|it| format!("'{}', {}", it.name, json(it))).join(", ");
    let objects = fields.chunks(50).map(|some| format!("jsonb_build_object({})", pairs(some))).join(" || ");
    if fields.is_empty() { "'{}'::jsonb".to_owned() } else { objects }
}
