//! Events as the APIs that have no blocks want them: all the text, all the reasoning, and the calls.

use super::events::{Block, Event, Events, ToolCallHeader};

#[derive(Debug, Default)]
pub struct FlatOutput<'a> {
    pub text: String,
    pub reasoning: String,
    pub calls: Vec<CallDelta<'a>>,
}

#[derive(Debug)]
pub struct CallDelta<'a> {
    pub header: &'a ToolCallHeader,
    /// The call starts among these events, so the client has not had its id and its name.
    pub is_new: bool,
    pub arguments: &'a str,
}

impl<'a> FlatOutput<'a> {
    pub fn of(events: &'a Events) -> Self {
        let mut flat = Self::default();
        for event in events.iter() {
            match event {
                Event::Delta(Block::Text, text) => flat.text += text,
                Event::Delta(Block::Reasoning, text) => flat.reasoning += text,
                Event::Start(Block::ToolCall(header)) => {
                    flat.calls.push(CallDelta { header, is_new: true, arguments: "" })
                }
                Event::Delta(Block::ToolCall(header), arguments) => match flat.calls.last_mut() {
                    Some(call) => call.arguments = arguments,
                    None => flat.calls.push(CallDelta { header, is_new: false, arguments }),
                },
                Event::Start(_) | Event::End(_) => {}
            }
        }
        flat
    }
}
