//! Carries out a group's plans on one rank.
//!
//! `submit` queues a step's forward pass, and `collect` returns its result. The next step may be submitted in between:
//! a stream's token that is not known yet then goes from one step to the next on the device. A step's samples, with
//! their masks and penalties, need the tokens before them, so they are made later, while its forward pass runs.

mod drafter;
#[cfg(test)]
mod drafter_tests;
mod images;
mod pooling;
mod sampling;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bulkhead_core::protocol::{Mask, MaskedSample, Plan, Produced, StepResult, Work};
use bulkhead_core::rank::{Sequence, Sequences};
use bulkhead_core::{SequenceId, StepId, Token};
use bulkhead_models::{ImageEncoder, Pooled, Pooler};
use bulkhead_ops::{
    AdaptedRows, Batch, Collective, Executor, FullBackend, Halt, JointStep, Model, PageTable, Sampled, Span, TokenSet,
};
pub use drafter::Drafter;

use crate::collective::StageLink;

pub struct Runner<B: Executor> {
    /// Before the model, so that a collective is aborted before any memory is freed.
    device: B,
    model: Box<dyn Model<B>>,
    /// For a model that embeds or reranks.
    pooler: Option<Pooler>,
    tower: Option<Box<dyn ImageEncoder>>,
    drafter: Option<Drafter<B>>,
    adapter_folder: PathBuf,
    stage_link: Option<StageLink>,
    sequences: Sequences,
    residents: HashMap<SequenceId, Resident>,
    /// Submitted and not collected, the oldest first. There are at most two.
    steps: VecDeque<Step>,
}

/// What the device has of a sequence.
struct Resident {
    table: Arc<PageTable>,
    /// The sample that will give its next token, in a step that has not been collected.
    pending: Option<(StepId, usize)>,
    pooled: Pooled,
    image: images::Unfinished,
}

struct Step {
    id: StepId,
    tasks: Vec<Task>,
    is_sampled: bool,
}

/// One piece of work. Its samples are first those that score known tokens, and then those for new ones.
struct Task {
    work: Work,
    /// Its page table's, which tells the sequence from a later one with the same id.
    table_id: u64,
    /// The positions of the tokens that it scores.
    scored: Range<usize>,
    /// The positions whose states are pooled.
    pooled: Range<usize>,
    sample_count: usize,
    /// The rest had no mask, and are thrown away.
    valid_samples: usize,
    first_row: usize,
}

impl<B: FullBackend> Runner<B> {
    pub fn new(device: B, model: Box<dyn Model<B>>, pooler: Option<Pooler>) -> Self {
        Self {
            device,
            model,
            pooler,
            tower: None,
            drafter: None,
            adapter_folder: PathBuf::new(),
            stage_link: None,
            sequences: Sequences::default(),
            residents: HashMap::new(),
            steps: VecDeque::new(),
        }
    }

    pub fn with_tower(self, tower: Option<Box<dyn ImageEncoder>>) -> Self {
        Self { tower, ..self }
    }

    pub fn with_drafter(self, drafter: Option<Drafter<B>>) -> Self {
        Self { drafter, ..self }
    }

    pub fn with_adapters_in(self, folder: &Path) -> Self {
        Self { adapter_folder: folder.to_owned(), ..self }
    }

    /// Begins an epoch. It may return a warning for the log.
    pub fn join(
        &mut self,
        collective: Box<dyn Collective>,
        stage_link: Option<StageLink>,
    ) -> Result<Option<String>, Halt> {
        self.forget();
        self.stage_link = stage_link;
        self.device.join(&mut *self.model, collective)
    }

    /// Of every sequence and step. Unless no step was under way, the next call must be `join`.
    pub fn forget(&mut self) {
        self.sequences = Sequences::default();
        self.residents.clear();
        self.steps.clear();
        self.drafter.iter_mut().for_each(Drafter::forget_all);
    }

