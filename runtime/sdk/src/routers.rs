//! The routers of one cluster, and which of them is in use.

use std::sync::atomic::{AtomicUsize, Ordering};

use tonic::transport::Channel;

use crate::Error;
use crate::v1::inference_service_client::InferenceServiceClient;

const MAX_REPLY_BYTES: usize = 1 << 30;

pub(crate) type Service = InferenceServiceClient<Channel>;

#[derive(Debug)]
pub(crate) struct Routers {
    all: Vec<Service>,
    present: AtomicUsize,
}

impl Routers {
    pub fn new(channels: impl Iterator<Item = Channel>) -> Self {
        let all = channels.map(|channel| Service::new(channel).max_decoding_message_size(MAX_REPLY_BYTES)).collect();
        Self { all, present: AtomicUsize::new(0) }
    }

    /// It is unavailable only if every router is.
    pub async fn ask<T, F: Future<Output = Result<T, Error>>>(&self, call: impl Fn(Service) -> F) -> Result<T, Error> {
        let mut index = self.present.load(Ordering::Relaxed);
        let mut others = 1..self.all.len();
        loop {
            match call(self.all[index].clone()).await {
                Err(Error::Unavailable { .. }) if others.next().is_some() => index = (index + 1) % self.all.len(),
                outcome => {
                    self.present.store(index, Ordering::Relaxed);
                    return outcome;
                }
            }
        }
    }
}
