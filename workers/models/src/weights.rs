//! Moves weights from a checkpoint to a back end.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use bulkhead_ops::{Affine, Backend, COLUMN_UNIT, Encoding, Rotation};
use half::bf16;

use crate::checkpoint::{Checkpoint, Matrix, Tensor};
use crate::linear::{Linear, Product, Projection};
use crate::workspace::Workspace;

pub struct Loader<'a, B: Backend> {
    pub backend: &'a B,
    pub checkpoint: &'a Checkpoint,
    pub progress: Arc<AtomicU64>,
    pub is_int8: bool,
    pub has_fp8_activations: bool,
    pub workspace: Workspace<'a, B>,
}

/// Some rows of a module, for a matrix that is being put together.
#[derive(Clone)]
pub struct Part<'a> {
    linear: &'a Linear,
    weights: Matrix<'a>,
    bias: Option<&'a Tensor>,
    rows: Range<usize>,
    /// Its products, with their biases, are multiplied by this.
    factor: f32,
}

impl<'a, B: Backend> Loader<'a, B> {
    pub fn values(&self, name: &str) -> io::Result<Vec<f32>> {
        self.checkpoint.tensor(name).read_all()
    }

    /// This range of a tensor's values.
    pub fn vector(&self, name: &str, range: Range<usize>) -> io::Result<B::Vector> {
        self.backend.load_vector(self.checkpoint.tensor(name).read_values(range)?)
    }

    pub fn whole_vector(&self, name: &str) -> io::Result<B::Vector> {
        self.backend.load_vector(self.values(name)?)
    }

    pub fn rotation(&self, Rotation { frequencies, magnitude, axes }: &Rotation) -> io::Result<Rotation<B::Vector>> {
        Ok(Rotation { frequencies: self.backend.load_vector(frequencies.clone())?, magnitude: *magnitude, axes: *axes })
    }

    pub fn part<'b>(&self, linear: &'b Linear, rows: Range<usize>) -> Part<'b>
    where
        'a: 'b,
    {
        let bias = linear.bias().map(|name| self.checkpoint.tensor(&name));
        Part { linear, weights: self.checkpoint.matrix(&linear.weight()), bias, rows, factor: 1.0 }
    }

    pub fn product(&self, projection: &Projection) -> io::Result<Product<B>> {
        let mut parts = Vec::from_iter(projection.0.iter().map(|(linear, rows)| self.part(linear, rows.clone())));
        // A rank's share may be empty, and still gives its output its rows.
        let first = parts[0].clone();
        parts.retain(|part| !part.rows.is_empty());
        parts.extend(parts.is_empty().then_some(first));
        let mut column = 0;
        let runs = parts.chunk_by(|one, next| self.encoding_of(one) == self.encoding_of(next)).map(|run| {
            let first_column = column;
            column += run.iter().map(|part| part.rows.len().next_multiple_of(COLUMN_UNIT)).sum::<usize>();
            Ok((self.assemble(run)?, first_column))
        });
        runs.collect::<io::Result<_>>().map(Product)
    }

    /// One matrix, of parts that are encoded alike.
    pub fn matrix(&self, projection: &Projection) -> io::Result<B::Matrix> {
        self.assemble(&Vec::from_iter(projection.0.iter().map(|(linear, rows)| self.part(linear, rows.clone()))))
    }

    /// One that no tensor holds as it is. It is not computed for a back end that has it already.
    pub fn computed_matrix<Values: AsRef<[f32]> + Send + Sync>(
        &self,
        [outputs, inputs]: [usize; 2],
        compute: impl Fn() -> io::Result<Values> + Send,
    ) -> io::Result<B::Matrix> {
        let (progress, computed) = (&self.progress, LazyLock::new(compute));
        self.backend.load_matrix(outputs, inputs, Encoding::Bf16, &|rows, out| {
            let values = computed.as_ref().map_err(|error| io::Error::other(error.to_string()))?.as_ref();
            let halves = bytemuck::cast_slice_mut::<_, u16>(out).iter_mut();
            halves.zip(&values[rows.start * inputs..]).for_each(|(out, value)| *out = bf16::from_f32(*value).to_bits());
            progress.fetch_add(1, Ordering::Relaxed);
            Ok(())
        })
    }

    pub fn encoding_of(&self, part: &Part) -> Encoding {
        if self.is_int8 && part.linear.usual != Some(Encoding::Bf16) { Encoding::Int8 } else { part.weights.encoding() }
    }

    /// Each part starts at a multiple of [`COLUMN_UNIT`], after rows of zeros if need be. There is at least one.
    pub fn assemble(&self, parts: &[Part]) -> io::Result<B::Matrix> {
        let progress = &self.progress;
        let encoding = self.encoding_of(&parts[0]);
        if let Some(other) = parts.iter().find(|part| self.encoding_of(part) != encoding) {
            let [first, other] = [&parts[0], other].map(|part| &part.linear.module);
            return Err(io::Error::other(format!("{first} and {other} must be quantized alike")));
        }
        let columns = parts[0].weights.columns();
        let words = encoding.row_words(columns);
        let mut starts = Vec::new();
        let mut outputs = 0_usize;
        for part in parts {
            starts.push(outputs.next_multiple_of(COLUMN_UNIT));
            outputs = starts[starts.len() - 1] + part.rows.len();
        }
        let mut matrix = self.backend.load_matrix(outputs, columns, encoding, &|wanted, out| {
            let place = |rows: Range<usize>| (rows.start - wanted.start) * words..(rows.end - wanted.start) * words;
            let skipped = starts.partition_point(|start| *start <= wanted.start) - 1;
            for (part, &first) in parts.iter().zip(&starts).skip(skipped).take_while(|it| *it.1 < wanted.end) {
                let within = |row: usize| row.clamp(wanted.start, wanted.end);
                let [start, end] = [first, first + part.rows.len()].map(within);
                if start < end {
                    part.weights.read_rows(part.rows.start + start - first, &mut out[place(start..end)])?;
                }
                out[place(end..within((first + part.rows.len()).next_multiple_of(COLUMN_UNIT)))].fill(0);
            }
            progress.fetch_add(1, Ordering::Relaxed);
            Ok(())
        })?;
        if self.has_fp8_activations && encoding.can_take_fp8_inputs() {
            self.backend.take_fp8_inputs(&mut matrix);
        }
        if parts.iter().any(|part| part.bias.is_some() || part.factor != 1.0 || part.weights.has_factors()) {
            let mut features = Vec::with_capacity(outputs);
            for (part, start) in parts.iter().zip(starts) {
                features.resize(start, Affine::IDENTITY);
                features.extend(part.affine()?);
            }
            self.backend.load_affine(&mut matrix, &features)?;
        }
        Ok(matrix)
    }
}

impl Part<'_> {
    pub fn with_rows(&self, rows: Range<usize>) -> Self {
        Self { rows, ..*self }
    }

    pub fn times(self, factor: f32) -> Self {
        Self { factor, ..self }
    }

    fn affine(&self) -> io::Result<impl Iterator<Item = Affine>> {
        let rows = self.rows.clone();
        let biases = self.bias.map_or_else(|| Ok(vec![0.0; rows.len()]), |bias| bias.read_values(rows.clone()))?;
        let features = self.weights.read_factors(rows)?.into_iter().zip(biases);
        Ok(features.map(|(factor, bias)| Affine { factor: factor * self.factor, bias: bias * self.factor }))
    }
}
