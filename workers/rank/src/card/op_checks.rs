//! Holds each operation on a card to the same operation on the CPU, at sizes that fill no tile.

use std::ops::Range;
use std::sync::Arc;

use anyhow::ensure;
use bulkhead_cpu::{Cpu, KvPages, Path, Pool};
use bulkhead_cuda::{Choices, Cuda, DevicePages, Kernels, Settings};
use bulkhead_ops::{
    Aborted, Adjustment, Backend, Batch, CacheShape, Choice, Compressor, Connection, Context, Embeddings, Encoding,
    Entries, ExpertRows, FullBackend, HeadNorm, Heads, Inspect, LayerNorm, Model, Output, PageTable, Pick, Precision,
    Ring, Rotation, Routing, SampleSpec, Span, Use, mix,
};

const MAX_ROWS: usize = 320;
const POOL_PAGES: usize = 64;
const ROWS: usize = 37;
/// Only the order of a sum differs.
const F32: f32 = 1e-4;
/// The card rounds the result to bf16.
const BF16: f32 = 4e-3;
/// It also rounds what goes into each product.
const ROUNDED: f32 = 2e-2;

type Values = anyhow::Result<Vec<f32>>;

trait Subject: FullBackend + Inspect {}

impl<B: FullBackend + Inspect> Subject for B {}

pub struct Check {
    pub name: String,
    /// Of each value's size, or of the typical size if that is more.
    tolerance: f32,
    cache: CacheShape,
    heads: Option<Heads>,
    on_cpu: Box<dyn Fn(&mut Cpu) -> Values>,
    on_card: Box<dyn Fn(&mut Cuda) -> Values>,
}

macro_rules! check {
    ($name:expr, $tolerance:expr, $function:ident($($argument:expr),*)) => {
        Check {
            name: $name.into(),
            tolerance: $tolerance,
            cache: bulkhead_ops::CacheSpec::full_attention(1, 1, 32, Precision::Bf16).map().shape,
            heads: None,
            on_cpu: Box::new(move |backend| $function(backend, $($argument),*)),
            on_card: Box::new(move |backend| $function(backend, $($argument),*)),
        }
    };
}

pub fn all() -> Vec<Check> {
    let gated = Output::SwiGlu { column: 0, limit: 1.5 };
    let mut checks = vec![
        check!("embedding", 0.0, embedding()),
        check!("tokens from the step before", 0.0, sampled_tokens()),
        check!("norm", BF16, norm()),
        check!("bf16 product", F32, product((Encoding::Bf16, 1.0), Output::Store(16), Use::Exact, 1)),
        check!("bf16 product, added", F32, product((Encoding::Bf16, 1.0), Output::Add(16), Use::Exact, 1)),
        check!("bf16 product, gated", BF16, product((Encoding::Bf16, 1.0), gated, Use::Operand, 1)),
        check!("bf16 product, in parts", BF16, product((Encoding::Bf16, 1.0), Output::Store(0), Use::Operand, 3)),
    ];
    for (name, encoding, scales) in
        [("fp8", Encoding::Fp8, [1.003e-3, 3e4, 7e-18]), ("fp4", Encoding::Fp4, [0.25, 4096.0, 2_f32.powi(-60)])]
    {
        // The card keeps 16 bits of an fp8 scale, so a weight that is near a tie may round the other way.
        let tolerance = if encoding == Encoding::Fp8 { BF16 } else { F32 };
        let check = |scale: f32| {
            check!(
                format!("{name} product, scales near {scale:.0e}"),
                tolerance,
                product((encoding, scale), Output::Store(0), Use::Exact, 1)
            )
        };
        checks.extend(scales.map(check));
    }
    for (name, router) in [("softmax", Router::Softmax), ("softplus", Router::Softplus), ("token", Router::Token)] {
        checks.push(check!(format!("experts, by {name}"), ROUNDED, experts(router)));
    }
    for (size, query) in [(64, 2..20), (96, 0..1), (128, 3..9), (256, 0..2), (576, 0..2)] {
        let heads = Heads { query, queries_per_kv: if size == 64 { 20 } else { 4 }, size, is_causal: true };
        checks.push(attention_check(format!("rotation and attention, heads of {size}"), heads));
    }
    checks.extend(for_encoders());
    checks.extend([
        check!("sampling", 1e-5, sampling()),
        check!("hyper-connections", F32, streams()),
        Check { cache: COMPRESSED_CACHE, ..check!("compressed attention", ROUNDED, compressed_attention()) },
    ]);
    checks
}

