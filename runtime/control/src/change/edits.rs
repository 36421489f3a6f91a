//! What each edit of a change does to a plan.

use bulkhead_config::Config;
use bulkhead_core::AgentId;
use bulkhead_core::change::Edit;
use bulkhead_planner::plan::Plan;

pub(super) fn apply(edit: &Edit, plan: &Plan, target: &Plan) -> Plan {
    let mut next = plan.clone();
    match edit {
        Edit::Configure => {
            // Nodes that are leaving stay listed until they have stopped.
            let leaving = plan.config.nodes.iter().filter(|node| target.config.node(&node.name).is_none());
            let nodes = target.config.nodes.iter().chain(leaving).cloned().collect();
            next.config = Config { nodes, ..target.config.clone() };
            next.largest_pool = plan.largest_pool.max(target.largest_pool);
            next.groups.iter_mut().for_each(|group| group.is_draining &= target.group(group.id).is_none());
            for agent in &mut next.agents {
                target.find_agent(agent.id).inspect(|described| agent.inventory = described.inventory.clone());
            }
        }
        Edit::AddGroup(id) => next.groups.extend(target.group(id.0).cloned()),
        Edit::DrainGroup(id) => next.groups.iter_mut().for_each(|group| group.is_draining |= group.id == id.0),
        Edit::RemoveGroup(id) => next.groups.retain(|group| group.id != id.0),
        Edit::RetireAgents(ids) => {
            next.agents.iter_mut().for_each(|agent| agent.is_retiring = ids.contains(&AgentId(agent.id)));
        }
        Edit::Conclude => {
            next.config = target.config.clone();
            next.largest_pool = target.largest_pool;
            next.agents.retain(|agent| target.find_agent(agent.id).is_some());
            next.groups.sort_by_key(|group| target.groups.iter().position(|it| it.id == group.id));
        }
    }
    next
}
