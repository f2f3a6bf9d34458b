//! Finds a field that an object has twice. A JSON parser keeps only the last, so the first would be compared with nothing.

use std::collections::HashSet;

/// The line and the name of the first repeated field. `text` is valid JSON values, with comments between them.
pub fn first(text: &str) -> Option<(usize, String)> {
    let (mut rest, mut objects) = (text, Vec::<HashSet<String>>::new());
    while let Some(start) = rest.find(['{', '}', '"', '#', '/']) {
        rest = &rest[start..];
        let mut length = 1;
        match rest.as_bytes()[0] {
            b'{' => objects.push(HashSet::new()),
            b'}' => drop(objects.pop()),
            b'"' => {
                let mut strings = serde_json::Deserializer::from_str(rest).into_iter::<String>();
                let name = strings.next()?.ok()?;
                length = strings.byte_offset();
                if rest[length..].trim_start().starts_with(':') && !objects.last_mut()?.insert(name.clone()) {
                    return Some((text[..text.len() - rest.len()].split('\n').count(), name));
                }
            }
            _ => length = rest.find('\n')?,
        }
        rest = &rest[length..];
    }
    None
}
