//! Makes the next plan: which station, card and NUMA node each rank has, and how large each pool is.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use bulkhead_models::{Blueprint, Place};

use crate::budget;
use crate::hardware::{Hardware, Placement};
use crate::plan::{Deployment, Plan, Seat, Station};
use bulkhead_config::{Config, Device, Group};

impl Plan {
    /// The plan for `config` on `stations`, which has one for each node. A group that already runs as it should is
    /// left as it is, unless it is among `renewed`.
    pub fn revise(
        &self,
        config: &Config,
        stations: Vec<Station>,
        renewed: &[u32],
        blueprint: &Blueprint,
    ) -> anyhow::Result<Self> {
        crate::model::context(&config.model, blueprint)?;
        let can_speculate = config.model.speculation.is_none() || !blueprint.layout().has_state();
        ensure!(can_speculate, "model.speculation is set, and this model has a state that a wrong guess would spoil");
        let mut next = Self { config: config.clone(), stations, groups: Vec::new(), ..self.clone() };
        let stays = |running: &&Deployment| {
            !renewed.contains(&running.id) && running.ranks.iter().all(|seat| next.find_station(seat.station).is_some())
        };
        let running =
            |group: &Group| self.groups.iter().filter(stays).find(|running| running.config == *group).cloned();
        let kept: Vec<_> = config.groups.iter().filter_map(running).collect();
        next.groups = kept.into_iter().map(|kept| Deployment { is_draining: false, ..kept }).collect();

        let is_new = |group: &&Group| next.groups.iter().all(|kept| kept.config != **group);
        let new: Vec<_> = config.groups.iter().filter(is_new).collect();
        let mut cards = Placement::new();
        for Station { node, site, .. } in &next.stations {
            let placed = site.hardware.gpus().map(|gpus| gpus.place(&new, &node.name, next.cards_taken(&node.name)));
            cards.extend(next.on_node(&node.name, placed.transpose())?.into_iter().flatten());
        }
        let first_new = next.groups.len();
        for (number, group) in (0..).zip(new) {
            blueprint.check_ranks(group.tp as usize).with_context(|| format!("group {}", group.name))?;
            let seats = Place::all(group.tp as usize).map(|place| next.seat(group, place, &cards, blueprint));
            let ranks = seats.collect::<Result<_, _>>()?;
            // Both sides of a partition may add a group, and their ids must differ.
            let id = if self.version == 0 { number } else { fastrand::u32(1 << 16..) };
            next.groups.push(Deployment {
                id,
                config: group.clone(),
                pages: 0,
                host_pages: 0,
                ranks,
                is_draining: false,
            });
        }
        next.check_alike()?;
        budget::size_pools(&mut next, first_new, blueprint)?;
        next.groups.sort_by_key(|group| config.groups.iter().position(|it| *it == group.config));
        next.largest_pool = next.groups.iter().map(|group| group.pages).max().unwrap_or(0);
        Ok(next)
    }

    /// With `station` in place of its node's earlier ones. Their groups start again, under new ids.
    pub fn rejoined_by(&self, station: &Station) -> anyhow::Result<Self> {
        let name = &station.node.name;
        let is_listed = self.config.node(name).is_some_and(|listed| listed.address == station.node.address);
        ensure!(is_listed, "the running cluster has no node {name} at this address; `clusterctl apply` adds one");
        ensure!(
            station.site.checkpoint == self.stations[0].site.checkpoint,
            "its checkpoint is not the running cluster's"
        );
        let mut next = self.clone();
        let earlier: Vec<_> = next.stations.extract_if(.., |it| it.node.name == *name).map(|it| it.id).collect();
        next.stations.push(station.clone());
        let mut renamed = BTreeMap::new();
        for group in &mut next.groups {
            for seat in group.ranks.iter_mut().filter(|seat| earlier.contains(&seat.station)) {
                let has_device = match (seat.card, station.site.hardware.gpus()) {
                    (Some(card), Some(gpus)) => gpus.card(card).is_ok(),
                    (card, gpus) => card.is_none() && gpus.is_none(),
                };
                ensure!(has_device, "it no longer has the device on which group {} ran", group.config.name);
                seat.station = station.id;
                renamed.entry(group.id).or_insert_with(|| fastrand::u32(1 << 16..));
            }
            group.id = renamed.get(&group.id).copied().unwrap_or(group.id);
        }
        Ok(next)
    }

    fn seat(&self, group: &Group, place: Place, cards: &Placement, blueprint: &Blueprint) -> anyhow::Result<Seat> {
        let node = group.node_of(place.rank);
        let Station { id, site, .. } =
            self.present_station(node).with_context(|| format!("node {node} is not running"))?;
        let card = cards.get(&(&*group.name, place.rank)).copied();
        let fit = || {
            match (&group.device, &site.hardware) {
                (Device::Cuda(_), Hardware::Cpu { why, .. }) => bail!("group {} asks for CUDA, but {why}", group.name),
                (Device::Cpu, Hardware::Cuda(_)) => {
                    bail!("group {} asks for the CPU, and devices cannot mix", group.name)
                }
                (_, hardware) => hardware.gpus().map(|gpus| gpus.check_collectives(group)).transpose()?,
            };
            site.numa.place(group, card)
        };
        let has_same_heads =
            |rank: &usize| blueprint.kv_heads(Place { rank: *rank, ..place }) == blueprint.kv_heads(place);
        let host_keeper = group.ranks_on(node).find(has_same_heads).unwrap_or(place.rank);
        Ok(Seat { station: *id, card, numa_node: self.on_node(node, fit())?, host_keeper })
    }

    /// Every rank must give the same bits.
    fn check_alike(&self) -> anyhow::Result<()> {
        let first = self.main_station();
        if let Some(other) = self.stations.iter().find(|other| other.site.checkpoint != first.site.checkpoint) {
            let [a, b] = [first, other].map(|it| format!("{} on node {}", it.site.folder.display(), it.node.name));
            bail!("{a} and {b} are not the same checkpoint");
        }
        let mut computing = self.groups.iter().flat_map(|group| &group.ranks).map(|seat| self.station(seat.station));
        if let Some(other) = computing.find(|other| other.site.fingerprint != first.site.fingerprint) {
            let [a, b] = [first, other]
                .map(|it| format!("node {} has {} (release {})", it.node.name, it.site.hardware.kernels(), it.release));
            bail!("{a} and {b}, which do not give the same bits; on CPUs, set model.kernels to some that all can run");
        }
        let stations = self.groups.iter().flat_map(|group| &group.ranks).map(|seat| self.station(seat.station));
        let versions: Vec<_> =
            stations.filter_map(|it| Some((&it.node.name, it.site.hardware.gpus()?.nccl.as_ref()?))).collect();
        let uses_nccl = |group: &Deployment| {
            let gpus = self.supervisor_of(group).site.hardware.gpus();
            group.ranks.iter().any(|seat| seat.station != group.ranks[0].station)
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
