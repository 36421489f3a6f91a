//! `clusterctl check`: all that `up` would find wrong, short of binding ports or downloading weights.

use bulkhead_models::{ModelConfig, Shard, Weights};
use futures::future::try_join_all;
use indicatif::HumanBytes;

use bulkhead_agent::say;
use bulkhead_agent::task::{Task, TaskEvent};
use bulkhead_config::{Config, Group, Model, Node, parse_size, role_name};
use bulkhead_control::ssh;
use bulkhead_core::Parallelism;
use bulkhead_planner::budget::Budget;
use bulkhead_planner::hardware::{Gpus, check_fits_kernels};
use bulkhead_planner::inventory::{Drafter, Inventory, LocalModel};
use bulkhead_planner::model::{self, Source};
use bulkhead_planner::numa::Numa;
use bulkhead_planner::plan::{Agent, Plan};
use bulkhead_planner::planned_model::PlannedModel;
use bulkhead_planner::survey::Survey;

#[derive(clap::Args)]
pub struct Options {
    /// Plan for other machines, whose cards each have this much free, from the model's config.json alone
    #[arg(long, value_name = "SIZE", value_parser = parse_size, requires = "host_memory")]
    card_memory: Option<u64>,
    /// Each one's memory, which its NUMA nodes share equally
    #[arg(long, value_name = "SIZE", value_parser = parse_size, requires = "card_memory")]
    host_memory: Option<u64>,
}

pub fn run(config: &Config, options: &Options) -> anyhow::Result<()> {
    let findings = match options.card_memory.zip(options.host_memory) {
        Some((card_bytes, host_bytes)) => on_another_machine(config, card_bytes, host_bytes)?,
        None => on_its_nodes(config)?,
    };
    Ok(say!("The cluster {:?} is valid.\n{findings}", config.name)?)
}

fn list_groups<'a>(groups: impl Iterator<Item = (&'a Group, Parallelism)>) -> String {
    let groups = groups.map(|(group, layout)| format!("{} ({}, {layout})", group.name, role_name(group.role)));
    format!("Groups: {}", Vec::from_iter(groups).join(", "))
}

fn plan(config: &Config, inventories: Vec<Inventory>) -> anyhow::Result<Plan> {
    let agents = config
        .nodes
        .iter()
        .cloned()
        .zip(inventories)
        .map(|(node, inventory)| Agent::new(config, node, inventory))
        .collect();
    Plan::empty(config.clone(), Vec::new()).revise(config, agents, &[])
}

async fn survey_by_ssh(config: &Config) -> anyhow::Result<Option<Vec<Inventory>>> {
    let ask = async |node: &Node| match ssh::ask(
        node,
        &Task::Survey { config: Box::new(config.clone()), node: node.name.clone() },
    )
    .await?
    {
        TaskEvent::Inventory(inventory) => Ok(inventory.map(|inventory| *inventory)),
        _ => anyhow::bail!("node {} gave some other answer", node.name),
    };
    Ok(try_join_all(config.nodes.iter().map(ask)).await?.into_iter().collect())
}

fn on_its_nodes(config: &Config) -> anyhow::Result<String> {
    config.router.clone().read_secrets()?;
    let found = if config.has_nodes() {
        bulkhead_agent::block_on(survey_by_ssh(config))?
    } else {
        Survey::if_downloaded(config, &config.nodes[0].name)?.map(|inventory| vec![inventory])
    };
    let Some(inventories) = found else {
        let models = String::from_iter(config.models.iter().map(|model| format!("Model: {}\n", model.path)));
        let groups = list_groups(config.groups.iter().map(|group| (group, group.layouts()[0])));
        return Ok(format!(
            "{models}{groups}\nThere is no such folder, and no such model has been downloaded, so it and the memory plan were not checked."
        ));
    };
    let plan = plan(config, inventories)?;
    let device = |agent: &Agent| {
        let node = if config.has_nodes() { format!(" of {}", agent.node.name) } else { String::new() };
        format!("Device{node}: {}\n", plan.describe_hardware(agent))
    };
    let devices = plan.agents.iter().map(device).collect::<String>();
    let kernels = plan.main_agent().inventory.hardware.kernels();
    report(&plan, &format!("{devices}Kernels: {kernels}"))
}

fn imagine_model(settings: &Model) -> anyhow::Result<LocalModel> {
    let folder = match model::source(settings)? {
        Source::Folder(folder) => folder,
        Source::Hub(model) => model.fetch_config()?,
    };
    anyhow::ensure!(
        !settings.options().is_int8,
        "model.quantize = \"int8\" has only CPU kernels, so it cannot be planned for cards"
    );
    let mut model_config = ModelConfig::open(&folder, Weights::Random)?.with_options(settings.options())?;
    check_fits_kernels(&model_config)?;
    let drafter = model::drafter_source(settings, |on_hub| on_hub.fetch_config().map(Some))?;
    let drafter = drafter.map(|it| Drafter::survey(it, &mut model_config, &folder, Weights::Random)).transpose()?;
    Ok(LocalModel { drafter, ..LocalModel::imagine(settings, &model_config) })
}

fn on_another_machine(config: &Config, card_bytes: u64, host_bytes: u64) -> anyhow::Result<String> {
    let config = &Config { adapters: Vec::new(), ..config.clone() };
    let models = config.models.iter().map(imagine_model).collect::<Result<Vec<_>, _>>()?;
    let imagine = |node: &Node| {
        let groups = config.groups_on(&node.name);
        Inventory::imagine(
            models.clone(),
            Gpus::imagine(&groups, card_bytes),
            Numa::imagine(&groups, host_bytes),
            host_bytes,
        )
    };
    let plan = plan(config, config.nodes.iter().map(imagine).collect())?;
    report(&plan, "This is for the stated sizes. No card, weight, adapter or key was looked at.")
}

fn report(plan: &Plan, machine: &str) -> anyhow::Result<String> {
    let models = plan.models.iter().map(|model| describe_model(plan, model)).collect::<Result<String, _>>()?;
    Ok(format!("{models}{machine}\nMemory:\n{}", Budget::of(plan)))
}

fn describe_model(plan: &Plan, model: &PlannedModel) -> anyhow::Result<String> {
    let local = plan.agents.iter().find_map(|agent| agent.inventory.model(model.key)).expect("it was planned from one");
    let mut lines = vec![format!("Model: {}", model.settings.path)];
    lines.push(list_groups(plan.groups_of(model).map(|group| (&group.config, group.parallelism))));
    lines.extend(local.caveats.iter().map(|caveat| format!("Note: {caveat}")));
    lines.extend(Some(local.chat_report.clone()).filter(|report| !report.is_empty()));
    lines.extend(model.adapters.iter().map(|it| format!("Adapter: {} ({})", it.settings.name, HumanBytes(it.bytes))));
    let (longest, key) = model.longest_request();
    lines.push(format!("Longest request: {longest} tokens ({key})"));
    lines.extend(model.settings.speculation.map(|it| format!("Speculation: {}", format!("{it:?}").to_lowercase())));
    let cache = model.shape.cache_shape(Shard::ALONE);
    let state = match cache.state_pages * cache.page_bytes() {
        0 => String::new(),
        bytes => format!(", and {} for each request and each state checkpoint", HumanBytes(bytes as u64)),
    };
    let token_bytes = cache.page_bytes() / cache.page_tokens;
    let steps = bulkhead_planner::step_cost::describe(plan, model)?;
    Ok(format!("{}\n{steps}KV cache: {token_bytes} bytes for each token{state}\n", lines.join("\n")))
}
