//! `clusterctl status`. It asks only node supervisors, so it answers whatever the ranks and the routers are doing.

use bulkhead_core::Role;
use bulkhead_proto::internal::{ClusterView, GroupView, Receipt};
use serde_json::{Value, json};

use super::table;
use bulkhead_agent::say;
use bulkhead_control::running::Running;
use bulkhead_planner::plan::{Agent, Deployment, Plan};
use bulkhead_planner::planned_model::PlannedModel;
use bulkhead_telemetry::log::printable;

#[derive(clap::Args)]
pub struct Options {
    /// Print JSON, for programs
    #[arg(long)]
    json: bool,
}

struct Status<'a> {
    plan: &'a Plan,
    nodes: Vec<Node<'a>>,
    groups: Vec<(&'a Deployment, GroupView)>,
}

struct Node<'a> {
    agent: &'a Agent,
    view: &'a anyhow::Result<ClusterView>,
}

pub async fn run(name: &str, options: &Options) -> anyhow::Result<()> {
    let cluster = Running::find(name).await?;
    let plan = &cluster.plan;
    let views = cluster.views().await?;
    let nodes = plan.agents.iter().zip(&views).map(|(agent, view)| Node { agent, view }).collect();
    let status = Status { plan, nodes, groups: cluster.groups(&views) };
    Ok(if options.json { say!("{:#}", status.to_json()) } else { say!("{}", status.to_text()) }?)
}

fn pid(pid: u32) -> Option<u32> {
    (pid != 0).then_some(pid)
}

fn show_pid(id: u32) -> String {
    pid(id).map_or("-".into(), |id| id.to_string())
}

impl Node<'_> {
    fn state(&self) -> &'static str {
        match self.view {
            Err(_) if self.agent.is_retiring => "retired",
            Err(_) => "unreachable",
            Ok(view) if view.draining => "draining",
            Ok(view) if view.retiring => "retiring",
            Ok(_) => "ready",
        }
    }

    fn router_state(&self) -> &'static str {
        match self.view {
            Ok(view) if !view.router_ready && self.state() == "ready" => {
                if view.router_restarts == 0 {
                    "starting"
                } else {
                    "restarting"
                }
            }
            _ => self.state(),
        }
    }

    fn router(&self) -> Option<Value> {
        let [http, grpc] = self.agent.router_ports.as_ref()?;
        let view = self.view.as_ref().ok();
        Some(json!({
            "pid": view.and_then(|view| pid(view.router_pid)),
            "state": self.router_state(),
            "restarts": view.map(|view| view.router_restarts),
            "last_failure": view.and_then(|view| view.router_last_failure.as_ref()),
            "http": http,
            "grpc": grpc,
        }))
    }

    fn to_json(&self) -> Value {
        let agent = self.agent;
        json!({
            "name": agent.node.name,
            "address": agent.node.address,
            "state": self.state(),
            "pid": agent.pid,
            "release": agent.release,
            "binary": agent.binary,
            "kernels": agent.inventory.hardware.kernels(),
            "router": self.router(),
            "node_metrics": agent.metrics_port,
            "recorder": agent.recorder,
        })
    }

    fn to_lines(&self) -> impl Iterator<Item = String> {
        let Agent { node, pid, release, metrics_port, recorder, router_ports, .. } = self.agent;
        let place = node.address.as_ref().map_or(String::new(), |address| format!(" {} at {address}", node.name));
        let Ok(view) = self.view else {
            return vec![format!("node{place}: {} ({})", self.state(), self.view.as_ref().unwrap_err())].into_iter();
        };
        let router = router_ports.as_ref().map(|[http, grpc]| {
            let state = self.router_state();
            let pid = show_pid(view.router_pid);
            let restarts = view.router_restarts;
            format!("  router: {state}, pid {pid}, {restarts} restarts, HTTP {http}, gRPC {grpc}")
        });
        let failure = view.router_last_failure.as_ref().map(|cause| format!("  last failure of the router: {cause}"));
        let state = self.state();
        let recorder = recorder.display();
        let own = format!(
            "node{place}: {state}, pid {pid}, release {release}, metrics on {metrics_port}, recorder in {recorder}"
        );
        Vec::from_iter([own].into_iter().chain(router).chain(failure)).into_iter()
    }
}

