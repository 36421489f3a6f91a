//! A mixture of experts.
//!
//! Every rank has a share of every expert. So the ranks have equal work whichever experts are chosen, and what they
//! exchange has a size that is known before the step.

use std::io;

use anyhow::ensure;
use bulkhead_ops::{Aborted, Backend, Choice, ExpertCounts, ExpertRows, GatedResults, Output, Routing, Use};

use crate::Shard;
use crate::architecture::{Kind, Spec};
use crate::linear::{Linear, Product, Projection};
use crate::mlp::{Mlp, Mlps, Modules};
use crate::shard::Shares;
use crate::weights::Loader;
use crate::workspace::{Buffer, Shared};

const MAX_EXPERTS: usize = 1024;

/// Its names are within its own module.
#[derive(Clone, Debug, PartialEq)]
pub struct Experts {
    pub hidden: usize,
    pub expert: Mlp,
    pub count: usize,
    /// For each token.
    pub chosen: usize,
    pub router: &'static str,
    pub router_has_bias: bool,
    /// With the names of its vectors.
    pub routing: Routing<&'static str>,
    /// The vocabulary, for a routing by token.
    pub tokens: usize,
    /// A vector with a factor for each expert's result.
    pub factors: Option<&'static str>,
    pub shared: Option<SharedExpert>,
    /// The modules to and from the routed experts' own width, if that is not `hidden`.
    pub latent: Option<[&'static str; 2]>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SharedExpert {
    pub name: &'static str,
    pub mlp: Mlp,
    /// A module with one output, whose sigmoid weighs its result.
    pub gate: Option<&'static str>,
}

impl Experts {
    /// They are chosen by a softmax, and their weights add up to 1.
    pub fn new(expert: Mlp, count: usize, chosen: usize) -> anyhow::Result<Self> {
        ensure!(count <= MAX_EXPERTS, "it has {count} experts, and the limit is {MAX_EXPERTS}");
        ensure!(chosen <= count, "num_experts_per_tok is {chosen}, and there are {count} experts");
        Ok(Self {
            hidden: expert.hidden,
            expert,
            count,
            chosen,
            router: "gate",
            router_has_bias: false,
            routing: Routing::Softmax { weights_sum_to_one: true },
            tokens: 0,
            factors: None,
            shared: None,
            latent: None,
        })
    }

    fn scores(&self, stem: &str) -> Projection {
        let linear = |name, outputs| Linear::new(format!("{stem}.{name}"), outputs, self.hidden).unquantized();
        let gate = self.shared.and_then(|shared| shared.gate).map(|name| linear(name, 1).whole());
        [linear(self.router, self.count).with_bias(self.router_has_bias).whole()].into_iter().chain(gate).collect()
    }

    fn latent_projections(&self, stem: &str, shard: Shard) -> Option<[Projection; 2]> {
        let [inwards, outwards] = self.latent?.map(|name| format!("{stem}.{name}"));
        let [narrow, wide] = [self.expert.hidden, self.hidden];
        Some([Linear::new(inwards, narrow, wide).share(shard), Linear::new(outwards, wide, narrow).share(shard)])
    }

    pub fn tensors(&self, stem: &str, shard: Shard) -> Vec<Spec> {
        let name = |part: &str| format!("{stem}.{part}");
        let mut all = self.scores(stem).tensors();
        match self.routing {
            Routing::Softmax { .. } => {}
            Routing::Separate { choice: Choice::Biased { biases, .. }, .. } => {
                all.push(Spec::vector(name(biases), &[self.count]))
            }
            Routing::Separate { choice: Choice::ByToken(table), .. } => {
                all.push(Spec {
                    name: name(table),
                    shape: vec![self.tokens, self.chosen],
                    kind: Kind::Indices { below: self.count },
                });
            }
        }
        all.extend(self.factors.map(|factors| Spec::vector(name(factors), &[self.count])));
        all.extend(self.shared.iter().flat_map(|shared| shared.mlp.tensors(&name(shared.name), 1.0, shard)));
        all.extend(self.latent_projections(stem, shard).iter().flatten().flat_map(Projection::tensors));
        let traffic = self.chosen as f64 / self.count as f64;
        all.extend(
            (0..self.count).flat_map(|index| self.expert.tensors(&format!("{stem}.experts.{index}"), traffic, shard)),
        );
        all
    }

