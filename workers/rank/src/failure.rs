//! The one way out for a rank whose device has failed, on whichever thread that shows.

use std::sync::Arc;

use crate::card::HeldWeights;
use crate::{Device, RankConfig};

#[derive(Clone)]
pub struct DeviceFailure {
    card: Option<(usize, Arc<HeldWeights>)>,
    give_up: fn(&str) -> !,
}

impl DeviceFailure {
    pub fn new(config: &RankConfig, held: Option<Arc<HeldWeights>>) -> Self {
        let ordinal = if let Device::Cuda(gpu) = &config.device { Some(gpu.ordinal) } else { None };
        Self { card: ordinal.zip(held), give_up: config.give_up }
    }

    pub fn exit(&self, cause: &dyn std::fmt::Display) -> ! {
        let Some((ordinal, held)) = &self.card else { (self.give_up)(&cause.to_string()) };
        held.discard();
        (self.give_up)(&format!("on cuda:{ordinal}, {cause}"))
    }
}
