//! Hyper-connections.

use bulkhead_ops::{Connection, HyperConnections, MAX_STREAMS};

use crate::Cpu;
use crate::norm::inverse_rms;
use crate::simd::math::sum_lanes;
use crate::simd::{Kernel, Simd};
use crate::tensor::{Tensor, Vector};

impl HyperConnections for Cpu {
    fn gate_streams(&self, streams: &Tensor, connection: &Connection<Vec<f32>>, gates: &mut Tensor) {
        let path = self.path;
        gates.fill_rows(&self.pool, streams.rows(), |row, gates| {
            let gates = &mut gates.as_flattened_mut()[..connection.biases.len()];
            path.run(Project { streams: streams.row_vectors(row), connection, gates });
            activate(gates, connection);
        });
    }

    fn read_streams(&self, streams: &Tensor, gates: Option<&Tensor>, out: &mut Tensor) {
        let path = self.path;
        out.fill_rows(&self.pool, streams.rows(), |row, out| match gates {
            Some(gates) => path.run(Read { streams: streams.row_vectors(row), gates: gates.row(row), out }),
            None => out.copy_from_slice(&streams.row_vectors(row)[..out.len()]),
        });
    }

    fn write_streams(&self, x: &Tensor, gates: Option<&Tensor>, streams: &mut Tensor) {
        let path = self.path;
        streams.fill_rows(&self.pool, x.rows(), |row, streams| match gates {
            Some(gates) => path.run(Write { x: x.row_vectors(row), gates: gates.row(row), streams }),
            None => streams.chunks_exact_mut(x.width()).for_each(|stream| stream.copy_from_slice(x.row_vectors(row))),
        });
    }
}

struct Project<'a> {
    streams: &'a [Vector],
    connection: &'a Connection<Vec<f32>>,
    gates: &'a mut [f32],
}

impl Kernel for Project<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let scale = simd.store(inverse_rms(simd, self.streams, self.connection.norm_epsilon))[0];
        let rows = self.connection.weights.as_chunks().0.chunks_exact(self.streams.len());
        for (gate, weights) in self.gates.iter_mut().zip(rows) {
            let mut sum = simd.splat(0.0);
            for (x, weight) in self.streams.iter().zip(weights) {
                sum = simd.mul_add(simd.load(x), simd.load(weight), sum);
            }
            *gate = sum_lanes(simd, sum) * scale;
        }
    }
}

/// Sinkhorn's rounds make the gates between streams add up to one, both from each and to each.
fn activate(gates: &mut [f32], connection: &Connection<Vec<f32>>) {
    // In f64, so that rounding hides any difference between one maths library and another.
    let exp = |x: f32| f64::from(x).exp() as f32;
    let &Connection { streams, epsilon, .. } = connection;
    for (index, (gate, bias)) in gates.iter_mut().zip(&connection.biases).enumerate() {
        let kind = (index / streams).min(2);
        let x = *gate * connection.scales[kind] + bias;
        *gate = [1.0 / (1.0 + exp(-x)) + epsilon, 2.0 / (1.0 + exp(-x)), x][kind];
    }
    let Some(between) = gates.get_mut(2 * streams..) else { return };
    for from in between.chunks_exact_mut(streams) {
        let largest = from.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        from.iter_mut().for_each(|gate| *gate = exp(*gate - largest));
        let total: f32 = from.iter().sum();
        from.iter_mut().for_each(|gate| *gate = *gate / total + epsilon);
    }
    for turn in 0..2 * connection.sinkhorn_rounds - 1 {
        let (across, along) = if turn % 2 == 0 { (1, streams) } else { (streams, 1) };
        for line in 0..streams {
            let places = (0..streams).map(|place| line * across + place * along);
            let total = places.clone().map(|at| between[at]).sum::<f32>() + epsilon;
            places.for_each(|at| between[at] /= total);
        }
    }
}

struct Read<'a> {
    streams: &'a [Vector],
    gates: &'a [f32],
    out: &'a mut [Vector],
}

impl Kernel for Read<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        self.out.fill([0.0; _]);
        for (stream, gate) in self.streams.chunks_exact(self.out.len()).zip(self.gates) {
            for (out, x) in self.out.iter_mut().zip(stream) {
                *out = simd.store(simd.mul_add(simd.splat(*gate), simd.load(x), simd.load(out)));
            }
        }
    }
}

struct Write<'a> {
    x: &'a [Vector],
    gates: &'a [f32],
    streams: &'a mut [Vector],
}

impl Kernel for Write<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let width = self.x.len();
        let count = self.streams.len() / self.x.len();
        let (writes, between) = self.gates[count..].split_at(count);
        let mut old = [simd.splat(0.0); MAX_STREAMS];
        for (at, x) in self.x.iter().enumerate() {
            for (from, old) in old[..count].iter_mut().enumerate() {
                *old = simd.load(&self.streams[from * width + at]);
            }
            for (to, write) in writes.iter().enumerate() {
                let mut sum = simd.mul(simd.splat(*write), simd.load(x));
                for (from, old) in old[..count].iter().enumerate() {
                    sum = simd.mul_add(simd.splat(between[from * count + to]), *old, sum);
                }
                self.streams[to * width + at] = simd.store(sum);
            }
        }
    }
}
