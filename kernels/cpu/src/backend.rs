//! The operations, on one rank's cores, pages and communicator.

use std::cell::{Cell, RefCell};
use std::io;
use std::ops::Range;
use std::sync::{Arc, mpsc};

use bulkhead_ops::{
    Aborted, Affine, Alone, AttentionLayer, Backend, Batch, Collective, Encoding, ExpertCounts, ExpertRows,
    GatedResults, NO_TOKEN, Output, Place, PostNorm, ReadRows, Rotation, Routing, SLAB_INPUTS, SUBPAGE_TOKENS, Sampled,
    Use, round_to_fp8,
};

use crate::attention::{LayerCache, Prepared, subpage_words};
use crate::experts::Routes;
use crate::matrix::{Arena, Matrix};
use crate::tensor::Form;
use crate::{KvPages, Path, Pool, Tensor, attention, linear, norm};

pub struct Cpu {
    pub(crate) path: Path,
    pub(crate) pool: Pool,
    pub(crate) pages: Arc<KvPages>,
    /// For tests: it is sent the entries that each row of each layer selects.
    pub selections: Option<mpsc::Sender<Vec<u32>>>,
    weights: Arena,
    /// int8 weights are multiplied with activations that are quantized from f32.
    has_int8: Cell<bool>,
    /// See [`LayerCache::overflow`].
    overflow: Cell<Option<Tensor>>,
    pub(crate) place: Place,
    pub(crate) collective: RefCell<Box<dyn Collective>>,
    /// By the latest step.
    pub(crate) sampled: Vec<Sampled>,
}

impl Cpu {
    pub fn new(path: Path, pool: Pool, pages: Arc<KvPages>, place: Place) -> io::Result<Self> {
        if !path.is_available() {
            return Err(io::Error::other(format!("this processor cannot run the {path} kernels")));
        }
        let collective: RefCell<Box<dyn Collective>> = RefCell::new(Box::new(Alone));
        Ok(Self {
            path,
            pool,
            pages,
            selections: None,
            weights: Arena::default(),
            has_int8: Cell::new(false),
            overflow: Cell::new(None),
            place,
            collective,
            sampled: Vec::new(),
        })
    }

    /// Has an operand rounded as it is made, where its products would round it anyway.
    pub(crate) fn for_products<'a>(&self, out: &'a mut Tensor) -> &'a mut Tensor {
        let rounds = out.usage == Use::Operand && self.path.rounds_activations() && !self.has_int8.get();
        out.form = if rounds { Form::Bf16 } else { Form::F32 };
        out
    }

    fn multiply(&self, x: &Tensor, weights: &Matrix, groups: &[Range<usize>], output: Output, out: &mut Tensor) {
        let out = if matches!(output, Output::Add(_)) { out } else { self.for_products(out) };
        let rounded = weights.has_fp8_inputs.then(|| self.in_fp8(x));
        linear::linear(self.path, &self.pool, rounded.as_ref().unwrap_or(x), weights, groups, output, out);
    }

    /// No CPU is faster for it. It shows what a card would compute.
    fn in_fp8(&self, x: &Tensor) -> Tensor {
        let mut rounded = Tensor::new(x.columns(), Use::Operand);
        rounded.fill_rows(&self.pool, x.rows(), |row, out| {
            let out = &mut out.as_flattened_mut()[..x.columns()];
            out.copy_from_slice(&x.values(row, 0..x.columns()));
            out.chunks_mut(SLAB_INPUTS).for_each(round_to_fp8);
        });
        rounded
    }

    fn with_cache(
        &self,
        layer: &AttentionLayer<Vec<f32>>,
        prepared: &Prepared,
        rows: usize,
        work: impl FnOnce(LayerCache),
    ) {
        let heads = &layer.heads;
        let mut overflow = Tensor::reusing(self.overflow.take(), subpage_words(&self.pages, heads));
        overflow.set_rows(heads.window().map_or(0, |_| 1 + rows.div_ceil(SUBPAGE_TOKENS) * heads.kv().len()));
        work(LayerCache { pages: &self.pages, heads, region: layer.cache, prepared, overflow: overflow.split() });
        self.overflow.set(Some(overflow));
    }

    /// Completes `x`, in which `parts(r)` lists the rows, and the columns of each, that only rank `r` has.
    fn gather<I: Iterator<Item = (usize, Range<usize>)>>(
        &self,
        x: &mut Tensor,
        ranks: usize,
        parts: impl Fn(usize) -> I,
    ) -> Result<(), Aborted> {
        if ranks == 1 {
            return Ok(());
        }
        let mut mine = Vec::new();
        for (row, columns) in parts(self.place.rank) {
            mine.extend_from_slice(x.bytes(row, columns));
        }
        let bytes = |rank| parts(rank).map(|(_, columns)| columns.len() * x.form.value_bytes()).sum();
        let mut received: Vec<_> = (0..ranks).map(|rank| vec![0; bytes(rank)]).collect();
        self.collective.borrow_mut().all_gather(&mine, &mut received)?;
        for (rank, received) in received.iter().enumerate().filter(|(rank, _)| *rank != self.place.rank) {
            let mut rest = &received[..];
            parts(rank).for_each(|(row, columns)| x.take_bytes(row, columns, &mut rest));
        }
        Ok(())
    }
}

