//! Finds stop strings in text that comes in chunks, holding back only what may yet become one.
//!
//! The string that is completed first wins, however the text was cut. It is Knuth-Morris-Pratt for each string.

use std::sync::Arc;

#[derive(Debug)]
pub struct StopStrings(Vec<Pattern>);

#[derive(Debug)]
struct Pattern {
    bytes: Vec<u8>,
    /// For each length matched: the longest shorter match that it ends in.
    fallback: Vec<usize>,
}

impl StopStrings {
    pub fn new(strings: Vec<String>) -> Self {
        Self(strings.into_iter().filter(|string| !string.is_empty()).map(Pattern::new).collect())
    }
}

impl Pattern {
    fn new(string: String) -> Self {
        let mut pattern = Self { bytes: string.into_bytes(), fallback: vec![0, 0] };
        for matched in 1..pattern.bytes.len() {
            pattern.fallback.push(pattern.advance(pattern.fallback[matched], pattern.bytes[matched]));
        }
        pattern
    }

    fn advance(&self, mut matched: usize, byte: u8) -> usize {
        while matched > 0 && self.bytes[matched] != byte {
            matched = self.fallback[matched];
        }
        matched + usize::from(self.bytes[matched] == byte)
    }
}

#[derive(Debug)]
pub struct StopWatch {
    strings: Arc<StopStrings>,
    matched: Vec<usize>,
    held: String,
}

impl StopWatch {
    pub fn new(strings: Arc<StopStrings>) -> Self {
        Self { matched: vec![0; strings.0.len()], strings, held: String::new() }
    }

    /// Appends to `out` what is now safe to show. It returns any stop string that it finds, and must not be fed after
    /// that. Unless `may_stop`, one that ends in this text is ordinary text, but one may still begin in it.
    pub fn feed(&mut self, text: &str, may_stop: bool, out: &mut String) -> Option<String> {
        let start = self.held.len();
        self.held.push_str(text);
        for (end, byte) in (start + 1..).zip(text.bytes()) {
            let mut longest_found = 0;
            for (pattern, matched) in self.strings.0.iter().zip(&mut self.matched) {
                *matched = pattern.advance(*matched, byte);
                if *matched == pattern.bytes.len() {
                    longest_found = longest_found.max(*matched);
                    *matched = pattern.fallback[*matched];
                }
            }
            if may_stop && longest_found > 0 {
                out.push_str(&self.held[..end - longest_found]);
                return Some(self.held[end - longest_found..end].into());
            }
        }
        let safe = self.held.len() - self.matched.iter().max().unwrap_or(&0);
        out.push_str(self.held.drain(..safe).as_str());
        None
    }

    /// The text has ended, so what was held back is no stop string.
    pub fn release(&mut self, out: &mut String) {
        out.push_str(&std::mem::take(&mut self.held));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(2000) })]

        #[test]
        fn text_in_any_pieces_is_cut_where_a_search_of_the_whole_cuts_it(
            stops in prop::collection::vec("[abéè]{1,5}", 0..4),
            pieces in prop::collection::vec("[abéè]{0,4}", 0..12),
            early in 0..4_usize,
        ) {
            let whole = pieces.concat();
            let early_bytes = pieces.iter().take(early).map(String::len).sum::<usize>();
            let stops_at = |at: usize| {
                let rest = &whole[at..];
                stops.iter().filter(move |stop| rest.starts_with(*stop)).map(move |stop| (at + stop.len(), at))
            };
            let first = whole.char_indices().flat_map(|(at, _)| stops_at(at)).filter(|(end, _)| *end > early_bytes).min();
            let mut watch = StopWatch::new(Arc::new(StopStrings::new(stops)));
            let mut shown = String::new();
            let stopped = pieces.iter().enumerate().any(|(at, chunk)| watch.feed(chunk, at >= early, &mut shown).is_some());
            if !stopped {
                watch.release(&mut shown);
            }
            prop_assert_eq!((stopped, &*shown), (first.is_some(), &whole[..first.map_or(whole.len(), |(_, at)| at)]));
        }
    }
}
