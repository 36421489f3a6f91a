//! Deletes a node's copies of tokenizers and adapters, once they have left the plan and no request has them.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use bulkhead_planner::plan::Plan;

use super::plan_store::PlanStore;
use crate::peers::{Absent, Peers};
use crate::run_dir::{RunDir, delete};

const POLL: Duration = Duration::from_secs(1);
/// For one that was made for a change that has not begun.
const PATIENCE: Duration = Duration::from_hours(1);

pub(super) async fn keep_tidy(run_dir: &RunDir, plan_store: &PlanStore) -> Infallible {
    let peers = Peers::default();
    let mut plans = plan_store.held.subscribe();
    // When each was last seen in a plan.
    let mut planned = BTreeMap::<u64, SystemTime>::new();
    loop {
        let held = plans.borrow_and_update().clone();
        let Some(plan) = held.as_ref().map(|held| &held.plan) else { return std::future::pending().await };
        let needed = ids_in(plan);
        planned.extend(needed.iter().map(|id| (*id, SystemTime::now())));
        let all = copies(run_dir);
        planned.retain(|id, _| all.iter().any(|(own, ..)| own == id));
        let spare = Vec::from_iter(all.iter().filter(|(id, ..)| !needed.contains(id)));
        if spare.is_empty() {
            let _ = plans.changed().await;
            continue;
        }
        if let Some(in_use) = ids_in_use(plan, &peers).await.filter(|_| !plans.has_changed().unwrap_or(true)) {
            // Another change may have written it again since.
            for (id, path, written) in copies(run_dir) {
                let is_stale = planned.get(&id).is_some_and(|seen| *seen > written)
                    || written.elapsed().is_ok_and(|age| age > PATIENCE);
                if is_stale && !needed.contains(&id) && !in_use.contains(&id) {
                    delete(&path);
                }
            }
        }
        let _ = tokio::time::timeout(POLL, plans.changed()).await;
    }
}

fn ids_in(plan: &Plan) -> BTreeSet<u64> {
    let planned = plan.models.iter().map(|model| (model.key, &model.adapters));
    let local =
        plan.agents.iter().flat_map(|agent| &agent.inventory.models).map(|model| (model.key(), &model.adapters));
    planned.chain(local).flat_map(|(key, adapters)| adapters.iter().map(|adapter| adapter.id).chain([key])).collect()
}

/// Each with its id, and when it was written.
fn copies(run_dir: &RunDir) -> Vec<(u64, PathBuf, SystemTime)> {
    let copy = |entry: std::fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        let id = name.strip_prefix("model-").or(name.strip_prefix("adapter-"))?.split('.').next()?;
        Some((u64::from_str_radix(id, 16).ok()?, entry.path(), entry.metadata().ok()?.modified().ok()?))
    };
    std::fs::read_dir(&run_dir.0).into_iter().flatten().flatten().filter_map(copy).collect()
}

/// `None` while a router may have more than it says.
async fn ids_in_use(plan: &Plan, peers: &Peers) -> Option<Vec<u64>> {
    let mut all = Vec::new();
    for agent in plan.agents.iter().filter(|agent| agent.node.router) {
        match peers.holdings(agent).await {
            Ok(holdings) if holdings.catalog == plan.catalog().digest => all.extend(holdings.in_use),
            Err(error) if error.is::<Absent>() => {}
            _ => return None,
        }
    }
    Some(all)
}
