//! Limits the work and the memory of one evaluation. Both are counted from the values, and never measured, so every
//! replica reaches a limit on the same rows.
//!
//! Each node of the tree takes a step. A call also pays, before it runs, for what it will read and make.

use bson::RawBson;
use cel::Value;
use cel::common::ast::operators as op;
use cel::objects::{Key, OptionalValue};

use super::convert::{Decimal, OpaqueBson, opaque};
use crate::base::value::Typed;

const MAX_STEPS: usize = 30_000_000;
const MAX_BYTES: usize = 128 << 20;

/// Reading or making this many bytes counts as a step.
const STEP_BYTES: usize = 64;
/// Describing a failure, which a macro may do for each item and then ignore.
pub const FAILURE_STEPS: usize = 16;
/// A value's place in a list.
pub const SLOT_BYTES: usize = 24;
/// The allocations behind a text, a list or any other value that does not fit in its slot.
pub const HEAP_BYTES: usize = 64;

/// The reason to give the user.
type Result<T = ()> = std::result::Result<T, String>;

/// The bytes of a hash map, without what its keys and values point to.
pub fn map_bytes(entries: usize) -> usize {
    HEAP_BYTES + 41 * (entries + 1 + entries / 7).next_power_of_two().max(4)
}

/// Arithmetic on long decimals, and their conversion to and from text, take quadratic time.
fn digit_steps(digits: usize) -> usize {
    digits.saturating_mul(digits) / 4096
}

/// A decimal's number of digits, and how far its exponent moves them.
fn digits(value: &Value) -> Option<(usize, usize)> {
    if let Some(Decimal(number)) = opaque(value) {
        let (digits, scale) = number.as_bigint_and_scale();
        return Some((digits.bits() as usize / 3, scale.unsigned_abs() as usize));
    }
    let Typed::Decimal(text) = Typed::of(opaque::<OpaqueBson>(value)?.0.as_raw_bson_ref())? else { return None };
    let exponent = text.split_once(['e', 'E']).and_then(|(_, exponent)| exponent.parse::<isize>().ok());
    Some((text.len(), exponent.map_or(0, isize::unsigned_abs)))
}

/// The size of values as a copy would have it: a part that they share counts each time.
#[derive(Default)]
struct Size {
    values: usize,
    doubles: usize,
    /// The bytes in memory.
    bytes: usize,
    /// The part of `bytes` that is text or binary data.
    text: usize,
    digit_steps: usize,
}

impl Size {
    /// Stops counting once it has passed `most` bytes.
    fn of(values: &[Value], most: usize) -> Self {
        let mut size = Self::default();
        size.add_all(values, most);
        size
    }

    fn add_all<'a>(&mut self, values: impl IntoIterator<Item = &'a Value>, most: usize) {
        for value in values {
            if self.bytes > most {
                return;
            }
            self.add(value, most);
        }
    }

    fn add_text(&mut self, length: usize) {
        self.text += length;
        self.bytes += HEAP_BYTES + length;
    }

    fn add(&mut self, value: &Value, most: usize) {
        self.values += 1;
        self.bytes += SLOT_BYTES;
        match value {
            Value::Float(_) => self.doubles += 1,
            Value::String(text) => self.add_text(text.len()),
            Value::Bytes(bytes) => self.add_text(bytes.len()),
            Value::List(items) => {
                self.bytes += HEAP_BYTES;
                self.add_all(items.iter(), most);
            }
            Value::Map(map) => {
                self.bytes += map_bytes(map.map.len());
                if self.bytes <= most {
                    map.map.keys().for_each(|key| self.add_text(if let Key::String(it) = key { it.len() } else { 0 }));
                    self.add_all(map.map.values(), most);
                }
            }
            Value::Opaque(_) => {
                let digits = digits(value).map_or(0, |(digits, _)| digits);
                self.digit_steps += digit_steps(digits);
                self.add_text(match opaque(value) {
                    Some(OpaqueBson(RawBson::Binary(binary))) => binary.bytes.len(),
                    Some(OpaqueBson(RawBson::ObjectId(_))) | None => digits,
                    Some(OpaqueBson(other)) => bson::rawdoc! {"": other.clone()}.as_bytes().len(),
                });
                self.add_all(opaque(value).and_then(OptionalValue::value), most);
            }
            _ => {}
        }
    }
}

