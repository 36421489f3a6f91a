//! Splits an answer into blocks of reasoning, text and tool calls, as it comes.
//!
//! It takes one character at a time, so how the answer was cut into tokens makes no difference. A grammar keeps calls
//! well formed, and still no text of any kind can upset it.

use std::sync::Arc;

use super::dsml::{self, Read};
use super::events::{Block, BlockWriter, Events, ToolCallHeader};
use super::json_call::{self, Opening};
use crate::markup::dsml::CALLS;
use crate::markup::{THINK, TOOL_CALL, Thinking, ToolFormat, overlap};

/// More than a call's opening and the longest name.
const MAX_HEADER_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// The answer may yet open with reasoning.
    Start,
    Reasoning,
    /// Reasoning that is passed on as text, with its tags. `held` has been passed on too.
    InlineReasoning,
    /// The text may yet turn out to be a Llama 3 call.
    TextStart,
    Text,
    /// In a JSON call, before its arguments.
    Header,
    Arguments {
        depth: u32,
        in_string: bool,
        is_escaped: bool,
    },
    /// In a JSON call, after its arguments.
    Trailer,
    Dsml,
}

#[derive(Debug)]
pub struct BlockParser {
    state: State,
    keeps_reasoning_inline: bool,
    tool_format: Option<ToolFormat>,
    /// The tools that may be called.
    names: Arc<[String]>,
    /// Those of a call whose name has not come yet.
    early_arguments: Option<String>,
    /// What may yet be markup, or the white space next to it.
    held: String,
    /// White space after markup is dropped.
    follows_markup: bool,
    dsml: dsml::Reader,
    calls: u32,
    /// Calls' ids come from it, so that a resumed stream has the same ones.
    id_seed: u64,
    blocks: BlockWriter,
}

impl BlockParser {
    pub fn new(thinking: Thinking, tool_format: Option<ToolFormat>, names: Arc<[String]>, id_seed: u64) -> Self {
        let state = match thinking {
            Thinking::No => State::TextStart,
            Thinking::Maybe => State::Start,
            Thinking::Begun => State::Reasoning,
        };
        Self {
            state,
            keeps_reasoning_inline: false,
            tool_format,
            names,
            early_arguments: None,
            held: String::new(),
            follows_markup: state == State::Reasoning,
            dsml: dsml::Reader::default(),
            calls: 0,
            id_seed,
            blocks: BlockWriter::default(),
        }
    }

    pub fn keeping_reasoning_inline(self, keeps_reasoning_inline: bool) -> Self {
        match self.state == State::Reasoning && keeps_reasoning_inline {
            true => Self { state: State::InlineReasoning, follows_markup: false, ..self },
            false => Self { keeps_reasoning_inline, ..self },
        }
    }

    pub fn feed(&mut self, text: &str) {
        if self.tool_format.is_none() && matches!(self.state, State::TextStart | State::Text) && !self.follows_markup {
            return self.blocks.write(Block::Text, text);
        }
        text.chars().for_each(|letter| self.take(letter));
    }

    /// Releases what was held back, and returns whether the answer has calls, all of them whole.
    pub fn finish(&mut self) -> bool {
        let is_cut_off = match self.state {
            State::Header | State::Arguments { .. } => true,
            State::InlineReasoning => false,
            State::Trailer => self.early_arguments.is_some(),
            State::Dsml => self.dsml.is_inside_call(),
            State::Start | State::Reasoning | State::TextStart | State::Text => {
                self.release(if self.state == State::Reasoning { Block::Reasoning } else { Block::Text });
                false
            }
        };
        self.blocks.end();
        self.calls > 0 && !is_cut_off
    }

    /// Those since the last time.
    pub fn take_events(&mut self) -> Events {
        std::mem::take(&mut self.blocks.events)
    }

