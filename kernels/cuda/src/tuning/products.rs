//! Holds each variant of one product to the plain tile's bits, and times it.

use bulkhead_ops::{COLUMN_UNIT, Encoding, ExpertCounts, ExpertRows, Gating, Output, Routing, Use};

use super::instruments::{Instruments, Noise};
use super::{Bench, Measured};
use crate::Result;
use crate::backend::Cuda;
use crate::driver::{Card, Matmul, Memory};
use crate::ops::experts::Routes;
use crate::ops::linear::Multiplication;
use crate::ops::weights::Matrix;
use crate::tensor::{Tensor, WIDTH_UNIT};
use crate::variants::{Epilogue, Product, Tile, Variant};

/// No sum of products of two such values overflows.
const LARGEST_EXPONENT: i32 = 40;
const MOST_COPIES: usize = 16;

pub struct ProductBench {
    product: Product,
    /// Extreme values in a number of rows that fills no tile, and then usual values in all of them.
    inputs: [Inputs; 2],
    /// What `out` holds before each run. Both have spare columns, where a stray write shows.
    blank: Tensor,
    out: Tensor,
    /// The plain tile's, for each of `inputs`.
    expected: Vec<Sums>,
}

struct Inputs {
    x: Tensor,
    /// Copies of one matrix: together too large for the L2 cache, as a model's layers are.
    weights: Vec<Matrix>,
    routes: Option<Routes>,
}

#[derive(Clone, Copy, PartialEq)]
struct Sums {
    of_results: u64,
    of_all: u64,
}

/// The plain one first.
pub fn tiles(card: &Card, product: Product) -> impl Iterator<Item = Tile> {
    let rows = product.experts.map_or(product.rows, |experts| experts.tile_rows(product.rows));
    [Tile::PLAIN]
        .into_iter()
        .chain(Tile::all(card, product.encoding, product.has_fp8_inputs).filter(move |tile| tile.suits(rows)))
}

impl ProductBench {
    pub fn new(cuda: &Cuda, instruments: &Instruments, product: Product) -> Result<Self> {
        let usage = if matches!(product.epilogue, Epilogue::Gated | Epilogue::SquaredRelu | Epilogue::Round) {
            Use::Operand
        } else {
            Use::Exact
        };
        let rows = product.rows * product.experts.map_or(1, |experts| experts.chosen);
        let out = || Tensor::new(cuda.pages.device(), rows, out_columns(product) + WIDTH_UNIT, usage);
        let ragged = (product.rows * 5 / 8) | 1;
        let inputs = [
            Inputs::new(cuda, instruments, product, ragged, Noise::Extreme(LARGEST_EXPONENT))?,
            Inputs::new(cuda, instruments, product, product.rows, Noise::Usual)?,
        ];
        let mut bench = Self { product, inputs, blank: out()?, out: out()?, expected: Vec::new() };
        instruments.fill_tensor(cuda, &bench.blank, Noise::Extreme(0), 0);
        for inputs in &bench.inputs {
            bench.expected.push(bench.run(cuda, instruments, inputs, Variant::Tile(Tile::PLAIN))?.0);
        }
        Ok(bench)
    }

    fn multiplication<'a>(&'a self, inputs: &'a Inputs, copy: usize) -> Multiplication<'a> {
        let output = match self.product.epilogue {
            Epilogue::Store | Epilogue::Round => Output::Store(0),
            Epilogue::Add => Output::Add(0),
            Epilogue::Gated => Output::Gated { column: 0, gating: Gating::SILU },
            Epilogue::SquaredRelu => Output::SquaredRelu(0),
            Epilogue::Capped => Output::Capped { column: 0, limit: 30.0 },
        };
        let grouping = inputs.routes.as_ref().map(|routes| routes.groups.grouping(expert_rows(self.product)));
        Multiplication {
            x: &inputs.x,
            weights: &inputs.weights[copy % inputs.weights.len()],
            grouping,
            output,
            out: &self.out,
        }
    }

    fn run(&self, cuda: &Cuda, instruments: &Instruments, inputs: &Inputs, variant: Variant) -> Result<(Sums, f64)> {
        let Self { blank, out, .. } = self;
        cuda.recorder.copy(blank.rows_from(0, 0).copy_to(out.rows_from(0, 0), out.row_bytes()), out.max_rows);
        let seconds =
            instruments.time(cuda, 1, |_| self.multiplication(inputs, 0).record_as(&cuda.recorder, variant))?;
        let rows = inputs.routes.as_ref().map_or(inputs.x.rows, |routes| routes.groups.rows);
        let of_results = instruments.checksum(cuda, out, rows, out_columns(self.product))?;
        Ok((Sums { of_results, of_all: instruments.checksum(cuda, out, out.max_rows, out.columns)? }, seconds))
    }
}

impl Bench for ProductBench {
    fn variants(&self, cuda: &Cuda) -> Vec<Variant> {
        tiles(&cuda.recorder.kernels.card, self.product).map(Variant::Tile).collect()
    }

    fn matmul(&self) -> Option<Matmul> {
        let Product { encoding, is_affine, parts, experts, epilogue, .. } = self.product;
        let is_sum = !is_affine && matches!(epilogue, Epilogue::Store | Epilogue::Add | Epilogue::Round);
        let is_plain = encoding == Encoding::Bf16 && parts == 1 && experts.is_none() && is_sum;
        is_plain.then(|| self.multiplication(&self.inputs[1], 0).matmul())
    }

