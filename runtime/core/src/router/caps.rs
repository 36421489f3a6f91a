//! The hard caps on requests that have no first token yet, over all of a model's groups. Each router has its share of them.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::protocol::{Refusal, RefusalReason};
use crate::{RequestId, Tenant, Time};

/// For this long after one tenant is turned away, the others may take only their share of the places.
const RIVALRY: Duration = Duration::from_secs(30);
/// Where there are several keys, one part in this many of each cap is kept for those that have less than that.
const RESERVED_PART: u64 = 8;
const MAX_REMEMBERED_TENANTS: usize = 1024;

#[derive(Debug)]
pub(super) struct AdmissionCaps {
    max_requests: usize,
    max_tokens: u64,
    has_multiple_keys: bool,
    inside: BTreeMap<RequestId, Admitted>,
    tokens: u64,
    /// When each was last turned away, and its weight.
    refused: BTreeMap<Tenant, (Time, u32)>,
    /// A moving average of the time from admission to a first token.
    typical_stay: Duration,
}

#[derive(Debug)]
struct Admitted {
    tenant: Tenant,
    tokens: u64,
    entered: Time,
}

impl AdmissionCaps {
    pub fn new(max_requests: u32, max_tokens: u64, has_multiple_keys: bool) -> Self {
        let inside = BTreeMap::new();
        let refused = BTreeMap::new();
        Self {
            max_requests: max_requests as usize,
            max_tokens,
            has_multiple_keys,
            inside,
            tokens: 0,
            refused,
            typical_stay: Duration::ZERO,
        }
    }

    /// Those who are inside stay.
    pub fn resize(&mut self, max_requests: u32, max_tokens: u64, has_multiple_keys: bool) {
        self.max_requests = max_requests as usize;
        self.max_tokens = max_tokens;
        self.has_multiple_keys = has_multiple_keys;
    }

    pub fn enter(
        &mut self,
        request: RequestId,
        (tenant, weight): (Tenant, u32),
        tokens: u32,
        now: Time,
    ) -> Result<(), Refusal> {
        let tokens = u64::from(tokens);
        self.refused.retain(|_, (refused_at, _)| now - *refused_at < RIVALRY);
        let (reason, why) = if self.inside.len() >= self.max_requests {
            (
                RefusalReason::QueueCap,
                format!("the queue is at admission.max_queued_requests ({} for this router)", self.max_requests),
            )
        } else if self.tokens + tokens > self.max_tokens {
            (
                RefusalReason::QueueCap,
                format!("this prompt would pass admission.max_queued_tokens ({} for this router)", self.max_tokens),
            )
        } else if self.exceeds_share((tenant, weight), tokens) || self.takes_reserve(tenant, tokens) {
            let why = "this API key has its share of admission.max_queued_requests or max_queued_tokens";
            (RefusalReason::FairShare, why.to_owned())
        } else {
            self.inside.insert(request, Admitted { tenant, tokens, entered: now });
            self.tokens += tokens;
            return Ok(());
        };
        // A prompt of over half the cap would not fit in a share either.
        let is_for_others =
            tokens <= self.max_tokens / 2 && self.inside.values().any(|visitor| visitor.tenant != tenant);
        if is_for_others && self.refused.len() < MAX_REMEMBERED_TENANTS {
            self.refused.insert(tenant, (now, weight));
        }
        let message = format!("{why}; {} requests with {} prompt tokens are queued", self.inside.len(), self.tokens);
        // By Little's law, that is how often a place comes free.
        Err(Refusal { reason, retry_after: self.typical_stay / self.inside.len().max(1) as u32, message })
    }

    /// `served_at` is when its first token came, if it did.
    pub fn leave(&mut self, request: RequestId, served_at: Option<Time>) {
        let Some(visitor) = self.inside.remove(&request) else { return };
        self.tokens -= visitor.tokens;
        if let Some(now) = served_at {
            self.typical_stay = (3 * self.typical_stay + (now - visitor.entered)) / 4;
        }
    }

    fn takes_reserve(&self, tenant: Tenant, tokens: u64) -> bool {
        let own = || self.inside.values().filter(|visitor| visitor.tenant == tenant);
        let takes =
            |own: u64, all: u64, cap: u64| own >= (cap / RESERVED_PART).max(1) && all > cap - cap / RESERVED_PART;
        self.has_multiple_keys
            && (takes(own().count() as u64, self.inside.len() as u64 + 1, self.max_requests as u64)
                || takes(own().map(|visitor| visitor.tokens).sum(), self.tokens + tokens, self.max_tokens))
    }

    fn exceeds_share(&self, (tenant, weight): (Tenant, u32), tokens: u64) -> bool {
        let others: u32 = self.refused.iter().filter(|(other, _)| **other != tenant).map(|(_, own)| own.1).sum();
        let share = |cap: u64| cap * u64::from(weight) / u64::from(weight + others);
        let own = || self.inside.values().filter(|visitor| visitor.tenant == tenant);
        others > 0
            && own().next().is_some()
            && (own().count() as u64 >= share(self.max_requests as u64)
                || own().map(|visitor| visitor.tokens).sum::<u64>() + tokens > share(self.max_tokens))
    }

    pub fn is_empty(&self) -> bool {
        self.inside.is_empty()
    }
}