impl Backend for Cpu {
    type Tensor = Tensor;
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Step = Batch;
    type Prepared = Prepared;
    type Routes = Routes;
    const SAMPLE_ROWS: usize = 48;
    const FEW_ROWS: usize = 0;

    fn load_matrix(&self, outputs: usize, inputs: usize, encoding: Encoding, read: ReadRows) -> io::Result<Matrix> {
        self.has_int8.update(|has| has || encoding == Encoding::Int8);
        Matrix::load((self.path, &self.weights, &self.pool), outputs, inputs, encoding, read)
    }

    fn load_affine(&self, matrix: &mut Matrix, features: &[Affine]) -> io::Result<()> {
        matrix.set_affine(features);
        Ok(())
    }

    fn take_fp8_inputs(&self, matrix: &mut Matrix) {
        matrix.has_fp8_inputs = true;
    }

    fn load_vector(&self, values: Vec<f32>) -> io::Result<Vec<f32>> {
        Ok(values)
    }

    fn tensor(&self, _: usize, columns: usize, usage: Use) -> io::Result<Tensor> {
        Ok(Tensor::new(columns, usage))
    }

    fn routes(&self, counts: ExpertCounts) -> io::Result<Routes> {
        Ok(Routes::new(counts, self.place))
    }

    fn prepare(&self, batch: &Batch, rotation: &Rotation) -> Prepared {
        Prepared::new(batch, rotation)
    }

    fn embed(
        &self,
        (table, scale): (&Matrix, f32),
        shares: &[Range<usize>],
        batch: &Batch,
        out: &mut Tensor,
    ) -> Result<(), Aborted> {
        let tokens = &batch.tokens;
        out.set_rows(tokens.len());
        let columns = out.columns();
        let rows_of =
            |rank: usize| (0..tokens.len()).filter(move |&row| shares[rank].contains(&(tokens[row] as usize)));
        let own = self.place.tensor_parallel().rank;
        for row in rows_of(own) {
            table.read_row(self.path, tokens[row] as usize - shares[own].start, out.row_mut(row));
            out.row_mut(row).iter_mut().for_each(|value| *value *= scale);
        }
        (0..tokens.len()).filter(|row| tokens[*row] == NO_TOKEN).for_each(|row| out.row_mut(row).fill(0.0));
        self.gather(out, shares.len(), |rank| rows_of(rank).map(|row| (row, 0..columns)))
    }

    fn add_features(&self, batch: &Batch, level: usize, is_only_wanted: bool, sum: &mut Tensor) {
        let Some(features) = batch.features.get(level) else { return };
        let columns = sum.columns();
        for row in 0..sum.rows() {
            let own = features.iter().skip(columns * if is_only_wanted { batch.wanted[row] } else { row });
            sum.row_mut(row).iter_mut().zip(own).for_each(|(sum, feature)| *sum += feature);
        }
    }

    fn rms_norm(&self, x: &Tensor, weight: &Vec<f32>, epsilon: f32, out: &mut Tensor) {
        norm::rms_norm(self.path, &self.pool, x, weight, epsilon, self.for_products(out));
    }

