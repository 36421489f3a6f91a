//! Drafts each stream's next tokens once a step is over, on a back end and in a pool of its own.
//!
//! Only the first rank has one. Its drafts go to the scheduler, which may have a later step check them, so nothing here
//! can change an output. It samples with the stream's own seed, and so makes the same lucky picks as the model.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use bulkhead_core::kv::CacheLayout;
use bulkhead_core::protocol::Drafting;
use bulkhead_core::rank::Sequences;
use bulkhead_core::{Parallelism, SequenceId, Token};
use bulkhead_models::{DRAFTER_ROWS, DraftBlock, ModelConfig};
use bulkhead_ops::{Alone, Batch, Executor, Halt, HeadInput, Model, PageTable, SampleSpec, Span};

use super::sampling;

/// A stream with more to read than this does so in steps of its own.
const SHORT_SPAN: usize = 16;

pub struct Drafter<B: Executor> {
    device: B,
    model: Box<dyn Model<B>>,
    is_head: bool,
    block: Option<DraftBlock>,
    /// Nothing before so many of the last positions matters.
    window: usize,
    has_irreversible_state: bool,
    layout: CacheLayout,
    context: usize,
    vocabulary: u32,
    /// The model's.
    known_tokens: u32,
    free_pages: Vec<u32>,
    followers: HashMap<SequenceId, Follower>,
}

/// What it has of a sequence. A head reads each token with the model's state at the position before.
struct Follower {
    table: Arc<PageTable>,
    /// The sequence's positions that it has read. They are its own from 0 on.
    read: Range<usize>,
}

/// One sequence's part in a step of the model that is over.
pub struct Job {
    pub sequence: SequenceId,
    pub drafting: Drafting,
    /// Those that turned out to be the sequence's own, and the row of the first.
    pub computed: Range<usize>,
    pub first_row: usize,
}

/// A job that has its pages.
struct Reading<'a> {
    number: usize,
    job: &'a Job,
    positions: Range<usize>,
    draft_tokens: usize,
}

impl<B: Executor> Drafter<B> {
    /// The device has [`ModelConfig::drafter_pages`], for steps of [`DRAFTER_ROWS`].
    pub fn new(
        mut device: B,
        mut model: Box<dyn Model<B>>,
        own: &ModelConfig,
        drafted: &ModelConfig,
    ) -> Result<Self, Halt> {
        device.join(&mut *model, Box::new(Alone))?;
        Ok(Self {
            device,
            model,
            is_head: own.head_input().is_some(),
            block: own.draft_block(),
            window: own.head_window().unwrap_or(usize::MAX),
            has_irreversible_state: own.has_irreversible_state(),
            layout: own.layout(Parallelism::ALONE),
            context: own.max_context() as usize,
            vocabulary: own.vocabulary(),
            known_tokens: drafted.vocabulary(),
            free_pages: (0..own.drafter_pages() as u32).rev().collect(),
            followers: HashMap::new(),
        })
    }

    pub fn forget(&mut self, sequence: SequenceId) {
        if let Some(follower) = self.followers.remove(&sequence) {
            self.free_pages.extend(follower.table.entries().iter().rev());
        }
    }

    pub fn forget_all(&mut self) {
        Vec::from_iter(self.followers.keys().copied()).into_iter().for_each(|sequence| self.forget(sequence));
    }

    /// A draft for each job. `states` are those that the model has left for a head.
    pub fn run(
        &mut self,
        jobs: &[Job],
        sequences: &mut Sequences,
        states: Option<&B::Tensor>,
    ) -> Result<Vec<Vec<Token>>, Halt> {
        let mut readings = Vec::new();
        let mut rows = 0;
        for (number, job) in jobs.iter().enumerate() {
            let Some(mut reading) = self.admit(number, job, sequences.get(job.sequence).tokens.len()) else { continue };
            let widest = reading.positions.len().min(SHORT_SPAN).max(reading.draft_tokens) + self.block_tokens();
            if rows + widest > DRAFTER_ROWS || readings.len() == B::SAMPLE_ROWS {
                reading.draft_tokens = 0;
            }
            let kept_back = if reading.draft_tokens > 0 { SHORT_SPAN } else { 0 };
            while reading.positions.len() > kept_back {
                let Range { start, end } = reading.positions;
                reading.positions.start = (start + DRAFTER_ROWS).min(end - kept_back);
                self.read(
                    &[Reading { positions: start..reading.positions.start, draft_tokens: 0, ..reading }],
                    sequences,
                    states,
                )?;
                self.device.sample(&mut *self.model, &[])?;
                self.device.collect(&mut || false)?;
            }
            if reading.draft_tokens > 0 {
                rows += widest;
                readings.push(reading);
            }
        }
        // Those that draft further come first, so that each step's rows are the first samples of the one before.
        readings.sort_by_key(|reading| std::cmp::Reverse(reading.draft_tokens));
        let mut drafts = vec![Vec::new(); jobs.len()];
        if !readings.is_empty() {
            self.read(&readings, sequences, states)?;
            match self.block {
                None => self.draft(&readings, sequences, &mut drafts)?,
                Some(block) => self.draft_in_blocks(block, &readings, sequences, &mut drafts)?,
            }
        }
        for draft in &mut drafts {
            draft.truncate(draft.iter().take_while(|token| token.id < self.known_tokens).count());
        }
        Ok(drafts)
    }

