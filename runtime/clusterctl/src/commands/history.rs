//! A cluster's records and its usage, from all its nodes. One that is running is asked, and the disk of any other is read.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use bulkhead_proto::internal::{Empty, Text};
use bulkhead_telemetry::record::{Record, Series, now_us};
use bulkhead_telemetry::recorder;
use bulkhead_telemetry::usage::{self, Totals};
use futures::future::join_all;

use bulkhead_agent::peers::{answer, within};
use bulkhead_agent::task::HistoryQuestion;
use bulkhead_agent::task::{Task, TaskEvent};
use bulkhead_config::{Config, Node};
use bulkhead_control::running::Running;
use bulkhead_control::ssh;

/// For reading and sending a full recorder.
const READ_TIMEOUT: Duration = Duration::from_secs(120);

pub struct History {
    pub config: Config,
    pub cluster: Option<Running>,
    /// The nodes of a running cluster that do not answer.
    pub silent: Vec<String>,
}

impl History {
    pub async fn of(file: Option<&Path>) -> anyhow::Result<Self> {
        let Ok(cluster) = Running::find(&Config::name(file)?).await else {
            return Ok(Self { config: Config::load(file)?, cluster: None, silent: Vec::new() });
        };
        let agents = cluster.plan.present_agents();
        let views = agents.iter().zip(cluster.peers.views(&agents).await);
        let silent = views.filter(|(_, view)| view.is_err()).map(|(agent, _)| agent.node.name.clone()).collect();
        Ok(Self { config: cluster.plan.config.clone(), cluster: Some(cluster), silent })
    }

    pub fn is_running(&self) -> bool {
        self.cluster.is_some()
    }

    pub fn has_nodes(&self) -> bool {
        self.config.has_nodes()
    }

    pub fn whereabouts(&self) -> String {
        if self.has_nodes() { "on the nodes".into() } else { format!("in {}", self.config.recorder_folder().display()) }
    }

    /// In the order of time. A node that cannot be read is left out, with a warning, if another can be.
    pub async fn read(&self, series: &[Series], since_us: u64) -> anyhow::Result<Vec<Record>> {
        let question = HistoryQuestion { series: series.into(), since_us, is_from_memory: false };
        let mut answers = join_all(self.config.nodes.iter().map(|node| self.read_node(node, &question))).await;
        if answers.iter().all(Result::is_err) {
            return answers.swap_remove(0);
        }
        let mut all = Vec::new();
        for (node, answer) in self.config.nodes.iter().zip(answers) {
            let node = node.address.as_ref().map(|_| node.name.clone());
            match answer {
                Ok(records) => all.extend(records.into_iter().map(|record| Record { node: node.clone(), ..record })),
                Err(error) => eprintln!("warning: its records are left out: {error:#}"),
            }
        }
        all.sort_by_key(|record| record.at_us);
        Ok(all)
    }

    /// A bill must not be short without a word, so every node with a router has to be read.
    pub async fn usage(&self, period_us: &Range<u64>) -> anyhow::Result<Totals> {
        if let Some(cluster) = &self.cluster {
            join_all(
                cluster.routers().map(async |agent| answer(cluster.peers.gateway(agent)?.flush_usage(Empty {})).await),
            )
            .await;
        }
        let nodes = Vec::from_iter(self.config.nodes.iter().filter(|node| !node.is_worker));
        let mut files = BTreeMap::new();
        for (node, answer) in nodes.iter().zip(join_all(nodes.iter().map(|node| self.usage_on(node, period_us))).await)
        {
            match answer {
                Ok(own) => files.extend(own),
                Err(error) if node.router => {
                    return Err(error.context(format!("the usage on {} cannot be read", node.name)));
                }
                Err(error) => {
                    eprintln!("warning: if {} ever had a router, its usage is left out: {error:#}", node.name)
                }
            }
        }
        let mut totals = Totals::default();
        files.values().for_each(|file| totals.add(file));
        Ok(totals)
    }

    async fn usage_on(&self, node: &Node, period_us: &Range<u64>) -> anyhow::Result<BTreeMap<String, Totals>> {
        let agent = self.cluster.as_ref().and_then(|it| Some((it, it.plan.present_agent(&node.name)?)));
        if node.address.is_none() {
            return usage::read(
                &agent.map_or_else(|| self.config.recorder_folder(), |(_, it)| it.recorder.clone()),
                period_us,
            );
        }
        if let Some((cluster, agent)) = agent.filter(|_| !self.silent.contains(&node.name)) {
            let text = serde_json::to_string(period_us)?;
            let files = within(READ_TIMEOUT, cluster.peers.plan_store(agent.address())?.usage(Text { text })).await?;
            return Ok(serde_json::from_str(&files.text)?);
        }
        match ssh::ask(node, &Task::Usage { config: Box::new(self.config.clone()), period_us: period_us.clone() })
            .await?
        {
            TaskEvent::Usage(files) => Ok(files),
            _ => bail!("node {} gave some other answer", node.name),
        }
    }

    async fn read_node(&self, node: &Node, question: &HistoryQuestion) -> anyhow::Result<Vec<Record>> {
        let agent = self.cluster.as_ref().and_then(|it| Some((it, it.plan.present_agent(&node.name)?)));
        if let Some((cluster, agent)) = agent.filter(|_| !self.silent.contains(&node.name)) {
            let mut plan_store = cluster.peers.plan_store(agent.address())?;
            let text = serde_json::to_string(question)?;
            let lines = within(READ_TIMEOUT, plan_store.history(Text { text }))
                .await
                .with_context(|| format!("node {}", node.name))?;
            return Ok(lines.text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect());
        }
        if node.address.is_none() {
            let folder = agent.map_or_else(|| self.config.recorder_folder(), |(_, agent)| agent.recorder.clone());
            return recorder::read(&folder, &question.series, question.since_us);
        }
        anyhow::ensure!(!node.is_worker, "the worker {} does not answer", node.name);
        match ssh::ask(node, &Task::History { config: Box::new(self.config.clone()), question: question.clone() })
            .await?
        {
            TaskEvent::Records(records) => Ok(records),
            _ => bail!("node {} gave some other answer", node.name),
        }
    }
}

pub fn ago(time: Duration) -> u64 {
    now_us().saturating_sub(time.as_micros().try_into().unwrap_or(u64::MAX))
}

/// A bare number is seconds, as in cluster.toml.
pub fn parse_time(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds
        .or(humantime::parse_duration(&text.to_lowercase()).ok())
        .ok_or("give a time such as 90s, 15min or 1h".into())
}
