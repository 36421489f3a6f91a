//! The operations, on one rank's card and pages. They are only recorded: `executor` runs them.

use std::cell::{OnceCell, RefCell};
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use bulkhead_ops::{
    Aborted, Affine, AttentionLayer, Backend, CompressedAttention, Compressor, Connection, Context, Embeddings,
    EncoderLayers, Encoding, ExpertCounts, ExpertRows, GatedResults, Gelu, HeadPreparation, Heads, HyperConnections,
    Latent, LayerNorm, NgramHashes, NgramLookup, NgramMemory, Output, Passage, Place, PostNorm, Precision, ReadRows,
    Recurrence, RecurrentLayers, RecurrentScratch, Rotation, Routing, Scoring, Shortlist, Use,
};

use crate::driver::{Memory, Pointer};
use crate::kernels::arguments::{AddFeatures, CopyRows, Rotary};
use crate::kernels::{File, Kernels};
use crate::ops::attention::{Layer, Prepared};
use crate::ops::compressed::{Attended, Compressed, Selection};
use crate::ops::exchange::Exchanger;
use crate::ops::experts::Routes;
use crate::ops::gather::{Gatherer, Peers};
use crate::ops::linear::Multiplication;
use crate::ops::ngrams::NgramTable;
use crate::ops::sample::Sampler;
use crate::ops::weights::{Loader, Matrix};
use crate::ops::whole_experts::{FEW_ROWS, Requests, Traffic};
use crate::ops::{encoder, ngrams, norm, recurrence, streams};
use crate::pages::DevicePages;
use crate::queue::Queue;
use crate::recorder::Recorder;
use crate::step::{InFlight, Step, StepTables};
use crate::tensor::Tensor;
use crate::variants::{Choices, StepSize};

/// Beyond this, a block's queries and two tiles of keys do not fit in every card's shared memory.
pub const MAX_HEAD_SIZE: usize = 576;
/// Beyond this, a recurrent layer's state does not fit in registers.
pub const MAX_RECURRENT_KEY_SIZE: usize = 256;

#[derive(Clone, Debug)]
pub struct Settings {
    pub place: Place,
    pub peers: Peers,
    /// Each kind that this rank has for plain attention.
    pub heads: Vec<Heads>,
    /// In a step.
    pub max_rows: usize,
    pub max_context: usize,
    /// What an image adds to a row, over all the levels.
    pub feature_values: usize,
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
    /// The step's [`bulkhead_ops::Batch::features`], one after another.
    pub(crate) features: Memory,
    pub(crate) gatherer: Gatherer,
    /// For a model with whole experts, once that is loaded.
    pub(crate) exchanger: OnceCell<Exchanger>,
    pub(crate) adapter_scratch: OnceCell<AdapterScratch>,
}

/// It is made with the first adapter.
pub(crate) struct AdapterScratch {
    /// Each row's adapter, and then each wanted row's.
    pub addresses: Memory,
    pub hidden: Memory,
}

impl Settings {
    pub fn alone(heads: Vec<Heads>, max_rows: usize, max_context: usize) -> Self {
        Self {
            place: Place::ALONE,
            peers: Peers::Nccl,
            heads,
            max_rows,
            max_context,
            feature_values: 0,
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
            recorder: Recorder::new(kernels.clone(), choices, pages.shape().precision == Precision::Fp8),
            tables: StepTables::new(&pages, settings.heads.clone(), settings.max_rows)?,
            in_flight: InFlight::new(device, settings.max_rows)?,
            loader: RefCell::new(Loader::new(device)?),
            sampler: RefCell::new(None),
            features: Memory::array::<f32>(device, settings.max_rows * settings.feature_values, "images")?,
            gatherer: Gatherer::new(device, settings.place, settings.peers)?,
            exchanger: OnceCell::new(),
            adapter_scratch: OnceCell::new(),
            settings,
            pages,
        })
    }

    /// Before any are loaded.
    pub fn with_weights_in(self, store: Option<crate::WeightStore>) -> Self {
        self.loader.borrow_mut().store = store;
        self
    }

    pub(crate) fn layer<'a>(&'a self, own: &'a AttentionLayer<Memory>) -> Layer<'a> {
        Layer { recorder: &self.recorder, pages: &self.pages, tables: &self.tables, own }
    }

    /// A rank that is tuned alone makes every sample.
    pub(crate) fn among_samplers(&self) -> Place {
        if self.settings.peers == Peers::Emulated { Place::ALONE } else { self.settings.place }
    }

    fn exchanger(&self) -> &Exchanger {
        self.exchanger.get().expect("it was made with the routes")
    }

    pub(crate) fn compressed(&self) -> Compressed<'_> {
        Compressed { recorder: &self.recorder, pages: &self.pages, tables: &self.tables }
    }
}

