//! Latent attention, with or without an indexer that selects what each token reads.
//!
//! The cache has one latent for each token, followed by its rotated key, and never the heads. So each query is taken
//! into the latent's space by its head's matrix of keys, and its result out of it by the matrix of values. Prompts
//! go the same way, since expanding the heads would round differently.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use bulkhead_ops::{
    self as ops, Aborted, AllOperations, CacheGroup, Context, Entries, HeadNorm, HeadPreparation, Output, Pairing,
    Retention, Rotation, Scoring, Shortlist,
};

use super::mixer::{Loading, Mixer, MixerShape, Site, StepView};
use crate::architecture::{AttentionCost, CachePrecision, Spec};
use crate::linear::{Linear, Product, Projection};
use crate::weights::Loader;
use crate::workspace::{Buffer, Shared};

/// Of the norms within, whatever the model's own is.
const EPSILON: f32 = 1e-6;

#[derive(Clone, Debug, PartialEq)]
pub struct Latent {
    /// Without one, the queries come straight from the layer's input.
    pub query_rank: Option<usize>,
    pub rank: usize,
    /// The part of a query or key that is not rotated, and the part that is.
    pub plain_size: usize,
    pub rotated_size: usize,
    pub value_size: usize,
    pub rotation: Rotation,
    pub is_interleaved: bool,
    pub score_divisor: f32,
    pub selection: Selection,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Selection {
    All,
    Indexer(Indexer),
    /// What the last layer with an indexer selected.
    Earlier {
        most: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Indexer {
    pub heads: usize,
    pub size: usize,
    pub most: usize,
    pub is_interleaved: bool,
}

impl Latent {
    pub fn entry_size(&self) -> usize {
        self.rank + self.rotated_size
    }

    fn query_size(&self) -> usize {
        self.plain_size + self.rotated_size
    }

    fn indexer(&self) -> Option<Indexer> {
        if let Selection::Indexer(indexer) = self.selection { Some(indexer) } else { None }
    }

    /// The entry, any latent of the queries, and any key for the indexer. Every rank makes all of them.
    fn down(&self, site: &Site) -> Projection {
        let sizes = [
            ("kv_a_proj_with_mqa", Some(self.entry_size())),
            ("q_a_proj", self.query_rank),
            ("indexer.wk", self.indexer().map(|indexer| indexer.size)),
        ];
        sizes.into_iter().filter_map(|(name, size)| Some(site.linear(name, size?, site.hidden).whole())).collect()
    }

    fn queries(&self, site: &Site) -> Projection {
        let (name, inputs) = self.query_rank.map_or(("q_proj", site.hidden), |rank| ("q_b_proj", rank));
        let (own, size) = (site.own_query_heads(), self.query_size());
        site.linear(name, site.query_heads * size, inputs).rows(own.start * size..own.end * size)
    }

    /// Each head's rows of keys, and then its rows of values.
    fn up(&self, site: &Site) -> Linear {
        site.linear("kv_b_proj", site.query_heads * (self.plain_size + self.value_size), self.rank)
    }

    fn indexer_products(&self, site: &Site, Indexer { heads, size, .. }: Indexer) -> [Projection; 2] {
        [
            site.linear("indexer.wq_b", heads * size, self.query_rank.unwrap_or_default()).whole(),
            site.linear("indexer.weights_proj", heads, site.hidden).unquantized().whole(),
        ]
    }

    /// For each head: its keys' matrix transposed, and below that rows that pass the rotated part on.
    fn absorption<B: AllOperations>(&self, site: &Site, loader: &Loader<B>) -> io::Result<B::Matrix> {
        let up = loader.checkpoint.matrix(&self.up(site).weight());
        let inputs = self.query_size();
        let heads = site.own_query_heads();
        let outputs = heads.len() * self.entry_size();
        loader.computed_matrix([outputs, inputs], || {
            let mut all = vec![0.0; outputs * inputs];
            for (head, own) in heads.clone().zip(all.chunks_exact_mut(self.entry_size() * inputs)) {
                let first = head * (self.plain_size + self.value_size);
                for (index, weight) in up.read_values(first..first + self.plain_size)?.into_iter().enumerate() {
                    own[index % self.rank * inputs + index / self.rank] = weight;
                }
                (0..self.rotated_size).for_each(|at| own[(self.rank + at) * inputs + self.plain_size + at] = 1.0);
            }
            Ok(all)
        })
    }

    pub fn load<B: AllOperations>(&self, site: &Site, loading: Loading<B>) -> io::Result<Box<dyn Mixer<B>>> {
        let Loading { loader, regions, selection, .. } = loading;
        let workspace = &loader.workspace;
        let heads = site.own_query_heads();
        let entries = regions[0].entries();
        let pairing = Pairing { is_at_start: false, is_by_halves: !self.is_interleaved };
        let down = self.down(site);
        let mut latents = Vec::new();
        let mut add_latent = |norm: &str, size: usize, has_biases: bool, cached| {
            let start = down.start_of(latents.len());
            let biases = has_biases.then(|| loader.whole_vector(&site.name(&format!("{norm}.bias")))).transpose()?;
            let weights = site.load_norm(norm, loader)?;
            latents.push(ops::Latent { columns: start..start + size, weights, biases, epsilon: EPSILON, cached });
            io::Result::Ok(())
        };
        add_latent("kv_a_layernorm", self.entry_size(), false, Some((entries, pairing)))?;
        if let Some(rank) = self.query_rank {
            add_latent("q_a_layernorm", rank, false, None)?;
        }
        let mut load_indexer = |shape: Indexer| {
            let keys = regions[1].entries();
            let pairing = Pairing { is_at_start: true, is_by_halves: !shape.is_interleaved };
            add_latent("indexer.k_norm", shape.size, true, Some((keys, pairing)))?;
            if selection.is_none() {
                *selection = Some(Rc::new(RefCell::new(loader.backend.selection(shape.most)?)));
            }
            let [queries, weights] = self.indexer_products(site, shape);
            io::Result::Ok(LoadedIndexer {
                keys,
                pairing,
                query_product: loader.product(&queries)?,
                weight_product: loader.product(&weights)?,
                raw_queries: workspace.exact("index queries", queries.width())?,
                queries: workspace.operand("index queries", queries.width())?,
                weights: workspace.exact("index weights", shape.heads)?,
            })
        };
        let indexer = self.indexer().map(&mut load_indexer).transpose()?;
        let each = self.plain_size + self.value_size;
        let values: Projection =
            heads.clone().map(|head| self.up(site).rows(head * each + self.plain_size..(head + 1) * each)).collect();
        Ok(Box::new(Loaded {
            down: loader.product(&down)?,
            latents,
            indexer,
            selection: selection.clone().filter(|_| self.selection != Selection::All),
            query_product: loader.product(&self.queries(site))?,
            absorption: self.absorption(site, loader)?,
            values: loader.matrix(&values)?,
            first_column: heads.start * self.value_size,
            rotation: loader.rotation(&self.rotation)?,
            entries,
            pairing,
            projected: workspace.exact("latents", down.width())?,
            query_latent: workspace.operand("query latent", self.query_rank.unwrap_or_default())?,
            raw_queries: workspace.exact("queries", heads.len() * self.query_size())?,
            queries: workspace.operand("queries", heads.len() * self.query_size())?,
            absorbed: workspace.operand("absorbed queries", heads.len() * self.entry_size())?,
            attended: workspace.operand("attended latents", heads.len() * self.rank)?,
            shape: self.clone(),
        }))
    }
}

impl MixerShape for Latent {
    fn cache_parts(&self) -> usize {
        1
    }

    fn cache(&self, _: &Site, precision: CachePrecision) -> Vec<CacheGroup> {
        let group = |size, precision| CacheGroup { keeps: Retention::All { tokens_per_row: 1 }, size, precision };
        let keys = self.indexer().map(|indexer| group(indexer.size, precision.index_keys));
        [group(self.entry_size(), precision.values)].into_iter().chain(keys).collect()
    }

    fn tensors(&self, site: &Site) -> Vec<Spec> {
        let mut all = [self.down(site), self.queries(site)].iter().flat_map(Projection::tensors).collect::<Vec<_>>();
        let heads = site.own_query_heads().len();
        all.extend(self.up(site).tensors(heads * self.value_size, 1.0));
        all.push(Spec::computed([heads * self.entry_size(), self.query_size()]));
        all.push(site.norm("kv_a_layernorm", self.rank));
        all.extend(self.query_rank.map(|rank| site.norm("q_a_layernorm", rank)));
        if let Some(indexer) = self.indexer() {
            all.extend(self.indexer_products(site, indexer).iter().flat_map(Projection::tensors));
            all.extend(["weight", "bias"].map(|part| site.vector(&format!("indexer.k_norm.{part}"), &[indexer.size])));
        }
        all
    }

    fn output(&self, site: &Site) -> Linear {
        site.linear("o_proj", site.hidden, site.query_heads * self.value_size)
    }

    fn widths(&self) -> Vec<usize> {
        let own = [self.rank, self.entry_size(), self.query_size(), self.value_size];
        own.into_iter().chain(self.query_rank).chain(self.indexer().map(|indexer| indexer.size)).collect()
    }

    fn activations(&self, site: &Site) -> usize {
        let index = self.indexer().map_or(0, |it| it.heads * (2 * it.size + 1) + it.most);
        2 * self.down(site).width()
            + site.own_query_heads().len() * (2 * self.query_size() + self.entry_size() + self.rank)
            + index
    }

    fn cost(&self, site: &Site) -> AttentionCost {
        let products = (site.query_heads * (self.entry_size() + self.rank)) as f64;
        match self.selection {
            Selection::All => AttentionCost { fixed: 0.0, products, reads: self.entry_size() as f64 },
            Selection::Earlier { most } => AttentionCost { fixed: products * most as f64, products: 0.0, reads: 0.0 },
            Selection::Indexer(Indexer { heads, size, most, .. }) => {
                AttentionCost { fixed: products * most as f64, products: (heads * size) as f64, reads: size as f64 }
            }
        }
    }
}

struct Loaded<B: AllOperations> {
    shape: Latent,
    down: Product<B>,
    latents: Vec<ops::Latent<B::Vector>>,
    indexer: Option<LoadedIndexer<B>>,
    selection: Option<Shared<B::Selection>>,
    query_product: Product<B>,
    absorption: B::Matrix,
    values: B::Matrix,
    first_column: usize,
    rotation: Rotation<B::Vector>,
    entries: Entries,
    pairing: Pairing,
    projected: Buffer<B>,
    query_latent: Buffer<B>,
    raw_queries: Buffer<B>,
    queries: Buffer<B>,
    absorbed: Buffer<B>,
    attended: Buffer<B>,
}

struct LoadedIndexer<B: AllOperations> {
    keys: Entries,
    pairing: Pairing,
    query_product: Product<B>,
    weight_product: Product<B>,
    raw_queries: Buffer<B>,
    queries: Buffer<B>,
    weights: Buffer<B>,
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
        let Self { shape, rotation, .. } = self;
        let located = &step.located;
        let (projected, query_latent) = (&mut *self.projected.borrow_mut(), &mut *self.query_latent.borrow_mut());
        self.down.store(backend, x, projected);
        backend.split_latents(projected, &self.latents, rotation, located, query_latent);
        if !is_needed {
            return Ok(());
        }
        let source = if shape.query_rank.is_some() { &*query_latent } else { x };
        let make_queries = |product: &Product<B>, size, pairing, raw: &Buffer<B>, ready: &Buffer<B>| {
            product.store(backend, source, &mut raw.borrow_mut());
            let heads = HeadPreparation { size, norm: HeadNorm::None, pairing };
            backend.rotate_heads(&raw.borrow(), heads, rotation, located, &mut ready.borrow_mut());
        };
        if let Some((indexer, selection)) = self.indexer.as_ref().zip(self.selection.as_ref()) {
            make_queries(
                &indexer.query_product,
                indexer.keys.size,
                indexer.pairing,
                &indexer.raw_queries,
                &indexer.queries,
            );
            let weights = &mut *indexer.weights.borrow_mut();
            indexer.weight_product.store(backend, x, weights);
            let scoring = Scoring { queries: &*indexer.queries.borrow(), weights, keys: indexer.keys };
            backend.select_entries(scoring, Shortlist::None, located, &mut selection.borrow_mut());
        }
        make_queries(&self.query_product, shape.query_size(), self.pairing, &self.raw_queries, &self.queries);
        let (absorbed, attended) = (&mut *self.absorbed.borrow_mut(), &mut *self.attended.borrow_mut());
        backend.linear(&self.queries.borrow(), &self.absorption, Output::Store(0), absorbed);
        let selection = self.selection.as_ref().map(|selection| selection.borrow());
        let context = Context {
            window: None,
            entries: Some(self.entries),
            selection: selection.as_deref(),
            sinks: None,
            size: shape.entry_size(),
            value_size: shape.rank,
            score_divisor: shape.score_divisor,
            rotation: None,
        };
        backend.attend_compressed(absorbed, context, located, attended);
        backend.linear(attended, &self.values, Output::Store(self.first_column), out);
        Ok(())
    }
}