    fn take(&mut self, letter: char) {
        if self.follows_markup && letter.is_whitespace() {
            return;
        }
        self.follows_markup = false;
        self.held.push(letter);
        match (self.state, self.tool_format) {
            (State::Start, _) if self.held.trim_start() == THINK[0] && self.keeps_reasoning_inline => {
                self.take_again(State::InlineReasoning)
            }
            (State::Start, _) if self.held.trim_start() == THINK[0] => self.pass_markup(State::Reasoning),
            (State::Start, _) if THINK[0].starts_with(self.held.trim_start()) => {}
            (State::Start, _) => self.take_again(State::TextStart),
            (State::Reasoning, _) => self.read_up_to(THINK[1], Some(Block::Reasoning), State::TextStart),
            (State::InlineReasoning, _) => {
                self.blocks.write(Block::Text, letter.encode_utf8(&mut [0; 4]));
                self.held.drain(..self.held.len() - overlap(&self.held, THINK[1]));
                if self.held == THINK[1] {
                    self.held.clear();
                    self.state = State::TextStart;
                }
            }
            (State::TextStart, Some(ToolFormat::Llama3)) => match json_call::read_opening(&self.held) {
                Opening::Incomplete if self.held.len() <= MAX_HEADER_BYTES => {}
                Opening::Complete { name: Some(name) } if self.names.iter().any(|it| it == name) => self.read_header(),
                _ => self.take_again(State::Text),
            },
            (State::TextStart, _) => self.take_again(State::Text),
            (State::Text, Some(ToolFormat::Hermes)) => self.read_up_to(TOOL_CALL[0], Some(Block::Text), State::Header),
            (State::Text, Some(ToolFormat::Dsml)) => self.read_up_to(CALLS[0], Some(Block::Text), State::Dsml),
            (State::Text, _) => self.release(Block::Text),
            (State::Dsml, _) => self.read_dsml(letter),
            (State::Header, _) => self.read_header(),
            (State::Arguments { depth, in_string, is_escaped }, _) => {
                let more = std::mem::take(&mut self.held);
                match &mut self.early_arguments {
                    Some(early) => *early += &more,
                    None => self.blocks.grow(&more),
                }
                self.state = match (letter, in_string) {
                    ('}' | ']', false) if depth <= 1 => State::Trailer,
                    ('}' | ']', false) => State::Arguments { depth: depth - 1, in_string, is_escaped },
                    ('{' | '[', false) => State::Arguments { depth: depth + 1, in_string, is_escaped },
                    ('"', _) if !is_escaped => State::Arguments { depth, in_string: !in_string, is_escaped },
                    _ => State::Arguments { depth, in_string, is_escaped: in_string && letter == '\\' && !is_escaped },
                };
            }
            (State::Trailer, _) if self.early_arguments.is_some() => self.read_late_name(),
            (State::Trailer, _) => self.read_up_to(TOOL_CALL[1], None, State::Text),
        }
    }

    fn read_dsml(&mut self, letter: char) {
        self.held.clear();
        match self.dsml.take(letter) {
            Some(Read::Call { name }) => self.start_call(name),
            Some(Read::Arguments(arguments)) => self.blocks.grow(&arguments),
            Some(Read::End) => self.pass_markup(State::Text),
            None => {}
        }
    }

    fn read_header(&mut self) {
        match json_call::read_opening(&self.held) {
            Opening::Incomplete if self.held.len() <= MAX_HEADER_BYTES => {}
            Opening::Incomplete | Opening::Other => {
                self.state = State::Text;
                self.release(Block::Text);
            }
            Opening::Complete { name } => {
                let name = name.map(String::from);
                self.pass_markup(State::Arguments { depth: 0, in_string: false, is_escaped: false });
                match name {
                    Some(name) => self.start_call(name),
                    None => self.early_arguments = Some(String::new()),
                }
            }
        }
    }

    fn read_late_name(&mut self) {
        if let Some(name) = json_call::read_late_name(&self.held).map(String::from) {
            self.start_call(name);
            self.blocks.grow(&self.early_arguments.take().unwrap_or_default());
        } else if self.held.len() > MAX_HEADER_BYTES {
            self.early_arguments = None;
        }
    }

