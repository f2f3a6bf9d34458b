//! Tests of reading and writing events files.

use std::io::Write;

use super::{Entry, Item, read, record_line};
use crate::base::error::{FILE_UNREADABLE, Result};
use crate::kafka::{Message, Partition, Record};

const CLEAN: &str = r#"{"topic":"a","key":"{\"id\":1}","value":"{\"é\":2.50}","headers":{"h":"x"}}
{"topic":"b","key":null,"value":null}
"#;

fn entries(bytes: &[u8]) -> Result<Vec<Entry>> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    let record = |item| if let Item::Record(entry) = item { entry } else { panic!("{item:?}") };
    read(file.path())?.map(|item| item.map(record)).collect()
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn files_as_people_save_them_read_like_clean_ones() {
    let first = Message {
        key: Some(r#"{"id":1}"#.into()),
        value: Some(r#"{"é":2.50}"#.into()),
        headers: vec![("h".into(), "x".into())],
    };
    let records: Vec<serde_json::Value> = CLEAN.lines().map(|line| line.parse().unwrap()).collect();
    let variants: [(Vec<u8>, _); 9] = [
(format!("// One\n# Two\n{CLEAN}").into(), [3, 4]),
        (CLEAN.trim_end().into(), [1, 2]),
        (format!("\u{feff}\r\n{}", CLEAN.replace('\n', "\r\n \r\n")).into(), [2, 4]),
        (CLEAN.split_inclusive('\n').flat_map(gzip).collect(), [1, 2]),
        (format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect(), [1, 2]),
        (format!("{:#}\n{:#}", records[0], records[1]).into(), [1, 9]),
        (serde_json::to_vec(&records).unwrap(), [1, 1]),
        (serde_json::to_vec_pretty(&records).unwrap(), [2, 10]),
        (r#"{"topic":"a","offset":7,"key":{"id":1},"value":{"é":2.50},"headers":{"h":"x"}} {"topic":"b","value":null}"#.into(), [1, 1]),
    ];
    for (bytes, lines) in variants {
        let expected = vec![
            Entry { line: lines[0], topic: "a".into(), message: first.clone(), ..Entry::default() },
            Entry { line: lines[1], topic: "b".into(), ..Entry::default() },
        ];
        assert_eq!(entries(&bytes), Ok(expected), "{}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn any_bytes_survive_a_line() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut bytes = || (0..random.usize(..4)).map(|_| random.u8(..160)).collect::<Vec<_>>();
    for number in 0..200 {
        let names = if number % 2 == 0 { &["h"][..] } else { &["h", "a", "h"] };
        let headers = names.iter().map(|name| (name.to_string(), bytes())).collect();
        let message = Message { key: Some(bytes()), value: Some(bytes()), headers };
        let line = record_line(&Partition::new("t", number), &Record { offset: 7, time: -1, message: message.clone() });
        let expected = Entry { line: 1, topic: "t".into(), partition: Some(number), time: Some(-1), message };
        assert_eq!(entries(line.to_string().as_bytes()), Ok(vec![expected]));
    }
}

#[test]
fn a_bad_line_is_named() {
    let cases = [
        (r#"{"topic":"a","vaule":"x"}"#, "no `value`"),
        (r#"{"value":"x"}"#, "needs a `topic`"),
        (r#"{"topic":"a","valueBase64":"?"}"#, "not base64"),
        (r#"{"topic":"a","value":"#, "not valid JSON"),
        (r#"{"topic":"a","value":null,"partition":-1}"#, "`partition` is not"),
        (r#"{"topic":"a","value":null,"timestamp":"noon"}"#, "`timestamp` is neither"),
        (r#"{"topic":"a","value":null,"headers":[{"value":"x"}]}"#, "needs a `name`"),
        (r#"{"schemaId":"1"}"#, "missing field `schemaType`"),
        (r#"{"incomplete":"FD_RTVU_E0015"}"#, "record it again"),
        ("topic,key,value", "expected a record"),
        ("[", "ends inside its array"),
    ];
    for (line, why) in cases {
        let error = entries(format!("{CLEAN}{line}").as_bytes()).unwrap_err();
        assert!(
            error.is(FILE_UNREADABLE) && error.message.contains("line 3: ") && error.message.contains(why),
            "{error}"
        );
    }
    let whole = gzip(CLEAN);
    assert!(entries(&whole[..whole.len() - 4]).unwrap_err().is(FILE_UNREADABLE));
}
