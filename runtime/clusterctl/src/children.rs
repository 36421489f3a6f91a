//! The processes that a node supervisor starts: how each is launched, and what it then runs.

use std::fs::File;
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, OnceLock};

use anyhow::Context;
use bulkhead_core::GroupId;
use bulkhead_grammar::Workers;
use bulkhead_models::Place;
use bulkhead_rank::{Device, Gpu, TuningSupervisor};
use bulkhead_telemetry::log;
use serde::{Deserialize, Serialize};

use crate::config::{Group, Tuning};
use crate::cuda_environment::cache_folder;
use crate::hardware::{Hardware, cpu_kernels};
use crate::numa::SYSFS;
use crate::plan::Seat;
use crate::run_dir::RunDir;
use crate::station::Charter;
use crate::{model, router};

/// It holds the child's orders, which would crowd the list of processes.
const VARIABLE: &str = "BULKHEAD_CHILD";

/// The supervisor puts what it reads from here in its log and its status.
static LAST_WORDS: OnceLock<File> = OnceLock::new();

#[derive(Serialize, Deserialize)]
pub enum Child {
    Router(RouterOrders),
    Rank(Box<RankOrders>),
}

#[derive(Serialize, Deserialize)]
pub struct RouterOrders {
    pub http: RawFd,
    pub grpc: RawFd,
    pub has_predecessor: bool,
    pub server_info: serde_json::Value,
}

#[derive(Serialize, Deserialize)]
pub struct RankOrders {
    pub id: u32,
    pub group: Group,
    pub rank: usize,
    pub life: u64,
    pub seat: Seat,
    pub pages: u32,
    pub supervisor: String,
    pub own_address: String,
    pub core_board: (RawFd, usize),
    pub segment: Option<RawFd>,
    pub host_tier: Option<RawFd>,
}

#[derive(clap::Args)]
pub struct Options {
    /// Only for people who read the list of processes.
    label: String,
    run_dir: PathBuf,
}

impl Child {
    /// The descriptors that it names must stay open in this process.
    pub fn command(&self, label: &str, run_dir: &RunDir, station: u32) -> std::io::Result<Command> {
        let mut command = bulkhead_platform::child_command(match self {
            Self::Router(router) => vec![router.http, router.grpc],
            Self::Rank(rank) => [rank.core_board.0].into_iter().chain(rank.segment).chain(rank.host_tier).collect(),
        })?;
        command.args(["child", "--", label]).arg(&run_dir.0).env(VARIABLE, serde_json::to_string(&(station, self))?);
        Ok(command)
    }
}

pub fn run(options: Options) -> anyhow::Result<()> {
    let _ = LAST_WORDS.set(bulkhead_platform::become_child()?);
    let run_dir = RunDir(options.run_dir);
    let (station, child) = serde_json::from_str(&std::env::var(VARIABLE)?)?;
    run_dir.wait_for_repair();
    let charter = run_dir.move_in().and_then(|()| run_dir.read(&Charter::file(station)));
    let outcome = charter.and_then(|charter| match child {
        Child::Router(orders) => router::run(&run_dir, &charter, orders),
        Child::Rank(orders) => run_rank(&charter, *orders),
    });
    outcome.or_else(|error| give_up(&format!("{error:#}")))
}

fn run_rank(charter: &Charter, orders: RankOrders) -> anyhow::Result<()> {
    // A rank with a dead thread is of no use, and is better restarted.
    std::panic::set_hook(Box::new(|panic| give_up(&panic.to_string().replace('\n', " "))));
    let (Charter { config, station, .. }, RankOrders { group, seat, rank, .. }) = (charter, &orders);
    model::check_unchanged(&station.site)?;
    bind(group, seat)?;
    let _traces = config.traces().map(|traces| log::start("rank", Some(&traces), drop)).transpose()?;
    let device = match &station.site.hardware {
        Hardware::Cpu { kernels, .. } => Device::Cpu(cpu_kernels(kernels)),
        Hardware::Cuda(gpus) => Device::Cuda(Gpu {
            ordinal: seat.card.context("it has no card")?,
            max_rows: group.max_step_tokens(),
            parcel_bytes: charter.send_bytes,
            graphs: group.cuda_graphs,
            cache: cache_folder()?,
            watchdog: config.supervision.watchdog,
            tuning: (config.model.tuning == Tuning::Auto)
                .then(|| TuningSupervisor { command: Arc::new(tuner), watchdog: config.supervision.watchdog }),
            hands_off_by_nccl: gpus.hands_off_by_nccl(group),
        }),
    };
    crate::block_on(bulkhead_rank::run(bulkhead_rank::Config {
        group: GroupId(orders.id),
        place: Place { rank: *rank, ranks: group.tp as usize },
        life: orders.life,
        weights: config.model.weights,
        is_int8: config.model.is_int8(),
        device,
        pages: orders.pages,
        model: station.site.folder.clone(),
        keeps_host_tier: seat.host_keeper == *rank,
        node_address: orders.supervisor,
        own_address: orders.own_address,
        core_board: orders.core_board,
        segment: orders.segment,
        host_tier: orders.host_tier,
        give_up,
    }))
}

pub fn grammar_workers(run_dir: &RunDir, station: u32) -> Workers {
    let folder = run_dir.0.clone();
    Workers::new(move || {
        let mut command = bulkhead_platform::child_command(Vec::new())?;
        command.arg("grammar-workers").arg(&folder).arg(station.to_string());
        Ok(command)
    })
}

pub fn fork_grammar_workers(run_dir: &RunDir, station: u32) -> anyhow::Result<()> {
    run_dir.wait_for_repair();
    bulkhead_grammar::serve(&run_dir.vocabulary(station))
}

/// A rank's environment has been set up for the cards already.
fn tuner() -> std::io::Result<Command> {
    let mut command = bulkhead_platform::child_command(Vec::new())?;
    command.arg("tuner");
    Ok(command)
}

/// Following a card is only a default, and a container may forbid it.
fn bind(group: &Group, seat: &Seat) -> anyhow::Result<()> {
    let Some(id) = seat.numa_node else { return Ok(()) };
    let node = bulkhead_platform::numa_nodes(SYSFS.as_ref()).into_iter().find(|node| node.id == id);
    let bound = node.context("it is gone").and_then(|node| Ok(bulkhead_platform::bind_to_numa_node(&node)?));
    let is_default = group.numa_node.is_none();
    if is_default { Ok(()) } else { bound.with_context(|| format!("cannot bind to NUMA node {id} (group.numa_node)")) }
}

fn give_up(cause: &str) -> ! {
    LAST_WORDS.get().map(|mut parent| std::io::Write::write_all(&mut parent, cause.as_bytes()));
    bulkhead_platform::exit_at_once(1)
}