    fn measure(&mut self, cuda: &mut Cuda, instruments: &Instruments, variant: Variant) -> Result<Option<Measured>> {
        let mut once_s = 0.0;
        for (inputs, expected) in self.inputs.iter().zip(&self.expected) {
            let (sums, seconds) = self.run(cuda, instruments, inputs, variant)?;
            // The library fills every row of its class, and leaves the end of a last panel alone.
            let is_library = matches!(variant, Variant::CublasLt(_));
            if sums.of_results != expected.of_results || !is_library && sums != *expected {
                return Ok(None);
            }
            once_s = seconds;
        }
        let record = |repeat| self.multiplication(&self.inputs[1], repeat + 1).record_as(&cuda.recorder, variant);
        let seconds = instruments.refine(cuda, once_s, record)?;
        let Product { outputs, inputs, parts, experts, rows, .. } = self.product;
        let flops = 2 * rows * experts.map_or(1, |experts| experts.chosen) * parts * outputs * inputs;
        Ok(Some(Measured { seconds, bytes: bytes_read(self.product, &self.inputs[1].weights[0]), flops: flops as f64 }))
    }
}

impl Inputs {
    fn new(cuda: &Cuda, instruments: &Instruments, product: Product, rows: usize, noise: Noise) -> Result<Self> {
        let device = cuda.pages.device();
        let no_padding = cuda.tables.no_padding();
        let Product { encoding, outputs, inputs, parts, experts, .. } = product;
        let per_token =
            experts.filter(|_| expert_rows(product) == ExpertRows::Grouped).map_or(1, |experts| experts.chosen);
        let mut x = Tensor::new(device, product.rows * per_token, parts * inputs, Use::Operand)?;
        x.set_rows(rows * per_token, no_padding);
        instruments.fill_tensor(cuda, &x, noise, 1);

        let matrix =
            || Matrix::new(device, outputs * parts * experts.map_or(1, |experts| experts.count), inputs, encoding);
        let mut weights = vec![matrix()?];
        let copies = 2.0 * cuda.recorder.kernels.card.l2_bytes as f64 / bytes_read(product, &weights[0]);
        while noise == Noise::Usual && (weights.len() as f64) < copies && weights.len() < MOST_COPIES {
            weights.push(matrix()?);
        }
        // A packed matrix lies panel by panel.
        let row_bytes = inputs * encoding.bits() / 8 * if encoding.is_packed() { COLUMN_UNIT / 2 } else { 1 };
        for matrix in &mut weights {
            matrix.has_fp8_inputs = product.has_fp8_inputs;
            instruments.fill(cuda, &matrix.memory, (Some(encoding), row_bytes), noise, 2);
            if product.is_affine {
                let affine = Memory::array::<[f32; 2]>(device, matrix.outputs.next_multiple_of(COLUMN_UNIT), "tuning")?;
                instruments.fill(cuda, matrix.affine.insert(affine), (None, row_bytes), Noise::Usual, 4);
            }
        }

        let Some(experts) = experts else { return Ok(Self { x, weights, routes: None }) };
        let mut scores = Tensor::new(device, product.rows, experts.count, Use::Exact)?;
        let counts =
            ExpertCounts { routed: experts.count, chosen: experts.chosen, has_shared: false, whole_width: None };
        let mut routes = Routes::new(device, product.rows, counts)?;
        scores.set_rows(rows, no_padding);
        instruments.fill_tensor(cuda, &scores, noise, 3);
        routes.choose(&cuda.recorder, &scores, &Routing::Softmax { weights_sum_to_one: true }, &cuda.tables);
        instruments.run(cuda)?;
        cuda.queue.finish().map(|()| Self { x, weights, routes: Some(routes) })
    }
}

/// Of the weights, if the tokens choose their experts evenly.
fn bytes_read(product: Product, weights: &Matrix) -> f64 {
    let unread = product.experts.map_or(0.0, |it| (1.0 - it.chosen as f64 / it.count as f64).powi(product.rows as i32));
    weights.memory.bytes as f64 * (1.0 - unread)
}

fn out_columns(product: Product) -> usize {
    product.parts * product.outputs / if product.epilogue == Epilogue::Gated { 2 } else { 1 }
}

fn expert_rows(product: Product) -> ExpertRows {
    if matches!(product.epilogue, Epilogue::Gated | Epilogue::SquaredRelu) {
        ExpertRows::Tokens
    } else {
        ExpertRows::Grouped
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_of_llama_8bs_products_has_a_tile_that_fills_an_h100_at_every_size() {
        let card = Card { architecture: 90, multiprocessors: 132, shared_bytes: 227 << 10, ..Card::default() };
        for (outputs, inputs) in [(6144, 4096), (4096, 4096), (28_672, 4096), (4096, 14_336), (128_256, 4096)] {
            for (encoding, rows) in
                Encoding::STORED.into_iter().flat_map(|it| (3..=13).map(move |power| (it, 1 << power)))
            {
                let product = Product {
                    encoding,
                    is_affine: false,
                    has_fp8_inputs: false,
                    outputs,
                    inputs,
                    parts: 1,
                    epilogue: Epilogue::Store,
                    experts: None,
                    rows,
                };
                let blocks = |tile: Tile| rows.div_ceil(tile.rows()) * outputs.div_ceil(tile.features());
                let most = tiles(&card, product).skip(1).map(blocks).max().unwrap_or(0);
                assert!(100 * most >= 95 * card.multiprocessors, "{product:?} has at most {most} blocks");
            }
        }
    }
}
