//! `clusterctl requests`: the routers' requests, joined with what their groups know of them.

use std::collections::HashMap;

use anyhow::ensure;
use bulkhead_core::scheduler::Phase;
use bulkhead_proto::internal::{Empty, Live};
use futures::future::join_all;
use serde_json::{Value, json};

use super::table;
use bulkhead_agent::peers::answer;
use bulkhead_agent::say;
use bulkhead_control::running::Running;
use bulkhead_planner::plan::Agent;

#[derive(clap::Args)]
pub struct Options {
    /// Print JSON, for programs
    #[arg(long)]
    json: bool,
}

pub async fn run(name: &str, options: &Options) -> anyhow::Result<()> {
    let cluster = Running::find(name).await?;
    let Running { plan, peers, .. } = &cluster;
    let of_router = async |agent: &Agent| answer(peers.router(agent)?.requests(Empty {})).await;
    let of_node = async |agent: &Agent| answer(peers.node(agent)?.sub_requests(Empty {})).await;
    let (requests, sub_requests) =
        tokio::join!(join_all(cluster.routers().map(of_router)), join_all(plan.agents.iter().map(of_node)));
    ensure!(requests.iter().any(Result::is_ok), "the router does not answer; `clusterctl status` shows its state");
    let mut sub_requests: Vec<_> = sub_requests.into_iter().flatten().flat_map(|list| list.entries).collect();
    // Of a hand-off's two sub-requests, the one that holds the request up comes last.
    sub_requests.sort_by_key(|sub_request| {
        (sub_request.stage != Phase::AwaitingPrefill.name(), sub_request.stage != Phase::Receiving.name())
    });
    let sub_requests: HashMap<_, _> =
        sub_requests.into_iter().map(|sub_request| (sub_request.attempt, sub_request)).collect();
    let joined = requests.into_iter().flatten().flat_map(|list| list.entries).map(|request| {
        match sub_requests.get(&request.attempt).cloned() {
            Some(Live { stage, waits_for, group, .. }) => Live { stage, waits_for, group, ..request },
            None => request,
        }
    });
    let group = |live: &Live| Some(&*plan.group(live.group?)?.config.name);
    let model = |live: &Live| Some(plan.models.iter().find(|model| model.id == live.model)?.name());
    let tenant = |live: &Live| Some(live.tenant.clone()).filter(|name| !name.is_empty());
    if options.json {
        let entry = |live: Live| {
            json!({
                "id": live.id,
                "tenant": tenant(&live),
                "model": model(&live),
                "age_s": live.age_s,
                "prompt_tokens": live.prompt_tokens,
                "generated_tokens": live.generated_tokens,
                "group": group(&live),
                "stage": live.stage,
                "waits_for": live.waits_for,
            })
        };
        return Ok(say!("{:#}", json!({"requests": Value::from_iter(joined.map(entry))}))?);
    }
    let row = |live: Live| {
        let [prompt, output] = [live.prompt_tokens, live.generated_tokens].map(|count| count.to_string());
        let group = group(&live).unwrap_or("-").into();
        let tenant = tenant(&live).unwrap_or("-".into());
        [live.id, tenant, format!("{:.1}s", live.age_s), prompt, output, group, live.stage, live.waits_for]
    };
    Ok(say!("{}", table(["ID", "TENANT", "AGE", "PROMPT", "OUTPUT", "GROUP", "STAGE", "WAITS FOR"], joined.map(row)))?)
}
