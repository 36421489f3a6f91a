//! A rank's process.

use std::process::Command;
use std::sync::Arc;

use anyhow::Context;
use bulkhead_core::GroupId;
use bulkhead_rank::{Device, Gpu, TuningSupervisor};
use bulkhead_telemetry::log;

use crate::children::{RankOrders, give_up};
use crate::run_dir::RunDir;
use crate::spec::AgentSpec;
use bulkhead_config::{Group, Tuning};
use bulkhead_planner::cuda_environment::cache_folder;
use bulkhead_planner::hardware::{Hardware, cpu_kernels};
use bulkhead_planner::numa::SYSFS;
use bulkhead_planner::plan::RankPlacement;

pub fn run(run_dir: &RunDir, agent_spec: &AgentSpec, task: RankOrders) -> anyhow::Result<()> {
    // A rank with a dead thread is of no use, and is better restarted.
    std::panic::set_hook(Box::new(|panic| give_up(&panic.to_string().replace('\n', " "))));
    let AgentSpec { config, agent, .. } = agent_spec;
    let RankOrders { group, placement, .. } = &task;
    bind(group, placement)?;
    let _traces = config.traces().map(|traces| log::start("rank", Some(&traces), drop)).transpose()?;
    let device = match &agent.inventory.hardware {
        Hardware::Cpu { kernels, .. } => Device::Cpu(cpu_kernels(kernels)),
        Hardware::Cuda(gpus) => Device::Cuda(Gpu {
            ordinal: placement.card.context("it has no card")?,
            weight_holder: task.weight_holder.context("nothing holds its weights")?,
            max_rows: task.max_rows,
            transfer_buffer_bytes: task.send_bytes,
            graphs: group.cuda_graphs,
            cache: cache_folder()?,
            watchdog: config.supervision.watchdog,
            tuning: (task.tuning == Tuning::Auto)
                .then(|| TuningSupervisor { command: Arc::new(tuner), watchdog: config.supervision.watchdog }),
            hands_off_by_nccl: gpus.hands_off_by_nccl(group),
        }),
    };
    crate::block_on(bulkhead_rank::run(bulkhead_rank::RankConfig {
        group: GroupId(task.id),
        shard: task.shard,
        life: task.life,
        weights: task.weights,
        drafter: task.drafter,
        options: task.options,
        device,
        loadout: task.loadout,
        run_dir: run_dir.0.clone(),
        keeps_host_tier: task.placement.host_writer == task.shard.rank,
        node_address: task.supervisor,
        own_address: task.own_address,
        core_board: task.core_board,
        segment: task.segment,
        host_tier: task.host_tier,
        give_up,
    }))
}

/// A rank's environment has been set up for the cards already.
fn tuner() -> std::io::Result<Command> {
    let mut command = bulkhead_platform::child_command(Vec::new())?;
    command.arg("tuner");
    Ok(command)
}

/// Following a card is only a default, and a container may forbid it.
fn bind(group: &Group, placement: &RankPlacement) -> anyhow::Result<()> {
    let Some(id) = placement.numa_node else { return Ok(()) };
    let node = bulkhead_platform::numa_nodes(SYSFS.as_ref()).into_iter().find(|node| node.id == id);
    let bound = node.context("it is gone").and_then(|node| Ok(bulkhead_platform::bind_to_numa_node(&node)?));
    let is_default = group.numa_node.is_none();
    if is_default { Ok(()) } else { bound.with_context(|| format!("cannot bind to NUMA node {id} (group.numa_node)")) }
}
