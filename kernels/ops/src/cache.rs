//! What a model keeps in the cache, and where.

/// Plain attention keeps this many tokens' keys and values together. A page has one subpage or several.
pub const SUBPAGE_TOKENS: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Precision {
    #[default]
    Bf16,
    /// E4M3 with no scale, so values are cut off at 448.
    Fp8,
    /// For tests on the CPU, where bf16's noise would hide a mistake.
    F32,
}

impl Precision {
    pub fn bytes(self) -> usize {
        match self {
            Self::Fp8 => 1,
            Self::Bf16 => 2,
            Self::F32 => 4,
        }
    }

    /// For what is too small, or too brief, to be worth rounding further.
    pub fn at_least_bf16(self) -> Self {
        if self == Self::Fp8 { Self::Bf16 } else { self }
    }

    /// How many bf16 values add up to one of these, exactly.
    pub fn bf16_terms(self) -> usize {
        if self == Self::F32 { 3 } else { 1 }
    }
}

/// One rank's pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheShape {
    pub page_tokens: usize,
    /// Each sequence has this many more, for what does not grow with it.
    pub state_pages: usize,
    /// A cache head is the least that a rank can hold. Where layers differ in their numbers of heads, it has several
    /// of some layers'.
    pub heads: usize,
    /// One head's share of a page, over all layers. It is the unit of a hand-off.
    pub head_bytes: usize,
    pub precision: Precision,
}

impl CacheShape {
    pub fn page_bytes(&self) -> usize {
        self.heads * self.head_bytes
    }
}

/// A sequence's compressed entries of one kind. Each lies in the page of its last token.
#[derive(Clone, Copy, Debug)]
pub struct Entries {
    /// Where they start in each page.
    pub offset_bytes: usize,
    /// The tokens for each.
    pub ratio: usize,
    pub size: usize,
    pub precision: Precision,
}

/// The last few rows of something, in a sequence's state. Row `i` takes the place of row `i - rows`.
///
/// The state's pages are counted in slots of one row, so that no row lies across two pages.
#[derive(Clone, Copy, Debug)]
pub struct Ring {
    pub first_slot: usize,
    pub rows: usize,
    pub size: usize,
    pub precision: Precision,
}

impl Ring {
    pub fn row_bytes(self) -> usize {
        self.size * self.precision.bytes()
    }

    /// Which of the state's pages a row is in, and at which byte.
    pub fn locate(self, row: usize, page_bytes: usize) -> (usize, usize) {
        let slot = self.first_slot + row % self.rows;
        let per_page = page_bytes / self.row_bytes();
        (slot / per_page, slot % per_page * self.row_bytes())
    }
}

/// Where a group's rows are.
#[derive(Clone, Copy, Debug)]
pub enum Region {
    InPages(Entries),
    InState(Ring),
}

impl Region {
    pub fn entries(self) -> Entries {
        let Self::InPages(entries) = self else { unreachable!("its group keeps all rows") };
        entries
    }

    pub fn ring(self) -> Ring {
        let Self::InState(ring) = self else { unreachable!("its group is a window or a state") };
        ring
    }
}
