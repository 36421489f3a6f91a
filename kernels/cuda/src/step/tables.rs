//! What the card knows of the step that it is running: its rows, their pages and attention's work. See step.cu.

use std::mem::offset_of;
use std::ops::Range;

use bulkhead_ops::{Batch, CacheGroup, Heads, Precision, SUBPAGE_TOKENS};

use super::page_tables::PageTables;
use super::shape::{HEAD_KINDS, SHORT_SPAN_TOKENS};
use super::staging::Staging;
use crate::Result;
use crate::driver::{Memory, Pointer, Stream};
use crate::kernels::File;
use crate::kernels::arguments::{
    AttentionItem, LayOutStep, MOST_RANKS, RESULT_PLACES, Row, SPLIT_TOKENS, Scored, StagedItems, StagedSpan,
    StepCounts,
};
use crate::pages::DevicePages;
use crate::recorder::Recorder;
use crate::variants::AttentionBlock;

/// For the splits of short spans. A span whose splits do not fit is taken whole, for the same bits.
const PARTIALS_BYTES: usize = 64 << 20;
/// For compressed attention, whose splits run side by side only where there are few rows.
const LEAST_ARRIVALS: usize = 256;

pub struct StepTables {
    heads: Vec<Heads>,
    state_pages: usize,
    page_tables: PageTables,
    counts: Memory,
    rows: Memory,
    wanted: Memory,
    first_rows: Memory,
    item_counts: Memory,
    /// With room for `most_items` for each kind of heads.
    items: Memory,
    most_items: usize,
    /// See [`CacheGroup::attention`].
    pub overflow: Memory,
    pub partials: Memory,
    pub arrivals: Memory,
    /// Each sample's result, until the next step's samples. Ranks that share the samples pad them to equal parts.
    pub sampled: Memory,
}

/// Cuts spans into attention's items.
struct ItemPlanner<'a> {
    heads: &'a Heads,
    block_rows: usize,
    multiprocessors: usize,
    first_item: usize,
    items: usize,
    partials: usize,
}

impl StepTables {
    pub fn new(pages: &DevicePages, heads: Vec<Heads>, max_rows: usize) -> Result<Self> {
        const PURPOSE: &str = "a step's tables";
        let device = pages.device();
        // At the most, each token has its own items, with 16 rows each, for each of its splits.
        let most_items =
            |heads: &Heads| (max_rows + max_partials(heads) / heads.query.len()) * heads.queries_per_kv.div_ceil(16);
        let most_items = heads.iter().map(most_items).max().unwrap_or(0);
        let arrivals =
            heads.iter().map(|heads| most_items * heads.kv().len()).fold(LEAST_ARRIVALS.max(max_rows), usize::max);
        let slot_values =
            |heads: &Heads| heads.cache_heads().len() * CacheGroup::attention(heads, Precision::Bf16).size;
        let slot_values = heads.iter().filter(|heads| heads.window().is_some()).map(slot_values).max().unwrap_or(0);
        assert!(heads.len() <= HEAD_KINDS, "no family has more kinds of heads");
        let tables = Self {
            state_pages: pages.shape().state_pages,
            page_tables: PageTables::new(device, pages.count())?,
            counts: Memory::array::<StepCounts>(device, 1, PURPOSE)?,
            rows: Memory::array::<Row>(device, max_rows, PURPOSE)?,
            wanted: Memory::array::<i32>(device, max_rows, PURPOSE)?,
            first_rows: Memory::array::<i32>(device, max_rows, PURPOSE)?,
            item_counts: Memory::array::<i32>(device, HEAD_KINDS, PURPOSE)?,
            items: Memory::array::<AttentionItem>(device, heads.len() * most_items, PURPOSE)?,
            most_items,
            overflow: Memory::array::<u16>(device, max_rows.div_ceil(SUBPAGE_TOKENS) * slot_values, "attention")?,
            partials: Memory::new(device, PARTIALS_BYTES, "attention")?,
            arrivals: Memory::array::<i32>(device, arrivals, "attention")?,
            sampled: Memory::array::<Scored>(device, (max_rows + MOST_RANKS) * RESULT_PLACES, "tokens")?,
            heads,
        };
        let stream = Stream::new(device, false)?;
        stream.write(&vec![0; arrivals], tables.arrivals.address)?;
        stream.write(&[i32::MAX], tables.no_padding().address())?;
        Ok(tables)
    }

    /// After a step that may not have run.
    pub fn forget(&mut self) {
        self.page_tables.forget();
    }

