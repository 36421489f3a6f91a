use fastrand::Rng;
use serde_json::{Map, Value, json};

use crate::{Compiler, Flaw, JsonStyle, Outline, Slot, Tags, Vocabulary};

const END: u32 = 256;

/// A token for each byte.
fn compiler() -> Compiler {
    let spellings = (0..=255).map(|byte| Some(vec![byte])).chain([None]).collect();
    Compiler::new(Vocabulary { spellings, end_tokens: vec![END] }).unwrap()
}

fn matcher(schema: &Value, style: JsonStyle, is_loose: bool) -> Result<impl Fn(&str) -> bool + use<>, Flaw> {
    let slot = Slot { rule: "it".into(), schema: schema.clone(), style, is_loose, unenforced: Vec::new() };
    let compiler = compiler();
    let outline = Outline { lark: "start: it".into(), slots: vec![slot], ..Outline::default() };
    let start = compiler.compile(&outline.write(&compiler, &|_, _| {})?.0).unwrap().unwrap();
    Ok(move |text: &str| {
        let mut cursor = start.fork();
        text.bytes().all(|byte| cursor.advance(byte.into())) && cursor.allows(END)
    })
}

#[track_caller]
fn check(schema: Value, allowed: &[&str], refused: &[&str]) {
    let matches = matcher(&schema, JsonStyle::Free, false).unwrap();
    allowed.iter().for_each(|text| assert!(matches(text), "{schema} refuses {text}"));
    refused.iter().for_each(|text| assert!(!matches(text), "{schema} allows {text}"));
}

/// A schema, and a value that matches it.
fn random_case(random: &mut Rng, depth: u32) -> (Value, Value) {
    let word = |random: &mut Rng| {
        String::from_iter(
            (0..random.usize(1..5)).filter_map(|_| random.choice("ab é/\"\\\n<🦀".chars().collect::<Vec<_>>())),
        )
    };
    let text = word(random);
    let number = random.i64(-50..50);
    match random.u32(..if depth == 0 { 7 } else { 13 }) {
        0 => (json!({"type": "string"}), text.into()),
        1 => (json!({"type": "string", "maxLength": text.chars().count(), "pattern": "^[^z]+$"}), text.into()),
        2 => (json!({"enum": [word(random), text, 3, null]}), text.into()),
        3 => (json!({"type": "integer", "minimum": number - 3, "exclusiveMaximum": number + 1}), number.into()),
        4 => (json!({"type": ["number", "boolean"]}), json!(number as f64 / 8.0)),
        5 => (json!({"type": "string", "format": "uri"}), "https://example.org/a?b=c".into()),
        6 => (json!({}), json!({text: [number, {"k": null}]})),
        7 => {
            let (schema, item) = random_case(random, depth - 1);
            (json!({"type": "array", "items": schema, "maxItems": 3}), vec![item; random.usize(..4)].into())
        }
        8 => {
            let (first, _) = random_case(random, depth - 1);
            let (second, value) = random_case(random, depth - 1);
            (json!({"anyOf": [first, {"allOf": [second, {}]}]}), value)
        }
        _ => random_object(random, depth - 1),
    }
}

fn random_object(random: &mut Rng, depth: u32) -> (Value, Value) {
    let mut properties = Map::new();
    let mut required = Vec::new();
    let mut members = Map::new();
    for name in ["start", "end", "end ", "größe", "s"].into_iter().take(random.usize(..6)) {
        let (schema, value) = random_case(random, depth);
        properties.insert(name.into(), schema);
        if random.u8(..4) > 0 {
            members.insert(name.into(), value);
            required.extend(random.bool().then_some(name));
        }
    }
    let is_open = random.bool();
    members.extend(is_open.then(|| ("extra".into(), json!([1]))));
    (
        json!({"type": "object", "properties": properties, "required": required, "additionalProperties": is_open}),
        members.into(),
    )
}

