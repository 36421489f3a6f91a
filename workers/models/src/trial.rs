//! Runs one sequence through a model, for comparing one back end or one way of batching with another.

use bulkhead_ops::{Batch, CacheShape, Executor, Halt, Model, PageTable, Pick, SampleSpec, Sampled, Span};

pub struct Trial<'a> {
    pub tokens: &'a [u32],
    pub cache: CacheShape,
}

impl Trial<'_> {
    /// The pool must have this many.
    pub fn pages(&self) -> usize {
        self.tokens.len().div_ceil(self.cache.page_tokens) + self.cache.state_pages
    }

    /// A sample of some kind from every position, computed in chunks of these sizes in turn.
    pub fn samples<B: Executor>(
        &self,
        model: &mut dyn Model<B>,
        backend: &mut B,
        chunks: &[usize],
    ) -> Result<Vec<Sampled>, Halt> {
        self.run(model, backend, chunks, |position| sample_at(position, self.tokens))
    }

    /// The log-probability of each token after the first.
    pub fn scores<B: Executor>(
        &self,
        model: &mut dyn Model<B>,
        backend: &mut B,
        chunks: &[usize],
    ) -> Result<Vec<f32>, Halt> {
        let next =
            |position: usize| SampleSpec::plain(Pick::Given(self.tokens[(position + 1) % self.tokens.len()]), Some(0));
        let sampled = self.run(model, backend, chunks, next)?;
        Ok(sampled[..sampled.len() - 1].iter().filter_map(|sampled| sampled.logprob).collect())
    }

    fn run<B: Executor>(
        &self,
        model: &mut dyn Model<B>,
        backend: &mut B,
        chunks: &[usize],
        sample_at: impl Fn(usize) -> SampleSpec,
    ) -> Result<Vec<Sampled>, Halt> {
        let all = Vec::from_iter((0..self.pages() as u32).rev());
        let mut sampled = Vec::new();
        let (state, pages) = all.split_at(self.cache.state_pages);
        let table = PageTable::new(state.iter().copied(), pages.iter().copied());
        for size in chunks.iter().cycle() {
            let positions = sampled.len()..self.tokens.len().min(sampled.len() + size);
            if positions.is_empty() {
                break;
            }
            let samples: Vec<_> = positions.clone().map(&sample_at).collect();
            let batch = Batch {
                tokens: self.tokens[positions.clone()].to_vec(),
                spans: vec![Span::new(positions, &table)],
                wanted: (0..samples.len()).collect(),
                ..Batch::default()
            };
            sampled.extend(backend.run(model, batch, &samples)?);
        }
        Ok(sampled)
    }
}

/// Every kind of sample comes in turn.
fn sample_at(position: usize, tokens: &[u32]) -> SampleSpec {
    let sample = |top_k, top_p, min_p| Pick::Sample {
        temperature: 1.5,
        top_k,
        top_p,
        min_p,
        seed: 7,
        position: position as u32,
    };
    let picks = [
        Pick::Given(tokens[position]),
        Pick::Likeliest,
        sample(None, 1.0, 0.0),
        sample(Some(5), 1.0, 0.0),
        sample(None, 0.3, 0.0),
        sample(None, 1.0, 0.5),
        sample(Some(40), 0.5, 0.0),
    ];
    let bias = if position.is_multiple_of(5) { vec![(tokens[0], 3.0), (tokens[position], 4.0)] } else { Vec::new() };
    let repeated = position.is_multiple_of(3).then(|| (tokens[..position].iter().copied().collect(), 1.3));
    let allowed = position.is_multiple_of(4).then(|| tokens[..=position].iter().copied().collect());
    SampleSpec { pick: picks[position % picks.len()], bias, repeated, allowed, logprobs: Some(3) }
}
