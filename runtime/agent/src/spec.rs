//! What an agent leaves in the run folder for its children.

use serde::{Deserialize, Serialize};

use crate::run_dir::RunDir;
use bulkhead_config::Config;
use bulkhead_config::folders::write_private;
use bulkhead_planner::model;
use bulkhead_planner::plan::Agent;

/// What an agent was started with. Its children read it, so that no later plan changes them.
#[derive(Clone, Serialize, Deserialize)]
pub struct AgentSpec {
    /// Its router's addresses are the ones that were bound.
    pub config: Config,
    pub agent: Agent,
    pub vocabulary: u32,
    pub page_tokens: u32,
    pub send_bytes: usize,
}

impl AgentSpec {
    pub fn file(agent: u32) -> String {
        format!("agent-{agent}.json")
    }

    /// Loads the tokenizer and the chat template, and leaves the tokens' bytes where grammar workers look for them.
    pub fn language(&self, run_dir: &RunDir) -> anyhow::Result<bulkhead_gateway::Language> {
        let load = |folder| model::language(&self.config.model, &self.agent.inventory.model, self.vocabulary, folder);
        // An error should name the user's own file, and not the copy.
        let language = load(&run_dir.0).map_err(|error| load(&self.agent.inventory.folder).err().unwrap_or(error))?;
        if !run_dir.vocabulary(self.agent.id).exists() {
            write_private(&run_dir.vocabulary(self.agent.id), &serde_json::to_string(&language.for_grammars())?)?;
        }
        Ok(language)
    }
}