    fn post_norm(
        &self,
        x: &Tensor,
        norm: &PostNorm<Vec<f32>>,
        sum: &mut Tensor,
        next: Option<(&Vec<f32>, &mut Tensor)>,
    ) {
        norm::post_norm(self.path, &self.pool, x, norm, sum);
        if let Some((weights, out)) = next {
            self.rms_norm(sum, weights, norm.epsilon, out);
        }
    }

    fn linear(&self, x: &Tensor, weights: &Matrix, output: Output, out: &mut Tensor) {
        self.multiply(x, weights, std::slice::from_ref(&(0..x.rows())), output, out);
    }

    fn route(&self, scores: &Tensor, routing: &Routing<Vec<f32>>, batch: &Batch, routes: &mut Routes) {
        routes.choose(self.path, &self.pool, scores, routing, &batch.tokens);
    }

    fn send_to_experts(&self, x: &Tensor, routes: &mut Routes) -> Result<(), Aborted> {
        routes.send(x, &mut **self.collective.borrow_mut())
    }

    fn return_from_experts(
        &self,
        results: &Tensor,
        routes: &mut Routes,
        shares: &[Range<usize>],
        out: &mut Tensor,
    ) -> Result<(), Aborted> {
        routes.bring_back(results, shares, out, &mut **self.collective.borrow_mut())
    }

    fn linear_by_expert(
        &self,
        (x, rows): (&Tensor, ExpertRows),
        weights: &Matrix,
        routes: &Routes,
        output: Output,
        out: &mut Tensor,
    ) {
        if rows == ExpertRows::Grouped {
            return self.multiply(x, weights, &routes.groups, output, out);
        }
        let grouped = &mut *routes.grouped.borrow_mut();
        let sources = &routes.sources;
        grouped.copy_rows(&self.pool, routes.arrived.as_ref().unwrap_or(x), sources.len(), |row| sources[row]);
        self.multiply(grouped, weights, &routes.groups, output, out);
    }

    fn mix_experts(
        &self,
        results: &Tensor,
        routes: &Routes,
        shared: Option<GatedResults<Tensor>>,
        output: Output,
        out: &mut Tensor,
    ) {
        routes.mix((self.path, &self.pool), results, shared, output, out);
    }

    fn rotate_and_cache(&self, qkv: &mut Tensor, layer: &AttentionLayer<Vec<f32>>, prepared: &Prepared) {
        self.with_cache(layer, prepared, qkv.rows(), |cache| {
            attention::rotate_and_cache(self.path, &self.pool, cache, layer, qkv)
        });
    }

    fn attend(&self, qkv: &Tensor, layer: &AttentionLayer<Vec<f32>>, prepared: &Prepared, out: &mut Tensor) {
        self.with_cache(layer, prepared, qkv.rows(), |cache| {
            attention::attend(self.path, &self.pool, cache, layer.sinks.as_deref(), qkv, self.for_products(out));
        });
    }

    fn gather_columns(&self, x: &mut Tensor, shares: &[Range<usize>]) -> Result<(), Aborted> {
        let rows = x.rows();
        self.gather(x, shares.len(), |rank| (0..rows).map(move |row| (row, shares[rank].clone())))
    }

    fn gather_logits(&self, x: &mut Tensor, shares: &[Range<usize>]) -> Result<(), Aborted> {
        let (place, rows) = (self.place, x.rows());
        if place.samples_each(rows).is_none() {
            return self.gather_columns(x, shares);
        }
        let for_rank = |rank| {
            let rows = Place { rank, ..place }.own_samples(rows);
            Vec::from_iter(rows.map(|row| x.bytes(row, shares[place.rank].clone()))).concat()
        };
        let mut parts = Vec::from_iter((0..place.ranks).map(for_rank));
        self.collective.borrow_mut().all_to_all(&mut parts)?;
        x.set_rows(place.own_samples(rows).len());
        for (part, share) in parts.iter().zip(shares) {
            let mut rest = &part[..];
            (0..x.rows()).for_each(|row| x.take_bytes(row, share.clone(), &mut rest));
        }
        Ok(())
    }

    fn select_wanted(&self, x: &Tensor, batch: &Batch, out: &mut Tensor) {
        out.copy_rows(&self.pool, x, batch.wanted.len(), |row| batch.wanted[row]);
    }

    fn slice_rows(&self, x: &Tensor, rows: Range<usize>, out: &mut Tensor) {
        out.copy_rows(&self.pool, x, rows.len(), |row| rows.start + row);
    }
}
