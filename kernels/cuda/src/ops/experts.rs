//! Launches the kernels in experts.cu. What each row chose stays on the card.

use std::cell::Cell;

use bulkhead_ops::{self as ops, Affinity, ExpertCounts, ExpertGroups, ExpertRows, GatedResults, Output, Routing, Use};

use super::linear::Grouping;
use crate::Result;
use crate::driver::{Device, Memory, Pointer};
use crate::kernels::arguments::{
    Choice, Choices, ChooseBySoftmax, ChooseSeparately, ExpertLists, ExpertTile, FEW_CHOICES, GroupChoices, Listing,
    MIX_QUADS, MixExperts, Scores,
};
use crate::kernels::{File, Unit};
use crate::recorder::Recorder;
use crate::step::StepTables;
use crate::tensor::Tensor;
use crate::variants::{Experts, StepSize, size_class};

pub struct Routes {
    pub(crate) counts: ExpertCounts,
    pub(crate) max_rows: usize,
    pub(crate) choices: Memory,
    pub(crate) rows: usize,
    pub(crate) live_rows: Pointer<i32>,
    pub(crate) groups: Groups,
}

/// The choices of this rank's experts, listed expert by expert.
pub struct Groups {
    /// With any that is shared.
    experts: Experts,
    sources: Memory,
    tiles: Memory,
    /// The size class of the tokens, and the most grouped rows that they can make.
    class: usize,
    pub rows: usize,
    /// A product has waited for the tiles since they were listed.
    are_tiles_ready: Cell<bool>,
}

impl Groups {
    pub(crate) fn new(device: Device, experts: Experts, most_rows: usize) -> Result<Self> {
        Ok(Self {
            experts,
            sources: Memory::array::<i32>(device, most_rows, "routes")?,
            tiles: Memory::array::<ExpertTile>(device, most_rows, "routes")?,
            class: 0,
            rows: 0,
            are_tiles_ready: Cell::new(false),
        })
    }

    pub(crate) fn list(&mut self, recorder: &Recorder, (routes, rows): (Choices, usize), class: usize, most: usize) {
        (self.class, self.rows) = (class, most);
        if self.experts.count > 0 {
            let arguments = GroupChoices { routes, lists: self.begin_lists(rows) };
            recorder.launch(&unit(self.experts.count), [self.experts.count, 1, 1], arguments);
        }
    }

    /// For the kernel that is recorded next to fill.
    fn begin_lists(&self, rows: usize) -> ExpertLists {
        self.are_tiles_ready.set(false);
        ExpertLists {
            rows: rows as i32,
            tile_rows: self.experts.tile_rows(self.class) as i32,
            tile_count: self.tile_count() as i32,
            sources: self.sources.pointer(),
            tiles: self.tiles.pointer(),
        }
    }

    /// For a product that is recorded next.
    pub(crate) fn grouping(&self, rows: ExpertRows) -> Grouping {
        Grouping {
            experts: self.experts,
            class: self.class,
            tiles: self.tiles.pointer(),
            tile_count: self.tile_count(),
            are_tiles_ready: self.are_tiles_ready.replace(true),
            sources: if rows == ExpertRows::Tokens { self.sources.pointer() } else { Pointer::NULL },
        }
    }

    /// The most that any routing needs.
    fn tile_count(&self) -> usize {
        self.rows.min(self.rows / self.experts.tile_rows(self.class) + self.experts.count)
    }
}

/// Whether the kernel that chooses also lists the choices.
pub fn lists_at_once(counts: &ExpertCounts, rows: usize) -> bool {
    counts.whole_width.is_none() && rows <= StepSize::MAX_SMALL_ROWS && rows * counts.per_token() <= FEW_CHOICES
}

fn unit(experts: usize) -> Unit {
    File::Experts.with(&[("EXPERTS", experts)])
}

impl Routes {
    pub(crate) fn new(device: Device, max_rows: usize, counts: ExpertCounts) -> Result<Self> {
        let most = max_rows * counts.per_token();
        Ok(Self {
            counts,
            max_rows,
            choices: Memory::array::<Choice>(device, most, "routes")?,
            rows: 0,
            live_rows: Pointer::NULL,
            groups: Groups::new(device, Experts { count: counts.all(), chosen: counts.per_token() }, most)?,
        })
    }

    pub(crate) fn choose(
        &mut self,
        recorder: &Recorder,
        scores: &Tensor,
        routing: &Routing<Memory>,
        tables: &StepTables,
    ) {
        self.rows = scores.rows;
        self.live_rows = scores.live_rows;
        let routes = self.choices();
        let scores = self.scores(scores);
        let grid = [self.rows, 1, 1];
        let (class, most) = (size_class(self.rows, self.max_rows), self.rows * self.counts.per_token());
        let mut listing = Listing { lists: ExpertLists::default(), arrivals: tables.arrivals.pointer() };
        let is_listed = lists_at_once(&self.counts, self.rows);
        if is_listed {
            (self.groups.class, self.groups.rows) = (class, most);
            listing.lists = self.groups.begin_lists(self.rows);
        }
        match *routing {
            Routing::Softmax { weights_sum_to_one } => {
                recorder.launch(
                    &unit(self.counts.all()),
                    grid,
                    ChooseBySoftmax { routes, scores, weights_sum_to_one, listing },
                );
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
                    rows: tables.rows(),
                    weights_sum_to_one,
                    factor,
                    listing,
                };
                recorder.launch(&unit(self.counts.all()), grid, arguments);
            }
        }
        if self.counts.whole_width.is_none() && !is_listed {
            self.groups.list(recorder, (routes, self.rows), class, most);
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
        let (returned, stride) = results.strided();
        let arguments = MixExperts {
            routes: self.choices(),
            results: returned,
            stride,
            quads: quads as i32,
            shared: shared.as_ref().map_or(Pointer::NULL, |shared| shared.results.start()),
            shared_stride: results.stride::<[f32; 4]>(),
            scores: self.scores(shared.map_or(results, |shared| shared.scores)),
            adds,
            rounds: out.usage == Use::Operand,
            out: out.at(0, output.column()),
            out_stride: (out.width() / 4) as i32,
        };
        recorder.launch(&unit(self.counts.all()), [self.rows, quads.div_ceil(MIX_QUADS), 1], arguments);
    }

    fn scores(&self, scores: &Tensor) -> Scores {
        assert_eq!(scores.usage, Use::Exact, "experts are chosen in f32");
        let ((values, stride), last) = (scores.strided(), scores.columns as i32 - 1);
        Scores { values, stride, last, has_shared: self.counts.has_shared }
    }

    pub(crate) fn choices(&self) -> Choices {
        Choices { choices: self.choices.pointer(), chosen: self.counts.per_token() as i32, live_rows: self.live_rows }
    }
}
