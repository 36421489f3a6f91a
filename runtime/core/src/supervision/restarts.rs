//! When to start something that failed again.

use std::collections::VecDeque;
use std::time::Duration;

use crate::Time;

const WINDOW: Duration = Duration::from_secs(60);
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// How long something that has used up its restarts is left alone.
pub const TIME_OUT: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct RestartBudget {
    per_minute: u32,
    recent: VecDeque<Time>,
    failures_in_a_row: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Restart {
    After(Duration),
    /// The budget is used up. Try again after [`TIME_OUT`].
    Exhausted,
}

impl RestartBudget {
    pub fn new(per_minute: u32) -> Self {
        Self { per_minute, recent: VecDeque::new(), failures_in_a_row: 0 }
    }

    /// The first failure of something that worked is restarted at once. Failures to come back are backed off.
    pub fn failed(&mut self, now: Time) -> Restart {
        self.recent.retain(|at| now - *at < WINDOW);
        if self.recent.len() >= self.per_minute as usize {
            return Restart::Exhausted;
        }
        self.recent.push_back(now);
        self.failures_in_a_row += 1;
        Restart::After(match self.failures_in_a_row {
            1 => Duration::ZERO,
            failures => (FIRST_BACKOFF * (1 << (failures - 2).min(16))).min(MAX_BACKOFF),
        })
    }

    pub fn recovered(&mut self) {
        self.failures_in_a_row = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backoff_doubles_until_recovery_and_the_budget_refills_in_a_minute() {
        let mut budget = RestartBudget::new(5);
        let start = Time::default();
        let after = |millis| Restart::After(Duration::from_millis(millis));
        assert_eq!([(); 4].map(|()| budget.failed(start)), [0, 100, 200, 400].map(after));
        budget.recovered();
        assert_eq!([(); 2].map(|()| budget.failed(start)), [after(0), Restart::Exhausted]);
        assert_eq!(budget.failed(start + WINDOW), after(100));
    }
}