pub fn for_encoders() -> [Check; 2] {
    let heads = Heads { query: 1..3, queries_per_kv: 1, size: 32, is_causal: false };
    [attention_check("attention in both directions".into(), heads), check!("an encoder's layers", ROUNDED, encoder())]
}

fn attention_check(name: String, heads: Heads) -> Check {
    let cache = bulkhead_ops::CacheSpec::full_attention(2, heads.kv().len(), heads.size, Precision::Bf16).map().shape;
    let own = heads.clone();
    let other = heads.clone();
    let on_cpu = Box::new(move |it: &mut Cpu| attention(it, &own));
    let on_card = Box::new(move |it: &mut Cuda| attention(it, &other));
    Check { name, tolerance: ROUNDED, cache, heads: Some(heads), on_cpu, on_card }
}

impl Check {
    pub fn run(&self, kernels: &Kernels) -> anyhow::Result<String> {
        let mut cpu = Cpu::new(Path::Portable, Pool::fixed(1), Arc::new(KvPages::new(self.cache, POOL_PAGES)?), 0)?;
        let pages = Arc::new(DevicePages::new(kernels, self.cache, POOL_PAGES, 0)?);
        let settings = Settings::alone(self.heads.clone(), MAX_ROWS, POOL_PAGES * self.cache.page_tokens);
        let expected = (self.on_cpu)(&mut cpu)?;
        let got = (self.on_card)(&mut Cuda::new(kernels, pages, settings, Choices::default())?)?;
        let typical = expected.iter().map(|value| value.abs()).sum::<f32>() / expected.len() as f32;
        ensure!(typical > 0.0 && got.len() == expected.len(), "there is nothing to compare");
        let errors =
            got.iter().zip(&expected).map(|(got, expected)| (got - expected).abs() / expected.abs().max(typical));
        let largest = errors.max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap_or(0.0);
        let percent = 100.0 * largest;
        let limit = 100.0 * self.tolerance;
        ensure!(largest <= self.tolerance, "a value is {percent:.4}% off the CPU's, and the limit is {limit:.4}%");
        Ok(if largest == 0.0 { "equal to the CPU's".into() } else { format!("within {percent:.4}% of the CPU's") })
    }
}

/// Between -1 and 1, and exact in bf16.
fn noise(seed: u64, count: usize) -> Vec<f32> {
    (0..count as u64).map(|index| f32::from(mix(mix(seed) ^ index) as i8) / 128.0).collect()
}

fn filled<B: Subject>(backend: &B, rows: usize, columns: usize, usage: Use, seed: u64) -> anyhow::Result<B::Tensor> {
    let mut tensor = backend.tensor(1, columns, usage)?;
    backend.fill(&noise(seed, rows * columns), &mut tensor)?;
    Ok(tensor)
}

fn matrix<B: Subject>(
    backend: &B,
    outputs: usize,
    inputs: usize,
    (encoding, scale): (Encoding, f32),
) -> anyhow::Result<B::Matrix> {
    let words = encoding.row_words(inputs);
    let slab_words = encoding.slab_words();
    let word = |row: usize, index: usize| {
        let bits = mix((row * words + index) as u64) as u32;
        match encoding {
            Encoding::Bf16 | Encoding::Int8 => bits & 0x80ff_80ff | 0x3d00_3d00,
            _ if index % (slab_words + 1) == slab_words => (scale * (1 << ((row / 16 + index) % 3)) as f32).to_bits(),
            // No code is a NaN.
            Encoding::Fp8 => bits & !(bits >> 1 & 0x0101_0101),
            Encoding::Fp4 => bits,
        }
    };
    Ok(backend.load_matrix(outputs, inputs, encoding, &|rows: Range<usize>, out: &mut [u32]| {
        out.iter_mut().enumerate().for_each(|(at, out)| *out = word(rows.start + at / words, at % words));
        Ok(())
    })?)
}

fn rotation<B: Subject>(backend: &B, pairs: usize) -> anyhow::Result<Rotation<B::Vector>> {
    let frequencies = (0..pairs).map(|pair| 1e4_f32.powf(-(pair as f32) / pairs as f32)).collect();
    Ok(Rotation { frequencies: backend.load_vector(frequencies)?, magnitude: 1.1 })
}

fn batch(spans: Vec<Span>) -> Batch {
    let rows = spans.iter().map(|span| span.positions.len() as u32).sum();
    Batch { tokens: (0..rows).map(|row| row * 7 % 50).collect(), spans, ..Batch::default() }
}

fn one_span(rows: usize) -> Batch {
    batch(vec![Span::new(0..rows, &PageTable::new([], 0..POOL_PAGES as u32))])
}

