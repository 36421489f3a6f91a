//! The sequences that a rank has been told of, so that a decode step's plan needs only a few numbers for each.

use std::collections::HashMap;

use crate::protocol::{Begin, Plan, Work};
use crate::{AdapterId, Image, PageId, Sampling, SequenceId};

#[derive(Debug)]
pub struct Sequence {
    pub tokens: Vec<u32>,
    pub prompt_length: usize,
    pub sampling: Sampling,
    pub stop_tokens: Vec<u32>,
    pub score_prompt: bool,
    pub trace: String,
    pub pages: Vec<PageId>,
    pub state: Vec<PageId>,
    pub images: Vec<Image>,
    pub adapter: Option<AdapterId>,
}

#[derive(Debug, Default)]
pub struct Sequences(HashMap<SequenceId, Sequence>);

impl Sequences {
    /// Brings the table up to date for a plan, and returns the plan's work.
    pub fn apply(&mut self, plan: Plan) -> Vec<Work> {
        for sequence in &plan.forget {
            self.0.remove(sequence);
        }
        for Begin {
            sequence,
            tokens,
            prompt_length,
            sampling,
            stop_tokens,
            score_prompt,
            trace,
            state,
            images,
            adapter,
        } in plan.begin
        {
            let prompt_length = prompt_length as usize;
            self.0.insert(
                sequence,
                Sequence {
                    tokens,
                    prompt_length,
                    sampling,
                    stop_tokens,
                    score_prompt,
                    trace,
                    pages: Vec::new(),
                    state,
                    images,
                    adapter,
                },
            );
        }
        for work in &plan.work {
            let Sequence { pages, tokens, .. } = self.get_mut(work.sequence);
            pages.extend(&work.new_pages);
            if !work.sampled.is_empty() {
                tokens.truncate(work.end as usize - work.sampled.len());
                tokens.extend(&work.sampled);
            }
        }
        plan.work
    }

    pub fn get(&self, sequence: SequenceId) -> &Sequence {
        self.0.get(&sequence).expect("a plan names only sequences that have begun")
    }

    pub fn get_mut(&mut self, sequence: SequenceId) -> &mut Sequence {
        self.0.get_mut(&sequence).expect("a plan names only sequences that have begun")
    }
}
