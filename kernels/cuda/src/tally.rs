//! Counts what a step of decoding asks of one card, with no card. A test holds it to the twin's trace.
//!
//! In such a step a tensor has its rows for each stream, and every span is short.

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::rc::Rc;

use bulkhead_ops::{
    Aborted, AdaptedRows, Adapters, Affine, AttentionLayer, Backend, CompressedAttention, Compressor, Connection,
    Context, DraftHeads, Embeddings, EncoderLayers, Encoding, ExpertCounts, ExpertRows, Fill, GatedResults, Gating,
    Gelu, Halt, HeadPreparation, HyperConnections, Latent, LayerNorm, LowRank, Model, NgramHashes, NgramLookup,
    NgramMemory, Output, Passage, Place, PostNorm, ReadRows, Recurrence, RecurrentLayers, RecurrentScratch, Rotation,
    Routing, Scoring, Shortlist, Use,
};

use crate::Cuda;
use crate::kernels::arguments::{RESULT_PLACES, Scored};
use crate::ops::experts::lists_at_once;
use crate::ops::gather::{batches, slot_for};
use crate::ops::whole_experts::Traffic;
use crate::tensor::element_bytes;
use crate::variants::StepSize;

const LAUNCHES_OF_A_PLAIN_SAMPLE: usize = 3;
/// The busiest of `n` ranks is about this many standard deviations above their mean, times `ln(n)`.
const IMBALANCE: f64 = 0.72;

#[derive(Clone, Copy, Debug, Default)]
pub struct StepCost {
    pub launches: usize,
    pub collectives: usize,
    /// That this rank receives, with their padding, if every expert is as likely to be chosen.
    pub link_bytes: usize,
    /// That its products read. With whole experts, it is the rank that the others wait for.
    pub weight_bytes: f64,
}

pub struct Tally {
    place: Place,
    /// Those that it gathers with.
    ranks: usize,
    /// Otherwise whole experts' rows go through NCCL.
    writes_to_peers: bool,
    /// This rank's, and its stage's.
    streams: Cell<usize>,
    all_streams: Cell<usize>,
    cost: Cell<StepCost>,
    /// While operations run side by side: the products, and the preparations of heads.
    waiting: Cell<Option<[usize; 2]>>,
}

pub struct Decoding(usize);

pub struct Matrix {
    bytes: f64,
    has_fp8_inputs: bool,
}

pub struct Tensor {
    rows_per_token: usize,
    columns: usize,
    usage: Use,
}

impl bulkhead_ops::Step for Decoding {
    fn wants_logits(&self) -> bool {
        true
    }

    fn rows(&self) -> usize {
        self.0
    }
}

impl Tally {
    pub fn new(place: Place, writes_to_peers: bool) -> Self {
        let (streams, all_streams, cost, waiting) = Default::default();
        Self { place, ranks: place.tensor_parallel().ranks, writes_to_peers, streams, all_streams, cost, waiting }
    }

    /// The streams fill a bucket on each rank. If it `samples`, they are sampled at once.
    pub fn step(&self, model: &mut dyn Model<Self>, all_streams: usize, samples: bool) -> StepCost {
        let streams = all_streams.div_ceil(self.place.senders());
        self.streams.set(streams);
        self.all_streams.set(all_streams);
        self.launch(1 + LAUNCHES_OF_A_PLAIN_SAMPLE * usize::from(samples));
        model
            .forward(self, &Decoding(streams))
            .and_then(|()| model.logits(self, 0..streams))
            .expect("no count is aborted");
        self.cost.take()
    }

    fn launch(&self, count: usize) {
        self.cost.update(|cost| StepCost { launches: cost.launches + count, ..cost });
    }

    fn launch_or_wait(&self, [products, preparations]: [usize; 2]) {
        match self.waiting.get() {
            Some(so_far) => self.waiting.set(Some([so_far[0] + products, so_far[1] + preparations])),
            None => self.launch(products.div_ceil(2) + preparations.min(1)),
        }
    }

    fn is_small(&self) -> bool {
        StepSize::of(self.streams.get()) == StepSize::Small
    }

