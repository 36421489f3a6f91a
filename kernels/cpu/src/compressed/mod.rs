//! Attention over a sliding window and compressed entries. Rows lie in the cache as they are, one after another.

mod attention;
mod compressor;
mod indexer;
mod product;
mod rotary;
mod rows;

use std::io;

use bulkhead_ops::{Batch, CompressedAttention, Compressor, Context, Entries, HeadNorm, Rotation};
use indexer::Selection;
use rows::{Located, Rows};

use crate::{Cpu, Tensor};

impl Cpu {
    fn rows<'a>(&'a self, batch: &'a Located) -> Rows<'a> {
        Rows { pages: &self.pages, batch }
    }
}

impl CompressedAttention for Cpu {
    type Located = Located;
    type Selection = Selection;

    fn selection(&self, most: usize) -> io::Result<Selection> {
        Ok(Selection { most, entries: Vec::new() })
    }

    fn locate(&self, batch: &Batch) -> Located {
        Located::new(batch)
    }

    fn rotate_heads(
        &self,
        x: &Tensor,
        (size, norm): (usize, HeadNorm<Vec<f32>>),
        rotary: &Rotation<Vec<f32>>,
        batch: &Located,
        out: &mut Tensor,
    ) {
        let path = self.path;
        out.fill_rows(&self.pool, x.rows(), |row, out| {
            out.copy_from_slice(x.row_vectors(row));
            let turn = rotary::Turn::new(rotary, batch.position(row));
            path.run(rotary::Heads { heads: out, size, norm: &norm, turn: &turn });
        });
    }

    fn compress(
        &self,
        candidates: &Tensor,
        compressor: &Compressor<Vec<f32>>,
        rotary: &Rotation<Vec<f32>>,
        batch: &Located,
    ) {
        compressor::compress(self.path, &self.pool, self.rows(batch), candidates, compressor, rotary);
    }

    fn select_entries(
        &self,
        queries: &Tensor,
        weights: &Tensor,
        keys: Entries,
        batch: &Located,
        selection: &mut Selection,
    ) {
        selection.make(self.path, &self.pool, self.rows(batch), queries, weights, keys);
        if let Some(watcher) = &self.selections {
            selection.entries.iter().for_each(|entries| _ = watcher.send(entries.clone()));
        }
    }

    fn attend_compressed(
        &self,
        queries: &Tensor,
        context: Context<Self>,
        rotary: &Rotation<Vec<f32>>,
        batch: &Located,
        out: &mut Tensor,
    ) {
        attention::attend(self.path, &self.pool, self.rows(batch), queries, &context, rotary, out);
    }
}
