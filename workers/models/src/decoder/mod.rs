//! The decoder that nearly all families share: blocks that each read the residual through a norm, and add to it.

mod adapted;
mod attention;
mod beside;
pub mod join;
mod latent;
mod mixer;
mod plain;
mod recurrent;
mod shape;

use std::cell::Ref;
use std::io;
use std::ops::Range;

pub use attention::Attention;
use beside::Beside;
pub use beside::MlpBesideExperts;
use bulkhead_ops::{Aborted, AdaptedRows, AllOperations, HeadInput, Model, Output, PostNorm, Region, Rotation, Step};
use join::LoadedJoin;
pub use join::{Exposed, Join};
pub use latent::{Indexer, Latent, Selection};
use mixer::{Loading, Mixer, Site, StepView};
pub use plain::{Plain, layer_types};
pub use recurrent::{Recurrent, RecurrentKind};
pub use shape::{Block, Body, Shape, usual_name};

use crate::Shard;
use crate::adapter::AdaptersInUse;
use crate::architecture::{Architecture, CachePrecision};
use crate::embedding_and_head::EmbeddingAndHead;
use crate::experts::Mixture;
use crate::linear::Product;
use crate::mlp::Mlps;
use crate::shard::Shares;
use crate::stage::StageEdge;
use crate::weights::Loader;
use crate::workspace::{Buffer, Shared};

pub struct Decoder<B: AllOperations> {
    embedding_and_head: EmbeddingAndHead<B>,
    blocks: Vec<LoadedBlock<B>>,
    /// Those of earlier stages.
    blocks_before: usize,
    is_last_stage: bool,
    edge: Option<StageEdge<B>>,
    join: Option<LoadedJoin<B>>,
    /// Once this block's cache is written, only the rows that will give logits still matter. It is past the last block
    /// if a head or a later stage needs every row.
    last_mixer: usize,
    /// With the blocks before which each part of it is taken. With none, it is the residual itself.
    hidden_states: Option<(Buffer<B>, Vec<usize>)>,
    rotations: Vec<Rotation<B::Vector>>,
    adapters: AdaptersInUse<B>,
    epsilon: f32,
    hidden: Shares,
    residual: Buffer<B>,
    residual_kept: Buffer<B>,
    normed: Buffer<B>,
}

struct LoadedBlock<B: AllOperations> {
    norm: B::Vector,
    body: LoadedBody<B>,
    /// With the tensor in which the block's result waits for it.
    post_norm: Option<(PostNorm<B::Vector>, Buffer<B>)>,
}

enum LoadedBody<B: AllOperations> {
    Mixer(LoadedMixer<B>),
    Mlp(Mlps<B>),
    Experts(Box<Mixture<B>>),
    Beside(Box<Beside<B>>),
}

struct LoadedMixer<B: AllOperations> {
    mixer: Box<dyn Mixer<B>>,
    shares: Shares,
    mixed: Buffer<B>,
    mixed_kept: Buffer<B>,
    output: Product<B>,
}

/// Loads the blocks in order.
struct BlockLoader<'a, B: AllOperations> {
    loader: &'a Loader<'a, B>,
    regions: std::vec::IntoIter<Vec<Region>>,
    rotations: Vec<Rotation>,
    selection: Option<Shared<B::Selection>>,
}

impl<B: AllOperations> BlockLoader<'_, B> {
    fn load(&mut self, layer: &Site, block: &Block) -> io::Result<LoadedBlock<B>> {
        let loader = self.loader;
        let site = &block.site(layer);
        let load_post_norm = |name| {
            let scale =
                block.scalar.map_or(Ok(1.0), |name| loader.values(&layer.name(name)).map(|values| values[0]))?;
            let norm = PostNorm { weights: layer.load_norm(name, loader)?, epsilon: layer.epsilon, adds: true, scale };
            io::Result::Ok((norm, loader.workspace.exact("block's result", layer.hidden)?))
        };
        Ok(LoadedBlock {
            norm: layer.load_norm(block.norm, loader)?,
            body: match &block.body {
                Body::Attention(own) => self.load_mixer(site, own, |loading| own.load(site, loading))?,
                Body::Latent(own) => self.load_mixer(site, own, |loading| own.load(site, loading))?,
                Body::Recurrent(own) => self.load_mixer(site, own, |loading| own.load(site, loading))?,
                Body::Mlp(mlp) => LoadedBody::Mlp(Mlps::load_one(mlp, &site.module, loader, site.shard)?),
                Body::Experts(own) => LoadedBody::Experts(Mixture::load(own, &site.module, loader, site.shard)?.into()),
                Body::MlpBesideExperts(own) => LoadedBody::Beside(Beside::load(own, site, loader)?.into()),
            },
            post_norm: block.post_norm.map(load_post_norm).transpose()?,
        })
    }

    fn load_mixer(
        &mut self,
        site: &Site,
        shape: &dyn mixer::MixerShape,
        load: impl FnOnce(Loading<B>) -> io::Result<Box<dyn Mixer<B>>>,
    ) -> io::Result<LoadedBody<B>> {
        let loader = self.loader;
        let regions = &self.regions.next().expect("the cache has groups for each mixer");
        let output = shape.output(site);
        Ok(LoadedBody::Mixer(LoadedMixer {
            mixer: load(Loading { loader, regions, rotations: &mut self.rotations, selection: &mut self.selection })?,
            shares: Shares::new(site.shard, |shard| site.on(shard).own_columns(output.inputs)),
            mixed: loader.workspace.operand("mixed", output.inputs)?,
            mixed_kept: loader.workspace.operand("mixed and kept", output.inputs)?,
            output: loader.product(&output.share(site.shard))?,
        }))
    }
}

