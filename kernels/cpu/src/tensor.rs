//! Activations: rows of f32 or of bf16, each padded to whole vectors.

use std::borrow::Cow;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};

use bulkhead_ops::Use;

use crate::pool::Pool;
use crate::simd::{LANES, Simd};

const ROWS_PER_TASK: usize = 16;

pub type Vector = [f32; LANES];

/// A vector that straddles two cache lines costs two accesses.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C, align(64))]
pub(crate) struct Aligned<T>(pub T);

#[derive(Clone, Debug, Default)]
pub(crate) struct Vectors(Vec<Aligned<Vector>>);

impl Vectors {
    /// Those that it had keep their values.
    pub fn grow_to(&mut self, length: usize) {
        self.0.resize(self.0.len().max(length), Aligned::default());
    }
}

impl Deref for Vectors {
    type Target = [Vector];

    #[inline(always)]
    fn deref(&self) -> &[Vector] {
        // SAFETY: a vector fills its alignment, so both have one layout.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len()) }
    }
}

impl DerefMut for Vectors {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [Vector] {
        // SAFETY: as for `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_mut_ptr().cast(), self.0.len()) }
    }
}

/// How a tensor's values are kept. Whatever writes it chooses, and only a product can read bf16.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    F32,
    /// In the pairs that [`Simd::dot`] takes.
    Bf16,
}

impl Form {
    pub fn value_bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }
}

#[derive(Clone, Debug)]
pub struct Tensor {
    vectors: Vectors,
    rows: usize,
    columns: usize,
    pub(crate) form: Form,
    pub(crate) usage: Use,
}

impl Tensor {
    pub(crate) fn new(columns: usize, usage: Use) -> Self {
        Self { vectors: Vectors::default(), rows: 0, columns, form: Form::F32, usage }
    }

    pub(crate) fn reusing(spare: Option<Self>, columns: usize) -> Self {
        Self { vectors: spare.map(|spare| spare.vectors).unwrap_or_default(), ..Self::new(columns, Use::Exact) }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    /// Rows that are new hold leftovers, so that a step does not pay for zeroing what it will overwrite.
    pub fn set_rows(&mut self, rows: usize) {
        self.rows = rows;
        self.vectors.grow_to(rows * self.width());
    }

    pub fn row(&self, row: usize) -> &[f32] {
        assert_eq!(self.form, Form::F32, "only a product reads bf16");
        &self.row_vectors(row).as_flattened()[..self.columns]
    }

    /// Some of a row's values, from either form.
    pub(crate) fn values(&self, row: usize, columns: Range<usize>) -> Cow<'_, [f32]> {
        if self.form == Form::F32 {
            return self.row(row)[columns].into();
        }
        let halves = &bytemuck::cast_slice::<_, u16>(self.row_vectors(row))[columns];
        halves.iter().map(|half| f32::from_bits(u32::from(*half) << 16)).collect()
    }

    /// A whole row's, from either form.
    #[inline(always)]
    pub(crate) fn copy_values(&self, row: usize, out: &mut [f32]) {
        if self.form == Form::F32 {
            return out.copy_from_slice(self.row(row));
        }
        for (value, half) in out.iter_mut().zip(bytemuck::cast_slice::<_, u16>(self.row_vectors(row))) {
            *value = f32::from_bits(u32::from(*half) << 16);
        }
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        assert_eq!(self.form, Form::F32, "only a product reads bf16");
        let width = self.width();
        let columns = self.columns;
        &mut self.vectors[row * width..][..width].as_flattened_mut()[..columns]
    }

    pub(crate) fn bytes(&self, row: usize, columns: Range<usize>) -> &[u8] {
        let bytes = self.form.value_bytes();
        &bytemuck::cast_slice(self.row_vectors(row))[columns.start * bytes..columns.end * bytes]
    }

    /// Fills these columns of a row from the front of what another rank has sent.
    pub(crate) fn take_bytes(&mut self, row: usize, columns: Range<usize>, sent: &mut &[u8]) {
        let width = self.width();
        let bytes = self.form.value_bytes();
        let row: &mut [u8] = bytemuck::cast_slice_mut(&mut self.vectors[row * width..][..width]);
        let taken = sent.split_off(..columns.len() * bytes).expect("both ranks know what is sent");
        row[columns.start * bytes..columns.end * bytes].copy_from_slice(taken);
    }

