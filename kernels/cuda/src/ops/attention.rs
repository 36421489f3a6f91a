//! Launches the kernels in rotary.cu and attention.cu.

use bulkhead_ops::{Adjustment, Heads, Rotation, Use};

use crate::driver::{Memory, Pointer};
use crate::kernels::arguments::{Attend, BLOCK_HEADS, Cache, Rotary, RotateAndCache};
use crate::kernels::{File, QUAD_BYTES};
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
    pub heads: &'a Heads,
    pub index: usize,
}

impl Rotary {
    pub fn new(Rotation { frequencies, magnitude }: &Rotation<Memory>) -> Self {
        Self {
            frequencies: frequencies.pointer(),
            pairs: (frequencies.bytes / size_of::<f32>()) as i32,
            magnitude: *magnitude,
        }
    }
}

impl Layer<'_> {
    pub fn rotate_and_cache(&self, qkv: &Tensor, rotary: Rotary, adjustment: Option<&Adjustment<Memory>>) {
        let pointer = |vector: &Option<Memory>| vector.as_ref().map_or(Pointer::NULL, Memory::pointer);
        let arguments = RotateAndCache {
            cache: self.cache(),
            rows: self.tables.rows(),
            live_rows: self.tables.live_rows(),
            qkv: qkv.start(),
            stride: qkv.stride::<f32>(),
            rotary,
            bias: adjustment.map_or(Pointer::NULL, |adjustment| pointer(&adjustment.bias)),
            norms: adjustment.map_or(Pointer::NULL, |adjustment| pointer(&adjustment.norms)),
            epsilon: adjustment.map_or(0.0, |adjustment| adjustment.epsilon),
        };
        let grid = [qkv.rows, (self.heads.qkv_columns() / self.heads.size).div_ceil(BLOCK_HEADS), 1];
        self.recorder.launch(&File::Rotary.with(&[("HEAD_SIZE", self.heads.size)]), grid, arguments);
    }

    pub fn attend(&self, step: &Step, qkv: &Tensor, out: &mut Tensor) {
        assert_eq!(out.usage, Use::Operand, "attention's result is rounded for the product that follows");
        out.take_rows_of(qkv);
        let Self { recorder, tables, heads, .. } = self;
        let arguments = Attend {
            cache: self.cache(),
            items: tables.items(),
            live_items: tables.live_items(),
            qkv: qkv.start(),
            qkv_stride: qkv.stride::<f32>(),
            partials: tables.partials.pointer(),
            arrivals: tables.arrivals.pointer(),
            out: out.at(0, heads.query.start * heads.size),
            out_stride: out.width() as i32,
            is_causal: heads.is_causal,
        };
        let block = step.attention.expect("the back end was told of the model's heads");
        recorder.push(recorder.kernels.function::<Attend>(&block.unit()).map(|function| {
            let filling = function.resident_blocks * recorder.kernels.card.multiprocessors;
            let blocks = step.items.map_or(filling, |items| items * heads.kv().len());
            Item::Kernel(function.launch([blocks, 1, 1], arguments))
        }));
    }

    fn cache(&self) -> Cache {
        let heads = self.heads;
        let shape = self.pages.shape();
        assert!(heads.size == shape.head_size && heads.kv().len() == shape.heads, "the heads do not fit the cache");
        Cache {
            pages: Pointer::at(self.pages.layer_address(self.index)),
            head_quads: (shape.head_bytes / QUAD_BYTES) as u64,
            queries: heads.query.len() as i32,
            kv_heads: shape.heads as i32,
            queries_per_kv: heads.queries_per_kv as i32,
            skipped: (heads.query.start % heads.queries_per_kv) as i32,
        }
    }
}
