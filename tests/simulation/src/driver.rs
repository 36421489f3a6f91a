//! Gives a machine its ticks, and a clock that agrees with no other.

use std::time::Duration;

use bulkhead_core::{AwakeClock, Machine, TICK, Time};

use crate::network::{Mail, Network};

pub(crate) struct Driver<M> {
    pub machine: M,
    clock: AwakeClock,
    skew: Duration,
    tick: Box<dyn Fn() -> Mail>,
    tick_is_due: bool,
}

impl<M: Machine> Driver<M> {
    pub fn new(machine: M, network: &mut Network, tick: impl Fn() -> Mail + 'static) -> Self {
        let skew = Duration::from_secs(network.random.u64(..100_000));
        Self { machine, clock: AwakeClock::default(), skew, tick: Box::new(tick), tick_is_due: false }
    }

    /// `None` is the tick.
    pub fn run(&mut self, event: Option<M::Event>, network: &mut Network) -> Vec<M::Effect> {
        let now: Time = self.clock.read(network.now + network.slept + self.skew, self.tick_is_due);
        self.tick_is_due &= event.is_some();
        let effects = match event {
            Some(event) => self.machine.handle(event, now),
            None => self.machine.tick(now),
        };
        if !self.tick_is_due && self.machine.wants_ticks() {
            self.tick_is_due = true;
            network.after(TICK, (self.tick)());
        }
        effects
    }
}
