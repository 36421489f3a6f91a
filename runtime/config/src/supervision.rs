//! The `[supervision]` table.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use toml::Value;

use crate::values::{TimeSpan, count, duration, duration_or_zero, value_types};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Supervision {
    pub watchdog: Duration,
    pub max_restarts: u32,
    pub drain_timeout: Duration,
    pub recovery_timeout: Duration,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SupervisionTable {
    watchdog: Option<Watchdog>,
    max_restarts: Option<Restarts>,
    drain_timeout: Option<DrainTimeout>,
    recovery_timeout: Option<TimeSpan>,
}

value_types! {
    Watchdog(Duration) = watchdog;
    Restarts(u32) = count(0..=u32::MAX);
    DrainTimeout(Duration) = duration_or_zero;
}

impl SupervisionTable {
    pub fn resolve(self) -> Supervision {
        Supervision {
            watchdog: self.watchdog.map_or(Duration::from_secs(10), |it| it.0),
            max_restarts: self.max_restarts.map_or(5, |it| it.0),
            drain_timeout: self.drain_timeout.map_or(Duration::from_secs(30), |it| it.0),
            recovery_timeout: self.recovery_timeout.map_or(Duration::from_secs(60), |it| it.0),
        }
    }
}

/// Ranks are probed on ticks of 100 ms, and a limit of only a few would fire on healthy ones.
pub fn watchdog(value: &Value) -> Result<Duration, String> {
    Some(duration(value)?).filter(|limit| *limit >= Duration::from_millis(500)).ok_or("must be at least 500ms".into())
}
