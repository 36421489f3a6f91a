//! Attention over paged keys and values.
//!
//! A query takes its context in blocks at fixed positions. Each block gets a softmax of its own, and the blocks are
//! merged in order. So a token's result is the same whether it is decoded or is part of any prefill chunk, and
//! whether one thread takes all its blocks or several share them.

mod block;
mod cache;
mod jobs;
mod queries;
mod rotary;

use std::cell::{Cell, RefCell};

use block::Block;
pub use cache::Prepared;
pub(crate) use cache::{LayerCache, subpage_words};
use jobs::{AttentionJob, JobKind, Jobs};
use queries::Queries;
pub(crate) use rotary::rotate_and_cache;

use crate::pool::Pool;
use crate::simd::math::times_sigmoid;
use crate::simd::{Kernel, LANES, Path, Simd};
use crate::tensor::{Split, Tensor};
use crate::tile::row_tiles;

const BLOCK_SUBPAGES: usize = 16;
const BLOCK_TOKENS: usize = BLOCK_SUBPAGES * bulkhead_ops::SUBPAGE_TOKENS;

pub(crate) fn attend(
    path: Path,
    pool: &Pool,
    cache: LayerCache,
    sinks: Option<&[f32]>,
    qkv: &Tensor,
    out: &mut Tensor,
) {
    thread_local!(static SPARE: Cell<Option<Tensor>> = const { Cell::new(None) });
    thread_local!(static QUERIES: RefCell<Queries> = RefCell::default());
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
            QUERIES.with_borrow_mut(|queries| path.run(Task { cache, job, next, sinks, qkv, shared, out, queries }));
        });
    }
    SPARE.set(Some(spare));
    cache.keep_window(pool);
}

struct Task<'a> {
    cache: LayerCache<'a>,
    job: &'a AttentionJob<'a>,
    /// The one that this thread will probably do next.
    next: Option<&'a AttentionJob<'a>>,
    sinks: Option<&'a [f32]>,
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
        let Self { cache, job, next, sinks, qkv, shared, out, queries } = self;
        let width = cache.heads.size / LANES;
        let heads = job.query_heads(cache.heads);
        let first_head = cache.heads.query.start;
        let rows = job.piece.rows();
        let columns = cache.heads.columns();
        let vector_of = |column: usize, head: usize| column / LANES + (head - first_head) * width;
        let local = vector_of(columns.queries, heads.start)..vector_of(columns.queries, heads.end);
        queries.begin(simd, qkv, (job.piece, cache), local, width);
        if let Some(next) = next {
            let heads = next.query_heads(cache.heads);
            for row in next.piece.rows() {
                simd.prefetch_all(
                    &qkv.row_vectors(row)[vector_of(columns.queries, heads.start)..][..heads.len() * width],
                );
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
                    shared.part(first + (index - job.blocks.start) * queries.count() + query, 0..width + 1)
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
                if let Some(sinks) = sinks {
                    queries.add_sink(simd, query, sinks[head - first_head]);
                }
                for index in 0..width {
                    let mut result = queries.result(simd, query, index);
                    if cache.heads.is_gated {
                        let gate = &qkv.row_vectors(row)[vector_of(columns.gates, head) + index];
                        result = times_sigmoid(simd, result, simd.load(gate));
                    }
                    // SAFETY: each query head of each token is finished by one job.
                    unsafe { out.write(simd, row, head * width + index, result) };
                }
            }
        }
    }
}