impl Backend for Cuda {
    type Tensor = Tensor;
    type Matrix = Matrix;
    type Vector = Memory;
    type Step = Step;
    type Prepared = Prepared;
    type Routes = (Routes, Option<Requests>);
    const SAMPLE_ROWS: usize = 256;
    const FEW_ROWS: usize = FEW_ROWS;

    fn load_matrix(&self, outputs: usize, inputs: usize, encoding: Encoding, read: ReadRows) -> io::Result<Matrix> {
        self.loader.borrow_mut().matrix(&self.recorder.kernels, outputs, inputs, encoding, read)
    }

    fn load_affine(&self, matrix: &mut Matrix, features: &[Affine]) -> io::Result<()> {
        matrix.affine = Some(self.loader.borrow().affine(self.pages.device(), features)?);
        Ok(())
    }

    fn take_fp8_inputs(&self, matrix: &mut Matrix) {
        matrix.has_fp8_inputs = true;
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
        let tensor = Tensor::new(device, rows * rows_per_token, columns, usage)?;
        (usage == Use::Logits).then(|| self.gatherer.make_room_for(device, &tensor)).transpose()?;
        Ok(tensor)
    }

    fn routes(&self, counts: ExpertCounts) -> io::Result<Self::Routes> {
        let (device, Settings { place, peers, max_rows, .. }) = (self.pages.device(), self.settings.clone());
        let Some(width) = counts.whole_width else { return Ok((Routes::new(device, max_rows, counts)?, None)) };
        let traffic = Traffic { place, chosen: counts.chosen, width };
        let exchanger =
            Exchanger::new(device, (place, peers), traffic.largest_slots(max_rows), self.queue.stop_word())?;
        assert!(self.exchanger.set(exchanger).is_ok(), "all of a model's layers have experts of one kind");
        let (routes, requests) =
            Requests::with_routes(device, (traffic, counts), max_rows, self.exchanger(), self.tables.no_padding())?;
        Ok((routes, Some(requests)))
    }

    fn prepare(&self, step: &Step, rotation: &Rotation<Memory>) -> Prepared {
        Prepared { step: *step, rotary: Rotary::new(rotation) }
    }

    fn embed(
        &self,
        table: (&Matrix, f32),
        shares: &[Range<usize>],
        step: &Step,
        out: &mut Tensor,
    ) -> Result<(), Aborted> {
        assert!(
            out.usage == Use::Exact && out.columns == table.0.inputs && table.0.encoding == Encoding::Bf16,
            "they do not fit"
        );
        out.set_rows(step.rows, self.tables.live_rows());
        self.gatherer.embed(&self.recorder, table, shares, self.tables.rows(), out);
        Ok(())
    }

    fn add_features(&self, step: &Step, level: usize, is_only_wanted: bool, sum: &mut Tensor) {
        let (levels, values) = step.features;
        if level < levels {
            let arguments = AddFeatures {
                features: Pointer::at(self.features.pointer::<f32>().add(level * values).address()),
                feature_rows: (values / sum.columns) as i32,
                wanted: if is_only_wanted { self.tables.wanted() } else { Pointer::NULL },
                live_rows: sum.live_rows,
                quads: sum.stride::<[f32; 4]>(),
                sum: sum.start(),
            };
            self.recorder.launch(&File::Rows.unit(), [sum.rows, 1, 1], arguments);
        }
    }

    fn rms_norm(&self, x: &Tensor, weight: &Memory, epsilon: f32, out: &mut Tensor) {
        norm::rms_norm(&self.recorder, x, weight, epsilon, out);
    }

    fn post_norm(&self, x: &Tensor, norm: &PostNorm<Memory>, sum: &mut Tensor, next: Option<(&Memory, &mut Tensor)>) {
        norm::post_norm(&self.recorder, x, norm, sum, next);
    }