    /// Records the kernel that fills the tables, and returns the numbers of attention's items.
    pub fn lay_out(
        &mut self,
        recorder: &Recorder,
        staging: &mut Staging,
        batch: &Batch,
        blocks: [Option<AttentionBlock>; HEAD_KINDS],
    ) -> Result<[usize; HEAD_KINDS]> {
        let multiprocessors = recorder.kernels.card.multiprocessors;
        let planner = |(kind, (heads, block)): (usize, (_, AttentionBlock))| ItemPlanner {
            heads,
            block_rows: block.rows(),
            multiprocessors,
            first_item: kind * self.most_items,
            items: 0,
            partials: 0,
        };
        let mut planners = Vec::from_iter(self.heads.iter().zip(blocks.into_iter().flatten()).enumerate().map(planner));
        let mut cuts = Vec::with_capacity(batch.spans.len() * planners.len());
        let mut spans = Vec::with_capacity(batch.spans.len());
        let mut entries = Vec::<u32>::new();
        let mut rows = 0;
        self.page_tables.reserve(&batch.spans)?;
        for span in &batch.spans {
            let (table, known_entries) = self.page_tables.update(&span.table);
            let new = &span.table.entries()[known_entries..];
            cuts.extend(planners.iter_mut().map(|planner| planner.cut(&span.positions)));
            spans.push(StagedSpan {
                table,
                first_row: rows as i32,
                start: span.positions.start as i32,
                end: span.positions.end as i32,
                previous_sample: span.previous_sample.map_or(-1, |spec| spec as i32),
                known_entries: known_entries as i32,
                new_entries: new.len() as i32,
                first_new_entry: entries.len() as i32,
                is_image: span.is_image.into(),
                draft_tokens: span.draft_tokens as u64,
            });
            entries.extend(new);
            rows += span.positions.len();
        }
        assert!(rows * size_of::<Row>() <= self.rows.bytes, "a step of {rows} rows is more than was planned for");
        let items = std::array::from_fn(|kind| planners.get(kind).map_or(0, |planner| planner.items));
        assert!(items.iter().all(|count| *count <= self.most_items), "`new` made room for the most that there can be");
        let wanted: Vec<_> = batch.wanted.iter().map(|row| *row as i32).collect();
        let arguments = LayOutStep {
            spans: staging.put(&spans)?,
            coordinates: staging.put(&batch.coordinates)?,
            placed: batch.coordinates.len() as i32,
            tokens: staging.put(&batch.tokens)?,
            entries: staging.put(&entries)?,
            wanted: staging.put(&wanted)?,
            sampled: self.sampled.pointer(),
            counts: StepCounts {
                rows: rows as i32,
                wanted: wanted.len() as i32,
                spans: spans.len() as i32,
                unlimited: i32::MAX,
            },
            state_pages: self.state_pages as i32,
            step_counts: self.counts.pointer(),
            step_wanted: self.wanted(),
            rows: self.rows(),
            first_rows: self.first_rows(),
            kinds: planners.len() as i32,
            cuts: staging.put(&cuts)?,
            item_counts: staging.put(&items.map(|count| count as i32))?,
            step_item_counts: self.live_items(0),
            items: self.items(0),
        };
        recorder.launch(&File::Step.unit(), [spans.len() + 1, 1, 1], arguments);
        Ok(items)
    }

    pub fn rows(&self) -> Pointer<Row> {
        self.rows.pointer()
    }

    pub fn wanted(&self) -> Pointer<i32> {
        self.wanted.pointer()
    }

    /// Each span's.
    pub fn first_rows(&self) -> Pointer<i32> {
        self.first_rows.pointer()
    }

    pub fn kind_of(&self, heads: &Heads) -> usize {
        self.heads.iter().position(|known| known == heads).expect("the back end was told of the model's heads")
    }

    pub fn items(&self, kind: usize) -> Pointer<AttentionItem> {
        self.items.pointer().add(kind * self.most_items)
    }

    pub fn live_rows(&self) -> Pointer<i32> {
        self.count(offset_of!(StepCounts, rows))
    }

    pub fn live_wanted(&self) -> Pointer<i32> {
        self.count(offset_of!(StepCounts, wanted))
    }

    pub fn live_spans(&self) -> Pointer<i32> {
        self.count(offset_of!(StepCounts, spans))
    }

    pub fn live_items(&self, kind: usize) -> Pointer<i32> {
        self.item_counts.pointer().add(kind)
    }

    pub fn no_padding(&self) -> Pointer<i32> {
        self.count(offset_of!(StepCounts, unlimited))
    }

    fn count(&self, offset: usize) -> Pointer<i32> {
        Pointer::at(self.counts.address + offset as u64)
    }
}

impl ItemPlanner<'_> {
    /// Into chunks of rows, and splits that run side by side.
    fn cut(&mut self, positions: &Range<usize>) -> StagedItems {
        let tokens = positions.len();
        let queries = self.heads.query.len();
        let chunks = (tokens * self.heads.queries_per_kv.min(queries)).div_ceil(self.block_rows);
        let first_split = self.heads.first_seen(positions.start) / SPLIT_TOKENS;
        let all_splits = positions.end.div_ceil(SPLIT_TOKENS) - first_split;
        let would_leave_the_card_idle = 2 * chunks * self.heads.kv().len() <= self.multiprocessors;
        let partials = all_splits * tokens * queries;
        let is_split = all_splits > 1
            && self.partials + partials <= max_partials(self.heads)
            && (tokens <= SHORT_SPAN_TOKENS || would_leave_the_card_idle);
        let (splits, partials) = if is_split { (all_splits, partials) } else { (1, 0) };
        let cut = StagedItems {
            first_item: (self.first_item + self.items) as i32,
            chunks: chunks as i32,
            first_split: first_split as i32,
            splits: splits as i32,
            first_partial: self.partials as i32,
        };
        self.items += chunks * splits;
        self.partials += partials;
        cut
    }
}

/// A `Partial` of attention.cu has a head's sums, and then one quad.
fn max_partials(heads: &Heads) -> usize {
    PARTIALS_BYTES / ((heads.size + 4) * size_of::<f32>())
}
