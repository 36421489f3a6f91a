//! An answer is a series of blocks. Each starts, grows and ends before the next one starts.

use std::sync::Arc;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Block {
    Text,
    Reasoning,
    /// What it grows by is the JSON of its arguments.
    ToolCall(Arc<ToolCallHeader>),
}

#[derive(Debug, PartialEq, Eq)]
pub struct ToolCallHeader {
    /// Among the answer's calls.
    pub index: u32,
    pub id: String,
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Start(Block),
    /// It is never empty.
    Delta(Block, String),
    End(Block),
}

impl Event {
    pub fn block(&self) -> &Block {
        let (Self::Start(block) | Self::Delta(block, _) | Self::End(block)) = self;
        block
    }
}

/// Deltas that follow each other are joined, so a whole answer's events do not depend on how it was cut into chunks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Events(Vec<Event>);

impl Events {
    pub fn iter(&self) -> impl Iterator<Item = &Event> {
        self.0.iter()
    }

    pub fn append(&mut self, later: Self) {
        later.0.into_iter().for_each(|event| self.push(event));
    }

    fn push(&mut self, event: Event) {
        match (self.0.last_mut(), event) {
            (Some(Event::Delta(_, text)), Event::Delta(_, more)) => *text += &more,
            (_, event) => self.0.push(event),
        }
    }
}

/// Keeps the events in order, whatever it is given.
#[derive(Debug, Default)]
pub(super) struct BlockWriter {
    open: Option<Block>,
    pub events: Events,
}

impl BlockWriter {
    pub fn start(&mut self, block: Block) {
        self.end();
        self.open = Some(block.clone());
        self.events.push(Event::Start(block));
    }

    /// It starts a block of this kind, unless one is open.
    pub fn write(&mut self, block: Block, text: &str) {
        if !text.is_empty() && self.open.as_ref() != Some(&block) {
            self.start(block);
        }
        self.grow(text);
    }

    /// Adds to the open block.
    pub fn grow(&mut self, text: &str) {
        if let Some(block) = self.open.clone().filter(|_| !text.is_empty()) {
            self.events.push(Event::Delta(block, text.into()));
        }
    }

    pub fn end(&mut self) {
        self.open.take().into_iter().for_each(|block| self.events.push(Event::End(block)));
    }
}