impl Status<'_> {
    /// How a prefill group's pages reach other groups.
    fn hand_off_route(&self, group: &Deployment, view: &GroupView) -> Option<String> {
        let config = Some(&group.config).filter(|config| config.role == Role::Prefill)?;
        let gpus = self.plan.supervisor_of(group).inventory.hardware.gpus().filter(|_| config.nccl_hand_off);
        let Some(gpus) = gpus else { return Some("host memory".into()) };
        Some(match (&gpus.nccl_problem, &view.links) {
            (Some(cause), _) | (_, Some(Receipt { error: Some(cause) })) => format!("host memory, since {cause}"),
            (None, Some(_)) => "nccl".into(),
            (None, None) => "host memory, until its first hand-off has connected NCCL".into(),
        })
    }

    fn to_json(&self) -> Value {
        let group = |(own, group): &(&Deployment, GroupView)| {
            let rank = |(rank, id): (usize, &u32)| json!({"pid": pid(*id), "node": own.config.node_of(rank)});
            json!({
                "name": group.name,
                "role": group.role_name(),
                "replica_of": own.config.set_name(),
                "model": self.plan.model_of(own).name(),
                "model_version": self.plan.model_of(own).version(),
                "node": own.config.node_of(0),
                "device": own.device(),
                "state": group.state_name(),
                "restarts": group.restarts,
                "last_failure": group.last_failure,
                "epoch": group.epoch,
                "queued": group.queued,
                "running": group.running,
                "ranks": Value::from_iter(group.rank_pids.iter().enumerate().map(rank)),
                "kv": {"total_tokens": group.total_tokens, "used_tokens": group.used_tokens, "cached_tokens": group.cached_tokens},
                "host_cache": {"total_tokens": group.host_total_tokens, "used_tokens": group.host_used_tokens},
                "disk_cache": own.config.disk_cache.as_ref().map(|cache| {
                    let hit_tokens = group.work.as_ref().and_then(|work| work.stats.as_ref()).map(|stats| stats.disk_hit_tokens);
                    json!({"folder": cache.folder, "bytes": cache.bytes, "hit_tokens": hit_tokens})
                }),
                "steps": group.steps,
                "preemptions": group.preemptions,
                "hand_off_route": self.hand_off_route(own, group),
                "hand_offs": group.hand_offs,
                "failed_hand_offs": group.failed_hand_offs,
            })
        };
        let config = &self.plan.config;
        let main = self.plan.main_agent();
        let router_node =
            self.nodes.iter().min_by_key(|node| (!node.agent.node.router, node.view.is_err(), node.agent.is_retiring));
        json!({
            "name": config.name,
            "model": config.models[0].path,
            "models": Value::from_iter(self.plan.models.iter().map(|model| json!({
                "name": model.name(),
                "weights": model.settings.origin(),
                "version": model.version(),
                "aliases": model.settings.aliases,
                "adapters": Value::from_iter(model.adapters.iter().map(|adapter| &*adapter.settings.name)),
            }))),
            "paused": self.plan.hold().is_some(),
            "device": self.plan.describe_hardware(main),
            "kernels": main.inventory.hardware.kernels(),
            "router": router_node.and_then(Node::router),
            "node_metrics": router_node.map(|node| &node.agent.metrics_port),
            "recorder": router_node.map(|node| &node.agent.recorder),
            "nodes": Value::from_iter(self.nodes.iter().map(Node::to_json)),
            "groups": Value::from_iter(self.groups.iter().map(group)),
        })
    }

    fn describe_model(&self, model: &PlannedModel) -> String {
        let settings = &model.settings;
        let list =
            |label: &str, names: Vec<&str>| (!names.is_empty()).then(|| format!("; {label} {}", names.join(", ")));
        let canary = settings.canary_of.as_ref().zip(settings.canary_share);
        let more = [
            list("groups", self.plan.groups_of(model).map(|group| &*group.config.name).collect()),
            list("aliases", settings.aliases.iter().map(String::as_str).collect()),
            list("adapters", model.adapters.iter().map(|adapter| &*adapter.settings.name).collect()),
            canary.map(|(of, share)| format!("; a canary for {:.1}% of {of}", 100.0 * share)),
            (!model.is_wanted).then(|| "; it is being replaced".into()),
        ];
        let from =
            Some(settings.origin()).filter(|origin| origin != model.name()).map(|origin| format!(", from {origin}"));
        printable(&format!(
            "model {}: version {}{}",
            model.name(),
            model.version(),
            String::from_iter([from].into_iter().chain(more).flatten())
        ))
    }

    fn to_text(&self) -> String {
        let config = &self.plan.config;
        let main = self.plan.main_agent();
        let row = |(own, group): &(&Deployment, GroupView)| {
            let [restarts, queued, running] =
                [group.restarts, group.queued, group.running].map(|count| count.to_string());
            let kv = format!("{}/{}", group.used_tokens, group.total_tokens);
            let on_host = if group.host_total_tokens > 0 {
                format!(" + {} on host", group.host_used_tokens)
            } else {
                String::new()
            };
            let node = |rank| if config.has_nodes() { format!("{}:", own.config.node_of(rank)) } else { String::new() };
            let pids = group.rank_pids.iter().enumerate().map(|(rank, id)| node(rank) + &show_pid(*id));
            let cached = format!("{}{on_host}", group.cached_tokens);
            let pids = pids.collect::<Vec<_>>().join(",");
            [
                group.name.clone(),
                group.role_name().into(),
                group.state_name().into(),
                restarts,
                queued,
                running,
                kv,
                cached,
                pids,
            ]
        };
        let heading = ["GROUP", "ROLE", "STATE", "RESTARTS", "QUEUED", "RUNNING", "KV TOKENS", "CACHED", "PIDS"];
        let kernels = main.inventory.hardware.kernels();
        let hardware = self.plan.describe_hardware(main);
        let paths = Vec::from_iter(config.models.iter().map(|model| &*model.path)).join(" and ");
        let mut lines = vec![format!("{}: {paths}, with {kernels} kernels on {hardware}", config.name)];
        lines.extend(self.plan.models.iter().map(|model| self.describe_model(model)));
        lines.extend(self.plan.pause.map(|_| "Generation is paused, until POST /continue_generation.".into()));
        lines.extend(self.nodes.iter().flat_map(Node::to_lines));
        lines.extend(bulkhead_agent::banner::admin_key_notice(config));
        lines.extend([String::new(), table(heading, self.groups.iter().map(row))]);
        let route = |(own, group): &(&Deployment, GroupView)| {
            Some(format!("hand-offs from {}: {}", group.name, self.hand_off_route(own, group)?))
        };
        lines.extend(self.groups.iter().filter(|(own, _)| own.ranks[0].card.is_some()).filter_map(route));
        let failure = |(_, group): &(_, GroupView)| {
            Some(format!("last failure in {}: {}", group.name, group.last_failure.as_ref()?))
        };
        lines.extend(self.groups.iter().filter_map(failure));
        lines.join("\n")
    }
}
