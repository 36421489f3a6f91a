//! Times each operation of a dense decoder's step on random weights, with no cluster around it.
//!
//! A figure is the lower quartile of an operation's calls, times their number in a step, since a shared machine only
//! ever adds time.
//!
//! usage: profile [135M|360M|1B] [KERNELS] [ENCODING] [STREAMSxTOKENS@POSITION]...

use std::sync::Arc;
use std::time::Instant;

use bulkhead_cpu::{Cpu, KvPages, Path, Pool};
use bulkhead_ops::{
    AttentionLayer, Backend, Batch, CacheSpec, Encoding, Gating, Heads, Output, PageTable, Pick, Precision, Rotation,
    SUBPAGE_TOKENS, SampleSpec, Span, Use,
};

const HEAD_SIZE: usize = 64;
const SCALE: f32 = 1.0 / 4096.0;
const MEASURED_S: f64 = 1.0;
const OPERATIONS: [&str; 9] = ["norms", "qkv", "rotate", "attend", "out", "gate, up", "down", "logits", "sample"];
/// Like those of the workloads `decode`, `prefill`, `batch` and `chat`.
const STEPS: [Step; 4] = [Step(1, 1, 192), Step(1, 256, 896), Step(16, 1, 320), Step(8, 1, 770)];

#[derive(Clone, Copy)]
struct Shape {
    layers: usize,
    query_heads: usize,
    kv_heads: usize,
    intermediate: usize,
    vocabulary: usize,
}

const SHAPES: [(&str, Shape); 3] = [
    ("135M", Shape { layers: 30, query_heads: 9, kv_heads: 3, intermediate: 1536, vocabulary: 49152 }),
    ("360M", Shape { layers: 32, query_heads: 15, kv_heads: 5, intermediate: 2560, vocabulary: 49152 }),
    ("1B", Shape { layers: 16, query_heads: 32, kv_heads: 8, intermediate: 8192, vocabulary: 128_256 }),
];

/// So many streams each compute so many tokens, from this position on.
#[derive(Clone, Copy)]
struct Step(usize, usize, usize);

impl Step {
    fn parse(text: &str) -> Option<Self> {
        let (streams, rest) = text.split_once('x')?;
        let (tokens, position) = rest.split_once('@')?;
        Some(Self(streams.parse().ok()?, tokens.parse().ok()?, position.parse().ok()?))
    }

    fn pages_each(self) -> usize {
        (self.2 + self.1).div_ceil(SUBPAGE_TOKENS)
    }

    fn batch(self, vocabulary: usize) -> Batch {
        let pages = |stream| (stream * self.pages_each()..(stream + 1) * self.pages_each()).map(|it| it as u32);
        let span = |stream| Span::new(self.2..self.2 + self.1, &PageTable::new([], pages(stream)));
        Batch {
            tokens: (0..self.0 * self.1).map(|_| fastrand::u32(..vocabulary as u32)).collect(),
            spans: (0..self.0).map(span).collect(),
            wanted: (1..=self.0).map(|stream| stream * self.1 - 1).collect(),
            ..Batch::default()
        }
    }
}

fn random_pair() -> u32 {
    let half = || (fastrand::f32() * 0.06 - 0.03).to_bits() >> 16;
    half() | half() << 16
}

