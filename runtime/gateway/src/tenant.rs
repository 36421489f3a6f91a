//! Who has sent a request, and what an operator allows them.

use std::sync::Arc;

use bulkhead_core::{Entitlement, Tenant};
use serde::{Deserialize, Serialize};

use crate::error::{Error, require};

/// The name that usage goes under when its key is no tenant's.
pub const DEFAULT_TENANT: &str = "default";
/// That of `clusterctl`'s own requests, where only tenants have keys.
pub const OPERATOR_TENANT: &str = "clusterctl";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TenantRules {
    pub name: String,
    pub tokens_per_minute: Option<u32>,
    pub max_running_requests: Option<u32>,
    pub weight: f64,
    /// With one, its requests' priorities count against other tenants' too.
    pub max_priority: Option<i32>,
    /// `None` allows every model and adapter.
    pub models: Option<Vec<String>>,
}

#[derive(Clone, Default)]
pub struct Caller {
    pub id: Tenant,
    /// Otherwise anyone could have sent its key.
    pub is_checked: bool,
    pub rules: Option<Arc<TenantRules>>,
}

impl Caller {
    pub fn name(&self) -> Option<&str> {
        self.rules.as_ref().map(|rules| &*rules.name)
    }

    pub fn may_use(&self, is_listed: impl Fn(&str) -> bool) -> bool {
        self.rules
            .as_ref()
            .and_then(|rules| rules.models.as_ref())
            .is_none_or(|all| all.iter().any(|name| is_listed(name)))
    }

    pub fn entitlement(&self, priority: i32) -> Result<Entitlement, Error> {
        let Some(rules) = &self.rules else { return Ok(Entitlement::default()) };
        let most = rules.max_priority.unwrap_or(i32::MAX);
        // A request that states none must not be refused for it.
        require!(
            priority <= most.max(0),
            "priority",
            "priority is {priority}, and tenant {} may ask for up to {most}",
            rules.name
        );
        let weight = (rules.weight * f64::from(Entitlement::USUAL_WEIGHT)).ceil() as u32;
        Ok(Entitlement { weight, precedence: rules.max_priority.map_or(0, |most| priority.min(most)) })
    }
}
