//! The host's side of the steps that are under way. There are at most two, and only the older has been sampled.

use super::staging::Staging;
use crate::Result;
use crate::driver::{Device, Pinned};
use crate::kernels::arguments::{RESULT_PLACES, Scored};

const BATCH_BYTES: usize = 4 << 20;
/// For 256 samples, each with a mask and a set of repeated tokens, in a vocabulary of 262,144.
const SAMPLES_BYTES: usize = 20 << 20;

pub struct InFlight {
    /// Steps that have been queued and not collected.
    pub steps: usize,
    /// The newer step's, and the older one's.
    pub batches: [Staging; 2],
    pub samples: Staging,
    /// The newer step's.
    pub is_dependent: bool,
    /// For each sample of the sampled step: see [`crate::ops::sample::reported`].
    pub reported: Vec<Option<usize>>,
    pub results: Pinned,
}

impl InFlight {
    pub fn new(device: Device, max_rows: usize) -> Result<Self> {
        Ok(Self {
            steps: 0,
            batches: [Staging::new(device, BATCH_BYTES)?, Staging::new(device, BATCH_BYTES)?],
            samples: Staging::new(device, SAMPLES_BYTES)?,
            is_dependent: false,
            reported: Vec::new(),
            results: Pinned::new(device, max_rows * size_of::<[Scored; RESULT_PLACES]>())?,
        })
    }
}