    pub fn sequence(&self, id: SequenceId) -> &Sequence {
        self.sequences.get(id)
    }

    /// Otherwise a later stage samples.
    fn is_last_stage(&self) -> bool {
        self.stage_link.as_ref().is_none_or(|link| link.shard.is_last_stage())
    }

    /// A test of whether a plan can be submitted before the step that is under way is collected.
    fn can_follow(&self) -> impl Fn(&Plan) -> bool + use<B> {
        // How many draft tokens were right decides where a sequence goes on. States to pool, or for another
        // stage, would be overwritten.
        let is_plain = |task: &Task| task.work.draft_tokens.is_empty() && task.work.drafting.is_none();
        let is_known = self.steps.len() == 1 && self.steps[0].tasks.iter().all(is_plain);
        let most_rows =
            self.device.most_queued_rows().filter(|_| is_known && self.pooler.is_none() && self.stage_link.is_none());
        // The host waits for an image's features, and for the rows' adapters to reach the device.
        move |plan| {
            let rows = plan.joint.map_or_else(|| plan.work.iter().map(Work::rows).sum(), |joint| joint.rows);
            let has_image = plan.joint.map_or_else(|| plan.work.iter().any(|it| it.has_image), |it| it.has_image);
            let has_adapter = plan.joint.map_or_else(|| plan.work.iter().any(|it| it.has_adapter), |it| it.has_adapter);
            most_rows.is_some_and(|most| rows as usize <= most) && !has_image && !has_adapter
        }
    }

    /// If a step is under way, the plan must have passed the test that `collect` offers.
    pub fn submit(&mut self, plan: Plan) -> Result<(), Halt> {
        self.sample(&[])?;
        let id = plan.step;
        for sequence in &plan.forget {
            self.residents.remove(sequence);
            self.drafter.iter_mut().for_each(|drafter| drafter.forget(*sequence));
        }
        for begin in &plan.begin {
            let table = PageTable::new(begin.state.iter().map(|page| page.0), []);
            self.residents.insert(
                begin.sequence,
                Resident { table, pending: None, pooled: Pooled::default(), image: Default::default() },
            );
        }
        let joint = plan.joint.map(|it| JointStep {
            rows: it.rows as usize,
            span_tokens: it.span_tokens as usize,
            has_image: it.has_image,
            has_adapter: it.has_adapter,
        });
        let work = self.sequences.apply(plan);
        let mut batch = Batch { joint, ..Batch::default() };
        let (mut tasks, mut adapted) = (Vec::new(), Vec::new());
        for work in work {
            let (first_row, first_wanted) = (batch.tokens.len(), batch.wanted.len());
            let adapter = self.sequences.get(work.sequence).adapter;
            tasks.push(self.add_work(&mut batch, id, work)?);
            adapted.extend(adapter.map(|adapter| AdaptedRows {
                adapter: self.adapter_folder.join(adapter.file()).into(),
                rows: first_row..batch.tokens.len(),
                wanted: first_wanted..batch.wanted.len(),
            }));
        }
        batch.has_adapter = !adapted.is_empty();
        self.steps.push_back(Step { id, tasks, is_sampled: false });
        if let Some(link) = &self.stage_link {
            for tensor in self.model.stage_tensors() {
                link.receive()?.map(|values| self.device.fill(&values, tensor)).transpose()?;
            }
        }
        if batch.has_adapter {
            let cannot_load = |error| Halt::Device(format!("cannot load an adapter: {error}"));
            self.model.use_adapters(&self.device, adapted).map_err(cannot_load)?;
        }
        self.device.forward(&mut *self.model, batch)
    }

