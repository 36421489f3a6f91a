//! Holds each variant of attention to the plain block's bits, and times it.

use std::ops::Range;

use bulkhead_ops::{AttentionLayer, Batch, CacheSpec, Encoding, PageTable, Span, Use};

use super::instruments::{Instruments, Noise};
use super::{Bench, Measured};
use crate::Result;
use crate::backend::Cuda;
use crate::driver::{Card, Memory};
use crate::kernels::QUAD_BYTES;
use crate::kernels::arguments::SPLIT_TOKENS;
use crate::step::{Bucket, SHORT_SPAN_TOKENS, Step};
use crate::tensor::Tensor;
use crate::variants::{AttentionBlock, AttentionCase, AttentionLoad, Variant};

/// Scores then run from 0 to far beyond what a softmax can tell apart.
const LARGEST_EXPONENT: i32 = 6;

pub struct AttentionBench {
    case: AttentionCase,
    layer: AttentionLayer<Memory>,
    /// Ragged spans with extreme queries, and then the load that is timed.
    inputs: [(Batch, Tensor); 2],
    out: Tensor,
    /// The plain block's, for each of `inputs`.
    expected: Vec<u64>,
}

/// The plain one first.
pub fn blocks(card: &Card, case: AttentionCase) -> impl Iterator<Item = AttentionBlock> {
    let others = AttentionBlock::all(card, case.head_size, case.load != AttentionLoad::Prompts);
    [AttentionBlock::plain(case.head_size)].into_iter().chain(others)
}

impl AttentionBench {
    /// It overwrites the pages.
    pub fn new(cuda: &mut Cuda, instruments: &Instruments, case: AttentionCase) -> Result<Self> {
        let heads = cuda.settings.heads.iter().find(|heads| AttentionCase::new(heads, case.load, case.is_fp8) == case);
        let heads = heads.expect("the case came from these heads").clone();
        let device = cuda.pages.device();
        let max_rows = cuda.settings.max_rows;
        // The loads grow with the card, so that they fill it.
        let width = cuda.recorder.kernels.card.multiprocessors;
        let ragged =
            [0..1, 2 * SPLIT_TOKENS - 3..2 * SPLIT_TOKENS + 2, 63..64, 250..250 + SHORT_SPAN_TOKENS, 0..77, 201..334];
        let usual: Vec<Range<usize>> = match case.load {
            AttentionLoad::FewStreams => std::iter::once(32 * width..32 * width + 1).collect(),
            AttentionLoad::ManyStreams => vec![8 * width..8 * width + 1; width / 2],
            AttentionLoad::Prompts => std::iter::once(0..max_rows.min(16 * width)).collect(),
        };
        let inputs = |spans: &[Range<usize>], noise| {
            let batch = batch(cuda, spans);
            let mut qkv = Tensor::new(device, max_rows, heads.columns().width, Use::Exact)?;
            qkv.set_rows(batch.tokens.len(), cuda.tables.no_padding());
            instruments.fill_tensor(cuda, &qkv, noise, 1);
            Result::Ok((batch, qkv))
        };
        let short = if case.load == AttentionLoad::Prompts { ragged.len() } else { 4 };
        let inputs = [inputs(&ragged[..short], Noise::Extreme(LARGEST_EXPONENT))?, inputs(&usual, Noise::Usual)?];
        for memory in [cuda.pages.memory(), &cuda.tables.overflow] {
            instruments.fill(cuda, memory, (Some(Encoding::Bf16), 64 * QUAD_BYTES), Noise::Usual, 2);
        }
        let out = Tensor::new(device, max_rows, heads.query.end * heads.size, Use::Operand)?;
        let cache = CacheSpec::attention(1, &heads, cuda.pages.shape().precision).map().layers[0][0];
        let mut bench = Self { case, layer: AttentionLayer::plain(heads, cache), inputs, out, expected: Vec::new() };
        for index in 0..bench.inputs.len() {
            let (sum, ..) = bench.run(cuda, instruments, index, AttentionBlock::plain(case.head_size))?;
            bench.expected.push(sum);
        }
        Ok(bench)
    }

    fn run(
        &mut self,
        cuda: &mut Cuda,
        instruments: &Instruments,
        index: usize,
        block: AttentionBlock,
    ) -> Result<(u64, Step, f64)> {
        let (batch, qkv) = &self.inputs[index];
        let mut step = Bucket::of(batch, cuda.settings.max_rows)
            .map_or_else(|| cuda.exact_step(batch), |bucket| cuda.step_of(bucket));
        instruments.fill_tensor(cuda, &self.out, Noise::Usual, 3);
        step.attention[cuda.tables.kind_of(&self.layer.heads)] = Some(block);
        let step = cuda.begin_step(batch, step)?;
        let seconds = instruments.time(cuda, 1, |_| cuda.layer(&self.layer).attend(&step, qkv, &mut self.out))?;
        Ok((instruments.checksum(cuda, &self.out, self.out.max_rows, self.out.columns)?, step, seconds))
    }
}

impl Bench for AttentionBench {
    fn variants(&self, cuda: &Cuda) -> Vec<Variant> {
        blocks(&cuda.recorder.kernels.card, self.case).map(Variant::Attention).collect()
    }

    fn measure(&mut self, cuda: &mut Cuda, instruments: &Instruments, variant: Variant) -> Result<Option<Measured>> {
        let Variant::Attention(block) = variant else { unreachable!("attention has only its own variants") };
        let (ragged, ..) = self.run(cuda, instruments, 0, block)?;
        let (usual, step, once_s) = self.run(cuda, instruments, 1, block)?;
        if self.expected != [ragged, usual] {
            return Ok(None);
        }
        let (batch, qkv) = &self.inputs[1];
        let seconds =
            instruments.refine(cuda, once_s, |_| cuda.layer(&self.layer).attend(&step, qkv, &mut self.out))?;
        let AttentionCase { head_size, queries, kv_heads, .. } = self.case;
        let heads = &self.layer.heads;
        let context: usize =
            batch.spans.iter().map(|span| span.positions.end - heads.first_seen(span.positions.start)).sum();
        let pairs: usize = batch
            .spans
            .iter()
            .flat_map(|span| span.positions.clone())
            .map(|position| position + 1 - heads.first_seen(position))
            .sum();
        Ok(Some(Measured {
            seconds,
            bytes: (4 * context * kv_heads * head_size) as f64,
            flops: (4 * pairs * queries * head_size) as f64,
        }))
    }
}

/// As many of these spans as fit in a step. They only read their pages, so they may share some.
fn batch(cuda: &Cuda, spans: &[Range<usize>]) -> Batch {
    let mut batch = Batch::default();
    let mut pages = (0..cuda.pages.count() as u32).rev().cycle();
    for positions in spans {
        if batch.tokens.len() + positions.len() <= cuda.settings.max_rows {
            let shape = cuda.pages.shape();
            let state = Vec::from_iter(pages.by_ref().take(shape.state_pages));
            let table = PageTable::new(state, pages.by_ref().take(positions.end.div_ceil(shape.page_tokens)));
            batch.tokens.extend(positions.clone().map(|_| 0));
            batch.spans.push(Span::new(positions.clone(), &table));
        }
    }
    batch
}
