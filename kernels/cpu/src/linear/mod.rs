//! Activations times a weight matrix, with the residual sum or the gated activation fused in.

mod division;
mod task;

use std::cell::Cell;
use std::ops::Range;

use bulkhead_ops::{Encoding, Output};
use division::Division;
use task::Task;

use crate::int8::{self, Quantize};
use crate::matrix::Matrix;
use crate::pool::Pool;
use crate::simd::math::round_row;
use crate::simd::{Kernel, LANES, Path, Simd};
use crate::tensor::{Form, Tensor, Vector};

thread_local! {
    /// The memory of the last product's rounded activations.
    static SPARE: Cell<Option<Tensor>> = const { Cell::new(None) };
}

/// `weights` has an equal part for each of the `groups` of rows, which do not overlap.
pub fn linear(
    path: Path,
    pool: &Pool,
    x: &Tensor,
    weights: &Matrix,
    groups: &[Range<usize>],
    output: Output,
    out: &mut Tensor,
) {
    let rows = x.rows();
    let parts = x.columns() / weights.inputs();
    assert_eq!(x.columns(), parts * weights.inputs(), "the activations do not fit the matrix");
    assert!(groups.iter().all(|group| group.end <= rows), "a group is outside the activations");
    assert!(x.form == Form::F32 || weights.encoding() != Encoding::Int8, "only f32 is quantized");
    assert!(out.form == Form::F32 || !matches!(output, Output::Add(_)), "only f32 is added to");
    out.set_rows(rows);
    if rows == 0 {
        return;
    }
    let (rounded, part_words) = match weights.encoding() {
        Encoding::Int8 => (Some(quantize(path, pool, x, weights.inputs())), int8::row_words(weights.inputs())),
        _ if x.form == Form::Bf16 => (None, weights.inputs() / 2),
        _ if path.rounds_activations() => (Some(round(path, pool, x)), weights.inputs() / 2),
        _ => (None, weights.inputs()),
    };
    let inputs: &[u32] = bytemuck::cast_slice(rounded.as_ref().unwrap_or(x).vectors());
    let division = Division::new(weights, groups, parts, pool.threads());
    let stride = inputs.len() / rows;
    let out = out.split();
    pool.run(division.count(), &|index| {
        let share = division.share(index);
        let inputs = &inputs[share.rows.start * stride + share.part * part_words..];
        path.run(Task { path, inputs, stride, weights, share, upcoming: division.upcoming(index), output, out });
    });
    if rounded.is_some() {
        SPARE.set(rounded);
    }
}

fn quantize(path: Path, pool: &Pool, x: &Tensor, inputs: usize) -> Tensor {
    let mut codes = Tensor::reusing(SPARE.take(), x.columns() / inputs * int8::row_words(inputs));
    codes.fill_rows(pool, x.rows(), |row, out| {
        let outs = bytemuck::cast_slice_mut(out).chunks_exact_mut(int8::row_words(inputs));
        x.row_vectors(row).chunks_exact(inputs / LANES).zip(outs).for_each(|(part, out)| path.run(Quantize(part, out)));
    });
    codes
}

fn round(path: Path, pool: &Pool, x: &Tensor) -> Tensor {
    struct Row<'a>(&'a [Vector], &'a mut [Vector]);
    impl Kernel for Row<'_> {
        type Output = ();

        #[inline(always)]
        fn run<S: Simd>(self, simd: S) {
            if S::BF16_DOT {
                round_row(simd, self.0, self.1);
            }
        }
    }
    let mut pairs = Tensor::reusing(SPARE.take(), x.columns() / 2);
    pairs.fill_rows(pool, x.rows(), |row, out| path.run(Row(x.row_vectors(row), out)));
    pairs
}
