//! Makes the next plan: which agent, card and NUMA node each rank has, and how large each pool is.

use anyhow::{Context, bail, ensure};
use bulkhead_core::{Parallelism, Role};
use bulkhead_models::{ModelConfig, Pooling, Shard};

use crate::hardware::{CardAssignment, Hardware};
use crate::plan::{Agent, Deployment, Plan, RankPlacement};
use crate::planned_model::PlannedModel;
use crate::{budget, step_cost};
use bulkhead_config::{Config, Device, Group};

impl Plan {
    /// The plan for `config` on `agents`, which has one for each node. A group that already runs as it should is
    /// left as it is, unless it is among `renewed`.
    pub fn revise(&self, config: &Config, agents: Vec<Agent>, renewed: &[u32]) -> anyhow::Result<Self> {
        let models = config.models.iter().map(|model| PlannedModel::agreed_by(&agents, config, model));
        let models = models.collect::<Result<Vec<_>, _>>()?;
        let model_of = |group: &Group| {
            let wanted = config.model_named(&group.model);
            models.iter().find(|model| model.settings == *wanted).expect("each was just made")
        };
        let mut next =
            Self { config: config.clone(), agents, groups: Vec::new(), models: models.clone(), ..self.clone() };
        let stays = |running: &&Deployment| {
            !renewed.contains(&running.id)
                && running.ranks.iter().all(|placement| next.find_agent(placement.agent).is_some())
        };
        let kept = |group: &Group| {
            let is_it = |running: &&Deployment| running.model == model_of(group).key && running.config.runs_as(group);
            Some(Deployment {
                config: group.clone(),
                is_draining: false,
                ..self.groups.iter().filter(stays).find(is_it)?.clone()
            })
        };
        next.groups = config.groups.iter().filter_map(kept).collect();

        let is_new = |group: &&Group| next.groups.iter().all(|kept| kept.config != **group);
        let new: Vec<_> = config.groups.iter().filter(is_new).collect();
        let mut cards = CardAssignment::new();
        for Agent { node, inventory, .. } in &next.agents {
            let placed =
                inventory.hardware.gpus().map(|gpus| gpus.place(&new, &node.name, next.cards_taken(&node.name)));
            cards.extend(next.on_node(&node.name, placed.transpose())?.into_iter().flatten());
        }
        let first_new = next.groups.len();
        for (number, group) in (0..).zip(new) {
            let parallelism = group.layouts()[0];
            let model = model_of(group);
            next.check_layout(group, parallelism, model).with_context(|| format!("group {}", group.name))?;
            let ranks = next.placements(group, parallelism, &cards, &model.shape)?;
            // Both sides of a partition may add a group, and their ids must differ.
            let id = if self.version == 0 { number } else { fastrand::u32(1 << 16..) };
            next.groups.push(Deployment {
                id,
                config: group.clone(),
                model: model.key,
                parallelism,
                pages: 0,
                host_pages: 0,
                ranks,
                is_draining: false,
            });
        }
        models.iter().try_for_each(|model| next.check_alike(model).and_then(|()| next.check_hand_offs(model)))?;
        next.check_nccl()?;
        budget::size_pools(&mut next, first_new)?;
        for index in first_new..next.groups.len() {
            next = next.with_faster_layout(index, first_new, &cards).unwrap_or(next);
        }
        next.groups.sort_by_key(|group| config.groups.iter().position(|it| *it == group.config));
        next.measure_pools(|_| true);
        next.models.iter().try_for_each(|model| next.check_canary(model))?;
        Ok(next)
    }

    /// With this group beside all that run, and pools of the default size as much smaller as that takes.
    pub fn with_room_for(&self, group: &Deployment) -> anyhow::Result<Self> {
        let mut both = self.clone();
        both.groups.push(group.clone());
        budget::shrink_pools(&mut both).map(|()| both)
    }