    /// Waits for the oldest step. It is `None` if `has_next` finds, with the test that it is given, a plan to submit
    /// first.
    pub fn collect(
        &mut self,
        mut has_next: impl FnMut(&dyn Fn(&Plan) -> bool) -> bool,
    ) -> Result<Option<StepResult>, Halt> {
        self.sample(&[])?;
        let can_follow = self.can_follow();
        let Some(sampled) = self.device.collect(&mut || has_next(&can_follow))? else { return Ok(None) };
        let Step { id, tasks, .. } = self.steps.pop_front().expect("a step is under way");
        if let Some(link) = self.stage_link.as_ref().filter(|_| !self.is_last_stage()) {
            let rows = tasks.iter().map(|task| task.work.rows() as usize).sum();
            for tensor in self.model.stage_tensors() {
                link.send(&self.device.values(tensor, rows)?);
            }
            return Ok(Some(StepResult { step: id, produced: Vec::new() }));
        }
        let mut produced = vec![Produced::default(); tasks.len()];
        let mut sampled = sampled.into_iter();
        tasks.iter().zip(&mut produced).for_each(|(task, produced)| self.finish_task(id, task, &mut sampled, produced));
        self.pool(&tasks, &mut produced)?;
        self.draft(&tasks, &mut produced)?;
        Ok(Some(StepResult { step: id, produced }))
    }

    fn draft(&mut self, tasks: &[Task], produced: &mut [Produced]) -> Result<(), Halt> {
        let Some(drafter) = &mut self.drafter else { return Ok(()) };
        let (jobs, produced): (Vec<_>, Vec<_>) =
            Iterator::unzip(tasks.iter().zip(produced).filter_map(|(task, produced)| {
                let Work { sequence, start, end, drafting, .. } = task.work;
                let computed = start as usize..end as usize + produced.tokens.len().saturating_sub(1);
                Some((drafter::Job { sequence, drafting: drafting?, computed, first_row: task.first_row }, produced))
            }));
        let drafts = drafter.run(&jobs, &mut self.sequences, self.model.hidden_states().as_deref())?;
        produced.into_iter().zip(drafts).for_each(|(produced, draft)| produced.draft_tokens = draft);
        Ok(())
    }

    fn pool(&mut self, tasks: &[Task], produced: &mut [Produced]) -> Result<(), Halt> {
        let Some(pooler) = &self.pooler else { return Ok(()) };
        let mut states = pooling::States::new(tasks.iter().map(|task| task.pooled.len()).sum());
        for (Task { work, pooled: positions, .. }, produced) in tasks.iter().zip(produced) {
            let pooled = &mut self.residents.get_mut(&work.sequence).expect("no later plan has ended it").pooled;
            states.pool((&mut self.device, &mut *self.model), pooler, positions.clone(), pooled)?;
            let length = self.sequences.get(work.sequence).tokens.len();
            if work.end as usize == length {
                produced.pooled = pooler.finish(std::mem::take(pooled), length);
                produced.tokens.push(Token::default());
            }
        }
        Ok(())
    }

