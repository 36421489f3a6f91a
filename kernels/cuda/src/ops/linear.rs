//! Products, each with the fastest variant that can take it.

use bulkhead_ops::{self as ops, COLUMN_UNIT, Output, Use};

use super::weights::Matrix;
use crate::driver::{Matmul, Memory, Pointer};
use crate::kernels::arguments::{BLOCK_COLUMNS, ExpertTile, Gating, Linear, QuantizeInputs};
use crate::kernels::{File, Quad};
use crate::recorder::{Item, Recorder};
use crate::side_by_side::{Operation, TiledProduct};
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
        let variants = Vec::from_iter(recorder.variants(Case::Product(product)).iter().filter(can_take).copied());
        self.record_first_of(recorder, if variants.is_empty() { &[Variant::Tile(Tile::PLAIN)] } else { &variants });
    }

    pub fn record_as(&self, recorder: &Recorder, variant: Variant) {
        self.record_first_of(recorder, &[variant]);
    }

    /// It may take a later one to share a launch.
    fn record_first_of(&self, recorder: &Recorder, variants: &[Variant]) {
        if let Variant::CublasLt(algorithm) = variants[0] {
            return recorder.push(Ok(Item::CublasLt(self.matmul(), algorithm)));
        }
        let tiles =
            variants.iter().filter_map(|variant| if let Variant::Tile(tile) = variant { Some(*tile) } else { None });
        let Self { x, weights, grouping, out, .. } = self;
        let product = self.product();
        let ops::Gating { limit, slope, curve, offset } = match self.output {
            Output::Gated { gating, .. } => gating,
            Output::Capped { limit, .. } => ops::Gating { limit, ..ops::Gating::SILU },
            _ => ops::Gating::SILU,
        };
        let arguments = Linear {
            x: if weights.has_fp8_inputs { quantize(recorder, x) } else { x.start() },
            rows: x.rows as i32,
            live_rows: x.live_rows,
            weights: weights.memory.pointer(),
            panels: product.outputs.div_ceil(COLUMN_UNIT) as i32,
            slabs: (weights.inputs / WIDTH_UNIT) as i32,
            output: product.epilogue as i32,
            gating: Gating { limit, slope, curve, offset },
            affine: Pointer::to(weights.affine.as_ref()),
            out: out.at(0, self.output.column()),
            out_stride: (out.width() / 2) as i32,
            tiles: grouping.map_or(Pointer::NULL, |grouping| grouping.tiles),
            are_tiles_ready: grouping.is_some_and(|grouping| grouping.are_tiles_ready),
            sources: grouping.map_or(Pointer::NULL, |grouping| grouping.sources),
        };
        let product = TiledProduct {
            arguments,
            encoding: weights.encoding,
            has_fp8_inputs: weights.has_fp8_inputs,
            tiles: tiles.collect(),
            row_tiles: grouping.map(|grouping| grouping.tile_count),
            outputs: product.outputs,
            parts: product.parts,
        };
        recorder.record(x.rows, Operation::Product(product));
    }

    pub fn matmul(&self) -> Matmul {
        let Product { rows, outputs, inputs, epilogue, .. } = self.product();
        Matmul {
            rows,
            outputs,
            inputs,
            x: self.x.memory.address,
            weights: self.weights.memory.address,
            out: self.out.at::<u8>(0, self.output.column()).address(),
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
            encoding: weights.encoding,
            is_affine: weights.affine.is_some(),
            has_fp8_inputs: weights.has_fp8_inputs,
            outputs: weights.outputs / (parts * experts.map_or(1, |experts| experts.count)),
            inputs: weights.inputs,
            parts,
            epilogue: match (output, out.usage) {
                (Output::Store(_), Use::Exact | Use::Logits) => Epilogue::Store,
                (Output::Add(_), Use::Exact | Use::Logits) => Epilogue::Add,
                (Output::Gated { .. }, Use::Operand) => Epilogue::Gated,
                (Output::SquaredRelu(_), Use::Operand) => Epilogue::SquaredRelu,
                (Output::Capped { .. }, Use::Exact | Use::Logits) => Epilogue::Capped,
                (Output::Store(_), Use::Operand) => Epilogue::Round,
                _ => unreachable!("a sum is kept in f32, and an activation is rounded for the next"),
            },
            experts,
            rows: grouping.map_or_else(|| size_class(x.rows, x.max_rows.min(out.max_rows)), |grouping| grouping.class),
        }
    }
}

/// Its room is made when a product first asks for it, which is before any step runs.
fn quantize(recorder: &Recorder, x: &Tensor) -> Pointer<Quad> {
    if x.quantized.get().is_none() {
        match Memory::new(recorder.kernels.device, x.memory.bytes, "activations") {
            Ok(memory) => _ = x.quantized.set(memory),
            Err(halt) => recorder.push(Err(halt)),
        }
    }
    let (slabs, out) = (x.columns / WIDTH_UNIT, Pointer::to(x.quantized.get()));
    let arguments = QuantizeInputs { x: x.start(), live_rows: x.live_rows, slabs: slabs as i32, out };
    recorder.launch(&File::Pack.unit(), [x.rows, slabs.div_ceil(BLOCK_COLUMNS), 1], arguments);
    out
}