    fn check_layout(&self, group: &Group, parallelism: Parallelism, model: &PlannedModel) -> anyhow::Result<()> {
        let model_config = &model.shape;
        model_config.check_parallelism(parallelism)?;
        ensure!(
            group.running_in_a_pool(parallelism) > 0,
            "data-parallel attention divides max_running_requests among the ranks; max_running_requests = {} would work",
            parallelism.pools()
        );
        let last_stage = |pp| {
            let parallelism = Parallelism { pp, ..parallelism };
            model_config.layers_of(Shard { rank: parallelism.ranks() - 1, parallelism })
        };
        let local = self.agents.iter().find_map(|agent| agent.inventory.model(model.key));
        let read = local.and_then(|local| local.drafter_of(group)).and_then(|drafter| drafter.first_layer_read);
        if let Some(layer) = read.filter(|layer| *layer < last_stage(parallelism.pp).start) {
            let pp = (1..parallelism.pp).rfind(|pp| layer >= last_stage(*pp).start).unwrap_or(1);
            bail!("the head that drafts reads layer {layer}, which is not in the last stage; pp = {pp} would work");
        }
        Ok(())
    }

    /// A state's pages are laid out for their stages, so only the same stages can take them.
    fn check_hand_offs(&self, model: &PlannedModel) -> anyhow::Result<()> {
        let groups = || self.groups_of(model).map(|group| &group.config);
        let senders = groups().filter(|group| group.role == Role::Prefill || group.has_automatic_role);
        let receivers = || groups().filter(|group| group.may_decode());
        let unlike = senders.flat_map(|from| receivers().map(move |to| (from, to))).find(|(from, to)| from.pp != to.pp);
        match unlike.filter(|_| model.shape.layout(Parallelism::ALONE).has_state()) {
            Some((from, to)) => bail!(
                "this model has a state, so {} cannot hand off to {}, whose pp differs; pp = {} in both would work",
                from.name,
                to.name,
                from.pp.max(to.pp)
            ),
            None => Ok(()),
        }
    }

    /// The plan with the fastest layout that a new group's keys allow, if that fits, and if no request then fits less.
    fn with_faster_layout(&self, index: usize, first_new: usize, cards: &CardAssignment) -> Option<Self> {
        let model_config = &self.model_of(&self.groups[index]).shape;
        let longest = |group: &Deployment| self.longest_request(group).min(self.model_of(group).context());
        step_cost::faster_layouts(&self.groups[index], model_config).into_iter().find_map(|parallelism| {
            self.check_layout(&self.groups[index].config, parallelism, self.model_of(&self.groups[index])).ok()?;
            let mut next = self.clone();
            next.groups[index].ranks =
                self.placements(&self.groups[index].config, parallelism, cards, model_config).ok()?;
            next.groups[index].parallelism = parallelism;
            budget::size_pools(&mut next, first_new).ok()?;
            next.groups.iter().zip(&self.groups).all(|(new, old)| longest(new) >= longest(old)).then_some(next)
        })
    }

    fn placements(
        &self,
        group: &Group,
        parallelism: Parallelism,
        cards: &CardAssignment,
        model_config: &ModelConfig,
    ) -> anyhow::Result<Vec<RankPlacement>> {
        Shard::all(parallelism).map(|shard| self.placement(group, shard, cards, model_config)).collect()
    }

    fn placement(
        &self,
        group: &Group,
        shard: Shard,
        cards: &CardAssignment,
        model_config: &ModelConfig,
    ) -> anyhow::Result<RankPlacement> {
        let node = group.node_of(shard.rank);
        let Agent { id, inventory, .. } =
            self.present_agent(node).with_context(|| format!("node {node} is not running"))?;
        let card = cards.get(&(&*group.name, shard.rank)).copied();
        let fit = || {
            match (&group.device, &inventory.hardware) {
                (Device::Cuda(_), Hardware::Cpu { why, .. }) => bail!("group {} asks for CUDA, but {why}", group.name),
                (Device::Cpu, Hardware::Cuda(_)) => {
                    bail!("group {} asks for the CPU, and devices cannot mix", group.name)
                }
                (_, hardware) => hardware.gpus().map(|gpus| gpus.check_collectives(group)).transpose()?,
            };
            inventory.numa.place(group, card)
        };
        let part = |it: Shard| (it.parallelism.pool_of(it.rank), it.stage(), model_config.cache_heads(it));
        let host_writer =
            group.ranks_on(node).find(|&rank| part(Shard { rank, ..shard }) == part(shard)).unwrap_or(shard.rank);
        Ok(RankPlacement { agent: *id, card, numa_node: self.on_node(node, fit())?, host_writer })
    }