    fn start_call(&mut self, name: String) {
        let id = format!("call_{:016x}{:04x}", self.id_seed, self.calls);
        self.blocks.start(Block::ToolCall(Arc::new(ToolCallHeader { index: self.calls, id, name })));
        self.calls += 1;
    }

    fn release(&mut self, block: Block) {
        self.blocks.write(block, &std::mem::take(&mut self.held));
    }

    /// Releases all that can be neither the tag nor white space before it. With no block, that is dropped.
    fn read_up_to(&mut self, tag: &str, block: Option<Block>, after_tag: State) {
        if self.held.ends_with(char::is_whitespace) {
            return;
        }
        let matched = overlap(&self.held, tag);
        let safe = self.held[..self.held.len() - matched].trim_end().len();
        let released = self.held.drain(..safe);
        block.into_iter().for_each(|block| self.blocks.write(block, released.as_str()));
        drop(released);
        if matched == tag.len() {
            self.pass_markup(after_tag);
        }
    }

    fn pass_markup(&mut self, next: State) {
        self.held.clear();
        self.blocks.end();
        self.state = next;
        self.follows_markup = true;
    }

    fn take_again(&mut self, next: State) {
        self.state = next;
        std::mem::take(&mut self.held).chars().for_each(|letter| self.take(letter));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;
    use crate::output::{Event, FlatOutput};

    fn split(thinking: Thinking, tool_format: Option<ToolFormat>, pieces: &[impl AsRef<str>]) -> (Events, bool) {
        let mut parser = BlockParser::new(thinking, tool_format, ["g".into()].into(), 0);
        let mut whole = Events::default();
        for piece in pieces {
            parser.feed(piece.as_ref());
            whole.append(parser.take_events());
        }
        let is_call = parser.finish();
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
        (whole, is_call)
    }

    fn summary(thinking: Thinking, tool_format: Option<ToolFormat>, answer: &str) -> String {
        let (events, is_call) = split(thinking, tool_format, &[answer]);
        let FlatOutput { text, reasoning, calls } = FlatOutput::of(&events);
        let calls = calls.into_iter().map(|call| call.header.name.clone() + call.arguments);
        format!("{reasoning}|{text}|{}|{is_call}", Vec::from_iter(calls).join(","))
    }

    #[test]
    fn a_call_inside_reasoning_that_is_kept_inline_is_only_text() {
        let thought = r#"<think>Maybe <tool_call>{"name": "g", "arguments": {}}</tool_call></think> No."#;
        for (thinking, answer) in [(Thinking::Maybe, thought), (Thinking::Begun, &thought[THINK[0].len()..])] {
            let parser = BlockParser::new(thinking, Some(ToolFormat::Hermes), ["g".into()].into(), 0);
            let mut parser = parser.keeping_reasoning_inline(true);
            parser.feed(answer);
            assert!(!parser.finish());
            assert_eq!(FlatOutput::of(&parser.take_events()).text, answer);
        }
    }

    #[test]
    fn blocks_come_in_the_order_in_which_they_were_written() {
        let answer = r#"Hm</think>First.<tool_call>{"name": "f", "arguments": {}}</tool_call>Then."#;
        let (events, _) = split(Thinking::Begun, Some(ToolFormat::Hermes), &[answer]);
        let deltas =
            events.iter().filter_map(|event| if let Event::Delta(_, text) = event { Some(&**text) } else { None });
        assert_eq!(Vec::from_iter(deltas), ["Hm", "First.", "{}", "Then."]);
    }

    #[test]
    fn each_tool_format_is_read_and_what_only_looks_like_markup_stays_text() {
        let hermes = Some(ToolFormat::Hermes);
        let llama = Some(ToolFormat::Llama3);
        let call = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": [\"}</tool_call>\\\\\"]}}\n</tool_call>";
        let read = "f{\"a\": [\"}</tool_call>\\\\\"]}";
        let answer = format!("<think>\nHm, {}\n</think>\n\nWait.\n{call}\n{call}", TOOL_CALL[0]);
        assert_eq!(summary(Thinking::Maybe, hermes, &answer), format!("Hm, <tool_call>|Wait.|{read},{read}|true"));
        assert_eq!(summary(Thinking::No, None, &answer), format!("|{answer}||false"));
        assert_eq!(summary(Thinking::No, hermes, &call[..48]), "||f{\"a\": [\"}|false");
        assert_eq!(summary(Thinking::Begun, None, "\nHm</think> 1 < 2 <think>\n"), "Hm|1 < 2 <think>\n||false");
        assert_eq!(summary(Thinking::Maybe, hermes, " <thin air> <tool_"), "| <thin air> <tool_||false");
        assert_eq!(summary(Thinking::No, llama, "{\"name\": \"g\", \"parameters\": {}}"), "||g{}|true");
        assert_eq!(summary(Thinking::No, llama, r#" {"type":"function","name":"g","parameters":{}}"#), "||g{}|true");
        let person = r#"{"name": "Ann", "parameters": 1}"#;
        assert_eq!(summary(Thinking::No, llama, person), format!("|{person}||false"));
        let reversed = "<tool_call>{\n \"arguments\": {\"name\": \"x\"},\n \"name\": \"f\"\n}</tool_call>";
        assert_eq!(summary(Thinking::No, hermes, reversed), "||f{\"name\": \"x\"}|true");
        assert_eq!(summary(Thinking::No, llama, "{\"names\": 1}"), "|{\"names\": 1}||false");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(3000) })]

        #[test]
        fn any_jumble_of_markup_reads_the_same_in_pieces_as_whole(
            thinking in prop::sample::select(&[Thinking::No, Thinking::Maybe, Thinking::Begun][..]),
            tool_format in prop::sample::select(&[None, Some(ToolFormat::Hermes), Some(ToolFormat::Llama3), Some(ToolFormat::Dsml)][..]),
            pieces in prop::collection::vec(r#"</?think>|</?tool_call>|</?｜DSML｜tool_calls>|<｜DSML｜(invoke name="f"|parameter name="a" string="(true|false)")>|</｜DSML｜(invoke|parameter)>|\{"name": "|", "(arguments|parameters)": |[<{}\[\]"\\ \né🦀]{1,3}"#, 0..30),
        ) {
            let letters: Vec<_> = pieces.concat().chars().map(String::from).collect();
            let whole = split(thinking, tool_format, &[pieces.concat()]);
            prop_assert_eq!(&split(thinking, tool_format, &pieces), &whole);
            prop_assert_eq!(&split(thinking, tool_format, &letters), &whole);
        }

        #[test]
        fn deepseeks_markup_becomes_json(text in r#"(</｜DSML｜param|[<>"\\ \né]){0,12}"#) {
            let [string, other] = [("true", text.clone()), ("false", json!([text]).to_string())].map(|(is_string, value)| {
                format!("<｜DSML｜parameter name=\"{is_string}\" string=\"{is_string}\">{value}</｜DSML｜parameter>\n")
            });
            let calls = ["\n".into(), string + &other].map(|it| format!("<｜DSML｜invoke name=\"f\">\n{it}</｜DSML｜invoke>\n"));
            let answer = format!("Hm</think>Wait.\n\n<｜DSML｜tool_calls>\n{}</｜DSML｜tool_calls>", calls.concat());
            let arguments = format!("{{\"true\": {}, \"false\": {}}}", json!(text), json!([text]));
            prop_assert_eq!(summary(Thinking::Begun, Some(ToolFormat::Dsml), &answer), format!("Hm|Wait.|f{{}},f{arguments}|true"));
        }

        #[test]
        fn any_arguments_come_through_unchanged(key in "\\PC*", value in r#"(</tool_call>|[{}\[\]"\\ é]){0,12}"#) {
            let arguments = json!({key: [value, {"b": [value]}]}).to_string();
            let answer = format!("<tool_call>{{\"name\": \"f\", \"arguments\": {arguments}}}</tool_call>");
            prop_assert_eq!(summary(Thinking::No, Some(ToolFormat::Hermes), &answer), format!("||f{arguments}|true"));
        }
    }
}