impl<B: AllOperations> Decoder<B> {
    pub fn load(shape: &Shape, precision: CachePrecision, loader: &Loader<B>, shard: Shard) -> io::Result<Self> {
        let regions = shape.cache(shard, precision).map().layers.into_iter();
        let mut block_loader = BlockLoader { loader, regions, rotations: Vec::new(), selection: None };
        let blocks: Vec<_> =
            shape.blocks(shard).map(|(layer, block)| block_loader.load(&layer, block)).collect::<io::Result<_>>()?;
        let hidden = shape.embedding_and_head.hidden;
        let is_mixer = |block: &LoadedBlock<B>| matches!(block.body, LoadedBody::Mixer(_));
        let residual = loader.workspace.exact("residual", hidden)?;
        let first_block = |layer: &usize| shape.layers[..*layer].iter().map(Vec::len).sum();
        let hidden_states = match shape.exposed.as_ref().filter(|_| shard.is_last_stage()) {
            None => None,
            Some(Exposed::Final) => Some((residual.clone(), Vec::new())),
            Some(Exposed::Before(layers)) => Some((
                loader.workspace.operand("hidden states", layers.len() * hidden)?,
                layers.iter().map(first_block).collect(),
            )),
        };
        Ok(Self {
            embedding_and_head: EmbeddingAndHead::load(&shape.embedding_and_head, loader, shard)?,
            join: shape.join.map(|join| LoadedJoin::load(join, &shape.site(shard), loader)).transpose()?,
            last_mixer: match shape.exposed.is_some() || !shard.is_last_stage() {
                true => blocks.len(),
                false => blocks.iter().rposition(is_mixer).expect("a stage has a mixer"),
            },
            blocks_before: first_block(&shape.layers_of(shard).start),
            is_last_stage: shard.is_last_stage(),
            edge: StageEdge::new(loader.backend, shard, hidden)?,
            hidden_states,
            blocks,
            rotations: block_loader.rotations.iter().map(|it| loader.rotation(it)).collect::<io::Result<_>>()?,
            adapters: AdaptersInUse::new(shape.adaptable_products(shard)),
            epsilon: shape.embedding_and_head.epsilon,
            hidden: Shares::even(shard, hidden),
            residual,
            residual_kept: loader.workspace.exact("residual kept", hidden)?,
            normed: loader.workspace.operand("normed", hidden)?,
        })
    }

