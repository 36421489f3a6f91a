//! Launches the kernels in experts.cu. What each row chose stays on the card.

use std::cell::Cell;

use bulkhead_ops::{ExpertRows, Use};

use super::linear::Grouping;
use crate::Result;
use crate::driver::{Device, Memory, Pointer};
use crate::kernels::arguments::{
    Choice, Choices, ChooseBySoftmax, ChooseBySoftplus, ExpertTile, GroupChoices, MIX_QUADS, MixExperts, Row,
};
use crate::kernels::{File, Unit};
use crate::recorder::Recorder;
use crate::tensor::Tensor;
use crate::variants::{Experts, size_class};

pub struct Routes {
    experts: Experts,
    max_rows: usize,
    choices: Memory,
    sources: Memory,
    tiles: Memory,
    rows: usize,
    live_rows: Pointer<i32>,
    /// A product has waited for the tiles since they were listed.
    are_tiles_ready: Cell<bool>,
}

impl Routes {
    pub(crate) fn new(device: Device, max_rows: usize, experts: Experts) -> Result<Self> {
        let most = max_rows * experts.chosen;
        Ok(Self {
            choices: Memory::array::<Choice>(device, most, "routes")?,
            sources: Memory::array::<i32>(device, most, "routes")?,
            tiles: Memory::array::<ExpertTile>(device, most, "routes")?,
            rows: 0,
            live_rows: Pointer::NULL,
            are_tiles_ready: Cell::new(false),
            experts,
            max_rows,
        })
    }

    pub(crate) fn grouped_rows(&self) -> usize {
        self.rows * self.experts.chosen
    }

    pub(crate) fn by_softmax(&mut self, recorder: &Recorder, scores: &Tensor, weights_sum_to_one: bool) {
        let routes = self.begin(scores);
        let arguments =
            ChooseBySoftmax { routes, scores: scores.start(), stride: scores.stride::<f32>(), weights_sum_to_one };
        recorder.launch(&self.unit(), [self.rows, 1, 1], arguments);
        self.group(recorder);
    }

    /// One of `biases` and `by_token` is null.
    pub(crate) fn by_softplus(
        &mut self,
        recorder: &Recorder,
        scores: &Tensor,
        biases: Pointer<f32>,
        (by_token, rows): (Pointer<f32>, Pointer<Row>),
        total: f32,
    ) {
        let routes = self.begin(scores);
        let stride = scores.stride::<f32>();
        let arguments = ChooseBySoftplus { routes, scores: scores.start(), stride, biases, by_token, rows, total };
        recorder.launch(&self.unit(), [self.rows, 1, 1], arguments);
        self.group(recorder);
    }

    /// For a product that is recorded next.
    pub(crate) fn grouping(&self, rows: ExpertRows) -> Grouping {
        Grouping {
            experts: self.experts,
            class: self.class(),
            tiles: self.tiles.pointer(),
            tile_count: self.tile_count(),
            are_tiles_ready: self.are_tiles_ready.replace(true),
            sources: if rows == ExpertRows::Tokens { self.sources.pointer() } else { Pointer::NULL },
        }
    }

    pub(crate) fn mix(&self, recorder: &Recorder, results: &Tensor, first_column: usize, out: &Tensor) {
        assert!(results.usage == Use::Exact && out.usage == Use::Exact, "experts are mixed in f32");
        let quads = results.columns / 4;
        let arguments = MixExperts {
            routes: self.choices(),
            results: results.start(),
            stride: results.stride::<[f32; 4]>(),
            quads: quads as i32,
            out: out.at(0, first_column),
            out_stride: out.stride::<[f32; 4]>(),
        };
        recorder.launch(&self.unit(), [self.rows, quads.div_ceil(MIX_QUADS), 1], arguments);
    }

    fn begin(&mut self, scores: &Tensor) -> Choices {
        assert!(scores.usage == Use::Exact && scores.columns == self.experts.count, "each expert has one score");
        self.rows = scores.rows;
        self.live_rows = scores.live_rows;
        self.choices()
    }

    fn group(&self, recorder: &Recorder) {
        let arguments = GroupChoices {
            routes: self.choices(),
            rows: self.rows as i32,
            tile_rows: self.experts.tile_rows(self.class()) as i32,
            tile_count: self.tile_count() as i32,
            sources: self.sources.pointer(),
            tiles: self.tiles.pointer(),
        };
        recorder.launch(&self.unit(), [self.experts.count, 1, 1], arguments);
        self.are_tiles_ready.set(false);
    }

    fn class(&self) -> usize {
        size_class(self.rows, self.max_rows)
    }

    /// The most that any routing needs.
    fn tile_count(&self) -> usize {
        self.grouped_rows().min(self.grouped_rows() / self.experts.tile_rows(self.class()) + self.experts.count)
    }

    fn choices(&self) -> Choices {
        Choices { choices: self.choices.pointer(), chosen: self.experts.chosen as i32, live_rows: self.live_rows }
    }

    fn unit(&self) -> Unit {
        File::Experts.with(&[("EXPERTS", self.experts.count)])
    }
}
