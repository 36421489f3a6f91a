//! A matrix of a checkpoint, quantized or not.

use std::io;
use std::ops::Range;

use bulkhead_ops::Encoding;

use super::Tensor;
use super::packed::Packed;

#[derive(Clone, Copy)]
pub struct Matrix<'a>(pub(super) Stored<'a>);

#[derive(Clone, Copy)]
pub(super) enum Stored<'a> {
    Floats(&'a Tensor),
    Packed(&'a Packed),
}

impl Matrix<'_> {
    pub fn encoding(self) -> Encoding {
        if let Stored::Packed(packed) = self.0 { packed.encoding } else { Encoding::Bf16 }
    }

    pub fn columns(self) -> usize {
        match self.0 {
            Stored::Floats(tensor) => tensor.columns(),
            Stored::Packed(packed) => packed.columns,
        }
    }

    pub fn has_factors(self) -> bool {
        matches!(self.0, Stored::Packed(Packed { factors: Some(_), .. }))
    }

    /// Fills `out` with the rows from `first_row` on, as [`bulkhead_ops::ReadRows`] does.
    pub fn read_rows(self, first_row: usize, out: &mut [u32]) -> io::Result<()> {
        match self.0 {
            Stored::Floats(tensor) => tensor.read_bf16(first_row, bytemuck::cast_slice_mut(out)),
            Stored::Packed(packed) => packed.read_rows(first_row, out),
        }
    }

    /// What each of those rows must also be multiplied by.
    pub fn read_factors(self, rows: Range<usize>) -> io::Result<Vec<f32>> {
        let own = if let Stored::Packed(packed) = self.0 { packed.read_factors(rows.clone())? } else { None };
        Ok(own.unwrap_or_else(|| vec![1.0; rows.len()]))
    }

    /// The weights themselves.
    pub fn read_values(self, rows: Range<usize>) -> io::Result<Vec<f32>> {
        let columns = self.columns();
        if let Stored::Floats(tensor) = self.0 {
            return tensor.read_values(rows.start * columns..rows.end * columns);
        }
        let mut words = vec![0; rows.len() * self.encoding().row_words(columns)];
        self.read_rows(rows.start, &mut words)?;
        let mut values = self.encoding().values(&words);
        for (row, factor) in values.chunks_exact_mut(columns).zip(self.read_factors(rows)?) {
            row.iter_mut().for_each(|value| *value *= factor);
        }
        Ok(values)
    }
}
