//! How each family of models writes its tool calls. To add one, add it to [`TOOL_FORMATS`].

use serde_json::Value;

use super::pattern::{self, ID, NAME, Piece};
use crate::text::python_json;

const ARGUMENTS: &str = "$ARGS";
const CALLS: &str = "$CALLS";

#[derive(Debug, PartialEq)]
pub struct ToolFormat {
    pub name: &'static str,
    /// What SGLang's and vLLM's `--tool-call-parser` call it.
    pub aliases: &'static [&'static str],
    /// The pattern round all of an answer's calls, with `$CALLS` for them.
    pub section: Option<&'static str>,
    pub separator: &'static str,
    /// The patterns of a call, with `$ARGS` for its arguments. A call that is forced has the first.
    pub calls: &'static [&'static str],
    pub arguments: Arguments,
    pub placement: Placement,
    /// A token with which the model waits for the results, though its files may not list it as an end.
    pub end_token: Option<&'static str>,
    pub ids: CallIds,
}

#[derive(Debug, PartialEq)]
pub enum Arguments {
    Json,
    Elements(Elements),
    /// As JSON, but keys are bare, and a string stands as it is between two of these marks.
    MarkedStrings(&'static str),
}

/// Each argument is `open`, its name, a pattern that may tell its type, its value, and `close`. A string stands as it
/// is, and any other value is JSON.
#[derive(Debug, PartialEq)]
pub struct Elements {
    pub open: &'static str,
    /// Where these two are the same, only the tool's schema tells the type.
    pub as_string: &'static str,
    pub as_json: &'static str,
    pub close: &'static str,
    /// A value is on lines of its own.
    pub is_padded: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Placement {
    AmongText,
    /// The answer is either text or one call, which has no tag to tell it by.
    WholeAnswer,
    /// One call is the answer's last message: see [`super::Channels`].
    OwnMessage,
}

/// The ids of the calls in a history, as the model has learnt them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CallIds {
    Any,
    NineLetters,
    /// As in `functions.search:3`.
    NameAndIndex,
}

pub const HERMES: ToolFormat = ToolFormat {
    name: "hermes",
    aliases: &["qwen", "qwen25"],
    section: None,
    separator: "\n",
    calls: &[
        "<tool_call>\n{~\"name\"~: \"$NAME\"~, \"arguments\"~: $ARGS~}\n</tool_call>",
        "<tool_call>\n{~\"name\"~: \"$NAME\"~, \"parameters\"~: $ARGS~}\n</tool_call>",
        "<tool_call>\n{~\"type\"~: \"function\"~, \"name\"~: \"$NAME\"~, \"arguments\"~: $ARGS~}\n</tool_call>",
        "<tool_call>\n{~\"arguments\"~: $ARGS~, \"name\"~: \"$NAME\"~}\n</tool_call>",
    ],
    arguments: Arguments::Json,
    placement: Placement::AmongText,
    end_token: None,
    ids: CallIds::Any,
};

const DEEPSEEK_V31: ToolFormat = ToolFormat {
    name: "deepseek_v31",
    aliases: &["deepseekv31"],
    section: Some("<｜tool▁calls▁begin｜>~$CALLS~<｜tool▁calls▁end｜>"),
    separator: "~",
    calls: &["<｜tool▁call▁begin｜>$NAME<｜tool▁sep｜>~$ARGS~<｜tool▁call▁end｜>"],
    ..HERMES
};

const DEEPSEEK_V4: ToolFormat = ToolFormat {
    name: "deepseek_v4",
    aliases: &["deepseekv4"],
    section: Some("<｜DSML｜tool_calls>\n$CALLS\n</｜DSML｜tool_calls>"),
    calls: &["<｜DSML｜invoke name=\"$NAME\">\n$ARGS</｜DSML｜invoke>"],
    arguments: dsml("<｜DSML｜parameter name=\"", "</｜DSML｜parameter>"),
    ..HERMES
};

const fn dsml(open: &'static str, close: &'static str) -> Arguments {
    let (as_string, as_json) = ("\" string=\"true\">", "\" string=\"false\">");
    Arguments::Elements(Elements { open, as_string, as_json, close, is_padded: false })
}

const fn untyped(open: &'static str, middle: &'static str, close: &'static str, is_padded: bool) -> Arguments {
    Arguments::Elements(Elements { open, as_string: middle, as_json: middle, close, is_padded })
}

pub const TOOL_FORMATS: [&ToolFormat; 15] = [
    &HERMES,
    &ToolFormat {
        name: "qwen3_coder",
        aliases: &["qwen3_xml", "step3p5"],
        calls: &["<tool_call>\n<function=$NAME>\n$ARGS</function>\n</tool_call>"],
        arguments: untyped("<parameter=", ">", "</parameter>", true),
        ..HERMES
    },
    &ToolFormat {
        name: "glm",
        aliases: &["glm45", "glm47"],
        calls: &["<tool_call>~$NAME\n$ARGS</tool_call>"],
        arguments: untyped("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", false),
        ..HERMES
    },
    &ToolFormat {
        name: "minimax_m2",
        aliases: &["minimax-m2"],
        section: Some("<minimax:tool_call>\n$CALLS\n</minimax:tool_call>"),
        calls: &["<invoke name=\"$NAME\">\n$ARGS</invoke>"],
        arguments: untyped("<parameter name=\"", "\">", "</parameter>", false),
        ..HERMES
    },
    &ToolFormat {
        name: "kimi_k2",
        aliases: &[],
        section: Some("<|tool_calls_section_begin|>~$CALLS~<|tool_calls_section_end|>"),
        separator: "~",
        calls: &["<|tool_call_begin|>~functions.$NAME:$ID~<|tool_call_argument_begin|>~$ARGS~<|tool_call_end|>"],
        ids: CallIds::NameAndIndex,
        ..HERMES
    },
    &ToolFormat {
        name: "mistral",
        aliases: &[],
        separator: "~",
        calls: &["[TOOL_CALLS]$NAME~[ARGS]~$ARGS", "[TOOL_CALLS]$NAME~[CALL_ID]$ID~[ARGS]~$ARGS"],
        ids: CallIds::NineLetters,
        ..HERMES
    },
    &ToolFormat {
        name: "mistral_nemo",
        aliases: &[],
        section: Some("[TOOL_CALLS]~[~$CALLS~]"),
        separator: ", ",
        calls: &[
            "{~\"name\"~: \"$NAME\"~, \"arguments\"~: $ARGS~}",
            "{~\"name\"~: \"$NAME\"~, \"arguments\"~: $ARGS~, \"id\"~: \"$ID\"~}",
        ],
        ids: CallIds::NineLetters,
        ..HERMES
    },
    &ToolFormat {
        name: "deepseek_v3",
        aliases: &["deepseekv3"],
        separator: "\n",
        calls: &["<｜tool▁call▁begin｜>function<｜tool▁sep｜>$NAME\n```json\n$ARGS\n```~<｜tool▁call▁end｜>"],
        ..DEEPSEEK_V31
    },
    &DEEPSEEK_V31,
    &ToolFormat {
        name: "deepseek_v32",
        aliases: &["deepseekv32"],
        section: Some("<｜DSML｜function_calls>\n$CALLS\n</｜DSML｜function_calls>"),
        ..DEEPSEEK_V4
    },
    &DEEPSEEK_V4,
    &ToolFormat {
        name: "deepseek_v41",
        aliases: &["deepseekv41"],
        section: Some("<｜DSML｜ calls>\n$CALLS\n</｜DSML｜ calls>"),
        calls: &["<｜DSML｜ invoke name=\"$NAME\">\n$ARGS</｜DSML｜ invoke>"],
        arguments: dsml("<｜DSML｜ parameter name=\"", "</｜DSML｜ parameter>"),
        ..HERMES
    },
    &ToolFormat {
        name: "gemma4",
        aliases: &[],
        separator: "~",
        calls: &["<|tool_call>~call:$NAME~$ARGS~<tool_call|>"],
        arguments: Arguments::MarkedStrings("<|\"|>"),
        end_token: Some("<|tool_response>"),
        ..HERMES
    },
    &ToolFormat {
        name: "harmony",
        aliases: &["gpt-oss", "openai"],
        calls: &[
            "<|channel|>commentary to=functions.$NAME <|constrain|>json~<|message|>~$ARGS",
            "<|channel|>commentary to=functions.$NAME~<|message|>~$ARGS",
            "<|channel|>commentary to=functions.$NAME json~<|message|>~$ARGS",
            "<|channel|>analysis to=functions.$NAME <|constrain|>json~<|message|>~$ARGS",
            " to=functions.$NAME~<|channel|>commentary <|constrain|>json~<|message|>~$ARGS",
            " to=functions.$NAME~<|channel|>commentary json~<|message|>~$ARGS",
            " to=functions.$NAME~<|channel|>commentary~<|message|>~$ARGS",
        ],
        placement: Placement::OwnMessage,
        end_token: Some("<|call|>"),
        ..HERMES
    },
    &ToolFormat {
        name: "llama3",
        aliases: &["llama3_json"],
        calls: &[
            "{~\"name\"~: \"$NAME\"~, \"parameters\"~: $ARGS~}",
            "{~\"name\"~: \"$NAME\"~, \"arguments\"~: $ARGS~}",
            "{~\"type\"~: \"function\"~, \"name\"~: \"$NAME\"~, \"parameters\"~: $ARGS~}",
            "{~\"type\"~: \"function\"~, \"name\"~: \"$NAME\"~, \"arguments\"~: $ARGS~}",
        ],
        placement: Placement::WholeAnswer,
        ..HERMES
    },
];

impl ToolFormat {
    pub fn named(name: &str) -> Option<&'static Self> {
        TOOL_FORMATS.into_iter().find(|format| format.name == name)
    }