    /// A rank may have no share of a matrix.
    fn multiply(&self, matrix: &Matrix, share: f64) {
        let bytes = matrix.bytes * share;
        if bytes > 0.0 {
            self.launch(usize::from(matrix.has_fp8_inputs));
            self.launch_or_wait([1, 0]);
        }
        self.cost.update(|cost| StepCost { weight_bytes: cost.weight_bytes + bytes, ..cost });
    }

    /// Each tensor is copied to its slot, and from the others'.
    fn exchange(&self, tensors: usize, slot_bytes: usize) {
        self.launch(2 * tensors);
        self.collective((self.ranks - 1) * slot_bytes);
    }

    fn collective(&self, bytes: usize) {
        self.cost.update(|cost| StepCost {
            collectives: cost.collectives + 1,
            link_bytes: cost.link_bytes + bytes,
            ..cost
        });
    }

    /// From each peer comes a whole slot, or only what it has written.
    fn deliver(&self, slot_bytes: usize, written_bytes: f64) {
        self.launch(1 + usize::from(self.writes_to_peers));
        let each = if self.writes_to_peers { written_bytes } else { slot_bytes as f64 };
        self.collective(((self.place.ranks - 1) as f64 * each) as usize);
    }

    /// A rank's mean, in a step.
    fn own_streams(&self) -> f64 {
        self.all_streams.get() as f64 / self.place.senders() as f64
    }

    /// Its rows, and the bytes of each in a slot.
    fn in_a_slot(&self, x: &Tensor, shares: &[Range<usize>]) -> (usize, usize) {
        let widest = shares.iter().map(Range::len).max().unwrap_or(0);
        let row_bytes = (widest * element_bytes(x.usage)).next_multiple_of(crate::kernels::QUAD_BYTES);
        (self.streams.get() * x.rows_per_token, row_bytes)
    }
}

/// Operations that are only counted, each as its launches.
macro_rules! counted {
    ($($name:ident($($argument:ty),*) = $launches:literal;)*) => {$(
        fn $name(&self, $(_: $argument),*) {
            self.launch($launches);
        }
    )*};
}

impl Backend for Tally {
    type Tensor = Tensor;
    type Matrix = Matrix;
    type Vector = ();
    type Step = Decoding;
    type Prepared = ();
    type Routes = ExpertCounts;
    const SAMPLE_ROWS: usize = Cuda::SAMPLE_ROWS;
    const FEW_ROWS: usize = Cuda::FEW_ROWS;

    counted! {
        add_features(&Decoding, usize, bool, &mut Tensor) = 0;
        prepare(&Decoding, &Rotation<()>) = 0;
        rms_norm(&Tensor, &(), f32, &mut Tensor) = 1;
        post_norm(&Tensor, &PostNorm<()>, &mut Tensor, Option<(&(), &mut Tensor)>) = 1;
        mix_experts(&Tensor, &ExpertCounts, Option<GatedResults<Tensor>>, Output, &mut Tensor) = 1;
        rotate_and_cache(&mut Tensor, &AttentionLayer<()>, &()) = 1;
        attend(&Tensor, &AttentionLayer<()>, &(), &mut Tensor) = 1;
        select_wanted(&Tensor, &Decoding, &mut Tensor) = 1;
        slice_rows(&Tensor, Range<usize>, &mut Tensor) = 1;
    }

    fn load_matrix(&self, outputs: usize, inputs: usize, encoding: Encoding, _: ReadRows) -> io::Result<Matrix> {
        Ok(Matrix { bytes: encoding.bytes((outputs * inputs) as u64) as f64, has_fp8_inputs: false })
    }

    fn take_fp8_inputs(&self, matrix: &mut Matrix) {
        matrix.has_fp8_inputs = true;
    }

    fn load_affine(&self, _: &mut Matrix, _: &[Affine]) -> io::Result<()> {
        Ok(())
    }

    fn load_vector(&self, _: Vec<f32>) -> io::Result<()> {
        Ok(())
    }

    fn tensor(&self, rows_per_token: usize, columns: usize, usage: Use) -> io::Result<Tensor> {
        Ok(Tensor { rows_per_token, columns, usage })
    }

