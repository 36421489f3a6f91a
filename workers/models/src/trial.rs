//! Runs one sequence through a model, for comparing one back end or one way of batching with another.

use bulkhead_ops::{Batch, CacheShape, Draw, Drawn, Executor, Halt, Model, PageTable, Pick, Span};

pub struct Trial<'a> {
    pub tokens: &'a [u32],
    pub cache: CacheShape,
}

impl Trial<'_> {
    /// The pool must have this many.
    pub fn pages(&self) -> usize {
        self.tokens.len().div_ceil(self.cache.page_tokens) + self.cache.state_pages
    }

    /// A draw of some kind from every position, computed in chunks of these sizes in turn.
    pub fn draws<B: Executor>(
        &self,
        model: &mut dyn Model<B>,
        backend: &mut B,
        chunks: &[usize],
    ) -> Result<Vec<Drawn>, Halt> {
        self.run(model, backend, chunks, |position| draw_at(position, self.tokens))
    }

    /// The log-probability of each token after the first.
    pub fn scores<B: Executor>(
        &self,
        model: &mut dyn Model<B>,
        backend: &mut B,
        chunks: &[usize],
    ) -> Result<Vec<f32>, Halt> {
        let next = |position: usize| Draw::plain(Pick::Given(self.tokens[(position + 1) % self.tokens.len()]), Some(0));
        let drawn = self.run(model, backend, chunks, next)?;
        Ok(drawn[..drawn.len() - 1].iter().filter_map(|drawn| drawn.logprob).collect())
    }

    fn run<B: Executor>(
        &self,
        model: &mut dyn Model<B>,
        backend: &mut B,
        chunks: &[usize],
        draw_at: impl Fn(usize) -> Draw,
    ) -> Result<Vec<Drawn>, Halt> {
        let (all, mut drawn) = (Vec::from_iter((0..self.pages() as u32).rev()), Vec::new());
        let (state, pages) = all.split_at(self.cache.state_pages);
        let table = PageTable::new(state.iter().copied(), pages.iter().copied());
        for size in chunks.iter().cycle() {
            let positions = drawn.len()..self.tokens.len().min(drawn.len() + size);
            if positions.is_empty() {
                break;
            }
            let draws: Vec<_> = positions.clone().map(&draw_at).collect();
            let batch = Batch {
                tokens: self.tokens[positions.clone()].to_vec(),
                spans: vec![Span::new(positions, &table)],
                wanted: (0..draws.len()).collect(),
                ..Batch::default()
            };
            drawn.extend(backend.run(model, batch, &draws)?);
        }
        Ok(drawn)
    }
}

/// Every kind of draw comes in turn.
fn draw_at(position: usize, tokens: &[u32]) -> Draw {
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
    Draw { pick: picks[position % picks.len()], bias, repeated, allowed, logprobs: Some(3) }
}