fn main() -> std::io::Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let has = |word: &str| arguments.iter().any(|argument| argument == word);
    let (_, shape) = SHAPES.into_iter().find(|(name, _)| has(name)).unwrap_or(SHAPES[0]);
    let path = Path::ALL.into_iter().find(|path| has(&path.to_string())).unwrap_or_else(Path::best);
    let mut encodings = Encoding::STORED.into_iter().chain([Encoding::Int8]);
    let encoding = encodings.find(|encoding| has(&encoding.to_string())).unwrap_or(Encoding::Bf16);
    let steps: Vec<_> = arguments.iter().filter_map(|argument| Step::parse(argument)).collect();
    let steps = if steps.is_empty() { &STEPS[..] } else { &steps };

    let heads = Heads::plain(0..shape.query_heads, shape.query_heads / shape.kv_heads, HEAD_SIZE);
    let map = CacheSpec::attention(shape.layers, &heads, Precision::Bf16).map();
    let cache = map.shape;
    let page_count = steps.iter().map(|step| step.0 * step.pages_each()).max().unwrap_or(0);
    let pages = Arc::new(KvPages::new(cache, page_count)?);
    let noise: Vec<_> = (0..cache.page_bytes().max(1 << 20) / 4).map(|_| random_pair()).collect();
    for page in 0..page_count as u32 {
        // SAFETY: nothing else has the pages yet, and the noise is as long as a page or longer.
        unsafe { pages.exchange(page, noise.as_ptr().cast_mut().cast(), false) };
    }
    let cpu = Cpu::new(path, Pool::fixed(bulkhead_platform::usable_cores()), pages, bulkhead_ops::Place::ALONE)?;
    let load = |outputs, inputs, encoding: Encoding| {
        cpu.load_matrix(outputs, inputs, encoding, &|_, out| {
            out.copy_from_slice(&noise[..out.len()]);
            if encoding.is_packed() {
                let scale = if encoding == Encoding::Nvfp4 { 0x0404 } else { SCALE.to_bits() };
                out.iter_mut().skip(encoding.bits()).step_by(encoding.bits() + 1).for_each(|word| *word = scale);
            }
            Ok(())
        })
    };
    let matrix = |outputs, inputs| load(outputs, inputs, encoding);
    let attention = Vec::from_iter(map.layers.iter().map(|groups| AttentionLayer::plain(heads.clone(), groups[0])));
    let hidden = shape.query_heads * HEAD_SIZE;
    let inner = shape.intermediate;
    let layer = |_| {
        Ok([
            matrix(heads.columns().width, hidden)?,
            matrix(hidden, hidden)?,
            matrix(2 * inner, hidden)?,
            matrix(hidden, inner)?,
        ])
    };
    let layers = (0..shape.layers).map(layer).collect::<std::io::Result<Vec<_>>>()?;
    let table = load(shape.vocabulary, hidden, if encoding.is_packed() { Encoding::Bf16 } else { encoding })?;
    let norm = vec![1.0; hidden];
    let rotation = Rotation { frequencies: vec![0.01; HEAD_SIZE / 2], ..Rotation::NONE };
    let exact = |size| cpu.tensor(1, size, Use::Exact);
    let operand = |size| cpu.tensor(1, size, Use::Operand);
    let mut residual = exact(hidden)?;
    let mut qkv = exact(heads.columns().width)?;
    let mut logits = exact(shape.vocabulary)?;
    let mut normed = operand(hidden)?;
    let mut attended = operand(hidden)?;
    let mut gated = operand(inner)?;
    let mut kept = operand(hidden)?;

    println!("| {path}, ms | {} | in all |\n{}|", OPERATIONS.join(" | "), "|---".repeat(OPERATIONS.len() + 2));
    for &step @ Step(streams, tokens, position) in steps {
        let mut runs = 0;
        let mut times = OPERATIONS.map(|_| Vec::new());
        let began = Instant::now();
        while runs < 3 || began.elapsed().as_secs_f64() < MEASURED_S {
            let batch = step.batch(shape.vocabulary);
            let prepared = cpu.prepare(&batch, &rotation);
            cpu.embed((&table, 1.0), std::slice::from_ref(&(0..shape.vocabulary)), &batch, &mut residual)
                .expect("it is alone");
            let mut since = Instant::now();
            let mut lap = |operation: usize| {
                let now = Instant::now();
                times[operation].push(now - std::mem::replace(&mut since, now));
            };
            for (index, [to_qkv, out, gate_and_up, down]) in layers.iter().enumerate() {
                cpu.rms_norm(&residual, &norm, 1e-5, &mut normed);
                lap(0);
                cpu.linear(&normed, to_qkv, Output::Store(0), &mut qkv);
                lap(1);
                cpu.rotate_and_cache(&mut qkv, &attention[index], &prepared);
                lap(2);
                cpu.attend(&qkv, &attention[index], &prepared, &mut attended);
                lap(3);
                cpu.linear(&attended, out, Output::Add(0), &mut residual);
                lap(4);
                cpu.rms_norm(&residual, &norm, 1e-5, &mut normed);
                lap(0);
                cpu.linear(&normed, gate_and_up, Output::Gated { column: 0, gating: Gating::SILU }, &mut gated);
                lap(5);
                cpu.linear(&gated, down, Output::Add(0), &mut residual);
                lap(6);
            }
            cpu.rms_norm(&residual, &norm, 1e-5, &mut normed);
            cpu.select_wanted(&normed, &batch, &mut kept);
            lap(0);
            cpu.linear(&kept, &table, Output::Store(0), &mut logits);
            lap(7);
            cpu.sample_rows(&logits, &vec![SampleSpec::plain(Pick::Likeliest, None); streams]);
            lap(8);
            runs += 1;
        }
        let totals = times.map(|mut times| {
            times.sort_unstable();
            1e3 * times[times.len() / 4].as_secs_f64() * (times.len() / runs) as f64
        });
        let cells = totals.map(|ms| format!("{ms:.2}")).join(" | ");
        println!("| {streams}x{tokens}@{position} | {cells} | {:.2} |", totals.iter().sum::<f64>());
    }
    Ok(())
}