    fn routes(&self, counts: ExpertCounts) -> io::Result<ExpertCounts> {
        Ok(counts)
    }

    fn embed(&self, _: (&Matrix, f32), _: &[Range<usize>], _: &Decoding, out: &mut Tensor) -> Result<(), Aborted> {
        if self.ranks == 1 {
            self.launch(1);
        }
        self.gather_columns(out, &vec![0..out.columns; self.ranks])
    }

    fn linear(&self, _: &Tensor, matrix: &Matrix, _: Output, _: &mut Tensor) {
        self.multiply(matrix, 1.0);
    }

    fn side_by_side(&self, _: &Tensor, operations: impl FnOnce()) {
        self.waiting.set(self.is_small().then_some([0, 0]));
        operations();
        self.launch_or_wait(self.waiting.take().unwrap_or_default());
    }

    fn route(&self, _: &Tensor, _: &Routing<()>, _: &Decoding, of: &mut ExpertCounts) {
        self.launch(2 - usize::from(lists_at_once(of, self.streams.get())));
    }

    fn linear_by_expert(
        &self,
        _: (&Tensor, ExpertRows),
        matrix: &Matrix,
        of: &ExpertCounts,
        _: Output,
        _: &mut Tensor,
    ) {
        let idle = (1.0 - of.chosen as f64 / of.routed as f64).powi(self.all_streams.get() as i32);
        let deviation = (idle * (1.0 - idle) * self.place.ranks as f64 / of.routed as f64).sqrt();
        let more = of.whole_width.map_or(0.0, |_| IMBALANCE * (self.place.ranks as f64).ln() * deviation);
        self.multiply(matrix, (1.0 - idle * of.routed as f64 / of.all() as f64 + more).min(1.0));
    }

    fn send_to_experts(&self, x: &Tensor, of: &mut ExpertCounts) -> Result<(), Aborted> {
        if self.place.attends_alone {
            let (traffic, rows) =
                (Traffic { place: self.place, chosen: of.chosen, width: x.columns }, self.streams.get());
            let others = of.routed as f64 * (1.0 - 1.0 / self.place.ranks as f64);
            let unwanted = (0..of.chosen).map(|turn| (others - turn as f64).max(0.0) / (of.routed - turn) as f64);
            let sent = self.own_streams() * (1.0 - unwanted.product::<f64>()) * traffic.row_bytes() as f64;
            self.deliver(
                traffic.slot_rows(rows) * traffic.row_bytes(),
                sent + (rows * of.chosen * size_of::<i32>()) as f64,
            );
        }
        self.launch(1);
        Ok(())
    }

    fn return_from_experts(
        &self,
        results: &Tensor,
        of: &mut ExpertCounts,
        shares: &[Range<usize>],
        _: &mut Tensor,
    ) -> Result<(), Aborted> {
        let bytes = of.chosen * self.in_a_slot(results, shares).1;
        self.deliver(self.streams.get() * bytes, self.own_streams() * bytes as f64 / self.place.ranks as f64);
        Ok(())
    }

    fn gather_logits(&self, x: &mut Tensor, shares: &[Range<usize>]) -> Result<(), Aborted> {
        let Some(each) = self.place.samples_each(self.streams.get()) else { return self.gather_columns(x, shares) };
        self.exchange(1, each * self.in_a_slot(x, shares).1);
        self.exchange(0, each * size_of::<[Scored; RESULT_PLACES]>());
        Ok(())
    }

    fn gather_columns(&self, x: &mut Tensor, shares: &[Range<usize>]) -> Result<(), Aborted> {
        if shares.len() > 1 {
            let (rows, row_bytes) = self.in_a_slot(x, shares);
            batches(self.ranks, rows, row_bytes).for_each(|(_, slot_bytes)| self.exchange(1, slot_bytes));
        }
        Ok(())
    }

