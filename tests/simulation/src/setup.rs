//! What a simulated cluster is made of.

use std::time::Duration;

use bulkhead_core::kv::{CacheConfig, CacheLayout};
use bulkhead_core::router::Routing;
use bulkhead_core::scheduler::{CostModel, CostShape, Speculation};
use bulkhead_core::{Parallelism, Role};

#[derive(Clone, Debug)]
pub struct Setup {
    pub groups: Vec<GroupSetup>,
    pub speed: Speed,
    pub routing: Routing,
    pub first_token_budget: Option<Duration>,
    pub max_queued_requests: u32,
    pub max_queued_tokens: u64,
    pub has_multiple_keys: bool,
    pub watchdog: Duration,
    pub max_restarts: u32,
    pub recovery_timeout: Duration,
    pub slow_client_timeout: Duration,
    pub pages_per_send: u32,
    pub sends_at_once: usize,
    pub speculation: Option<Speculation>,
}

#[derive(Clone, Copy, Debug)]
pub struct GroupSetup {
    pub role: Role,
    pub parallelism: Parallelism,
    /// These four are for each pool.
    pub kv_tokens: u32,
    pub max_running: u32,
    pub max_chunk_tokens: u32,
    pub host_tokens: u32,
    pub writes_through: bool,
    /// All that have one share it.
    pub has_disk_cache: bool,
    /// The same for every group.
    pub layout: CacheLayout,
}

/// How long the ranks really take. A scheduler is told only the shape, and has to learn the rest.
#[derive(Clone, Copy, Debug)]
pub struct Speed {
    pub load: Duration,
    pub one_token_step_s: f64,
    pub token_s: f64,
    pub shape: CostShape,
}

impl Setup {
    /// The defaults of cluster.toml, with ranks that compute about a thousand prompt tokens a second.
    pub fn new(groups: impl IntoIterator<Item = GroupSetup>) -> Self {
        let shape = CostShape { attention: 2e-5, logits: 0.1, context: 1e-5, image: [1.0, 1e-4], drafter: 0.1 };
        Self {
            groups: groups.into_iter().collect(),
            speed: Speed { load: Duration::from_millis(500), one_token_step_s: 0.02, token_s: 0.001, shape },
            routing: Routing::CacheAware,
            first_token_budget: Some(Duration::from_secs(30)),
            max_queued_requests: 256,
            max_queued_tokens: 1 << 22,
            has_multiple_keys: false,
            watchdog: Duration::from_secs(10),
            max_restarts: 5,
            recovery_timeout: Duration::from_secs(60),
            slow_client_timeout: Duration::from_secs(75),
            pages_per_send: 8,
            sends_at_once: 1,
            speculation: None,
        }
    }
}

impl GroupSetup {
    pub fn new(role: Role, ranks: usize, kv_tokens: u32) -> Self {
        Self {
            role,
            parallelism: Parallelism::tensors(ranks),
            kv_tokens,
            max_running: 256,
            max_chunk_tokens: 2048,
            host_tokens: 0,
            writes_through: true,
            has_disk_cache: false,
            layout: CacheLayout::PLAIN,
        }
    }

    pub(crate) fn cache(&self) -> CacheConfig {
        let layout = self.layout;
        let host_pages = self.host_tokens / self.layout.page_tokens;
        let device_pages = layout.pool_for(self.kv_tokens);
        CacheConfig { layout, device_pages, host_pages, keeps_prefixes: true, writes_through: self.writes_through }
    }
}

impl Speed {
    pub(crate) fn cost(&self) -> CostModel {
        CostModel::calibrated(self.shape, self.one_token_step_s, self.token_s)
    }
}
