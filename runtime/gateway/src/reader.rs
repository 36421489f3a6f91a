//! Turns one choice's tokens into what its client sees: text, cut at a stop string and split into its parts.
//!
//! A whole reply is these pieces joined, so it always equals the stream.

use std::sync::Arc;

use bulkhead_core::{Finish, Token};

use crate::chat::{Dialect, Parts, Splitter, THINK, Thinking, dsml};
use crate::text::{Detokenizer, Spelling, Start, StopStrings, StopWatch};

#[derive(Debug, Default, PartialEq)]
pub struct Piece {
    pub parts: Parts,
    /// The prompt, in the first piece of an echo.
    pub echoed: Vec<Placed>,
    pub echoed_text: String,
    pub tokens: Vec<Placed>,
    pub ending: Option<Ending>,
}

/// A token, and where its text starts in the choice's, in characters.
#[derive(Debug, PartialEq)]
pub struct Placed {
    pub token: Token,
    pub offset: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    StopToken(u32),
    StopString(String),
    Length,
    ToolCalls,
    Aborted,
}

impl Ending {
    /// OpenAI's, and SGLang's for an abort.
    pub fn name(&self) -> &'static str {
        match self {
            Self::StopToken(_) | Self::StopString(_) => "stop",
            Self::Length => "length",
            Self::ToolCalls => "tool_calls",
            Self::Aborted => "abort",
        }
    }
}

impl Piece {
    /// As [`crate::limits::REPLY_ENTRIES`] counts them.
    pub fn entries(&self) -> usize {
        self.echoed.iter().chain(&self.tokens).map(|placed| 1 + placed.token.top.len()).sum()
    }

    pub fn append(&mut self, next: Self) {
        self.parts.append(next.parts);
        self.echoed.extend(next.echoed);
        self.echoed_text += &next.echoed_text;
        self.tokens.extend(next.tokens);
        self.ending = next.ending;
    }
}

/// How a choice's tokens are to be read.
#[derive(Clone, Debug)]
pub struct Reading {
    pub start: Start,
    pub stop: Arc<StopStrings>,
    pub stop_tokens: Vec<u32>,
    pub min_tokens: u32,
    pub keeps_special_tokens: bool,
    pub thinking: Thinking,
    pub dialect: Option<Dialect>,
    pub tool_names: Arc<[String]>,
}

pub struct Reader {
    reading: Reading,
    detokenizer: Detokenizer,
    stop: StopWatch,
    splitter: Splitter,
    characters: usize,
    pub tokens_read: u32,
}

impl Reader {
    /// `key` is what the ids of its tool calls are made from.
    pub fn new(reading: Reading, key: u64) -> Self {
        Self {
            detokenizer: Detokenizer::new(reading.start),
            stop: StopWatch::new(Arc::clone(&reading.stop)),
            splitter: Splitter::new(reading.thinking, reading.dialect, Arc::clone(&reading.tool_names), key),
            characters: 0,
            tokens_read: 0,
            reading,
        }
    }

    /// `scores` are for each token after the first, or are empty.
    pub fn echo(&mut self, prompt: Vec<u32>, scores: Vec<Token>, spell: impl Fn(u32) -> Spelling) -> Piece {
        let (mut piece, mut detokenizer) = (Piece::default(), Detokenizer::new(Start::Fresh));
        let mut scores = std::iter::once(None).chain(scores.into_iter().map(Some));
        for id in prompt {
            let (token, text) =
                (scores.next().flatten().unwrap_or(Token { id, ..Token::default() }), detokenizer.push(&spell(id)));
            piece.echoed.push(self.place(token, &text));
            piece.echoed_text += &text;
        }
        piece.echoed_text += detokenizer.finish();
        self.characters = piece.echoed_text.chars().count();
        piece
    }

