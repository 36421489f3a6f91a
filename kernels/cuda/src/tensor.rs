//! Activations on the card. Each tensor has room for the largest step, so its address never changes.

use std::cell::OnceCell;

use bulkhead_ops::Use;

use crate::Result;
use crate::driver::{Device, Memory, Pointer};
use crate::kernels::arguments::Rows;

/// A matrix's inputs and a head's size are multiples of this.
pub const WIDTH_UNIT: usize = 32;

pub struct Tensor {
    pub(crate) memory: Memory,
    pub(crate) max_rows: usize,
    /// With any padding.
    pub(crate) rows: usize,
    /// Where the card keeps the number of those that are not padding.
    pub(crate) live_rows: Pointer<i32>,
    pub(crate) columns: usize,
    /// An operand is bf16, and the others are f32.
    pub(crate) usage: Use,
    /// The start and the row's bytes of the other tensor's columns that it stands for.
    view: Option<(u64, usize)>,
    /// An operand's values in fp8, for a product that takes those: see fp8_inputs.cuh.
    pub(crate) quantized: OnceCell<Memory>,
}

impl Tensor {
    pub(crate) fn new(device: Device, max_rows: usize, columns: usize, usage: Use) -> Result<Self> {
        let bytes = max_rows * columns.next_multiple_of(WIDTH_UNIT) * element_bytes(usage);
        Ok(Self::within(Memory::new(device, bytes, "activations")?, max_rows, columns, usage))
    }

    pub(crate) fn within(memory: Memory, max_rows: usize, columns: usize, usage: Use) -> Self {
        let quantized = OnceCell::new();
        Self { memory, max_rows, rows: 0, live_rows: Pointer::NULL, columns, usage, view: None, quantized }
    }

    pub(crate) fn view_rows(&mut self, address: u64, row_bytes: usize) {
        self.view = Some((address, row_bytes));
    }

    pub(crate) fn set_rows(&mut self, rows: usize, live_rows: Pointer<i32>) {
        assert!(rows <= self.max_rows, "a step of {rows} rows is more than was planned for");
        self.rows = rows;
        self.live_rows = live_rows;
    }

    pub(crate) fn take_rows_of(&mut self, other: &Self) {
        self.set_rows(other.rows, other.live_rows);
    }

    pub(crate) fn view_columns(&mut self, of: &Self, first: usize) {
        assert_eq!(self.usage, of.usage, "a view has the same values");
        self.take_rows_of(of);
        self.view = Some((of.at::<u8>(0, first).address(), of.row_bytes()));
    }

    /// The start and the stride, for a kernel that can read a view.
    pub(crate) fn strided<T>(&self) -> (Pointer<T>, i32) {
        let (address, row_bytes) = self.view.unwrap_or((self.memory.address, self.row_bytes()));
        (Pointer::at(address), (row_bytes / size_of::<T>()) as i32)
    }

    /// In units of `T`.
    pub(crate) fn stride<T>(&self) -> i32 {
        (self.row_bytes() / size_of::<T>()) as i32
    }

    /// A row's length in values, with its padding.
    pub(crate) fn width(&self) -> usize {
        self.columns.next_multiple_of(WIDTH_UNIT)
    }

    pub(crate) fn bytes_of(&self, columns: usize) -> usize {
        columns * element_bytes(self.usage)
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.bytes_of(self.width())
    }

    pub(crate) fn start<T>(&self) -> Pointer<T> {
        self.at(0, 0)
    }

    pub(crate) fn at<T>(&self, row: usize, column: usize) -> Pointer<T> {
        assert!(self.view.is_none(), "this operation cannot take a view");
        Pointer::at(self.memory.address + (row * self.row_bytes() + self.bytes_of(column)) as u64)
    }

    pub(crate) fn rows_from(&self, row: usize, column: usize) -> Rows {
        Rows::new(self.at::<u8>(row, column).address(), self.row_bytes())
    }
}

pub(crate) fn element_bytes(usage: Use) -> usize {
    if usage == Use::Operand { 2 } else { 4 }
}