    fn add_work(&mut self, batch: &mut Batch, step: StepId, work: Work) -> Result<Task, Halt> {
        let samples = self.is_last_stage();
        let sequence = self.sequences.get(work.sequence);
        let resident = self.residents.get_mut(&work.sequence).expect("it has begun");
        if !work.new_pages.is_empty() {
            resident.table.extend(work.new_pages.iter().map(|page| page.0));
        }
        let start = work.start as usize;
        let end = work.end as usize;
        let first_row = batch.tokens.len();
        let known = sequence.tokens.len() + usize::from(resident.pending.is_some());
        let previous_sample = resident.pending.filter(|_| end == known).map(|(_, spec)| spec);
        match previous_sample {
            Some(_) => batch.tokens.push(0),
            None => batch.tokens.extend(&sequence.tokens[start..end]),
        }
        assert_eq!(batch.tokens.len() - first_row, end - start, "a token that is not known yet comes alone");
        batch.tokens.extend(&work.draft_tokens);

        let scored = start + 1..if sequence.score_prompt && samples { sequence.prompt_length.min(end + 1) } else { 0 };
        let sample_count =
            if samples && end == known && self.pooler.is_none() { 1 + work.draft_tokens.len() } else { 0 };
        let pooled = self.pooler.as_ref().filter(|_| samples).map_or(0..0, |pooler| pooler.wanted(start..end, known));
        batch.wanted.extend(pooled.clone().map(|position| first_row + position - start));
        batch.wanted.extend(first_row..first_row + scored.len());
        batch.wanted.extend(batch.tokens.len() - sample_count..batch.tokens.len());
        if sample_count > 0 {
            resident.pending = Some((step, batch.wanted.len() - sample_count));
        }
        let state = resident.table.state();
        batch.restores.extend(work.restore.iter().zip(state).map(|(point, own)| (point.0, *own)));
        batch.saves.extend(state.iter().zip(&work.save).map(|(own, point)| (*own, point.0)));
        let draft_tokens = work.draft_tokens.len();
        batch.spans.push(Span {
            previous_sample,
            draft_tokens,
            ..Span::new(start..end + draft_tokens, &resident.table)
        });
        if let Some(tower) = self.tower.as_deref_mut().filter(|_| !sequence.images.is_empty()) {
            images::add_to(batch, &sequence.images, tower, &mut resident.image)?;
        }
        Ok(Task { table_id: resident.table.id(), work, scored, pooled, sample_count, valid_samples: 0, first_row })
    }

    /// While this is so, the next call must be `sample`.
    pub fn awaits_masks(&self) -> bool {
        let is_masked = |step: &Step| !step.is_sampled && step.tasks.iter().any(|task| task.work.is_masked);
        self.is_last_stage() && self.steps.front().is_some_and(is_masked)
    }

    /// Queues the oldest step's samples, unless that has been done.
    pub fn sample(&mut self, masks: &[Mask]) -> Result<(), Halt> {
        let Some(step) = self.steps.front_mut().filter(|step| !step.is_sampled) else { return Ok(()) };
        let masks: HashMap<_, _> =
            masks.iter().flat_map(|mask| mask.samples.iter().map(|sample| (*sample, &mask.allowed))).collect();
        let mut samples = Vec::with_capacity(step.tasks.len());
        for Task { work, scored, sample_count, valid_samples, .. } in &mut step.tasks {
            let sequence = self.sequences.get_mut(work.sequence);
            samples.extend(scored.clone().map(|position| sampling::known_token(sequence, position)));
            if *sample_count == 0 {
                continue;
            }
            let mask = |depth: usize| masks.get(&MaskedSample { sequence: work.sequence, depth: depth as u32 });
            *valid_samples = (0..*sample_count).take_while(|depth| !work.is_masked || mask(*depth).is_some()).count();
            // A token is sampled after each draft token, as if that were known already.
            for depth in 0..*sample_count {
                samples.push(sampling::next_token(sequence, mask(depth).map(|bits| TokenSet(bits.to_vec()))));
                sequence.tokens.extend(work.draft_tokens.get(depth));
            }
            sequence.tokens.truncate(sequence.tokens.len() - work.draft_tokens.len());
        }
        step.is_sampled = true;
        self.device.sample(&mut *self.model, &samples)
    }

    fn finish_task(
        &mut self,
        step: StepId,
        task: &Task,
        sampled: &mut impl Iterator<Item = Sampled>,
        produced: &mut Produced,
    ) {
        produced.prompt_scores.extend(sampled.by_ref().take(task.scored.len()).map(sampling::to_token));
        for token in sampled.take(task.sample_count).map(sampling::to_token) {
            if produced.tokens.len() < task.valid_samples && task.work.goes_on_after(&produced.tokens) {
                produced.tokens.push(token);
            }
        }
        // The next plan may have ended the sequence already.
        if let Some(resident) = self.residents.get_mut(&task.work.sequence)
            && resident.table.id() == task.table_id
        {
            self.sequences.get_mut(task.work.sequence).tokens.extend(produced.tokens.iter().map(|token| token.id));
            resident.pending.take_if(|(of, _)| *of == step);
        }
    }
}
