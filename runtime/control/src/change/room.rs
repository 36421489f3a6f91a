//! Makes room for a new group by shrinking pools, where stopping a group first would leave a model with none.

use std::time::Duration;

use anyhow::Context;
use bulkhead_agent::peers::answer;
use bulkhead_planner::budget::Budget;
use bulkhead_planner::plan::{Deployment, Plan};
use bulkhead_proto::internal::Empty;

use super::{Change, report};

const POLL: Duration = Duration::from_millis(100);

/// The only group of a model that `new` replaces with other weights.
fn sole_predecessor<'a>(plan: &'a Plan, new: &Deployment, target: &Plan) -> Option<&'a Deployment> {
    let model = target.model_of(new);
    let is_replaced = |old: &&Deployment| {
        let own = plan.model_of(old);
        let is_namesake = own.name() == model.name() || old.config.name == new.config.name;
        is_namesake && target.models.iter().all(|it| it.id != own.id) && plan.groups_of(own).count() == 1
    };
    plan.groups.iter().find(is_replaced).filter(|_| plan.groups.iter().all(|group| group.model != new.model))
}

/// `plan` has the target's models.
pub(super) fn fits(plan: &Plan, new: &Deployment, target: &Plan) -> bool {
    let mut both = plan.clone();
    both.groups.push(new.clone());
    Budget::of(&both).check().is_ok()
        || sole_predecessor(plan, new, target).is_some() && plan.with_room_for(new).is_ok()
}

/// What an operator should know before it begins. It is an error if a model cannot be swapped while it serves.
pub(super) fn foresee(plan: &Plan, target: &Plan) -> anyhow::Result<Vec<String>> {
    let mut lines = shrinkage(plan, target, "");
    for model in &target.models {
        let Some(new) = target.groups_of(model).next() else { continue };
        let Some(old) = sole_predecessor(plan, new, target) else { continue };
        let both = plan.with_room_for(new).with_context(|| {
            let [old, new] = [plan.model_of(old), model].map(|model| model.settings.origin());
            format!("nothing was changed, since {old} and {new} do not fit side by side; `down` and `up` swap them, with an outage")
        })?;
        lines.extend(shrinkage(plan, &both, "While both models run, "));
    }
    Ok(lines)
}

fn shrinkage(plan: &Plan, smaller: &Plan, when: &str) -> Vec<String> {
    let line = |old: &Deployment| {
        let new = smaller.group(old.id).filter(|new| new.pages < old.pages)?;
        let (name, [from, to]) = (&old.config.name, [old, new].map(|group| plan.longest_request(group)));
        let the = if when.is_empty() { "The" } else { "the" };
        Some(format!("{when}{the} KV pool of {name} shrinks from {from} to {to} tokens. Its streams pause for that."))
    };
    plan.groups.iter().filter_map(line).collect()
}

impl Change {
    /// Makes each pool as small as it is in `sized`. First the routers stop taking requests that would no longer fit,
    /// and those that they have end.
    pub(super) async fn shrink_pools(&mut self, sized: &Plan) -> anyhow::Result<()> {
        let mut shrunk = self.cluster.plan.clone();
        let mut models = Vec::new();
        for group in &mut shrunk.groups {
            if let Some(smaller) = sized.group(group.id).filter(|it| it.pages < group.pages) {
                report(&format!("Shrinking the KV pool of {}", group.config.name));
                group.pages = smaller.pages;
                models.push(group.model);
            }
        }
        if models.is_empty() {
            return Ok(());
        }
        shrunk.measure_pools(|model| models.contains(&model.key));
        self.publish(Plan { models: shrunk.models, ..self.cluster.plan.clone() }).await?;
        self.await_uptake().await?;
        while self.has_oversized_requests(&models).await {
            tokio::time::sleep(POLL).await;
        }
        self.publish(Plan { groups: shrunk.groups, ..self.cluster.plan.clone() }).await?;
        self.await_uptake().await
    }

    async fn has_oversized_requests(&self, keys: &[u64]) -> bool {
        let models = Vec::from_iter(keys.iter().filter_map(|key| self.cluster.plan.model(*key)));
        for agent in self.routers() {
            let requests = async { answer(self.cluster.peers.router(&agent)?.requests(Empty {})).await }.await;
            let mut requests = requests.into_iter().flat_map(|list| list.entries);
            if requests.any(|live| models.iter().any(|it| it.id == live.model && it.largest_pool < live.final_tokens)) {
                return true;
            }
        }
        false
    }

    pub(super) async fn add_group(&mut self, new: Deployment) -> anyhow::Result<()> {
        let both = self.cluster.plan.with_room_for(&new)?;
        self.shrink_pools(&both).await?;
        let mut next = self.cluster.plan.clone();
        let added = both.group(new.id).cloned().context("it was just added")?;
        let is_smaller = added.pages < new.pages;
        next.groups.push(added);
        next.measure_pools(|model| is_smaller && model.key == new.model);
        self.publish(next).await
    }
}
