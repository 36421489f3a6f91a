//! Decides where a node's ranks run: all on the CPU, or each on a card.
//!
//! Every group must have one numerics fingerprint, or a stream that moved would change. So devices do not mix.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, bail, ensure};
use bulkhead_core::Role;
use bulkhead_cuda::{ADA, Card, MAX_HEAD_SIZE, MAX_RECURRENT_KEY_SIZE, NO_DRIVER, Preflight, WIDTH_UNIT};
use bulkhead_models::ModelConfig;
use bulkhead_rank::Kernels;
use serde::{Deserialize, Serialize};

use crate::cuda_environment::CudaEnvironment;
use crate::gpu_probe::{self, Survey};
use bulkhead_config::{Config, Device, Group, cuda_list};

/// The preflight may take this many times `supervision.watchdog`.
const PREFLIGHT_WATCHDOGS: u32 = 6;
const USE_THE_CPU: &str = "or serve on the CPU, with device = \"cpu\" or --device cpu";
const NO_CARD: &str = "the NVIDIA driver shows no card";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Hardware {
    Cpu { kernels: String, why: String },
    Cuda(Gpus),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Gpus {
    /// By ordinal, each as it was before any rank used it, or why it cannot be used.
    pub cards: Vec<Result<Card, String>>,
    /// That of the cards that are used.
    pub architecture: u32,
    pub nvrtc: (i32, i32),
    /// Why NCCL cannot be used, if it cannot.
    pub nccl_problem: Option<String>,
    /// Its version, if it was found.
    #[serde(default)]
    pub nccl: Option<String>,
    #[serde(default)]
    pub environment: CudaEnvironment,
}

/// The cards of a node's ranks, by each one's group and number.
pub type CardAssignment<'a> = BTreeMap<(&'a str, usize), usize>;

impl Hardware {
    pub fn choose(config: &Config, node: &str) -> anyhow::Result<Self> {
        let groups = config.groups_on(node);
        let asks_for_cuda = groups.iter().find(|group| matches!(group.device, Device::Cuda(_)));
        let asks_for_cpu = match groups.iter().find(|group| group.device == Device::Cpu) {
            Some(group) => Some(format!("group {} asks for the CPU", group.name)),
            None if config.models.iter().any(|model| model.options().is_int8) => {
                Some("model.quantize = \"int8\" has only CPU kernels".into())
            }
            None => config.models[0].kernels.as_ref().map(|_| "model.kernels names CPU kernels".into()),
        };
        let why = match (asks_for_cuda, asks_for_cpu) {
            (Some(group), Some(why)) => bail!("group {} asks for CUDA, but {why}, and devices cannot mix", group.name),
            (None, Some(why)) => why,
            (group, None) => match (Gpus::find(config, node), group) {
                (Ok(gpus), _) => return gpus.settle(&groups, node).map(Self::Cuda),
                (Err(error), Some(group)) => return Err(error.context(format!("group {} cannot use CUDA", group.name))),
                (Err(error), None) if has_no_cards(&error) => format!("{error:#}"),
                (Err(error), None) => {
                    bail!("there is an NVIDIA driver, but {error:#}; {USE_THE_CPU}")
                }
            },
        };
        let kernels = config.models[0].kernels.clone().unwrap_or_else(|| Kernels::best().to_string());
        ensure!(cpu_kernels(&kernels).is_available(), "model.kernels is {kernels:?}, which this processor cannot run");
        Ok(Self::Cpu { kernels, why })
    }

    pub fn gpus(&self) -> Option<&Gpus> {
        if let Self::Cuda(gpus) = self { Some(gpus) } else { None }
    }

    pub fn kernels(&self) -> String {
        match self {
            Self::Cpu { kernels, .. } => kernels.clone(),
            Self::Cuda(gpus) => format!("sm_{}", gpus.architecture),
        }
    }

    pub fn arithmetic(&self) -> String {
        match self {
            Self::Cpu { kernels, .. } => bulkhead_rank::cpu_arithmetic(cpu_kernels(kernels)),
            Self::Cuda(gpus) => bulkhead_cuda::arithmetic(gpus.architecture, gpus.nvrtc),
        }
    }

    pub fn describe(&self, used_cards: &BTreeSet<usize>) -> String {
        match self {
            Self::Cpu { why, .. } => format!("the CPU, since {why}"),
            Self::Cuda(_) if used_cards.is_empty() => "no card yet".into(),
            Self::Cuda(gpus) => {
                let cards: Vec<_> =
                    gpus.usable().into_iter().filter(|card| used_cards.contains(&card.ordinal)).collect();
                let kinds = cards.chunk_by(|a, b| a.name == b.name);
                let kinds =
                    kinds.map(|alike| format!("{} ({})", cuda_list(alike.iter().map(|it| it.ordinal)), alike[0].name));
                kinds.collect::<Vec<_>>().join(" and ")
            }
        }
    }
}

