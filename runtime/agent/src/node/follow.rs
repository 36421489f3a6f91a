//! Applies each change of a bundle's file to the running cluster. That is how a new Secret rolls on Kubernetes.

use std::convert::Infallible;
use std::time::Duration;

use super::AgentState;
use super::autoscale::has_the_turn;
use super::plan_store::PlanStore;
use crate::amendment::Amendment;
use crate::bundle::Bundle;
use crate::peers::Peers;

const POLL: Duration = Duration::from_secs(1);
/// A change that fails loads weights and rolls back, so it is not tried often, unless the file changes.
const POLLS_AFTER_FAILURE: u32 = 300;

pub(super) async fn run(state: &AgentState, plan_store: &PlanStore) -> Infallible {
    let Some(path) = &state.followed else { return std::future::pending().await };
    let peers = Peers::default();
    let (mut tried, mut polls_to_retry) = (Vec::new(), None::<u32>);
    loop {
        tokio::time::sleep(POLL).await;
        polls_to_retry = polls_to_retry.map(|polls| polls.saturating_sub(1));
        let (Ok(text), Some(held)) = (std::fs::read(path), plan_store.edition()) else { continue };
        if text == tried && polls_to_retry != Some(0)
            || !has_the_turn(&held.plan, &state.agent_spec.agent, &peers).await
        {
            continue;
        }
        let outcome =
            async { plan_store.carry_out(Amendment::Follow(Box::new(Bundle::load(path)?.config))).await }.await;
        match &outcome {
            Ok(()) => tracing::info!("the cluster is as {} says", path.display()),
            Err(error) => tracing::error!("the cluster cannot be made as {} says: {error:#}", path.display()),
        }
        let was_overtaken = |error: &anyhow::Error| error.to_string().contains(&crate::peers::Overtaken.to_string());
        polls_to_retry = outcome.err().map(|error| if was_overtaken(&error) { 1 } else { POLLS_AFTER_FAILURE });
        tried = text;
    }
}
