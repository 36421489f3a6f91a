//! An image in a prompt. It travels with its request, so a replay anywhere still has it.

use std::ops::Range;

use bytes::Bytes;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Image {
    /// Its tokens, which all have the id of the model's placeholder.
    pub positions: Range<u32>,
    pub width: u32,
    pub height: u32,
    /// RGB, row after row, at the size that the model takes.
    pub pixels: Bytes,
    /// The SHA-256 of its size and its pixels. It stands for the image in the prefix cache.
    pub digest: [u32; 8],
    /// Each of its tokens sees them all, so they are a chunk of their own.
    pub is_bidirectional: bool,
}

impl Image {
    pub fn overlaps(&self, positions: &Range<u32>) -> bool {
        self.positions.start < positions.end && positions.start < self.positions.end
    }

    /// Whether no chunk can end here.
    pub fn forbids_end(&self, end: u32) -> bool {
        self.is_bidirectional && self.positions.start < end && end < self.positions.end
    }
}