    /// Gives a job its pages. It is `None`, and the sequence is forgotten, if there are too few.
    fn admit<'a>(&mut self, number: usize, job: &'a Job, length: usize) -> Option<Reading<'a>> {
        let Range { start, end } = job.computed;
        let readable = if self.is_head { start.max(end.saturating_sub(self.window)) + 1..end + 1 } else { 0..length };
        // A head starts afresh after any step that it has not followed.
        if self.followers.get(&job.sequence).is_some_and(|follower| follower.read.end < readable.start) {
            self.forget(job.sequence);
        }
        let read = self.followers.get(&job.sequence).map_or(readable.start..readable.start, |it| it.read.clone());
        let end = readable.end.min(length).min(job.drafting.until as usize).max(read.end);
        let draft_tokens = if end == length && end > read.end { job.drafting.tokens as usize } else { 0 };
        let draft_tokens = self.block.map_or(draft_tokens, |block| draft_tokens.min(block.tokens));
        let own_length = end - read.start + draft_tokens.max(self.block_tokens());
        let held = self.followers.get(&job.sequence).map_or(0, |follower| follower.table.entries().len());
        let needed = (self.layout.pages(own_length as u32) as usize).saturating_sub(held);
        let Some(left) = self.free_pages.len().checked_sub(needed).filter(|_| own_length <= self.context) else {
            self.forget(job.sequence);
            return None;
        };
        let mut pages = self.free_pages.drain(left..).rev();
        let follower = self.followers.entry(job.sequence).or_insert_with(|| Follower {
            table: PageTable::new(pages.by_ref().take(self.layout.state_pages as usize), []),
            read: read.clone(),
        });
        follower.table.extend(pages);
        follower.read.end = end;
        Some(Reading { number, job, positions: read.end..end, draft_tokens })
    }

    fn block_tokens(&self) -> usize {
        self.block.map_or(0, |block| block.tokens)
    }

    fn span(&self, sequence: SequenceId, positions: Range<usize>) -> Span {
        let Follower { table, read } = &self.followers[&sequence];
        Span::new(positions.start - read.start..positions.end - read.start, table)
    }

    /// Queues a step over known tokens.
    fn read(&mut self, readings: &[Reading], sequences: &Sequences, states: Option<&B::Tensor>) -> Result<(), Halt> {
        let mut batch = Batch::default();
        let mut rows = Vec::new();
        for Reading { job, positions, draft_tokens, .. } in readings {
            let tokens = &sequences.get(job.sequence).tokens[positions.clone()];
            // Models of one family may pad their vocabularies differently.
            batch.tokens.extend(tokens.iter().map(|token| (self.vocabulary - 1).min(*token)));
            let row = |position| (job.first_row + position - 1 - job.computed.start) as u32;
            rows.extend(positions.clone().filter(|_| self.is_head).map(row));
            let block = self.block.filter(|_| *draft_tokens > 0);
            if let Some(DraftBlock { tokens: length, filler }) = block {
                batch.wanted.extend(batch.tokens.len()..batch.tokens.len() + length);
                batch
                    .tokens
                    .extend([tokens[tokens.len() - 1]].into_iter().chain(std::iter::repeat_n(filler, length - 1)));
                // Its rows have no use for a state.
                rows.resize(batch.tokens.len(), 0);
            } else if *draft_tokens > 0 {
                batch.wanted.push(batch.tokens.len() - 1);
            }
            let draft_tokens = block.map_or(0, |block| block.tokens);
            batch
                .spans
                .push(Span { draft_tokens, ..self.span(job.sequence, positions.start..positions.end + draft_tokens) });
        }
        if let Some(states) = states {
            self.device.follow(&mut *self.model, HeadInput::Model { states, rows: &rows })?;
        }
        self.device.forward(&mut *self.model, batch)
    }

    /// Once the first step is queued. Each next one is queued before its token is known, unless a state forbids that.
    fn draft(
        &mut self,
        readings: &[Reading],
        sequences: &mut Sequences,
        drafts: &mut [Vec<Token>],
    ) -> Result<(), Halt> {
        for depth in 0..readings[0].draft_tokens {
            self.sample(at_depth(readings, depth), sequences, drafts)?;
            if !self.has_irreversible_state {
                self.go_deeper(at_depth(readings, depth + 1), depth, None)?;
            }
            self.collect(readings, drafts)?;
            if self.has_irreversible_state {
                self.go_deeper(at_depth(readings, depth + 1), depth, Some(drafts))?;
            }
        }
        Ok(())
    }

    /// The one step has given each row of a block its logits, but for what the token before it adds.
    fn draft_in_blocks(
        &mut self,
        block: DraftBlock,
        readings: &[Reading],
        sequences: &mut Sequences,
        drafts: &mut [Vec<Token>],
    ) -> Result<(), Halt> {
        for depth in 0..readings[0].draft_tokens {
            let own = at_depth(readings, depth);
            let last_token = |Reading { number, job, positions, .. }: &Reading| match drafts[*number].last() {
                Some(token) => token.id,
                None => sequences.get(job.sequence).tokens[positions.end - 1],
            };
            let tokens = &Vec::from_iter(own.iter().map(last_token));
            let rows = &Vec::from_iter((0..own.len()).map(|reading| (reading * block.tokens + depth) as u32));
            self.device.follow(&mut *self.model, HeadInput::InBlock { rows, tokens })?;
            self.sample(own, sequences, drafts)?;
            self.collect(own, drafts)?;
        }
        Ok(())
    }

    fn sample(&mut self, readings: &[Reading], sequences: &mut Sequences, drafts: &[Vec<Token>]) -> Result<(), Halt> {
        let spec = |reading: &Reading| self.sample_spec(sequences, reading.job.sequence, &drafts[reading.number]);
        let samples = Vec::from_iter(readings.iter().map(spec));
        self.device.sample(&mut *self.model, &samples)
    }

    fn collect(&mut self, readings: &[Reading], drafts: &mut [Vec<Token>]) -> Result<(), Halt> {
        let sampled = self.device.collect(&mut || false)?.expect("nothing interrupts it");
        readings.iter().zip(sampled).for_each(|(reading, it)| drafts[reading.number].push(sampling::to_token(it)));
        Ok(())
    }

    /// Queues a step over the draft tokens at this depth. With `drafts`, it takes all up to them, and keeps none.
    fn go_deeper(&mut self, readings: &[Reading], depth: usize, drafts: Option<&[Vec<Token>]>) -> Result<(), Halt> {
        if readings.is_empty() {
            return Ok(());
        }
        let mut batch = Batch::default();
        for (sample, Reading { number, job, positions, .. }) in readings.iter().enumerate() {
            let (first, last) = (positions.end, positions.end + depth);
            batch.spans.push(match drafts {
                Some(drafts) => {
                    batch.tokens.extend(drafts[*number].iter().map(|token| token.id));
                    Span { draft_tokens: depth + 1, ..self.span(job.sequence, first..last + 1) }
                }
                None => {
                    batch.tokens.push(0);
                    Span { previous_sample: Some(sample), ..self.span(job.sequence, last..last + 1) }
                }
            });
            batch.wanted.push(batch.tokens.len() - 1);
        }
        if self.is_head {
            self.device.follow(&mut *self.model, HeadInput::Own { rows: readings.len() })?;
        }
        self.device.forward(&mut *self.model, batch)
    }

    fn sample_spec(&self, sequences: &mut Sequences, sequence: SequenceId, draft: &[Token]) -> SampleSpec {
        let sequence = sequences.get_mut(sequence);
        sequence.tokens.extend(draft.iter().map(|token| token.id));
        let mut spec = sampling::next_token(sequence, None);
        sequence.tokens.truncate(sequence.tokens.len() - draft.len());
        spec.bias.retain(|(token, _)| *token < self.vocabulary);
        SampleSpec { logprobs: spec.logprobs.map(|_| 0), ..spec }
    }
}

/// Those that draft a token at this depth. They come first.
fn at_depth<'a>(readings: &'a [Reading], depth: usize) -> &'a [Reading<'a>] {
    &readings[..readings.partition_point(|reading| reading.draft_tokens > depth)]
}
