//! Reads an events file as a stream, however it was saved: gzipped, with a byte-order mark, CRLF, blank lines or
//! comments, indented over many lines, or as one JSON array.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use deko::read::AnyDecoder;

use super::{Entry, line};
use crate::base::error::{FILE_UNREADABLE, Result};
use crate::base::text;
use crate::kafka::MAX_MESSAGE_BYTES;

/// JSON escapes can make a record's text longer than the record.
const MAX_RECORD_BYTES: usize = 2 * MAX_MESSAGE_BYTES;

/// The path `-` is standard input. The iterator ends after the first error.
pub fn read(path: &Path) -> Result<impl Iterator<Item = Result<Entry>> + use<>> {
    let name = text::name(path);
    let input = text::open(path).map_err(|error| FILE_UNREADABLE.error(error).within(&name))?;
    let input = Box::new(BufReader::with_capacity(64 * 1024, text::as_utf8(AnyDecoder::new(input))));
    let mut reader = Some(Reader { input, text: Vec::new(), at: 0, line: 1, in_array: false });
    Ok(std::iter::from_fn(move || {
        let next = reader.as_mut()?.next().transpose()?;
        Some(next.map_err(|why| {
            let line = reader.take().map_or(0, |reader| reader.line);
            FILE_UNREADABLE.error(format_args!("{name}, line {line}: {why}"))
        }))
    }))
}

struct Reader {
    input: Box<dyn BufRead + Send>,
    /// A buffer of whole lines. The bytes from `at` on are not yet parsed.
    text: Vec<u8>,
    at: usize,
    /// The line that `at` is on.
    line: usize,
    in_array: bool,
}

impl Reader {
    fn next(&mut self) -> Result<Option<Entry>, String> {
        loop {
            if self.at == self.text.len() {
                self.fill()?;
            }
            let rest = &self.text[self.at..];
            let length = match rest {
                [] if self.in_array => return Err("the file ends inside its array".to_owned()),
                [] => return Ok(None),
                [b' ' | b'\t' | b'\r' | b'\n' | b',', ..] => 1,
                [b'#', ..] | [b'/', b'/', ..] => rest.iter().take_while(|&&byte| byte != b'\n').count(),
                // Concatenated files can each have a byte-order mark.
                [0xef, 0xbb, 0xbf, ..] => 3,
                [b'[', ..] | [b']', ..] if self.in_array == (rest[0] == b']') => {
                    self.in_array = !self.in_array;
                    1
                }
                [b'{', ..] => match self.record()? {
                    Some(entry) => return Ok(Some(entry)),
                    None => continue,
                },
                _ => {
                    return Err(
                        r#"expected a record such as {"topic": "...", "key": "...", "value": "..."}"#.to_owned()
                    );
                }
            };
            self.advance(length);
        }
    }

    /// Returns `None` if the record was incomplete and more input has been read. The caller then tries again.
    fn record(&mut self) -> Result<Option<Entry>, String> {
        let mut stream = serde_json::Deserializer::from_slice(&self.text[self.at..]).into_iter::<line::Fields>();
        let error = match stream.next().transpose() {
            Ok(fields) => {
                let (topic, message) = line::from_json(&fields.unwrap_or_default())?;
                let (line, length) = (self.line, stream.byte_offset());
                self.advance(length);
                return Ok(Some(Entry { line, topic, message }));
            }
            Err(error) => error,
        };
        if error.is_eof() && self.fill()? {
            return Ok(None);
        }
        let place = |line| format!(" at line {line} column");
        let text = error.to_string().replace(&place(error.line()), &place(self.line + error.line().max(1) - 1));
        Err(format!("the record is not valid JSON: {text}"))
    }

    fn advance(&mut self, length: usize) {
        let mut passed = &self.text[self.at..self.at + length];
        self.line += usize::from(passed.ends_with(b"\n"));
        while passed.skip_until(b'\n').is_ok() && !passed.is_empty() {
            self.line += 1;
        }
        self.at += length;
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