/// In any order, with any spacing and any of the usual escapes.
fn write(value: &Value, random: &mut Rng) -> String {
    let space = |random: &mut Rng| random.choice(["", "", " ", "\n    ", "\t"]).unwrap();
    let mut parts: Vec<_> = match value {
        Value::Array(items) => items.iter().map(|item| write(item, random)).collect(),
        Value::Object(members) => {
            let member = |(name, value): (&String, _)| {
                format!("{}{}:{}{}", write(&json!(name), random), space(random), space(random), write(value, random))
            };
            members.iter().map(member).collect()
        }
        Value::String(_) if random.bool() => {
            let escape = |unit: u16| {
                if unit < 128 && unit != 60 { char::from(unit as u8).to_string() } else { format!("\\u{unit:04x}") }
            };
            return value.to_string().encode_utf16().map(escape).collect::<String>().replace('/', "\\/");
        }
        _ => return value.to_string(),
    };
    if value.is_object() {
        random.shuffle(&mut parts);
    }
    let inside = Vec::from_iter(parts.iter().map(|part| format!("{}{part}{}", space(random), space(random)))).join(",");
    if value.is_object() { format!("{{{inside}}}") } else { format!("[{inside}]") }
}

#[test]
fn a_valid_call_is_never_changed_by_its_grammar() {
    for seed in 0..150 {
        let random = &mut Rng::with_seed(seed);
        let (schema, value) = random_object(random, 2);
        let matches = matcher(&schema, JsonStyle::Free, random.bool()).unwrap();
        for text in [(); 3].map(|()| write(&value, random)) {
            assert!(matches(&text), "{schema} refuses {text}");
        }
        for name in schema["required"].as_array().unwrap() {
            let mut lacking = value.clone();
            lacking.as_object_mut().unwrap().remove(name.as_str().unwrap());
            assert!(!matches(&write(&lacking, random)), "{schema} allows {lacking}");
        }
    }
}

#[test]
fn a_valid_call_in_elements_is_never_changed_by_its_grammar() {
    let tags = Tags {
        open: "<p n=\"".into(),
        as_string: r#""\" s>""#.into(),
        as_json: r#""\" j>""#.into(),
        close: "</p>".into(),
        is_padded: false,
    };
    for seed in 0..100 {
        let random = &mut Rng::with_seed(seed);
        let (schema, value) = random_object(random, 1);
        let element = |(name, value): (&String, &Value)| match value {
            Value::String(text) => format!("<p n=\"{name}\" s>{text}</p>"),
            _ => format!("<p n=\"{name}\" j>{}</p>", write(value, random)),
        };
        let mut elements: Vec<_> = value.as_object().unwrap().iter().map(element).collect();
        random.shuffle(&mut elements);
        let matches = matcher(&schema, JsonStyle::Tagged(tags.clone()), false).unwrap();
        assert!(matches(&elements.join("\n")), "{schema} refuses {elements:?}");
        assert!(
            elements.is_empty() || schema["additionalProperties"] == true || !matches(&elements.concat().repeat(2))
        );
    }
}