    /// For each pattern of a call, what comes before the arguments and what comes after.
    pub fn call_parts(&self) -> impl Iterator<Item = [&'static str; 2]> + Clone + use<> {
        self.calls.iter().map(|call| pattern::around(call, ARGUMENTS))
    }

    pub fn section_parts(&self) -> Option<[&'static str; 2]> {
        self.section.map(|section| pattern::around(section, CALLS))
    }

    /// The text after which a call must follow.
    pub fn trigger(&self) -> Option<&'static str> {
        match pattern::split_first(self.section.unwrap_or(self.calls[0])) {
            Some((Piece::Text(tag), _)) if self.placement == Placement::AmongText => Some(tag),
            _ => None,
        }
    }

    pub(super) fn texts(&self) -> impl Iterator<Item = &'static str> + use<> {
        let tags = match self.arguments {
            Arguments::Json => [""; 4],
            Arguments::Elements(Elements { open, as_string, as_json, close, .. }) => [open, as_string, as_json, close],
            Arguments::MarkedStrings(mark) => [mark; 4],
        };
        self.calls.iter().copied().chain(self.section).chain(tags)
    }

    /// Calls, by their tools' names and their arguments, as the model would write them.
    pub fn write<'a>(&self, calls: impl IntoIterator<Item = (&'a str, &'a Value)>) -> String {
        let call = |(index, (name, arguments)): (usize, (&str, &Value))| {
            let text = pattern::write(self.calls[0]).replace(ID, &index.to_string()).replace(NAME, name);
            text.replace(ARGUMENTS, &self.arguments.write(arguments))
        };
        let calls = Vec::from_iter(calls.into_iter().enumerate().map(call)).join(&pattern::write(self.separator));
        pattern::write(self.section.unwrap_or(CALLS)).replace(CALLS, &calls)
    }
}

impl Arguments {
    fn write(&self, value: &Value) -> String {
        match (self, value) {
            (Self::Elements(elements), Value::Object(members)) => {
                members.iter().map(|(name, member)| elements.write(name, member)).collect()
            }
            (Self::MarkedStrings(mark), Value::String(text)) => format!("{mark}{text}{mark}"),
            (Self::MarkedStrings(_), Value::Array(items)) => {
                format!("[{}]", Vec::from_iter(items.iter().map(|item| self.write(item))).join(","))
            }
            (Self::MarkedStrings(_), Value::Object(members)) => {
                let members = members.iter().map(|(name, member)| format!("{name}:{}", self.write(member)));
                format!("{{{}}}", Vec::from_iter(members).join(","))
            }
            _ => python_json(value),
        }
    }
}

impl Elements {
    fn write(&self, name: &str, value: &Value) -> String {
        let Self { open, close, .. } = self;
        let (middle, value) =
            value.as_str().map_or((self.as_json, python_json(value)), |it| (self.as_string, it.into()));
        let pad = if self.is_padded { "\n" } else { "" };
        format!("{open}{name}{middle}{pad}{value}{pad}{close}\n")
    }
}
