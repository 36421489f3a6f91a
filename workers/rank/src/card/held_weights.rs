//! The node's agent holds a rank's weights on its card, so that the next rank in its place need not load them.
//!
//! It holds only weights that have served a step, and none after an error of the card. So a card that may have failed
//! is checked and loaded afresh.

use std::os::fd::{OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard};

use bulkhead_cuda::{Kernels, WeightLayout, WeightStore};
use bulkhead_platform::DescriptorHolder;

pub struct HeldWeights {
    holder: DescriptorHolder,
    /// See [`crate::Loadout::weights_serial`].
    serial: u64,
    /// Until they have served a step.
    loaded: Mutex<Option<Sealed>>,
}

type Sealed = (WeightLayout, Vec<OwnedFd>);

impl HeldWeights {
    pub fn inherit(fds: [RawFd; 2], serial: u64) -> std::io::Result<Self> {
        Ok(Self { holder: DescriptorHolder::inherit(fds)?, serial, loaded: Mutex::default() })
    }

    /// Those of the last rank. If this fails, the next rank finds none.
    pub(super) fn map(&self, kernels: &Kernels) -> anyhow::Result<Option<WeightStore>> {
        let Some((description, blocks)) = self.holder.take() else { return Ok(None) };
        let (serial, layout): (u64, _) = serde_json::from_slice(&description)?;
        Ok((serial == self.serial).then(|| WeightStore::filled(kernels, layout, blocks)).transpose()?)
    }

    pub(super) fn loaded(&self, store: &WeightStore) -> anyhow::Result<()> {
        *self.lock() = Some(store.seal()?);
        Ok(())
    }

    /// After each step. Only the first does anything.
    pub fn confirm(&self) -> std::io::Result<()> {
        let mut loaded = self.lock();
        let Some((layout, blocks)) = loaded.take() else { return Ok(()) };
        self.holder.put(&serde_json::to_vec(&(self.serial, layout))?, &blocks)
    }

    pub fn discard(&self) {
        self.lock().take();
        self.holder.take();
    }

    fn lock(&self) -> MutexGuard<'_, Option<Sealed>> {
        self.loaded.lock().expect("a panic ends the process")
    }
}
