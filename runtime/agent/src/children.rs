//! The commands by which a node agent starts its children.

use std::fs::File;
use std::os::fd::RawFd;
use std::process::Command;
use std::sync::OnceLock;

use bulkhead_grammar::Workers;
use bulkhead_models::{DrafterSource, ModelOptions, Shard, Weights};
use bulkhead_rank::Loadout;
use serde::{Deserialize, Serialize};

use crate::run_dir::RunDir;
use bulkhead_config::{Group, Tuning};
use bulkhead_planner::plan::RankPlacement;

/// It holds the child's orders, which would crowd the list of processes.
pub const VARIABLE: &str = "BULKHEAD_CHILD";

/// The supervisor puts what it reads from here in its log and its status.
pub static LAST_WORDS: OnceLock<File> = OnceLock::new();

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
}

#[derive(Serialize, Deserialize)]
pub struct RankOrders {
    pub id: u32,
    pub group: Group,
    pub shard: Shard,
    pub life: u64,
    pub placement: RankPlacement,
    pub loadout: Loadout,
    pub weights: Weights,
    pub options: ModelOptions,
    pub drafter: Option<DrafterSource>,
    pub tuning: Tuning,
    pub max_rows: usize,
    pub send_bytes: usize,
    pub supervisor: String,
    pub own_address: String,
    pub core_board: (RawFd, usize),
    pub segment: Option<RawFd>,
    pub host_tier: Option<RawFd>,
    pub weight_holder: Option<[RawFd; 2]>,
}

impl Child {
    /// The descriptors that it names must stay open in this process.
    pub fn command(&self, label: &str, run_dir: &RunDir, agent: u32) -> std::io::Result<Command> {
        let mut command = bulkhead_platform::child_command(match self {
            Self::Router(router) => vec![router.http, router.grpc],
            Self::Rank(rank) => {
                let segments = [Some(rank.core_board.0), rank.segment, rank.host_tier].into_iter().flatten();
                segments.chain(rank.weight_holder.into_iter().flatten()).collect()
            }
        })?;
        command.args(["child", "--", label]).arg(&run_dir.0).env(VARIABLE, serde_json::to_string(&(agent, self))?);
        Ok(command)
    }
}

pub fn grammar_workers(run_dir: &RunDir, model_key: u64) -> Workers {
    let folder = run_dir.0.clone();
    Workers::new(move || {
        let mut command = bulkhead_platform::child_command(Vec::new())?;
        command.arg("grammar-workers").arg(&folder).arg(model_key.to_string());
        Ok(command)
    })
}

pub fn give_up(cause: &str) -> ! {
    LAST_WORDS.get().map(|mut parent| std::io::Write::write_all(&mut parent, cause.as_bytes()));
    bulkhead_platform::exit_at_once(1)
}
