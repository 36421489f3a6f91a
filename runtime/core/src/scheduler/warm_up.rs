//! The first steps of an epoch. They prove that every rank works, and time the group if it has not been timed yet.

use super::{CostModel, CostShape, SchedulerConfig};
use crate::kv::{CacheConfig, CacheLayout, PagePool, Pages};
use crate::protocol::{Begin, Plan, Work};
use crate::{Sampling, SequenceId};

/// A step this many times longer than a one-token step is taken to be bound by arithmetic.
const ARITHMETIC_BOUND: f64 = 4.0;
const FIRST_CHUNK_TOKENS: u32 = 48;

#[derive(Debug)]
pub struct WarmUp {
    pages: Pages,
    layout: CacheLayout,
    max_tokens: u32,
    vocabulary: u32,
    shape: CostShape,
    known: Option<CostModel>,
    probe: Probe,
}

#[derive(Clone, Copy, Debug)]
enum Probe {
    /// It pays for cold caches, so its time says little.
    First,
    OneToken,
    Chunk {
        tokens: u32,
        one_token_s: f64,
    },
}

pub enum WarmUpProgress {
    Run(Plan),
    Done(CostModel),
}

impl WarmUp {
    pub fn new(config: &SchedulerConfig, page_pool: &PagePool, known: Option<CostModel>) -> Self {
        let CacheConfig { layout, device_pages, .. } = page_pool.config();
        Self {
            pages: page_pool.no_pages(),
            layout,
            max_tokens: config.max_chunk_tokens.min(layout.longest(device_pages)),
            vocabulary: config.vocabulary,
            shape: config.cost_shape,
            known,
            probe: Probe::First,
        }
    }

    /// `took_s` is how long the last plan took, if there was one.
    pub fn next(&mut self, took_s: Option<f64>) -> WarmUpProgress {
        self.probe = match (self.probe, took_s, self.known) {
            (probe, None, _) => probe,
            (_, Some(_), Some(known)) => return WarmUpProgress::Done(known),
            (Probe::First, Some(_), None) => Probe::OneToken,
            (Probe::OneToken, Some(one_token_s), None) => {
                Probe::Chunk { tokens: FIRST_CHUNK_TOKENS.min(self.max_tokens), one_token_s }
            }
            (Probe::Chunk { tokens, one_token_s }, Some(took_s), None) => {
                if took_s >= ARITHMETIC_BOUND * one_token_s || tokens == self.max_tokens {
                    let token_s = took_s / f64::from(tokens);
                    return WarmUpProgress::Done(CostModel::calibrated(self.shape, one_token_s, token_s));
                }
                Probe::Chunk { tokens: (2 * tokens).min(self.max_tokens), one_token_s }
            }
        };
        WarmUpProgress::Run(self.plan())
    }

    fn plan(&mut self) -> Plan {
        let length = if let Probe::Chunk { tokens, .. } = self.probe { tokens } else { 1 };
        assert!(self.pages.grow_to(self.layout.pages(length)), "no sub-request holds a page during a warm-up");
        let sequence = SequenceId(0);
        // Equal tokens would all go to the same experts, and a mixture would seem cheaper than it is.
        let tokens = (0..length).map(|position| position.wrapping_mul(7919) % self.vocabulary).collect();
        let sampling = Sampling { temperature: 0.0, ..Sampling::default() };
        Plan {
            begin: vec![Begin {
                sequence,
                tokens,
                prompt_length: length,
                sampling,
                state: self.pages.state().to_vec(),
                ..Begin::default()
            }],
            work: vec![Work { sequence, end: length, new_pages: self.pages.ids().to_vec(), ..Work::default() }],
            ..Plan::default()
        }
    }
}
