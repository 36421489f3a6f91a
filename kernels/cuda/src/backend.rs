//! The operations, on one rank's card and pages. They are only recorded: `executor` runs them.

use std::cell::RefCell;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use bulkhead_ops::{
    Aborted, Adjustment, Backend, CacheShape, Choice, CompressedAttention, Compressor, Connection, Context, Embeddings,
    EncoderLayers, Encoding, Entries, ExpertRows, HeadNorm, Heads, HyperConnections, LayerNorm, Output, ReadRows,
    Rotation, Routing, Use,
};

use crate::driver::{Memory, Pointer};
use crate::kernels::Kernels;
use crate::kernels::arguments::{CopyRows, Rotary};
use crate::ops::attention::{Layer, Prepared};
use crate::ops::compressed::{Attended, Compressed, Selection};
use crate::ops::experts::Routes;
use crate::ops::gather::{Gatherer, Peers};
use crate::ops::linear::{self, Multiplication};
use crate::ops::sample::Sampler;
use crate::ops::weights::{Loader, Matrix};
use crate::ops::{encoder, streams};
use crate::pages::DevicePages;
use crate::queue::Queue;
use crate::recorder::Recorder;
use crate::step::{InFlight, Step, StepTables};
use crate::tensor::Tensor;
use crate::variants::{Choices, Experts};

/// Beyond these, a block's queries and two tiles of keys do not fit in every card's shared memory.
pub fn max_head_size(cache: CacheShape) -> usize {
    if cache.state_pages > 0 { 512 } else { 576 }
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub rank: usize,
    pub ranks: usize,
    pub peers: Peers,
    /// This rank's, if the model has plain attention.
    pub heads: Option<Heads>,
    /// In a step.
    pub max_rows: usize,
    pub max_context: usize,
    /// Otherwise none is captured, whatever the choices say.
    pub graphs: bool,
    /// It grows with each step that ends.
    pub progress: Arc<AtomicU64>,
}

pub struct Cuda {
    /// First, so that a collective is aborted before any memory is freed.
    pub(crate) queue: Queue,
    pub(crate) recorder: Recorder,
    pub(crate) settings: Settings,
    pub(crate) pages: Arc<DevicePages>,
    pub(crate) tables: StepTables,
    pub(crate) in_flight: InFlight,
    pub(crate) loader: RefCell<Loader>,
    pub(crate) sampler: RefCell<Option<Sampler>>,
    gatherer: Gatherer,
}

impl Settings {
    pub fn alone(heads: Option<Heads>, max_rows: usize, max_context: usize) -> Self {
        Self {
            rank: 0,
            ranks: 1,
            peers: Peers::Nccl,
            heads,
            max_rows,
            max_context,
            graphs: false,
            progress: Arc::default(),
        }
    }
}

impl Cuda {
    pub fn new(
        kernels: &Kernels,
        pages: Arc<DevicePages>,
        settings: Settings,
        choices: Choices,
    ) -> crate::Result<Self> {
        let device = kernels.device;
        Ok(Self {
            queue: Queue::new(device)?,
            recorder: Recorder::new(kernels.clone(), choices),
            tables: StepTables::new(&pages, settings.heads.clone(), settings.max_rows)?,
            in_flight: InFlight::new(device, settings.max_rows)?,
            loader: RefCell::new(Loader::new(device)?),
            sampler: RefCell::new(None),
            gatherer: Gatherer::new(device, settings.rank, settings.ranks, settings.peers)?,
            settings,
            pages,
        })
    }

    pub(crate) fn layer<'a>(&'a self, heads: &'a Heads, index: usize) -> Layer<'a> {
        Layer { recorder: &self.recorder, pages: &self.pages, tables: &self.tables, heads, index }
    }

    fn compressed(&self) -> Compressed<'_> {
        Compressed { recorder: &self.recorder, pages: &self.pages, tables: &self.tables }
    }
}

