//! The signals that ask a process in the foreground to stop.

use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Signals {
    interrupt: Signal,
    terminate: Signal,
    hang_up: Option<Signal>,
}

impl Signals {
    /// SIGHUP is among them, unless it is ignored, as under `nohup`.
    pub fn new() -> std::io::Result<Self> {
        let heeds_hang_up = !bulkhead_platform::ignores_signal(SignalKind::hangup().as_raw_value());
        Ok(Self { hang_up: heeds_hang_up.then(|| signal(SignalKind::hangup())).transpose()?, ..Self::from_a_person()? })
    }

    /// A lost terminal then ends this process alone.
    pub fn from_a_person() -> std::io::Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            hang_up: None,
        })
    }

    pub async fn next(&mut self) {
        let hang_up = async { self.hang_up.as_mut()?.recv().await };
        tokio::select! { _ = self.interrupt.recv() => (), _ = self.terminate.recv() => (), Some(()) = hang_up => () }
    }
}