/// A model that is only some operations.
struct Operations<'a, B: Backend, F> {
    forward: F,
    logits: Option<&'a B::Tensor>,
}

impl<B: Backend, F: FnMut(&B, &B::Step) -> Result<(), Aborted>> Model<B> for Operations<'_, B, F> {
    fn forward(&mut self, backend: &B, step: &B::Step) -> Result<(), Aborted> {
        (self.forward)(backend, step)
    }

    fn logits(&mut self, _: &B, _: Range<usize>) -> Result<&B::Tensor, Aborted> {
        self.logits.ok_or(Aborted)
    }
}

fn run<B: Subject>(backend: &mut B, batch: Batch, mut operations: impl FnMut(&B, &B::Step)) -> anyhow::Result<()> {
    let forward = |backend: &B, step: &B::Step| {
        operations(backend, step);
        Ok(())
    };
    Ok(backend.run(&mut Operations { forward, logits: None }, batch, &[]).map(drop)?)
}

fn embedding<B: Subject>(backend: &mut B) -> Values {
    let table = matrix(backend, 50, 96, (Encoding::Bf16, 1.0))?;
    let [mut all, mut wanted, mut some] = [(); 3].map(|()| backend.tensor(1, 96, Use::Exact).expect("it is small"));
    run(backend, Batch { wanted: vec![0, 5, 6, ROWS - 1], ..one_span(ROWS) }, |backend, step| {
        backend.embed(&table, std::slice::from_ref(&(0..50)), step, &mut all).expect("there is no peer");
        backend.select_wanted(&all, step, &mut wanted);
        backend.slice_rows(&wanted, 1..4, &mut some);
    })?;
    Ok([backend.values(&all, ROWS)?, backend.values(&some, 3)?].concat())
}

