//! Sends each row to its experts, and mixes what they make of it.

mod exchange;

use std::cell::RefCell;
use std::f32::consts::LOG2_E;
use std::ops::Range;

use bulkhead_ops::{self as ops, Affinity, ExpertCounts, ExpertGroups, GatedResults, Output, Place, Routing, Use};

use crate::pool::Pool;
use crate::simd::math::{exponentiate, scalar_sigmoid, scalar_softplus};
use crate::simd::{Kernel, LANES, Path, Simd};
use crate::tensor::{Tensor, Vector};

pub struct Routes {
    counts: ExpertCounts,
    place: Place,
    /// Each row's, in the order of their choice.
    choices: Vec<Choice>,
    /// For each grouped row, the row that it is a copy of.
    pub(crate) sources: Vec<usize>,
    /// For each of this rank's experts, its grouped rows.
    pub(crate) groups: Vec<Range<usize>>,
    /// Room for those rows.
    pub(crate) grouped: RefCell<Tensor>,
    /// With data-parallel attention, the rows that every rank has sent. The sources are then among these.
    pub(crate) arrived: Option<Tensor>,
    /// With whole experts: for each rank that has rows, the grouped rows of its choices, in its order.
    served: Vec<Vec<usize>>,
}

#[derive(Clone, Copy)]
struct Choice {
    expert: usize,
    weight: f32,
    grouped_row: usize,
}

impl Routes {
    pub(crate) fn new(counts: ExpertCounts, place: Place) -> Self {
        let own = if counts.whole_width.is_some() { place.share(counts.routed).len() } else { counts.all() };
        Self {
            counts,
            place,
            choices: Vec::new(),
            sources: Vec::new(),
            groups: vec![0..0; own],
            grouped: RefCell::new(Tensor::new(0, Use::Operand)),
            arrived: counts.whole_width.filter(|_| place.attends_alone).map(|width| Tensor::new(width, Use::Operand)),
            served: Vec::new(),
        }
    }

    pub(crate) fn choose(
        &mut self,
        path: Path,
        pool: &Pool,
        scores: &Tensor,
        routing: &Routing<Vec<f32>>,
        tokens: &[u32],
    ) {
        let ExpertCounts { routed, chosen, has_shared, .. } = self.counts;
        let choose = |row| {
            let (scores, rest) = scores.row(row).split_at(routed);
            let weights = match *routing {
                Routing::Softmax { weights_sum_to_one } => path.run(BySoftmax { scores, chosen, weights_sum_to_one }),
                Routing::Separate { affinity, ref choice, weights_sum_to_one, factor } => {
                    let weights = Vec::from_iter(scores.iter().map(|score| weight_of(*score, affinity)));
                    let experts = match choice {
                        ops::Choice::Biased { biases, groups } => best_with_biases(&weights, biases, *groups, chosen),
                        ops::Choice::ByToken(table) => {
                            table[tokens[row] as usize * chosen..][..chosen].iter().map(|it| *it as usize).collect()
                        }
                    };
                    let sum = experts.iter().map(|expert| weights[*expert]).sum::<f32>() + 1e-20;
                    let divisor = if weights_sum_to_one { sum } else { 1.0 };
                    experts.into_iter().map(|expert| (expert, weights[expert] / divisor * factor)).collect()
                }
            };
            let shared = has_shared.then(|| (routed, rest.last().map_or(1.0, |score| scalar_sigmoid(*score))));
            Vec::from_iter(shared.into_iter().chain(weights).map(|(expert, weight)| Choice {
                expert,
                weight,
                grouped_row: 0,
            }))
        };
        self.choices = pool.map((0..scores.rows()).collect(), choose).concat();
        if self.counts.whole_width.is_none() {
            let each = self.counts.per_token();
            let wanted = Vec::from_iter(self.choices.iter().enumerate().map(|(index, it)| [index / each, it.expert]));
            let rows = self.group(&wanted);
            self.choices.iter_mut().zip(rows).for_each(|(choice, row)| choice.grouped_row = row);
        }
    }