    pub fn widths(&self) -> Vec<usize> {
        [self.expert.hidden, self.expert.intermediate]
            .into_iter()
            .chain(self.shared.map(|it| it.mlp.intermediate))
            .collect()
    }

    /// What a [`Mixture`] works in.
    pub fn activations(&self) -> usize {
        let choices = self.chosen + usize::from(self.shared.is_some());
        let shared = self.shared.map_or(0, |shared| shared.mlp.intermediate);
        let latent = self.latent.map_or(0, |_| 2 * self.expert.hidden);
        self.count + choices * (2 * self.expert.hidden + self.expert.intermediate) + shared + latent
    }
}

pub struct Mixture<B: Backend> {
    router: Product<B>,
    routing: Routing<B::Vector>,
    /// Unless it is among the others. If it has a gate, its results wait in the tensor.
    shared: Option<(Mlps<B>, Option<Buffer<B>>)>,
    latent: Option<Latent<B>>,
    experts: Mlps<B>,
    scores: Buffer<B>,
    routes: Shared<B::Routes>,
    results: Buffer<B>,
}

struct Latent<B: Backend> {
    inwards: Product<B>,
    outwards: Product<B>,
    shares: Shares,
    first_column: usize,
    narrow: Buffer<B>,
    mixed: Buffer<B>,
}

impl<B: Backend> Mixture<B> {
    pub fn load(shape: &Experts, stem: &str, loader: &Loader<B>, shard: Shard) -> io::Result<Self> {
        let name = |part: &str| format!("{stem}.{part}");
        let workspace = &loader.workspace;
        let mut all =
            Vec::from_iter((0..shape.count).map(|index| shape.expert.modules(&format!("{stem}.experts.{index}"))));
        if let Some(factors) = shape.factors {
            all.iter_mut().zip(loader.values(&name(factors))?).for_each(|(expert, factor)| expert.factor = factor);
        }
        // A shared expert that is like the others shares their launches and their collective. The bits are the same.
        let encodings =
            |it: &Modules| Vec::from_iter(it.all().map(|linear| loader.encoding_of(&loader.part(linear, 0..0))));
        let is_like_the_others = |shared: &SharedExpert| {
            Mlp { usual: shape.expert.usual, ..shared.mlp } == shape.expert
                && shape.latent.is_none()
                && encodings(&shared.mlp.modules(&name(shared.name))) == encodings(&all[0])
        };
        let among = shape.shared.filter(is_like_the_others);
        all.extend(among.map(|shared| shared.mlp.modules(&name(shared.name))));
        let counts = ExpertCounts { routed: shape.count, chosen: shape.chosen, has_shared: among.is_some() };
        let columns = shard.columns(shape.expert.hidden).len();
        let load_shared = |shared: SharedExpert| {
            let results = shared.gate.map(|_| workspace.exact("shared results", columns)).transpose()?;
            io::Result::Ok((Mlps::load_one(&shared.mlp, &name(shared.name), loader, shard)?, results))
        };
        let load_latent = |[inwards, outwards]: [Projection; 2]| {
            io::Result::Ok(Latent {
                inwards: loader.product(&inwards)?,
                outwards: loader.product(&outwards)?,
                shares: Shares::even(shard, shape.expert.hidden),
                first_column: shard.columns(shape.hidden).start,
                narrow: workspace.operand("experts' latent", shape.expert.hidden)?,
                mixed: workspace.operand("experts' mixed latent", shape.expert.hidden)?,
            })
        };
        let scores = shape.scores(stem);
        let activated =
            workspace.tensor("experts' activated", counts.per_token(), shape.expert.intermediate, Use::Operand)?;
        Ok(Self {
            router: loader.product(&scores)?,
            routing: load_routing(&shape.routing, stem, loader)?,
            shared: shape.shared.filter(|_| among.is_none()).map(load_shared).transpose()?,
            latent: shape.latent_projections(stem, shard).map(load_latent).transpose()?,
            experts: Mlps::load(&shape.expert, &all, activated, loader, shard)?,
            scores: workspace.exact("scores", scores.width())?,
            routes: workspace.routes(counts)?,
            results: workspace.tensor("experts' results", counts.per_token(), columns, Use::Exact)?,
        })
    }

