//! Which layers look up n-grams, and in what tables.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, ensure};
use bulkhead_ops::{MAX_NGRAM_TOKENS, NgramHead, SLAB_INPUTS};
use serde_json::Value;

use super::hashes::{multipliers, primes_from, token_classes};
use crate::Shard;
use crate::architecture::{Kind, Spec};
use crate::config::{optional, required, size};
use crate::linear::{Linear, Projection};

pub const KEYS: &str = "engram_layer_ids engram_num_embeddings engram_max_ngram_size engram_vocab_size engram_n_heads \
    engram_head_dim engram_pad_token_id engram_compressed_vocab_size";
const MAX_HEADS: usize = 256;

#[derive(Clone, Debug)]
pub struct Shape {
    pub tables: Vec<Table>,
    /// Of a table's row.
    pub size: usize,
    /// Of each token. They are made up until [`Self::read_classes`].
    pub classes: Vec<u32>,
    class_count: usize,
    pub padding_token: usize,
    pub hidden: usize,
    pub streams: usize,
}

#[derive(Clone, Debug)]
pub struct Table {
    pub layer: usize,
    pub heads: Vec<NgramHead>,
    pub multipliers: Vec<u64>,
    /// Some at its end may belong to no head.
    rows: usize,
}

impl Shape {
    /// `None` if no layer has a table.
    pub fn read(config: &Value) -> anyhow::Result<Option<Self>> {
        let count = |key| size(config, key, None);
        let layers: Vec<usize> = optional(config, "engram_layer_ids")?.unwrap_or_default();
        let Some(&last) = layers.last() else { return Ok(None) };
        ensure!(
            layers.is_sorted_by(|a, b| a < b) && last < count("num_hidden_layers")?,
            "engram_layer_ids must rise, and stay below num_hidden_layers"
        );
        let rows: Vec<u32> = required(config, "engram_num_embeddings")?;
        ensure!(rows.len() == layers.len(), "engram_num_embeddings must be as long as engram_layer_ids");
        let (longest, heads) = (count("engram_max_ngram_size")?, count("engram_n_heads")?);
        ensure!(
            (2..=MAX_NGRAM_TOKENS).contains(&longest),
            "engram_max_ngram_size must be from 2 to {MAX_NGRAM_TOKENS}"
        );
        ensure!(heads <= MAX_HEADS, "engram_n_heads is {heads}, and the limit is {MAX_HEADS}");
        let size = count("engram_head_dim")?;
        ensure!(size.is_multiple_of(SLAB_INPUTS), "engram_head_dim is {size}, and must be a multiple of {SLAB_INPUTS}");
        let (vocabulary, class_count) = (count("vocab_size")?, count("engram_compressed_vocab_size")?);
        let padding_token = required(config, "engram_pad_token_id")?;
        ensure!(padding_token < vocabulary, "engram_pad_token_id is not below vocab_size");

        let mut primes = primes_from(count("engram_vocab_size")?);
        let table = |(layer, rows): (usize, u32)| {
            let lengths = (2..=longest).flat_map(|tokens| std::iter::repeat_n(tokens, heads));
            let heads = Vec::from_iter(lengths.zip(&mut primes).map(|(tokens, rows)| NgramHead { tokens, rows }));
            let needed: usize = heads.iter().map(|head| head.rows).sum();
            ensure!(needed <= rows as usize, "engram_num_embeddings has {rows}, and that layer's heads need {needed}");
            Ok(Table { layer, heads, multipliers: multipliers(layer, class_count, longest), rows: rows as usize })
        };
        Ok(Some(Self {
            tables: layers.into_iter().zip(rows).map(table).collect::<anyhow::Result<_>>()?,
            size,
            classes: (0..vocabulary).map(|token| (token % class_count) as u32).collect(),
            class_count,
            padding_token,
            hidden: count("hidden_size")?,
            streams: count("hc_mult")?,
        }))
    }

    pub fn read_classes(&mut self, tokenizer: &Path) -> anyhow::Result<()> {
        let mut classes = token_classes(tokenizer)?;
        let count = classes.iter().max().map_or(0, |last| *last as usize + 1);
        ensure!(
            count == self.class_count,
            "{} has {count} classes of tokens, and engram_compressed_vocab_size is {}; use the model's own tokenizer",
            tokenizer.display(),
            self.class_count
        );
        let padding = *classes.get(self.padding_token).context("the tokenizer lacks engram_pad_token_id")?;
        classes.resize(self.classes.len(), padding);
        self.classes = classes;
        Ok(())
    }

    /// For timing the products alone. The tables are then wrong, but quick to load.
    pub fn shrink_tables(&mut self) {
        let heads = self.tables.iter_mut().flat_map(|table| &mut table.heads);
        heads.for_each(|head| head.rows = head.rows.min(1024));
    }

    pub fn table_of(&self, layer: usize) -> Option<&Table> {
        self.tables.iter().find(|table| table.layer == layer)
    }

    /// Of all that a token looks up in one table.
    pub fn width(&self) -> usize {
        self.tables[0].heads.len() * self.size
    }

    /// A key for each stream, and a value.
    pub fn recalled_width(&self) -> usize {
        (self.streams + 1) * self.hidden
    }

    pub fn projection(&self, table: &Table, shard: Shard) -> Projection {
        Linear::new(table.name("wkv"), self.recalled_width(), self.width()).share(shard)
    }

    pub fn tensors(&self, table: &Table, shard: Shard) -> Vec<Spec> {
        let mut all = self.projection(table, shard).tensors();
        all.extend(["q_weight", "k_weight"].map(|part| Spec::vector(table.name(part), &[self.streams, self.hidden])));
        let kind = Kind::Rows { own_rows: table.own_rows(shard).len() };
        all.push(Spec { name: table.name("embed.weight"), shape: vec![table.rows, self.size], kind });
        all
    }
}

impl Table {
    pub fn name(&self, part: &str) -> String {
        format!("layers.{}.engram.{part}", self.layer)
    }

    /// A rank has whole heads, so each token's rows are gathered as columns are.
    pub fn own_heads(&self, shard: Shard) -> Range<usize> {
        shard.share(self.heads.len())
    }

    pub fn own_rows(&self, shard: Shard) -> Range<usize> {
        let first_row = |head: usize| self.heads[..head].iter().map(|head| head.rows).sum();
        first_row(self.own_heads(shard).start)..first_row(self.own_heads(shard).end)
    }
}
