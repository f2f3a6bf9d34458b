//! Text files: `-` for standard input, and the encodings that editors and shells save them in. Those are UTF-8, and
//! UTF-16 as Windows PowerShell writes it.

use std::path::Path;

pub fn is_standard_input(path: &Path) -> bool {
    path == Path::new("-")
}

/// What messages call the file.
pub fn name(path: &Path) -> String {
    if is_standard_input(path) { "standard input".to_owned() } else { path.display().to_string() }
}

pub fn is_utf16(bytes: &[u8]) -> bool {
    matches!(bytes, [0xff, 0xfe, ..] | [0xfe, 0xff, ..])
}

/// The text without its byte-order mark.
pub fn decode(bytes: Vec<u8>) -> Result<String, String> {
    let text = if is_utf16(&bytes) {
        let unit = if bytes[0] == 0xff { u16::from_le_bytes } else { u16::from_be_bytes };
        let (pairs, rest) = bytes.as_chunks();
        let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok().filter(|_| rest.is_empty()).ok_or("it is not valid UTF-16; save it as UTF-8")?
    } else {
        String::from_utf8(bytes).map_err(|error| {
            let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            format!("line {} is not UTF-8; save the file as UTF-8", valid.split(|&byte| byte == b'\n').count())
        })?
    };
    Ok(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))
}