    fn gather_both(&self, both: [(&mut Tensor, &[Range<usize>]); 2]) -> Result<(), Aborted> {
        let bytes = both.iter().map(|(x, shares)| self.in_a_slot(x, shares)).map(|(rows, each)| rows * each).sum();
        match slot_for(self.ranks, bytes).filter(|_| both.iter().all(|(_, shares)| shares.len() > 1)) {
            Some(slot_bytes) => self.exchange(2, slot_bytes),
            None => both.into_iter().try_for_each(|(x, shares)| self.gather_columns(x, shares))?,
        }
        Ok(())
    }
}

impl Adapters for Tally {
    type Adapter = ();

    counted! {
        add_low_rank(&Tensor, &[AdaptedRows<Rc<()>>], usize, bool, &mut Tensor) = 2;
        gate(&Tensor, Gating, usize, &mut Tensor) = 1;
    }

    fn load_adapter(&self, _: &[LowRank]) -> io::Result<()> {
        Ok(())
    }

    fn assign_adapters(&self, _: &[AdaptedRows<Rc<()>>]) -> Result<(), Halt> {
        Ok(())
    }
}

impl CompressedAttention for Tally {
    type Located = ();
    type Selection = ();

    counted! {
        locate(&Decoding) = 0;
        view_columns(&Tensor, Range<usize>, &mut Tensor) = 0;
        split_latents(&Tensor, &[Latent<()>], &Rotation<()>, &(), &mut Tensor) = 1;
        select_entries(Scoring<Tensor>, Shortlist<()>, &(), &mut ()) = 2;
    }

    fn selection(&self, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn rotate_heads(&self, _: &Tensor, _: HeadPreparation<()>, _: &Rotation<()>, _: &(), _: &mut Tensor) {
        self.launch_or_wait([0, 1]);
    }

    fn compress(&self, _: &Tensor, _: &Compressor<()>, _: &Rotation<()>, _: &(), _: Option<&mut Tensor>) {
        self.launch_or_wait([0, 1]);
    }

    fn attend_compressed(&self, _: &Tensor, context: Context<Self>, _: &(), _: &mut Tensor) {
        self.launch(1 + usize::from(context.window.is_some() && !self.is_small()));
    }
}

impl DraftHeads for Tally {
    counted! {
        gather_rows(&Tensor, &[u32], &mut Tensor) = 1;
        fit_to_step(&Decoding, &mut Tensor) = 0;
        copy_columns(&Tensor, Range<usize>, usize, &mut Tensor) = 1;
        copy_kept_rows(&Tensor, &Decoding, &mut Tensor) = 1;
        spread_logits(&Tensor, &(), &mut Tensor) = 1;
    }
}

impl EncoderLayers for Tally {
    counted! {
        add_embeddings(&Embeddings<()>, &Decoding, &mut Tensor) = 1;
        layer_norm(&mut Tensor, &LayerNorm<()>, &mut Tensor) = 1;
        gelu(&Tensor, Gelu, &mut Tensor) = 1;
    }

    fn tensor_of(&self, _: usize, columns: usize, usage: Use) -> io::Result<Tensor> {
        self.tensor(1, columns, usage)
    }
}

impl Fill for Tally {
    fn fill(&self, _: &[f32], _: &mut Tensor) -> Result<(), Halt> {
        Ok(())
    }
}

impl HyperConnections for Tally {
    counted! {
        gate_streams(&Tensor, &Connection<()>, &mut Tensor) = 1;
        read_streams(&Tensor, Option<&Tensor>, &mut Tensor) = 1;
        pass_streams(&mut Tensor, &Connection<()>, &mut Tensor, Passage<Tensor, ()>) = 1;
        write_streams(&Tensor, Option<&Tensor>, &mut Tensor) = 1;
    }
}

impl NgramMemory for Tally {
    type NgramTable = ();

    counted! {
        look_up_ngrams(NgramLookup<(), ()>, &Decoding, &mut Tensor) = 1;
        add_recalled(&Tensor, &(), f32, &mut Tensor) = 1;
    }

    fn load_ngram_table(&self, _: NgramHashes, _: ReadRows) -> io::Result<()> {
        Ok(())
    }
}

impl RecurrentLayers for Tally {
    counted! {
        recur(&Tensor, &Recurrence<()>, &Decoding, RecurrentScratch<Tensor>, &mut Tensor) = 3;
    }
}
