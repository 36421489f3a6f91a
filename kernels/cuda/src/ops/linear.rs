//! Products, each with the fastest variant that can take it, and the norm that comes before them.

use bulkhead_ops::{COLUMN_UNIT, Output, Use};

use super::weights::Matrix;
use crate::driver::{Matmul, Memory, Pointer};
use crate::kernels::arguments::{ExpertTile, Linear, RmsNorm};
use crate::kernels::{File, QUAD_BYTES};
use crate::recorder::{Item, Recorder};
use crate::tensor::{Tensor, WIDTH_UNIT};
use crate::variants::{Case, Epilogue, Experts, Product, Tile, Variant, size_class};

/// Which grouped rows go to which expert.
#[derive(Clone, Copy)]
pub struct Grouping {
    pub experts: Experts,
    /// The size class of the tokens.
    pub class: usize,
    pub tiles: Pointer<ExpertTile>,
    pub tile_count: usize,
    pub are_tiles_ready: bool,
    pub sources: Pointer<i32>,
}

/// One product. `out` has its rows already.
pub struct Multiplication<'a> {
    pub x: &'a Tensor,
    pub weights: &'a Matrix,
    pub grouping: Option<Grouping>,
    pub output: Output,
    pub out: &'a Tensor,
}

impl Multiplication<'_> {
    pub fn record(&self, recorder: &Recorder) {
        let product = self.product();
        let can_take = |variant: &&Variant| match variant {
            // It was checked at its class's own size, and always runs at that.
            Variant::CublasLt(_) => 8 * self.x.rows >= 7 * product.rows,
            _ => self.weights.has_small_scales,
        };
        let variant = recorder.variants(Case::Product(product)).iter().find(can_take);
        self.record_as(recorder, variant.copied().unwrap_or(Variant::Tile(Tile::PLAIN)));
    }

    pub fn record_as(&self, recorder: &Recorder, variant: Variant) {
        let tile = match variant {
            Variant::Tile(tile) => tile,
            Variant::CublasLt(algorithm) => return recorder.push(Ok(Item::CublasLt(self.matmul(), algorithm))),
            _ => unreachable!("a product has only its own variants"),
        };
        let Self { x, weights, grouping, out, .. } = self;
        let product = self.product();
        let arguments = Linear {
            x: x.start(),
            rows: x.rows as i32,
            live_rows: x.live_rows,
            weights: weights.memory.pointer(),
            panels: product.outputs.div_ceil(COLUMN_UNIT) as i32,
            slabs: (weights.inputs / WIDTH_UNIT) as i32,
            output: product.epilogue as i32,
            limit: if let Output::SwiGlu { limit, .. } = self.output { limit } else { 0.0 },
            out: out.at(0, self.first_column()),
            out_stride: (out.width() / 2) as i32,
            tiles: grouping.map_or(Pointer::NULL, |grouping| grouping.tiles),
            are_tiles_ready: grouping.is_some_and(|grouping| grouping.are_tiles_ready),
            sources: grouping.map_or(Pointer::NULL, |grouping| grouping.sources),
        };
        let row_tiles = grouping.map_or(x.rows.div_ceil(tile.rows()), |grouping| grouping.tile_count);
        let grid = [row_tiles, product.outputs.div_ceil(tile.features()), product.parts];
        recorder.launch(&tile.unit(weights.bits), grid, arguments);
    }

    pub fn matmul(&self) -> Matmul {
        let Product { rows, outputs, inputs, epilogue, .. } = self.product();
        Matmul {
            rows,
            outputs,
            inputs,
            x: self.x.memory.address,
            weights: self.weights.memory.address,
            out: self.out.at::<u8>(0, self.first_column()).address(),
            out_stride: self.out.width(),
            is_out_bf16: epilogue == Epilogue::Round,
            adds: epilogue == Epilogue::Add,
        }
    }

    fn product(&self) -> Product {
        let Self { x, weights, grouping, output, out } = self;
        let parts = x.columns / weights.inputs;
        let experts = grouping.map(|grouping| grouping.experts);
        assert!(
            x.usage == Use::Operand && x.columns == parts * weights.inputs,
            "the activations do not fit the matrix"
        );
        Product {
            bits: weights.bits,
            outputs: weights.outputs / (parts * experts.map_or(1, |experts| experts.count)),
            inputs: weights.inputs,
            parts,
            epilogue: match (output, out.usage) {
                (Output::Store(_), Use::Exact | Use::Logits) => Epilogue::Store,
                (Output::Add(_), Use::Exact) => Epilogue::Add,
                (Output::SwiGlu { .. }, Use::Operand) => Epilogue::SwiGlu,
                (Output::Store(_), Use::Operand) => Epilogue::Round,
                _ => unreachable!("a sum is kept in f32, and a gated product is rounded for the next"),
            },
            experts,
            rows: grouping.map_or_else(|| size_class(x.rows, x.max_rows.min(out.max_rows)), |grouping| grouping.class),
        }
    }

    fn first_column(&self) -> usize {
        let (Output::Store(column) | Output::Add(column) | Output::SwiGlu { column, .. }) = self.output;
        column
    }
}

pub fn rms_norm(recorder: &Recorder, x: &Tensor, weights: &Memory, epsilon: f32, out: &mut Tensor) {
    assert!(x.usage == Use::Exact && out.usage == Use::Operand && weights.bytes == x.row_bytes(), "they do not fit");
    out.take_rows_of(x);
    let arguments =
        RmsNorm { x: x.start(), live_rows: x.live_rows, weights: weights.pointer(), epsilon, out: out.start() };
    recorder.launch(&File::Norm.with(&[("QUADS", weights.bytes / QUAD_BYTES)]), [x.rows, 1, 1], arguments);
}
