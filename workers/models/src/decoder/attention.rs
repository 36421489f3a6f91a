//! Plain attention: each query head reads a KV head's keys and values, of all earlier tokens or of a window.

use std::io;
use std::ops::Range;

use bulkhead_ops::{
    Aborted, AllOperations, AttentionLayer, Axes, CacheGroup, HeadNorms, Heads, Mask, Output, Rotation,
};

use super::mixer::{Loading, Mixer, MixerShape, Site, StepView};
use crate::architecture::{AttentionCost, CachePrecision, Spec};
use crate::linear::{Linear, Product, Projection};
use crate::shard::Shares;
use crate::workspace::Buffer;

#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    pub kv_heads: usize,
    pub head_size: usize,
    pub rotation: Rotation,
    pub window: Option<usize>,
    pub norms: HeadNorms,
    pub qkv_bias: bool,
    pub output_bias: bool,
    /// Each head's gate follows its query in `q_proj`.
    pub is_gated: bool,
    pub has_sinks: bool,
    pub sees_whole_images: bool,
    /// There is no `v_proj`.
    pub values_are_keys: bool,
    /// Otherwise scores are not divided by the root of a head's size. It needs a norm of each head.
    pub scales_scores: bool,
}

impl Attention {
    pub fn with_axes(self, axes: Axes) -> Self {
        Self { rotation: Rotation { axes, ..self.rotation }, ..self }
    }

    pub fn heads(&self, site: &Site) -> Heads {
        Heads {
            query: site.own_query_heads(),
            queries_per_kv: site.query_heads / self.kv_heads,
            kv_per_cache_head: self.kv_heads / site.cache_heads,
            size: self.head_size,
            mask: self.window.map_or(Mask::Causal, Mask::Window),
            norms: self.norms,
            is_gated: self.is_gated,
            sees_whole_images: self.sees_whole_images,
        }
    }

    /// With the shares to gather, if each rank needs every head.
    pub(super) fn qkv(&self, site: &Site) -> (Projection, Option<Shares>) {
        let size = self.head_size;
        let held = self.heads(site).held();
        let linear = |name, heads| site.linear(name, heads * size, site.attention_inputs).with_bias(self.qkv_bias);
        let rows = |heads: Range<usize>| heads.start * size..heads.end * size;
        let queries = linear("q_proj", site.query_heads * (1 + usize::from(self.is_gated)));
        let every_other =
            |first| held.query.clone().map(|head| queries.rows(rows(2 * head + first..2 * head + first + 1))).collect();
        let parts = [
            Some(if self.is_gated { every_other(0) } else { queries.rows(rows(held.query.clone())) }),
            Some(linear("k_proj", self.kv_heads).rows(rows(held.kv()))),
            Some(linear(if self.values_are_keys { "k_proj" } else { "v_proj" }, self.kv_heads).rows(rows(held.kv()))),
            self.is_gated.then(|| every_other(1)),
        ];
        let all: Projection = parts.into_iter().flatten().collect();
        let shares = matches!(self.norms, HeadNorms::AcrossHeads { .. }).then(|| Shares::even(site.shard, all.width()));
        (shares.as_ref().map(|shares| all.columns(shares.own())).unwrap_or(all), shares)
    }

    pub fn load<B: AllOperations>(&self, site: &Site, loading: Loading<B>) -> io::Result<Box<dyn Mixer<B>>> {
        let Loading { loader, regions, rotations, .. } = loading;
        let heads = self.heads(site);
        let (qkv, shares) = self.qkv(site);
        let load_norms = || {
            let factor = if self.scales_scores { 1.0 } else { (self.head_size as f32).sqrt() };
            let queries = site.norm_weights("q_norm", loader)?.into_iter().map(|weight| weight * factor);
            loader.backend.load_vector(queries.chain(site.norm_weights("k_norm", loader)?).collect())
        };
        if !rotations.contains(&self.rotation) {
            rotations.push(self.rotation.clone());
        }
        Ok(Box::new(Loaded {
            projection: loader.product(&qkv)?,
            shares,
            rotation: rotations.iter().take_while(|known| **known != self.rotation).count(),
            qkv: loader.workspace.exact("qkv", heads.columns().width)?,
            layer: AttentionLayer {
                cache: regions[0],
                norm_weights: (self.norms != HeadNorms::None).then(load_norms).transpose()?,
                epsilon: site.epsilon,
                sinks: self.has_sinks.then(|| loader.vector(&site.name("sinks"), heads.query.clone())).transpose()?,
                heads,
            },
        }))
    }
}

impl MixerShape for Attention {
    fn cache_parts(&self) -> usize {
        self.kv_heads
    }

    fn cache(&self, site: &Site, precision: CachePrecision) -> Vec<CacheGroup> {
        vec![CacheGroup::attention(&self.heads(site), precision.values)]
    }

    fn tensors(&self, site: &Site) -> Vec<Spec> {
        let mut all = self.qkv(site).0.tensors();
        let heads_in_norms = match self.norms {
            HeadNorms::None => None,
            HeadNorms::EachHead { .. } => Some([("q_norm", 1), ("k_norm", 1)]),
            HeadNorms::AcrossHeads { query_heads } => Some([("q_norm", query_heads), ("k_norm", self.kv_heads)]),
        };
        all.extend(heads_in_norms.into_iter().flatten().map(|(name, heads)| site.norm(name, heads * self.head_size)));
        all.extend(self.has_sinks.then(|| site.vector("sinks", &[site.query_heads])));
        all
    }

    fn output(&self, site: &Site) -> Linear {
        site.linear("o_proj", site.hidden, site.query_heads * self.head_size).with_bias(self.output_bias)
    }

    fn widths(&self) -> Vec<usize> {
        vec![self.head_size]
    }

    fn activations(&self, site: &Site) -> usize {
        let overflow = self.window.map_or(0, |_| self.kv_heads * self.head_size);
        self.heads(site).columns().width + overflow
    }

    fn cost(&self, site: &Site) -> AttentionCost {
        let [products, reads] = [site.query_heads, self.kv_heads].map(|heads| (2 * heads * self.head_size) as f64);
        match self.window {
            None => AttentionCost { fixed: 0.0, products, reads },
            Some(tokens) => AttentionCost { fixed: products * tokens as f64, products: 0.0, reads: 0.0 },
        }
    }
}

struct Loaded<B: AllOperations> {
    projection: Product<B>,
    shares: Option<Shares>,
    /// Among the model's.
    rotation: usize,
    layer: AttentionLayer<B::Vector>,
    qkv: Buffer<B>,
}

impl<B: AllOperations> Mixer<B> for Loaded<B> {
    fn mix(
        &self,
        backend: &B,
        x: &B::Tensor,
        step: &StepView<B>,
        is_needed: bool,
        out: &mut B::Tensor,
    ) -> Result<(), Aborted> {
        let qkv = &mut *self.qkv.borrow_mut();
        self.projection.write(backend, x, Output::Store, self.shares.as_ref().map_or(0, |it| it.own().start), qkv);
        step.adapters.add(backend, x, (step.inward_product, false), qkv);
        if let Some(shares) = &self.shares {
            backend.gather_columns(qkv, &shares.all)?;
        }
        let prepared = &step.prepared[self.rotation];
        backend.rotate_and_cache(qkv, &self.layer, prepared);
        if is_needed || self.layer.heads.window().is_some() {
            backend.attend(qkv, &self.layer, prepared, out);
        }
        Ok(())
    }
}
