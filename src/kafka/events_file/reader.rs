//! Reads a file of JSON objects as a stream, however it was saved: gzipped, with a byte-order mark, CRLF, blank lines
//! or comments, indented over many lines, or as one JSON array.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use deko::read::AnyDecoder;
use itertools::Itertools;

use super::line::Fields;
use crate::base::error::{FILE_UNREADABLE, Result};
use crate::base::text;
use crate::kafka::MAX_MESSAGE_BYTES;

/// JSON escapes can make a record's text longer than the record.
const MAX_RECORD_BYTES: usize = 2 * MAX_MESSAGE_BYTES;

/// Converts an object's fields, given the line on which it starts.
type Convert<T> = fn(&Fields<'_>, usize) -> Result<T, String>;

/// The file's objects, converted. `wanted` describes one, for messages. The iterator ends after the first error.
pub fn objects<T>(
    path: &Path,
    wanted: &'static str,
    convert: Convert<T>,
) -> Result<impl Iterator<Item = Result<T>> + use<T>> {
    let name = text::name(path);
    let input = text::open(path).map_err(|error| FILE_UNREADABLE.error(error).within(&name))?;
    let input = Box::new(BufReader::with_capacity(64 * 1024, text::as_utf8(AnyDecoder::new(input))));
    let mut reader = Reader { wanted, convert, input, text: Vec::new(), at: 0, line: 1, in_array: false };
    let entries = std::iter::from_fn(move || {
        let next = reader.next().transpose()?;
        Some(next.map_err(|why| FILE_UNREADABLE.error(format_args!("{name}, line {}: {why}", reader.line))))
    });
    Ok(entries.take_while_inclusive(|entry| entry.is_ok()))
}

struct Reader<T> {
    wanted: &'static str,
    convert: Convert<T>,
    input: Box<dyn BufRead + Send>,
    /// A buffer of whole lines. The bytes from `at` on are not yet parsed.
    text: Vec<u8>,
    at: usize,
    /// The line that `at` is on.
    line: usize,
    in_array: bool,
}

impl<T> Reader<T> {
    /// Skips what may stand between records, and reads the next one.
    fn next(&mut self) -> Result<Option<T>, String> {
        while self.at < self.text.len() || self.fill()? {
            let rest = &self.text[self.at..];
            match rest {
                [b'{', ..] => return self.record().map(Some),
                [b'\n', ..] => (self.at, self.line) = (self.at + 1, self.line + 1),
                [b' ' | b'\t' | b'\r' | b',', ..] => self.at += 1,
                [b'#', ..] | [b'/', b'/', ..] => self.at += rest.iter().take_while(|&&byte| byte != b'\n').count(),
                // Concatenated files can each have a byte-order mark.
                [0xef, 0xbb, 0xbf, ..] => self.at += 3,
                [b'[', ..] if !self.in_array => (self.at, self.in_array) = (self.at + 1, true),
                [b']', ..] if self.in_array => (self.at, self.in_array) = (self.at + 1, false),
                _ => return Err(format!("expected {}", self.wanted)),
            }
        }
        if self.in_array { Err("the file ends inside its array".to_owned()) } else { Ok(None) }
    }

    /// serde_json finds where the record ends. It parses from the buffer, as it is much slower on a `Read`.
    fn record(&mut self) -> Result<T, String> {
        let mut stream = serde_json::Deserializer::from_slice(&self.text[self.at..]).into_iter::<Fields>();
        let error = match stream.next().transpose() {
            Ok(fields) => {
                let entry = (self.convert)(&fields.unwrap_or_default(), self.line)?;
                let mut parsed = &self.text[self.at..][..stream.byte_offset()];
                self.at += parsed.len();
                while parsed.skip_until(b'\n').is_ok() && !parsed.is_empty() {
                    self.line += 1;
                }
                return Ok(entry);
            }
            Err(error) => error,
        };
        if error.is_eof() && self.fill()? {
            return self.record();
        }
        let place = |line| format!(" at line {line} column");
        let text = error.to_string().replace(&place(error.line()), &place(self.line + error.line().max(1) - 1));
        Err(format!("it is not valid JSON: {text}"))
    }

    /// Reads lines until the unread text has doubled, so that a long record is parsed only a few times.
    fn fill(&mut self) -> Result<bool, String> {
        self.text.drain(..std::mem::take(&mut self.at));
        let had = self.text.len();
        if had > MAX_RECORD_BYTES {
            return Err(format!("the record has over {MAX_RECORD_BYTES} bytes"));
        }
        while self.text.len() <= (2 * had).min(MAX_RECORD_BYTES) {
            let mut input = (&mut self.input).take(MAX_RECORD_BYTES as u64 + 1);
            if input.read_until(b'\n', &mut self.text).map_err(|error| error.to_string())? == 0 {
                break;
            }
        }
        Ok(self.text.len() > had)
    }
}