/// Whether it is meant to have none. A driver whose module has not loaded shows no card either, and is a fault.
fn has_no_cards(error: &anyhow::Error) -> bool {
    let are_hidden = std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|listed| ["", "-1"].contains(&listed.trim()));
    error.to_string().contains(NO_DRIVER) || are_hidden && error.to_string() == NO_CARD
}

pub fn cpu_kernels(name: &str) -> Kernels {
    Kernels::ALL.into_iter().find(|kernels| kernels.to_string() == name).expect("the name was checked")
}

/// `None` if any card will do.
fn listed_cards(groups: &[&Group], node: &str) -> Option<Vec<usize>> {
    let own = |group: &&Group| group.cards().map(|cards| group.ranks_on(node).map(|rank| cards[rank]).collect());
    groups
        .iter()
        .map(own)
        .collect::<Option<Vec<Vec<_>>>>()
        .filter(|lists| !lists.is_empty())
        .map(|lists| lists.concat())
}

pub fn check_fits_kernels(model_config: &ModelConfig) -> anyhow::Result<()> {
    let (head_size, key_size) = model_config.largest_heads();
    ensure!(
        model_config.has_widths_in_units_of(WIDTH_UNIT)
            && head_size <= MAX_HEAD_SIZE
            && key_size <= MAX_RECURRENT_KEY_SIZE,
        "the CUDA kernels need the model's sizes to be multiples of {WIDTH_UNIT}, heads of at most {MAX_HEAD_SIZE}, and \
         recurrent keys of at most {MAX_RECURRENT_KEY_SIZE}"
    );
    Ok(())
}

impl Gpus {
    fn find(config: &Config, node: &str) -> anyhow::Result<Self> {
        let environment = CudaEnvironment::new(config, node, gpu_probe::driver()?.0);
        let Survey { cards, nvrtc, nccl } =
            gpu_probe::cards(&environment, listed_cards(&config.groups_on(node), node))?;
        let first = cards.iter().flatten().next().map(Ok).or(cards.first().map(Result::as_ref));
        let architecture = first.context(NO_CARD)?.map_err(|it| anyhow::anyhow!("{it}"))?.architecture;
        let nvrtc = nvrtc.map_err(anyhow::Error::msg)?;
        Ok(Self { cards, architecture, nvrtc, nccl: nccl.clone().ok(), nccl_problem: nccl.err(), environment })
    }

    /// It takes the architecture of the first card that these groups use.
    fn settle(mut self, groups: &[&Group], node: &str) -> anyhow::Result<Self> {
        if let Some(first) = self.place(groups, node, Vec::new())?.into_values().min() {
            self.architecture = self.card(first)?.architecture;
        }
        Ok(self)
    }

    pub fn check_can_run(&self, model_config: &ModelConfig) -> anyhow::Result<()> {
        check_fits_kernels(model_config).map_err(|error| anyhow::anyhow!("{error}; {USE_THE_CPU}"))?;
        let (architecture, (major, minor)) = (self.architecture, self.nvrtc);
        ensure!(
            !model_config.has_fp8_activations() || architecture >= ADA && self.nvrtc >= (12, 4),
            "model.activations = \"fp8\" needs sm_{ADA} and NVRTC 12.4 or later, and these are sm_{architecture} and {major}.{minor}"
        );
        Ok(())
    }

    /// The cards that the groups list, or one for each rank, each with this much memory.
    pub fn imagine(groups: &[&Group], free_bytes: u64) -> Self {
        let listed = groups.iter().filter_map(|group| group.cards()).flatten().max().map_or(0, |last| last + 1);
        let count = listed.max(groups.iter().map(|group| group.ranks()).sum());
        let cards = (0..count).map(|ordinal| Ok(Card { ordinal, free_bytes, ..Card::default() })).collect();
        Self { cards, ..Self::default() }
    }

    pub fn usable(&self) -> Vec<Card> {
        self.cards.iter().flatten().cloned().collect()
    }

    pub fn card(&self, ordinal: usize) -> anyhow::Result<&Card> {
        match self.cards.get(ordinal) {
            Some(card) => card.as_ref().map_err(|problem| anyhow::anyhow!("{problem}")),
            None => bail!("there is no cuda:{ordinal}: the driver shows {} cards", self.cards.len()),
        }
    }