impl Backend for Cuda {
    type Tensor = Tensor;
    type Matrix = Matrix;
    type Vector = Memory;
    type Step = Step;
    type Prepared = Prepared;
    type Routes = Routes;
    const SAMPLE_ROWS: usize = 256;

    fn load_matrix(&self, outputs: usize, inputs: usize, encoding: Encoding, read: ReadRows) -> io::Result<Matrix> {
        self.loader.borrow_mut().matrix(&self.recorder.kernels, outputs, inputs, encoding, read)
    }

    fn load_vector(&self, values: Vec<f32>) -> io::Result<Memory> {
        Ok(self.loader.borrow().array(self.pages.device(), &values)?)
    }

    fn tensor(&self, rows_per_token: usize, columns: usize, usage: Use) -> io::Result<Tensor> {
        let device = self.pages.device();
        let mut rows = self.settings.max_rows;
        if usage == Use::Logits {
            rows = rows.min(Self::SAMPLE_ROWS);
            self.sampler.replace(Some(Sampler::new(device, rows, columns)?));
        }
        Ok(Tensor::new(device, rows * rows_per_token, columns, usage)?)
    }

    fn routes(&self, count: usize, chosen: usize) -> io::Result<Routes> {
        Ok(Routes::new(self.pages.device(), self.settings.max_rows, Experts { count, chosen })?)
    }

    fn prepare(&self, step: &Step, rotation: &Rotation<Memory>) -> Prepared {
        Prepared { step: *step, rotary: Rotary::new(rotation) }
    }

    fn embed(&self, table: &Matrix, shares: &[Range<usize>], step: &Step, out: &mut Tensor) -> Result<(), Aborted> {
        assert!(out.usage == Use::Exact && out.columns == table.inputs && table.bits == 16, "they do not fit");
        out.set_rows(step.rows, self.tables.live_rows());
        self.gatherer.embed(&self.recorder, table, shares, self.tables.rows(), out);
        Ok(())
    }

    fn rms_norm(&self, x: &Tensor, weight: &Memory, epsilon: f32, out: &mut Tensor) {
        linear::rms_norm(&self.recorder, x, weight, epsilon, out);
    }

    fn linear(&self, x: &Tensor, weights: &Matrix, output: Output, out: &mut Tensor) {
        out.take_rows_of(x);
        Multiplication { x, weights, grouping: None, output, out }.record(&self.recorder);
    }

    fn route(&self, scores: &Tensor, routing: Routing<Self>, routes: &mut Routes) {
        let recorder = &self.recorder;
        let rows = self.tables.rows();
        match routing {
            Routing::Softmax { weights_sum_to_one } => routes.by_softmax(recorder, scores, weights_sum_to_one),
            Routing::Softplus { choice: Choice::Biased(biases), total } => {
                routes.by_softplus(recorder, scores, biases.pointer(), (Pointer::NULL, rows), total);
            }
            Routing::Softplus { choice: Choice::ByToken { table, .. }, total } => {
                routes.by_softplus(recorder, scores, Pointer::NULL, (table.pointer(), rows), total);
            }
        }
    }

    fn linear_by_expert(
        &self,
        (x, rows): (&Tensor, ExpertRows),
        weights: &Matrix,
        routes: &Routes,
        output: Output,
        out: &mut Tensor,
    ) {
        out.set_rows(routes.grouped_rows(), self.tables.no_padding());
        // A rank may have no share of the experts, and then launches nothing that would wait for their tiles.
        if weights.outputs > 0 {
            Multiplication { x, weights, grouping: Some(routes.grouping(rows)), output, out }.record(&self.recorder);
        }
    }

    fn mix_experts(&self, results: &Tensor, routes: &Routes, first_column: usize, out: &mut Tensor) {
        routes.mix(&self.recorder, results, first_column, out);
    }

    fn rotate_and_cache(
        &self,
        qkv: &mut Tensor,
        heads: &Heads,
        adjustment: Option<&Adjustment<Memory>>,
        layer: usize,
        batch: &Prepared,
    ) {
        self.layer(heads, layer).rotate_and_cache(qkv, batch.rotary, adjustment);
    }

