//! A decoder's blocks, and what follows from them.

use std::ops::Range;

use bulkhead_ops::{CacheSpec, Heads};
use num_integer::gcd;

use super::mixer::{MixerShape, Site};
use super::{Attention, Exposed, Join, Latent, MlpBesideExperts, Recurrent, Selection};
use crate::Shard;
use crate::architecture::{Architecture, AttentionCost, CachePrecision, Spec};
use crate::embedding_and_head::{EmbeddingAndHeadShape, HEAD};
use crate::experts::Experts;
use crate::mlp::Mlp;

/// What some checkpoints' names start with, and what stands for it here.
const RENAMED: [(&str, &str); 11] = [
    ("model.language_model.", "model."),
    ("language_model.model.", "model."),
    ("language_model.lm_head.", "lm_head."),
    ("backbone.", "model."),
    // A checkpoint with no head has nothing in front.
    ("language_model.", "model."),
    ("embed_tokens.", "model.embed_tokens."),
    ("layers.", "model.layers."),
    ("norm.", "model.norm."),
    ("visual.", "model.visual."),
    ("model.embeddings.", "model.embed_tokens."),
    ("model.norm_f.", "model.norm."),
];
/// Towers for other media, and layers that predict further tokens.
const UNUSED: [&str; 10] = [
    "model.visual.",
    "model.vision_tower.",
    "model.embed_vision.",
    "model.audio_tower.",
    "model.embed_audio.",
    "model.mm_projector.",
    "vision_tower.",
    "mm_projector.",
    "mtp.",
    "model.mtp",
];

pub fn usual_name(name: &str) -> String {
    let rename = |name: String, (old, new): &(&str, &str)| {
        name.strip_prefix(old).map(|rest| format!("{new}{rest}")).unwrap_or(name)
    };
    RENAMED.iter().fold(name.replace(".moe.experts.", ".experts."), rename)
}

#[derive(Clone, Debug)]
pub struct Shape {
    pub embedding_and_head: EmbeddingAndHeadShape,
    pub query_heads: usize,
    pub context: u32,
    pub layers: Vec<Vec<Block>>,
    /// A checkpoint may have these after the model's own. They predict further tokens.
    pub draft_layers: Range<usize>,
    /// In a tensor that has both for all experts.
    pub interleaves_gates_and_ups: bool,
    /// With one, it is a head that drafts.
    pub join: Option<Join>,
    pub exposed: Option<Exposed>,
}

/// Its names are within its layer.
#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    pub norm: &'static str,
    /// `None` for a body whose modules are the layer's own.
    pub module: Option<&'static str>,
    pub body: Body,
    pub post_norm: Option<&'static str>,
    /// A tensor with one value, by which the residual is then multiplied. It needs a `post_norm`.
    pub scalar: Option<&'static str>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Body {
    Attention(Attention),
    Latent(Latent),
    Recurrent(Recurrent),
    Mlp(Mlp),
    Experts(Experts),
    /// It needs a `post_norm`.
    MlpBesideExperts(MlpBesideExperts),
}

impl Body {
    pub fn is_mixer(&self) -> bool {
        self.mixer().is_some()
    }

    fn mixer(&self) -> Option<&dyn MixerShape> {
        match self {
            Self::Attention(own) => Some(own),
            Self::Latent(own) => Some(own),
            Self::Recurrent(own) => Some(own),
            Self::Mlp(_) | Self::Experts(_) | Self::MlpBesideExperts(_) => None,
        }
    }

    fn feed_forward(&self) -> (Option<&Mlp>, Option<&Experts>) {
        match self {
            Self::Mlp(mlp) => (Some(mlp), None),
            Self::Experts(experts) => (None, Some(experts)),
            Self::MlpBesideExperts(both) => (Some(&both.mlp), Some(&both.experts)),
            Self::Attention(_) | Self::Latent(_) | Self::Recurrent(_) => (None, None),
        }
    }
}

impl Block {
    pub fn new(norm: &'static str, module: &'static str, body: Body) -> Self {
        Self { norm, module: Some(module), body, post_norm: None, scalar: None }
    }

    pub(super) fn site(&self, layer: &Site) -> Site {
        self.module.map_or_else(|| layer.clone(), |module| layer.within(module))
    }

    fn tensors(&self, layer: &Site) -> Vec<Spec> {
        let site = &self.site(layer);
        let mut all = match &self.body {
            Body::Mlp(mlp) => mlp.tensors(&site.module, 1.0, site.shard),
            Body::Experts(experts) => experts.tensors(&site.module, site.shard),
            Body::MlpBesideExperts(both) => both.tensors(site),
            Body::Attention(_) | Body::Latent(_) | Body::Recurrent(_) => Vec::new(),
        };
        if let Some(mixer) = self.body.mixer() {
            all.extend(mixer.tensors(site));
            all.extend(mixer.output(site).share(site.shard).tensors());
        }
        all.extend([self.norm].into_iter().chain(self.post_norm).map(|name| layer.norm(name, layer.hidden)));
        all.extend(self.scalar.map(|name| layer.vector(name, &[1])));
        all
    }
}

impl Shape {
    /// Those of a rank's stage, each with its layer's site.
    pub(super) fn blocks(&self, shard: Shard) -> impl Iterator<Item = (Site, &Block)> {
        let model = self.site(shard);
        let layer = move |index: usize| (model.within(&format!("layers.{index}")), &self.layers[index]);
        let layers = self.layers_of(shard).map(layer);
        layers.flat_map(|(site, blocks)| blocks.iter().map(move |block| (site.clone(), block)))
    }

