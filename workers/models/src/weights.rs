//! Moves weights from a checkpoint to a back end.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bulkhead_ops::{Backend, COLUMN_UNIT, Encoding, Rotation};

use crate::checkpoint::Checkpoint;

pub struct Loader<'a, B> {
    pub backend: &'a B,
    pub checkpoint: &'a Checkpoint,
    pub progress: Arc<AtomicU64>,
    pub is_int8: bool,
}

impl<B: Backend> Loader<'_, B> {
    /// One vector made of these ranges of these tensors.
    pub fn vector(&self, parts: &[(&str, Range<usize>)]) -> io::Result<B::Vector> {
        let values = parts.iter().map(|(name, range)| self.checkpoint.tensor(name).read_values(range.clone()));
        self.backend.load_vector(values.collect::<io::Result<Vec<_>>>()?.concat())
    }

    pub fn whole_vector(&self, name: &str) -> io::Result<B::Vector> {
        self.vector(&[(name, 0..self.checkpoint.tensor(name).values())])
    }

    pub fn rotation(&self, Rotation { frequencies, magnitude }: &Rotation) -> io::Result<Rotation<B::Vector>> {
        Ok(Rotation { frequencies: self.backend.load_vector(frequencies.clone())?, magnitude: *magnitude })
    }

    /// These tensors, one after another, with none of their rows left to other ranks. Such a matrix is small and
    /// makes choices, so it is never quantized here.
    pub fn whole_matrix(&self, names: &[&str]) -> io::Result<B::Matrix> {
        let rows = |name| self.checkpoint.tensor(name).values() / self.checkpoint.tensor(name).columns();
        self.assemble(names[0], &Vec::from_iter(names.iter().map(|name| (*name, 0..rows(name)))), false)
    }

    /// One matrix made of these rows of these tensors, one part after another.
    pub fn stacked(&self, parts: &[(&str, Range<usize>)]) -> io::Result<B::Matrix> {
        self.assemble(parts[0].0, parts, self.is_int8)
    }

    /// The matrix for [`bulkhead_ops::Output::SwiGlu`], or one for each expert.
    pub fn gated(&self, gates: &[&str], ups: &[&str], rows: Range<usize>) -> io::Result<B::Matrix> {
        let mut parts = Vec::new();
        for (gate, up) in gates.iter().zip(ups) {
            let unit = |start| [gate, up].map(|name| (*name, start..start + COLUMN_UNIT));
            parts.extend(rows.clone().step_by(COLUMN_UNIT).flat_map(unit));
        }
        self.assemble(gates[0], &parts, self.is_int8)
    }

    /// `parts` may be empty, since a rank's share may be, so `like` names a tensor with rows of the right length.
    fn assemble(&self, like: &str, parts: &[(&str, Range<usize>)], is_int8: bool) -> io::Result<B::Matrix> {
        let checkpoint = self.checkpoint;
        let progress = &self.progress;
        let columns = checkpoint.tensor(like).columns();
        let encoding = checkpoint.tensor(like).encoding();
        if let Some((name, _)) = parts.iter().find(|(name, _)| checkpoint.tensor(name).encoding() != encoding) {
            return Err(io::Error::other(format!("the tensors {like} and {name} must be quantized alike")));
        }
        let encoding = if is_int8 { Encoding::Int8 } else { encoding };
        let words = encoding.row_words(columns);
        let mut starts = vec![0];
        parts.iter().for_each(|(_, rows)| starts.push(starts[starts.len() - 1] + rows.len()));
        self.backend.load_matrix(starts[parts.len()], columns, encoding, &|wanted, out| {
            let skipped = starts.partition_point(|start| *start <= wanted.start) - 1;
            for ((name, rows), &first) in parts.iter().zip(&starts).skip(skipped).take_while(|it| *it.1 < wanted.end) {
                let overlap = wanted.start.max(first)..wanted.end.min(first + rows.len());
                let out = &mut out[(overlap.start - wanted.start) * words..][..overlap.len() * words];
                checkpoint.tensor(name).read_rows(rows.start + overlap.start - first, out)?;
            }
            progress.fetch_add(1, Ordering::Relaxed);
            Ok(())
        })
    }
}
