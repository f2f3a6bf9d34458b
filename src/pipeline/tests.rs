//! Tests of loading, validating and planning a pipeline.

use super::load::{from_spec, parse};
use crate::base::error::PIPELINE_INVALID;

const SHOP: &str = "\
apiVersion: viewkeeper.dev/v1alpha1
kind: Pipeline
metadata:
  name: shop
spec:
  projections:
    - name: customer
      topic: shop.customer
      key: [id]
      columns: [id, name, email]
    - name: order
      topic: shop.order
      key: [order_id]
      format: debezium-flat
      types: {total: decimal(2) or null}
  views:
    - name: customers
      from: customer
      fields: [id, name]
      rename: {name: fullName}
      indexes: [{fields: [fullName, -orders.total]}]
      embed:
        - as: orders
          many: order
          match: {customer_id: id}
          sort: [-total]
        - as: orders.buyer
          one: customer
          match: {id: id}
";

#[track_caller]
fn refusal(text: &str) -> String {
    let error = parse(text).expect_err(text);
    assert!(error.is(PIPELINE_INVALID), "{error}");
    error.message
}

#[test]
fn each_mistake_has_its_place_and_a_suggestion() {
    let deep = format!("as: {}", ["orders"; 17].join("."));
    // Each case: the text to replace, its replacement, the start of the message, and another part of the message.
    let cases = [
        ("v1alpha1", "v1", "line 1, column 1, apiVersion:", "viewkeeper.dev/v1alpha1"),
        ("kind: Pipeline\n", "", "line 1, column 1:", "add `kind: Pipeline`"),
        ("name: shop", "name: my shop", "line 4, column 3, metadata.name:", "' ' is not allowed"),
        ("name: shop", "name: 2024", "line 4, column 3, metadata.name:", "put it in quotes"),
        ("key: [id]", "kye: [id]", "line 9, column 7, spec.projections[0].kye:", "did you mean \"key\"?"),
        ("key: [id]", "key: id", "line 9, column 7", "write [id]"),
        ("key: [id]", "key: []", "line 9, column 7", "at least one column"),
        ("key: [id]", "key: [id, id]", "line 9, column 17, spec.projections[0].key[1]:", "listed twice"),
        ("key: [id]", "key: [emial]", "line 9, column 13", "did you mean \"email\"?"),
        ("key: [order_id]", "key: [\"a\\0b\"]", "line 13, column 13", "NUL"),
        ("      key: [order_id]\n", "", "line 11, column 7, spec.projections[1]:", "`key` is missing"),
        ("debezium-flat", "debezium_flat", "line 14, column 7", "did you mean \"debezium-flat\"?"),
        ("format: debezium-flat", "keyEncoding: afro", "line 14, column 7", "did you mean \"avro\"?"),
        ("format: debezium-flat", "on_truncate: apply", "line 14, column 7", "did you mean \"onTruncate\"?"),
        ("format: debezium-flat", "unavailableValuePlaceholder: hex:5", "line 14, column 7", "pairs"),
        ("decimal(2)", "decimel", "line 15, column 15, spec.projections[1].types.total:", "did you mean \"decimal\"?"),
        ("shop.order", "shop.customer", "line 12, column 7", "\"customer\" already reads this topic"),
        ("name: customers", "name: order", "line 17, column 7", "spec.projections[1] is also named"),
        ("name: customers", "name: _viewkeeper_x", "line 17, column 7", "reserved"),
        ("name: customers", "name: system.x", "line 17, column 7", "reserved"),
        ("name: customers", "name: a$b", "line 17, column 7", "'$' is not allowed"),
        ("from: customer", "from: custmer", "line 18, column 7", "did you mean \"customer\"?"),
        ("many: order", "many: customers", "line 17, column 7", "customers reads customers"),
        ("many: order", "many: order\n          one: order", "line 23, column 11", "exactly one"),
        ("match: {customer_id: id}", "match: {}", "line 23, column 11", "`match` is missing or empty"),
        ("match: {customer_id: id}", "matchAny: {a: id, b: id}", "line 25, column 11", "one pair"),
        ("sort: [-total]", "matchAny: {customer_id: name}", "line 26, column 22", "`match` has this column too"),
        ("match: {id: id}", "match: {id: id}\n          group: {by: [name]}", "line 30, column 11", "use `many`"),
        (
            "match: {id: id}",
            "match: {id: id}\n          omit: [emial]",
            "line 30, column 18",
            "did you mean \"email\"?",
        ),
        ("from: customer", "from: customer\n      omit: [email]", "line 19, column 14", "no field \"email\" to omit"),
        ("from: customer", "from: customer\n      omit: [name]", "line 19, column 14", "write \"fullName\""),
        ("from: customer", "from: customer\n      omit: [_id]", "line 19, column 14", "cannot be omitted"),
        ("from: customer", "from: customer\n      omit: [orders.total]", "line 22, column 37", "`omit` removes"),
        ("from: customer", "from: customer\n      having: size(oders) > 0", "line 19, column 7", "`columns` of"),
        ("match: {customer_id: id}", "match: {customer_id: ident}", "line 25, column 19", "`columns` of \"customer\""),
        ("match: {customer_id: id}", "match: {customer_id: }", "line 25, column 19", "found nothing"),
        ("as: orders.buyer", "as: order.buyer", "line 27, column 11", "did you mean \"orders\"?"),
        ("as: orders.buyer", "as: orders", "line 27, column 11", "also embedded as"),
        ("as: orders.buyer", "as: orders..buyer", "line 27, column 11", "may be empty"),
        ("as: orders.buyer", "as: _meta", "line 27, column 11", "reserved"),
        ("as: orders.buyer", "as: fullName", "line 27, column 11", "already shown as"),
        ("as: orders.buyer", &deep, "line 27, column 11", "at most 16 deep"),
        ("{name: fullName}", "{name: fullName, id: fullName}", "line 20, column 16", "already shown as"),
        ("{name: fullName}", "{name: fullName, id: _id}", "line 20, column 32", "reserved"),
        ("{name: fullName}", "{name: fullName, id: a..b}", "line 20, column 32", "none may be empty"),
        ("{name: fullName}", "{name: fullName, id: orders.id}", "line 23, column 11", "already shown as \"orders.id\""),
        (
            "from: customer",
            "from: customer\n      where: name ==",
            "line 19, column 7, spec.views[0].where:",
            "not CEL",
        ),
        ("from: customer", "from: customer\n      where: nmae != ''", "line 19, column 7", "did you mean \"name\"?"),
        ("from: customer", "from: customer\n      where: size(orders) > 0", "line 19, column 7", "sees no embeds"),
        ("from: customer", "from: customer\n      where: 1 + 1", "line 19, column 7", "neither true nor false"),
        (
            "from: customer",
            "from: customer\n      computed: {x: lower(name)}",
            "line 19, column 18",
            "no function lower()",
        ),
        ("from: customer", "from: customer\n      constants: {id: 1}", "line 19, column 19", "already shown as"),
        (
            "from: customer",
            "from: customer\n      publish: {topic: shop.order}",
            "line 19, column 17",
            "reads this topic",
        ),
        ("sort: [-total]", "where: total > parent.mail", "line 26, column 11", "did you mean \"email\"?"),
        ("sort: [-total]", "computed: {a: total * 2, b: a}", "line 26, column 36", "an expression cannot read"),
        ("sort: [-total]", "group: {by: [total, total]}", "line 26, column 31", "already shown as"),
        ("sort: [-total]", "sort: [day]\n          group: {by: [total]}", "line 26, column 18", "only its keys"),
        (
            "sort: [-total]",
            "having: rows > 1\n          group: {by: [total], aggregates: {rows: count}}",
            "line 26, column 11",
            "a second view",
        ),
        (
            "from: customer",
            "from: customer\n      where: fullName != ''",
            "line 19, column 7",
            "an expression cannot read",
        ),
        ("from: customer", "from: customer\n      where: name = 'x'", "line 19, column 7", "write == and &&"),
        ("sort: [-total]", "limit: 0", "line 26, column 11", "at least 1"),
        ("sort: [-total]", "limit: -2", "line 26, column 11", "a whole number"),
        ("sort: [-total]", "flatten: true\n          into: x", "2 problems", "only a `one`"),
        ("sort: [-total]", "includeDeleted: true", "line 26, column 11", "`deletes: soft`"),
        ("sort: [-total]", "aggregates: {x: median(total)}", "line 26, column 24", "write count, or sum"),
        ("sort: [-total]", "aggregates: {id: count}", "line 26, column 24", "already shown as"),
        ("match: {id: id}", "match: {id: id}\n          value: mail", "line 30, column 11", "did you mean \"email\"?"),
        ("key: [id]", "key: [id]\n      eventTime: {column: id}", "line 10, column 7", "without `orderBy: eventTime`"),
        ("{name: fullName}", "{name: fullName, email: mail}", "line 20, column 32", "not in `fields`"),
        ("[fullName, -orders.total]", "[name]", "line 21, column 27", "no field \"name\""),
        ("-orders.total]", "orders.buyer.mail]", "line 21, column 37", "did you mean \"email\"?"),
        ("key: [id]", "key: [id]\n      key: [name]", "not valid YAML", "line 10"),
        ("      key: [id]", "\tkey: [id]", "not valid YAML", "line 9 is indented with a tab"),
        ("apiVersion: ", "apiVersion:\u{a0}", "not valid YAML", "line 1 has a no-break space"),
        ("[order_id]", "[a,\u{a0}b]", "line 13, column 15", "no-break space"),
        ("key: [id]", "key: [id", "not valid YAML", "line "),
    ];
    let wrong = cases.iter().filter_map(|(from, to, start, more)| {
        let message = refusal(&SHOP.replacen(from, to, 1));
        (!message.starts_with(start) || !message.contains(more)).then(|| format!("{to}: {message}"))
    });
    assert_eq!(wrong.collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn all_problems_are_shown_in_the_files_order() {
    let message = refusal(&SHOP.replace("sort:", "srot:").replace("topic:", "topics:"));
    let lines: Vec<_> = message.lines().map(|line| line.split(',').next().unwrap().trim()).collect();
    assert_eq!(lines, ["3 problems:", "line 8", "line 12", "line 26"]);
}

#[test]
fn files_as_people_save_them_read_like_clean_ones() {
    let clean = parse(SHOP).unwrap().spec;
    let resource = serde_json::json!({
        "apiVersion": "viewkeeper.dev/v1alpha1", "kind": "Pipeline", "spec": clean, "status": {"conditions": []},
        "metadata": {"name": "shop", "namespace": "a", "labels": {"b": "c"}, "generation": 2, "creationTimestamp": null},
    });
    let variants = [
        format!("\u{feff}{}", SHOP.replace('\n', "\r\n\r\n")),
        format!("# A comment\n---\n{SHOP}---\n"),
        format!("apiVersion: v1\nkind: Namespace\n---\n{SHOP}"),
        format!("x-keyed: &keyed {{key: [id]}}\n{}", SHOP.replace("key: [id]", "<<: *keyed")),
        SHOP.replace("name: order", "name: &order order").replace("many: order", "many: *order"),
        SHOP.replace("key: [id]", "key: [id]\n      indexes:\n      types:"),
        resource.to_string(),
        serde_json::to_string_pretty(&resource).unwrap().replace("  ", "\t"),
    ];
    for text in variants {
        let text = crate::base::text::read(Ok(text.as_bytes()), text.len()).unwrap();
        assert_eq!(parse(&text).map(|pipeline| pipeline.spec), Ok(clean.clone()), "{text}");
    }
}

fn with_constants(constants: &str) -> String {
    SHOP.replace("from: customer", &format!("from: customer\n      constants: {constants}"))
}

#[test]
fn what_kubectl_reads_otherwise_needs_quotes() {
    for (bare, theirs) in [
        ("NO", "false"),
        ("y", "true"),
        ("On", "true"),
        ("off", "false"),
        ("01234", "668"),
        ("-017", "-15"),
        ("01289", "1289"),
    ] {
        for constants in [format!("{{a: {bare}}}"), format!("{{a: [{{b: {bare}}}]}}"), format!("{{{bare}: a}}")] {
            let message = refusal(&with_constants(&constants));
            let advice = format!("read a bare {bare} as {theirs}; put it in quotes, as \"{bare}\"");
            assert!(message.starts_with("line 19, ") && message.contains(&advice), "{message}");
            parse(&with_constants(&constants.replace(bare, &format!("'{bare}'")))).unwrap();
        }
    }
    // kubectl and Helm parse an unquoted key as a value and print it again, so `1.10` becomes "1.1".
    for name in ["True", "1.10", "0x1F", "1_000", "1e3"] {
        assert!(refusal(&with_constants(&format!("{{{name}: a}}"))).contains("in quotes"), "{name}");
    }
    let aliased = format!("x-key: &key {{key: [n]}}\n{}", SHOP.replace("key: [order_id]", "<<: *key"));
    assert!(refusal(&aliased).contains("spec.projections[1].key[0]: kubectl and Helm read a bare n as false"));
}

#[test]
fn what_kubectl_reads_alike_needs_none() {
    let values =
        "[true, False, ~, 0, -0, 10, -7, 0.5, 1.0, 1e3, 0x1F, 2030-01-02, 12:30, 1.2.3, nO, none, -a, !!str no]";
    parse(&with_constants(&format!("{{größe: {values}, 7: a, true: b}}"))).unwrap();
    parse(&format!("apiVersion: v1\nkind: Pod\nmode: 0644\n---\nx-unused: no\n{SHOP}")).unwrap();
}

#[test]
fn a_list_of_one_pipeline_is_that_pipeline() {
    let item = format!("- {}\n", SHOP.trim_end().replace('\n', "\n  "));
    let list = |items: &str| format!("apiVersion: v1\nitems:\n{items}kind: List\nmetadata:\n  resourceVersion: ''\n");
    let as_json = serde_saphyr::from_str::<serde_json::Value>(&list(&item)).unwrap().to_string();
    for text in [list(&item), list(&format!("- {{kind: Secret}}\n{item}")), as_json] {
        assert_eq!(parse(&text).unwrap().spec, parse(SHOP).unwrap().spec);
    }
    assert!(refusal(&list(&item.replace("from: customer", "from: x"))).starts_with("line 20, column 9, spec.views[0]"));
    assert!(refusal(&list(&item.repeat(2))).starts_with("line 32: a second resource"));
    assert!(refusal(&list("  []\n")).contains("empty"));
}

#[test]
fn a_collection_has_at_most_64_indexes_with_those_that_are_added() {
    // 31 unique indexes take 62, the join on customer_id 1, and _id 1.
    let unique: String = (0..31).map(|number| format!("{{columns: [c{number}], unique: true}}, ")).collect();
    let with =
        |more: &str| SHOP.replace("key: [order_id]", &format!("key: [order_id]\n      indexes: [{unique}{more}]"));
    let text = |more: &str| with(more).replace("match: {id: id}", "match: {id: customer_id}");
    parse(&text("")).unwrap();
    parse(&text("{columns: [customer_id]}")).unwrap();
    let message = refusal(&text("{columns: [total]}"));
    assert!(message.starts_with("line 11, column 7, spec.projections[1]: order needs 65 indexes"), "{message}");
    assert!(message.contains("32 in `indexes`, 31 more as a unique one takes two, 1 for joins and 1 on _id"));
}

#[test]
fn what_is_not_one_pipeline_of_bounded_size_is_refused() {
    assert!(refusal("# Nothing\n").contains("empty"));
    assert!(refusal("- a").contains("expected a mapping"));
    assert!(refusal(&format!("{SHOP}---\n{SHOP}")).starts_with("line 31: a second document"));
    assert!(refusal(&format!("{SHOP}{}", "#\n".repeat(600_000))).contains("over 1048576 bytes"));
    assert!(refusal(&"[".repeat(100_000)).contains("not valid YAML"));
    let level = |n: usize| format!("x-{}: &a{0} [{}]\n", n + 1, vec![format!("*a{n}"); 9].join(","));
    assert!(refusal(&format!("x-0: &a0 x\n{}", (0..12).map(level).collect::<String>())).contains("not valid YAML"));
}

#[test]
fn a_spec_with_no_file_keeps_the_same_rules() {
    let mut spec = parse(SHOP).unwrap().spec;
    spec.views[0].from = "custmer".into();
    assert!(from_spec("shop".into(), spec).unwrap_err().message.starts_with("spec.views[0].from: \"custmer\" is not"));
}

#[test]
fn a_damaged_file_is_planned_or_refused_and_never_panics() {
    let pieces =
        ["", ".", "-", ":", "$", "\n", "  ", "[", "}", "*a", "&a ", "\"", "é", "null", "_id", "<<: ", "!!binary "];
    for seed in 0..300 {
        let (mut random, mut text) = (fastrand::Rng::with_seed(seed), SHOP.to_owned());
        for _ in 0..random.usize(1..4) {
            let start = text.floor_char_boundary(random.usize(..text.len()));
            text.replace_range(
                start..text.floor_char_boundary(start + random.usize(..8)),
                random.choice(pieces).unwrap(),
            );
        }
        if let Err(error) = parse(&text) {
            assert!(error.is(PIPELINE_INVALID) && error.message.contains("line "), "seed {seed}: {error}");
        }
    }
}