    pub fn route(&self, backend: &B, x: &B::Tensor, step: &B::Step) {
        let scores = &mut *self.scores.borrow_mut();
        self.router.store(backend, x, scores);
        backend.route(scores, &self.routing, step, &mut self.routes.borrow_mut());
    }

    /// Computes this rank's columns of `out`, for rows that have been routed.
    pub fn run(
        &self,
        backend: &B,
        x: &B::Tensor,
        mut output: fn(usize) -> Output,
        out: &mut B::Tensor,
    ) -> Result<(), Aborted> {
        let shared = self.shared.as_ref().map(|(mlp, _)| mlp);
        let mut shared_activated = shared.map(|mlp| mlp.activated.borrow_mut());
        let mut shared = shared.zip(shared_activated.as_deref_mut());
        if let Some((mlp, activated)) = &mut shared {
            backend.linear(x, &mlp.up, mlp.activation, activated);
        }
        let mut narrow = self.latent.as_ref().map(|latent| latent.narrow.borrow_mut());
        if let Some((latent, narrow)) = self.latent.as_ref().zip(narrow.as_deref_mut()) {
            latent.inwards.write(backend, x, Output::Store, latent.shares.own().start, narrow);
            backend.gather_columns(narrow, &latent.shares.all)?;
        }

        let (experts, routes) = (&self.experts, &*self.routes.borrow());
        let (activated, results) = (&mut *experts.activated.borrow_mut(), &mut *self.results.borrow_mut());
        let input = narrow.as_deref().unwrap_or(x);
        backend.linear_by_expert((input, ExpertRows::Tokens), &experts.up, routes, experts.activation, activated);
        let mut gated = self.shared.as_ref().and_then(|(_, results)| Some(results.as_ref()?.borrow_mut()));
        match shared {
            None => backend.gather_columns(activated, &experts.features.all)?,
            Some((mlp, own)) => {
                backend.gather_both([(activated, &experts.features.all), (own, &mlp.features.all)])?;
                if let Some(gated) = &mut gated {
                    backend.linear(own, &mlp.down, Output::Store(0), gated);
                } else {
                    backend.linear(own, &mlp.down, output(mlp.first_column), out);
                    output = Output::Add;
                }
            }
        }
        backend.linear_by_expert((activated, ExpertRows::Grouped), &experts.down, routes, Output::Store(0), results);

        let scores = &*self.scores.borrow();
        let gated = gated.as_deref().map(|results| GatedResults { results, scores });
        let Some(latent) = &self.latent else {
            backend.mix_experts(results, routes, gated, output(experts.first_column), out);
            return Ok(());
        };
        let mixed = &mut *latent.mixed.borrow_mut();
        backend.mix_experts(results, routes, gated, Output::Store(experts.first_column), mixed);
        backend.gather_columns(mixed, &latent.shares.all)?;
        latent.outwards.write(backend, mixed, output, latent.first_column, out);
        Ok(())
    }
}

fn load_routing<B: Backend>(routing: &Routing<&str>, stem: &str, loader: &Loader<B>) -> io::Result<Routing<B::Vector>> {
    Ok(match *routing {
        Routing::Softmax { weights_sum_to_one } => Routing::Softmax { weights_sum_to_one },
        Routing::Separate { affinity, ref choice, weights_sum_to_one, factor } => {
            let choice = match *choice {
                Choice::Biased { biases, groups } => {
                    Choice::Biased { biases: loader.whole_vector(&format!("{stem}.{biases}"))?, groups }
                }
                Choice::ByToken(table) => {
                    let experts = loader.checkpoint.tensor(&format!("{stem}.{table}")).read_indices()?;
                    Choice::ByToken(loader.backend.load_vector(experts.into_iter().map(|it| it as f32).collect())?)
                }
            };
            Routing::Separate { affinity, choice, weights_sum_to_one, factor }
        }
    })
}
