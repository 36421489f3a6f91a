//! Launches the kernels in entries.cu, selection.cu and compressed.cu.

use bulkhead_ops::{self as ops, Compressor, HeadNorm, Rotation, Use};

use crate::Result;
use crate::driver::{Device, Memory, Pointer};
use crate::kernels::arguments::{
    AttendCompressed, BLOCK_KEYS, Compress, Entries, FillWindow, KeyScores, Pool, Ring, Rotary, RotateHeads, ScoreKeys,
    SelectBest,
};
use crate::kernels::{File, QUAD_BYTES, Unit};
use crate::pages::DevicePages;
use crate::recorder::Recorder;
use crate::step::{Step, StepTables};
use crate::tensor::Tensor;

/// The most that a grid can have in its second dimension.
const MAX_SCORED_ROWS: usize = 65_535;

pub struct Selection {
    most: usize,
    entries: Memory,
}

impl Selection {
    pub(crate) fn new(device: Device, max_rows: usize, most: usize) -> Result<Self> {
        Ok(Self { most, entries: Memory::array::<i32>(device, max_rows * most, "selections")? })
    }
}

/// What a layer's queries attend to: see [`bulkhead_ops::Context`].
pub struct Attended<'a> {
    pub latest: &'a Tensor,
    pub window: ops::Ring,
    pub entries: Option<ops::Entries>,
    pub selection: Option<&'a Selection>,
    pub sinks: &'a Memory,
}

pub struct Compressed<'a> {
    pub recorder: &'a Recorder,
    pub pages: &'a DevicePages,
    pub tables: &'a StepTables,
}

/// With the queries, and two tiles of entries, in shared memory.
pub fn attention_unit(size: usize) -> Unit {
    File::Compressed
        .with(&[("ENTRY_SIZE", size)])
        .with_shared_bytes((16 + 2 * 32) * (size * size_of::<u16>() + QUAD_BYTES))
}

impl Compressed<'_> {
    pub fn rotate_heads(
        &self,
        x: &Tensor,
        (size, norm): (usize, HeadNorm<Memory>),
        rotation: &Rotation<Memory>,
        out: &mut Tensor,
    ) {
        assert!(x.usage == Use::Exact && out.usage == Use::Operand, "heads are rounded for the product that follows");
        out.take_rows_of(x);
        let (normalises, weights, epsilon) = match norm {
            HeadNorm::None => (false, Pointer::NULL, 0.0),
            HeadNorm::Plain { epsilon } => (true, Pointer::NULL, epsilon),
            HeadNorm::Weighted { weights, epsilon } => (true, weights.pointer(), epsilon),
        };
        let pool = self.pool();
        let rotary = Rotary::new(rotation);
        let arguments = RotateHeads { pool, rotary, x: x.start(), normalises, weights, epsilon, out: out.start() };
        self.recorder.launch(&entries_unit(size), [x.rows, x.columns / size, 1], arguments);
    }

    pub fn compress(&self, candidates: &Tensor, compressor: &Compressor<Memory>, rotation: &Rotation<Memory>) {
        let complete = Compress {
            pool: self.pool(),
            entries: self.entries(compressor.entries),
            tails: ring(compressor.tails),
            rotary: Rotary::new(rotation),
            candidates: candidates.start(),
            biases: compressor.position_bias.pointer(),
            weights: compressor.norm.pointer(),
            epsilon: compressor.epsilon,
            saves: false,
        };
        let unit = entries_unit(compressor.entries.size);
        self.recorder.launch(&unit, [candidates.rows, 1, 1], complete);
        self.recorder.launch(&unit, [candidates.rows, compressor.tails.rows, 1], Compress { saves: true, ..complete });
    }

    pub fn select(&self, step: &Step, queries: &Tensor, weights: &Tensor, keys: ops::Entries, selection: &Selection) {
        // Compressed attention has no splits, so their room is free for the scores.
        let room = &self.tables.partials;
        let stride = (step.longest / keys.ratio).max(1);
        let at_once = (room.bytes / (stride * size_of::<f32>())).min(MAX_SCORED_ROWS);
        let unit = File::Selection.unit();
        let pool = self.pool();
        let filling = 16 * self.recorder.kernels.card.multiprocessors;
        for first_row in (0..queries.rows).step_by(at_once) {
            let rows = at_once.min(queries.rows - first_row);
            let scores = KeyScores {
                values: room.pointer(),
                stride: stride as i32,
                first_row: first_row as i32,
                most: selection.most as i32,
            };
            let arguments = ScoreKeys {
                pool,
                keys: self.entries(keys),
                size: keys.size as i32,
                heads: weights.columns as i32,
                queries: queries.start(),
                weights: weights.start(),
                weights_stride: weights.stride::<f32>(),
                scores,
            };
            self.recorder.launch(&unit, [stride.div_ceil(BLOCK_KEYS).min(filling.div_ceil(rows)), rows, 1], arguments);
            let arguments = SelectBest { pool, ratio: keys.ratio as i32, scores, best: selection.entries.pointer() };
            self.recorder.launch(&unit, [rows, 1, 1], arguments);
        }
    }

    pub fn attend(&self, queries: &Tensor, attended: Attended, rotation: &Rotation<Memory>, out: &mut Tensor) {
        out.take_rows_of(queries);
        let Attended { latest, window, entries, selection, sinks } = attended;
        let pool = self.pool();
        let size = window.size;
        let heads = queries.columns / window.size;
        let window = ring(window);
        let latest = latest.start();
        let arguments = AttendCompressed {
            pool,
            entries: entries.map(|entries| self.entries(entries)).unwrap_or_default(),
            window,
            rotary: Rotary::new(rotation),
            latest,
            selected: selection.map_or(Pointer::NULL, |selection| selection.entries.pointer()),
            most: selection.map_or(0, |selection| selection.most as i32),
            queries: queries.start(),
            heads: heads as i32,
            sinks: sinks.pointer(),
            out: out.start(),
        };
        self.recorder.launch(&attention_unit(size), [queries.rows, heads.div_ceil(16), 1], arguments);
        self.recorder.launch(&entries_unit(size), [queries.rows, 1, 1], FillWindow { pool, window, latest });
    }

    fn pool(&self) -> Pool {
        Pool {
            pages: self.pages.memory().pointer(),
            page_bytes: self.pages.shape().page_bytes() as i32,
            state_pages: self.pages.shape().state_pages as i32,
            rows: self.tables.rows(),
            live_rows: self.tables.live_rows(),
        }
    }

    fn entries(&self, entries: ops::Entries) -> Entries {
        let per_page = self.pages.shape().page_tokens / entries.ratio;
        Entries { offset_bytes: entries.offset_bytes as i32, ratio: entries.ratio as i32, per_page: per_page as i32 }
    }
}

fn entries_unit(size: usize) -> Unit {
    File::Entries.with(&[("SIZE", size)])
}

fn ring(ring: ops::Ring) -> Ring {
    Ring { first_slot: ring.first_slot as i32, rows: ring.rows as i32 }
}