    /// The number of vectors that a row takes up.
    pub(crate) fn width(&self) -> usize {
        (self.columns * self.form.value_bytes()).div_ceil(size_of::<Vector>())
    }

    pub(crate) fn row_vectors(&self, row: usize) -> &[Vector] {
        &self.vectors()[row * self.width()..][..self.width()]
    }

    pub(crate) fn vectors(&self) -> &[Vector] {
        &self.vectors[..self.rows * self.width()]
    }

    /// Makes it a copy of `count` rows of `x`.
    pub(crate) fn copy_rows(&mut self, pool: &Pool, x: &Self, count: usize, source: impl Fn(usize) -> usize + Sync) {
        self.form = x.form;
        self.columns = x.columns;
        self.fill_rows(pool, count, |row, out| out.copy_from_slice(x.row_vectors(source(row))));
    }

    /// Gives it `rows` rows, and has the pool call `fill` on each.
    pub(crate) fn fill_rows(&mut self, pool: &Pool, rows: usize, fill: impl Fn(usize, &mut [Vector]) + Sync) {
        self.set_rows(rows);
        let width = self.width();
        let all = self.split();
        pool.run(rows.div_ceil(ROWS_PER_TASK), &|task| {
            for row in task * ROWS_PER_TASK..rows.min((task + 1) * ROWS_PER_TASK) {
                // SAFETY: each row belongs to one task.
                fill(row, unsafe { all.part(row, 0..width) });
            }
        });
    }

    pub(crate) fn split(&mut self) -> Split<'_> {
        Split {
            start: self.vectors.as_mut_ptr(),
            rows: self.rows,
            width: self.width(),
            form: self.form,
            tensor: PhantomData,
        }
    }
}

/// A tensor that the pool's threads write at once, each to its own part.
#[derive(Clone, Copy)]
pub(crate) struct Split<'a> {
    start: *mut Vector,
    rows: usize,
    width: usize,
    form: Form,
    tensor: PhantomData<&'a mut Tensor>,
}

// SAFETY: the only access is through `part`, `write` and `row_start`, whose callers keep to parts that do not overlap.
unsafe impl Sync for Split<'_> {}

impl<'a> Split<'a> {
    /// Starts bringing in these sixteens of columns of these rows, which this thread is going to write.
    #[inline(always)]
    pub fn claim<S: Simd>(self, simd: S, rows: Range<usize>, sixteens: Range<usize>) {
        let shift = usize::from(self.form == Form::Bf16);
        for row in rows {
            for vector in sixteens.start >> shift..(sixteens.end + shift) >> shift {
                simd.prefetch_to_write(self.start.wrapping_add(row * self.width + vector).cast());
            }
        }
    }

    #[inline(always)]
    pub fn row_start(self, row: usize) -> *mut Vector {
        assert!(row < self.rows);
        self.start.wrapping_add(row * self.width)
    }

    /// Sets the `index`th sixteen columns of a row, in either form.
    ///
    /// # Safety
    /// Nothing else may be using them.
    #[inline(always)]
    pub unsafe fn write<S: Simd>(self, simd: S, row: usize, index: usize, values: S::Floats) {
        if S::BF16_DOT && self.form == Form::Bf16 {
            assert!(row < self.rows && index < 2 * self.width);
            let [pairs, _]: [[f32; LANES / 2]; 2] = bytemuck::cast(simd.store(simd.round_to_pairs(values, values)));
            // SAFETY: this half of a vector lies inside the tensor, and the caller has it alone.
            unsafe { self.start.add(row * self.width).cast::<[f32; LANES / 2]>().add(index).write(pairs) };
        } else {
            // SAFETY: the caller's promise is the same.
            unsafe { self.part(row, index..index + 1)[0] = simd.store(values) };
        }
    }

    /// # Safety
    /// Nothing else may use these vectors of this row while the result lives.
    #[inline(always)]
    pub unsafe fn part(self, row: usize, vectors: Range<usize>) -> &'a mut [Vector] {
        assert!(row < self.rows && vectors.start <= vectors.end && vectors.end <= self.width);
        // SAFETY: the part lies inside the tensor, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.width + vectors.start), vectors.len()) }
    }
}