    /// Adds to `piece`. Nothing may be read after a piece that has an ending.
    pub fn read(
        &mut self,
        tokens: Vec<Token>,
        finish: Option<Finish>,
        spell: impl Fn(u32) -> Spelling,
        piece: &mut Piece,
    ) {
        let (mut shown, mut stop_string) = (String::new(), None);
        for token in tokens {
            self.tokens_read += 1;
            let spelling = spell(token.id);
            let text =
                if self.is_silent(token.id, &spelling) { String::new() } else { self.detokenizer.push(&spelling) };
            piece.tokens.push(self.place(token, &text));
            stop_string = self.watch(&text, &mut shown);
            if stop_string.is_some() {
                break;
            }
        }
        if finish.is_some() && stop_string.is_none() {
            let rest = self.detokenizer.finish();
            stop_string = self.watch(rest, &mut shown);
            if stop_string.is_none() {
                self.stop.release(&mut shown);
            }
        }
        self.splitter.feed(&shown, &mut piece.parts);
        let has_calls = (finish.is_some() || stop_string.is_some()) && self.splitter.finish(&mut piece.parts);
        piece.ending = match (stop_string, finish) {
            (Some(_), _) | (_, Some(Finish::Stop)) if has_calls => Some(Ending::ToolCalls),
            (Some(string), _) => Some(Ending::StopString(string)),
            (None, Some(Finish::Stop)) => piece.tokens.last().map(|last| Ending::StopToken(last.token.id)),
            (None, finish) => finish.map(|_| Ending::Length),
        };
    }

    /// Some tokenizers count the tags of reasoning and of calls as special.
    fn is_silent(&self, id: u32, spelling: &Spelling) -> bool {
        let Reading { stop_tokens, keeps_special_tokens, start, .. } = &self.reading;
        let is_shown = *keeps_special_tokens || *start == Start::Fresh && is_tag(spelling);
        stop_tokens.contains(&id) || spelling.is_special && !is_shown
    }

    fn watch(&mut self, text: &str, shown: &mut String) -> Option<String> {
        self.stop.feed(text, self.tokens_read > self.reading.min_tokens, shown)
    }

    fn place(&mut self, token: Token, text: &str) -> Placed {
        let offset = self.characters;
        self.characters += text.chars().count();
        Placed { token, offset }
    }
}

pub fn is_tag(spelling: &Spelling) -> bool {
    THINK.iter().chain(&Dialect::TAGS).chain([&dsml::MARK]).any(|tag| tag.as_bytes() == spelling.bytes)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(3000) })]

        #[test]
        fn a_stream_is_the_whole_text_up_to_its_first_stop_string_however_its_bytes_are_split(
            text in "[ab é🦀]{0,24}",
            stops in prop::collection::vec("[ab é🦀\u{fffd}]{1,3}", 0..4),
            sizes in prop::collection::vec(1..5_usize, 100),
            missing in 0..3_usize,
        ) {
            let mut bytes = &text.as_bytes()[..text.len().saturating_sub(missing)];
            let whole = String::from_utf8_lossy(bytes).into_owned();
            let spellings: Vec<_> = sizes.iter().filter_map(|size| bytes.split_off(..bytes.len().min(*size))).collect();
            let spell = |id: u32| Spelling::plain(spellings[id as usize].into());
            let reading = Reading {
                start: Start::Continued,
                stop: Arc::new(StopStrings::new(stops.clone())),
                stop_tokens: Vec::new(),
                min_tokens: 0,
                keeps_special_tokens: false,
                thinking: Thinking::No,
                dialect: None,
                tool_names: Arc::default(),
            };
            let (mut reader, mut streamed) = (Reader::new(reading, 0), Piece::default());
            for id in 0..100 {
                let mut piece = Piece::default();
                reader.read(vec![Token { id, ..Token::default() }], (id == 99).then_some(Finish::Length), spell, &mut piece);
                streamed.append(piece);
                if streamed.ending.is_some() {
                    break;
                }
            }
            let first = stops.iter().filter_map(|stop| whole.find(stop).map(|at| (at + stop.len(), at))).min();
            prop_assert_eq!(&streamed.parts.text, &whole[..first.map_or(whole.len(), |(_, at)| at)]);
            let ending = first.map_or(Ending::Length, |(end, at)| Ending::StopString(whole[at..end].into()));
            prop_assert_eq!(streamed.ending, Some(ending));
        }
    }
}
