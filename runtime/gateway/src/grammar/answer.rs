//! The Lark rules for an answer's outline: its reasoning, and where its text and its calls may come.

use std::collections::BTreeMap;

use bulkhead_grammar::{JsonStyle, Tags};
use serde_json::json;

use crate::markup::pattern::{self, Piece};
use crate::markup::{Arguments, Channels, Markup, Placement, ReasoningFormat, Thinking, ToolFormat};

const COMMON: &str = "SPACE: /[ \\n]{1,2}/\nCALL_ID: /[a-zA-Z0-9_]{1,32}/\n";

/// The tools that may be called.
pub struct Calls {
    /// Their names, by the rule for their arguments. Tools share a rule, so that a thousand of them cost little.
    pub cases: BTreeMap<String, Vec<String>>,
    pub is_forced: bool,
    pub has_several: bool,
}

/// `formatted` is the rule that the answer's text must match. There is that, or there are calls.
pub fn write(markup: Markup, thinking: Thinking, formatted: Option<String>, calls: Option<Calls>) -> String {
    let mut rules = Rules::default();
    let calls = calls.map(|calls| (rules.calls(markup.tools, &calls), calls));
    let calls = calls.as_ref().map(|(alone, calls)| (&**alone, calls));
    let start = match markup.reasoning.filter(|_| thinking != Thinking::No) {
        None => rules.answer(markup.tools, "TEXT", formatted, calls),
        Some(reasoning) => {
            rules.define("thought[lazy]", &format!("TEXT {}", json!(reasoning.close)));
            match &reasoning.channels {
                Some(channels) => rules.messages(reasoning, channels, formatted, calls),
                None if thinking == Thinking::Begun => {
                    format!("thought SPACE? ({})", rules.answer(markup.tools, "TEXT", formatted, calls))
                }
                None => rules.after_any_reasoning(reasoning, markup.tools, formatted, calls),
            }
        }
    };
    format!("start: {start}\n{}{COMMON}", rules.text)
}

pub fn style_of(arguments: &Arguments) -> JsonStyle {
    match arguments {
        Arguments::Json => JsonStyle::Free,
        Arguments::MarkedStrings(mark) => JsonStyle::Marked((*mark).into()),
        Arguments::Elements(tags) => JsonStyle::Tagged(Tags {
            open: tags.open.into(),
            as_string: terminal(tags.as_string, ""),
            as_json: terminal(tags.as_json, ""),
            close: tags.close.into(),
            is_padded: tags.is_padded,
        }),
    }
}

/// A pattern as the body of one terminal.
fn terminal(pattern: &str, names: &str) -> String {
    let piece = |piece| match piece {
        Piece::Text(text) => json!(text).to_string(),
        Piece::Space => "WS?".into(),
        Piece::Name => names.into(),
        Piece::Id => "CALL_ID".into(),
    };
    Vec::from_iter(pattern::pieces(pattern).map(piece)).join(" ")
}

#[derive(Default)]
struct Rules {
    text: String,
    words: BTreeMap<String, String>,
}

/// The rule for an answer that is nothing but calls, and what they are.
type CallRules<'a> = Option<(&'a str, &'a Calls)>;

impl Rules {
    fn define(&mut self, name: &str, body: &str) {
        self.text += &format!("{name}: {body}\n");
    }

    /// A pattern with a lexeme for each word, since the lexer never goes back to try a shorter one.
    fn words(&mut self, pattern: &str, names: &str) -> String {
        let mut word = |word: &str| {
            let body = terminal(word, names);
            if !word.contains('$') {
                return body;
            }
            if !self.words.contains_key(&body) {
                let name = format!("WORD{}", self.words.len());
                self.define(&name, &body);
                self.words.insert(body.clone(), name);
            }
            self.words[&body].clone()
        };
        Vec::from_iter(pattern.split(pattern::is_space).map(&mut word)).join(" WS? ")
    }

