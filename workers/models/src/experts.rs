//! A mixture of experts.
//!
//! Either every rank has a share of every expert, and the ranks have equal work whichever are chosen. Or, with expert
//! parallelism, each has some of them whole.

use std::io;
use std::ops::Range;

use anyhow::ensure;
use bulkhead_core::Split;
use bulkhead_ops::{Aborted, Backend, Choice, ExpertCounts, ExpertRows, GatedResults, Output, Routing, Step, Use};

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
        for shard in [shard].into_iter().chain(for_few_rows(shard)) {
            all.extend(self.shared.iter().flat_map(|shared| shared.mlp.tensors(&name(shared.name), 1.0, shard)));
            all.extend(self.latent_projections(stem, shard).iter().flatten().flat_map(Projection::tensors));
        }
        let traffic = self.chosen as f64 / self.count as f64;
        let (own, of_each) = self.own(shard);
        all.extend(own.flat_map(|index| self.expert.tensors(&format!("{stem}.experts.{index}"), traffic, of_each)));
        all
    }

    /// The routed experts that a rank has, and its share of each.
    fn own(&self, shard: Shard) -> (Range<usize>, Shard) {
        shard.whole_experts(self.count).map_or((0..self.count, shard), |own| (own, Shard::ALONE))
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

/// Where experts are whole and all ranks have the same rows, a small step takes one collective in place of two or
/// three: every rank gets whole results, and computes all that surrounds them.
fn for_few_rows(shard: Shard) -> Option<Shard> {
    (shard.parallelism.split == Split::Experts).then_some(Shard::ALONE)
}

pub struct Mixture<B: Backend> {
    router: Product<B>,
    routing: Routing<B::Vector>,
    /// There may be more ranks than whole experts.
    experts: Option<Mlps<B>>,
    around: Surroundings<B>,
    around_few_rows: Option<Surroundings<B>>,
    scores: Buffer<B>,
    routes: Shared<B::Routes>,
    results: Buffer<B>,
}

/// One rank's share of all but the routed experts.
struct Surroundings<B: Backend> {
    /// Unless it is among the others. If it has a gate, its results wait in the tensor.
    shared: Option<(Mlps<B>, Option<Buffer<B>>)>,
    latent: Option<Latent<B>>,
    /// Of the experts' results.
    mixed_columns: Shares,
    hidden: Shares,
    /// For the results of whole experts.
    returned: Option<Buffer<B>>,
}

struct Latent<B: Backend> {
    inwards: Product<B>,
    outwards: Product<B>,
    narrow: Buffer<B>,
    mixed: Buffer<B>,
}

impl<B: Backend> Surroundings<B> {
    fn load(shape: &Experts, counts: ExpertCounts, stem: &str, loader: &Loader<B>, shard: Shard) -> io::Result<Self> {
        let workspace = &loader.workspace;
        let columns = shard.columns(shape.expert.hidden).len();
        let load_shared = |shared: SharedExpert| {
            let results = shared.gate.map(|_| workspace.exact("shared results", columns)).transpose()?;
            io::Result::Ok((Mlps::load_one(&shared.mlp, &format!("{stem}.{}", shared.name), loader, shard)?, results))
        };
        let load_latent = |[inwards, outwards]: [Projection; 2]| {
            io::Result::Ok(Latent {
                inwards: loader.product(&inwards)?,
                outwards: loader.product(&outwards)?,
                narrow: workspace.operand("experts' latent", shape.expert.hidden)?,
                mixed: workspace.operand("experts' mixed latent", shape.expert.hidden)?,
            })
        };
        let returned = |_| workspace.tensor("returned results", 0, columns, Use::Exact);
        Ok(Self {
            shared: shape.shared.filter(|_| !counts.has_shared).map(load_shared).transpose()?,
            latent: shape.latent_projections(stem, shard).map(load_latent).transpose()?,
            mixed_columns: Shares::even(shard, shape.expert.hidden),
            hidden: Shares::even(shard, shape.hidden),
            returned: counts.whole_width.map(returned).transpose()?,
        })
    }
}

impl<B: Backend> Mixture<B> {
    pub fn load(shape: &Experts, stem: &str, loader: &Loader<B>, shard: Shard) -> io::Result<Self> {
        let name = |part: &str| format!("{stem}.{part}");
        let workspace = &loader.workspace;
        let (own, of_each) = shape.own(shard);
        let whole_width = shard.whole_experts(shape.count).map(|_| shape.expert.hidden);
        let mut all = Vec::from_iter(own.clone().map(|index| shape.expert.modules(&format!("{stem}.experts.{index}"))));
        if let Some(factors) = shape.factors {
            let factors = &loader.values(&name(factors))?[own];
            all.iter_mut().zip(factors).for_each(|(expert, factor)| expert.factor = *factor);
        }
        // A shared expert that is like the others shares their launches and their collective. The bits are the same.
        let encodings =
            |it: &Modules| Vec::from_iter(it.all().map(|linear| loader.encoding_of(&loader.part(linear, 0..0))));
        let is_like_the_others = |shared: &SharedExpert| {
            Mlp { usual: shape.expert.usual, ..shared.mlp } == shape.expert
                && shape.latent.is_none()
                && whole_width.is_none()
                && encodings(&shared.mlp.modules(&name(shared.name))) == encodings(&all[0])
        };
        let among = shape.shared.filter(is_like_the_others);
        all.extend(among.map(|shared| shared.mlp.modules(&name(shared.name))));
        let counts =
            ExpertCounts { routed: shape.count, chosen: shape.chosen, has_shared: among.is_some(), whole_width };
        let scores = shape.scores(stem);
        let rows = counts.per_token() * shard.place().senders();
        let activated = workspace.tensor("experts' activated", rows, shape.expert.intermediate, Use::Operand)?;
        let load_experts = || Mlps::load(&shape.expert, &all, activated, loader, of_each);
        let load_around = |shard| Surroundings::load(shape, counts, stem, loader, shard);
        Ok(Self {
            router: loader.product(&scores)?,
            routing: load_routing(&shape.routing, stem, loader)?,
            around: load_around(shard)?,
            around_few_rows: for_few_rows(shard).filter(|_| B::FEW_ROWS > 0).map(load_around).transpose()?,
            experts: (!all.is_empty()).then(load_experts).transpose()?,
            scores: workspace.exact("scores", scores.width())?,
            routes: workspace.routes(counts)?,
            results: workspace.tensor(
                "experts' results",
                rows,
                of_each.columns(shape.expert.hidden).len(),
                Use::Exact,
            )?,
        })
    }

    pub fn route(&self, backend: &B, x: &B::Tensor, step: &B::Step) {
        let scores = &mut *self.scores.borrow_mut();
        self.router.store(backend, x, scores);
        backend.route(scores, &self.routing, step, &mut self.routes.borrow_mut());
    }

    /// Computes all of `out`, for rows that have been routed.
    pub fn run(
        &self,
        backend: &B,
        (x, step): (&B::Tensor, &B::Step),
        mut output: fn(usize) -> Output,
        out: &mut B::Tensor,
    ) -> Result<(), Aborted> {
        let around = self.around_few_rows.as_ref().filter(|_| step.rows() <= B::FEW_ROWS).unwrap_or(&self.around);
        let columns = &around.mixed_columns;
        let shared = around.shared.as_ref().map(|(mlp, _)| mlp);
        let mut shared_activated = shared.map(|mlp| mlp.activated.borrow_mut());
        let mut shared = shared.zip(shared_activated.as_deref_mut());
        // Whole experts take each rank its own time, so ranks should wait for each other only once after them.
        let is_shared_first =
            around.returned.is_some() && shared.as_ref().is_some_and(|(mlp, _)| mlp.features.all.len() > 1);
        if let Some((mlp, activated)) = shared.as_mut().filter(|_| is_shared_first) {
            backend.linear(x, &mlp.up, mlp.activation, activated);
            backend.gather_columns(activated, &mlp.features.all)?;
        }
        let mut narrow = around.latent.as_ref().map(|latent| latent.narrow.borrow_mut());
        if let Some((latent, narrow)) = around.latent.as_ref().zip(narrow.as_deref_mut()) {
            latent.inwards.write(backend, x, Output::Store, columns.own().start, narrow);
            backend.gather_columns(narrow, &columns.all)?;
        }

        let (routes, results) = (&mut *self.routes.borrow_mut(), &mut *self.results.borrow_mut());
        let input = narrow.as_deref().unwrap_or(x);
        if around.returned.is_some() {
            backend.send_to_experts(input, routes)?;
        }
        let mut activated = self.experts.as_ref().map(|experts| experts.activated.borrow_mut());
        let mut experts = self.experts.as_ref().zip(activated.as_deref_mut());
        backend.side_by_side(x, || {
            if let Some((mlp, activated)) = shared.as_mut().filter(|_| !is_shared_first) {
                backend.linear(x, &mlp.up, mlp.activation, activated);
            }
            if let Some((own, activated)) = &mut experts {
                backend.linear_by_expert((input, ExpertRows::Tokens), &own.up, routes, own.activation, activated);
            }
        });
        match [&mut experts, &mut shared].map(|it| it.as_mut().map(|(mlp, x)| (&mut **x, &*mlp.features.all))) {
            _ if around.returned.is_some() => {}
            [Some(routed), Some(shared)] => backend.gather_both([routed, shared])?,
            one => one.into_iter().flatten().try_for_each(|(x, shares)| backend.gather_columns(x, shares))?,
        }
        let mut gated = around.shared.as_ref().and_then(|(_, results)| Some(results.as_ref()?.borrow_mut()));
        backend.side_by_side(x, || {
            match (shared, &mut gated) {
                (None, _) => {}
                (Some((mlp, own)), Some(gated)) => backend.linear(own, &mlp.down, Output::Store(0), gated),
                (Some((mlp, own)), None) => {
                    backend.linear(own, &mlp.down, output(mlp.first_column), out);
                    output = Output::Add;
                }
            }
            if let Some((own, activated)) = experts {
                backend.linear_by_expert(
                    (activated, ExpertRows::Grouped),
                    &own.down,
                    routes,
                    Output::Store(0),
                    results,
                );
            }
        });
        let mut returned = around.returned.as_ref().map(|returned| returned.borrow_mut());
        if let Some(returned) = &mut returned {
            backend.return_from_experts(results, routes, &columns.all, returned)?;
        }

        let (results, scores) = (returned.as_deref().unwrap_or(results), &*self.scores.borrow());
        let gated = gated.as_deref().map(|results| GatedResults { results, scores });
        if let Some(latent) = &around.latent {
            let mixed = &mut *latent.mixed.borrow_mut();
            backend.mix_experts(results, routes, gated, Output::Store(columns.own().start), mixed);
            backend.gather_columns(mixed, &columns.all)?;
            latent.outwards.write(backend, mixed, output, around.hidden.own().start, out);
        } else {
            backend.mix_experts(results, routes, gated, output(columns.own().start), out);
        }
        backend.gather_columns(out, &around.hidden.all)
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
