//! `clusterctl check`: all that `up` would find wrong, short of binding ports or downloading weights.

use bulkhead_models::{ModelConfig, Shard, Weights};
use futures::future::try_join_all;
use indicatif::HumanBytes;

use bulkhead_agent::say;
use bulkhead_agent::task::{Task, TaskEvent};
use bulkhead_config::{Config, Group, Node, parse_size, role_name};
use bulkhead_control::ssh;
use bulkhead_core::Parallelism;
use bulkhead_planner::budget::Budget;
use bulkhead_planner::hardware::Gpus;
use bulkhead_planner::inventory::{Drafter, Inventory};
use bulkhead_planner::model::{self, Source};
use bulkhead_planner::numa::Numa;
use bulkhead_planner::plan::{Agent, Plan};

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
    Ok(say!("The cluster {:?} is valid.\nModel: {}\n{findings}", config.name, config.model.path)?)
}

fn list_groups<'a>(groups: impl Iterator<Item = (&'a Group, Parallelism)>) -> String {
    let groups = groups.map(|(group, layout)| format!("{} ({}, {layout})", group.name, role_name(group.role)));
    format!("Groups: {}", Vec::from_iter(groups).join(", "))
}

fn plan(config: &Config, inventories: Vec<Inventory>, model_config: &ModelConfig) -> anyhow::Result<Plan> {
    let agents = config
        .nodes
        .iter()
        .cloned()
        .zip(inventories)
        .map(|(node, inventory)| Agent::new(config, node, inventory))
        .collect();
    Plan::empty(config.clone(), Vec::new()).revise(config, agents, &[], model_config)
}

async fn survey_by_ssh(config: &Config) -> anyhow::Result<Option<(Vec<Inventory>, ModelConfig)>> {
    let ask = async |node: &Node| match ssh::ask(
        node,
        &Task::Survey { config: Box::new(config.clone()), node: node.name.clone() },
    )
    .await?
    {
        TaskEvent::Inventory(inventory) => Ok(inventory.map(|inventory| *inventory)),
        _ => anyhow::bail!("node {} gave some other answer", node.name),
    };
    let inventories: Option<Vec<_>> = try_join_all(config.nodes.iter().map(ask)).await?.into_iter().collect();
    inventories
        .map(|inventories| {
            ModelConfig::random(&inventories[0].model)?
                .with_options(config.model.options())
                .map(|model_config| (inventories, model_config))
        })
        .transpose()
}

fn on_its_nodes(config: &Config) -> anyhow::Result<String> {
    config.router.clone().read_secrets()?;
    let found = if config.has_nodes() {
        bulkhead_agent::block_on(survey_by_ssh(config))?
    } else {
        Inventory::survey_if_downloaded(config, &config.nodes[0].name)?
            .map(|(inventory, model_config)| (vec![inventory], model_config))
    };
    let Some((inventories, model_config)) = found else {
        let groups = list_groups(config.groups.iter().map(|group| (group, group.layouts()[0])));
        return Ok(format!(
            "{groups}\nThere is no such folder, and no such model has been downloaded, so it and the memory plan were not checked."
        ));
    };
    let plan = plan(config, inventories, &model_config)?;
    let device = |agent: &Agent| {
        let node = if config.has_nodes() { format!(" of {}", agent.node.name) } else { String::new() };
        format!("Device{node}: {}\n", plan.describe_hardware(agent))
    };
    let devices = plan.agents.iter().map(device).collect::<String>();
    let terms = plan.terms(&model_config);
    let kernels = plan.main_agent().inventory.hardware.kernels();
    let chat = &plan.main_agent().inventory.chat_report;
    let longest = terms.longest_request;
    let key = terms.limiting_key();
    report(
        &model_config,
        &format!("{chat}\n{devices}Kernels: {kernels}\nLongest request: {longest} tokens ({key})"),
        &plan,
    )
}

fn on_another_machine(config: &Config, card_bytes: u64, host_bytes: u64) -> anyhow::Result<String> {
    let folder = match model::source(&config.model)? {
        Source::Folder(folder) => folder,
        Source::Hub(model) => model.fetch_config()?,
    };
    anyhow::ensure!(
        !config.model.options().is_int8,
        "model.quantize = \"int8\" has only CPU kernels, so it cannot be planned for cards"
    );
    let mut model_config = ModelConfig::open(&folder, Weights::Random)?.with_options(config.model.options())?;
    let drafter = model::drafter_source(&config.model, |on_hub| on_hub.fetch_config().map(Some))?;
    let drafter = drafter.map(|it| Drafter::survey(it, &mut model_config, &folder, Weights::Random)).transpose()?;
    let imagine = |node: &Node| {
        let groups = config.groups_on(&node.name);
        let imagined = Inventory::imagine(
            Gpus::imagine(&groups, &model_config, card_bytes)?,
            Numa::imagine(&groups, host_bytes),
            host_bytes,
        );
        Ok(Inventory { drafter: drafter.clone(), ..imagined })
    };
    let plan = plan(config, config.nodes.iter().map(imagine).collect::<anyhow::Result<_>>()?, &model_config)?;
    report(&model_config, "This is for the stated sizes. No card, weight or key was looked at.", &plan)
}

fn report(model_config: &ModelConfig, machine: &str, plan: &Plan) -> anyhow::Result<String> {
    let steps = bulkhead_planner::step_cost::describe(plan, model_config)?;
    let budget = Budget::of(plan, model_config);
    let caveats: String = model_config.caveats().iter().map(|caveat| format!("Note: {caveat}\n")).collect();
    let cache = model_config.cache_shape(Shard::ALONE);
    let state = match cache.state_pages * cache.page_bytes() {
        0 => String::new(),
        bytes => format!(", and {} for each request and each state checkpoint", HumanBytes(bytes as u64)),
    };
    let token_bytes = cache.page_bytes() / cache.page_tokens;
    let speculation = plan.config.model.speculation.map(|it| format!("{it:?}").to_lowercase());
    let speculation = speculation.map_or(String::new(), |name| format!("Speculation: {name}\n"));
    let groups = list_groups(plan.groups.iter().map(|group| (&group.config, group.parallelism)));
    Ok(format!(
        "{groups}\n{caveats}{machine}\n{speculation}{steps}KV cache: {token_bytes} bytes for each token{state}\nMemory:\n{budget}"
    ))
}
