//! Launches the kernels in entries.cu, latents.cu, selection.cu and compressed.cu.

use std::f32::consts::LOG2_E;

use bulkhead_ops::{self as ops, Compressor, HeadNorm, HeadPreparation, Rotation, Scoring, Shortlist, Use, Window};

use crate::Result;
use crate::driver::{Device, Memory, Pointer};
use crate::kernels::arguments::{
    AttendCompressed, BLOCK_KEYS, Blocks, Compress, Entries, FillWindow, KeyScores, LEAST_SPLIT_ENTRIES, Latent,
    MOST_SPLITS, Pairing, Pool, Ring, Rotary, RotateHeads, ScoreKeys, SelectBest, SplitLatents,
};
use crate::kernels::{File, QUAD_BYTES, Unit};
use crate::pages::DevicePages;
use crate::recorder::Recorder;
use crate::side_by_side::{HeadWork, Operation};
use crate::step::{Step, StepTables};
use crate::tensor::Tensor;
use crate::variants::StepSize;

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

    fn as_blocks(&self, entries: usize) -> Blocks {
        Blocks { list: self.entries.pointer(), most: self.most as i32, entries: entries as i32 }
    }
}

/// What a layer's queries attend to: see [`bulkhead_ops::Context`].
pub struct Attended<'a> {
    pub window: Option<Window<'a, Tensor>>,
    pub entries: Option<ops::Entries>,
    pub selection: Option<&'a Selection>,
    pub sinks: Option<&'a Memory>,
    pub size: usize,
    pub value_size: usize,
    pub score_divisor: f32,
    pub rotation: Option<&'a Rotation<Memory>>,
}

pub struct Compressed<'a> {
    pub recorder: &'a Recorder,
    pub pages: &'a DevicePages,
    pub tables: &'a StepTables,
}

/// With the queries, and two tiles of entries, in shared memory.
pub fn attention_unit(size: usize, value_size: usize) -> Unit {
    File::Compressed
        .with(&[("ENTRY_SIZE", size), ("VALUE_SIZE", value_size)])
        .with_shared_bytes((16 + 2 * 32) * (size * size_of::<u16>() + QUAD_BYTES))
}