#[test]
fn a_format_is_one_line_in_the_schemas_order_and_so_is_a_call_of_over_64_properties() {
    let schema = |count| json!({"properties": Map::from_iter((0..count).map(|it| (format!("p{it}"), json!({"const": 1})))), "additionalProperties": false});
    let (line, widest, too_wide) = [(2, JsonStyle::Line), (64, JsonStyle::Free), (65, JsonStyle::Free)]
        .map(|(count, style)| matcher(&schema(count), style, false).unwrap())
        .into();
    let in_order = r#"{"p0": 1, "p1": 1}"#;
    let reversed = r#"{"p1": 1, "p0": 1}"#;
    assert!(line(in_order) && line("{}") && !line(reversed) && !line(r#"{"p0":1}"#));
    assert!(widest(reversed) && widest(r#"{"p63": 1, "p0": 1}"#) && too_wide(in_order) && !too_wide(reversed));
}

#[test]
fn strings_keep_to_their_patterns_in_every_spelling() {
    check(
        json!({"pattern": "^[a-zü]+$"}),
        &[r#""z\u00fcr""#, r#""z\u00FCr""#, "\"zür\"", "7"],
        &[r#""z\u00fdr""#, "\"\""],
    );
    check(json!({"type": "string", "pattern": "b+c"}), &["\"abbcd\""], &["\"ac\""]);
    check(json!({"type": "string", "maxLength": 1}), &[r#""\ud83e\udd80""#, r#""\/""#], &[r#""\ud83e""#, "\"ab\""]);
    let decimal = json!({"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"});
    check(decimal, &["\"-1.5\"", "\".5\""], &["\"-.\"", "\"\""]);
    let mail = json!({"format": "email", "pattern": r"^(?!x)(?=.{1,9}$)[a-z]+@[a-z]+\.org$"});
    check(mail, &["\"a@b.org\""], &["\"x@b.org\"", "\"a@b.com\"", "\"aaaa@b.org\""]);
    check(json!({"format": "uuid", "pattern": "a(?=b)"}), &["\"123e4567-e89b-12d3-a456-426614174000\""], &["\"ab\""]);
    check(
        json!({"properties": {"a": {"const": 1}}}),
        &[r#"{"b": 2, "a": 1}"#],
        &[r#"{"\u0061": 2}"#, r#"{"a": 1, "a": 1}"#],
    );
}

#[test]
fn formats_take_what_their_standards_do() {
    for (format, allowed, refused) in [
        ("date", "2024-02-29 2000-02-29 2023-12-31", "2023-02-29 1900-02-29 2023-04-31"),
        ("date-time", "2023-01-01T00:00:00Z 2023-01-01t23:59:59.5+01:00", "2023-01-01T24:00:00Z 2023-01-01T00:00:00"),
        ("duration", "P1Y2D PT5M P3W P1DT2H", "P PT P1H"),
        ("ipv4", "0.10.199.255", "1.2.3 1.2.3.256 01.2.3.4"),
        ("ipv6", ":: ::1 1:: 1:2:3:4:5:6:7:8 1::8 ::ffff:1.2.3.4 1:2:3:4:5:6:7::", "1:2:3 1::2::3 1:2:3:4:5:6:7:8:9"),
        ("hostname", "a.b-c.org", "-a a..b"),
        ("uri", "urn:a:b http://u@[::1]:80/a%20?q#f file:///a", "a/b http://a/%2 http://a/<"),
    ] {
        let [allowed, refused] =
            [allowed, refused].map(|all| Vec::from_iter(all.split(' ').map(|it| json!(it).to_string())));
        let [allowed, refused] = [&allowed, &refused].map(|all| Vec::from_iter(all.iter().map(String::as_str)));
        check(json!({"format": format}), &allowed, &refused);
    }
}

#[test]
fn counts_names_and_sets_are_enforced() {
    let tuple =
        json!({"prefixItems": [{"const": 1}, {"const": 2}], "items": {"const": 3}, "minItems": 1, "maxItems": 4});
    check(tuple, &["[1]", "[1,2]", "[1,2,3,3]"], &["[]", "[2]", "[1,3]", "[1,2,3,3,3]"]);
    check(json!({"items": false}), &["[]"], &["[1]"]);
    let set = json!({"items": {"enum": ["a", "b", "c"]}, "uniqueItems": true, "minItems": 1, "maxItems": 2});
    check(set, &[r#"["c","a"]"#, r#"["b"]"#], &["[]", r#"["a","a"]"#, r#"["a","b","c"]"#]);
    let named = json!({"propertyNames": {"enum": ["a", "b"]}, "additionalProperties": {"type": "integer"}});
    check(named, &[r#"{"b":1,"a":2}"#, "{}"], &[r#"{"c":1}"#, r#"{"a":"1"}"#]);
    let counted =
        json!({"properties": {"a": {}, "b": {}, "c": {}}, "required": ["c"], "minProperties": 2, "maxProperties": 2});
    check(
        counted,
        &[r#"{"a":1,"c":1}"#, r#"{"c":1,"b":1}"#],
        &[r#"{"c":1}"#, r#"{"a":1,"b":1}"#, r#"{"a":1,"b":1,"c":1}"#],
    );
    let patterned = json!({"patternProperties": {"^n": {"type": "number"}}, "additionalProperties": {"type": "null"}});
    check(patterned, &[r#"{"x":null,"n1":2}"#], &[r#"{"n1":null}"#, r#"{"x":2}"#]);
    check(json!({"const": {"a": [1, "x"], "b": 2.0}}), &[r#"{"b": 2, "a": [1.0,"x"]}"#], &[r#"{"b": 2}"#]);
}

#[test]
fn no_value_matches_two_cases_of_a_one_of() {
    let case = |kind: &str, field: &str| json!({"type": "object", "properties": {"kind": {"const": kind}, field: {}}, "required": [field]});
    check(json!({"oneOf": [case("a", "x"), case("b", "y")]}), &[r#"{"x":1,"kind":"a"}"#], &[r#"{"x":1,"y":1}"#]);
    let either = json!({"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]});
    check(either, &[r#"{"a":1}"#, r#"{"b":1}"#], &[r#"{"a":1,"b":1}"#, "{}"]);
    check(
        json!({"type": "string", "oneOf": [{"pattern": "a"}, {"pattern": "b"}]}),
        &["\"ac\""],
        &["\"ab\"", r#""a\u0062""#],
    );
    check(json!({"enum": [1, 2], "not": {"const": 2}}), &["1"], &["2"]);
    let conditional = json!({
        "properties": {"k": {"enum": [1, 2]}}, "if": {"properties": {"k": {"const": 1}}}, "then": {"required": ["x"]},
        "dependentRequired": {"x": ["k"]},
    });
    check(conditional, &[r#"{"k":2}"#, r#"{"x":0,"k":1}"#], &[r#"{"k":1}"#, r#"{"x":0}"#]);
}

#[test]
fn references_may_recurse_and_a_chain_that_doubles_stays_small() {
    let tree =
        json!({"type": "object", "properties": {"kids": {"items": {"$ref": "#"}}}, "additionalProperties": false});
    check(tree, &[r#"{"kids":[{"kids":[{}]}]}"#], &[r#"{"kids":[1]}"#]);
    let link = |at: u32| (format!("d{at}"), json!({"allOf": vec![json!({"$ref": format!("#/$defs/d{}", at + 1)}); 2]}));
    let chain = Map::from_iter((0..30).map(link).chain([("d30".into(), json!({"type": "integer"}))]));
    check(json!({"$defs": chain, "$ref": "#/$defs/d0"}), &["5"], &["null"]);
}

#[test]
fn a_loose_schema_of_an_old_draft_ignores_what_is_beside_a_reference() {
    let beside = json!({"$ref": "#/definitions/any", "maxLength": 1});
    let schema =
        json!({"$schema": "http://json-schema.org/draft-07/schema#", "definitions": {"any": {}}, "items": beside});
    assert_eq!(
        [true, false].map(|is_loose| matcher(&schema, JsonStyle::Free, is_loose).unwrap()(r#"["ab"]"#)),
        [true, false]
    );
}

#[test]
fn a_flaw_names_its_property_and_a_loose_schema_loses_only_that_keyword() {
    for (flawed, cause, sample) in [
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems", "[1,1]"),
        (json!({"type": "string", "pattern": "a(?=b)"}), "look-around", "\"z\""),
        (json!({"type": "array", "contains": {"const": 1}}), "contains", "[2]"),
        (json!({"type": "array", "$ref": "http://127.0.0.1:1/schema"}), "$ref", "[]"),
    ] {
        let inner = json!({"type": "object", "properties": {"odd": flawed, "level": {"enum": [1]}}, "required": null});
        let schema = json!({"type": "object", "properties": {"list": {"type": "array", "items": inner}}});
        let flaw = matcher(&schema, JsonStyle::Free, false).err().unwrap();
        assert!(flaw.path == "list[].odd" && flaw.cause.contains(cause), "{flaw:?}");
        let matches = matcher(&schema, JsonStyle::Free, true).unwrap();
        let call = |odd: &str, level: u32| format!(r#"{{"list":[{{"odd":{odd},"level":{level}}}]}}"#);
        assert!(matches(&call(sample, 1)) && !matches(&call(sample, 2)) && !matches(&call("true", 1)));
    }
    let either = json!({"anyOf": [{"type": "number"}, {"type": "string", "pattern": "a(?=b)"}]});
    let format = matcher(&either, JsonStyle::Line, false).unwrap();
    assert!(format("1") && !format("\"a\"") && matcher(&either, JsonStyle::Free, false).is_err());
}

#[test]
fn what_would_let_invalid_output_through_is_refused() {
    for schema in [
        json!({"type": "object", "propertyNames": {"pattern": "^[a-c]$"}, "minProperties": 3}),
        json!({"type": "array", "uniqueItems": true, "items": {"enum": ["cat", "dog"], "pattern": r"\bcat"}}),
        json!({"enum": [[1], [2]], "contains": {"const": 1}}),
    ] {
        assert!(matcher(&schema, JsonStyle::Line, false).is_err(), "{schema}");
    }
    check(json!({"uniqueItems": true, "items": {"enum": [1, 1.0, 2]}}), &["[2,1.0]"], &["[1,1.0]"]);
    let inner = json!({"$id": "urn:o", "$defs": {"x": {"const": 2}}, "$ref": "#/$defs/x"});
    check(json!({"$defs": {"x": {"const": 1}, "o": inner}, "$ref": "#/$defs/o"}), &["2"], &["1"]);
}

#[test]
fn a_number_is_allowed_exactly_if_it_is_within_its_bounds() {
    let numbers = "0 -0 0.0 1e-300 1e-06 0.001 0.01 0.5 0.50 1 1.5 1.7 1.75 1.751 9.99 10 99.9 99.99 100 2.5e3 2500 2.5E+10 1e308";
    let numbers =
        Vec::from_iter(numbers.split(' ').flat_map(|it| [it.into(), format!("-{}", it.trim_start_matches('-'))]));
    let size = |text: &String| text.parse::<f64>().unwrap();
    type Holds = fn(&f64, &f64) -> bool;
    let tests: [(&str, Holds); 4] =
        [("minimum", f64::ge), ("exclusiveMinimum", f64::gt), ("maximum", f64::le), ("exclusiveMaximum", f64::lt)];
    for (bound, (keyword, holds)) in numbers
        .iter()
        .zip(tests.iter().cycle())
        .chain(numbers.iter().skip(1).zip(tests.iter().cycle()))
        .chain(numbers.iter().zip(tests.iter().rev().cycle()))
    {
        let schema = json!({"type": "number", *keyword: size(bound)});
        let matches = matcher(&schema, JsonStyle::Line, false).unwrap();
        for text in numbers
            .iter()
            .filter(|text| !text.contains("e3") || text.contains("2.5"))
            .filter(|text| !text.contains("e-300"))
        {
            assert_eq!(matches(text), holds(&size(text), &size(bound)), "{schema} on {text}");
        }
    }
    let long = json!({"type": "integer", "minimum": 1_000_000_000_000_000_000_i64, "maximum": i64::MAX});
    check(long, &["1234567890123456789", "9223372036854775807"], &["9007199254740992", "9223372036854775808"]);
    check(json!({"enum": [1e-5, 0.5]}), &["1e-05", "1e-5", "0.00001", "0.50"], &["1e-4", "0.51"]);
    check(json!({"type": "number", "multipleOf": 0.01, "maximum": 99.99}), &["99.9", "0.10", "3"], &["0.001", "100"]);
    check(
        json!({"type": "number", "multipleOf": 0.25, "exclusiveMinimum": 0, "maximum": 0.5}),
        &["0.25"],
        &["0", "0.3"],
    );
    check(
        json!({"type": "integer", "multipleOf": 7, "minimum": -7, "maximum": i64::MAX}),
        &["-7", "49"],
        &["-14", "8"],
    );
}

#[test]
fn unique_strings_and_integers_never_repeat() {
    let set = |items: Value| json!({"type": "array", "uniqueItems": true, "items": items});
    check(
        set(json!({"type": "string", "maxLength": 9})),
        &[r#"["red", "green", "blue", "rust"]"#, r#"["a", ""]"#, r#"["Ωmega", "東京", "ü"]"#, "[]"],
        &[
            r#"["red", "green", "red"]"#,
            r#"["red", "\u0072ed"]"#,
            r#"["🦀", "\ud83e\udd80"]"#,
            r#"["", ""]"#,
            r#"["much too long"]"#,
        ],
    );
    for items in [
        json!({"type": "string"}),
        json!({"type": "string", "minLength": 1, "maxLength": 255}),
        json!({"type": "string", "pattern": "^[a-z]+@[a-z.]+$"}),
        json!({"type": "string", "format": "email"}),
    ] {
        check(set(items), &[r#"["ann@a.org", "bob@b.org"]"#], &[r#"["ann@a.org", "ann@a.org"]"#]);
    }
    check(set(json!({"type": "integer", "minimum": -5})), &["[1, 2, 30, 104, -3]"], &["[7, 1, 7]", "[0, -0]", "[-6]"]);
    let objects = matcher(&set(json!({"type": "object"})), JsonStyle::Line, false).unwrap();
    assert!(objects("[{}]") && !objects("[{}, {}]"));
}
