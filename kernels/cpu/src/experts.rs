//! Sends each row to its experts, and mixes what they make of it.

use std::cell::RefCell;
use std::f32::consts::LOG2_E;
use std::ops::Range;

use bulkhead_ops::Use;

use crate::pool::Pool;
use crate::simd::math::exponentiate;
use crate::simd::{Kernel, LANES, Path, Simd};
use crate::tensor::{Tensor, Vector};

/// [`bulkhead_ops::Routing`], with its values at hand.
pub enum Routing<'a> {
    Softmax { weights_sum_to_one: bool },
    Softplus { choice: ExpertChoice<'a>, total: f32 },
}

pub enum ExpertChoice<'a> {
    Biased(&'a [f32]),
    ByToken { table: &'a [f32], tokens: &'a [u32] },
}

pub struct Routes {
    chosen: usize,
    /// `chosen` for each row, in the order of their choice.
    choices: Vec<Choice>,
    /// For each grouped row, the row that it is a copy of.
    pub(crate) sources: Vec<usize>,
    /// For each expert, its grouped rows.
    pub(crate) groups: Vec<Range<usize>>,
    /// Room for those rows.
    pub(crate) grouped: RefCell<Tensor>,
}

#[derive(Clone, Copy)]
struct Choice {
    expert: usize,
    weight: f32,
    grouped_row: usize,
}

impl Routes {
    pub(crate) fn new(experts: usize, chosen: usize) -> Self {
        let grouped = RefCell::new(Tensor::new(0, Use::Operand));
        Self { chosen, choices: Vec::new(), sources: Vec::new(), groups: vec![0..0; experts], grouped }
    }

    pub(crate) fn choose(&mut self, path: Path, pool: &Pool, scores: &Tensor, routing: Routing) {
        let chosen = self.chosen;
        let choose = |row| match &routing {
            &Routing::Softmax { weights_sum_to_one } => {
                path.run(BySoftmax { scores: scores.row(row), chosen, weights_sum_to_one })
            }
            Routing::Softplus { choice, total } => by_softplus(scores.row(row), choice, row, chosen, *total),
        };
        self.choices = pool.map((0..scores.rows()).collect(), choose).concat();
        let mut order = Vec::from_iter(0..self.choices.len());
        order.sort_by_key(|&index| self.choices[index].expert);
        for (expert, group) in self.groups.iter_mut().enumerate() {
            let start_of = |expert| order.partition_point(|&index| self.choices[index].expert < expert);
            *group = start_of(expert)..start_of(expert + 1);
        }
        order.iter().enumerate().for_each(|(place, &index)| self.choices[index].grouped_row = place);
        self.sources = order.into_iter().map(|index| index / chosen).collect();
    }

    pub(crate) fn mix(&self, path: Path, pool: &Pool, results: &Tensor, first_column: usize, out: &mut Tensor) {
        let Self { choices, chosen, .. } = self;
        out.fill_rows(pool, out.rows(), |row, out| {
            let choices = &choices[row * chosen..][..*chosen];
            path.run(Mix { results, choices, out: &mut out[first_column / LANES..][..results.width()] });
        });
    }
}

/// The best first.
fn best_of(scores: &[f32], count: usize) -> Vec<usize> {
    let mut best = Vec::from_iter(0..scores.len());
    let order = |a: &usize, b: &usize| scores[*b].total_cmp(&scores[*a]).then(a.cmp(b));
    best.select_nth_unstable_by(count - 1, order);
    best.truncate(count);
    best.sort_unstable_by(order);
    best
}

fn by_softplus(scores: &[f32], choice: &ExpertChoice, row: usize, chosen: usize, total: f32) -> Vec<Choice> {
    // In f64, so that rounding hides any difference between one maths library and another.
    let affinity = |expert: usize| {
        let score = f64::from(scores[expert]);
        (score.max(0.0) + (-score.abs()).exp().ln_1p()).sqrt() as f32
    };
    let experts = match choice {
        ExpertChoice::ByToken { table, tokens } => {
            table[tokens[row] as usize * chosen..][..chosen].iter().map(|expert| *expert as usize).collect()
        }
        ExpertChoice::Biased(biases) => {
            best_of(&Vec::from_iter((0..).zip(*biases).map(|(expert, bias)| affinity(expert) + bias)), chosen)
        }
    };
    let sum = experts.iter().map(|expert| affinity(*expert)).sum::<f32>() + 1e-20;
    experts
        .into_iter()
        .map(|expert| Choice { expert, weight: affinity(expert) / sum * total, grouped_row: 0 })
        .collect()
}

struct BySoftmax<'a> {
    scores: &'a [f32],
    chosen: usize,
    weights_sum_to_one: bool,
}

impl Kernel for BySoftmax<'_> {
    type Output = Vec<Choice>;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> Vec<Choice> {
        let Self { scores, chosen, weights_sum_to_one } = self;
        let best = best_of(scores, chosen);
        let mut powers = vec![[f32::NEG_INFINITY; LANES]; scores.len().div_ceil(LANES)];
        powers.as_flattened_mut()[..scores.len()].copy_from_slice(scores);
        let of_all = exponentiate(simd, &mut powers, scores[best[0]], LOG2_E);
        let powers = powers.as_flattened();
        let total = if weights_sum_to_one { best.iter().map(|&expert| powers[expert]).sum() } else { of_all };
        best.into_iter().map(|expert| Choice { expert, weight: powers[expert] / total, grouped_row: 0 }).collect()
    }
}

struct Mix<'a> {
    results: &'a Tensor,
    choices: &'a [Choice],
    out: &'a mut [Vector],
}

impl Kernel for Mix<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        for choice in self.choices {
            for (out, result) in self.out.iter_mut().zip(self.results.row_vectors(choice.grouped_row)) {
                *out = simd.store(simd.mul_add(simd.splat(choice.weight), simd.load(result), simd.load(out)));
            }
        }
    }
}