    /// Defines `rest` for what follows the format's trigger, or `bare` for a call that has none. Returns the rule for
    /// an answer that is nothing but calls.
    fn calls(&mut self, format: &ToolFormat, calls: &Calls) -> String {
        // Where the model has a free hand, it may write a call in any of the ways that models do.
        let patterns = format.call_parts().take(if calls.is_forced { 1 } else { usize::MAX });
        let trigger = format.trigger().unwrap_or_default();
        let skipped = if format.section.is_some() { 0 } else { trigger.len() };
        let mut each = Vec::new();
        let mut untagged = Vec::new();
        for (case, (arguments, tools)) in calls.cases.iter().enumerate() {
            let names = &format!("NAMES{case}");
            self.define(names, &Vec::from_iter(tools.iter().map(|name| json!(name).to_string())).join(" | "));
            for [opening, closing] in patterns.clone() {
                let closing =
                    if closing.is_empty() { String::new() } else { format!("WS? {}", self.words(closing, names)) };
                let rest = format!("WS? {arguments} {closing}");
                each.push(format!("{} {rest}", self.words(&opening[skipped..], names)));
                untagged.push((terminal(opening, names), rest));
            }
        }
        self.define("call", &each.join("\n | "));
        let trigger = json!(trigger);
        match (format.placement, format.section_parts()) {
            (Placement::OwnMessage, _) => "WS? call".into(),
            (Placement::WholeAnswer, _) => {
                // One lexeme each, since text that only begins like a call must be able to go on as text.
                for (index, (opening, _)) in untagged.iter().enumerate() {
                    self.define(&format!("OPENING{index}"), &format!("WS? {opening}"));
                }
                let openings = (0..untagged.len()).map(|index| format!("OPENING{index}"));
                self.define("OPENING", &Vec::from_iter(openings.clone()).join(" | "));
                let bare = openings.zip(&untagged).map(|(opening, (_, rest))| format!("{opening} {rest}"));
                self.define("bare", &Vec::from_iter(bare).join("\n | "));
                "call".into()
            }
            (Placement::AmongText, Some([start, end])) => {
                let start = self.words(&start[format.trigger().map_or(0, str::len)..], "");
                let separator = self.words(format.separator.trim_matches(pattern::is_space), "");
                let more = if calls.has_several { format!("({separator} WS? call WS?)*") } else { String::new() };
                let end = self.words(end, "");
                self.define("rest", &format!("{start} WS? call WS? {more} {end}"));
                format!("SPACE? {trigger} rest")
            }
            (Placement::AmongText, None) => {
                self.define("rest", "call");
                let more = if calls.has_several { format!("(SPACE? {trigger} rest)*") } else { String::new() };
                format!("{trigger} rest {more}")
            }
        }
    }

    /// What comes after any reasoning. If it is free text, that begins with the terminal `text`.
    fn answer(&mut self, format: &ToolFormat, text: &str, formatted: Option<String>, calls: CallRules) -> String {
        let Some((alone, calls)) = calls else { return formatted.unwrap_or(text.into()) };
        match (formatted, format.placement) {
            _ if calls.is_forced => alone.into(),
            (Some(formatted), _) => format!("{alone}\n | {formatted}"),
            (None, Placement::OwnMessage) => text.into(),
            (None, Placement::WholeAnswer) => {
                self.define(&format!("PROSE_{text}"), &format!("{text} & ~(OPENING TEXT)"));
                format!("bare | PROSE_{text}")
            }
            (None, Placement::AmongText) => {
                let lead = format!("lead_{}", text.to_lowercase());
                self.define(&format!("{lead}[lazy]"), &format!("{text} {}", json!(format.trigger())));
                let more = if calls.has_several && format.section.is_none() { "(lead_text rest)* TEXT" } else { "" };
                format!("{lead} rest {more} | {text}")
            }
        }
    }

    /// For a model that may reason first, or may not.
    fn after_any_reasoning(
        &mut self,
        reasoning: &ReasoningFormat,
        format: &ToolFormat,
        formatted: Option<String>,
        calls: CallRules,
    ) -> String {
        let open = json!(reasoning.open);
        self.define("THINK", &format!("/\\s*/ {open}"));
        if formatted.is_none() && calls.is_some_and(|(_, calls)| !calls.is_forced) {
            // Text that opens a thought is not the answer, so a tag inside it starts no call.
            self.define("opened[lazy]", &format!("THINK TEXT {}", json!(reasoning.close)));
            self.define("FIRST", "TEXT & ~(THINK TEXT)");
            let [after, unthinking] = ["TEXT", "FIRST"].map(|text| self.answer(format, text, None, calls));
            return format!("opened ({after}) | {unthinking}");
        }
        // A regex could match the start of a thought, which would then be the whole answer.
        let formatted = formatted.map(|rule| match rule.starts_with('/') {
            true => {
                self.define("FORMAT", &format!("{rule} & ~(THINK TEXT)"));
                "FORMAT".into()
            }
            false => rule,
        });
        format!("({open} thought SPACE?)? ({})", self.answer(format, "TEXT", formatted, calls))
    }

    fn messages(
        &mut self,
        reasoning: &ReasoningFormat,
        channels: &Channels,
        formatted: Option<String>,
        calls: CallRules,
    ) -> String {
        let mut earlier = format!("{} thought", json!(reasoning.open));
        let headers = Vec::from_iter(channels.answers.iter().map(|header| self.words(header, ""))).join(" | ");
        let answer = format!("({headers}) ({})", formatted.as_deref().unwrap_or("TEXT"));
        let last = match calls {
            None => answer,
            Some((alone, calls)) if calls.is_forced => alone.into(),
            Some((alone, _)) => {
                if formatted.is_none() {
                    earlier += &format!(" | {} thought", self.words(channels.aside, ""));
                }
                format!("{alone} | {answer}")
            }
        };
        format!("({earlier})* ({last})")
    }
}
