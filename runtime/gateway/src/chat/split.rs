//! Splits an answer into its reasoning, its text and its tool calls, as it comes.
//!
//! It takes one character at a time, so how the answer was cut into tokens makes no difference. A grammar keeps calls
//! well formed, and still no text of any kind can upset it.

use std::sync::Arc;

use super::dsml::{self, Read};
use super::envelope::{self, Opening};
use super::{Dialect, THINK, Thinking};

/// More than a call's opening and the longest name.
const MAX_HEADER_BYTES: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Parts {
    pub text: String,
    pub reasoning: String,
    pub calls: Vec<CallPart>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CallPart {
    pub index: u32,
    /// In a call's first part.
    pub id_and_name: Option<(String, String)>,
    pub arguments: String,
}

impl Parts {
    pub fn append(&mut self, next: Self) {
        self.text += &next.text;
        self.reasoning += &next.reasoning;
        next.calls.into_iter().for_each(|part| self.add_call(part));
    }

    fn add_call(&mut self, part: CallPart) {
        match self.calls.last_mut() {
            Some(last) if last.index == part.index => last.arguments += &part.arguments,
            _ => self.calls.push(part),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    /// The answer may yet open with reasoning.
    Start,
    Reasoning,
    /// The text may yet turn out to be a Llama 3 call.
    TextStart,
    Text,
    Header,
    Arguments {
        depth: u32,
        in_string: bool,
        is_escaped: bool,
    },
    Trailer,
    /// In a block of [`dsml`].
    Block,
}

#[derive(Debug)]
pub struct Splitter {
    place: Place,
    dialect: Option<Dialect>,
    /// The tools that may be called.
    names: Arc<[String]>,
    /// Those of a call whose name has not come yet.
    early_arguments: Option<String>,
    /// What may yet be markup, or the white space next to it.
    held: String,
    /// White space after markup is dropped.
    follows_markup: bool,
    block: dsml::Reader,
    calls: u32,
    /// Calls' ids come from it, so that a resumed stream has the same ones.
    key: u64,
}

impl Splitter {
    pub fn new(thinking: Thinking, dialect: Option<Dialect>, names: Arc<[String]>, key: u64) -> Self {
        let place = match thinking {
            Thinking::No => Place::TextStart,
            Thinking::Maybe => Place::Start,
            Thinking::Begun => Place::Reasoning,
        };
        Self {
            place,
            dialect,
            names,
            early_arguments: None,
            held: String::new(),
            follows_markup: place == Place::Reasoning,
            block: dsml::Reader::default(),
            calls: 0,
            key,
        }
    }

    pub fn feed(&mut self, text: &str, out: &mut Parts) {
        if self.dialect.is_none() && matches!(self.place, Place::TextStart | Place::Text) && !self.follows_markup {
            return out.text += text;
        }
        text.chars().for_each(|letter| self.take(letter, out));
    }

    /// Releases what was held back, and returns whether the answer has calls, all of them whole.
    pub fn finish(&mut self, out: &mut Parts) -> bool {
        let held = std::mem::take(&mut self.held);
        match self.place {
            Place::Reasoning => out.reasoning += &held,
            Place::Start | Place::TextStart | Place::Text => out.text += &held,
            Place::Header | Place::Arguments { .. } => return false,
            Place::Trailer if self.early_arguments.is_some() => return false,
            Place::Block if self.block.is_inside_call() => return false,
            Place::Trailer | Place::Block => {}
        }
        self.calls > 0
    }

    fn take(&mut self, letter: char, out: &mut Parts) {
        if self.follows_markup && letter.is_whitespace() {
            return;
        }
        self.follows_markup = false;
        self.held.push(letter);
        match (self.place, self.dialect) {
            (Place::Start, _) if self.held.trim_start() == THINK[0] => self.pass_markup(Place::Reasoning),
            (Place::Start, _) if THINK[0].starts_with(self.held.trim_start()) => {}
            (Place::Start, _) => self.take_again(Place::TextStart, out),
            (Place::Reasoning, _) => {
                if self.release_up_to(THINK[1], &mut out.reasoning) {
                    self.pass_markup(Place::TextStart);
                }
            }
            (Place::TextStart, Some(Dialect::Llama3)) => match envelope::read_opening(&self.held) {
                Opening::Incomplete if self.held.len() <= MAX_HEADER_BYTES => {}
                Opening::Complete { name: Some(name) } if self.names.iter().any(|it| it == name) => {
                    self.read_header(out)
                }
                _ => self.take_again(Place::Text, out),
            },
            (Place::TextStart, _) => self.take_again(Place::Text, out),
            (Place::Text, Some(Dialect::Hermes)) => {
                if self.release_up_to(Dialect::TAGS[0], &mut out.text) {
                    self.pass_markup(Place::Header);
                }
            }
            (Place::Text, Some(Dialect::Dsml)) => {
                if self.release_up_to(dsml::CALLS[0], &mut out.text) {
                    self.pass_markup(Place::Block);
                }
            }
            (Place::Block, _) => {
                self.held.clear();
                match self.block.take(letter) {
                    Some(Read::Call { name }) => self.open_call(name, out),
                    Some(Read::Arguments(arguments)) if !arguments.is_empty() => self.add_arguments(arguments, out),
                    Some(Read::End) => self.pass_markup(Place::Text),
                    Some(Read::Arguments(_)) | None => {}
                }
            }
            (Place::Header, _) => self.read_header(out),
            (Place::Text, _) => out.text += &std::mem::take(&mut self.held),
            (Place::Arguments { depth, in_string, is_escaped }, _) => {
                match (std::mem::take(&mut self.held), &mut self.early_arguments) {
                    (more, Some(early)) => *early += &more,
                    (arguments, None) => self.add_arguments(arguments, out),
                }
                self.place = match (letter, in_string) {
                    ('}' | ']', false) if depth <= 1 => Place::Trailer,
                    ('}' | ']', false) => Place::Arguments { depth: depth - 1, in_string, is_escaped },
                    ('{' | '[', false) => Place::Arguments { depth: depth + 1, in_string, is_escaped },
                    ('"', _) if !is_escaped => Place::Arguments { depth, in_string: !in_string, is_escaped },
                    _ => Place::Arguments { depth, in_string, is_escaped: in_string && letter == '\\' && !is_escaped },
                };
            }
            (Place::Trailer, _) if self.early_arguments.is_some() => {
                if let Some(name) = envelope::read_late_name(&self.held).map(String::from) {
                    let arguments = self.early_arguments.take().unwrap_or_default();
                    self.open_call(name, out);
                    self.add_arguments(arguments, out);
                } else if self.held.len() > MAX_HEADER_BYTES {
                    self.early_arguments = None;
                }
            }
            (Place::Trailer, _) => {
                if self.release_up_to(Dialect::TAGS[1], &mut String::new()) {
                    self.pass_markup(Place::Text);
                }
            }
        }
    }

    fn read_header(&mut self, out: &mut Parts) {
        match envelope::read_opening(&self.held) {
            Opening::Incomplete if self.held.len() <= MAX_HEADER_BYTES => return,
            Opening::Incomplete | Opening::Other => {
                self.place = Place::Text;
                return out.text += &std::mem::take(&mut self.held);
            }
            Opening::Complete { name: Some(name) } => self.open_call(name.into(), out),
            Opening::Complete { name: None } => self.early_arguments = Some(String::new()),
        }
        self.pass_markup(Place::Arguments { depth: 0, in_string: false, is_escaped: false });
    }

    fn add_arguments(&self, arguments: String, out: &mut Parts) {
        out.add_call(CallPart { index: self.calls - 1, id_and_name: None, arguments });
    }

    fn open_call(&mut self, name: String, out: &mut Parts) {
        let id_and_name = Some((format!("call_{:016x}{:04x}", self.key, self.calls), name));
        out.add_call(CallPart { index: self.calls, id_and_name, arguments: String::new() });
        self.calls += 1;
    }

    /// Releases all that can be neither the tag nor white space before it, and returns whether the tag is complete.
    fn release_up_to(&mut self, tag: &str, out: &mut String) -> bool {
        if self.held.ends_with(char::is_whitespace) {
            return false;
        }
        let matched = overlap(&self.held, tag);
        let safe = self.held[..self.held.len() - matched].trim_end().len();
        out.push_str(self.held.drain(..safe).as_str());
        matched == tag.len()
    }

    fn pass_markup(&mut self, next: Place) {
        self.held.clear();
        (self.place, self.follows_markup) = (next, true);
    }

    fn take_again(&mut self, next: Place, out: &mut Parts) {
        self.place = next;
        std::mem::take(&mut self.held).chars().for_each(|letter| self.take(letter, out));
    }
}

/// How many bytes at the end of `text` are the start of `tag`.
pub(super) fn overlap(text: &str, tag: &str) -> usize {
    (1..=tag.len()).rfind(|length| text.as_bytes().ends_with(&tag.as_bytes()[..*length])).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    fn split(thinking: Thinking, dialect: Option<Dialect>, pieces: &[impl AsRef<str>]) -> (Parts, bool) {
        let (mut splitter, mut whole) = (Splitter::new(thinking, dialect, ["g".into()].into(), 0), Parts::default());
        for piece in pieces {
            let mut parts = Parts::default();
            splitter.feed(piece.as_ref(), &mut parts);
            whole.append(parts);
        }
        let is_call = splitter.finish(&mut whole);
        (whole, is_call)
    }

    fn summary(thinking: Thinking, dialect: Option<Dialect>, answer: &str) -> String {
        let (Parts { text, reasoning, calls }, is_call) = split(thinking, dialect, &[answer]);
        let calls = calls.into_iter().map(|call| call.id_and_name.unwrap().1 + &call.arguments);
        format!("{reasoning}|{text}|{}|{is_call}", Vec::from_iter(calls).join(","))
    }

    #[test]
    fn each_dialect_is_read_and_what_only_looks_like_markup_stays_text() {
        let (hermes, llama) = (Some(Dialect::Hermes), Some(Dialect::Llama3));
        let call = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": [\"}</tool_call>\\\\\"]}}\n</tool_call>";
        let read = "f{\"a\": [\"}</tool_call>\\\\\"]}";
        let answer = format!("<think>\nHm, {}\n</think>\n\nWait.\n{call}\n{call}", Dialect::TAGS[0]);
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
            dialect in prop::sample::select(&[None, Some(Dialect::Hermes), Some(Dialect::Llama3), Some(Dialect::Dsml)][..]),
            pieces in prop::collection::vec(r#"</?think>|</?tool_call>|</?｜DSML｜tool_calls>|<｜DSML｜(invoke name="f"|parameter name="a" string="(true|false)")>|</｜DSML｜(invoke|parameter)>|\{"name": "|", "(arguments|parameters)": |[<{}\[\]"\\ \né🦀]{1,3}"#, 0..30),
        ) {
            let letters: Vec<_> = pieces.concat().chars().map(String::from).collect();
            let whole = split(thinking, dialect, &[pieces.concat()]);
            prop_assert_eq!(&split(thinking, dialect, &pieces), &whole);
            prop_assert_eq!(&split(thinking, dialect, &letters), &whole);
        }

        #[test]
        fn deepseeks_markup_becomes_json(text in r#"(</｜DSML｜param|[<>"\\ \né]){0,12}"#) {
            let [string, other] = [("true", text.clone()), ("false", json!([text]).to_string())].map(|(is_string, value)| {
                format!("<｜DSML｜parameter name=\"{is_string}\" string=\"{is_string}\">{value}</｜DSML｜parameter>\n")
            });
            let calls = ["\n".into(), string + &other].map(|it| format!("<｜DSML｜invoke name=\"f\">\n{it}</｜DSML｜invoke>\n"));
            let answer = format!("Hm</think>Wait.\n\n<｜DSML｜tool_calls>\n{}</｜DSML｜tool_calls>", calls.concat());
            let arguments = format!("{{\"true\": {}, \"false\": {}}}", json!(text), json!([text]));
            prop_assert_eq!(summary(Thinking::Begun, Some(Dialect::Dsml), &answer), format!("Hm|Wait.|f{{}},f{arguments}|true"));
        }

        #[test]
        fn any_arguments_come_through_unchanged(key in "\\PC*", value in r#"(</tool_call>|[{}\[\]"\\ é]){0,12}"#) {
            let arguments = json!({key: [value, {"b": [value]}]}).to_string();
            let answer = format!("<tool_call>{{\"name\": \"f\", \"arguments\": {arguments}}}</tool_call>");
            prop_assert_eq!(summary(Thinking::No, Some(Dialect::Hermes), &answer), format!("||f{arguments}|true"));
        }
    }
}
