//! Divides a step's attention among threads.

use std::ops::Range;

use bulkhead_ops::{Heads, SUBPAGE_TOKENS};

use super::cache::{LayerCache, Piece};
use super::{BLOCK_SUBPAGES, BLOCK_TOKENS};

/// A lone token's context is shared out if it is more than this part of one thread's work.
const LARGEST_PART: usize = 4;

/// The queries of one piece that read one KV head, and some blocks of their context.
pub struct AttentionJob<'a> {
    pub piece: &'a Piece,
    pub kv_head: usize,
    pub blocks: Range<usize>,
    pub kind: JobKind,
}

/// The numbers are those of the shared row of the job's first query and block.
#[derive(Clone, Copy)]
pub enum JobKind {
    Whole,
    /// Weighs its block, and leaves the result in the shared rows.
    Share(usize),
    Merge(usize),
}

impl AttentionJob<'_> {
    pub fn query_heads(&self, heads: &Heads) -> Range<usize> {
        let first = (heads.kv().start + self.kv_head) * heads.queries_per_kv;
        first.max(heads.query.start)..(first + heads.queries_per_kv).min(heads.query.end)
    }

    /// Those that it reads.
    pub fn subpages(&self, cache: LayerCache) -> Range<usize> {
        let seen = cache.seen_by_any(self.piece);
        let start = (seen.start / SUBPAGE_TOKENS).max(self.blocks.start * BLOCK_SUBPAGES);
        match self.kind {
            JobKind::Merge(_) => 0..0,
            _ => start..seen.end.div_ceil(SUBPAGE_TOKENS).min(self.blocks.end * BLOCK_SUBPAGES),
        }
    }
}

#[derive(Default)]
pub struct Jobs<'a> {
    pub reading: Vec<AttentionJob<'a>>,
    /// These come when all the others are done.
    pub merging: Vec<AttentionJob<'a>>,
    pub shared_rows: usize,
}

impl<'a> Jobs<'a> {
    /// A thread gets the rows that it has in the products before and after, and takes one head at a time, so that
    /// both its queries and the subpages that they have in common are in its own cache.
    pub fn new(cache: LayerCache<'a>, threads: usize) -> Self {
        let pieces = &cache.prepared.pieces;
        let kv_heads = cache.heads.kv().len();
        let work = |piece: &Piece| piece.positions.len() * cache.seen_by_any(piece).len();
        let most_work = kv_heads * pieces.iter().map(work).sum::<usize>() / (LARGEST_PART * threads);
        let mut jobs = Self::default();
        for band in pieces.chunks(pieces.len().div_ceil(threads).max(1)) {
            for (kv_head, piece) in (0..kv_heads).flat_map(|head| band.iter().map(move |piece| (head, piece))) {
                let seen = cache.seen_by_any(piece);
                let blocks = seen.start / BLOCK_TOKENS..seen.end.div_ceil(BLOCK_TOKENS);
                let whole = AttentionJob { piece, kv_head, blocks, kind: JobKind::Whole };
                if whole.query_heads(cache.heads).is_empty() {
                    continue;
                }
                if threads > 1 && piece.positions.len() == 1 && work(piece) > most_work.max(BLOCK_TOKENS) {
                    jobs.share_out(whole, cache.heads);
                } else {
                    jobs.reading.push(whole);
                }
            }
        }
        jobs
    }

    fn share_out(&mut self, whole: AttentionJob<'a>, heads: &Heads) {
        let first = self.shared_rows;
        let queries = whole.query_heads(heads).len();
        self.shared_rows += whole.blocks.len() * queries;
        let share = |block| AttentionJob {
            blocks: block..block + 1,
            kind: JobKind::Share(first + (block - whole.blocks.start) * queries),
            ..whole
        };
        self.reading.extend(whole.blocks.clone().map(share));
        self.merging.push(AttentionJob { kind: JobKind::Merge(first), ..whole });
    }
}
