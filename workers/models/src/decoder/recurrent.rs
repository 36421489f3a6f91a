//! Gated DeltaNet and Mamba-2, which keep a state in place of keys and values.
//!
//! A rank scans all the heads in its cache heads, which other ranks may hold too. So the projection is divided evenly,
//! and gathered.

use std::io;
use std::ops::Range;

use bulkhead_ops::{
    Aborted, AllOperations, CacheGroup, Output, Recurrence, RecurrentColumns, RecurrentHeads, RecurrentScratch, Rule,
};

use super::mixer::{Loading, Mixer, MixerShape, Site, StepView};
use crate::architecture::{AttentionCost, CachePrecision, Spec};
use crate::linear::{Linear, Product, Projection};
use crate::shard::Shares;
use crate::weights::Loader;
use crate::workspace::Buffer;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recurrent {
    pub kind: RecurrentKind,
    /// The heads of a group share a query and a key.
    pub groups: usize,
    pub heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    pub taps: usize,
    pub convolution_bias: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RecurrentKind {
    GatedDeltaNet,
    Mamba2 { step_limits: [f32; 2] },
}

impl Recurrent {
    pub fn heads(&self, site: &Site) -> RecurrentHeads {
        let together = self.groups / site.cache_heads;
        let own = site.own_cache_heads();
        RecurrentHeads {
            groups: own.start * together..own.end * together,
            groups_per_cache_head: together,
            heads_per_group: self.heads / self.groups,
            key_size: self.key_size,
            value_size: self.value_size,
            taps: self.taps,
        }
    }

    fn keys(&self) -> usize {
        self.groups * self.key_size
    }

    fn values(&self) -> usize {
        self.heads * self.value_size
    }

    fn channels(&self) -> usize {
        2 * self.keys() + self.values()
    }

    /// All of it, with its columns, and the one at which the convolution's channels start.
    fn projection(&self, site: &Site) -> (Projection, RecurrentColumns, usize) {
        let whole = |name, outputs| site.linear(name, outputs, site.hidden).whole();
        let (keys, values, channels) = (self.keys(), self.values(), self.channels());
        if self.kind == RecurrentKind::GatedDeltaNet {
            let small = |name| site.linear(name, self.heads, site.hidden).unquantized().whole();
            let all = Projection::from_iter([
                whole("in_proj_qkv", channels),
                whole("in_proj_z", values),
                small("in_proj_a"),
                small("in_proj_b"),
            ]);
            let columns =
                RecurrentColumns { queries: 0, keys, values: 2 * keys, gates: channels, steps: all.start_of(2) };
            return (all, columns, 0);
        }
        let columns = RecurrentColumns {
            gates: 0,
            values,
            keys: 2 * values,
            queries: 2 * values + keys,
            steps: values + channels,
        };
        (whole("in_proj", values + channels + self.heads), columns, values)
    }

    /// As [`Recurrence::convolution`] has it.
    fn convolution<B: AllOperations>(&self, site: &Site, loader: &Loader<B>) -> io::Result<Vec<f32>> {
        let heads = self.heads(site);
        let (_, columns, first) = self.projection(site);
        let weights = loader.values(&site.name("conv1d.weight"))?;
        let biases =
            if self.convolution_bias { loader.values(&site.name("conv1d.bias"))? } else { vec![0.0; self.channels()] };
        let mut all = Vec::new();
        for group in heads.groups.clone() {
            let parts = [
                (columns.queries, self.key_size),
                (columns.keys, self.key_size),
                (columns.values, heads.group_values()),
            ];
            let channels = parts
                .into_iter()
                .flat_map(|(start, size)| start - first + group * size..start - first + (group + 1) * size);
            for tap in 0..self.taps {
                all.extend(channels.clone().map(|channel| weights[channel * self.taps + tap]));
            }
            all.extend(channels.map(|channel| biases[channel]));
        }
        Ok(all)
    }

    pub fn load<B: AllOperations>(&self, site: &Site, loading: Loading<B>) -> io::Result<Box<dyn Mixer<B>>> {
        let Loading { loader, regions, .. } = loading;
        let heads = self.heads(site);
        let (projection, columns, _) = self.projection(site);
        let shares = Shares::even(site.shard, projection.width());
        let own = |each: usize| -> Range<usize> { heads.groups.start * each..heads.groups.end * each };
        let of_heads = |name| loader.vector(&site.name(name), own(heads.heads_per_group));
        let rates = loader.values(&site.name("A_log"))?[own(heads.heads_per_group)]
            .iter()
            .map(|it| -f64::from(*it).exp() as f32)
            .collect();
        // No family adds 1 to this norm's weights.
        let norm = loader.values(&site.name("norm.weight"))?;
        let norm = own(heads.group_values()).map(|column| norm[column % norm.len()]).collect();
        let layer = Recurrence {
            columns,
            rule: match self.kind {
                RecurrentKind::GatedDeltaNet => Rule::Delta { strengths: projection.start_of(3) },
                RecurrentKind::Mamba2 { step_limits } => Rule::StateSpace { skips: of_heads("D")?, step_limits },
            },
            convolution: loader.backend.load_vector(self.convolution(site, loader)?)?,
            rates: loader.backend.load_vector(rates)?,
            step_biases: of_heads("dt_bias")?,
            norm_weights: loader.backend.load_vector(norm)?,
            epsilon: site.epsilon,
            recent: regions[0].ring(),
            states: regions[1].ring(),
            heads: heads.clone(),
        };
        Ok(Box::new(Loaded {
            projection: loader.product(&projection.columns(shares.own()))?,
            shares,
            layer,
            projected: loader.workspace.exact("projected", projection.width())?,
            convolved: loader.workspace.exact("convolved", own(heads.group_channels()).len())?,
            scanned: loader.workspace.exact("scanned", own(heads.group_values()).len())?,
        }))
    }
}

impl MixerShape for Recurrent {
    fn cache_parts(&self) -> usize {
        self.groups
    }

    fn cache(&self, site: &Site, _: CachePrecision) -> Vec<CacheGroup> {
        self.heads(site).cache_groups().into()
    }

    fn tensors(&self, site: &Site) -> Vec<Spec> {
        let (projection, ..) = self.projection(site);
        let mut all = projection.columns(site.shard.columns(projection.width())).tensors();
        let is_mamba = self.kind != RecurrentKind::GatedDeltaNet;
        all.push(site.vector("conv1d.weight", &[self.channels(), 1, self.taps]));
        all.extend(self.convolution_bias.then(|| site.vector("conv1d.bias", &[self.channels()])));
        all.extend(
            ["A_log", "dt_bias"]
                .into_iter()
                .chain(is_mamba.then_some("D"))
                .map(|name| site.vector(name, &[self.heads])),
        );
        all.push(site.norm("norm", if is_mamba { self.values() } else { self.value_size }));
        all
    }

    fn output(&self, site: &Site) -> Linear {
        site.linear("out_proj", site.hidden, self.values())
    }

    fn widths(&self) -> Vec<usize> {
        vec![self.key_size, self.value_size]
    }

    fn activations(&self, site: &Site) -> usize {
        self.projection(site).0.width() + self.channels() + self.values()
    }

    fn cost(&self, _: &Site) -> AttentionCost {
        AttentionCost { fixed: (4 * self.key_size * self.values()) as f64, products: 0.0, reads: 0.0 }
    }
}

struct Loaded<B: AllOperations> {
    projection: Product<B>,
    shares: Shares,
    layer: Recurrence<B::Vector>,
    projected: Buffer<B>,
    convolved: Buffer<B>,
    scanned: Buffer<B>,
}

impl<B: AllOperations> Mixer<B> for Loaded<B> {
    fn mix(&self, backend: &B, x: &B::Tensor, step: &StepView<B>, _: bool, out: &mut B::Tensor) -> Result<(), Aborted> {
        let projected = &mut *self.projected.borrow_mut();
        self.projection.write(backend, x, Output::Store, self.shares.own().start, projected);
        backend.gather_columns(projected, &self.shares.all)?;
        let scratch =
            RecurrentScratch { convolved: &mut *self.convolved.borrow_mut(), scanned: &mut *self.scanned.borrow_mut() };
        backend.recur(projected, &self.layer, step.step, scratch, out);
        Ok(())
    }
}
