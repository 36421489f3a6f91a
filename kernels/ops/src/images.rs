//! What a step knows of the images in it.

/// The token of a row whose embedding is zeros, since an image's features take its place.
pub const NO_TOKEN: u32 = i32::MAX as u32;

/// Where a row is for multimodal RoPE: in time, from the top, and from the left.
pub type Coordinates = [u32; 3];

/// Which pairs of a rotation follow a row's second coordinate, and which its third. Each has a bit for a pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Axes {
    pub down: u64,
    pub across: u64,
}

impl Axes {
    pub const MAX_PAIRS: usize = u64::BITS as usize;
    pub const NONE: Self = Self { down: 0, across: 0 };

    /// The coordinate that this pair follows.
    pub fn of(self, pair: usize) -> usize {
        let has = |pairs: u64| pairs.unbounded_shr(pair as u32) as usize & 1;
        has(self.down) + 2 * has(self.across)
    }
}