    fn linear(&self, x: &Tensor, weights: &Matrix, output: Output, out: &mut Tensor) {
        out.take_rows_of(x);
        Multiplication { x, weights, grouping: None, output, out }.record(&self.recorder);
    }

    fn side_by_side(&self, like: &Tensor, operations: impl FnOnce()) {
        match StepSize::of(like.rows) {
            StepSize::Small => self.recorder.side_by_side(like.rows, operations),
            _ => operations(),
        }
    }

    fn route(&self, scores: &Tensor, routing: &Routing<Memory>, step: &Step, (routes, requests): &mut Self::Routes) {
        routes.choose(&self.recorder, scores, routing, &self.tables);
        requests.iter_mut().for_each(|requests| requests.capacity = step.capacity);
    }

    fn send_to_experts(&self, x: &Tensor, (routes, requests): &mut Self::Routes) -> Result<(), Aborted> {
        requests.iter_mut().for_each(|requests| requests.send(&self.recorder, self.exchanger(), x, routes));
        Ok(())
    }

    fn return_from_experts(
        &self,
        results: &Tensor,
        (_, requests): &mut Self::Routes,
        shares: &[Range<usize>],
        out: &mut Tensor,
    ) -> Result<(), Aborted> {
        let means = (&self.recorder, self.exchanger(), &self.gatherer);
        requests.iter().for_each(|requests| requests.bring_back(means, results, shares, out));
        Ok(())
    }

    fn linear_by_expert(
        &self,
        (x, rows): (&Tensor, ExpertRows),
        weights: &Matrix,
        (Routes { groups, .. }, requests): &Self::Routes,
        output: Output,
        out: &mut Tensor,
    ) {
        let arrived = requests.as_ref().and_then(|requests| requests.arrived.as_ref());
        let x = arrived.filter(|_| rows == ExpertRows::Tokens).unwrap_or(x);
        out.set_rows(groups.rows, self.tables.no_padding());
        // A rank may have no share of the experts, and then launches nothing that would wait for their tiles.
        if weights.outputs > 0 {
            Multiplication { x, weights, grouping: Some(groups.grouping(rows)), output, out }.record(&self.recorder);
        }
    }

    fn mix_experts(
        &self,
        results: &Tensor,
        (routes, _): &Self::Routes,
        shared: Option<GatedResults<Tensor>>,
        output: Output,
        out: &mut Tensor,
    ) {
        routes.mix(&self.recorder, results, shared, output, out);
    }

    fn rotate_and_cache(&self, qkv: &mut Tensor, layer: &AttentionLayer<Memory>, batch: &Prepared) {
        self.layer(layer).rotate_and_cache(qkv, batch.rotary);
    }

    fn attend(&self, qkv: &Tensor, layer: &AttentionLayer<Memory>, batch: &Prepared, out: &mut Tensor) {
        self.layer(layer).attend(&batch.step, qkv, out);
        self.layer(layer).keep_window(&batch.step);
    }

    fn gather_columns(&self, x: &mut Tensor, shares: &[Range<usize>]) -> Result<(), Aborted> {
        self.gatherer.columns(&self.recorder, x, shares);
        Ok(())
    }

    fn gather_both(&self, both: [(&mut Tensor, &[Range<usize>]); 2]) -> Result<(), Aborted> {
        self.gatherer.both(&self.recorder, both.map(|(x, shares)| (&*x, shares)));
        Ok(())
    }

