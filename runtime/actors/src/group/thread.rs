//! The thread of one group's scheduler and KV cache manager, so that a group that is slow delays no other.

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

/// The thread ends when this is dropped.
pub struct GroupThread {
    pub runtime: Handle,
    _alive: oneshot::Sender<()>,
}

impl GroupThread {
    pub fn start() -> std::io::Result<Self> {
        let (alive, dropped) = oneshot::channel();
        let (started, runtime) = std::sync::mpsc::sync_channel(1);
        // The runtime is made on its own thread, since one cannot be dropped inside another.
        std::thread::Builder::new().name("scheduler".into()).spawn(move || {
            match Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    let _ = started.send(Ok(runtime.handle().clone()));
                    let _ = runtime.block_on(dropped);
                }
                Err(error) => _ = started.send(Err(error)),
            }
        })?;
        Ok(Self { runtime: runtime.recv().map_err(std::io::Error::other)??, _alive: alive })
    }
}
