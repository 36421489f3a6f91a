//! A group's grammar workers. A simulated grammar only says how long its masks take.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_core::AttemptId;
use bulkhead_core::scheduler::{Event, MatcherOrder};

use crate::toy;

const USUAL: Duration = Duration::from_micros(200);

/// One mask in `every` takes `slowest`.
pub fn grammar(slowest: Duration, every: usize) -> Option<Arc<str>> {
    Some(format!("{} {every}", slowest.as_micros()).into())
}

#[derive(Default)]
pub(crate) struct Matchers(HashMap<AttemptId, (Arc<str>, Vec<u32>)>);

impl Matchers {
    /// The answer, and when it comes.
    pub fn obey(&mut self, order: MatcherOrder) -> Option<(Duration, Event)> {
        let (attempt, draft) = match order {
            MatcherOrder::Open { attempt, grammar, output, .. } => {
                assert!(self.0.insert(attempt, (grammar, output)).is_none(), "a matcher was opened twice");
                (attempt, Vec::new())
            }
            MatcherOrder::Advance { attempt, tokens, draft } => {
                self.0.get_mut(&attempt).expect("it is open").1.extend(tokens);
                (attempt, draft)
            }
            MatcherOrder::Close { attempt } => {
                self.0.remove(&attempt).expect("it is open");
                return None;
            }
        };
        let (grammar, output) = &self.0[&attempt];
        let numbers: Vec<u64> = grammar.split(' ').map(|number| number.parse().expect("`grammar` wrote it")).collect();
        let is_slow = (output.len() as u64).is_multiple_of(numbers[1]);
        let wait = if is_slow { Duration::from_micros(numbers[0]) } else { USUAL };
        // Some drafts go further than the grammar looks.
        let depths = 0..=draft.len().min(output.len() % 5);
        let masks = depths.map(|depth| vec![toy::mask(&[output, &draft[..depth]].concat())]);
        Some((wait, Event::Masked { attempt, next_mask: Ok(masks.collect()) }))
    }
}
