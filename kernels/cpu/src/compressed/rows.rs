//! Finds a sequence's entries and rings in its pages.

use bulkhead_ops::{Batch, Entries, Precision, Ring, Span, minifloat, to_fp8};

use crate::KvPages;
use crate::simd::math::to_bf16;

pub struct Located {
    pub(super) spans: Vec<Span>,
    pub(super) first_rows: Vec<usize>,
    /// Each row's.
    owners: Vec<usize>,
}

impl Located {
    pub(crate) fn new(Batch { spans, .. }: &Batch) -> Self {
        let mut first_rows = Vec::new();
        let mut owners = Vec::new();
        for (index, span) in spans.iter().enumerate() {
            first_rows.push(owners.len());
            owners.extend(span.positions.clone().map(|_| index));
        }
        Self { spans: spans.clone(), first_rows, owners }
    }

    pub(super) fn rows(&self) -> usize {
        self.owners.len()
    }

    pub(crate) fn span_of(&self, row: usize) -> usize {
        self.owners[row]
    }

    pub(crate) fn position(&self, row: usize) -> usize {
        self.spans[self.owners[row]].positions.start + row - self.first_rows[self.owners[row]]
    }

    /// `None` for a position that an earlier step computed.
    pub(super) fn row_at(&self, span: usize, position: usize) -> Option<usize> {
        position.checked_sub(self.spans[span].positions.start).map(|offset| self.first_rows[span] + offset)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Rows<'a> {
    pub pages: &'a KvPages,
    pub batch: &'a Located,
}

impl Rows<'_> {
    #[inline(always)]
    pub fn entry(self, span: usize, entries: Entries, index: usize) -> Stored {
        let Entries { offset_bytes, ratio, size, precision } = entries;
        let per_page = self.pages.shape().page_tokens / ratio;
        let bytes = size * precision.bytes();
        let page = self.batch.spans[span].table.pages()[index / per_page];
        let start = offset_bytes + index % per_page * bytes;
        Stored { start: self.pages.bytes(page, 0, start..start + bytes), size, precision }
    }

    #[inline(always)]
    pub fn in_ring(self, span: usize, ring: Ring, row: usize) -> Stored {
        let (page, start) = ring.locate(row, self.pages.shape().head_bytes);
        let start = self.pages.bytes(self.batch.spans[span].table.state()[page], 0, start..start + ring.row_bytes());
        Stored { start, size: ring.size, precision: ring.precision }
    }
}

/// A row that lies inside a page.
#[derive(Clone, Copy)]
pub(crate) struct Stored {
    start: *mut u8,
    size: usize,
    precision: Precision,
}

impl Stored {
    /// # Safety
    /// Nothing may be writing to it.
    #[inline(always)]
    pub unsafe fn read(self, out: &mut [f32]) {
        // SAFETY: its bounds were checked, and the caller rules out a writer.
        let bytes = unsafe { std::slice::from_raw_parts(self.start, self.size * self.precision.bytes()) };
        if self.precision == Precision::F32 {
            return out.copy_from_slice(bytemuck::cast_slice(bytes));
        }
        if self.precision == Precision::Fp8 {
            return out.iter_mut().zip(bytes).for_each(|(out, code)| *out = minifloat::<8, 4>(u32::from(*code) << 24));
        }
        for (out, half) in out.iter_mut().zip(bytemuck::cast_slice::<u8, u16>(bytes)) {
            *out = f32::from_bits(u32::from(*half) << 16);
        }
    }

    /// # Safety
    /// Nothing else may be using it.
    #[inline(always)]
    pub unsafe fn write(self, values: &[f32]) {
        // SAFETY: its bounds were checked, and the caller has it alone.
        let bytes = unsafe { std::slice::from_raw_parts_mut(self.start, self.size * self.precision.bytes()) };
        if self.precision == Precision::F32 {
            return bytes.copy_from_slice(bytemuck::cast_slice(values));
        }
        if self.precision == Precision::Fp8 {
            return bytes.iter_mut().zip(values).for_each(|(code, value)| *code = to_fp8(*value));
        }
        for (half, value) in bytemuck::cast_slice_mut::<u8, u16>(bytes).iter_mut().zip(values) {
            *half = to_bf16(*value) as u16;
        }
    }
}
