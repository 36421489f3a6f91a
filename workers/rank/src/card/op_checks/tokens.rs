//! From tokens to rows, and from logits to tokens.

use bulkhead_ops::{Batch, Encoding, FullBackend, NO_TOKEN, PageTable, Pick, SampleSpec, Span, Use};

use super::inputs::{Operations, batch, filled, matrix, noise, one_span, run};
use super::{ROWS, Values};

pub const WIDTH: usize = 96;

/// With an image in it.
pub fn embedding<B: FullBackend>(backend: &mut B) -> Values {
    let table = matrix(backend, 50, WIDTH, (Encoding::Bf16, 1.0))?;
    let [mut all, mut wanted, mut some] = [(); 3].map(|()| backend.tensor(1, WIDTH, Use::Exact).expect("it is small"));
    let features = vec![noise(1, 6 * WIDTH), noise(2, 6 * WIDTH)];
    let mut batch = Batch { wanted: vec![0, 5, 6, ROWS - 1], features, ..one_span(ROWS) };
    batch.tokens[3..6].fill(NO_TOKEN);
    run(backend, batch, |backend, step| {
        backend.embed((&table, 2.0), std::slice::from_ref(&(0..50)), step, &mut all).expect("there is no peer");
        backend.add_features(step, 0, false, &mut all);
        backend.select_wanted(&all, step, &mut wanted);
        backend.add_features(step, 1, true, &mut wanted);
        backend.slice_rows(&wanted, 1..4, &mut some);
    })?;
    Ok([backend.values(&all, ROWS)?, backend.values(&some, 3)?].concat())
}

/// The second step is queued before the first is collected, and takes its tokens from the first one's samples.
pub fn sampled_tokens<B: FullBackend>(backend: &mut B) -> Values {
    let table = matrix(backend, 50, WIDTH, (Encoding::Bf16, 1.0))?;
    let logits = filled(backend, 3, 50, Use::Logits, 1)?;
    let mut out = backend.tensor(1, WIDTH, Use::Exact)?;
    let forward =
        |backend: &B, step: &B::Step| backend.embed((&table, 2.0), std::slice::from_ref(&(0..50)), step, &mut out);
    let mut model = Operations { forward, logits: Some(&logits) };
    let span = |(page, previous_sample)| Span { previous_sample, ..Span::new(0..1, &PageTable::new([], [page])) };
    backend.forward(&mut model, one_span(3))?;
    backend.sample(&mut model, &vec![SampleSpec::plain(Pick::Likeliest, None); 3])?;
    backend.forward(&mut model, batch((0..).zip([Some(2), None, Some(0)]).map(span).collect()))?;
    backend.collect(&mut || false)?;
    backend.sample(&mut model, &[])?;
    backend.collect(&mut || false)?;
    Ok(backend.values(&out, 3)?)
}

/// Flat and peaked rows, with many ties, under every filter.
pub fn sampling<B: FullBackend>(backend: &mut B) -> Values {
    const VOCABULARY: usize = 5003;
    let filters = [
        (None, 1.0, 0.0),
        (Some(1), 1.0, 0.0),
        (Some(20), 1.0, 0.0),
        (Some(3000), 1.0, 0.0),
        (None, 0.9, 0.0),
        (None, 0.01, 0.0),
        (Some(300), 0.5, 0.0),
        (Some(20), 0.95, 0.1),
    ];
    let mut samples = vec![SampleSpec::plain(Pick::Likeliest, Some(20)), SampleSpec::plain(Pick::Given(5002), Some(0))];
    for (seed, temperature) in (0..).zip([0.01, 0.3, 1.0, 1.0, 50.0]) {
        for (position, (top_k, top_p, min_p)) in (0..).zip(filters) {
            let is_shaped = seed == 3;
            samples.push(SampleSpec {
                pick: Pick::Sample { temperature, top_k, top_p, min_p, seed, position },
                bias: if is_shaped { (0..40).map(|index| (index * 125, 3.0)).collect() } else { Vec::new() },
                repeated: is_shaped.then(|| ((0..5000).step_by(3).collect(), 1.5)),
                allowed: is_shaped.then(|| (1000..4100).step_by(5).collect()),
                logprobs: Some(position as usize % 3),
            });
        }
    }
    let coarse = noise(1, samples.len() * VOCABULARY);
    let fine = noise(2, samples.len() * VOCABULARY);
    let logit = |at: usize| 8.0 * coarse[at].powi(3) + if (at / VOCABULARY).is_multiple_of(3) { 0.0 } else { fine[at] };
    let mut logits = backend.tensor(1, VOCABULARY, Use::Logits)?;
    backend.fill(&Vec::from_iter((0..coarse.len()).map(logit)), &mut logits)?;
    let mut model = Operations { forward: |_: &B, _: &B::Step| Ok(()), logits: Some(&logits) };
    let sampled = backend.run(&mut model, one_span(samples.len()), &samples)?;
    let scored = sampled
        .into_iter()
        .flat_map(|sampled| [(sampled.token, sampled.logprob.unwrap_or(0.0))].into_iter().chain(sampled.top));
    Ok(scored.flat_map(|(token, logprob)| [token as f32 / 256.0, logprob]).collect())
}
