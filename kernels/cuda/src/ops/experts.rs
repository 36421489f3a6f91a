//! Launches the kernels in experts.cu. What each row chose stays on the card.

use std::cell::Cell;

use bulkhead_ops::{self as ops, Affinity, ExpertCounts, ExpertGroups, ExpertRows, GatedResults, Output, Routing, Use};

use super::linear::Grouping;
use crate::Result;
use crate::driver::{Device, Memory, Pointer};
use crate::kernels::arguments::{
    Choice, Choices, ChooseBySoftmax, ChooseSeparately, ExpertTile, GroupChoices, MIX_QUADS, MixExperts, Row, Scores,
};
use crate::kernels::{File, Unit};
use crate::recorder::Recorder;
use crate::tensor::Tensor;
use crate::variants::{Experts, size_class};

pub struct Routes {
    /// With any that is shared.
    experts: Experts,
    has_shared: bool,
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
    pub(crate) fn new(device: Device, max_rows: usize, counts: ExpertCounts) -> Result<Self> {
        let experts = Experts { count: counts.all(), chosen: counts.per_token() };
        let most = max_rows * experts.chosen;
        Ok(Self {
            choices: Memory::array::<Choice>(device, most, "routes")?,
            sources: Memory::array::<i32>(device, most, "routes")?,
            tiles: Memory::array::<ExpertTile>(device, most, "routes")?,
            rows: 0,
            live_rows: Pointer::NULL,
            are_tiles_ready: Cell::new(false),
            experts,
            has_shared: counts.has_shared,
            max_rows,
        })
    }

    pub(crate) fn grouped_rows(&self) -> usize {
        self.rows * self.experts.chosen
    }

    pub(crate) fn choose(
        &mut self,
        recorder: &Recorder,
        scores: &Tensor,
        routing: &Routing<Memory>,
        rows: Pointer<Row>,
    ) {
        self.rows = scores.rows;
        self.live_rows = scores.live_rows;
        let routes = self.choices();
        let scores = self.scores(scores);
        let grid = [self.rows, 1, 1];
        match *routing {
            Routing::Softmax { weights_sum_to_one } => {
                recorder.launch(&self.unit(), grid, ChooseBySoftmax { routes, scores, weights_sum_to_one });
            }
            Routing::Separate { affinity, ref choice, weights_sum_to_one, factor } => {
                let (biases, groups, by_token) = match choice {
                    ops::Choice::Biased { biases, groups } => (biases.pointer(), *groups, Pointer::NULL),
                    ops::Choice::ByToken(table) => (Pointer::NULL, ExpertGroups::ONE, table.pointer()),
                };
                let arguments = ChooseSeparately {
                    routes,
                    scores,
                    is_sigmoid: affinity == Affinity::Sigmoid,
                    biases,
                    groups: groups.count as i32,
                    chosen_groups: groups.chosen as i32,
                    by_token,
                    rows,
                    weights_sum_to_one,
                    factor,
                };
                recorder.launch(&self.unit(), grid, arguments);
            }
        }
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

    pub(crate) fn mix(
        &self,
        recorder: &Recorder,
        results: &Tensor,
        shared: Option<GatedResults<Tensor>>,
        output: Output,
        out: &mut Tensor,
    ) {
        let adds = matches!(output, Output::Add(_));
        assert!(results.usage == Use::Exact && (out.usage == Use::Exact || !adds), "experts are mixed in f32");
        out.set_rows(self.rows, self.live_rows);
        let quads = results.columns / 4;
        let arguments = MixExperts {
            routes: self.choices(),
            results: results.start(),
            stride: results.stride::<[f32; 4]>(),
            quads: quads as i32,
            shared: shared.as_ref().map_or(Pointer::NULL, |shared| shared.results.start()),
            scores: self.scores(shared.map_or(results, |shared| shared.scores)),
            adds,
            rounds: out.usage == Use::Operand,
            out: out.at(0, output.column()),
            out_stride: (out.width() / 4) as i32,
        };
        recorder.launch(&self.unit(), [self.rows, quads.div_ceil(MIX_QUADS), 1], arguments);
    }

    fn scores(&self, scores: &Tensor) -> Scores {
        assert_eq!(scores.usage, Use::Exact, "experts are chosen in f32");
        let last = scores.columns as i32 - 1;
        Scores { values: scores.start(), stride: scores.stride::<f32>(), last, has_shared: self.has_shared }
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
