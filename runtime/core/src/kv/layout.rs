//! How a model's cache lies in pages. It is all that the scheduler, the page pool and a hand-off know of a model.
//!
//! What grows with a sequence is in its pages. What does not, such as a sliding window, is its *state*: a few more
//! pages, which every step overwrites. To go on from a prefix, a sequence needs that prefix's pages and a copy of the
//! state as it was at their end, which is a *state checkpoint*.

use crate::{Image, PAGE_TOKENS};

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct CacheLayout {
    /// A multiple of [`PAGE_TOKENS`].
    pub page_tokens: u32,
    pub state_pages: u32,
}

impl CacheLayout {
    /// Every token's keys and values are kept, and nothing else.
    pub const PLAIN: Self = Self { page_tokens: PAGE_TOKENS, state_pages: 0 };

    pub fn has_state(self) -> bool {
        self.state_pages > 0
    }

    /// What a sequence of this many tokens holds.
    pub fn pages(self, tokens: u32) -> u32 {
        tokens.div_ceil(self.page_tokens) + self.state_pages
    }

    /// The smallest pool in which such a sequence can start from a state checkpoint.
    pub fn pool_for(self, tokens: u32) -> u32 {
        self.pages(tokens) + self.state_pages
    }

    /// The inverse of [`Self::pool_for`].
    pub fn longest(self, pool: u32) -> u32 {
        pool.saturating_sub(2 * self.state_pages).saturating_mul(self.page_tokens)
    }

    pub fn tokens(self, pages: u32) -> u64 {
        u64::from(pages) * u64::from(self.page_tokens)
    }

    pub fn in_whole_pages(self, tokens: u32) -> u32 {
        tokens - tokens % self.page_tokens
    }

    /// How much of a prompt a hand-off covers. With a state it ends at a state checkpoint, which both groups then keep.
    pub fn handed(self, length: u32, images: &[Image]) -> u32 {
        let at_most = |end| if self.has_state() { self.in_whole_pages(end) } else { end };
        let outside = |end, image: &Image| if image.forbids_end(end) { at_most(image.positions.start) } else { end };
        images.iter().rev().fold(at_most(length - 1), outside)
    }
}
