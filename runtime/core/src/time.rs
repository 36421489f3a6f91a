//! Time as an argument. No `Time` ever crosses between processes, so their clocks need not agree.

use std::ops::{Add, Sub};
use std::time::Duration;

/// How often a machine with timers is ticked.
pub const TICK: Duration = Duration::from_millis(100);

/// An instant on one machine's own clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub Duration);

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, later: Duration) -> Self {
        Self(self.0.saturating_add(later))
    }
}

impl Sub for Time {
    type Output = Duration;

    /// Zero if `earlier` is in fact later.
    fn sub(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

/// A clock that leaves out time during which its owner did not run.
///
/// When a laptop sleeps or a virtual machine is paused, every peer seems to have been silent. Nobody was listening.
#[derive(Debug, Default)]
pub struct AwakeClock {
    last_reading: Duration,
    now: Time,
}

impl AwakeClock {
    /// `ticking` says that a tick was due, so a long gap since the last reading means that the owner was stopped.
    pub fn read(&mut self, system_clock: Duration, ticking: bool) -> Time {
        let gap = system_clock.saturating_sub(std::mem::replace(&mut self.last_reading, system_clock));
        self.now = self.now + if ticking { gap.min(2 * TICK) } else { gap };
        self.now
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sleep_is_left_out_but_idleness_is_not() {
        let mut clock = AwakeClock::default();
        let hour = Duration::from_secs(3600);
        assert_eq!(clock.read(TICK, true), Time(TICK));
        assert_eq!(clock.read(hour, true), Time(3 * TICK));
        assert_eq!(clock.read(2 * hour, false), Time(3 * TICK + hour));
    }
}
