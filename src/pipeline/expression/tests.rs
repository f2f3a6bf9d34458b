//! Tests of compiling and evaluating expressions.

use bson::{Bson, DateTime, RawBson, RawDocumentBuf, rawdoc};

use super::*;
use crate::base::value::{Typed, field, relaxed};

fn decimal(text: &str) -> RawBson {
    RawBson::Decimal128(text.parse().unwrap())
}

fn priority(label: &str) -> RawBson {
    Typed::Enum { label, labels: "low\0normal\0high" }.to_bson()
}

const LONG: &str = "1234567890123456789012345678901234567890.5";

fn row() -> RawDocumentBuf {
    rawdoc! {
        "price": decimal("19.90"), "quantity": 3, "weight": 0.5, "type": "bike", "odd name": 7, "none": null,
        "at": DateTime::from_millis(86_400_000), "never": DateTime::MAX, "secret": "hunter2",
        "tags": {"b": 1, "c": 2, "a": 3, "d": 4}, "lines": [{"total": decimal("1.50")}, {"total": decimal("4.00")}],
        "gaps": [1, null, 3], "empty": [], "zero": 0, "nan": decimal("NaN"), "always": DateTime::MIN,
        "far": DateTime::from_millis(253_402_214_400_000), "fine": Typed::instant(86_400_000, 250_000),
        "low": priority("low"), "high": priority("high"), "tasks": [{"rank": priority("high")}, {"rank": priority("low")}],
        "shift": Typed::Time("100:00:00").to_bson(), "long": Typed::Decimal(LONG).to_bson(),
    }
}

fn evaluate(text: &str) -> Result<String, String> {
    let (row, parent) = (row(), rawdoc! {"price": 20});
    let value = Expression::compile(text, true)?.evaluate(|input| match input {
        Input::Name(name) | Input::Column(name) => field(&row, name),
        Input::Parent(name) => field(&parent, name),
    })?;
    if let Some(typed) = Typed::of(value.as_raw_bson_ref()) {
        return Ok(match typed {
            Typed::Enum { label, .. } => format!("Enum({label})"),
            _ => format!("{typed:?}"),
        });
    }
    Ok(match value {
        RawBson::Double(number) if !number.is_finite() => number.to_string(),
        RawBson::Decimal128(number) => format!("{number}m"),
        other => relaxed(Bson::try_from(other).unwrap()).to_string(),
    })
}

