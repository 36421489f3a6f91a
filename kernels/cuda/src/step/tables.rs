//! What the card knows of the step that it is running: its rows, their pages and attention's work. See step.cu.

use std::mem::offset_of;

use bulkhead_ops::{Batch, Heads};

use super::page_tables::PageTables;
use super::shape::SHORT_SPAN_TOKENS;
use super::staging::Staging;
use crate::Result;
use crate::driver::{Memory, Pointer, Stream};
use crate::kernels::File;
use crate::kernels::arguments::{
    AttentionItem, LayOutStep, RESULT_PLACES, Row, SPLIT_TOKENS, Scored, StagedSpan, StepCounts,
};
use crate::pages::DevicePages;
use crate::recorder::Recorder;
use crate::variants::AttentionBlock;

/// For the splits of short spans. A span whose splits do not fit is taken whole, for the same bits.
const PARTIALS_BYTES: usize = 64 << 20;

pub struct StepTables {
    heads: Option<Heads>,
    state_pages: usize,
    page_tables: PageTables,
    counts: Memory,
    rows: Memory,
    wanted: Memory,
    items: Memory,
    pub partials: Memory,
    pub arrivals: Memory,
    /// Each sample's result, until the next step's samples.
    pub sampled: Memory,
}

/// Cuts spans into attention's items.
struct ItemPlanner<'a> {
    heads: &'a Heads,
    block_rows: usize,
    multiprocessors: usize,
    partials: usize,
}

impl StepTables {
    pub fn new(pages: &DevicePages, heads: Option<Heads>, max_rows: usize) -> Result<Self> {
        const PURPOSE: &str = "a step's tables";
        let device = pages.device();
        // At the most, each token has its own items, with 16 rows each, for each of its splits.
        let most_items =
            |heads: &Heads| (max_rows + max_partials(heads) / heads.query.len()) * heads.queries_per_kv.div_ceil(16);
        let (items, kv_heads) = heads.as_ref().map_or((0, 0), |heads| (most_items(heads), heads.kv().len()));
        let tables = Self {
            heads,
            state_pages: pages.shape().state_pages,
            page_tables: PageTables::new(device, pages.count())?,
            counts: Memory::array::<StepCounts>(device, 1, PURPOSE)?,
            rows: Memory::array::<Row>(device, max_rows, PURPOSE)?,
            wanted: Memory::array::<i32>(device, max_rows, PURPOSE)?,
            items: Memory::array::<AttentionItem>(device, items, PURPOSE)?,
            partials: Memory::new(device, PARTIALS_BYTES, "attention")?,
            arrivals: Memory::array::<i32>(device, items * kv_heads, "attention")?,
            sampled: Memory::array::<Scored>(device, max_rows * RESULT_PLACES, "tokens")?,
        };
        let stream = Stream::new(device, false)?;
        stream.write(&vec![0; items * kv_heads], tables.arrivals.address)?;
        stream.write(&[i32::MAX], tables.no_padding().address())?;
        Ok(tables)
    }

    /// After a step that may not have run.
    pub fn forget(&mut self) {
        self.page_tables.forget();
    }

    /// Records the kernel that fills the tables, and returns the number of attention's items.
    pub fn lay_out(
        &mut self,
        recorder: &Recorder,
        staging: &mut Staging,
        batch: &Batch,
        block: Option<AttentionBlock>,
    ) -> Result<usize> {
        let multiprocessors = recorder.kernels.card.multiprocessors;
        let mut planner = (self.heads.as_ref().zip(block)).map(|(heads, block)| ItemPlanner {
            heads,
            block_rows: block.rows(),
            multiprocessors,
            partials: 0,
        });
        let mut spans = Vec::with_capacity(batch.spans.len());
        let mut entries = Vec::<u32>::new();
        let mut rows = 0;
        let mut items = 0;
        self.page_tables.reserve(&batch.spans)?;
        for span in &batch.spans {
            let (table, known_entries) = self.page_tables.update(&span.table);
            let new = &span.table.entries()[known_entries..];
            let tokens = span.positions.len();
            let (chunks, splits, first_partial) =
                planner.as_mut().map_or((0, 0, 0), |planner| planner.cut(tokens, span.positions.end));
            spans.push(StagedSpan {
                table,
                first_row: rows as i32,
                start: span.positions.start as i32,
                end: span.positions.end as i32,
                previous_sample: span.previous_sample.map_or(-1, |spec| spec as i32),
                known_entries: known_entries as i32,
                new_entries: new.len() as i32,
                first_new_entry: entries.len() as i32,
                first_item: items as i32,
                chunks: chunks as i32,
                splits: splits as i32,
                first_partial: first_partial as i32,
                unused: 0,
            });
            entries.extend(new);
            rows += tokens;
            items += chunks * splits;
        }
        assert!(rows * size_of::<Row>() <= self.rows.bytes, "a step of {rows} rows is more than was planned for");
        assert!(
            items * size_of::<AttentionItem>() <= self.items.bytes,
            "`new` made room for the most that there can be"
        );
        let wanted: Vec<_> = batch.wanted.iter().map(|row| *row as i32).collect();
        let arguments = LayOutStep {
            spans: staging.put(&spans)?,
            tokens: staging.put(&batch.tokens)?,
            entries: staging.put(&entries)?,
            wanted: staging.put(&wanted)?,
            sampled: self.sampled.pointer(),
            counts: StepCounts {
                rows: rows as i32,
                wanted: wanted.len() as i32,
                items: items as i32,
                unlimited: i32::MAX,
            },
            state_pages: self.state_pages as i32,
            step_counts: self.counts.pointer(),
            step_wanted: self.wanted(),
            rows: self.rows(),
            items: self.items(),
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

    pub fn items(&self) -> Pointer<AttentionItem> {
        self.items.pointer()
    }

    pub fn live_rows(&self) -> Pointer<i32> {
        self.count(offset_of!(StepCounts, rows))
    }

    pub fn live_wanted(&self) -> Pointer<i32> {
        self.count(offset_of!(StepCounts, wanted))
    }

    pub fn live_items(&self) -> Pointer<i32> {
        self.count(offset_of!(StepCounts, items))
    }

    pub fn no_padding(&self) -> Pointer<i32> {
        self.count(offset_of!(StepCounts, unlimited))
    }

    fn count(&self, offset: usize) -> Pointer<i32> {
        Pointer::at(self.counts.address + offset as u64)
    }
}

impl ItemPlanner<'_> {
    /// A span's chunks of rows, the splits that run side by side, and where their partials start.
    fn cut(&mut self, tokens: usize, end: usize) -> (usize, usize, usize) {
        let queries = self.heads.query.len();
        let chunks = (tokens * self.heads.queries_per_kv.min(queries)).div_ceil(self.block_rows);
        let splits = end.div_ceil(SPLIT_TOKENS);
        let would_leave_the_card_idle = 2 * chunks * self.heads.kv().len() <= self.multiprocessors;
        let partials = self.partials + splits * tokens * queries;
        if splits == 1
            || partials > max_partials(self.heads)
            || !(tokens <= SHORT_SPAN_TOKENS || would_leave_the_card_idle)
        {
            return (chunks, 1, 0);
        }
        (chunks, splits, std::mem::replace(&mut self.partials, partials))
    }
}

/// A `Partial` of attention.cu has a head's sums, and then one quad.
fn max_partials(heads: &Heads) -> usize {
    PARTIALS_BYTES / ((heads.size + 4) * size_of::<f32>())
}
