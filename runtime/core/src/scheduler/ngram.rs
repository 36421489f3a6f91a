//! N-gram speculation (prompt lookup): drafts a stream's next tokens from where its last few came before, in its prompt
//! or its output.
//!
//! A draft token is kept only if it is the very token that would have been sampled, so the output never depends on it.
//! Every draft token is scored, also when it was not sent, so a stream whose draft tokens miss soon costs nothing.

use super::cost::worthwhile_tokens;

const GRAM: usize = 3;
/// Beyond its prompt's, a drafter has slots for this many grams. Later ones push earlier ones out.
const OUTPUT_SLOTS: usize = 4096;
const FIRST_ACCURACY: f32 = 0.4;
/// The weight of the latest draft token in the accuracy.
const LEARNING_RATE: f32 = 0.1;

#[derive(Debug)]
pub(super) struct NgramDrafter {
    /// By a gram's hash, the position after the latest place where it came. It takes no more room than the tokens do.
    followers: Vec<u32>,
    /// The tokens that it has read.
    length: usize,
    /// The position of the token that it expects next.
    source: Option<usize>,
    accuracy: f32,
}

impl NgramDrafter {
    pub fn new(prompt_length: usize) -> Self {
        Self { followers: vec![0; prompt_length + OUTPUT_SLOTS], length: 0, source: None, accuracy: FIRST_ACCURACY }
    }

    /// Notes the gram that `tokens` end with, and returns the position after the place where it last came.
    fn remember(&mut self, tokens: &[u32]) -> Option<usize> {
        let gram = tokens.last_chunk::<GRAM>()?;
        let hash = gram.iter().fold(0, |hash, token| (hash ^ u64::from(*token)).wrapping_mul(0x9E37_79B9_7F4A_7C15));
        let slot = (hash >> 32) as usize % self.followers.len();
        let earlier = std::mem::replace(&mut self.followers[slot], tokens.len() as u32) as usize;
        tokens[..earlier].ends_with(gram).then_some(earlier)
    }

    /// It is scored only on the output.
    pub fn catch_up(&mut self, tokens: &[u32], prompt_length: usize) {
        for position in self.length..tokens.len() {
            let hit = self.source.filter(|source| tokens[*source] == tokens[position]);
            if self.source.is_some() && position >= prompt_length {
                self.accuracy += LEARNING_RATE * (f32::from(hit.is_some()) - self.accuracy);
            }
            let earlier = self.remember(&tokens[..=position]);
            // A passage that is being copied is followed to its end, though its grams may have come again since.
            self.source = hit.map(|source| source + 1).or(earlier);
        }
        self.length = tokens.len();
    }

    /// Those that are each right more often than `least_chance`.
    pub fn worth(&self, least_chance: f64) -> u32 {
        self.source.map_or(0, |_| worthwhile_tokens(self.accuracy, least_chance))
    }

    /// A passage that runs into the draft tokens themselves repeats.
    pub fn draft(&self, tokens: &[u32], count: u32) -> Vec<u32> {
        self.source.map_or(Vec::new(), |source| tokens[source..].iter().copied().cycle().take(count as usize).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scheduler::MAX_DRAFT_TOKENS;

    fn after(prompt: &[u32], output: &[u32]) -> (NgramDrafter, Vec<u32>) {
        let mut drafter = NgramDrafter::new(prompt.len());
        let tokens = [prompt, output].concat();
        drafter.catch_up(&tokens, prompt.len());
        (drafter, tokens)
    }

    #[test]
    fn it_follows_a_passage_past_a_gram_that_came_again_and_picks_it_up_after_an_edit() {
        let prompt = [1, 2, 3, 4, 5, 6, 7, 8, 9, 3, 4, 5, 0];
        for (output, draft_tokens) in
            [(&[1, 2, 3, 4, 5][..], &[6, 7][..]), (&[1, 2, 3, 99], &[]), (&[1, 2, 3, 99, 6, 7, 8], &[9, 3])]
        {
            let (drafter, tokens) = after(&prompt, output);
            assert_eq!(drafter.draft(&tokens, 2), draft_tokens);
        }
        let (drafter, tokens) = after(&[7, 8, 7, 8], &[7]);
        assert_eq!(drafter.draft(&tokens, 5), [8, 7, 8, 7, 8]);
    }

    #[test]
    fn it_drafts_further_as_it_is_right_and_stops_when_it_is_wrong() {
        let passage = Vec::from_iter(0..60);
        assert_eq!(after(&passage, &passage[..40]).0.worth(0.15), MAX_DRAFT_TOKENS);
        let misleading: Vec<_> = (100..130).flat_map(|fresh| [fresh, 1, 2, 3]).collect();
        assert_eq!(after(&passage, &misleading).0.worth(0.15), 0);
    }
}
