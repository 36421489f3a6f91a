//! Consecutive panels of a weight matrix, as the right-hand side of a product.

use std::ops::Range;

use crate::packed::Line;
use crate::simd::{LANES, LINE_BYTES};
use crate::tile::Panels;

#[derive(Clone, Copy)]
pub(crate) struct Strip {
    start: *const u32,
    lines: usize,
    /// The lines from one panel's start to the next one's.
    pitch: usize,
    /// The address of what to prefetch while the first panel is read.
    upcoming: usize,
}

impl Strip {
    /// Panels of this many `lines`, one after another from `start`.
    pub(crate) fn new(start: *const u32, lines: usize) -> Self {
        Self { start, lines, pitch: lines, upcoming: start.addr() }
    }

    /// Panels of this many `lines`, after one line of padding. It must not be used after they are gone.
    pub(crate) fn of_widened(panels: &[Line], lines: usize) -> Self {
        Self::new(panels.as_ptr().wrapping_add(1).cast(), lines)
    }

    /// Only these lines of each panel.
    pub(crate) fn narrowed(self, lines: Range<usize>) -> Self {
        assert!(lines.start < lines.end && lines.end <= self.lines, "the lines are outside the panels");
        Self { start: self.start.wrapping_add(lines.start * LANES), lines: lines.len(), ..self }
    }

    pub(crate) fn fetching(self, upcoming: usize) -> Self {
        Self { upcoming, ..self }
    }

    pub(crate) fn address(self) -> usize {
        self.start.addr()
    }
}

// SAFETY: its panels are whole lines that follow a line of padding, and a matrix's memory is never freed.
unsafe impl Panels for Strip {
    #[inline(always)]
    fn runs(&self) -> usize {
        1
    }

    #[inline(always)]
    fn lines(&self, _: usize) -> usize {
        self.lines
    }

    #[inline(always)]
    fn start(&self, panel: usize, _: usize) -> *const u32 {
        self.start.wrapping_add(panel * self.pitch * LANES)
    }

    #[inline(always)]
    fn upcoming(&self, panel: usize, _: usize) -> *const u8 {
        std::ptr::without_provenance(self.upcoming + panel * self.pitch * LINE_BYTES)
    }
}
