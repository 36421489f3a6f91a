//! Launches the kernels in rotary.cu and attention.cu.

use bulkhead_ops::{AttentionLayer, HeadNorms, Mask, Region, Rotation, Use};

use crate::driver::{Memory, Pointer};
use crate::kernels::arguments::{Attend, BLOCK_HEADS, Cache, KeepWindow, Ring, Rotary, RotateAndCache, SUBPAGE_TOKENS};
use crate::kernels::{File, QUAD_BYTES, Unit};
use crate::pages::DevicePages;
use crate::recorder::{Item, Recorder};
use crate::step::{Step, StepTables};
use crate::tensor::Tensor;

#[derive(Clone, Copy)]
pub struct Prepared {
    pub(crate) step: Step,
    pub(crate) rotary: Rotary,
}

/// One layer's view of a step.
pub struct Layer<'a> {
    pub recorder: &'a Recorder,
    pub pages: &'a DevicePages,
    pub tables: &'a StepTables,
    pub own: &'a AttentionLayer<Memory>,
}

impl Rotary {
    pub const NONE: Self = Self { frequencies: Pointer::NULL, pairs: 0, magnitude: 1.0, down: 0, across: 0 };

    pub fn new(Rotation { frequencies, magnitude, axes }: &Rotation<Memory>) -> Self {
        Self {
            frequencies: frequencies.pointer(),
            pairs: (frequencies.bytes / size_of::<f32>()) as i32,
            magnitude: *magnitude,
            down: axes.down,
            across: axes.across,
        }
    }
}

pub fn rotary_unit(head_size: usize, is_fp8: bool) -> Unit {
    File::Rotary.with(&[("HEAD_SIZE", head_size), ("IS_FP8", is_fp8.into())])
}

impl Layer<'_> {
    pub fn rotate_and_cache(&self, qkv: &Tensor, rotary: Rotary) {
        let heads = &self.own.heads;
        let columns = heads.columns();
        let (all_queries, blocks) = match heads.norms {
            HeadNorms::AcrossHeads { query_heads } => (query_heads * heads.size, 1),
            _ => (0, (heads.query.len() + 2 * heads.kv().len()).div_ceil(BLOCK_HEADS)),
        };
        let arguments = RotateAndCache {
            cache: self.cache(),
            rows: self.tables.rows(),
            live_rows: self.tables.live_rows(),
            qkv: qkv.start(),
            stride: qkv.stride::<f32>(),
            queries: columns.queries as i32,
            keys: columns.keys as i32,
            values: columns.values as i32,
            rotary,
            norms: Pointer::to(self.own.norm_weights.as_ref()),
            all_queries: all_queries as i32,
            normalises_values: heads.norms == HeadNorms::EachHead { values_too: true },
            epsilon: self.own.epsilon,
        };
        self.recorder.launch(&rotary_unit(heads.size, self.recorder.is_kv_fp8), [qkv.rows, blocks, 1], arguments);
    }

    pub fn attend(&self, step: &Step, qkv: &Tensor, out: &mut Tensor) {
        assert_eq!(out.usage, Use::Operand, "attention's result is rounded for the product that follows");
        out.take_rows_of(qkv);
        let Self { recorder, tables, own, .. } = self;
        let heads = &own.heads;
        let kind = tables.kind_of(heads);
        let columns = heads.columns();
        let arguments = Attend {
            cache: self.cache(),
            items: tables.items(kind),
            live_items: tables.live_items(kind),
            queries: qkv.at(0, columns.queries),
            gates: if heads.is_gated { qkv.at(0, columns.gates) } else { Pointer::NULL },
            qkv_stride: qkv.stride::<f32>(),
            sinks: Pointer::to(own.sinks.as_ref()),
            partials: tables.partials.pointer(),
            arrivals: tables.arrivals.pointer(),
            out: out.at(0, heads.query.start * heads.size),
            out_stride: out.width() as i32,
            is_causal: heads.mask != Mask::Bidirectional,
            sees_whole_images: heads.sees_whole_images,
            window: heads.window().map_or(i32::MAX, |tokens| tokens as i32),
        };
        let block = step.attention[kind].expect("a step has a block for each kind of heads");
        recorder.push(recorder.kernels.function::<Attend>(&block.unit(recorder.is_kv_fp8)).map(|function| {
            let filling = function.resident_blocks * recorder.kernels.card.multiprocessors;
            let blocks = step.items.map_or(filling, |items| items[kind] * heads.kv().len());
            Item::Kernel(function.launch([blocks, 1, 1], arguments))
        }));
    }

    /// A short span never reaches the overflow, so a step of decoding has no such launch.
    pub fn keep_window(&self, step: &Step) {
        let heads = &self.own.heads;
        if heads.window().is_some() && !step.is_narrow {
            let arguments =
                KeepWindow { cache: self.cache(), rows: self.tables.rows(), live_rows: self.tables.live_rows() };
            let grid = [step.rows.div_ceil(SUBPAGE_TOKENS), heads.kv().len(), 1];
            self.recorder.launch(&rotary_unit(heads.size, self.recorder.is_kv_fp8), grid, arguments);
        }
    }

    fn cache(&self) -> Cache {
        let heads = &self.own.heads;
        let shape = self.pages.shape();
        assert_eq!(heads.cache_heads().len(), shape.heads, "the heads do not fit the cache");
        let (offset_bytes, ring, slots_per_page) = match self.own.cache {
            Region::InPages(entries) => (entries.offset_bytes, Ring::default(), 0),
            Region::InState(ring) => (0, ring.into(), shape.head_bytes / ring.row_bytes()),
        };
        Cache {
            first: Pointer::at(self.pages.page_address(0) + offset_bytes as u64),
            head_quads: (shape.head_bytes / QUAD_BYTES) as u64,
            cache_heads: shape.heads as i32,
            kv_per_cache_head: heads.kv_per_cache_head as i32,
            page_shift: (shape.page_tokens / SUBPAGE_TOKENS).ilog2() as i32,
            ring,
            slots_per_page: slots_per_page as i32,
            state_pages: shape.state_pages as i32,
            overflow: self.tables.overflow.pointer(),
            queries: heads.query.len() as i32,
            kv_heads: heads.kv().len() as i32,
            queries_per_kv: heads.queries_per_kv as i32,
            skipped: (heads.query.start - heads.kv().start * heads.queries_per_kv) as i32,
        }
    }
}
