//! Each format's writer, grammar and parser must agree, and with the samples, which are in the models' own spelling.

use std::sync::Arc;

use bulkhead_grammar::{Compiler, Vocabulary};
use fastrand::Rng;
use serde_json::{Map, Value, json};

use super::{Format, GrammarSpec};
use crate::conversation::{Tool, ToolChoice, Tools};
use crate::markup::{HERMES, Markup, Placement, ReasoningFormat, TOOL_FORMATS, Thinking, ToolFormat};
use crate::output::{BlockParser, CallableTools, Event, Events, FlatOutput, ParseOptions};

const END: u32 = 256;

fn markup(tools: &str, reasoning: &str) -> Markup {
    Markup { tools: ToolFormat::named(tools).unwrap(), reasoning: ReasoningFormat::named(reasoning) }
}

/// One name begins with the other.
fn tools(choice: ToolChoice, is_strict: bool) -> Tools {
    let properties = json!({
        "text": {"type": "string"},
        "count": {"type": "integer", "minimum": 0},
        "flag": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        "unit": {"$ref": "#/$defs/unit"},
        "nested": {"type": "object", "properties": {"list": {"type": "array", "items": {"type": "string"}}}},
    });
    let schema =
        json!({"properties": properties, "$defs": {"unit": {"enum": ["1", "two"]}}, "additionalProperties": false});
    let tool = |name, schema| Tool::new("tool", name, None, schema, is_strict).unwrap();
    Tools { all: vec![tool("get", schema), tool("get_time", Value::Null)], choice, ..Tools::default() }
}

/// Over a token for each byte.
fn matcher(
    markup: Markup,
    thinking: Thinking,
    format: Option<Format>,
    tools: Option<&Tools>,
) -> impl Fn(&str) -> bool + use<> {
    let spellings = (0..=255).map(|byte| Some(vec![byte])).chain([None]).collect();
    let compiler = Compiler::new(Vocabulary { spellings, end_tokens: vec![END] }).unwrap();
    let spec = GrammarSpec::of(format.map(|it| ("format", it)), markup, thinking, "", tools).unwrap().unwrap();
    let lark =
        spec.outline.write(&compiler, &|_, _| {}).unwrap_or_else(|flaw| panic!("{flaw:?} in {}", spec.outline.lark)).0;
    let start = compiler.compile(&lark).unwrap().unwrap();
    move |text| {
        let mut cursor = start.fork();
        text.bytes().all(|byte| cursor.advance(byte.into())) && cursor.allows(END)
    }
}

fn parse(options: ParseOptions, pieces: &[impl AsRef<str>]) -> (Events, bool) {
    let mut parser = BlockParser::new(options, 0);
    let mut whole = Events::default();
    for piece in pieces {
        parser.feed(piece.as_ref());
        whole.append(parser.take_events());
    }
    let has_calls = parser.finish();
    whole.append(parser.take_events());
    let mut open = None;
    for event in whole.iter() {
        match event {
            Event::Start(block) => assert_eq!(open.replace(block), None),
            Event::Delta(block, text) => assert!(open == Some(block) && !text.is_empty()),
            Event::End(block) => assert_eq!(open.take(), Some(block)),
        }
    }
    assert_eq!(open, None);
    (whole, has_calls)
}

fn options(markup: Markup, thinking: Thinking) -> ParseOptions {
    let tools = tools(ToolChoice::Auto, false);
    let callable = CallableTools::new(tools.callable().map(|tool| (&*tool.name, tool.parameters.as_ref())));
    ParseOptions { markup, thinking, keeps_reasoning_inline: false, tools: Some(Arc::new(callable)) }
}

/// The reasoning, the text, each call, and whether the answer ends as one with calls.
fn summary(options: ParseOptions, answer: &str) -> Value {
    let (events, has_calls) = parse(options, &[answer]);
    let FlatOutput { text, reasoning, calls } = FlatOutput::of(&events);
    let call = |it: &crate::output::CallDelta| {
        json!([it.header.name, serde_json::from_str(it.arguments).unwrap_or(json!(it.arguments))])
    };
    json!([reasoning, text, Vec::from_iter(calls.iter().map(call)), has_calls])
}

