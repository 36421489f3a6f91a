//! Carries a step's activations from one stage of a pipeline to the next, through the hosts. Each rank talks to the one
//! in the same place of the next stage.

use bulkhead_models::Shard;
use bulkhead_ops::Aborted;
use bytes::Bytes;

use super::Streams;

pub struct StageLink {
    pub shard: Shard,
    /// To the next stage, if there is one.
    pub streams: Streams,
}

impl StageLink {
    /// `None` in the first stage.
    pub fn receive(&self) -> Result<Option<Vec<f32>>, Aborted> {
        let Some(peer) = self.shard.rank.checked_sub(self.shard.parallelism.tp) else { return Ok(None) };
        let mut bytes = Vec::new();
        self.streams.receive(peer, &mut bytes).map(|()| Some(bytemuck::pod_collect_to_vec(&bytes)))
    }

    pub fn send(&self, values: &[f32]) {
        let bytes = Bytes::copy_from_slice(bytemuck::cast_slice(values));
        self.streams.send(self.shard.rank + self.shard.parallelism.tp, &bytes);
    }
}