/// The most bytes in a call's result, and the steps that the call takes beyond reading and making values.
fn forecast(name: &str, values: &[Value], size: &Size) -> (usize, usize) {
    let found = |text: &str, part: &str, most: &[Value]| match most {
        [Value::Int(most @ 0..)] => text.matches(part).take(*most as usize).count(),
        _ => text.matches(part).count(),
    };
    match (name, values) {
        ("replace", [Value::String(text), Value::String(old), Value::String(new), most @ ..]) => {
            let found = found(text, old, most);
            (text.len() + found * new.len(), found / 8)
        }
        ("split", [Value::String(text), Value::String(separator), most @ ..]) => {
            (text.len() + found(text, separator, most) * (SLOT_BYTES + HEAP_BYTES), 0)
        }
        ("join", [Value::List(items), Value::String(separator)]) => (size.text + items.len() * separator.len(), 0),
        ("join", _) => (size.text, 0),
        // A letter can take three times the bytes in its other case.
        ("lower" | "upper", _) => (3 * size.text, size.text / 16),
        ("sha256", _) => (HEAP_BYTES, 8 + size.text / 32),
        // A double can have 309 digits before its point, and 100 after it.
        ("format", _) => (size.bytes + size.text + size.doubles * 410, size.values),
        // These compare at each position, with four bytes to a character.
        ("indexOf" | "lastIndexOf", [Value::String(text), Value::String(part), ..]) => {
            (2 * size.text, text.len() / 32 + text.len().saturating_sub(part.len()) * part.len() / 1024)
        }
        ("decimal", [Value::String(text), ..]) => (size.bytes, digit_steps(text.len())),
        // These write out the zeros that an exponent stands for.
        (op::ADD | op::SUBSTRACT | op::MULTIPLY | op::DIVIDE | op::MODULO | "decimal" | "string" | "int", _) => {
            let width = values.iter().filter_map(digits).map(|(digits, zeros)| digits.saturating_add(zeros));
            let width = width.fold(0, usize::saturating_add);
            // A quotient is worked out to 100 digits, one at a time.
            let quotient = if name == op::DIVIDE && width > 0 { 40 } else { 0 };
            (size.bytes, digit_steps(width) + quotient)
        }
        ("math.@max" | "math.@min", _) => (0, 4 * size.values),
        // `order::compare_opaque` converts the needle for each item.
        (op::IN, [needle, Value::List(items)]) => {
            let compared = items.iter().filter(|item| [needle, item].iter().any(|it| matches!(it, Value::Opaque(_))));
            (0, compared.count() * (1 + Size::of(&values[..1], MAX_BYTES).bytes / STEP_BYTES))
        }
        (op::IN | op::EQUALS | op::NOT_EQUALS, _) => (0, 0),
        _ => (size.bytes, 0),
    }
}

pub struct Budget {
    steps: usize,
    max_steps: usize,
    /// The bytes of the inputs, and of the values that have been made and are still in use.
    held: usize,
    /// The limit that was passed. Every later step fails too, so that `||` and `exists` cannot ignore the failure.
    passed: Option<String>,
}

impl Default for Budget {
    fn default() -> Self {
        Self::new(MAX_STEPS)
    }
}

impl Budget {
    pub fn new(max_steps: usize) -> Self {
        Self { steps: 0, max_steps, held: 0, passed: None }
    }

    pub fn check(&self) -> Result {
        self.passed.clone().map_or(Ok(()), Err)
    }

    pub fn step(&mut self, steps: usize) -> Result {
        self.steps = self.steps.saturating_add(steps);
        if self.steps > self.max_steps {
            self.passed.get_or_insert_with(|| format!("it passes the limit of {} steps", self.max_steps));
        }
        self.check()
    }

    /// Pays for bytes that are needed only for a moment.
    pub fn borrow(&mut self, bytes: usize) -> Result {
        if self.held.saturating_add(bytes) > MAX_BYTES {
            self.passed.get_or_insert_with(|| format!("it passes the limit of {} MiB of memory", MAX_BYTES >> 20));
        }
        self.step(bytes / STEP_BYTES)
    }

    /// Pays for bytes that stay in use until `release`.
    pub fn hold(&mut self, bytes: usize) -> Result {
        self.borrow(bytes).map(|()| self.held += bytes)
    }

    /// Pays for a value that shares nothing with the others.
    pub fn hold_new(&mut self, value: &Value) -> Result {
        self.hold(Size::of(std::slice::from_ref(value), MAX_BYTES).bytes - SLOT_BYTES)
    }

    pub fn held(&self) -> usize {
        self.held
    }

    /// Gives back what was made since `held` returned `mark`, except as much as `kept` may still use.
    pub fn release(&mut self, mark: usize, kept: Option<&Value>) {
        let made = self.held - mark;
        let used = |kept| Size::of(std::slice::from_ref(kept), made + SLOT_BYTES).bytes - SLOT_BYTES;
        self.held = mark + kept.filter(|_| made > 0).map_or(0, used).min(made);
    }

    /// Pays for reading the whole of each value.
    pub fn read(&mut self, values: &[Value]) -> Result {
        let size = Size::of(values, MAX_BYTES);
        self.borrow(size.bytes).and_then(|()| self.step(size.digit_steps))
    }

    /// Pays for a call. The cel crate copies the arguments, with a box for each value, and then copies the result.
    pub fn call(&mut self, name: &str, values: &[Value]) -> Result {
        let size = Size::of(values, MAX_BYTES);
        let copies = size.bytes.max(2 * SLOT_BYTES * size.values);
        if copies > MAX_BYTES {
            return self.borrow(copies);
        }
        let (result, steps) = forecast(name, values, &size);
        self.borrow(copies + 2 * result)?;
        self.step(steps.saturating_add(size.digit_steps))
    }

    /// Pays for converting the result to BSON, which is copied on its way into the document.
    pub fn store(&mut self, value: &Value) -> Result {
        let size = Size::of(std::slice::from_ref(value), 4 * MAX_BYTES);
        self.borrow(if size.bytes > 4 * MAX_BYTES { size.bytes } else { 3 * (16 * size.values + size.text) })?;
        self.step(size.digit_steps)
    }
}