    fn run(&mut self, backend: &B, step: &B::Step) -> Result<(), Aborted> {
        let prepared = self.rotations.iter().map(|rotation| backend.prepare(step, rotation)).collect();
        let adapters = &self.adapters;
        let view = &mut StepView { step, located: backend.locate(step), prepared, adapters, inward_product: 0 };
        let first_column = self.hidden.own().start;
        let normed = &mut *self.normed.borrow_mut();
        let mut residual = &self.residual;
        if let Some(edge) = self.edge.as_mut().filter(|_| self.blocks_before > 0) {
            edge.enter(backend, step, &mut residual.borrow_mut())?;
        } else {
            self.embedding_and_head.embed(backend, step, &mut residual.borrow_mut())?;
            backend.add_features(step, 0, false, &mut residual.borrow_mut());
        }
        let mut joined = self.join.as_mut().and_then(|join| join.run(backend, step, &mut residual.borrow_mut()));
        for (index, block) in self.blocks.iter().enumerate() {
            let in_model = self.blocks_before + index;
            let products = [adapted::inward(index), adapted::outward(index)].map(|it| (it, index >= self.last_mixer));
            view.inward_product = products[0].0;
            if let Some((states, blocks)) = &self.hidden_states {
                for (part, _) in blocks.iter().enumerate().filter(|(_, block)| **block == in_model) {
                    let hidden = self.hidden.width();
                    backend.copy_columns(&residual.borrow(), 0..hidden, part * hidden, &mut states.borrow_mut());
                }
            }
            // A norm after a block takes the next one's along.
            if joined.is_none() && (index == 0 || self.blocks[index - 1].post_norm.is_none()) {
                backend.rms_norm(&residual.borrow(), &block.norm, self.epsilon, normed);
            }
            let mut mixed = None;
            if let LoadedBody::Mixer(own) = &block.body {
                let is_needed = index < self.last_mixer || step.wants_logits();
                own.mixer.mix(
                    backend,
                    joined.take().unwrap_or(normed),
                    view,
                    is_needed,
                    &mut own.mixed.borrow_mut(),
                )?;
                if !is_needed {
                    return Ok(());
                }
                mixed = Some(&own.mixed);
                if index == self.last_mixer {
                    backend.select_wanted(&residual.borrow(), step, &mut self.residual_kept.borrow_mut());
                    backend.select_wanted(&own.mixed.borrow(), step, &mut own.mixed_kept.borrow_mut());
                    (residual, mixed) = (&self.residual_kept, Some(&own.mixed_kept));
                }
            }

            let (output, target): (fn(usize) -> Output, _) = match &block.post_norm {
                None => (Output::Add, residual),
                Some((_, result)) => (Output::Store, result),
            };
            let out = &mut *target.borrow_mut();
            match &block.body {
                LoadedBody::Mixer(own) => {
                    let mixed = &mut *mixed.expect("it has just mixed").borrow_mut();
                    backend.gather_columns(mixed, &own.shares.all)?;
                    own.output.write(backend, mixed, output, first_column, out);
                    adapters.add(backend, mixed, products[1], out);
                }
                LoadedBody::Mlp(mlp) => {
                    mlp.run_adapted(backend, normed, (adapters, products), output(first_column), out)?
                }
                LoadedBody::Experts(experts) => {
                    experts.route(backend, normed, step);
                    experts.run(backend, (normed, step), output, out)?;
                }
                LoadedBody::Beside(both) => both.run(backend, step, &residual.borrow(), normed, out)?,
            }
            if matches!(block.body, LoadedBody::Mixer(_) | LoadedBody::Mlp(_)) {
                backend.gather_columns(out, &self.hidden.all)?;
            }
            if let Some((norm, _)) = &block.post_norm {
                let next = self.blocks.get(index + 1).map(|next| (&next.norm, &mut *normed));
                backend.post_norm(out, norm, &mut residual.borrow_mut(), next);
            } else if in_model % 2 == 1 {
                // Only families with two plain blocks in each layer have further levels.
                backend.add_features(step, in_model.div_ceil(2), index >= self.last_mixer, out);
            }
        }
        if let Some(edge) = self.edge.as_mut().filter(|_| !self.is_last_stage) {
            edge.leave(backend, &residual.borrow());
            return Ok(());
        }
        if self.last_mixer == self.blocks.len() {
            backend.select_wanted(&residual.borrow(), step, &mut self.residual_kept.borrow_mut());
            residual = &self.residual_kept;
        }
        self.embedding_and_head.keep(backend, &residual.borrow());
        Ok(())
    }
}

impl<B: AllOperations> Model<B> for Decoder<B> {
    fn forward(&mut self, backend: &B, step: &B::Step) -> Result<(), Aborted> {
        let outcome = self.run(backend, step);
        self.adapters.clear();
        outcome
    }

    fn use_adapters(&mut self, backend: &B, rows: Vec<AdaptedRows>) -> io::Result<()> {
        let mlps = self.blocks.iter().enumerate().filter(|(_, block)| matches!(block.body, LoadedBody::Mlp(_)));
        self.adapters.assign(backend, rows, &Vec::from_iter(mlps.map(|(index, _)| adapted::inward(index))))
    }

    fn logits(&mut self, backend: &B, rows: Range<usize>) -> Result<&B::Tensor, Aborted> {
        if self.embedding_and_head.is_pooled() && self.is_last_stage {
            return Ok(self.embedding_and_head.states(backend, &self.residual_kept.borrow(), rows));
        }
        self.embedding_and_head.logits(backend, rows)
    }

    fn hidden_states(&self) -> Option<Ref<'_, B::Tensor>> {
        self.hidden_states.as_ref().map(|(states, _)| states.borrow())
    }

    fn stage_tensors(&mut self) -> Vec<&mut B::Tensor> {
        self.edge.iter_mut().map(|edge| &mut edge.carried).collect()
    }

    fn follow(&mut self, backend: &B, input: HeadInput<B::Tensor>) {
        if let Some(join) = &mut self.join {
            join.follow(backend, input, &self.residual_kept.borrow());
        }
    }
}
