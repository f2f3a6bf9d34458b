//! Reads text input. The path `-` means standard input, and a file may be UTF-8 or UTF-16.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

pub const BYTE_ORDER_MARK: &str = "\u{feff}";

pub fn is_standard_input(path: &Path) -> bool {
    path == Path::new("-")
}

/// The file's name for use in messages.
pub fn name(path: &Path) -> String {
    if is_standard_input(path) { "standard input".to_owned() } else { path.display().to_string() }
}

pub fn open(path: &Path) -> io::Result<Box<dyn Read + Send>> {
    Ok(if is_standard_input(path) { Box::new(io::stdin()) } else { Box::new(File::open(path)?) })
}

/// Drops a byte-order mark, and converts UTF-16 that has a mark, as Windows PowerShell writes it. Other bytes are left
/// unchanged, so that a file in another encoding fails instead of losing characters.
pub fn as_utf8(input: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input)
}

/// Reads all the input as text. More than `max_bytes` fails with `ErrorKind::FileTooLarge`.
pub fn read(input: io::Result<impl Read>, max_bytes: usize) -> io::Result<String> {
    let mut bytes = Vec::new();
    if as_utf8(input?).take(max_bytes as u64 + 1).read_to_end(&mut bytes)? > max_bytes {
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, format!("it has over {max_bytes} bytes")));
    }
    String::from_utf8(bytes).map_err(|error| {
        let line = error.as_bytes()[..error.utf8_error().valid_up_to()].split(|&byte| byte == b'\n').count();
        io::Error::other(format!("line {line} is not UTF-8; save the file as UTF-8"))
    })
}

/// Reads a file of settings or secrets.
pub fn read_file(path: impl AsRef<Path>) -> io::Result<String> {
    read(File::open(path), 16 << 20)
}