    pub(super) fn site(&self, shard: Shard) -> Site {
        let EmbeddingAndHeadShape { hidden, epsilon, norm_offset, .. } = self.embedding_and_head;
        let parts = self.layers.iter().flatten().filter_map(|block| Some(block.body.mixer()?.cache_parts()));
        let cache_heads = parts.fold(self.query_heads, gcd);
        let attention_inputs = if matches!(self.join, Some(Join::Eagle3 { .. })) { 2 * hidden } else { hidden };
        Site {
            module: "model".into(),
            shard,
            hidden,
            attention_inputs,
            epsilon,
            norm_offset,
            query_heads: self.query_heads,
            cache_heads,
        }
    }

    fn mixers(&self) -> impl Iterator<Item = &dyn MixerShape> {
        self.layers.iter().flatten().filter_map(|block| block.body.mixer())
    }

    /// Each that it has, once.
    pub fn kinds(&self) -> Vec<&Body> {
        let mut kinds = Vec::new();
        for block in self.layers.iter().flatten() {
            if !kinds.contains(&&block.body) {
                kinds.push(&block.body);
            }
        }
        kinds
    }

    /// Each kind that it has for plain attention.
    pub fn heads(&self, shard: Shard) -> Vec<Heads> {
        let site = self.site(shard);
        let heads = |body: &Body| if let Body::Attention(own) = body { Some(own.heads(&site)) } else { None };
        let mut all = Vec::from_iter(self.kinds().into_iter().filter_map(heads));
        all.dedup();
        all
    }
}

impl Architecture for Shape {
    fn vocabulary(&self) -> usize {
        self.embedding_and_head.vocabulary
    }

    fn context(&self) -> u32 {
        self.context
    }

    fn most_ranks(&self) -> (usize, &'static str) {
        (self.query_heads, "query heads")
    }

    /// Each stage has a cache, and makes any selection that it reads.
    fn stage_edges(&self) -> Vec<usize> {
        let stands_alone = |block: &Block| match &block.body {
            Body::Latent(latent) => !matches!(latent.selection, Selection::Earlier { .. }),
            body => body.is_mixer(),
        };
        let starts = (0..self.layers.len()).filter(|layer| self.layers[*layer].iter().any(stands_alone));
        [0].into_iter().chain(starts.skip(1)).chain([self.layers.len()]).collect()
    }

    fn expert_rows(&self) -> Option<(usize, usize)> {
        let experts = self.layers.iter().flatten().find_map(|block| block.body.feed_forward().1)?;
        Some((experts.expert.hidden, experts.chosen))
    }

    fn widths(&self) -> Vec<usize> {
        let mut all = vec![self.embedding_and_head.hidden];
        for body in self.kinds() {
            let (mlp, experts) = body.feed_forward();
            all.extend(body.mixer().into_iter().flat_map(MixerShape::widths));
            all.extend(
                mlp.map(|mlp| mlp.intermediate).into_iter().chain(experts.into_iter().flat_map(Experts::widths)),
            );
        }
        all
    }

    fn tensors(&self, shard: Shard) -> Vec<Spec> {
        let blocks = self.blocks(shard).flat_map(|(layer, block)| block.tensors(&layer));
        let join = self.join.iter().flat_map(|join| join.tensors(&self.site(shard)));
        self.embedding_and_head.tensors(shard).into_iter().chain(join).chain(blocks).collect()
    }

    /// Some checkpoints also keep a copy of a tied head, and older ones keep the frequencies.
    fn ignores(&self, tensor: &str) -> bool {
        let layer = tensor.strip_prefix("model.layers.").and_then(|rest| rest.split('.').next()?.parse().ok());
        layer.is_some_and(|layer| self.draft_layers.contains(&layer))
            || UNUSED.iter().any(|start| tensor.starts_with(start))
            || tensor == HEAD
            || tensor.ends_with("rotary_emb.inv_freq")
    }

    fn cache_heads(&self, shard: Shard) -> Range<usize> {
        self.site(shard).own_cache_heads()
    }

    fn cache(&self, shard: Shard, precision: CachePrecision) -> CacheSpec {
        let site = &self.site(shard);
        let of = |mixer: &dyn MixerShape| mixer.cache(site, precision);
        let whole = CacheSpec::new(site.own_cache_heads().len(), precision.values, self.mixers().map(of).collect());
        CacheSpec { layers: self.blocks(shard).filter_map(|(_, block)| block.body.mixer()).map(of).collect(), ..whole }
    }

    fn activations(&self) -> usize {
        let site = &self.site(Shard::ALONE);
        let of_body = |body: &Body| {
            let (mlp, experts) = body.feed_forward();
            let mixing = body.mixer().map_or(0, |mixer| mixer.activations(site) + 2 * mixer.output(site).inputs);
            mixing + mlp.map_or(0, |mlp| mlp.intermediate) + experts.map_or(0, Experts::activations)
        };
        // The residual and its copies.
        let has_post_norms = self.layers.iter().flatten().any(|block| block.post_norm.is_some());
        let for_drafts = match &self.exposed {
            Some(Exposed::Before(layers)) => layers.len() * site.hidden,
            _ => self.join.map_or(0, |join| 4 * site.hidden + join.width(site.hidden)),
        };
        (if has_post_norms { 7 } else { 5 }) * site.hidden
            + for_drafts
            + self.kinds().into_iter().map(of_body).sum::<usize>()
    }

    fn attention_cost(&self) -> AttentionCost {
        let site = &self.site(Shard::ALONE);
        let sum = |part: fn(AttentionCost) -> f64| self.mixers().map(|mixer| part(mixer.cost(site))).sum();
        AttentionCost { fixed: sum(|it| it.fixed), products: sum(|it| it.products), reads: sum(|it| it.reads) }
    }
}