    /// All of a model's ranks must give the same bits.
    fn check_alike(&self, model: &PlannedModel) -> anyhow::Result<()> {
        let ranks = self.groups_of(model).flat_map(|group| (0..group.ranks.len()).map(move |rank| (group, rank)));
        let mut computing =
            ranks.map(|(group, rank)| (self.agent(group.ranks[rank].agent), self.local_model(group, rank).fingerprint));
        let Some((first, fingerprint)) = computing.next() else { return Ok(()) };
        if let Some((other, _)) = computing.find(|(_, own)| *own != fingerprint) {
            let [a, b] = [first, other].map(|it| {
                format!("node {} has {} (release {})", it.node.name, it.inventory.hardware.kernels(), it.release)
            });
            bail!("{a} and {b}, which do not give the same bits; on CPUs, set model.kernels to some that all can run");
        }
        Ok(())
    }

    /// It is drawn before a request has been read, so it must be able to serve any that the other model can.
    fn check_canary(&self, canary: &PlannedModel) -> anyhow::Result<()> {
        let Some(model) = self.models.iter().find(|it| Some(it.name()) == canary.settings.canary_of.as_deref()) else {
            return Ok(());
        };
        let abilities = |model: &PlannedModel| {
            let pooling = Pooling::of(model.shape.config()).ok().flatten();
            (pooling.map(|it| it.is_reranker), model.shape.vision().is_some())
        };
        let [(kind, sees), (canary_kind, canary_sees)] = [model, canary].map(abilities);
        let [(longest, _), (canary_longest, key)] = [model, canary].map(PlannedModel::longest_request);
        let lack = if kind != canary_kind {
            "is another kind of model".into()
        } else if sees && !canary_sees {
            "takes no images".into()
        } else if canary_longest < longest {
            format!("takes only {canary_longest} tokens ({key}) where the other takes {longest}")
        } else {
            return Ok(());
        };
        bail!("{} cannot be a canary of {}, since it {lack}", canary.name(), model.name())
    }

    fn check_nccl(&self) -> anyhow::Result<()> {
        let agents = self.groups.iter().flat_map(|group| &group.ranks).map(|placement| self.agent(placement.agent));
        let versions: Vec<_> =
            agents.filter_map(|it| Some((&it.node.name, it.inventory.hardware.gpus()?.nccl.as_ref()?))).collect();
        let uses_nccl = |group: &Deployment| {
            let gpus = self.supervisor_of(group).inventory.hardware.gpus();
            group.ranks.iter().any(|placement| placement.agent != group.ranks[0].agent)
                || gpus.is_some_and(|gpus| gpus.hands_off_by_nccl(&group.config))
        };
        if let Some(other) =
            versions.iter().find(|other| other.1 != versions[0].1).filter(|_| self.groups.iter().any(uses_nccl))
        {
            let [a, b] = [&versions[0], other].map(|(node, version)| format!("node {node} has NCCL {version}"));
            bail!("{a} and {b}, and ranks that talk to each other need one version; install the same on every node");
        }
        Ok(())
    }

    /// Names the node, if the cluster has several to tell apart.
    pub fn on_node<T>(&self, node: &str, outcome: anyhow::Result<T>) -> anyhow::Result<T> {
        if self.config.has_nodes() { outcome.with_context(|| format!("node {node}")) } else { outcome }
    }
}