/// The second step is queued before the first is collected, and takes its tokens from the first one's samples.
fn sampled_tokens<B: Subject>(backend: &mut B) -> Values {
    let table = matrix(backend, 50, 96, (Encoding::Bf16, 1.0))?;
    let logits = filled(backend, 3, 50, Use::Logits, 1)?;
    let mut out = backend.tensor(1, 96, Use::Exact)?;
    let forward = |backend: &B, step: &B::Step| backend.embed(&table, std::slice::from_ref(&(0..50)), step, &mut out);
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

fn norm<B: Subject>(backend: &mut B) -> Values {
    const COLUMNS: usize = 2144;
    let x = filled(backend, ROWS, COLUMNS, Use::Exact, 1)?;
    let weights = backend.load_vector(noise(2, COLUMNS))?;
    let mut out = backend.tensor(1, COLUMNS, Use::Operand)?;
    run(backend, one_span(ROWS), |backend, _| backend.rms_norm(&x, &weights, 0.1, &mut out))?;
    Ok(backend.values(&out, ROWS)?)
}

fn product<B: Subject>(backend: &mut B, weights: (Encoding, f32), output: Output, usage: Use, parts: usize) -> Values {
    const INPUTS: usize = 160;
    const OUTPUTS: usize = 96;
    let columns = match output {
        Output::Store(first) | Output::Add(first) => first + parts * OUTPUTS,
        Output::SwiGlu { .. } => OUTPUTS / 2,
    };
    let x = filled(backend, ROWS, parts * INPUTS, Use::Operand, 1)?;
    let weights = matrix(backend, parts * OUTPUTS, INPUTS, weights)?;
    let mut out = filled(backend, ROWS, columns, usage, 2)?;
    run(backend, one_span(ROWS), |backend, _| backend.linear(&x, &weights, output, &mut out))?;
    Ok(backend.values(&out, ROWS)?)
}

#[derive(Clone, Copy)]
enum Router {
    Softmax,
    Softplus,
    Token,
}

fn experts<B: Subject>(backend: &mut B, router: Router) -> Values {
    const EXPERTS: usize = 45;
    const CHOSEN: usize = 3;
    const HIDDEN: usize = 64;
    const INNER: usize = 96;
    let x = filled(backend, ROWS, HIDDEN, Use::Operand, 1)?;
    let scores = filled(backend, ROWS, EXPERTS, Use::Exact, 2)?;
    let inwards = matrix(backend, EXPERTS * 2 * INNER, HIDDEN, (Encoding::Fp4, 0.03125))?;
    let outwards = matrix(backend, EXPERTS * HIDDEN, INNER, (Encoding::Bf16, 1.0))?;
    let biases = backend.load_vector(noise(3, EXPERTS))?;
    // Every token goes to the first expert, which then needs several tiles.
    let table =
        backend.load_vector((0..50 * CHOSEN).map(|at| (at % CHOSEN * (1 + at / CHOSEN % 20)) as f32).collect())?;
    let mut routes = backend.routes(EXPERTS, CHOSEN)?;
    let mut out = filled(backend, ROWS, HIDDEN, Use::Exact, 4)?;
    let mut gated = backend.tensor(CHOSEN, INNER, Use::Operand)?;
    let mut results = backend.tensor(CHOSEN, HIDDEN, Use::Exact)?;
    run(backend, one_span(ROWS), |backend, step| {
        let routing = match router {
            Router::Softmax => Routing::Softmax { weights_sum_to_one: true },
            Router::Softplus => Routing::Softplus { choice: Choice::Biased(&biases), total: 1.5 },
            Router::Token => Routing::Softplus { choice: Choice::ByToken { table: &table, step }, total: 1.5 },
        };
        let gating = Output::SwiGlu { column: 0, limit: f32::INFINITY };
        backend.route(&scores, routing, &mut routes);
        backend.linear_by_expert((&x, ExpertRows::Tokens), &inwards, &routes, gating, &mut gated);
        backend.linear_by_expert((&gated, ExpertRows::Grouped), &outwards, &routes, Output::Store(0), &mut results);
        backend.mix_experts(&results, &routes, 0, &mut out);
    })?;
    Ok(backend.values(&out, ROWS)?)
}

/// A prompt, and then its next token with drafts beside another's first, across the edge of a split.
fn attention<B: Subject>(backend: &mut B, heads: &Heads) -> Values {
    let rotation = rotation(backend, heads.size / 2)?;
    let columns = heads.qkv_columns();
    let norms = noise(2, 2 * heads.size).into_iter().map(|weight| 1.0 + weight / 4.0).collect();
    let adjustment = Adjustment {
        bias: Some(backend.load_vector(noise(1, columns))?),
        norms: Some(backend.load_vector(norms)?),
        epsilon: 1e-3,
    };
    let long = PageTable::new([], (20..40).rev());
    let short = PageTable::new([], [3]);
    let mut values = Vec::new();
    for spans in [vec![Span::new(0..253, &long)], vec![Span::new(253..259, &long), Span::new(0..1, &short)]] {
        let batch = batch(spans);
        let rows = batch.tokens.len();
        let mut qkv = filled(backend, rows, columns, Use::Exact, rows as u64)?;
        let mut out = filled(backend, rows, heads.query.end * heads.size, Use::Operand, 3)?;
        // A prompt's first rows add nothing that its last do not.
        let attends = rows < ROWS || heads.size <= 128;
        run(backend, batch, |backend, step| {
            let prepared = backend.prepare(step, &rotation);
            backend.rotate_and_cache(&mut qkv, heads, Some(&adjustment), 1, &prepared);
            if attends {
                backend.attend(&qkv, heads, 1, &prepared, &mut out);
            }
        })?;
        values.extend(backend.values(&out, rows)?);
    }
    Ok(values)
}

/// Flat and peaked rows, with many ties, under every filter.
fn sampling<B: Subject>(backend: &mut B) -> Values {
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

fn encoder<B: Subject>(backend: &mut B) -> Values {
    const WIDTH: usize = 608;
    const VOCABULARY: usize = 7;
    let table = |seed, rows| backend.load_vector(noise(seed, rows * WIDTH));
    let tables = Embeddings { words: table(1, VOCABULARY)?, positions: table(2, 9)?, segments: table(3, 2)? };
    let norm = LayerNorm { input_bias: Some(table(4, 1)?), weights: table(5, 1)?, biases: table(6, 1)?, epsilon: 0.1 };
    let bias = table(7, 1)?;
    let rows = 2 * VOCABULARY;
    let mut x = backend.tensor(1, WIDTH, Use::Exact)?;
    let mut normed = backend.tensor(1, WIDTH, Use::Operand)?;
    let mut activated = backend.tensor(1, WIDTH, Use::Operand)?;
    run(backend, Batch { tokens: (0..rows as u32).rev().collect(), ..one_span(rows) }, |backend, step| {
        backend.add_embeddings(&tables, step, &mut x);
        backend.layer_norm(&mut x, &norm, &mut normed);
        backend.gelu(&x, &bias, &mut activated);
    })?;
    Ok([backend.values(&x, rows)?, backend.values(&normed, rows)?, backend.values(&activated, rows)?].concat())
}

fn streams<B: Subject>(backend: &mut B) -> Values {
    const STREAMS: usize = 4;
    const WIDTH: usize = 288;
    const GATES: usize = (2 + STREAMS) * STREAMS;
    let connection = Connection {
        streams: STREAMS,
        weights: backend.load_vector(noise(1, GATES * STREAMS * WIDTH))?,
        biases: backend.load_vector(noise(2, GATES))?,
        scales: backend.load_vector(vec![0.05, 0.1, 0.07])?,
        sinkhorn_rounds: 5,
        norm_epsilon: 1e-3,
        epsilon: 1e-4,
    };
    let mut streams = filled(backend, 5, STREAMS * WIDTH, Use::Exact, 3)?;
    let mut gates = backend.tensor(1, GATES, Use::Exact)?;
    let mut single = backend.tensor(1, WIDTH, Use::Exact)?;
    run(backend, one_span(5), |backend, _| {
        backend.read_streams(&streams, &connection, &mut gates, &mut single);
        backend.write_streams(&single, Some(&gates), &mut streams);
    })?;
    Ok([backend.values(&single, 5)?, backend.values(&streams, 5)?].concat())
}

const ENTRY_SIZE: usize = 64;
const ENTRIES: Entries = Entries { offset_bytes: 0, ratio: 4, size: ENTRY_SIZE, precision: Precision::Bf16 };
/// The window has the state's first page, and the tails its second.
const COMPRESSED_CACHE: CacheShape = CacheShape {
    page_tokens: 128,
    state_pages: 2,
    heads: 1,
    head_size: ENTRY_SIZE,
    head_bytes: 32 * 2 * ENTRY_SIZE,
    precision: Precision::Bf16,
};

/// The entries are their own keys, and a few of them are selected.
fn compressed_attention<B: Subject>(backend: &mut B) -> Values {
    const HEADS: usize = 3;
    let window = Ring { first_slot: 0, rows: 9, size: ENTRY_SIZE, precision: Precision::Bf16 };
    let tails = Ring { first_slot: 5, rows: 2, size: 3 * ENTRY_SIZE, precision: Precision::F32 };
    let position_bias = backend.load_vector(noise(1, 4 * 2 * ENTRY_SIZE))?;
    let norm = backend.load_vector(noise(2, ENTRY_SIZE))?;
    let compressor = Compressor { entries: ENTRIES, tails, position_bias, norm, epsilon: 1e-3 };
    let rotation = rotation(backend, 8)?;
    let sinks = backend.load_vector(noise(3, HEADS))?;
    let table = PageTable::new([7, 2], [5]);
    let mut selection = backend.selection(4)?;
    let mut values = Vec::new();
    for positions in [0..22, 22..23, 23..33] {
        let rows = positions.len();
        let seed = 10 * positions.end as u64;
        let raw_queries = filled(backend, rows, HEADS * ENTRY_SIZE, Use::Exact, seed)?;
        let raw_latest = filled(backend, rows, ENTRY_SIZE, Use::Exact, seed + 1)?;
        let candidates = filled(backend, rows, 4 * ENTRY_SIZE, Use::Exact, seed + 2)?;
        let weights = filled(backend, rows, HEADS, Use::Exact, seed + 3)?;
        let index_queries = filled(backend, rows, HEADS * ENTRY_SIZE, Use::Operand, seed + 4)?;
        let mut queries = backend.tensor(1, HEADS * ENTRY_SIZE, Use::Operand)?;
        let mut out = backend.tensor(1, HEADS * ENTRY_SIZE, Use::Operand)?;
        let mut latest = backend.tensor(1, ENTRY_SIZE, Use::Operand)?;
        run(backend, batch(vec![Span::new(positions, &table)]), |backend, step| {
            let located = backend.locate(step);
            let weighted = HeadNorm::Weighted { weights: &compressor.norm, epsilon: 1e-3 };
            backend.rotate_heads(
                &raw_queries,
                (ENTRY_SIZE, HeadNorm::Plain { epsilon: 1e-3 }),
                &rotation,
                &located,
                &mut queries,
            );
            backend.rotate_heads(&raw_latest, (ENTRY_SIZE, weighted), &rotation, &located, &mut latest);
            backend.compress(&candidates, &compressor, &rotation, &located);
            backend.select_entries(&index_queries, &weights, ENTRIES, &located, &mut selection);
            let context =
                Context { latest: &latest, window, entries: Some(ENTRIES), selection: Some(&selection), sinks: &sinks };
            backend.attend_compressed(&queries, context, &rotation, &located, &mut out);
        })?;
        values.extend(backend.values(&out, rows)?);
    }
    Ok(values)
}
