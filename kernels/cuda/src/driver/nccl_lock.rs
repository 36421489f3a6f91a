//! NCCL allows one thread at a time to use a card's communicators, and their kernels may deadlock if they overlap. So a
//! thread holds its card's lock from its first call until the work is over. The lock is granted in the order of asking.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Device, Wait, poll};
use crate::Result;

/// Each one's card and number. The first for a card holds its lock.
static QUEUE: Mutex<Vec<(usize, u64)>> = Mutex::new(Vec::new());

pub struct NcclGuard(usize, u64);

impl NcclGuard {
    pub fn acquire(device: Device, wait: Wait) -> Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let guard = Self(device.ordinal, NEXT.fetch_add(1, Ordering::Relaxed));
        queue().push((guard.0, guard.1));
        poll(wait, || Ok(queue().iter().find(|(card, _)| *card == guard.0) == Some(&(guard.0, guard.1))))?;
        Ok(guard)
    }

    /// Whether another thread is waiting for it.
    pub fn is_wanted(&self) -> bool {
        queue().iter().any(|&(card, number)| card == self.0 && number != self.1)
    }
}

impl Drop for NcclGuard {
    fn drop(&mut self) {
        queue().retain(|(_, number)| *number != self.1);
    }
}

fn queue() -> std::sync::MutexGuard<'static, Vec<(usize, u64)>> {
    QUEUE.lock().expect("nothing panics under this lock")
}
