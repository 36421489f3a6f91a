//! A change that a node makes to its own cluster. A `clusterctl` of its own carries it out, as one does an `apply`.

use std::process::Stdio;

use anyhow::{Context, ensure};
use bulkhead_config::Config;
use bulkhead_core::Role;
use bulkhead_gateway::AdminOrder;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

#[derive(Serialize, Deserialize)]
pub enum Amendment {
    Order(AdminOrder),
    /// A role for each replica that a set should have.
    Scale {
        set: String,
        roles: Vec<Role>,
    },
    /// That of a bundle.
    Follow(Box<Config>),
}

/// It is the standard input of `clusterctl amend`.
#[derive(Serialize, Deserialize)]
pub struct AmendTask {
    pub cluster: String,
    pub agent: u32,
    pub amendment: Amendment,
}

impl Amendment {
    /// Another change may be waiting for streams that only a pause, or its end, lets go.
    pub fn waits_its_turn(&self) -> bool {
        !matches!(self, Self::Order(AdminOrder::Pause(_) | AdminOrder::Continue))
    }
}

impl AmendTask {
    pub(crate) async fn run(&self) -> anyhow::Result<()> {
        let mut command = Command::from(bulkhead_platform::child_command(Vec::new())?);
        let mut process = command.arg("amend").stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
        process.stdin.take().context("it was piped")?.write_all(&serde_json::to_vec(self)?).await?;
        let ended = process.wait_with_output().await?;
        let complaint = String::from_utf8_lossy(&ended.stderr);
        let cause = complaint
            .split_once("error: ")
            .map_or(format!("it ended with {}", ended.status), |(_, it)| it.trim().into());
        ensure!(ended.status.success(), cause);
        Ok(())
    }
}