#[test]
fn each_family_is_read_in_its_own_spelling() {
    let samples = [
        (
            "hermes",
            "think",
            "<think>\nHm\n</think>\n\nWait.\n<tool_call>\n{\"name\": \"get\", \"arguments\": {\"text\": \"42\", \"count\": 42}}\n</tool_call>",
        ),
        (
            "hermes",
            "think",
            "<think>Hm</think>Wait.<tool_call>{\n \"arguments\": {\"count\":42,\"text\":\"42\"},\n \"name\": \"get\"\n}</tool_call>",
        ),
        (
            "qwen3_coder",
            "think",
            "<think>Hm</think>Wait.\n\n<tool_call>\n<function=get>\n<parameter=text>\n42\n</parameter>\n<parameter=count>\n42\n</parameter>\n</function>\n</tool_call>",
        ),
        (
            "glm",
            "think",
            "\n<think>Hm</think>\nWait.\n<tool_call>get\n<arg_key>text</arg_key>\n<arg_value>42</arg_value>\n<arg_key>count</arg_key>\n<arg_value>42</arg_value>\n</tool_call>",
        ),
        (
            "glm",
            "think",
            "<think>Hm</think>Wait.<tool_call>get<arg_key>text</arg_key><arg_value>42</arg_value><arg_key>count</arg_key><arg_value>42</arg_value></tool_call>",
        ),
        (
            "minimax_m2",
            "think",
            "<think>Hm</think>Wait.\n<minimax:tool_call>\n<invoke name=\"get\">\n<parameter name=\"text\">42</parameter>\n<parameter name=\"count\">42</parameter>\n</invoke>\n</minimax:tool_call>",
        ),
        (
            "kimi_k2",
            "think",
            "<think>Hm</think>Wait.<|tool_calls_section_begin|><|tool_call_begin|>functions.get:12<|tool_call_argument_begin|>{\"text\":\"42\",\"count\":42}<|tool_call_end|><|tool_calls_section_end|>",
        ),
        ("mistral", "mistral", "[THINK]Hm[/THINK]Wait.[TOOL_CALLS]get[ARGS]{\"text\": \"42\", \"count\": 42}"),
        (
            "mistral",
            "mistral",
            "[THINK]Hm[/THINK]Wait.[TOOL_CALLS]get[CALL_ID]a1b2c3d4e[ARGS]{\"text\": \"42\", \"count\": 42}",
        ),
        (
            "mistral_nemo",
            "think",
            "<think>Hm</think>Wait.[TOOL_CALLS][{\"name\": \"get\", \"arguments\": {\"text\": \"42\", \"count\": 42}, \"id\": \"a1b2c3d4e\"}]",
        ),
        (
            "deepseek_v3",
            "think",
            "<think>Hm</think>Wait.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get\n```json\n{\"text\": \"42\", \"count\": 42}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        ),
        (
            "deepseek_v31",
            "think",
            "<think>Hm</think>Wait.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get<｜tool▁sep｜>{\"text\": \"42\", \"count\": 42}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        ),
        (
            "deepseek_v32",
            "think",
            "<think>Hm</think>Wait.\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"get\">\n<｜DSML｜parameter name=\"text\" string=\"true\">42</｜DSML｜parameter>\n<｜DSML｜parameter name=\"count\" string=\"false\">42</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜function_calls>",
        ),
        (
            "gemma4",
            "gemma4",
            "<|channel>thought\nHm\n<channel|>Wait.<|tool_call>call:get{count:42,text:<|\"|>42<|\"|>}<tool_call|>",
        ),
        (
            "harmony",
            "harmony",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.get <|constrain|>json<|message|>{\"text\":\"42\",\"count\":42}",
        ),
        (
            "harmony",
            "harmony",
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant to=functions.get<|channel|>commentary json<|message|>{\"text\":\"42\",\"count\":42}",
        ),
    ];
    for (format, reasoning, answer) in samples {
        let markup = markup(format, reasoning);
        let expected = json!(["Hm", "Wait.", [["get", {"text": "42", "count": 42}]], true]);
        assert_eq!(summary(options(markup, Thinking::Maybe), answer), expected, "{answer}");
        for is_strict in [false, true] {
            let matches = matcher(markup, Thinking::Maybe, None, Some(&tools(ToolChoice::Auto, is_strict)));
            assert!(matches(answer) && !matches(&answer.replace("get", "got")), "{answer}");
            assert_eq!(matches(&answer.replace("count", "other")), !is_strict, "{answer}");
        }
    }
}

fn random_arguments(random: &mut Rng) -> Value {
    let mut text = || {
        String::from_iter(
            (0..random.usize(..6))
                .map(|_| *random.choice(&["7", "true", "\n", " ", "\"", "\\", "é", "</", "<|", "}", ","]).unwrap()),
        )
    };
    let (text, item) = (text(), text());
    let mut all = vec![
        ("text", json!(text)),
        ("count", json!(random.u32(..1000))),
        ("flag", json!(random.bool().then(|| random.bool()))),
        ("unit", json!(if random.bool() { "1" } else { "two" })),
        ("nested", json!({"list": [item], "more": {"a b": 1.5}})),
    ];
    random.shuffle(&mut all);
    all.truncate(random.usize(..=5));
    Map::from_iter(all.into_iter().map(|(name, value)| (name.into(), value))).into()
}

#[test]
fn any_valid_calls_pass_their_grammar_and_come_out_unchanged() {
    for format in TOOL_FORMATS {
        let markup = markup(format.name, format.name.strip_prefix("harmony").map_or("", |_| "harmony"));
        let thinking = if markup.reasoning.is_some() { Thinking::Maybe } else { Thinking::No };
        let modes = [(ToolChoice::Auto, false), (ToolChoice::Auto, true), (ToolChoice::Required, false)];
        let matchers =
            modes.map(|(choice, is_strict)| matcher(markup, thinking, None, Some(&tools(choice, is_strict))));
        assert!(
            !matchers[2]("Hello") && !matchers[2](&format.write([("get", &json!({"count": -1}))])),
            "{}",
            format.name
        );
        for seed in 0..30 {
            let random = &mut Rng::with_seed(seed);
            let count = if format.placement == Placement::AmongText { random.usize(1..=3) } else { 1 };
            let call =
                |_| if random.u8(..4) == 0 { ("get_time", json!({})) } else { ("get", random_arguments(random)) };
            let calls = Vec::from_iter((0..count).map(call));
            let answer = format.write(calls.iter().map(|(name, arguments)| (*name, arguments)));
            assert!(matchers.iter().all(|matches| matches(&answer)), "{answer}");
            assert_eq!(summary(options(markup, thinking), &answer), json!(["", "", calls, true]), "{answer}");
        }
    }
}

#[test]
fn any_jumble_of_markup_reads_the_same_in_pieces_as_whole() {
    for (format, seed) in TOOL_FORMATS.into_iter().flat_map(|format| (0..200).map(move |seed| (format, seed))) {
        let random = &mut Rng::with_seed(seed);
        let markup = markup(format.name, random.choice(["", "think", "harmony"]).unwrap());
        let [open, close] = markup.reasoning.map_or(["", ""], |it| [it.open, it.close]);
        let whole = format!("{open} é\n{close}{}", format.write([("get", &random_arguments(random))]));
        let letters = Vec::from_iter(whole.chars());
        let thinking = random.choice([Thinking::No, Thinking::Maybe, Thinking::Begun]).unwrap();
        let options = ParseOptions { keeps_reasoning_inline: random.bool(), ..options(markup, thinking) };
        let piece = |_| letters[random.usize(..letters.len())..].iter().take(random.usize(..80)).collect::<String>();
        let pieces = Vec::from_iter((0..8).map(piece));
        assert_eq!(parse(options.clone(), &pieces), parse(options, &[pieces.concat()]));
    }
}

#[test]
fn what_only_looks_like_markup_stays_text_and_a_call_that_is_cut_off_is_no_call() {
    let read = |format, thinking, answer: &str| summary(options(markup(format, "think"), thinking), answer);
    let text = |text: &str| json!(["", text, [], false]);
    let call = HERMES.write([("get", &json!({"text": "}</tool_call>\\"}))]);
    assert_eq!(read("hermes", Thinking::Maybe, &format!("<think>{call}</think>No.")), json!([call, "No.", [], false]));
    assert_eq!(read("hermes", Thinking::No, &call[..53]), json!(["", "", [["get", "{\"text\": \"}<"]], false]));
    assert_eq!(read("hermes", Thinking::No, &call[..20]), text(""));
    assert_eq!(
        read("hermes", Thinking::Begun, "\nHm</think> 1 < 2 <think>\n"),
        json!(["Hm", "1 < 2 <think>\n", [], false])
    );
    for answer in
        [" <thin air> <tool_", r#"{"name": "Ann", "parameters": 1}"#, r#"So {"name": "get", "parameters": {}}"#]
    {
        assert_eq!(
            [read("hermes", Thinking::Maybe, answer), read("llama3", Thinking::No, answer)],
            [text(answer), text(answer)]
        );
    }
    let compact = r#" {"type":"function","name":"get","parameters":{}}"#;
    assert_eq!(read("llama3", Thinking::No, compact), json!(["", "", [["get", {}]], true]));
    assert_eq!(summary(ParseOptions::default(), &call), text(&call));

    let thought = format!("<think>Maybe {call}</think> No.");
    for (thinking, answer) in [(Thinking::Maybe, &*thought), (Thinking::Begun, &thought["<think>".len()..])] {
        let inline = ParseOptions { keeps_reasoning_inline: true, ..options(markup("hermes", "think"), thinking) };
        assert_eq!(summary(inline, answer), text(answer));
    }
}

#[test]
fn harmonys_frame_is_taken_off_and_a_format_binds_its_last_message() {
    let markup = markup("harmony", "harmony");
    let answer =
        |header| format!("<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>{header}<|message|>{{}}");
    let matches = matcher(markup, Thinking::Maybe, Some(Format::any_object()), None);
    for header in ["final", "final <|constrain|>JSON"] {
        let options = ParseOptions { tools: None, ..options(markup, Thinking::Maybe) };
        assert_eq!(summary(options, &answer(header)), json!(["Hm", "{}", [], false]));
        assert!(matches(&answer(header)) && !matches(&answer(header).replace("{}", "no")));
    }
}

#[test]
fn grammars_in_ebnf_and_in_lark_are_enforced() {
    let cases: [(&str, &[&str], &[&str]); 5] = [
        (
            "# A list.\nroot ::= item (\", \" item){0,2}\nitem ::= [a-c\\]-]+ \"x\"\n  | \"\\u00e9\\n\"",
            &["ax, ]-x", "é\n"],
            &["ax, ax, ax, ax", "dx"],
        ),
        ("root ::= [a-z]+ \"x\" .", &["axx!"], &["x!"]),
        (
            "root ::= ws sum\nsum ::= term (ws \"+\" ws term)*\nterm ::= [0-9]+ | \"(\" ws sum ws \")\"\nws ::= [ ]*",
            &["1", " (1 + ( 22))+3"],
            &["(1", "1+"],
        ),
        ("root ::= \"[\" root \"]\" |", &["[[]]", ""], &["[[]"]),
        ("start: WORD (\",\" WORD)*\nWORD: /[a-z]+/", &["a,bc"], &["a,", "A"]),
    ];
    for (grammar, allowed, refused) in cases {
        let matches = matcher(markup("hermes", "think"), Thinking::Begun, Some(Format::Grammar(grammar.into())), None);
        allowed.iter().for_each(|text| assert!(matches(&format!("Hm</think>{text}")), "{grammar} refuses {text}"));
        refused.iter().for_each(|text| assert!(!matches(&format!("Hm</think>{text}")), "{grammar} allows {text}"));
    }
    for (grammar, cause) in [
        ("a ::= \"x\"", "no rule root"),
        ("root ::= b", "no rule b"),
        ("root ::= (\"x\"", "ends too soon"),
        ("root ::= \"x\" %", "at \"%\""),
    ] {
        assert!(super::gbnf::to_lark(grammar).unwrap_err().contains(cause), "{grammar}");
    }
}
