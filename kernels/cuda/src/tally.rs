//! Counts what a step of decoding asks of one card, with no card. A test holds it to the twin's trace.
//!
//! In such a step a tensor has its rows for each stream, and every span is short.

use std::cell::Cell;
use std::io;
use std::ops::Range;

use bulkhead_ops::{
    Aborted, Affine, AttentionLayer, Backend, CompressedAttention, Compressor, Connection, Context, DraftHeads,
    Embeddings, EncoderLayers, Encoding, ExpertCounts, ExpertRows, Fill, GatedResults, Gelu, Halt, HeadPreparation,
    HyperConnections, Latent, LayerNorm, Model, NgramHashes, NgramLookup, NgramMemory, Output, Passage, PostNorm,
    ReadRows, Recurrence, RecurrentLayers, RecurrentScratch, Rotation, Routing, Scoring, Shortlist, Use,
};

use crate::Cuda;
use crate::ops::gather::{batches, slot_for};
use crate::tensor::element_bytes;

/// One to lay out the step, and three for a plain sample.
const LAUNCHES_ROUND_THE_MODEL: usize = 4;

#[derive(Clone, Copy, Debug, Default)]
pub struct StepCost {
    pub launches: usize,
    pub collectives: usize,
    /// That this rank receives, with their padding.
    pub link_bytes: usize,
    /// That its products read, if every expert is as likely to be chosen.
    pub weight_bytes: f64,
}

pub struct Tally {
    ranks: usize,
    streams: Cell<usize>,
    cost: Cell<StepCost>,
}

pub struct Decoding;

pub struct Tensor {
    rows_per_token: usize,
    columns: usize,
    usage: Use,
}

impl bulkhead_ops::Step for Decoding {
    fn wants_logits(&self) -> bool {
        true
    }
}

impl Tally {
    pub fn new(ranks: usize) -> Self {
        Self { ranks, streams: Cell::new(0), cost: Cell::default() }
    }

    /// The streams fill a bucket, and are sampled at once.
    pub fn step(&self, model: &mut dyn Model<Self>, streams: usize) -> StepCost {
        self.streams.set(streams);
        self.launch(LAUNCHES_ROUND_THE_MODEL);
        model.forward(self, &Decoding).and_then(|()| model.logits(self, 0..streams)).expect("no count is aborted");
        self.cost.take()
    }

    fn launch(&self, count: usize) {
        self.cost.update(|cost| StepCost { launches: cost.launches + count, ..cost });
    }

    /// A rank may have no share of a matrix.
    fn multiply(&self, bytes: f64) {
        self.launch(usize::from(bytes > 0.0));
        self.cost.update(|cost| StepCost { weight_bytes: cost.weight_bytes + bytes, ..cost });
    }

    /// Each tensor is copied to its slot, and from the others'.
    fn exchange(&self, tensors: usize, slot_bytes: usize) {
        self.launch(2 * tensors);
        self.cost.update(|cost| StepCost {
            collectives: cost.collectives + 1,
            link_bytes: cost.link_bytes + (self.ranks - 1) * slot_bytes,
            ..cost
        });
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
    /// Its bytes.
    type Matrix = f64;
    type Vector = ();
    type Step = Decoding;
    type Prepared = ();
    type Routes = ExpertCounts;
    const SAMPLE_ROWS: usize = Cuda::SAMPLE_ROWS;

    counted! {
        add_features(&Decoding, usize, bool, &mut Tensor) = 0;
        prepare(&Decoding, &Rotation<()>) = 0;
        rms_norm(&Tensor, &(), f32, &mut Tensor) = 1;
        post_norm(&Tensor, &PostNorm<()>, &mut Tensor, Option<(&(), &mut Tensor)>) = 1;
        route(&Tensor, &Routing<()>, &Decoding, &mut ExpertCounts) = 2;
        mix_experts(&Tensor, &ExpertCounts, Option<GatedResults<Tensor>>, Output, &mut Tensor) = 1;
        rotate_and_cache(&mut Tensor, &AttentionLayer<()>, &()) = 1;
        attend(&Tensor, &AttentionLayer<()>, &(), &mut Tensor) = 1;
        select_wanted(&Tensor, &Decoding, &mut Tensor) = 1;
        slice_rows(&Tensor, Range<usize>, &mut Tensor) = 1;
    }

    fn load_matrix(&self, outputs: usize, inputs: usize, encoding: Encoding, _: ReadRows) -> io::Result<f64> {
        Ok(encoding.bytes((outputs * inputs) as u64) as f64)
    }

    fn load_affine(&self, _: &mut f64, _: &[Affine]) -> io::Result<()> {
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

    fn embed(&self, _: (&f64, f32), _: &[Range<usize>], _: &Decoding, out: &mut Tensor) -> Result<(), Aborted> {
        if self.ranks == 1 {
            self.launch(1);
        }
        self.gather_columns(out, std::slice::from_ref(&(0..out.columns)))
    }

    fn linear(&self, _: &Tensor, bytes: &f64, _: Output, _: &mut Tensor) {
        self.multiply(*bytes);
    }

    fn linear_by_expert(&self, _: (&Tensor, ExpertRows), bytes: &f64, of: &ExpertCounts, _: Output, _: &mut Tensor) {
        let idle = (1.0 - of.chosen as f64 / of.routed as f64).powi(self.streams.get() as i32);
        self.multiply(bytes * (1.0 - idle * of.routed as f64 / of.all() as f64));
    }

    fn gather_columns(&self, x: &mut Tensor, shares: &[Range<usize>]) -> Result<(), Aborted> {
        if self.ranks > 1 {
            let (rows, row_bytes) = self.in_a_slot(x, shares);
            batches(self.ranks, rows, row_bytes).for_each(|(_, slot_bytes)| self.exchange(1, slot_bytes));
        }
        Ok(())
    }

    fn gather_both(&self, both: [(&mut Tensor, &[Range<usize>]); 2]) -> Result<(), Aborted> {
        let bytes = both.iter().map(|(x, shares)| self.in_a_slot(x, shares)).map(|(rows, each)| rows * each).sum();
        match slot_for(self.ranks, bytes).filter(|_| self.ranks > 1) {
            Some(slot_bytes) => self.exchange(2, slot_bytes),
            None => both.into_iter().try_for_each(|(x, shares)| self.gather_columns(x, shares))?,
        }
        Ok(())
    }
}

impl CompressedAttention for Tally {
    type Located = ();
    type Selection = ();

    counted! {
        locate(&Decoding) = 0;
        view_columns(&Tensor, Range<usize>, &mut Tensor) = 0;
        rotate_heads(&Tensor, HeadPreparation<()>, &Rotation<()>, &(), &mut Tensor) = 1;
        split_latents(&Tensor, &[Latent<()>], &Rotation<()>, &(), &mut Tensor) = 1;
        compress(&Tensor, &Compressor<()>, &Rotation<()>, &(), Option<&mut Tensor>) = 1;
        select_entries(Scoring<Tensor>, Shortlist<()>, &(), &mut ()) = 2;
    }

    fn selection(&self, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn attend_compressed(&self, _: &Tensor, context: Context<Self>, _: &(), _: &mut Tensor) {
        self.launch(1 + usize::from(context.window.is_some()));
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
