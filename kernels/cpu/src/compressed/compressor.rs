//! Makes compressed entries. An entry takes in its tokens one at a time, so it is the same wherever steps end.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use bulkhead_ops::{Compressor, HeadNorm, Rotation};

use super::rotary::{Heads, Turn};
use super::rows::Rows;
use crate::pool::Pool;
use crate::simd::math::exp2;
use crate::simd::{Kernel, LANES, Path, Simd};
use crate::tensor::{Split, Tensor};

pub(super) fn compress(
    path: Path,
    pool: &Pool,
    rows: Rows,
    candidates: &Tensor,
    compressor: &Compressor<Vec<f32>>,
    rotary: &Rotation<Vec<f32>>,
    unrotated: Option<&mut Tensor>,
) {
    let unrotated = unrotated.map(|out| {
        out.fill_rows(pool, candidates.rows(), |_, row| row.fill([0.0; LANES]));
        out.split()
    });
    let ratio = compressor.entries.ratio;
    let mut complete = Vec::new();
    let mut under_way = Vec::new();
    for (index, span) in rows.batch.spans.iter().enumerate() {
        let Range { start, end } = span.positions;
        complete.extend((start / ratio..end / ratio).map(|entry| (index, entry, end)));
        let kept = span.kept().end;
        under_way.extend((kept / ratio..kept / ratio + compressor.tails.rows).map(|entry| (index, entry, kept)));
    }
    // The new tails take the places of those that the complete entries read.
    for entries in [complete, under_way] {
        pool.run(entries.len(), &|task| {
            let (span, entry, end) = entries[task];
            path.run(Task { rows, span, entry, end, candidates, compressor, rotary, unrotated });
        });
    }
}

struct Task<'a> {
    rows: Rows<'a>,
    span: usize,
    entry: usize,
    /// It takes in the positions before this one.
    end: usize,
    candidates: &'a Tensor,
    compressor: &'a Compressor<Vec<f32>>,
    rotary: &'a Rotation<Vec<f32>>,
    unrotated: Option<Split<'a>>,
}

impl Kernel for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { rows, span, entry, end, candidates, compressor, rotary, unrotated } = self;
        let &Compressor { entries, tails, epsilon, .. } = compressor;
        let ratio = entries.ratio;
        let width = entries.size / LANES;
        let parts = tails.rows;
        let own = (entry + 1).saturating_sub(parts) * ratio..(entry + 1) * ratio;
        let step = rows.batch.spans[span].positions.start..end;
        let saved = rows.in_ring(span, tails, entry);

        let mut tail = vec![[0.0; LANES]; 3 * width];
        tail[..width].fill([f32::MIN; LANES]);
        if own.start < step.start {
            // SAFETY: of the tasks that run together, each tail is one's.
            unsafe { saved.read(tail.as_flattened_mut()) };
        }
        for position in own.start.max(step.start)..own.end.min(step.end) {
            let row = candidates.row_vectors(rows.batch.first_rows[span] + position - step.start);
            let first = (position / ratio + parts - 1 - entry) * width;
            let biases = &compressor.position_bias.as_chunks().0[position % ratio * parts * width + first..];
            for at in 0..width {
                let gate = simd.add(simd.load(&row[parts * width + first + at]), simd.load(&biases[at]));
                let gate = simd.mul(gate, simd.splat(LOG2_E));
                let before = simd.load(&tail[at]);
                let largest = simd.max(gate, before);
                let kept = exp2(simd, simd.sub(before, largest));
                let weight = exp2(simd, simd.sub(gate, largest));
                let added = simd.mul(weight, simd.load(&row[first + at]));
                tail[at] = simd.store(largest);
                tail[width + at] = simd.store(simd.mul_add(simd.load(&tail[width + at]), kept, weight));
                tail[2 * width + at] = simd.store(simd.mul_add(simd.load(&tail[2 * width + at]), kept, added));
            }
        }
        if step.end < own.end {
            // SAFETY: as above.
            return unsafe { saved.write(tail.as_flattened()) };
        }

        let (totals, mean) = tail[width..].split_at_mut(width);
        mean.as_flattened_mut().iter_mut().zip(totals.as_flattened()).for_each(|(sum, total)| *sum /= total);
        let norm = HeadNorm::Weighted { weights: &compressor.norm, epsilon };
        Heads { heads: mean, size: entries.size, norm: &norm, turn: &Turn::NONE }.run(simd);
        if let Some(out) = unrotated {
            // SAFETY: a row completes one entry at most.
            unsafe { out.part(rows.batch.first_rows[span] + own.end - 1 - step.start, 0..width) }.copy_from_slice(mean);
        }
        Turn::new(rotary, entry * ratio).apply(mean.as_flattened_mut());
        // SAFETY: a page that a step writes belongs to one sequence, and each entry to one task.
        unsafe { rows.entry(span, entries, entry).write(mean.as_flattened()) };
    }
}
