//! All that the KV of some leading tokens depends on.

use crate::{Generation, Image, PAGE_TOKENS, Salt};

/// An edge of the radix tree.
pub type Label = [u32; PAGE_TOKENS as usize];

/// Some tokens, for as far as their pages may come from the cache.
#[derive(Clone, Copy, Debug)]
pub struct Prefix<'a> {
    pub salt: Salt,
    pub tokens: &'a [u32],
    /// In order. Some may lie beyond the tokens.
    pub images: &'a [Image],
}

impl Generation {
    pub fn prefix(&self, length: u32) -> Prefix<'_> {
        Prefix { salt: self.salt, tokens: &self.tokens[..length as usize], images: &self.images }
    }
}

impl<'a> Prefix<'a> {
    /// What tells each whole page from others after the same pages: any images that start in it, and its tokens.
    pub fn pages(self, page_tokens: u32) -> impl ExactSizeIterator<Item = impl Iterator<Item = Label> + use<'a>> {
        let before = move |end: u32| self.images.partition_point(|image| image.positions.start < end);
        self.tokens.chunks_exact(page_tokens as usize).enumerate().map(move |(index, tokens)| {
            let start = index as u32 * page_tokens;
            let images = &self.images[before(start)..before(start + page_tokens)];
            images.iter().map(label_of).chain(tokens.as_chunks().0.iter().copied())
        })
    }
}

fn label_of(image: &Image) -> Label {
    // No token has this id.
    let mut label = [u32::MAX; _];
    label[0] = image.positions.start;
    label[1..=image.digest.len()].copy_from_slice(&image.digest);
    label
}
