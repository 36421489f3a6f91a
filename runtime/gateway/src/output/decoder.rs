//! Turns one choice's tokens into text, cuts it at a stop string, and parses it into blocks.

use std::sync::Arc;

use bulkhead_core::{Finish, Token};

use super::parser::{BlockParser, ParseOptions};
use super::{Block, Event, FinishReason, LocatedToken, OutputChunk};
use crate::text::{Detokenizer, Spelling, Start, StopStrings, StopWatch};

/// How a choice's tokens are to be read.
#[derive(Clone, Debug)]
pub struct DecodeOptions {
    pub start: Start,
    pub stop: Arc<StopStrings>,
    pub stop_tokens: Vec<u32>,
    pub min_tokens: u32,
    pub keeps_special_tokens: bool,
    /// The text includes the stop string or the stop token that ended it.
    pub keeps_stop: bool,
    pub parse: ParseOptions,
}

pub struct OutputDecoder {
    options: DecodeOptions,
    detokenizer: Detokenizer,
    stop: StopWatch,
    parser: BlockParser,
    characters: usize,
    pub tokens_read: u32,
    pub reasoning_tokens: u32,
}

impl OutputDecoder {
    /// `id_seed` is what the ids of its tool calls are made from.
    pub fn new(options: DecodeOptions, id_seed: u64) -> Self {
        Self {
            detokenizer: Detokenizer::new(options.start),
            stop: StopWatch::new(Arc::clone(&options.stop)),
            parser: BlockParser::new(options.parse.clone(), id_seed),
            characters: 0,
            tokens_read: 0,
            reasoning_tokens: 0,
            options,
        }
    }

    /// `scores` are for each token after the first, or are empty.
    pub fn echo(&mut self, prompt: Vec<u32>, scores: Vec<Token>, spell: impl Fn(u32) -> Spelling) -> OutputChunk {
        let mut chunk = OutputChunk::default();
        let mut detokenizer = Detokenizer::new(Start::Fresh);
        let mut scores = std::iter::once(None).chain(scores.into_iter().map(Some));
        for id in prompt {
            let token = scores.next().flatten().unwrap_or(Token { id, ..Token::default() });
            let text = detokenizer.push(&spell(id));
            chunk.echoed.push(self.locate(token, &text));
            chunk.echoed_text += &text;
        }
        chunk.echoed_text += detokenizer.finish();
        self.characters = chunk.echoed_text.chars().count();
        chunk
    }

    /// Adds to `chunk`. Nothing may be read after a chunk that has a finish reason.
    pub fn read(
        &mut self,
        tokens: Vec<Token>,
        finish: Option<Finish>,
        spell: impl Fn(u32) -> Spelling,
        chunk: &mut OutputChunk,
    ) {
        let mut stop_string = None;
        for token in tokens {
            self.tokens_read += 1;
            let spelling = spell(token.id);
            let text =
                if self.is_silent(token.id, &spelling) { String::new() } else { self.detokenizer.push(&spelling) };
            let mut located = self.locate(token, &text);
            stop_string = self.watch(&text);
            let events = self.parser.take_events();
            located.is_in_text = events.iter().any(|event| matches!(event, Event::Delta(Block::Text, _)));
            chunk.tokens.push(located);
            chunk.events.append(events);
            self.reasoning_tokens += u32::from(self.parser.is_reasoning());
            if stop_string.is_some() {
                break;
            }
        }
        if finish.is_some() && stop_string.is_none() {
            let rest = self.detokenizer.finish();
            stop_string = self.watch(rest);
            if stop_string.is_none() {
                let mut shown = String::new();
                self.stop.release(&mut shown);
                self.parser.feed(&shown);
            }
        }
        let has_calls = (finish.is_some() || stop_string.is_some()) && self.parser.finish();
        chunk.events.append(self.parser.take_events());
        chunk.finish_reason = match (stop_string, finish) {
            (Some(_), _) | (_, Some(Finish::Stop)) if has_calls => Some(FinishReason::ToolCalls),
            (Some(string), _) => Some(FinishReason::StopString(string)),
            (None, Some(Finish::Stop)) => chunk.tokens.last().map(|last| FinishReason::StopToken(last.token.id)),
            (None, finish) => finish.map(|_| FinishReason::Length),
        };
    }

    /// Some tokenizers count the tags of reasoning and of calls as special.
    fn is_silent(&self, id: u32, spelling: &Spelling) -> bool {
        let DecodeOptions { stop_tokens, keeps_special_tokens, keeps_stop, start, parse, .. } = &self.options;
        let is_tag = || *start == Start::Fresh && parse.markup.has_tag(&spelling.bytes);
        stop_tokens.contains(&id) && !keeps_stop || spelling.is_special && !keeps_special_tokens && !is_tag()
    }

    /// Gives the parser what cannot be part of a stop string, and returns any that it finds.
    fn watch(&mut self, text: &str) -> Option<String> {
        let mut shown = String::new();
        let found = self.stop.feed(text, self.tokens_read > self.options.min_tokens, &mut shown);
        shown.extend(found.as_deref().filter(|_| self.options.keeps_stop));
        self.parser.feed(&shown);
        found
    }

    fn locate(&mut self, token: Token, text: &str) -> LocatedToken {
        let offset = self.characters;
        self.characters += text.chars().count();
        LocatedToken { token, offset, is_in_text: false }
    }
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
            let options = DecodeOptions {
                start: Start::Continued,
                stop: Arc::new(StopStrings::new(stops.clone())),
                stop_tokens: Vec::new(),
                min_tokens: 0,
                keeps_special_tokens: false,
                keeps_stop: false,
                parse: ParseOptions::default(),
            };
            let mut decoder = OutputDecoder::new(options, 0);
            let mut streamed = OutputChunk::default();
            for id in 0..100 {
                let mut chunk = OutputChunk::default();
                decoder.read(vec![Token { id, ..Token::default() }], (id == 99).then_some(Finish::Length), spell, &mut chunk);
                streamed.append(chunk);
                if streamed.finish_reason.is_some() {
                    break;
                }
            }
            let first = stops.iter().filter_map(|stop| whole.find(stop).map(|at| (at + stop.len(), at))).min();
            prop_assert_eq!(&crate::output::FlatOutput::of(&streamed.events).text, &whole[..first.map_or(whole.len(), |(_, at)| at)]);
            let finish_reason = first.map_or(FinishReason::Length, |(end, at)| FinishReason::StopString(whole[at..end].into()));
            prop_assert_eq!(streamed.finish_reason, Some(finish_reason));
        }
    }
}
