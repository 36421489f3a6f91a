//! What `/health` and `/ready` say. Being busy is neither unhealthy nor unready.

use std::collections::BTreeMap;

use bulkhead_core::GroupId;
use bulkhead_proto::internal::{ClusterView, GroupState, GroupView};

#[derive(Clone, Debug)]
pub struct Health {
    /// Why the cluster is unwell: a group has work and makes no progress, or every group has been given up on.
    pub trouble: Option<String>,
    /// Why it should be sent no requests.
    pub not_ready: Option<String>,
    /// Another router has taken its place.
    pub is_retiring: bool,
    /// Generation is paused, or weights are being replaced.
    pub holds_requests: bool,
    /// By the key of their model: the groups that take new requests, or will in a moment.
    pub serving_groups: BTreeMap<u64, u32>,
    has_started: bool,
}

impl Default for Health {
    fn default() -> Self {
        let not_ready = Some("the router is starting".into());
        Self {
            trouble: None,
            not_ready,
            is_retiring: false,
            holds_requests: false,
            serving_groups: BTreeMap::new(),
            has_started: false,
        }
    }
}

impl Health {
    pub fn problem(&self) -> Option<String> {
        self.trouble.clone().or(self.not_ready.clone())
    }

    /// Its groups' schedulers are in that process too.
    pub(super) fn lose_node(&mut self) {
        let why = Some("the node supervisor does not answer".to_owned());
        self.trouble = why.clone();
        self.not_ready = why;
    }

    pub(super) fn update(&mut self, view: &ClusterView, is_attached: impl Fn(GroupId) -> bool) {
        if view.terms.is_none() {
            return;
        }
        self.is_retiring = view.retiring;
        self.holds_requests = view.terms.as_ref().is_some_and(|terms| terms.hold.is_some());
        self.serving_groups.clear();
        let up = view.groups.iter().filter(|group| matches!(group.state(), GroupState::Ready | GroupState::Restarting));
        for terms in up.filter_map(|group| group.terms.as_ref()).filter(|terms| !terms.draining) {
            *self.serving_groups.entry(terms.model_key).or_default() += 1;
        }
        let mut groups = view.groups.iter().map(|group| (GroupId(group.id), group));
        let serves = |(id, group): (GroupId, &GroupView)| is_attached(id) && !group.stalled;
        let is_starting = |(id, group): &(GroupId, &GroupView)| match group.state() {
            GroupState::Starting | GroupState::Ready => !self.has_started && !is_attached(*id),
            GroupState::Restarting | GroupState::OutOfService => false,
        };
        let starting = groups.clone().find(is_starting);
        self.has_started = starting.is_none();
        self.not_ready = match starting {
            _ if view.draining => Some("the server is shutting down".into()),
            Some((_, group)) => Some(format!("group {} is starting", group.name)),
            None => (!groups.any(serves)).then(|| format!("no group is serving{}", last_failure(view))),
        };
        let is_out = |group: &GroupView| group.state() == GroupState::OutOfService;
        self.trouble = match view.groups.iter().find(|group| group.stalled) {
            Some(group) => Some(format!("group {} has work and is making no progress", group.name)),
            None => (!view.groups.is_empty() && view.groups.iter().all(is_out))
                .then(|| format!("every group is out of service{}", last_failure(view))),
        };
    }
}

/// Anyone may ask, so it has no more than where to look: a cause may name a file.
fn last_failure(view: &ClusterView) -> String {
    let failed = view.groups.iter().find(|group| group.last_failure.is_some());
    failed.map(|group| format!("; `clusterctl status` says why {} failed", group.name)).unwrap_or_default()
}
