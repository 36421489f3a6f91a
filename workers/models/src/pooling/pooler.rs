//! Pools on the host. Sums go in the order of positions, so no batch or chunk changes a bit of them.

use std::io;
use std::ops::Range;

use super::{Layer, Mode, Pooling};
use crate::checkpoint::Checkpoint;

pub struct Pooler {
    pooling: Pooling,
    /// A decoder's last norm, with its epsilon.
    norm: Option<(Vec<f32>, f32)>,
    /// For each layer, with none for one that is no product.
    weights: Vec<Weights>,
}

#[derive(Default)]
struct Weights {
    matrix: Vec<f32>,
    bias: Vec<f32>,
}

/// What one input's states have come to so far.
#[derive(Default)]
pub struct Pooled(Vec<f32>);

impl Pooler {
    pub(crate) fn load(pooling: &Pooling, norm: Option<(Vec<f32>, f32)>, checkpoint: &Checkpoint) -> io::Result<Self> {
        let whole = |name: &str| checkpoint.tensor(name).read_all();
        let load = |layer: &Layer| match layer {
            Layer::Linear { name, outputs, has_bias, .. } => Ok(Weights {
                matrix: whole(&format!("{name}.weight"))?,
                bias: if *has_bias { whole(&format!("{name}.bias"))? } else { vec![0.0; *outputs] },
            }),
            Layer::Logit { table, shape: [_, width], yes, no } => {
                let row = |token: usize| checkpoint.matrix(table).read_values(token..token + 1);
                let no = no.map_or(Ok(vec![0.0; *width]), row)?;
                Ok(Weights { matrix: row(*yes)?.iter().zip(no).map(|(yes, no)| yes - no).collect(), bias: vec![0.0] })
            }
            Layer::Tanh | Layer::Sigmoid | Layer::Normalize => Ok(Weights::default()),
        };
        Ok(Self {
            pooling: pooling.clone(),
            norm,
            weights: pooling.layers.iter().map(load).collect::<io::Result<_>>()?,
        })
    }

    /// The values in one token's state.
    pub fn width(&self) -> usize {
        self.pooling.width
    }

    /// Those of these positions whose states it needs, for an input of `length` tokens.
    pub fn wanted(&self, positions: Range<usize>, length: usize) -> Range<usize> {
        let all = match self.pooling.modes[..] {
            [Mode::Cls] => 0..1,
            [Mode::LastToken] => length - 1..length,
            _ => 0..length,
        };
        let start = positions.start.max(all.start).min(positions.end);
        start..positions.end.min(all.end).max(start)
    }

    pub fn add(&self, Pooled(so_far): &mut Pooled, position: usize, state: &mut [f32]) {
        if let Some((weights, epsilon)) = &self.norm {
            let scale = (dot(state, state) / state.len() as f32 + epsilon).sqrt().recip();
            state.iter_mut().zip(weights).for_each(|(value, weight)| *value = *value * scale * weight);
        }
        if so_far.is_empty() {
            *so_far = state.repeat(self.pooling.modes.len());
            return;
        }
        for (mode, own) in self.pooling.modes.iter().zip(so_far.chunks_exact_mut(state.len())) {
            let pairs = own.iter_mut().zip(&*state);
            match mode {
                Mode::Cls => {}
                Mode::LastToken => pairs.for_each(|(own, value)| *own = *value),
                Mode::Max => pairs.for_each(|(own, value)| *own = own.max(*value)),
                Mode::Mean | Mode::MeanSqrtLenTokens => pairs.for_each(|(own, value)| *own += value),
                Mode::WeightedMean => pairs.for_each(|(own, value)| *own += value * (position + 1) as f32),
            }
        }
    }

    pub fn finish(&self, Pooled(mut vector): Pooled, length: usize) -> Vec<f32> {
        let length = length as f32;
        for (mode, own) in self.pooling.modes.iter().zip(vector.chunks_exact_mut(self.width())) {
            let divisor = match mode {
                Mode::Cls | Mode::LastToken | Mode::Max => 1.0,
                Mode::Mean => length,
                Mode::MeanSqrtLenTokens => length.sqrt(),
                Mode::WeightedMean => length * (length + 1.0) / 2.0,
            };
            own.iter_mut().for_each(|value| *value /= divisor);
        }
        self.pooling
            .layers
            .iter()
            .zip(&self.weights)
            .fold(vector, |vector, (layer, weights)| apply(layer, weights, &vector))
    }
}

/// Functions are taken in f64, so that rounding hides any difference between one maths library and another.
fn apply(layer: &Layer, Weights { matrix, bias }: &Weights, vector: &[f32]) -> Vec<f32> {
    let each = |function: &dyn Fn(f64) -> f64| vector.iter().map(|value| function(f64::from(*value)) as f32).collect();
    match layer {
        Layer::Linear { .. } | Layer::Logit { .. } => {
            matrix.chunks_exact(vector.len()).zip(bias).map(|(row, bias)| dot(row, vector) + bias).collect()
        }
        Layer::Tanh => each(&f64::tanh),
        Layer::Sigmoid => each(&|value| (1.0 + (-value).exp()).recip()),
        Layer::Normalize => {
            let length = f64::from(dot(vector, vector)).sqrt().max(1e-12);
            each(&|value| value / length)
        }
    }
}

/// In several sums at once, which the compiler makes one vector of.
fn dot(first: &[f32], second: &[f32]) -> f32 {
    const LANES: usize = 16;
    let mut sums = [0.0; LANES];
    for (first, second) in first.chunks(LANES).zip(second.chunks(LANES)) {
        sums.iter_mut().zip(first).zip(second).for_each(|((sum, first), second)| *sum += first * second);
    }
    sums.iter().sum()
}
