//! What a cluster prints when it is ready.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use crate::run_dir::RunDir;
use bulkhead_config::Config;
use bulkhead_planner::plan::{Agent, Plan};

pub fn greeting(plan: &Plan, took: Duration) -> String {
    let config = &plan.config;
    let main = plan.main_agent();
    let agents = plan.present_agents();
    let model = Vec::from_iter(config.models.iter().map(|model| &*model.path)).join(" and ");
    let kernels = main.inventory.hardware.kernels();
    let hardware = plan.describe_hardware(main);
    let mut text = format!("Ready in {:.1}s: {model}, with {kernels} kernels on {hardware}.\n", took.as_secs_f64());
    let routers: Vec<_> = agents.iter().filter_map(|agent| Some((agent, agent.router_ports.as_ref()?))).collect();
    for (agent, [http, grpc]) in &routers {
        let node = if config.has_nodes() { format!("On {}, ", agent.node.name) } else { String::new() };
        text += &format!("{node}HTTP is on {http}, and gRPC on {grpc}.\n");
    }
    text.extend(admin_key_notice(config).map(|notice| notice + "\n"));
    let Some((agent, [http, _])) = routers.first() else { return text };
    let url = format!("{}://{}", if config.router.tls.is_some() { "https" } else { "http" }, reachable(agent, http));
    let key = if config.router.has_keys() { " -H \"Authorization: Bearer $API_KEY\"" } else { "" };
    let (route, body) = match plan.default_model().shape.pooling() {
        None => (
            "chat/completions",
            r#"{"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 100, "stream": true}"#,
        ),
        Some(pooling) if pooling.is_reranker => {
            ("rerank", r#"{"query": "Why is the sky blue?", "documents": ["Air scatters blue light.", "Cats purr."]}"#)
        }
        Some(_) => ("embeddings", r#"{"input": "Why is the sky blue?"}"#),
    };
    format!(
        "{} Watch it at {url}/ui, and try:\n\ncurl -N {url}/v1/{route}{key} -H 'Content-Type: application/json' -d '{body}'\n",
        text.trim_end()
    )
}

pub fn admin_key_notice(config: &Config) -> Option<String> {
    config.router.admin_key_in_use()?;
    let file = RunDir::of(&config.name).ok()?.admin_key();
    let place = if config.has_nodes() { " on each node" } else { "" };
    Some(format!("An API key is not an admin key. One has been made, and is in {}{place}.", file.display()))
}

/// A port on every address is reached by the node's own.
fn reachable(agent: &Agent, bound: &str) -> String {
    let Some(mut address) = bound.parse::<SocketAddr>().ok().filter(|it| it.ip().is_unspecified()) else {
        return bound.into();
    };
    address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    let host = agent.node.address.as_deref().and_then(|gate| gate.rsplit_once(':'));
    host.map_or(address.to_string(), |(host, _)| format!("{host}:{}", address.port()))
}
