//! Converts one column's value from JSON to the BSON type that its schema implies. docs/sources.md has the table. Start
//! at `convert`. `cast` is used in its place for a column that is listed in the projection's `types`.

mod cast;
mod extended;
mod number;
mod structured;
mod temporal;

use base64::prelude::{BASE64_STANDARD, Engine};
use bson::raw::CStr;
use bson::spec::BinarySubtype;
use bson::{Binary, RawArrayBuf, RawBson, RawDocumentBuf};

use super::wire::{Json, Object, Type};
use crate::base::value::{MAX_DOCUMENT_BYTES, shown};
pub use cast::{cast, precise_timestamp_text};

/// The most levels of arrays and objects in a value. Even in the deepest embed, that stays within MongoDB's 100.
pub const MAX_DEPTH: usize = 64;

#[derive(Debug, PartialEq)]
pub enum Mismatch {
    /// The value is not what its type requires. Holds a description of that, such as "a boolean".
    Not(&'static str),
    TooDeep,
    TooLarge,
    NulInName,
}

impl From<serde_json::Error> for Mismatch {
    fn from(error: serde_json::Error) -> Self {
        // Well-formed JSON fails to parse only if it has too many entries.
        if error.is_data() { Self::TooLarge } else { Self::Not("valid JSON") }
    }
}

type Result<T = RawBson> = std::result::Result<T, Mismatch>;

/// `depth` is how many more levels of nesting are allowed.
pub fn convert(json: &Json<'_>, of: &Type, depth: usize) -> Result {
    let whole = |what| if let Json::Number(_) = json { json.integer() } else { None }.ok_or(Mismatch::Not(what));
    Ok(match (of, json) {
        (_, Json::Null) => RawBson::Null,
        (Type::Any | Type::Extended | Type::Bool, Json::Bool(flag)) => RawBson::Boolean(*flag),
        (Type::Any | Type::Extended | Type::Text | Type::Enum(_) | Type::NumericText, Json::Text(text)) => {
            RawBson::String(text.to_string())
        }
        (Type::Any | Type::Extended, Json::Number(digits)) => number::untyped(digits)?,
        (Type::Any | Type::Extended, Json::Array(raw)) => array(raw, depth, |item, depth| convert(item, of, depth))?,
        (Type::Extended, Json::Object(raw)) => extended::convert(raw, depth)?,
        (Type::Any | Type::Struct(_) | Type::Map(_), Json::Object(raw)) => document(&Object::parse(raw)?, of, depth)?,
        (Type::Int, _) => number::narrowest(whole("a whole number")?),
        (Type::Long, _) => RawBson::Int64(whole("a whole number")?),
        (Type::Double, _) => number::double(json)?,
        (Type::Bytes, _) => binary(json)?,
        (Type::Decimal(scale), _) => number::decimal(json, Some(*scale))?,
        (Type::VariableDecimal, _) => number::decimal(json, None)?,
        (Type::Bits, _) => number::bits(json)?,
        (Type::Date, _) => temporal::date(whole("a number of days")?)?,
        (Type::Timestamp(unit), _) => temporal::timestamp(whole("a whole number")?, *unit)?,
        (Type::Time(unit), _) => RawBson::String(temporal::time(whole("a whole number")?, *unit)),
        (Type::IsoTimestamp, Json::Text(text)) => temporal::iso(text)?,
        (Type::Structured, _) => structured::read(json, |plain, of| convert(plain, of, depth))?,
        (Type::Json, Json::Text(text)) => convert(&Json::parse(text)?, &Type::Any, depth)?,
        (Type::Array(of), Json::Array(raw)) => array(raw, depth, |item, depth| convert(item, of, depth))?,
        (Type::Map(entry), Json::Array(raw)) => array(raw, depth, |item, depth| pair(item, entry, depth))?,
        (Type::Enclosing(fields), _) => convert(json, &fields.upgrade().map_or(Type::Any, Type::Struct), depth)?,
        (Type::Defaulted(of), _) => convert(json, of, depth)?,
        (Type::Union(branches), _) => {
            let (value, of) = branch(json, branches)?;
            convert(&value, of, depth)?
        }
        (Type::Bool, _) => return Err(Mismatch::Not("a boolean")),
        (Type::Text | Type::Enum(_) | Type::NumericText | Type::IsoTimestamp | Type::Json, _) => {
            return Err(Mismatch::Not("text"));
        }
        (Type::Array(_), _) => return Err(Mismatch::Not("an array")),
        (Type::Struct(_) | Type::Map(_), _) => return Err(Mismatch::Not("an object")),
    })
}

pub fn field_name(name: &str) -> Result<&CStr> {
    name.try_into().map_err(|_| Mismatch::NulInName)
}

/// BSON can be many times the size of its JSON, so this is checked as a value grows.
pub fn fits(bson: &[u8]) -> Result<()> {
    if bson.len() > MAX_DOCUMENT_BYTES { Err(Mismatch::TooLarge) } else { Ok(()) }
}

fn document(members: &Object<'_>, of: &Type, depth: usize) -> Result {
    let depth = depth.checked_sub(1).ok_or(Mismatch::TooDeep)?;
    let mut out = RawDocumentBuf::new();
    for (place, (name, raw)) in members.iter().enumerate() {
        let value = convert(&Json::of(raw)?, of.member(name, place), depth)?;
        out.append(field_name(name)?, shown(value.as_raw_bson_ref()));
        fits(out.as_bytes())?;
    }
    Ok(RawBson::Document(out))
}

fn array(raw: &str, depth: usize, mut each: impl FnMut(&Json<'_>, usize) -> Result) -> Result {
    let depth = depth.checked_sub(1).ok_or(Mismatch::TooDeep)?;
    let mut out = RawArrayBuf::new();
    Json::each_item(raw, |item| {
        out.push(shown(each(&item, depth)?.as_raw_bson_ref()));
        fits(out.as_bytes())
    })?;
    Ok(RawBson::Array(out))
}

/// Kafka Connect writes a map whose keys are not text as a list of `[key, value]`.
fn pair(json: &Json<'_>, (keys, values): &(Type, Type), depth: usize) -> Result {
    let Json::Array(raw) = json else { return Err(Mismatch::Not("a map")) };
    let mut types = [keys, values].into_iter();
    array(raw, depth, |item, depth| convert(item, types.next().ok_or(Mismatch::Not("a map"))?, depth))
}

fn branch<'a, 't>(json: &Json<'a>, branches: &'t [Type]) -> Result<(Json<'a>, &'t Type)> {
    if let Json::Array(raw) = json
        && let [place, value] = &Json::items(raw)?[..]
        && let Some(of) = place.integer().and_then(|place| branches.get(usize::try_from(place).ok()?))
    {
        return Ok((value.clone(), of));
    }
    Err(Mismatch::Not("a branch of its union"))
}

fn bytes(json: &Json<'_>) -> Result<Vec<u8>> {
    let Json::Text(text) = json else { return Err(Mismatch::Not("base64")) };
    BASE64_STANDARD.decode(text.as_bytes()).map_err(|_| Mismatch::Not("base64"))
}

fn binary(json: &Json<'_>) -> Result {
    Ok(RawBson::Binary(Binary { subtype: BinarySubtype::Generic, bytes: bytes(json)? }))
}
