//! Attention over a sliding window, compressed entries or latents. Rows lie in the cache as they are, one after another.

mod attention;
mod compressor;
mod indexer;
mod latents;
mod product;
mod rotary;
mod rows;

use std::io;

use bulkhead_ops::{
    Batch, CompressedAttention, Compressor, Context, HeadPreparation, Latent, Rotation, Scoring, Shortlist,
};
use indexer::Selection;
pub(crate) use rows::Located;
use rows::Rows;

use crate::{Cpu, Tensor};

impl Cpu {
    pub(crate) fn rows<'a>(&'a self, batch: &'a Located) -> Rows<'a> {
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

    fn view_columns(&self, x: &Tensor, columns: std::ops::Range<usize>, out: &mut Tensor) {
        bulkhead_ops::DraftHeads::copy_columns(self, x, columns, 0, out);
    }

    fn rotate_heads(
        &self,
        x: &Tensor,
        HeadPreparation { size, norm, pairing }: HeadPreparation<Vec<f32>>,
        rotary: &Rotation<Vec<f32>>,
        batch: &Located,
        out: &mut Tensor,
    ) {
        let path = self.path;
        out.fill_rows(&self.pool, x.rows(), |row, out| {
            out.copy_from_slice(x.row_vectors(row));
            let turn = rotary::Turn::new(rotary, batch.position(row));
            out.as_flattened_mut().chunks_exact_mut(size).for_each(|head| turn.move_pairs(head, pairing));
            path.run(rotary::Heads { heads: out, size, norm: &norm, turn: &turn });
        });
    }

    fn split_latents(
        &self,
        x: &Tensor,
        latents: &[Latent<Vec<f32>>],
        rotary: &Rotation<Vec<f32>>,
        batch: &Located,
        out: &mut Tensor,
    ) {
        let path = self.path;
        let rows = self.rows(batch);
        out.fill_rows(&self.pool, x.rows(), |row, out| {
            let position = batch.position(row);
            for latent in latents {
                let mut normed = path.run(latents::Normalise { row: x.row_vectors(row), latent });
                let Some((entries, pairing)) = latent.cached else {
                    out.copy_from_slice(&normed);
                    continue;
                };
                if !(position + 1).is_multiple_of(entries.ratio) {
                    continue;
                }
                let turn = rotary::Turn::new(rotary, position + 1 - entries.ratio);
                let values = normed.as_flattened_mut();
                turn.move_pairs(values, pairing);
                turn.apply(values);
                // SAFETY: a page that a step writes belongs to one sequence, and each entry to one row.
                unsafe { rows.entry(batch.span_of(row), entries, position / entries.ratio).write(values) };
            }
        });
    }

    fn compress(
        &self,
        candidates: &Tensor,
        compressor: &Compressor<Vec<f32>>,
        rotary: &Rotation<Vec<f32>>,
        batch: &Located,
        unrotated: Option<&mut Tensor>,
    ) {
        compressor::compress(self.path, &self.pool, self.rows(batch), candidates, compressor, rotary, unrotated);
    }

    fn select_entries(
        &self,
        scoring: Scoring<Tensor>,
        shortlist: Shortlist<Selection>,
        batch: &Located,
        selection: &mut Selection,
    ) {
        selection.make(self.path, &self.pool, self.rows(batch), &scoring, shortlist);
        if let Some(watcher) = &self.selections {
            selection.entries.iter().for_each(|entries| _ = watcher.send(entries.clone()));
        }
    }

    fn attend_compressed(&self, queries: &Tensor, context: Context<Self>, batch: &Located, out: &mut Tensor) {
        attention::attend(self.path, &self.pool, self.rows(batch), queries, &context, out);
    }
}
