//! Copies rows of bytes on the card.

use super::arguments::{CopyRows, Rows};
use super::{File, Kernels, Quad};
use crate::Result;
use crate::driver::{Launch, Pointer};

pub const QUAD_BYTES: usize = size_of::<Quad>();

impl Rows {
    pub fn new(address: u64, stride_bytes: usize) -> Self {
        Self { first: Pointer::at(address), stride: (stride_bytes / QUAD_BYTES) as u64, list: Pointer::NULL }
    }

    /// The rows whose numbers are at `list`, in place of the first ones.
    pub fn listed(self, list: Pointer<i32>) -> Self {
        Self { list, ..self }
    }

    pub fn copy_to(self, to: Self, bytes: usize) -> CopyRows {
        CopyRows { from: self, to, quads: bytes.div_ceil(QUAD_BYTES) as i32, zero_quads: 0, live_rows: Pointer::NULL }
    }
}

impl CopyRows {
    pub fn launch(self, kernels: &Kernels, rows: usize) -> Result<Launch> {
        const BLOCK_QUADS: usize = 1024;
        let parts = ((self.quads + self.zero_quads) as usize).div_ceil(BLOCK_QUADS);
        kernels.launch(&File::Rows.unit(), [rows, parts, 1], self)
    }
}