#[test]
fn expressions_give_their_values() {
    for (text, expected) in [
        ("price * quantity", "59.70m"),
        ("1 * price + 0", "19.90m"),
        ("price * 1.1", "21.890m"),
        ("decimal(price / 3, 2)", "6.63m"),
        ("decimal(2) / 3", "0.6666666666666666666666666666666667m"),
        ("decimal('0.125', 2) - 1", "-0.87m"),
        ("-price", "-19.90m"),
        ("[int(price), double(price), string(price)]", r#"[19,19.9,"19.90"]"#),
        (
            "[price == 19.9, price in [1, 19.9], price < parent.price, price != null, price == 'x']",
            "[true,true,true,true,false]",
        ),
        ("quantity * weight", "1.5"),
        ("quantity / 2", "1"),
        ("type.upperAscii() + '!'", r#""BIKE!""#),
        ("type(type) == string && type(quantity) in [int, double]", "true"),
        ("row['odd name'] + row.quantity", "10"),
        ("[missing == null, has(row.none), has(row.type)]", "[true,false,true]"),
        ("none != null && none > 1", "false"),
        ("row.?none.orValue(4) + row[?'odd name'].orValue(0)", "11"),
        ("at < never && at + duration('24h') == timestamp('1970-01-03T00:00:00Z')", "true"),
        ("tags.map(name, name)", r#"["a","b","c","d"]"#),
        ("tags", r#"{"b":1,"c":2,"a":3,"d":4}"#),
        ("lines.filter(price, price.total > 2).size()", "1"),
        ("lines.exists_one(line, line.total == 4)", "true"),
        ("{'z': math.abs(-1), 'a': tags.?e.orValue(0)}", r#"{"a":0,"z":1}"#),
    ] {
        assert_eq!(evaluate(text).as_deref(), Ok(expected), "{text}");
    }
}

#[track_caller]
fn assert_values(cases: &[(&str, &str)]) {
    let outcomes = cases.iter().map(|(text, expected)| (text, evaluate(text), expected));
    let wrong: Vec<_> = outcomes.filter(|(_, outcome, expected)| outcome.as_deref() != Ok(**expected)).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn macros_and_optionals_keep_cels_meaning() {
    assert_values(&[
        ("[1, 2, 3].map(x, x > 1, [x, x * quantity])", "[[2,6],[3,9]]"),
        ("[1, 2].map(x, [10].map(y, [5].map(x, x + y)[0] + x))", "[[16],[17]]"),
        ("[empty.all(x, false), empty.exists(x, true), [1, 1].exists_one(x, x == 1)]", "[true,false,false]"),
        ("[[0, 1].exists(x, 1 / x == 1), [0, 1].all(x, 1 / x == 2), 1 / zero > 0 || true]", "[true,false,true]"),
        ("[tags.?a.optMap(x, x + 1), tags.?e.optMap(x, x + 1), tags.?a.optFlatMap(x, gaps[?x])]", "[4,null,null]"),
        ("[[?tags.?e, ?tags.?a], {?'x': tags.?e, ?'y': tags.?b}]", r#"[[3],{"y":1}]"#),
        ("[lines[?0].total.hasValue(), lines[?5].total.hasValue(), has(lines[?0].total)]", "[true,false,true]"),
        ("[tags.?a == 3, tags.?a > 2, tags.?e.or(tags.?b).value()]", "[true,true,1]"),
        ("[{1: 'a'}[1u], gaps[2u], 'a' in tags, size(tags), type.size()]", r#"["a",3,true,4,4]"#),
        ("[math.greatest(1, 2.5), math.least(3, 1, 2), math.least([4]), math.greatest(7)]", "[2.5,1,4,7]"),
        ("type(type(tags)) == string", "false"),
        ("[type(none) == null_type, type(at) == google.protobuf.Timestamp, type(tags) == map]", "[true,true,true]"),
        ("'%s/%d'.format([none, 2]) + strings.quote('a') + base64.encode(b'a')", r#""null/2\"a\"YQ==""#),
    ]);
}

#[test]
fn null_passes_through_as_in_sql() {
    let nulls = "none + 1; price * none; 'a' + none; -none; none / 0; at - none; none > 1; price <= none; none >= none; \
        low < none; tags.?e > 1; none.a.b; tags.e; tags.e.f + 1; tags['e']; tags[none]; none[0]; empty[0].id; \
        empty[size(empty) - 1]; {1: 2}[3]; 1 in none; size(none); int(none); string(none); decimal(none, 2); \
        decimal(price, none); timestamp(none).getFullYear(); at.getHours(none); none.trim(); type.contains(none); \
        math.abs(none); math.greatest(1, none); math.least(gaps); math.least(empty); ['a', none].join(); \
        '%d'.format([none]); {none: 1}; none.map(x, x); none.filter(x, true); none.all(x, true); \
        none.exists(x, true); none.exists_one(x, true); gaps.all(x, x > 0); gaps.exists(x, x > 3); \
        sha256(none); none.lower(); none.upper(); none.distinct(); none.flatten(); gaps.flatten(none); none.sort(); \
        none.reverse(); none.slice(0, 1); gaps.slice(none, 1); none.join(); ['a'].join(none); \
        !none; none && true; true && none; none || false; false || none; none && none; !(none > 1)";
    assert_values(&nulls.split("; ").map(|text| (text, "null")).collect::<Vec<_>>());
    assert_values(&[
        ("[none && false, false && none, none || true, true || none]", "[false,false,true,true]"),
        ("none > 1 ? 'then' : 'else'", r#""else""#),
        ("[none == null, none != 1, none == 1, tags.e == null, none + 1 == null]", "[true,true,false,true,true]"),
        ("[none in [1], none in gaps]", "[false,true]"),
        ("[has(none.a), has(tags.e.f), has({'a': null}.a), none.?a.orValue(1)]", "[false,false,true,1]"),
        ("[gaps.filter(x, x > 1), gaps.map(x, x * 2)]", "[[3],[2,null,6]]"),
        ("[gaps.exists(x, x > 2), gaps.all(x, x > 2), gaps.exists_one(x, x > 2)]", "[true,false,true]"),
    ]);
}

#[test]
fn lists_compare_their_items_as_operators_do() {
    assert_values(&[
        ("[1, 1.0, 1u, decimal('1.00'), '1', null, null, 0, -0.0, true].distinct()", r#"[1,"1",null,0,true]"#),
        ("[19.9, price, 9007199254740992, 9007199254740993].distinct()", "[19.9,9007199254740992,9007199254740993]"),
        ("[[1], [1.0], {'a': 1, 'b': 2}, {'b': 2.0, 'a': 1}].distinct()", r#"[[1],{"a":1,"b":2}]"#),
        ("[[low, 'low', high], [shift, '100:00'], [long, long + 0]].map(x, size(x.distinct()))", "[2,1,1]"),
        ("[[at, fine, timestamp('1970-01-02T01:00:00+01:00')], [never, never]].map(x, size(x.distinct()))", "[2,1]"),
        ("size([nan, nan].distinct())", "2"),
        ("[nan, price, 20u, null, 3, 0.5].sort().map(x, string(x))", r#"[null,"0.5","3","19.90","20","NaN"]"#),
        (
            "[[2, 1.0, 1].sort(), [true, false].sort(), empty.sort(), [null].sort()]",
            "[[1.0,1,2],[false,true],[],[null]]",
        ),
        ("[never, fine, always, at].sort() == [always, at, fine, never]", "true"),
        ("[b'b', b'ab'].sort() == [b'ab', b'b']", "true"),
        ("[high, 'normal', low].sort().join(' ')", r#""low normal high""#),
        ("[shift, '99:00'].sort()[0]", r#""99:00""#),
        ("[[high], [low, low]].flatten().distinct().sort().reverse().slice(0, 1)[0]", "Enum(high)"),
        ("[[gaps, null].flatten(), [gaps].flatten(0), gaps.slice(3, 3)]", "[[1,null,3,null],[[1,null,3]],[]]"),
        ("[sha256(low) == sha256('low'), sha256('é') == sha256(b'\\xc3\\xa9'), low.upper()]", r#"[true,true,"LOW"]"#),
    ]);
}

#[test]
fn the_kind_of_a_result_is_known_only_if_it_is_certain() {
    for (kind, texts) in [
        (Some(Kind::Bool), "a > b; a in b; !a; a || b; has(row.a); has(a.b); a.all(x, x); a.exists_one(x, x)"),
        (Some(Kind::Number), "int(a); a + 1; 1.5 - a; a * b; -(a / b); a == 0 ? null : 1 / a"),
        (Some(Kind::Text), "a.lower(); sha256(a); a + '-' + b; a ? 'x' : string(b); a.trim().reverse()"),
        (Some(Kind::Array), "a.map(x, x); a.filter(x, x); a.split(',').reverse(); a.sort(); a + [1]"),
        (Some(Kind::Date), "timestamp(a); a + timestamp(b)"),
        (None, "a; a.b; a[0]; null; a + b; -a; timestamp(a) - b; a ? 1 : 'x'; a ? 1 : b; a.reverse()"),
        (None, "row.?a.orValue(1); a.?b.optMap(x, x); a.?b.optFlatMap(x, x); duration(a)"),
    ] {
        for text in texts.split("; ") {
            assert_eq!(Expression::compile(text, false).unwrap().kind(), kind, "{text}");
        }
    }
    // One side fixes the kind of a sum, because `+` does not mix kinds.
    let values = ["1", "'a'", "b'a'", "[1]", "{'a': 1}", "at", "true"];
    for (a, b) in values.iter().flat_map(|a| values.iter().map(move |b| (a, b))).filter(|(a, b)| a != b) {
        assert!(evaluate(&format!("{a} + {b}")).is_err(), "{a} + {b}");
    }
}

/// In a table with a column "Gives", each example gives the result in the same place, or else the row's only result.
#[test]
fn the_manual_has_a_true_example_of_every_function() {
    let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/expressions.md")).unwrap();
    let spans = |cell: &str| Vec::from_iter(cell.split('`').skip(1).step_by(2).map(|span| span.replace("\\|", "|")));
    let tables = page.split("\n\n").filter(|block| block.contains("| Gives |"));
    let (mut called, mut wrong) = (Vec::new(), Vec::new());
    for line in tables.flat_map(|table| table.lines().skip(2)) {
        let cells: Vec<_> = line.split(" | ").collect();
        let (examples, results) = (spans(cells[0]), spans(cells[1]));
        assert!(!examples.is_empty() && [1, examples.len()].contains(&results.len()), "{line}");
        for (example, result) in examples.iter().zip(results.iter().cycle()) {
            let outcome = evaluate(example);
            if outcome.is_err() || outcome != evaluate(result) {
                wrong.push(format!("{example} gives {outcome:?}, not {result}"));
            }
            called.push(format!(" {example}"));
        }
    }
    let macros = "has .all .exists .exists_one .existsOne .map .filter .optMap .optFlatMap math.greatest math.least";
    for name in functions::FUNCTIONS.iter().map(|(names, ..)| *names).chain([macros]).flat_map(|it| it.split(' ')) {
        let start = if name.starts_with('.') { "" } else { r"[^.\w]" };
        let call = regex::Regex::new(&format!(r"{start}{}\(", regex::escape(name))).unwrap();
        if !called.iter().any(|example| call.is_match(example)) {
            wrong.push(format!("{name} has no example"));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn usual_join_keys_can_be_computed() {
    let row = rawdoc! {
        "email": "Zoé@X.org", "code": " a1\t", "text": "042", "attrs": {"owner": {"id": 7}}, "tags": ["A", null],
        "paid_at": Typed::instant(86_400_000, 250_000), "csv": "1,2",
    };
    for (text, expected) in [
        ("email.lowerAscii()", RawBson::from("zoé@x.org")),
        ("code.trim()", "a1".into()),
        ("int(text)", 42_i64.into()),
        ("decimal(text)", decimal("42")),
        ("attrs.owner.id", 7_i64.into()),
        ("string(paid_at).substring(0, 10)", "1970-01-02".into()),
        ("tags.map(t, t.lowerAscii())", bson::rawbson!(["a", null])),
        ("csv.split(',').map(x, int(x))", bson::rawbson!([1_i64, 2_i64])),
    ] {
        let expression = Expression::compile(text, false).unwrap();
        let read = |input: &Input| if let Input::Name(name) = input { field(&row, name) } else { None };
        assert_eq!(expression.evaluate(read), Ok(expected), "{text}");
        assert_eq!(expression.evaluate(|_| None), Ok(RawBson::Null), "{text}");
    }
}

#[test]
fn far_and_infinite_dates_have_differences() {
    assert_values(&[
        ("[(far - at).getHours() / 24, at - far < duration('-1h')]", "[2932895,true]"),
        ("far - at", "253402128000000"),
        ("at + (far - at) == far && (far - at) - (far - at) == duration('0s')", "true"),
        ("[(far + duration('24h')).getFullYear(), duration('24h') + far > far]", "[10000,true]"),
        ("[never - at > far - at, always - at < duration('0s'), at - always == never - always]", "[true,true,true]"),
        ("[never - duration('1h') == never, at + (always - at) == timestamp('-infinity')]", "[true,true]"),
        ("at - never", "-inf"),
        ("(never - at).getHours() / 24", "inf"),
        ("never.getFullYear('Europe/Rome')", "inf"),
        ("[string(never), string(always), never.getMonth()]", r#"["infinity","-infinity",null]"#),
    ]);
}

#[test]
fn a_timestamp_is_read_in_utc_unless_a_zone_is_given() {
    assert_values(&[(
        "[timestamp('2031-01-01T01:15:00+05:30')].map(t, [string(t), t.getFullYear(), t.getHours(), t.getHours('+05:30')])",
        r#"[["2030-12-31T19:45:00Z",2030,19,1]]"#,
    )]);
}

#[test]
fn nan_is_the_greatest_number() {
    assert_values(&[
        ("[nan < 1, nan <= price, nan < long, nan < double('inf'), nan < nan]", "[false,false,false,false,false]"),
        ("[nan > 1, price < nan, weight <= nan, nan >= nan]", "[true,true,true,true]"),
        ("[nan == nan, nan == price, math.least(nan, 2)]", "[false,false,2]"),
        ("decimal(nan * price, 2)", "NaN"),
    ]);
}

#[test]
fn typed_values_are_used_whole() {
    let long = format!("Decimal({LONG:?})");
    assert_values(&[
        ("[fine > at, fine == at, fine - at == duration('250us'), fine < never]", "[true,false,true,true]"),
        ("fine + duration('1ns')", "Instant { millis: 86400000, nanos: 250001 }"),
        ("timestamp('1969-12-31T23:59:59.9995Z')", "Instant { millis: -1, nanos: 500000 }"),
        ("fine - duration('250us')", r#"{"$date":"1970-01-02T00:00:00Z"}"#),
        ("[low < high, high > 'normal', 'normal' >= low, low <= 'low', low > '']", "[true,true,true,true,true]"),
        ("[shift > '99:00:00', '20:00' < shift, row.?high > 'low']", "[true,true,true]"),
        ("[low == 'low', low != high, low in ['low'], 'low' in [low], [low] == ['low']]", "[true,true,true,true,true]"),
        ("[low + '!', high.upperAscii(), size(shift), type(low) == string]", r#"["low!","HIGH",9,true]"#),
        ("[{low: 1}, {'high': 2}[high], high in {'high': 2}]", r#"[{"low":1},2,true]"#),
        ("tasks.filter(task, task.rank > 'low').map(task, task.rank).join()", r#""high""#),
        ("quantity > 1 ? high : low", "Enum(high)"),
        ("tasks[1].rank", "Enum(low)"),
        ("row.?none.orValue(low)", "Enum(low)"),
        ("math.greatest(tasks.map(task, task.rank))", "Enum(high)"),
        ("true ? shift : null", r#"Time("100:00:00")"#),
        ("true ? long : 0", &long),
        ("long - decimal('1234567890123456789012345678901234567890')", "0.5m"),
        ("[long > 2, long + 1 > long, long in [long + 0], type(long) == type(price)]", "[true,true,true,true]"),
        ("long * 1", "1.234567890123456789012345678901235E+39m"),
        ("string(long)", &format!("{LONG:?}")),
    ]);
}

#[test]
fn a_bad_expression_is_refused_with_the_reason() {
    let (nested, chained) = ("(".repeat(4000) + "1" + &")".repeat(4000), "1+".repeat(4000) + "1");
    for (text, reason) in [
        ("price >", "not CEL"),
        ("type = 'bike'", "not CEL"),
        ("", "not CEL"),
        ("upper(type)", "write x.upper()"),
        ("sha256(type, 1)", "sha256() takes 1 argument, not 2"),
        ("gaps.slice(1)", "slice() takes 2 arguments, not 1"),
        ("gaps.flatten(1, 2)", "flatten() takes 0 or 1 arguments, not 2"),
        ("gaps.sort(1)", "sort() takes no arguments, not 1"),
        ("gaps.sortBy(x, x)", "no function sortBy()"),
        ("type.toUpperCase()", "no function toUpperCase()"),
        ("size(type, 1)", "size() takes 1 argument, not 2"),
        ("type.substring()", "substring() takes 1 or 2 arguments, not 0"),
        ("type.trim(' ')", "trim() takes no arguments, not 1"),
        ("math.round(weight, 2)", "math.round() takes 1 argument, not 2"),
        ("decimal(price, 1, 2)", "decimal() takes 1 or 2 arguments, not 3"),
        ("price.decimal()", "write decimal(x)"),
        ("trim(type)", "write x.trim()"),
        ("lines[-1]", "cannot be negative"),
        ("Thing{a: 1}", "no message types"),
        (&nested, "Recursion limit"),
        (&chained, "Recursion limit"),
        (&"x".repeat(9000), "split it up"),
    ] {
        let error = Expression::compile(text, false).unwrap_err();
        assert!(error.contains(reason), "{text:.40}: {error}");
    }
}

#[test]
fn a_failure_names_its_cause_and_its_inputs_and_quotes_no_value() {
    for (text, reason, inputs) in [
        ("quantity + price / zero", "division by zero", "value of zero"),
        ("quantity > 0 && secret + 1 > 0", "`+` cannot take string and int", "value of secret"),
        ("none > 1 || secret > parent.price", "`>` cannot take string and int", "values of secret and parent.price"),
        ("int(secret)", "int() needs", "value of secret"),
        ("timestamp(secret)", "timestamp() needs", "value of secret"),
        ("decimal(secret)", "decimal() needs", "value of secret"),
        ("at.getHours(secret)", "time zone", "values of at and secret"),
        ("secret.substring(40)", "within the text", "value of secret"),
        ("secret.a", "the cast `json`", "value of secret"),
        ("quantity ? price : weight", "true or false, not int", "value of quantity"),
        ("secret.all(x, x)", "a list or a map", "value of secret"),
        ("lines.map(line, [line].map(x, x.total.trim()))", "trim() cannot take decimal", "value of lines"),
        ("lines.map(line, line.total / zero)", "division by zero", "value of zero"),
        ("low < secret", "none of its labels", "values of low and secret"),
        ("shift < 'noon'", "no time", "value of shift"),
        ("low < 1", "`<` cannot take string and int", "value of low"),
        ("[secret].slice(0, 2)", "within the list", "value of secret"),
        ("[secret].slice(1, 0)", "within the list", "value of secret"),
        ("[secret].slice(-1, 1)", "within the list", "value of secret"),
        ("[secret].slice(0, secret)", "slice() cannot take list and int and string", "value of secret"),
        ("[secret].flatten(-1)", "0 or more", "value of secret"),
        ("[1, secret, 2].sort()", "cannot order the items: `>` cannot take", "value of secret"),
        ("[[secret]].sort()", "cannot order the items", "value of secret"),
        ("[low, secret].sort()", "none of its labels", "values of low and secret"),
        ("secret.distinct()", "distinct() cannot take string", "value of secret"),
        ("[secret, 1].join()", "join() cannot take", "value of secret"),
        ("sha256(quantity)", "sha256() cannot take int", "value of quantity"),
        ("never - never", "infinity less infinity", "value of never"),
        ("9223372036854775807 + quantity", "out of range", "value of quantity"),
    ] {
        let error = evaluate(text).unwrap_err();
        assert!(error.contains(reason) && error.ends_with(inputs) && !error.contains("hunter2"), "{text}: {error}");
    }
}

#[test]
fn comparisons_are_listed_where_both_sides_are_known() {
    let side = |operand: &Operand| match operand {
        Operand::Field(input, name) => format!("{input:?}.{name}"),
        Operand::Input(Input::Name(name)) => name.clone(),
        Operand::Input(input) => format!("{input:?}"),
        Operand::Known(kind) => format!("{kind:?}"),
    };
    for (text, expected) in [
        ("a == 1 && 'x' < b && row.c >= parent.d", r#"a Number, Text b, Column("c") Parent("d")"#),
        ("a in [-1.5, 'x', null, b, c + 1] || a in b", "a Number, a Text, a b"),
        ("a > timestamp(b) || a != decimal('1') || a <= b.trim()", "a Date, a Number, a Text"),
        ("!a || (b ? c : d) || e", "e Bool, a Bool, b Bool"),
        ("a == null || has(row.a) || a + 1 == 2 || a > duration('1h')", ""),
        ("a.b == 1 || row.?a.orValue(1) == 1", r#"Name("a").b Number, Column("a") Number"#),
        ("type(a) == string ? a == 'x' : a && b == true", "b Bool"),
        ("list.exists(a, a == 1 && b == 2)", "b Number"),
    ] {
        let expression = Expression::compile(text, true).unwrap();
        let found: Vec<_> = expression.comparisons().iter().map(|[a, b]| format!("{} {}", side(a), side(b))).collect();
        assert_eq!(found.join(", "), expected, "{text}");
    }
}

#[test]
fn sums_are_exact_up_to_34_digits() {
    let sum = |values: &[RawBson]| Sum::of(values.iter().map(RawBson::as_raw_bson_ref))?.total();
    assert_eq!(sum(&[RawBson::Null]), Ok(RawBson::Null));
    assert_eq!(sum(&[1.into(), RawBson::Null, 2_i64.into()]), Ok(RawBson::Int64(3)));
    assert_eq!(sum(&[i64::MAX.into(), 1.into()]), Ok(decimal("9223372036854775808")));
    assert_eq!(sum(&[decimal("0.10"), decimal("0.2"), 1.into()]), Ok(decimal("1.30")));
    assert_eq!(sum(&[decimal("0.5"), 0.25.into(), 1.into()]), Ok(RawBson::Double(1.75)));
    let third = decimal("6.666666666666666666666666666666667");
    assert_eq!(sum(&[third.clone(), third]), Ok(decimal("13.33333333333333333333333333333333")));
    assert_eq!(sum(&[decimal("1E+40"), decimal("0.1"), decimal("-1E+40")]), Ok(decimal("0.1")));
    assert_eq!(
        sum(&[decimal(&"9".repeat(34)), decimal("0.9")]),
        Ok(decimal("1.000000000000000000000000000000000E+34"))
    );
    let [long, less] = [LONG, &format!("-{LONG}")].map(|text| Typed::Decimal(text).to_bson());
    assert_eq!(sum(&[long, 2.into(), less]), Ok(decimal("2.0")));
    assert!(sum(&["1".into()]).is_err());
}

/// Evaluates over inputs of 30,000 items each, with fewer steps than the service allows, to be quick in a debug build.
fn evaluate_long(text: &str) -> Result<String, String> {
    let numbers = || 0..30_000;
    let name = |number: i32| bson::raw::CString::try_from(format!("k{number}")).unwrap();
    let row = rawdoc! {
        "xs": numbers().collect::<bson::RawArrayBuf>(), "text": "x".repeat(30_000), "price": decimal("19.90"),
        "names": numbers().map(|number| format!("k{number}")).collect::<bson::RawArrayBuf>(),
        "table": numbers().map(|number| (name(number), number)).collect::<RawDocumentBuf>(),
        "vast": Typed::Decimal("1E+2000000000").to_bson(),
    };
    let value = Expression::compile(text, false)?.evaluate_within(Budget::new(5_000_000), |input| match input {
        Input::Name(name) | Input::Column(name) | Input::Parent(name) => field(&row, name),
    })?;
    Ok(relaxed(Bson::try_from(value).unwrap()).to_string())
}

#[test]
fn linear_expressions_stay_within_the_budget() {
    for (text, expected) in [
        ("size(xs.filter(x, x % 2 == 0).map(x, x * 2 + 1))", "15000"),
        ("xs.exists_one(x, x in [-1, 7, 30000])", "true"),
        ("xs.all(x, has(row.xs) && row.?xs.orValue([])[x] == x && x < size(xs))", "true"),
        ("names.all(name, name in table && table[name] >= 0)", "true"),
        (r"size(names.filter(name, name.matches('^\\w1[0-9]$') || name.matches('^k2$')))", "11"),
        ("size(names.join(',').split(',') + xs)", "60000"),
        ("size(table.map(key, key))", "30000"),
        ("[size((xs + xs).distinct()), size(names.distinct()), size([xs, xs].flatten())]", "[30000,30000,60000]"),
        ("size(xs.map(x, {'id': [x]}).distinct())", "30000"),
        ("xs.reverse().sort() == xs && xs.all(x, xs.slice(x, x + 1)[0] == x)", "true"),
        ("[text.indexOf('y'), size(text.replace('x', text, 2)), vast > 1]", "[-1,89998,true]"),
    ] {
        assert_eq!(evaluate_long(text).as_deref(), Ok(expected), "{text}");
    }
}

#[test]
fn costly_expressions_fail_at_a_limit() {
    let doubled = |start: &str, step: &str| format!("size([{start}]{}) > 0", format!(".map(a, {step})").repeat(40));
    let (steps, memory) = ("the limit of 5000000 steps", "the limit of 128 MiB of memory");
    for (text, limit) in [
        ("xs.all(a, xs.all(b, true))", steps),
        ("xs.exists(a, xs.exists(b, false)) || true", steps),
        ("xs.exists_one(a, xs.exists_one(b, false))", steps),
        ("xs.map(a, xs.filter(b, false))", steps),
        ("xs.filter(a, a in xs)", steps),
        ("xs.all(a, size(xs + xs) > 0)", steps),
        ("xs.all(a, text.contains('x'))", steps),
        ("xs.all(a, table.exists(key, true))", steps),
        ("xs in xs.map(a, price)", steps),
        ("(text + text + text + text + text + text).indexOf(text + text + 'y')", steps),
        ("vast + 1", steps),
        ("xs.all(a, size(xs.reverse()) > 0)", steps),
        ("xs.all(a, sha256(text) != '')", steps),
        ("xs.map(a, text).sort()", steps),
        ("xs.slice(0, 500).map(a, [text, double('NaN')]).distinct()", steps),
        ("xs.map(a, xs).flatten()", memory),
        ("xs.map(a, xs).distinct()", memory),
        (&doubled("price", "a * a"), steps),
        ("xs.map(a, xs)", memory),
        ("xs.map(a, text)", memory),
        ("xs.map(a, xs) == []", memory),
        ("{xs.map(a, xs): 1}", memory),
        ("size(xs.map(a, xs + xs))", memory),
        ("names.join(text)", memory),
        ("text.replace('', text)", memory),
        (&doubled("text", "a + a"), memory),
        (&doubled("xs", "a + a"), memory),
    ] {
        let error = evaluate_long(text).unwrap_err();
        assert!(error.contains(limit), "{text}: {error}");
    }
    assert!(Sum::of([Typed::Decimal("1E+2000000000").to_bson().as_raw_bson_ref()].into_iter()).is_err());
}
