//! Looks up n-grams, and adds what they recall to the streams.

use std::io;

use bulkhead_ops::{Batch, LEAST_RECALL_PRODUCT, NgramHashes, NgramLookup, NgramMemory, ReadRows};

use crate::Cpu;
use crate::compressed::Located;
use crate::norm::inverse_rms;
use crate::simd::math::sum_lanes;
use crate::simd::{Kernel, Simd};
use crate::tensor::{Tensor, Vector};

const ROWS_PER_READ: usize = 1 << 14;

pub struct NgramTable {
    hashes: NgramHashes,
    words: Vec<u32>,
}

impl NgramMemory for Cpu {
    type NgramTable = NgramTable;

    fn load_ngram_table(&self, hashes: NgramHashes, read: ReadRows) -> io::Result<NgramTable> {
        let row_words = hashes.encoding.row_words(hashes.size);
        let mut words = vec![0; hashes.rows() * row_words];
        let parts = (0..).step_by(ROWS_PER_READ).zip(words.chunks_mut(ROWS_PER_READ * row_words)).collect();
        let outcomes = self.pool.map(parts, |(first, part)| read(first..first + part.len() / row_words, part));
        outcomes.into_iter().collect::<io::Result<()>>()?;
        Ok(NgramTable { hashes, words })
    }

    fn look_up_ngrams(&self, lookup: NgramLookup<NgramTable, Vec<f32>>, batch: &Batch, out: &mut Tensor) {
        let NgramLookup { table: NgramTable { hashes, words }, classes, history, first_column } = lookup;
        let located = Located::new(batch);
        let rows = self.rows(&located);
        let stored = |row: usize, position| rows.entry(located.span_of(row), history, position);
        for (row, token) in batch.tokens.iter().enumerate() {
            // SAFETY: a page that a step writes belongs to one sequence, and no task is running.
            unsafe { stored(row, located.position(row)).write(&[classes[*token as usize]]) };
        }
        let row_words = hashes.encoding.row_words(hashes.size);
        out.fill_rows(&self.pool, batch.tokens.len(), |row, out| {
            let term = |(back, multiplier): (usize, &u64)| {
                let mut class = [hashes.padding as f32];
                if let Some(position) = located.position(row).checked_sub(back) {
                    // SAFETY: the history was written above.
                    unsafe { stored(row, position).read(&mut class) };
                }
                class[0] as u64 * multiplier
            };
            let terms = Vec::from_iter(hashes.multipliers.iter().enumerate().map(term));
            let outs = out.as_flattened_mut()[first_column..].chunks_exact_mut(hashes.size);
            for ((head, first_row), out) in hashes.placed_heads().zip(outs) {
                let hash = terms[..head.tokens].iter().fold(0, |hash, term| hash ^ term);
                let found = first_row + (hash % head.rows as u64) as usize;
                out.copy_from_slice(&hashes.encoding.values(&words[found * row_words..][..row_words]));
            }
        });
    }

    fn add_recalled(&self, recalled: &Tensor, weights: &Vec<f32>, epsilon: f32, streams: &mut Tensor) {
        let path = self.path;
        streams.fill_rows(&self.pool, recalled.rows(), |row, streams| {
            let (keys, value) = recalled.row_vectors(row).split_at(streams.len());
            let keys = keys.chunks_exact(value.len()).zip(weights.as_chunks().0.chunks_exact(value.len()));
            for (stream, (key, weights)) in streams.chunks_exact_mut(value.len()).zip(keys) {
                path.run(Recall { stream, key, weights, value, epsilon });
            }
        });
    }
}

struct Recall<'a> {
    stream: &'a mut [Vector],
    key: &'a [Vector],
    weights: &'a [Vector],
    value: &'a [Vector],
    epsilon: f32,
}

impl Kernel for Recall<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { stream, key, weights, value, epsilon } = self;
        let mut sum = simd.splat(0.0);
        for ((x, key), weight) in stream.iter().zip(key).zip(weights) {
            sum = simd.mul_add(simd.mul(simd.load(x), simd.load(weight)), simd.load(key), sum);
        }
        let scale = simd.store(simd.mul(inverse_rms(simd, stream, epsilon), inverse_rms(simd, key, epsilon)))[0];
        let product = sum_lanes(simd, sum) * scale / (value.as_flattened().len() as f32).sqrt();
        let root = product.abs().max(LEAST_RECALL_PRODUCT).sqrt().copysign(product);
        // In f64, so that rounding hides any difference between one maths library and another.
        let gate = simd.splat((1.0 / (1.0 + f64::from(-root).exp())) as f32);
        for (x, value) in stream.iter_mut().zip(value) {
            *x = simd.store(simd.mul_add(gate, simd.load(value), simd.load(x)));
        }
    }
}
