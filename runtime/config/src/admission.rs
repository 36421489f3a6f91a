//! The `[admission]` table.

use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::values::{choice, count, duration, value_types};

pub const QUEUED: RangeInclusive<u32> = 1..=1 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Admission {
    pub max_queued_requests: u32,
    pub max_queued_tokens: u32,
    pub first_token_budget: Option<Duration>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AdmissionTable {
    max_queued_requests: Option<QueuedRequests>,
    max_queued_tokens: Option<QueuedTokens>,
    first_token_budget: Option<Budget>,
}

value_types! {
    QueuedRequests(u32) = count(QUEUED);
    QueuedTokens(u32) = count(1..=u32::MAX);
    Budget(Option<Duration>) = |value| choice(&[("off", None)])(value).or_else(|_| duration(value).map(Some));
}

impl AdmissionTable {
    pub fn resolve(self) -> Admission {
        Admission {
            max_queued_requests: self.max_queued_requests.map_or(256, |it| it.0),
            max_queued_tokens: self.max_queued_tokens.map_or(1 << 22, |it| it.0),
            first_token_budget: self.first_token_budget.map_or(Some(Duration::from_secs(30)), |it| it.0),
        }
    }
}
