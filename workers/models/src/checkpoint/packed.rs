//! A quantized matrix, whose tensors are put together as a back end takes them.

use std::io;
use std::ops::Range;

use bulkhead_ops::{Encoding, SLAB_INPUTS, ZERO_POINT_MASK};
use safetensors::tensor::Dtype;

use super::Tensor;

/// Where AWQ puts each of eight features in a word.
const AWQ_PLACES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

pub struct Packed {
    pub encoding: Encoding,
    pub columns: usize,
    pub codes: Codes,
    pub scales: Scales,
    pub zero_points: ZeroPoints,
    pub factors: Option<Factors>,
}

pub enum Codes {
    Rows(Tensor),
    /// They become unsigned, with a zero point of 128.
    SignedRows(Tensor),
    Columns(Fields),
}

pub enum Scales {
    /// The word for every slab.
    Same(u32),
    /// With the rows and columns that each is for.
    Blocks(Tensor, [usize; 2]),
    /// NVFP4's, two to a slab.
    Bytes(Tensor),
}

pub enum ZeroPoints {
    Same(u32),
    /// With what is to be added to each.
    Each(Fields, u32),
}

/// What is applied to a feature's sum, and so rounds no weight. The tensor has one for all rows, or one for each.
pub struct Factors {
    pub tensor: Tensor,
    pub divides: bool,
}

/// A matrix of integers, of which each word has one for each of several rows.
pub struct Fields {
    pub words: Tensor,
    pub bits: usize,
    pub is_in_awq_order: bool,
}

impl Fields {
    fn read(&self, rows: Range<usize>) -> io::Result<Vec<u32>> {
        let each = 32 / self.bits;
        let columns = self.words.columns();
        let first = rows.start / each;
        let mut words = vec![0_u32; (rows.end.div_ceil(each) - first) * columns];
        self.words.read_rows(first, bytemuck::cast_slice_mut(&mut words))?;
        let mut fields = Vec::with_capacity(rows.len() * columns);
        for row in rows {
            let shift = self.bits * if self.is_in_awq_order { AWQ_PLACES[row % each] } else { row % each };
            let own = &words[(row / each - first) * columns..][..columns];
            fields.extend(own.iter().map(|word| word >> shift & ((1 << self.bits) - 1)));
        }
        Ok(fields)
    }
}

impl Packed {
    /// Its weights keep their input's variance.
    pub fn random(name: &str, [rows, columns]: [usize; 2], encoding: Encoding) -> Self {
        let bits = encoding.bits();
        let dtype = if encoding == Encoding::Fp8 { Dtype::F8_E4M3 } else { Dtype::U8 };
        let code_size = if encoding == Encoding::Uint8 { 74.0 } else { 3.0 };
        let exponent = -(code_size * (columns as f32).sqrt()).log2().round();
        let (scale, zero_point) = match encoding {
            Encoding::Nvfp4 => (0x0808 * (exponent + 7.0).max(1.0) as u32, 0),
            Encoding::Uint4 | Encoding::Uint8 => (exponent.exp2().to_bits(), 1 << (bits - 1)),
            _ => (exponent.exp2().to_bits(), 0),
        };
        let factors = || Factors { tensor: Tensor::random(name, Dtype::BF16, vec![1], 0), divides: false };
        Self {
            encoding,
            columns,
            codes: Codes::Rows(Tensor::random(name, dtype, vec![rows, columns * bits / 8], 0)),
            scales: Scales::Same(scale),
            zero_points: ZeroPoints::Same(zero_point),
            factors: (encoding == Encoding::Nvfp4).then(factors),
        }
    }

    /// As [`bulkhead_ops::ReadRows`] does.
    pub fn read_rows(&self, first_row: usize, out: &mut [u32]) -> io::Result<()> {
        let words = self.encoding.bits();
        let rows = first_row..first_row + out.len() / self.encoding.row_words(self.columns);
        let codes = self.read_codes(rows.clone())?;
        let scales = self.read_scales(rows)?;
        for ((out, codes), scale) in out.chunks_exact_mut(words + 1).zip(codes.chunks_exact(words)).zip(scales) {
            out[..words].copy_from_slice(codes);
            out[words] = scale;
        }
        Ok(())
    }

    pub fn read_factors(&self, rows: Range<usize>) -> io::Result<Option<Vec<f32>>> {
        let Some(Factors { tensor, divides }) = &self.factors else { return Ok(None) };
        let given =
            if tensor.values() == 1 { tensor.read_all()?.repeat(rows.len()) } else { tensor.read_values(rows)? };
        Ok(Some(given.into_iter().map(|factor| if *divides { factor.recip() } else { factor }).collect()))
    }

    fn read_codes(&self, rows: Range<usize>) -> io::Result<Vec<u32>> {
        let bits = self.encoding.bits();
        let (tensor, flipped) = match &self.codes {
            Codes::Rows(tensor) => (tensor, 0),
            Codes::SignedRows(tensor) => (tensor, 0x8080_8080),
            Codes::Columns(fields) => {
                let word = |codes: &[u32]| codes.iter().rev().fold(0, |word, code| word << bits | code);
                return Ok(fields.read(rows)?.chunks_exact(32 / bits).map(word).collect());
            }
        };
        let mut words = vec![0_u32; rows.len() * self.columns * bits / 32];
        tensor.read_rows(rows.start, bytemuck::cast_slice_mut(&mut words))?;
        words.iter_mut().for_each(|word| *word ^= flipped);
        Ok(words)
    }

    /// The word for each slab of each row.
    fn read_scales(&self, rows: Range<usize>) -> io::Result<Vec<u32>> {
        let slabs = self.columns / SLAB_INPUTS;
        let (scales, [block_rows, block_columns]) = match &self.scales {
            Scales::Bytes(tensor) => {
                let mut pairs = vec![0_u16; rows.len() * slabs];
                tensor.read_rows(rows.start, bytemuck::cast_slice_mut(&mut pairs))?;
                return Ok(pairs.into_iter().map(u32::from).collect());
            }
            Scales::Blocks(tensor, block) => {
                let blocks = rows.start / block[0] * tensor.columns()..rows.end.div_ceil(block[0]) * tensor.columns();
                (tensor.read_values(blocks)?.into_iter().map(f32::to_bits).collect(), *block)
            }
            Scales::Same(word) => (vec![*word], [usize::MAX, self.columns]),
        };
        let across = self.columns.div_ceil(block_columns);
        let zero_points = match &self.zero_points {
            ZeroPoints::Same(zero_point) => vec![*zero_point; rows.len() * across],
            ZeroPoints::Each(fields, offset) => fields.read(rows.clone())?.iter().map(|zero| zero + offset).collect(),
        };
        let kept = if matches!(self.encoding, Encoding::Uint4 | Encoding::Uint8) { !ZERO_POINT_MASK } else { !0 };
        let word = |index: usize| {
            let (row, block) = (index / slabs, index % slabs * SLAB_INPUTS / block_columns);
            let down = (rows.start + row) / block_rows - rows.start / block_rows;
            scales[down * across + block] & kept | zero_points[row * across + block]
        };
        Ok((0..rows.len() * slabs).map(word).collect())
    }
}