    /// Gives a grouped row to each pair of a source and one of this rank's experts, and returns those.
    fn group(&mut self, wanted: &[[usize; 2]]) -> Vec<usize> {
        let mut order = Vec::from_iter(0..wanted.len());
        order.sort_by_key(|&index| wanted[index][1]);
        for (expert, group) in self.groups.iter_mut().enumerate() {
            let start_of = |expert| order.partition_point(|&index| wanted[index][1] < expert);
            *group = start_of(expert)..start_of(expert + 1);
        }
        let mut rows = vec![0; wanted.len()];
        order.iter().enumerate().for_each(|(row, &index)| rows[index] = row);
        self.sources = order.into_iter().map(|index| wanted[index][0]).collect();
        rows
    }

    pub(crate) fn mix(
        &self,
        (path, pool): (Path, &Pool),
        results: &Tensor,
        shared: Option<GatedResults<Tensor>>,
        output: Output,
        out: &mut Tensor,
    ) {
        let choices = &self.choices;
        let each = self.counts.per_token();
        out.fill_rows(pool, choices.len() / each, |row, out| {
            let out = &mut out[output.column() / LANES..][..results.width()];
            if !matches!(output, Output::Add(_)) {
                out.fill([0.0; LANES]);
            }
            let shared = shared.iter().map(|GatedResults { results, scores }| {
                (scalar_sigmoid(scores.row(row)[scores.columns() - 1]), results.row_vectors(row))
            });
            let own = choices[row * each..][..each].iter().map(|it| (it.weight, results.row_vectors(it.grouped_row)));
            path.run(Mix { terms: shared.chain(own), out });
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

fn weight_of(score: f32, affinity: Affinity) -> f32 {
    match affinity {
        Affinity::Sigmoid => scalar_sigmoid(score),
        Affinity::RootOfSoftplus => scalar_softplus(score).sqrt() as f32,
    }
}

fn best_with_biases(weights: &[f32], biases: &[f32], groups: ExpertGroups, count: usize) -> Vec<usize> {
    let mut biased = Vec::from_iter(weights.iter().zip(biases).map(|(weight, bias)| weight + bias));
    if groups.chosen < groups.count {
        let size = biased.len() / groups.count;
        let two_best = |group: &[f32]| best_of(group, 2).into_iter().map(|expert| group[expert]).sum();
        let kept = best_of(&Vec::from_iter(biased.chunks(size).map(two_best)), groups.chosen);
        for (_, group) in biased.chunks_mut(size).enumerate().filter(|(index, _)| !kept.contains(index)) {
            group.fill(f32::NEG_INFINITY);
        }
    }
    best_of(&biased, count)
}

struct BySoftmax<'a> {
    scores: &'a [f32],
    chosen: usize,
    weights_sum_to_one: bool,
}

impl Kernel for BySoftmax<'_> {
    /// Each expert with its weight.
    type Output = Vec<(usize, f32)>;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> Self::Output {
        let Self { scores, chosen, weights_sum_to_one } = self;
        let best = best_of(scores, chosen);
        let mut powers = vec![[f32::NEG_INFINITY; LANES]; scores.len().div_ceil(LANES)];
        powers.as_flattened_mut()[..scores.len()].copy_from_slice(scores);
        let of_all = exponentiate(simd, &mut powers, scores[best[0]], LOG2_E);
        let powers = powers.as_flattened();
        let total = if weights_sum_to_one { best.iter().map(|&expert| powers[expert]).sum() } else { of_all };
        best.into_iter().map(|expert| (expert, powers[expert] / total)).collect()
    }
}

struct Mix<'a, Terms> {
    /// Each a weight and a result.
    terms: Terms,
    out: &'a mut [Vector],
}

impl<'a, Terms: Iterator<Item = (f32, &'a [Vector])>> Kernel for Mix<'_, Terms> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        for (weight, results) in self.terms {
            for (out, result) in self.out.iter_mut().zip(results) {
                *out = simd.store(simd.mul_add(simd.splat(weight), simd.load(result), simd.load(out)));
            }
        }
    }
}
