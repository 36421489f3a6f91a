//! What each layer attends to beyond its window, and how it chooses its experts.

use anyhow::{Context, bail, ensure};
use serde_json::Value;

use crate::config::{optional, plain_layers, required, size};

/// Every ratio of compression divides it.
pub const PAGE_TOKENS: usize = 128;
const SPARSE: &str = "compressed_sparse_attention";
const HEAVY: &str = "heavily_compressed_attention";

#[derive(Clone, Copy, Debug)]
pub struct LayerKind {
    pub reach: Option<Reach>,
    pub routes_by_token: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reach {
    /// The tokens for each entry.
    pub ratio: usize,
    /// Without one, it reads the entries of the last layer that has one.
    pub compressor: Option<Compressor>,
    pub reads: Reads,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compressor {
    /// V4's, for entries that are all read.
    Plain,
    /// V4's, for entries that are selected. Each also takes in the tokens of the one before, and so does its index key.
    Overlapping,
    /// V4.1's. It has no bias for positions, and an entry's index key is a product of the entry.
    Keyed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reads {
    All,
    /// What its own indexer selects.
    Selected(Shortlisting),
    /// What the last layer with an indexer selected.
    LastSelected,
}

/// See [`bulkhead_ops::Shortlist`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortlisting {
    None,
    Makes,
    Uses,
}

impl LayerKind {
    pub fn compressor(self) -> Option<Compressor> {
        self.reach?.compressor
    }

    pub fn has_indexer(self) -> bool {
        self.reach.is_some_and(|reach| matches!(reach.reads, Reads::Selected(_)))
    }
}

impl Compressor {
    /// The entries that each token goes into.
    pub fn parts(self) -> usize {
        if self == Self::Overlapping { 2 } else { 1 }
    }
}

pub fn of_v4(config: &Value) -> anyhow::Result<Vec<LayerKind>> {
    let ratio = |kind, older_key, default| {
        let ratio = size(config, older_key, Some(size(&config["compress_rates"], kind, Some(default))?))?;
        checked_ratio("compress_rates", ratio)
    };
    let sparse = Reach {
        ratio: ratio(SPARSE, "compress_rate_csa", 4)?,
        compressor: Some(Compressor::Overlapping),
        reads: Reads::Selected(Shortlisting::None),
    };
    let heavy = Reach {
        ratio: ratio(HEAVY, "compress_rate_hca", 128)?,
        compressor: Some(Compressor::Plain),
        reads: Reads::All,
    };
    let hashed = required::<usize>(config, "num_hash_layers")?;
    let listed = ["layer_types", "compress_ratios"].into_iter().find(|key| !config[key].is_null());
    let kind = |layer: usize| {
        let reach = match listed.map(|key| anyhow::Ok((key, item(config, key, layer)?))).transpose()? {
            None => Some(if layer > 2 && layer % 2 == 1 { sparse } else { heavy }),
            Some((_, name)) if name == 0 || name == "sliding_attention" => None,
            Some((_, name)) if name == 4 || name == SPARSE => Some(sparse),
            Some((_, name)) if name == 128 || name == HEAVY => Some(heavy),
            Some((key, name)) => bail!("{key} has {name}, which is not supported"),
        };
        let routes_by_token = match config["mlp_layer_types"].is_null() {
            true => layer < hashed,
            false => match item(config, "mlp_layer_types", layer)? {
                name if name == "hash_moe" || name == "moe" => name == "hash_moe",
                name => bail!("mlp_layer_types has {name}, which is not supported"),
            },
        };
        Ok(LayerKind { reach, routes_by_token })
    };
    (0..plain_layers(config)?).map(kind).collect()
}

pub fn of_v41(config: &Value) -> anyhow::Result<Vec<LayerKind>> {
    ensure!(config["layer_types"].is_null(), "layer_types is not supported, since compress_ratios says the same");
    let compressing: Vec<usize> = required(config, "kv_source_layer_ids")?;
    let selecting: Vec<usize> = required(config, "index_source_layer_ids")?;
    let shortlisting = shortlisting_layer(config)?;
    let ratio_of = |layer| {
        let given = item(config, "compress_ratios", layer)?;
        let ratio = given.as_u64().with_context(|| format!("compress_ratios has {given}, which is not supported"))?;
        (ratio > 0).then(|| checked_ratio("compress_ratios", ratio as usize)).transpose()
    };
    let count = plain_layers(config)?;
    let mut sources = compressing.iter().chain(&selecting).chain(&shortlisting);
    if let Some(layer) = sources.find(|&&layer| layer >= count || ratio_of(layer).is_ok_and(|it| it.is_none())) {
        bail!("layer {layer} is listed as a source, and compress_ratios gives no such layer any entries");
    }
    if let Some(layer) = compressing.iter().chain(&shortlisting).find(|layer| !selecting.contains(layer)) {
        bail!("index_source_layer_ids must have layer {layer}, which is a source of KV or of candidates");
    }
    let kind = |layer: usize| {
        let Some(ratio) = ratio_of(layer)? else { return Ok(LayerKind { reach: None, routes_by_token: false }) };
        let source = compressing.iter().filter(|source| **source <= layer).max();
        let source = *source.with_context(|| format!("kv_source_layer_ids has no layer up to {layer}"))?;
        for other in shortlisting.into_iter().filter(|other| *other < layer).chain([source]) {
            ensure!(ratio_of(other)? == Some(ratio), "compress_ratios must be the same for layers {other} and {layer}");
        }
        let reads = match shortlisting {
            _ if !selecting.contains(&layer) => Reads::LastSelected,
            Some(other) if other == layer => Reads::Selected(Shortlisting::Makes),
            Some(other) if other < layer => Reads::Selected(Shortlisting::Uses),
            _ => Reads::Selected(Shortlisting::None),
        };
        let compressor = (source == layer).then_some(Compressor::Keyed);
        Ok(LayerKind { reach: Some(Reach { ratio, compressor, reads }), routes_by_token: false })
    };
    (0..count).map(kind).collect()
}

pub fn shortlisting_layer(config: &Value) -> anyhow::Result<Option<usize>> {
    Ok(optional::<i64>(config, "candidate_source_layer_id")?.and_then(|layer| layer.try_into().ok()))
}

/// The lists may go on past the last layer, for those that predict further tokens.
fn item<'a>(config: &'a Value, key: &str, layer: usize) -> anyhow::Result<&'a Value> {
    config[key].get(layer).with_context(|| format!("{key} is shorter than num_hidden_layers"))
}

fn checked_ratio(key: &str, ratio: usize) -> anyhow::Result<usize> {
    ensure!(PAGE_TOKENS.is_multiple_of(ratio), "{key} has {ratio}, which does not divide {PAGE_TOKENS}");
    Ok(ratio)
}
