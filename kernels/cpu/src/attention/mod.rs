//! Attention over paged keys and values.
//!
//! A query takes its context in blocks at fixed positions. Each block gets a softmax of its own, and the blocks are
//! merged in order. So a token's result is the same whether it is decoded or is part of any prefill chunk, and
//! whether one thread takes all its blocks or several share them.

mod block;
mod jobs;
mod queries;

use std::cell::{Cell, RefCell};

use block::Block;
use jobs::{AttentionJob, JobKind, Jobs};
use queries::Queries;

use crate::pool::Pool;
use crate::rotary::LayerCache;
use crate::simd::{Kernel, LANES, Path, Simd};
use crate::tensor::{Split, Tensor};
use crate::tile::row_tiles;

const BLOCK_PAGES: usize = 16;
const BLOCK_TOKENS: usize = BLOCK_PAGES * bulkhead_ops::PAGE_TOKENS;

pub(crate) fn attend(path: Path, pool: &Pool, cache: LayerCache, qkv: &Tensor, out: &mut Tensor) {
    thread_local!(static SPARE: Cell<Option<Tensor>> = const { Cell::new(None) });
    thread_local!(static QUERIES: RefCell<Queries> = RefCell::default());
    assert_eq!(cache.heads.size, cache.pages.shape().head_size, "the heads do not fit the cache");
    let jobs = Jobs::new(cache, pool.threads());
    let mut spare = Tensor::reusing(SPARE.take(), cache.heads.size + LANES);
    spare.set_rows(jobs.shared_rows);
    out.set_rows(qkv.rows());
    let shared = spare.split();
    let out = out.split();
    for jobs in [&jobs.reading, &jobs.merging] {
        pool.run(jobs.len(), &|index| {
            let job = &jobs[index];
            let next = jobs.get(index + 1);
            QUERIES.with_borrow_mut(|queries| path.run(Task { cache, job, next, qkv, shared, out, queries }));
        });
    }
    SPARE.set(Some(spare));
}

struct Task<'a> {
    cache: LayerCache<'a>,
    job: &'a AttentionJob<'a>,
    /// The one that this thread will probably do next.
    next: Option<&'a AttentionJob<'a>>,
    qkv: &'a Tensor,
    /// A row for each query and block of the jobs that are shared out.
    shared: Split<'a>,
    out: Split<'a>,
    queries: &'a mut Queries,
}

impl Kernel for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { cache, job, next, qkv, shared, out, queries } = self;
        let width = cache.heads.size / LANES;
        let heads = job.query_heads(cache.heads);
        let first_head = cache.heads.query.start;
        let rows = job.piece.rows();
        let local = (heads.start - first_head) * width..(heads.end - first_head) * width;
        queries.begin(simd, qkv, (job.piece, cache.seen_by_all(job.piece)), local, width);
        if let Some(next) = next {
            let heads = next.query_heads(cache.heads);
            for row in next.piece.rows() {
                simd.prefetch_all(&qkv.row_vectors(row)[(heads.start - first_head) * width..][..heads.len() * width]);
            }
        }
        if !matches!(job.kind, JobKind::Share(_)) {
            out.claim(simd, rows, heads.start * width..heads.end * width);
        }

        let tiles = row_tiles(queries.count());
        for index in job.blocks.clone() {
            let mut block = Block::new::<S>(cache, job, index, next);
            for (pass, tile) in tiles.clone().enumerate() {
                // SAFETY: a block of a query belongs to one job, and is merged only when all those are done.
                let row = |first: usize, query: usize| unsafe {
                    shared.part(first + index * queries.count() + query, 0..width + 1)
                };
                let kept = std::array::from_fn(|query| match job.kind {
                    JobKind::Share(first) | JobKind::Merge(first) if query < tile.len() => {
                        row(first, tile.start + query)
                    }
                    _ => &mut [],
                });
                match job.kind {
                    JobKind::Merge(_) => queries.restore(&kept),
                    _ => queries.weigh(simd, &mut block, tile.clone(), (pass, tiles.len())),
                }
                match job.kind {
                    JobKind::Share(_) => queries.save(kept),
                    _ => queries.merge(simd, tile),
                }
            }
        }

        if !matches!(job.kind, JobKind::Share(_)) {
            for query in 0..queries.count() {
                let row = job.piece.first_row + query / heads.len();
                let head = heads.start + query % heads.len();
                for index in 0..width {
                    // SAFETY: each query head of each token is finished by one job.
                    unsafe { out.write(simd, row, head * width + index, queries.result(simd, query, index)) };
                }
            }
        }
    }
}
