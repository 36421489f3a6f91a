//! Products with weights, alone and by expert.

use bulkhead_ops::{
    Affine, Affinity, Choice, Encoding, ExpertCounts, ExpertGroups, ExpertRows, FullBackend, GatedResults, Gating,
    Output, Routing, Use,
};

use super::inputs::{filled, matrix, noise, one_span, run};
use super::{ROWS, Values};

pub fn product<B: FullBackend>(
    backend: &mut B,
    weights: (Encoding, f32),
    output: Output,
    usage: Use,
    parts: usize,
) -> Values {
    const INPUTS: usize = 160;
    const OUTPUTS: usize = 96;
    let columns = match output {
        Output::Gated { .. } => OUTPUTS / 2,
        _ => output.column() + parts * OUTPUTS,
    };
    let x = filled(backend, ROWS, parts * INPUTS, Use::Operand, 1)?;
    let weights = matrix(backend, parts * OUTPUTS, INPUTS, weights)?;
    let mut out = filled(backend, ROWS, columns, usage, 2)?;
    run(backend, one_span(ROWS), |backend, _| backend.linear(&x, &weights, output, &mut out))?;
    Ok(backend.values(&out, ROWS)?)
}

pub fn product_in_fp8<B: FullBackend>(backend: &mut B, weights: (Encoding, f32)) -> Values {
    const INPUTS: usize = 160;
    const OUTPUTS: usize = 96;
    // Each slab has a scale of its own. The values are bf16's, so both devices round the same.
    let scaled = noise(1, ROWS * INPUTS).into_iter().enumerate().map(|(at, value)| value * (1 << (at / 32 % 7)) as f32);
    let mut x = backend.tensor(1, INPUTS, Use::Operand)?;
    backend.fill(&Vec::from_iter(scaled.map(|value| f32::from_bits(value.to_bits() >> 16 << 16))), &mut x)?;
    let mut weights = matrix(backend, OUTPUTS, INPUTS, weights)?;
    backend.take_fp8_inputs(&mut weights);
    let mut out = backend.tensor(1, OUTPUTS, Use::Exact)?;
    run(backend, one_span(ROWS), |backend, _| backend.linear(&x, &weights, Output::Store(0), &mut out))?;
    Ok(backend.values(&out, ROWS)?)
}

pub fn epilogues<B: FullBackend>(backend: &mut B) -> Values {
    const INPUTS: usize = 96;
    const OUTPUTS: usize = 160;
    let x = filled(backend, ROWS, INPUTS, Use::Operand, 1)?;
    let mut weights = matrix(backend, OUTPUTS, INPUTS, (Encoding::Bf16, 1.0))?;
    let features = noise(2, OUTPUTS)
        .into_iter()
        .zip(noise(3, OUTPUTS))
        .map(|(factor, bias)| Affine { factor: 4.0 * factor, bias });
    backend.load_affine(&mut weights, &Vec::from_iter(features))?;
    let mut values = Vec::new();
    for (output, usage, columns) in [
        (Output::Gated { column: 0, gating: Gating { offset: 1.0, ..Gating::GELU } }, Use::Operand, OUTPUTS / 2),
        (Output::SquaredRelu(0), Use::Operand, OUTPUTS),
        (Output::Capped { column: 0, limit: 1.5 }, Use::Exact, OUTPUTS),
    ] {
        let mut out = backend.tensor(1, columns, usage)?;
        run(backend, one_span(ROWS), |backend, _| backend.linear(&x, &weights, output, &mut out))?;
        values.extend(backend.values(&out, ROWS)?);
    }
    Ok(values)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Router {
    Softmax,
    Softplus,
    Token,
    /// With a shared expert among the others, and the results of another from outside.
    Sigmoid,
}

pub fn experts<B: FullBackend>(backend: &mut B, router: Router) -> Values {
    const ROUTED: usize = 45;
    const CHOSEN: usize = 3;
    const HIDDEN: usize = 64;
    const INNER: usize = 96;
    let counts =
        ExpertCounts { routed: ROUTED, chosen: CHOSEN, has_shared: router == Router::Sigmoid, whole_width: None };
    let x = filled(backend, ROWS, HIDDEN, Use::Operand, 1)?;
    let scores = filled(backend, ROWS, counts.all(), Use::Exact, 2)?;
    let shared = filled(backend, ROWS, HIDDEN, Use::Exact, 5)?;
    let inwards = matrix(backend, counts.all() * 2 * INNER, HIDDEN, (Encoding::Fp4, 0.03125))?;
    let outwards = matrix(backend, counts.all() * HIDDEN, INNER, (Encoding::Bf16, 1.0))?;
    let biased = |groups| backend.load_vector(noise(3, ROUTED)).map(|biases| Choice::Biased { biases, groups });
    let separate =
        |affinity, choice| Routing::Separate { affinity, choice, weights_sum_to_one: !counts.has_shared, factor: 1.5 };
    let routing = match router {
        Router::Softmax => Routing::Softmax { weights_sum_to_one: true },
        Router::Softplus => separate(Affinity::RootOfSoftplus, biased(ExpertGroups::ONE)?),
        Router::Sigmoid => separate(Affinity::Sigmoid, biased(ExpertGroups { count: 9, chosen: 2 })?),
        Router::Token => {
            // Every token goes to the first expert, which then needs several tiles.
            let table = (0..50 * CHOSEN).map(|at| (at % CHOSEN * (1 + at / CHOSEN % 20)) as f32);
            separate(Affinity::RootOfSoftplus, Choice::ByToken(backend.load_vector(table.collect())?))
        }
    };
    let (output, usage) =
        if counts.has_shared { (Output::Store(0), Use::Operand) } else { (Output::Add(0), Use::Exact) };
    let mut routes = backend.routes(counts)?;
    let mut out = filled(backend, ROWS, HIDDEN, usage, 4)?;
    let mut gated = backend.tensor(counts.per_token(), INNER, Use::Operand)?;
    let mut results = backend.tensor(counts.per_token(), HIDDEN, Use::Exact)?;
    run(backend, one_span(ROWS), |backend, step| {
        let gating = Output::Gated { column: 0, gating: Gating::SILU };
        backend.route(&scores, &routing, step, &mut routes);
        backend.linear_by_expert((&x, ExpertRows::Tokens), &inwards, &routes, gating, &mut gated);
        backend.linear_by_expert((&gated, ExpertRows::Grouped), &outwards, &routes, Output::Store(0), &mut results);
        let shared = counts.has_shared.then_some(GatedResults { results: &shared, scores: &scores });
        backend.mix_experts(&results, &routes, shared, output, &mut out);
    })?;
    Ok(backend.values(&out, ROWS)?)
}
