//! Makes the same inputs on any back end, and runs operations on them.

use std::io;
use std::ops::Range;

use bulkhead_ops::{
    Aborted, Axes, Backend, Batch, Encoding, FullBackend, Model, PageTable, Rotation, Span, Use, ZERO_POINT_MASK, mix,
};

use super::POOL_PAGES;

/// Between -1 and 1, and exact in bf16.
pub fn noise(seed: u64, count: usize) -> Vec<f32> {
    (0..count as u64).map(|index| f32::from(mix(mix(seed) ^ index) as i8) / 128.0).collect()
}

pub fn filled<B: FullBackend>(
    backend: &B,
    rows: usize,
    columns: usize,
    usage: Use,
    seed: u64,
) -> anyhow::Result<B::Tensor> {
    let mut tensor = backend.tensor(1, columns, usage)?;
    backend.fill(&noise(seed, rows * columns), &mut tensor)?;
    Ok(tensor)
}

pub fn matrix<B: FullBackend>(
    backend: &B,
    outputs: usize,
    inputs: usize,
    stored: (Encoding, f32),
) -> anyhow::Result<B::Matrix> {
    Ok(backend.load_matrix(outputs, inputs, stored.0, &noise_rows(inputs, stored))?)
}

/// A [`bulkhead_ops::ReadRows`], with scales near this one.
pub fn noise_rows(
    inputs: usize,
    (encoding, scale): (Encoding, f32),
) -> impl Fn(Range<usize>, &mut [u32]) -> io::Result<()> {
    let words = encoding.row_words(inputs);
    let slab_words = encoding.bits();
    let word = move |row: usize, index: usize| {
        let bits = mix((row * words + index) as u64) as u32;
        let is_scale = index % (slab_words + 1) == slab_words;
        let scale = scale * (1 << ((row / 16 + index) % 3)) as f32;
        match encoding {
            Encoding::Bf16 | Encoding::Int8 => bits & 0x80ff_80ff | 0x3d00_3d00,
            // No code is a NaN, and nor is a scale.
            Encoding::Nvfp4 if is_scale => bits & 0x7f7f & !(bits >> 1 & 0x0101),
            Encoding::Uint4 | Encoding::Uint8 if is_scale => {
                scale.to_bits() & !ZERO_POINT_MASK | (bits % ((1 << slab_words) + 1))
            }
            _ if is_scale => scale.to_bits(),
            Encoding::Fp8 => bits & !(bits >> 1 & 0x0101_0101),
            _ => bits,
        }
    };
    move |rows, out| {
        out.iter_mut().enumerate().for_each(|(at, out)| *out = word(rows.start + at / words, at % words));
        Ok(())
    }
}

pub fn rotation<B: FullBackend>(backend: &B, pairs: usize) -> anyhow::Result<Rotation<B::Vector>> {
    let frequencies = (0..pairs).map(|pair| 1e4_f32.powf(-(pair as f32) / pairs as f32)).collect();
    Ok(Rotation {
        frequencies: backend.load_vector(frequencies)?,
        magnitude: 1.1,
        axes: Axes { down: 0b10_0010, across: 0b100 },
    })
}

pub fn batch(spans: Vec<Span>) -> Batch {
    let rows = spans.iter().map(|span| span.positions.len() as u32).sum();
    Batch { tokens: (0..rows).map(|row| row * 7 % 50).collect(), spans, ..Batch::default() }
}

pub fn one_span(rows: usize) -> Batch {
    batch(vec![Span::new(0..rows, &PageTable::new([], 0..POOL_PAGES as u32))])
}

/// A model that is only some operations.
pub struct Operations<'a, B: Backend, F> {
    pub forward: F,
    pub logits: Option<&'a B::Tensor>,
}

impl<B: Backend, F: FnMut(&B, &B::Step) -> Result<(), Aborted>> Model<B> for Operations<'_, B, F> {
    fn forward(&mut self, backend: &B, step: &B::Step) -> Result<(), Aborted> {
        (self.forward)(backend, step)
    }

    fn logits(&mut self, _: &B, _: Range<usize>) -> Result<&B::Tensor, Aborted> {
        self.logits.ok_or(Aborted)
    }
}

pub fn run<B: FullBackend>(
    backend: &mut B,
    batch: Batch,
    mut operations: impl FnMut(&B, &B::Step),
) -> anyhow::Result<()> {
    let forward = |backend: &B, step: &B::Step| {
        operations(backend, step);
        Ok(())
    };
    Ok(backend.run(&mut Operations { forward, logits: None }, batch, &[]).map(drop)?)
}
