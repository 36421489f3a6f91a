//! What an agent leaves in the run folder for its children.

use serde::{Deserialize, Serialize};

use bulkhead_config::Config;
use bulkhead_planner::plan::Agent;

/// What an agent was started with. Its children read it, so that no later plan changes them.
#[derive(Clone, Serialize, Deserialize)]
pub struct AgentSpec {
    /// Its router's addresses are the ones that were bound.
    pub config: Config,
    pub agent: Agent,
}

impl AgentSpec {
    pub fn file(agent: u32) -> String {
        format!("agent-{agent}.json")
    }
}