    /// Looks at the cards that these groups may want, and that have not been looked at.
    pub fn look_further(&mut self, groups: &[&Group], node: &str) -> anyhow::Result<()> {
        let mut wanted = listed_cards(groups, node).unwrap_or_else(|| (0..self.cards.len()).collect());
        wanted.retain(|ordinal| matches!(self.cards.get(*ordinal), Some(Err(_))));
        if !wanted.is_empty() {
            let found = gpu_probe::cards(&self.environment, Some(wanted.clone()))?.cards.into_iter().enumerate();
            found
                .filter(|(ordinal, _)| wanted.contains(ordinal))
                .for_each(|(ordinal, card)| self.cards[ordinal] = card);
        }
        Ok(())
    }

    /// A group that lists no cards takes those with the fewest ranks. `taken` has one for each rank that is there.
    pub fn place<'a>(
        &self,
        groups: &[&'a Group],
        node: &str,
        mut taken: Vec<usize>,
    ) -> anyhow::Result<CardAssignment<'a>> {
        let mut groups = groups.to_vec();
        let mut placement = CardAssignment::new();
        groups.sort_by_key(|group| group.cards().is_none());
        for group in groups {
            let ranks: Vec<_> = group.ranks_on(node).collect();
            let mut cards: Vec<_> = self.usable().iter().map(|card| card.ordinal).collect();
            cards.sort_by_key(|ordinal| taken.iter().filter(|taken| *taken == ordinal).count());
            let cards = group.cards().map_or(cards, |listed| ranks.iter().map(|rank| listed[*rank]).collect());
            ensure!(
                cards.len() >= ranks.len(),
                "group {} has {} ranks here, and {} cards can be used; list a card more than once to share it, or set device = \"cpu\"",
                group.name,
                ranks.len(),
                cards.len()
            );
            taken.extend(&cards[..ranks.len()]);
            placement.extend(ranks.into_iter().map(|rank| (&*group.name, rank)).zip(cards));
        }
        let cards: Vec<_> = BTreeSet::from_iter(taken).into_iter().map(|it| self.card(it)).collect::<Result<_, _>>()?;
        if let Some(other) = cards.iter().find(|card| card.architecture != cards[0].architecture) {
            let [a, b] = [&cards[0], other].map(|card| format!("cuda:{} is sm_{}", card.ordinal, card.architecture));
            bail!("{a} and {b}, which do not give the same bits; list cards of one kind in each group's device");
        }
        Ok(placement)
    }

    /// Tries NCCL among the cards that the node's groups will use.
    pub fn try_out(&mut self, config: &Config, node: &str) -> anyhow::Result<()> {
        let groups = config.groups_on(node);
        let cards = Vec::from_iter(BTreeSet::from_iter(self.place(&groups, node, Vec::new())?.into_values()));
        let uses_nccl = |group: &&Group| group.tp > 1 || self.hands_off_by_nccl(group);
        if cards.len() < 2 || self.nccl_problem.is_some() || !groups.iter().any(uses_nccl) {
            return Ok(());
        }
        match gpu_probe::preflight(&self.environment, cards, PREFLIGHT_WATCHDOGS * config.supervision.watchdog) {
            Ok(Preflight { nccl, all_gather_gb_s, slowest_pair: (from, to), slowest_pair_gb_s }) => tracing::info!(
                "NCCL {nccl} preflight: an all-gather runs at {all_gather_gb_s:.1} GB/s, and the slowest send, from \
                 cuda:{from} to cuda:{to}, at {slowest_pair_gb_s:.1} GB/s"
            ),
            Err(error) => {
                let advice = "check PCIe ACS and the IOMMU, or try NCCL_P2P_DISABLE=1; NCCL_DEBUG=INFO shows more";
                self.nccl_problem = Some(format!("the NCCL preflight failed: {error}; {advice}"));
                groups.iter().try_for_each(|group| self.check_collectives(group))?;
                tracing::warn!("hand-offs go through host memory, since the NCCL preflight failed: {error}; {advice}");
            }
        }
        Ok(())
    }

    /// A hand-off can go through host memory, but a group's collectives cannot.
    pub fn check_collectives(&self, Group { name, tp, .. }: &Group) -> anyhow::Result<()> {
        match &self.nccl_problem {
            Some(problem) if *tp > 1 => bail!("group {name} has tp = {tp}, which needs NCCL: {problem}"),
            _ => Ok(()),
        }
    }

    pub fn hands_off_by_nccl(&self, group: &Group) -> bool {
        group.role == Role::Prefill && group.nccl_hand_off && self.nccl_problem.is_none()
    }
}
