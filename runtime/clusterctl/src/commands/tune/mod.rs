//! `clusterctl tune`: tunes the kernels for the cards at hand, checks them, and reports what they reach.

mod report;
mod serving_checks;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{bail, ensure};
use bulkhead_models::{ModelConfig, Shard, Weights};
use bulkhead_rank::{TuningJob, TuningSupervisor};
use report::{CardReport, Report};
use serde_json::json;

use bulkhead_agent::say;
use bulkhead_config::{Config, Model, Tuning};
use bulkhead_planner::cuda_environment::cache_folder;
use bulkhead_planner::gpu_probe;
use bulkhead_planner::hardware::Hardware;
use bulkhead_planner::model::{self, Source};

#[derive(clap::Args)]
pub struct Options {
    /// The node of the file that this machine is [default: the first]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// The model of the file to tune for [default: the first on that node]
    #[arg(long, value_name = "NAME")]
    for_model: Option<String>,
    /// Print JSON, with every variant's time
    #[arg(long)]
    json: bool,
}

pub fn run(config: &Config, options: &Options) -> anyhow::Result<()> {
    let node = options.node.as_ref().unwrap_or(&config.nodes[0].name);
    let names = Vec::from_iter(config.nodes.iter().map(|known| &*known.name));
    ensure!(names.contains(&&**node), "the file has no node {node:?}; there is {}", names.join(", "));
    let cache = cache_folder()?;
    let is_chosen = |model: &&Model| {
        options.for_model.as_ref().map_or(config.computes_on(model, node), |it| it == model.served_name())
    };
    let settings = config.models.iter().find(is_chosen);
    ensure!(settings.is_some() || options.for_model.is_none(), "the file has no such model");
    let settings = settings.unwrap_or(&config.models[0]);
    let (name, folder, weights) = choose_model(settings, &cache)?;
    let model_config = ModelConfig::open(&folder, weights)?.with_options(settings.options())?;
    let gpus = match Hardware::choose(config, node)? {
        Hardware::Cuda(gpus) => gpus,
        Hardware::Cpu { why, .. } => bail!("there is nothing to tune: this cluster would run on the CPU, since {why}"),
    };
    gpus.check_can_run(&model_config)?;
    config.groups_on(node).into_iter().try_for_each(|group| gpus.check_collectives(group))?;
    if settings.tuning == Tuning::Off {
        eprintln!("model.tuning is \"off\", so `up` will not use these results.");
    }

    // Cards of one kind share their results, so the first of each kind takes every rank's job.
    let groups = config.groups_on(node);
    let mut jobs = BTreeMap::<_, Vec<TuningJob>>::new();
    for ((group, rank), ordinal) in gpus.place(&groups, node, Vec::new())? {
        let Some(group) = config.groups_of(settings).find(|known| known.name == group) else { continue };
        let own = jobs.entry(&gpus.card(ordinal)?.name).or_default();
        let ordinal = own.first().map_or(ordinal, |first| first.ordinal);
        let layouts = group.layouts();
        model_config.check_parallelism(layouts[0])?;
        // Which of them the group gets depends on the memory that is free at its launch.
        for parallelism in layouts.into_iter().filter(|layout| model_config.check_parallelism(*layout).is_ok()) {
            let (shard, sizes) =
                (Shard { rank, parallelism }, (group.max_step_tokens(&model_config, parallelism), group.cuda_graphs));
            own.push(TuningJob::new(ordinal, &cache, (&folder, weights), &model_config, shard, sizes));
        }
    }
    ensure!(!jobs.is_empty(), "node {node} has no rank, so there is nothing to tune for");

    let environment = gpus.environment.clone();
    let command = Arc::new(move || environment.child_command("tuner"));
    let supervisor = TuningSupervisor { command, watchdog: config.supervision.watchdog };
    let tune_card = |jobs: &Vec<TuningJob>| {
        let card = gpus.card(jobs[0].ordinal)?.clone();
        let started = Instant::now();
        eprintln!("Tuning for {name} on cuda:{} ({}).", card.ordinal, card.name);
        let identity = gpu_probe::tuning_identity(&gpus.environment, card.ordinal)?;
        let tuning = supervisor.retune(jobs, identity.clone())?;
        let tuning_s = started.elapsed().as_secs_f64();
        eprintln!("Checking each operation against the CPU's.");
        anyhow::Ok(CardReport { card, identity, tuning, tuning_s, checks: supervisor.check(&jobs[0])? })
    };
    let cards = jobs.values().map(tune_card).collect::<anyhow::Result<Vec<_>>>()?;
    eprintln!("Serving a small model, with a hand-off and a killed rank.");
    let serving = serving_checks::run(config, &gpus, cards[0].card.architecture, &model_config)?;

    let report = Report { model: name, nccl: gpus.nccl.clone(), cards, serving };
    say!("{}", if options.json { format!("{:#}", report.to_json()) } else { report.to_text() })?;
    let failed: Vec<_> = report.outcomes().filter(|outcome| !outcome.passed).map(|outcome| &*outcome.name).collect();
    ensure!(failed.is_empty(), "these checks failed: {}", failed.join("; "));
    eprintln!("Every check passed. The tuning is kept in {}.", cache.join("tuning").display());
    Ok(())
}

/// The file's model if it is on this machine, and otherwise a well-known shape with random weights.
fn choose_model(settings: &Model, cache: &Path) -> anyhow::Result<(String, PathBuf, Weights)> {
    let folder = match model::source(settings)? {
        Source::Folder(folder) => Some(folder),
        Source::Hub(model) => model.cached(),
    };
    if let Some(folder) = folder {
        return Ok((settings.path.clone(), std::path::absolute(folder)?, settings.weights));
    }
    let llama_8b = json!({
        "model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336,
        "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256, "max_position_embeddings": 131_072,
    });
    let folder = cache.join("llama-8b-shape");
    bulkhead_cuda::replace_file(&folder.join("config.json"), llama_8b.to_string().as_bytes())?;
    Ok((format!("Llama-8B's shape ({} has not been downloaded)", settings.path), folder, Weights::Random))
}
