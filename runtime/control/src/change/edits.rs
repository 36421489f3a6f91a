//! What each edit of a change does to a plan.

use bulkhead_config::Config;
use bulkhead_core::AgentId;
use bulkhead_core::change::Edit;
use bulkhead_planner::inventory::Inventory;
use bulkhead_planner::plan::Plan;

pub(super) fn apply(edit: &Edit, plan: &Plan, target: &Plan) -> Plan {
    let mut next = plan.clone();
    match edit {
        Edit::Configure => {
            // Nodes that are leaving stay listed until they have stopped.
            let leaving = plan.config.nodes.iter().filter(|node| target.config.node(&node.name).is_none());
            let nodes = target.config.nodes.iter().chain(leaving).cloned().collect();
            next.config = Config { nodes, ..target.config.clone() };
            for model in &mut next.models {
                model.is_wanted = target.model(model.key).is_some();
                model.largest_pool = model.largest_pool.max(target.model(model.key).map_or(0, |it| it.largest_pool));
            }
            next.models.extend(target.models.iter().filter(|model| plan.model(model.key).is_none()).cloned());
            for (group, kept) in
                next.groups.iter_mut().filter_map(|group| target.group(group.id).map(|kept| (group, kept)))
            {
                group.config = kept.config.clone();
                group.is_draining = false;
            }
            for agent in &mut next.agents {
                target.find_agent(agent.id).inspect(|described| agent.inventory.update(&described.inventory));
            }
        }
        Edit::AddGroup(_) => unreachable!("room is made for a group as it is added"),
        Edit::DrainGroup(id) => next.groups.iter_mut().for_each(|group| group.is_draining |= group.id == id.0),
        Edit::RemoveGroup(id) => next.groups.retain(|group| group.id != id.0),
        Edit::RetireAgents(ids) => {
            next.agents.iter_mut().for_each(|agent| agent.is_retiring = ids.contains(&AgentId(agent.id)));
        }
        Edit::Conclude => {
            next.config = target.config.clone();
            next.models = target.models.clone();
            next.update_hold = None;
            next.changed_by = None;
            next.groups
                .iter_mut()
                .for_each(|group| group.pages = target.group(group.id).map_or(group.pages, |it| it.pages));
            next.agents.iter_mut().for_each(|agent| forget_unused(&mut agent.inventory, target));
            next.agents.retain(|agent| target.find_agent(agent.id).is_some());
            next.groups.sort_by_key(|group| target.groups.iter().position(|it| it.id == group.id));
        }
    }
    next
}

fn forget_unused(inventory: &mut Inventory, plan: &Plan) {
    inventory.models.retain_mut(|own| {
        let planned = plan.model(own.key());
        planned.inspect(|planned| own.adapters.retain(|adapter| planned.adapters.contains(adapter))).is_some()
    });
}