impl Compressed<'_> {
    pub fn rotate_heads(
        &self,
        x: &Tensor,
        HeadPreparation { size, norm, pairing }: HeadPreparation<Memory>,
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
        let (start, stride) = x.strided();
        let arguments = RotateHeads {
            heads: (x.columns / size) as i32,
            size: size as i32,
            x: start,
            stride,
            pairing: pairing.into(),
            normalises,
            weights,
            epsilon,
            out: out.start(),
        };
        self.prepare(x.rows, rotation, HeadWork::Rotation(arguments));
    }

    fn prepare(&self, rows: usize, rotation: &Rotation<Memory>, work: HeadWork) {
        self.recorder.record(rows, Operation::Heads(self.pool(), Rotary::new(rotation), work));
    }

    pub fn split_latents(
        &self,
        x: &Tensor,
        latents: &[ops::Latent<Memory>],
        rotation: &Rotation<Memory>,
        out: &mut Tensor,
    ) {
        assert!(x.usage == Use::Exact && out.usage == Use::Operand && latents.len() <= 3, "they do not fit");
        out.take_rows_of(x);
        let [first, second, third] = std::array::from_fn(|index| {
            let latent = &latents[index.min(latents.len() - 1)];
            let (entries, pairing) = latent.cached.unzip();
            Latent {
                column: latent.columns.start as i32,
                size: latent.columns.len() as i32,
                normalised: (latent.weights.bytes / size_of::<f32>()) as i32,
                weights: latent.weights.pointer(),
                biases: Pointer::to(latent.biases.as_ref()),
                epsilon: latent.epsilon,
                entries: entries.map(|entries| self.entries(entries)).unwrap_or_default(),
                pairing: pairing.unwrap_or_default().into(),
            }
        });
        let arguments = SplitLatents {
            pool: self.pool(),
            rotary: Rotary::new(rotation),
            x: x.start(),
            stride: x.stride::<f32>(),
            first,
            second,
            third,
            out: out.start(),
        };
        self.recorder.launch(&File::Latents.unit(), [x.rows, latents.len(), 1], arguments);
    }

    pub fn compress(
        &self,
        candidates: &Tensor,
        compressor: &Compressor<Memory>,
        rotation: &Rotation<Memory>,
        unrotated: Option<&mut Tensor>,
    ) {
        let unrotated = unrotated.map_or(Pointer::NULL, |out| {
            assert_eq!(out.usage, Use::Operand, "entries are rounded for the product that follows");
            out.take_rows_of(candidates);
            out.start()
        });
        let (start, stride) = candidates.strided();
        let arguments = Compress {
            size: compressor.entries.size as i32,
            entries: self.entries(compressor.entries),
            tails: compressor.tails.into(),
            candidates: start,
            stride,
            biases: compressor.position_bias.pointer(),
            weights: compressor.norm.pointer(),
            epsilon: compressor.epsilon,
            unrotated,
        };
        self.prepare(candidates.rows, rotation, HeadWork::Compression(arguments));
    }

    pub fn select(
        &self,
        step: &Step,
        scoring: Scoring<Tensor>,
        shortlist: Shortlist<Selection>,
        selection: &Selection,
    ) {
        let Scoring { queries, weights, keys } = scoring;
        let all = Blocks { list: Pointer::NULL, most: 0, entries: 1 };
        let (within, made, most_candidates) = match shortlist {
            Shortlist::None => (all, None, usize::MAX),
            Shortlist::Make { blocks, block_entries } => (all, Some(blocks.as_blocks(block_entries)), usize::MAX),
            Shortlist::Use { blocks, block_entries } => {
                (blocks.as_blocks(block_entries), None, blocks.most * block_entries)
            }
        };
        // Attention comes later, so the room for its splits is free for the scores.
        let room = &self.tables.partials;
        let stride = (step.longest / keys.ratio).clamp(1, most_candidates);
        let at_once = (room.bytes / (stride * size_of::<f32>())).min(MAX_SCORED_ROWS);
        let unit = File::Selection.unit();
        let (first_weight, weights_stride) = weights.strided();
        let pool = self.pool();
        let filling = 16 * self.recorder.kernels.card.multiprocessors;
        for first_row in (0..queries.rows).step_by(at_once) {
            let rows = at_once.min(queries.rows - first_row);
            let scores = KeyScores {
                values: room.pointer(),
                stride: stride as i32,
                first_row: first_row as i32,
                most: selection.most as i32,
                within,
            };
            let arguments = ScoreKeys {
                pool,
                keys: self.entries(keys),
                size: keys.size as i32,
                heads: weights.columns as i32,
                queries: queries.start(),
                weights: first_weight,
                weights_stride,
                scores,
            };
            self.recorder.launch(&unit, [stride.div_ceil(BLOCK_KEYS).min(filling.div_ceil(rows)), rows, 1], arguments);
            let spare = room.bytes / size_of::<i32>() - rows * stride;
            let wanted = (stride / selection.most).isqrt().min(2 * self.recorder.kernels.card.multiprocessors / rows);
            let sharing_blocks = wanted.min(spare / (rows * selection.most)).max(1);
            let arguments = SelectBest {
                pool,
                ratio: keys.ratio as i32,
                scores,
                best: selection.entries.pointer(),
                made: made.unwrap_or(all),
                finalists: room.pointer().add(rows * stride),
                arrivals: self.tables.arrivals.pointer(),
            };
            self.recorder.launch(&unit, [rows, 1 + usize::from(made.is_some()), sharing_blocks], arguments);
        }
    }

    pub fn attend(&self, step: &Step, queries: &Tensor, attended: Attended, out: &mut Tensor) {
        out.take_rows_of(queries);
        let Attended { window, entries, selection, sinks, size, value_size, score_divisor, rotation } = attended;
        let pool = self.pool();
        let heads = queries.columns / size;
        let (window_tokens, sees_whole_drafts) =
            window.as_ref().map_or((0, false), |it| (it.tokens as i32, it.sees_whole_drafts));
        let (latest, ring) = window.map_or((Pointer::NULL, Ring::default()), |it| (it.latest.start(), it.ring.into()));
        let fills_at_once = ring.rows > 0 && queries.rows <= StepSize::MAX_SMALL_ROWS;
        let arrivals = self.tables.arrivals.pointer();
        let arguments = AttendCompressed {
            pool,
            entries: entries.map(|entries| self.entries(entries)).unwrap_or_default(),
            window: ring,
            window_tokens,
            sees_whole_drafts,
            rotary: rotation.map_or(Rotary::NONE, Rotary::new),
            latest,
            selected: selection.map_or(Pointer::NULL, |selection| selection.entries.pointer()),
            most: selection.map_or(0, |selection| selection.most as i32),
            queries: queries.start(),
            heads: heads as i32,
            sinks: Pointer::to(sinks),
            scale: LOG2_E / score_divisor,
            partials: self.tables.partials.pointer(),
            arrivals: arrivals.add(1),
            finished: if fills_at_once { arrivals } else { Pointer::NULL },
            out: out.start(),
        };
        let far = entries.map_or(0, |entries| step.longest / entries.ratio);
        let longest = ring.rows as usize + selection.map_or(far, |selection| far.min(selection.most));
        let groups = heads.div_ceil(16);
        let grid = [queries.rows, groups, self.sharing_blocks(queries.rows * groups, longest, value_size)];
        let unit = attention_unit(size, value_size);
        self.recorder.launch(&unit, grid, arguments);
        if ring.rows > 0 && !fills_at_once {
            self.recorder.launch(&unit, [queries.rows, 1, 1], FillWindow { pool, window: ring, latest });
        }
    }

    /// How many blocks share each list's splits, so that a few lists still fill the card.
    fn sharing_blocks(&self, lists: usize, longest: usize, value_size: usize) -> usize {
        let partial_bytes = (1 + value_size / 32) * 128 * QUAD_BYTES;
        let has_room = lists * MOST_SPLITS * partial_bytes <= self.tables.partials.bytes
            && (1 + lists) * size_of::<i32>() <= self.tables.arrivals.bytes;
        let wanted = 2 * self.recorder.kernels.card.multiprocessors / lists.max(1);
        if has_room { wanted.min(longest.div_ceil(LEAST_SPLIT_ENTRIES)).clamp(1, MOST_SPLITS) } else { 1 }
    }

    pub fn pool(&self) -> Pool {
        Pool {
            pages: self.pages.memory().pointer(),
            heads: self.pages.shape().heads as i32,
            head_bytes: self.pages.shape().head_bytes as i32,
            state_pages: self.pages.shape().state_pages as i32,
            rows: self.tables.rows(),
            live_rows: self.tables.live_rows(),
        }
    }

    pub fn entries(&self, entries: ops::Entries) -> Entries {
        let per_page = self.pages.shape().page_tokens / entries.ratio;
        Entries {
            offset_bytes: entries.offset_bytes as i32,
            ratio: entries.ratio as i32,
            per_page: per_page as i32,
            is_fp8: entries.precision == ops::Precision::Fp8,
        }
    }
}

impl From<ops::Ring> for Ring {
    fn from(ring: ops::Ring) -> Self {
        Self { first_slot: ring.first_slot as i32, rows: ring.rows as i32 }
    }
}

impl From<ops::Pairing> for Pairing {
    fn from(ops::Pairing { is_at_start, is_by_halves }: ops::Pairing) -> Self {
        Self { is_at_start, is_by_halves }
    }
}
