//! Splits an answer into blocks of reasoning, text and tool calls, as it comes.
//!
//! It takes one character at a time, so how the answer was cut into tokens makes no difference. A grammar keeps calls
//! well formed, and still no text of any kind can upset it.

use std::sync::Arc;

use super::arguments::{ArgumentReader, CallableTools};
use super::events::{Block, BlockWriter, Events, ToolCallHeader};
use crate::markup::pattern::{self, Match};
use crate::markup::{Markup, Placement, Thinking};

/// More than any tag, with the longest name in it.
const MAX_TAG_BYTES: usize = 1024;

#[derive(Clone, Debug)]
pub struct ParseOptions {
    pub markup: Markup,
    pub thinking: Thinking,
    pub keeps_reasoning_inline: bool,
    /// `None` if no call may be made.
    pub tools: Option<Arc<CallableTools>>,
}

impl Default for ParseOptions {
    fn default() -> Self {
        Self { markup: Markup::PLAIN, thinking: Thinking::No, keeps_reasoning_inline: false, tools: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// The answer may yet open with reasoning.
    Start,
    Reasoning,
    /// The text may yet turn out to be a call that has no tag.
    TextStart,
    Text,
    /// Between the calls of a section.
    Section,
    /// In a call, after its arguments.
    Closing,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Tag {
    ReasoningStart,
    ReasoningEnd,
    /// Part of the frame of a message, which says nothing.
    Frame,
    SectionStart,
    SectionEnd,
    CallStart,
    CallEnd,
}

#[derive(Debug)]
pub struct BlockParser {
    options: ParseOptions,
    state: State,
    /// While it is there, it gets all the text.
    arguments: Option<ArgumentReader>,
    /// Those of a call whose name has not come yet.
    early_arguments: Option<String>,
    /// White space next to a tag is dropped, so this waits for what comes next.
    space: String,
    follows_tag: bool,
    /// What may yet be a tag.
    held: String,
    calls: u32,
    /// Calls' ids come from it, so that a resumed stream has the same ones.
    id_seed: u64,
    blocks: BlockWriter,
}

/// Whether it is one that a [`BlockParser`] has made.
pub fn is_own_call_id(id: &str) -> bool {
    id.strip_prefix("call_").is_some_and(|digits| digits.len() == 20 && u128::from_str_radix(digits, 16).is_ok())
}

impl BlockParser {
    pub fn new(options: ParseOptions, id_seed: u64) -> Self {
        let state = match options.thinking {
            Thinking::No => State::TextStart,
            Thinking::Maybe => State::Start,
            Thinking::Begun => State::Reasoning,
        };
        Self {
            state,
            arguments: None,
            early_arguments: None,
            space: String::new(),
            follows_tag: state == State::Reasoning && !options.keeps_reasoning_inline,
            held: String::new(),
            calls: 0,
            id_seed,
            blocks: BlockWriter::default(),
            options,
        }
    }

    pub fn feed(&mut self, text: &str) {
        text.chars().for_each(|letter| self.take(letter));
    }

    pub fn is_reasoning(&self) -> bool {
        self.state == State::Reasoning
    }

    /// Releases what was held back, and returns whether the answer has calls, all of them whole.
    pub fn finish(&mut self) -> bool {
        let trigger = self.options.markup.tools.trigger().filter(|_| self.options.tools.is_some());
        let is_in_opening = match self.state {
            State::Section => !self.held.is_empty(),
            _ => trigger.is_some_and(|trigger| self.held.starts_with(trigger)),
        };
        if !is_in_opening {
            let held = std::mem::take(&mut self.held);
            self.release(&held);
        }
        self.blocks.end();
        self.calls > 0 && !is_in_opening && self.arguments.is_none() && self.early_arguments.is_none()
    }

    /// Those since the last time.
    pub fn take_events(&mut self) -> Events {
        std::mem::take(&mut self.blocks.events)
    }

    /// The patterns that mean something in the present state.
    fn tags(&self) -> Vec<(&'static str, Tag)> {
        let Markup { tools: format, reasoning } = self.options.markup;
        let reasoning = reasoning.filter(|_| self.options.thinking != Thinking::No);
        let openings = format.call_parts().map(|[opening, _]| (opening, Tag::CallStart));
        let mut tags = Vec::new();
        match self.state {
            State::Reasoning => tags.extend(reasoning.map(|it| (it.close, Tag::ReasoningEnd))),
            State::Closing => tags.extend(format.call_parts().map(|[_, closing]| (closing, Tag::CallEnd))),
            State::Section => {
                tags.extend(openings.chain(format.section_parts().map(|[_, end]| (end, Tag::SectionEnd))))
            }
            State::Start | State::TextStart | State::Text => {
                let framed = reasoning.filter(|it| it.channels.is_some());
                let opened = reasoning.filter(|_| self.state == State::Start).or(framed);
                tags.extend(opened.map(|it| (it.open, Tag::ReasoningStart)));
                tags.extend(framed.iter().flat_map(|it| it.headers().chain([it.close])).map(|it| (it, Tag::Frame)));
                let is_too_late = format.placement == Placement::WholeAnswer && self.state == State::Text;
                match format.section_parts() {
                    _ if self.options.tools.is_none() || is_too_late => {}
                    Some([start, _]) => tags.push((start, Tag::SectionStart)),
                    None => tags.extend(openings),
                }
            }
        }
        tags
    }

    fn take(&mut self, letter: char) {
        if self.arguments.is_some() {
            return self.read_arguments(letter);
        }
        let tags = self.tags();
        if self.held.is_empty() && letter.is_whitespace() && (self.follows_tag || !tags.is_empty()) {
            return self.space.extend((!self.follows_tag).then_some(letter));
        }
        let mut held = std::mem::take(&mut self.held);
        held.push(letter);
        let is_tool = |name: &str| self.options.tools.as_ref().is_some_and(|tools| tools.contains(name));
        let mut may_match = false;
        for (text, tag) in tags {
            match pattern::read(text, &held, &is_tool) {
                Match::Complete { name, rest } => {
                    self.pass(tag, text, name);
                    return self.feed(rest);
                }
                Match::Incomplete => may_match = true,
                Match::No => {}
            }
        }
        if may_match && held.len() <= MAX_TAG_BYTES {
            self.held = held;
        } else if self.state == State::Closing {
            self.end_call();
            self.feed(&held);
        } else {
            let (first, rest) = held.split_at(held.ceil_char_boundary(1));
            self.release(first);
            self.feed(rest);
        }
    }

    /// Passes on text that is no tag, after the white space that came before it.
    fn release(&mut self, text: &str) {
        let block = match self.state {
            State::Section | State::Closing => return self.space.clear(),
            State::Reasoning if self.options.keeps_reasoning_inline => Block::Text,
            State::Reasoning => Block::Reasoning,
            State::Start | State::TextStart | State::Text => {
                self.state = State::Text;
                Block::Text
            }
        };
        self.follows_tag = false;
        self.blocks.write(block.clone(), &std::mem::take(&mut self.space));
        self.blocks.write(block, text);
    }

    fn pass(&mut self, tag: Tag, text: &str, name: Option<&str>) {
        if self.options.keeps_reasoning_inline && matches!(tag, Tag::ReasoningStart | Tag::ReasoningEnd) {
            self.release(text);
        } else {
            self.space.clear();
            self.follows_tag = true;
            self.blocks.end();
        }
        name.inspect(|name| self.start_call(name));
        match tag {
            Tag::ReasoningStart => self.state = State::Reasoning,
            Tag::ReasoningEnd => self.state = State::TextStart,
            Tag::Frame | Tag::SectionEnd => self.state = State::Text,
            Tag::SectionStart => self.state = State::Section,
            Tag::CallStart => {
                let tools = self.options.tools.as_ref().expect("a call's tag is looked for only if there are tools");
                let syntax = &self.options.markup.tools.arguments;
                self.arguments = Some(ArgumentReader::new(syntax, tools, name.unwrap_or_default()));
                self.early_arguments = name.is_none().then(String::new);
                self.state = State::Closing;
            }
            Tag::CallEnd => {
                self.blocks.grow(&self.early_arguments.take().unwrap_or_default());
                self.end_call();
            }
        }
    }

    fn read_arguments(&mut self, letter: char) {
        let mut json = String::new();
        let beyond = self.arguments.as_mut().and_then(|reader| reader.take(letter, &mut json));
        match &mut self.early_arguments {
            Some(early) => *early += &json,
            None => self.blocks.grow(&json),
        }
        if let Some(beyond) = beyond {
            self.arguments = None;
            self.feed(&beyond);
        }
    }

    fn start_call(&mut self, name: &str) {
        let id = format!("call_{:016x}{:04x}", self.id_seed, self.calls);
        self.blocks.start(Block::ToolCall(Arc::new(ToolCallHeader { index: self.calls, id, name: name.into() })));
        self.calls += 1;
    }

    fn end_call(&mut self) {
        self.early_arguments = None;
        self.blocks.end();
        self.state = if self.options.markup.tools.section.is_some() { State::Section } else { State::Text };
    }
}