    fn gather_logits(&self, x: &mut Tensor, shares: &[Range<usize>]) -> Result<(), Aborted> {
        let place = self.among_samplers();
        match place.samples_each(x.rows) {
            Some(each) => self.gatherer.logits(&self.recorder, x, shares, [each, place.own_samples(x.rows).len()]),
            None => self.gatherer.columns(&self.recorder, x, shares),
        }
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
    fn tensor_of(&self, rows: usize, columns: usize, usage: Use) -> io::Result<Tensor> {
        Ok(Tensor::new(self.pages.device(), rows, columns, usage)?)
    }

    fn add_embeddings(&self, tables: &Embeddings<Memory>, step: &Step, out: &mut Tensor) {
        out.set_rows(step.rows, self.tables.live_rows());
        encoder::add_embeddings(&self.recorder, &self.tables, tables, out);
    }

    fn layer_norm(&self, x: &mut Tensor, norm: &LayerNorm<Memory>, out: &mut Tensor) {
        encoder::layer_norm(&self.recorder, x, norm, out);
    }

    fn gelu(&self, x: &Tensor, kind: Gelu, out: &mut Tensor) {
        encoder::gelu(&self.recorder, x, kind == Gelu::Tanh, out);
    }
}

impl RecurrentLayers for Cuda {
    fn recur(
        &self,
        projected: &Tensor,
        own: &Recurrence<Memory>,
        step: &Step,
        scratch: RecurrentScratch<Tensor>,
        out: &mut Tensor,
    ) {
        recurrence::recur(&self.compressed(), projected, own, step, scratch, out);
    }
}

impl HyperConnections for Cuda {
    fn gate_streams(&self, streams: &Tensor, connection: &Connection<Memory>, gates: &mut Tensor) {
        streams::gate((&self.recorder, &self.tables), streams, connection, gates, None);
    }

    fn pass_streams(
        &self,
        streams: &mut Tensor,
        connection: &Connection<Memory>,
        gates: &mut Tensor,
        passage: Passage<Tensor, Memory>,
    ) {
        streams::gate((&self.recorder, &self.tables), streams, connection, gates, Some(passage));
    }

    fn read_streams(&self, streams: &Tensor, gates: Option<&Tensor>, out: &mut Tensor) {
        streams::read(&self.recorder, streams, gates, out);
    }

    fn write_streams(&self, x: &Tensor, gates: Option<&Tensor>, streams: &mut Tensor) {
        streams::write(&self.recorder, x, gates, streams);
    }
}

impl NgramMemory for Cuda {
    type NgramTable = NgramTable;

    fn load_ngram_table(&self, hashes: NgramHashes, read: ReadRows) -> io::Result<NgramTable> {
        NgramTable::load(&mut self.loader.borrow_mut(), self.pages.device(), hashes, read)
    }

    fn look_up_ngrams(&self, lookup: NgramLookup<NgramTable, Memory>, step: &Step, out: &mut Tensor) {
        out.set_rows(step.rows, self.tables.live_rows());
        ngrams::look_up(&self.compressed(), lookup, out);
    }

    fn add_recalled(&self, recalled: &Tensor, weights: &Memory, epsilon: f32, streams: &mut Tensor) {
        ngrams::add_recalled(&self.recorder, recalled, weights, epsilon, streams);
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

    fn view_columns(&self, x: &Tensor, columns: Range<usize>, out: &mut Tensor) {
        out.view_columns(x, columns.start);
    }

    fn rotate_heads(
        &self,
        x: &Tensor,
        heads: HeadPreparation<Memory>,
        rotation: &Rotation<Memory>,
        _: &Step,
        out: &mut Tensor,
    ) {
        self.compressed().rotate_heads(x, heads, rotation, out);
    }

    fn split_latents(
        &self,
        x: &Tensor,
        latents: &[Latent<Memory>],
        rotation: &Rotation<Memory>,
        _: &Step,
        out: &mut Tensor,
    ) {
        self.compressed().split_latents(x, latents, rotation, out);
    }

    fn compress(
        &self,
        candidates: &Tensor,
        compressor: &Compressor<Memory>,
        rotation: &Rotation<Memory>,
        _: &Step,
        unrotated: Option<&mut Tensor>,
    ) {
        self.compressed().compress(candidates, compressor, rotation, unrotated);
    }

    fn select_entries(
        &self,
        scoring: Scoring<Tensor>,
        shortlist: Shortlist<Selection>,
        step: &Step,
        selection: &mut Selection,
    ) {
        self.compressed().select(step, scoring, shortlist, selection);
    }

    fn attend_compressed(&self, queries: &Tensor, context: Context<Self>, step: &Step, out: &mut Tensor) {
        let Context { window, entries, selection, sinks, size, value_size, score_divisor, rotation } = context;
        let attended = Attended { window, entries, selection, sinks, size, value_size, score_divisor, rotation };
        self.compressed().attend(step, queries, attended, out);
    }
}
