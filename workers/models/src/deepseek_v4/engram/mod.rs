//! V4.1's Engram: before a few layers, the streams take in what a table holds for the n-grams that end at each token.

mod hashes;
mod shape;

use std::io;

use bulkhead_ops::{Aborted, Entries, NgramHashes, NgramLookup, NgramMemory, Output, Use};
pub use shape::{KEYS, Shape, Table};

use crate::Shard;
use crate::shard::Shares;
use crate::weights::Loader;

pub struct Weights<B: NgramMemory> {
    table: B::NgramTable,
    history: Entries,
    projection: B::Matrix,
    gate: B::Vector,
}

impl<B: NgramMemory> Weights<B> {
    pub fn load(shape: &Shape, table: &Table, history: Entries, loader: &Loader<B>, shard: Shard) -> io::Result<Self> {
        let stored = loader.checkpoint.matrix(&table.name("embed.weight"));
        let hashes = NgramHashes {
            heads: table.heads[table.own_heads(shard)].into(),
            multipliers: table.multipliers.clone(),
            padding: shape.classes[shape.padding_token],
            size: shape.size,
            encoding: stored.encoding(),
        };
        let (first_row, progress) = (table.own_rows(shard).start, &loader.progress);
        let [of_stream, of_key] = ["q_weight", "k_weight"].map(|part| loader.values(&table.name(part)));
        Ok(Self {
            table: loader.backend.load_ngram_table(hashes, &|rows, out| {
                progress.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
                stored.read_rows(first_row + rows.start, out)
            })?,
            history,
            projection: loader.matrix(&shape.projection(table, shard))?,
            gate: loader.backend.load_vector(of_stream?.iter().zip(of_key?).map(|(a, b)| a * b).collect())?,
        })
    }
}

/// What every layer's lookup works in.
pub struct Engram<B: NgramMemory> {
    classes: B::Vector,
    epsilon: f32,
    row_shares: Shares,
    recalled_shares: Shares,
    rows: B::Tensor,
    recalled: B::Tensor,
}

impl<B: NgramMemory> Engram<B> {
    pub fn new(backend: &B, shape: &Shape, epsilon: f32, shard: Shard) -> io::Result<Self> {
        let own_heads = |shard| shape.tables[0].own_heads(shard);
        Ok(Self {
            classes: backend.load_vector(shape.classes.iter().map(|class| *class as f32).collect())?,
            epsilon,
            row_shares: Shares::new(shard, |it| own_heads(it).start * shape.size..own_heads(it).end * shape.size),
            recalled_shares: Shares::even(shard, shape.recalled_width()),
            rows: backend.tensor(1, shape.width(), Use::Operand)?,
            recalled: backend.tensor(1, shape.recalled_width(), Use::Exact)?,
        })
    }

    pub fn run(
        &mut self,
        backend: &B,
        layer: &Weights<B>,
        step: &B::Step,
        streams: &mut B::Tensor,
    ) -> Result<(), Aborted> {
        let first_column = self.row_shares.own().start;
        let lookup = NgramLookup { table: &layer.table, classes: &self.classes, history: layer.history, first_column };
        backend.look_up_ngrams(lookup, step, &mut self.rows);
        backend.gather_columns(&mut self.rows, &self.row_shares.all)?;
        let own = Output::Store(self.recalled_shares.own().start);
        backend.linear(&self.rows, &layer.projection, own, &mut self.recalled);
        backend.gather_columns(&mut self.recalled, &self.recalled_shares.all)?;
        backend.add_recalled(&self.recalled, &layer.gate, self.epsilon, streams);
        Ok(())
    }
}
