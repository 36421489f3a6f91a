//! What telemetry needs to know of the node that it runs on.

use crate::record::Sample;

pub trait NodeInfo: Send + Sync {
    /// How the router and the groups are now.
    fn sample(&self) -> Sample;

    /// This node's name, in a cluster that has several.
    fn node(&self) -> Option<String>;

    /// `telemetry.log_requests`.
    fn logs_requests(&self) -> Option<bool>;

    /// For each of its models, by name: the size of one token's KV. The default model is the first.
    fn token_bytes(&self) -> Vec<(String, u64)>;

    /// The ids of those that this node supervises.
    fn groups_here(&self) -> Vec<u32>;

    /// Those that the cluster uses here: CUDA's number for each, and its PCI address.
    fn cards(&self) -> Vec<(u32, String)>;

    /// The address of the observatory that this one is to replace.
    fn predecessor(&self) -> Option<String>;

    /// Each one's name, and its observatory's address.
    fn other_nodes(&self) -> Vec<(String, String)>;
}
