//! Launches the kernels in recurrence.cu.

use bulkhead_ops::{Recurrence, RecurrentScratch, Rule, Use};

use super::compressed::Compressed;
use crate::driver::{Memory, Pointer};
use crate::kernels::arguments::{Convolve, GateAndNormalise, Recurrent, SCAN_VALUES, Scan};
use crate::kernels::{File, Unit};
use crate::step::Step;
use crate::tensor::Tensor;

pub fn unit(key_size: usize) -> Unit {
    File::Recurrence.with(&[("KEY_SIZE", key_size)])
}

pub fn recur(
    layers: &Compressed,
    projected: &Tensor,
    own: &Recurrence<Memory>,
    step: &Step,
    scratch: RecurrentScratch<Tensor>,
    out: &mut Tensor,
) {
    assert!(projected.usage == Use::Exact && out.usage == Use::Operand, "only the result is rounded");
    out.take_rows_of(projected);
    let Recurrence { heads, columns, .. } = own;
    let groups = heads.groups.len();
    let (strengths, skips, [least_step, most_step], normalised) = match &own.rule {
        Rule::Delta { strengths } => (*strengths, None, [0.0, f32::INFINITY], heads.value_size),
        Rule::StateSpace { skips, step_limits } => (0, Some(skips), *step_limits, heads.group_values()),
    };
    let layer = Recurrent {
        pool: layers.pool(),
        projected: projected.start(),
        stride: projected.stride::<f32>(),
        queries: columns.queries as i32,
        keys: columns.keys as i32,
        values: columns.values as i32,
        first_group: heads.groups.start as i32,
        groups: groups as i32,
        groups_per_cache_head: heads.groups_per_cache_head as i32,
        heads: heads.heads_per_group as i32,
        value_size: heads.value_size as i32,
        taps: heads.taps as i32,
        recent: own.recent.into(),
        is_delta: skips.is_none(),
        convolved: scratch.convolved.start(),
        scanned: scratch.scanned.start(),
    };
    let unit = unit(heads.key_size);
    layers.recorder.launch(&unit, [projected.rows, groups, 1], Convolve { layer, weights: own.convolution.pointer() });

    let scan = Scan {
        layer,
        first_rows: layers.tables.first_rows(),
        live_spans: layers.tables.live_spans(),
        states: own.states.into(),
        steps: columns.steps as i32,
        strengths: strengths as i32,
        rates: own.rates.pointer(),
        step_biases: own.step_biases.pointer(),
        skips: Pointer::to(skips),
        least_step,
        most_step,
    };
    layers.recorder.launch(&unit, [step.spans, groups * heads.heads_per_group, heads.value_size / SCAN_VALUES], scan);

    let first_value = heads.groups.start * heads.group_values();
    let gate = GateAndNormalise {
        layer,
        gates: (columns.gates + first_value) as i32,
        size: normalised as i32,
        weights: own.norm_weights.pointer(),
        epsilon: own.epsilon,
        out: out.at(0, first_value),
        out_stride: out.stride::<u32>(),
    };
    layers.recorder.launch(&unit, [projected.rows, groups * heads.group_values() / normalised, 1], gate);
}
