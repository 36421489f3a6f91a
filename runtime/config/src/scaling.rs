//! The `[scaling]` table.

use bulkhead_core::scaling::ScalingConfig;
use serde::Deserialize;

use crate::values::TimeSpan;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ScalingTable {
    target_wait: Option<TimeSpan>,
    up_after: Option<TimeSpan>,
    down_after: Option<TimeSpan>,
}

impl ScalingTable {
    pub fn resolve(self) -> ScalingConfig {
        let usual = ScalingConfig::default();
        ScalingConfig {
            target_wait: self.target_wait.map_or(usual.target_wait, |it| it.0),
            up_after: self.up_after.map_or(usual.up_after, |it| it.0),
            down_after: self.down_after.map_or(usual.down_after, |it| it.0),
        }
    }
}
