//! Gemma's MLP with experts beside it. Each has a norm of its own before and after, and so has the router.

use std::io;

use bulkhead_ops::{Aborted, AllOperations, Output, PostNorm};

use super::mixer::Site;
use crate::architecture::Spec;
use crate::experts::{Experts, Mixture};
use crate::mlp::{Mlp, Mlps};
use crate::shard::Shares;
use crate::weights::Loader;
use crate::workspace::Buffer;

const AFTER_MLP: &str = "post_feedforward_layernorm_1";
const BEFORE_EXPERTS: &str = "pre_feedforward_layernorm_2";
const AFTER_EXPERTS: &str = "post_feedforward_layernorm_2";
const BEFORE_ROUTER: &str = "router.scale";

/// Its site is the layer.
#[derive(Clone, Debug, PartialEq)]
pub struct MlpBesideExperts {
    pub mlp: Mlp,
    pub experts: Experts,
}

impl MlpBesideExperts {
    pub fn tensors(&self, site: &Site) -> Vec<Spec> {
        let mut all = self.mlp.tensors(&site.name("mlp"), 1.0, site.shard);
        all.extend(self.experts.tensors(&site.module, site.shard));
        all.extend([AFTER_MLP, BEFORE_EXPERTS, AFTER_EXPERTS].map(|name| site.norm(name, site.hidden)));
        all.push(site.vector(BEFORE_ROUTER, &[site.hidden]));
        all
    }
}

pub struct Beside<B: AllOperations> {
    mlp: Mlps<B>,
    after_mlp: PostNorm<B::Vector>,
    before_router: B::Vector,
    before_experts: B::Vector,
    experts: Mixture<B>,
    after_experts: PostNorm<B::Vector>,
    hidden: Shares,
    result: Buffer<B>,
}

impl<B: AllOperations> Beside<B> {
    pub fn load(shape: &MlpBesideExperts, site: &Site, loader: &Loader<B>) -> io::Result<Self> {
        let after = |name, adds| {
            site.load_norm(name, loader).map(|weights| PostNorm { weights, epsilon: site.epsilon, adds, scale: 1.0 })
        };
        let before_router =
            loader.values(&site.name(BEFORE_ROUTER))?.into_iter().map(|it| it / (site.hidden as f32).sqrt());
        Ok(Self {
            mlp: Mlps::load_one(&shape.mlp, &site.name("mlp"), loader, site.shard)?,
            after_mlp: after(AFTER_MLP, false)?,
            before_router: loader.backend.load_vector(before_router.collect())?,
            before_experts: site.load_norm(BEFORE_EXPERTS, loader)?,
            experts: Mixture::load(&shape.experts, &site.module, loader, site.shard)?,
            after_experts: after(AFTER_EXPERTS, true)?,
            hidden: Shares::even(site.shard, site.hidden),
            result: loader.workspace.exact("one branch", site.hidden)?,
        })
    }

    /// `normed` is the MLP's input, and is then used for the others'. All of `out` is computed.
    pub fn run(
        &self,
        backend: &B,
        step: &B::Step,
        residual: &B::Tensor,
        normed: &mut B::Tensor,
        out: &mut B::Tensor,
    ) -> Result<(), Aborted> {
        let result = &mut *self.result.borrow_mut();
        let epsilon = self.after_mlp.epsilon;
        self.mlp.run(backend, normed, Output::Store(self.mlp.first_column), result)?;
        backend.gather_columns(result, &self.hidden.all)?;
        backend.post_norm(result, &self.after_mlp, out, None);

        backend.rms_norm(residual, &self.before_router, epsilon, normed);
        self.experts.route(backend, normed, step);
        backend.rms_norm(residual, &self.before_experts, epsilon, normed);
        self.experts.run(backend, (normed, step), Output::Store, result)?;
        backend.post_norm(result, &self.after_experts, out, None);
        Ok(())
    }
}