    fn attend(&self, qkv: &Tensor, heads: &Heads, layer: usize, batch: &Prepared, out: &mut Tensor) {
        self.layer(heads, layer).attend(&batch.step, qkv, out);
    }

    fn gather_columns(&self, x: &mut Tensor, shares: &[Range<usize>]) -> Result<(), Aborted> {
        self.gatherer.columns(&self.recorder, x, shares);
        Ok(())
    }

    fn select_wanted(&self, x: &Tensor, step: &Step, out: &mut Tensor) {
        assert_eq!(x.row_bytes(), out.row_bytes(), "rows are copied as they are");
        out.set_rows(step.wanted, self.tables.live_wanted());
        let copy = x.rows_from(0, 0).listed(self.tables.wanted()).copy_to(out.rows_from(0, 0), x.row_bytes());
        self.recorder.copy(CopyRows { live_rows: out.live_rows, ..copy }, out.rows);
    }

    fn slice_rows(&self, x: &Tensor, rows: Range<usize>, out: &mut Tensor) {
        assert_eq!(x.row_bytes(), out.row_bytes(), "rows are copied as they are");
        out.set_rows(rows.len(), self.tables.no_padding());
        self.recorder.copy(x.rows_from(rows.start, 0).copy_to(out.rows_from(0, 0), x.row_bytes()), out.rows);
    }
}

impl EncoderLayers for Cuda {
    fn add_embeddings(&self, tables: &Embeddings<Memory>, step: &Step, out: &mut Tensor) {
        out.set_rows(step.rows, self.tables.live_rows());
        encoder::add_embeddings(&self.recorder, &self.tables, tables, out);
    }

    fn layer_norm(&self, x: &mut Tensor, norm: &LayerNorm<Memory>, out: &mut Tensor) {
        encoder::layer_norm(&self.recorder, x, norm, out);
    }

    fn gelu(&self, x: &Tensor, bias: &Memory, out: &mut Tensor) {
        encoder::gelu(&self.recorder, x, bias, out);
    }
}

impl HyperConnections for Cuda {
    fn read_streams(&self, streams: &Tensor, connection: &Connection<Memory>, gates: &mut Tensor, out: &mut Tensor) {
        streams::read(&self.recorder, streams, connection, gates, out);
    }

    fn write_streams(&self, x: &Tensor, gates: Option<&Tensor>, streams: &mut Tensor) {
        streams::write(&self.recorder, x, gates, streams);
    }
}

impl CompressedAttention for Cuda {
    type Located = Step;
    type Selection = Selection;

    fn selection(&self, most: usize) -> io::Result<Selection> {
        Ok(Selection::new(self.pages.device(), self.settings.max_rows, most)?)
    }

    fn locate(&self, step: &Step) -> Step {
        *step
    }

    fn rotate_heads(
        &self,
        x: &Tensor,
        heads: (usize, HeadNorm<Memory>),
        rotation: &Rotation<Memory>,
        _: &Step,
        out: &mut Tensor,
    ) {
        self.compressed().rotate_heads(x, heads, rotation, out);
    }

    fn compress(&self, candidates: &Tensor, compressor: &Compressor<Memory>, rotation: &Rotation<Memory>, _: &Step) {
        self.compressed().compress(candidates, compressor, rotation);
    }

    fn select_entries(
        &self,
        queries: &Tensor,
        weights: &Tensor,
        keys: Entries,
        step: &Step,
        selection: &mut Selection,
    ) {
        self.compressed().select(step, queries, weights, keys, selection);
    }

    fn attend_compressed(
        &self,
        queries: &Tensor,
        context: Context<Self>,
        rotation: &Rotation<Memory>,
        _: &Step,
        out: &mut Tensor,
    ) {
        let Context { latest, window, entries, selection, sinks } = context;
        self.compressed().attend(queries, Attended { latest, window, entries, selection, sinks }, rotation, out);
    }
}
