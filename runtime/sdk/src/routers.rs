//! The routers of one cluster, and which of them is in use.

use std::sync::atomic::{AtomicUsize, Ordering};

use tonic::transport::Channel;

use crate::Error;
use crate::v1::admin_service_client::AdminServiceClient;
use crate::v1::inference_service_client::InferenceServiceClient;

const MAX_REPLY_BYTES: usize = 1 << 30;

#[derive(Clone, Debug)]
pub(crate) struct Service {
    pub inference: InferenceServiceClient<Channel>,
    pub admin: AdminServiceClient<Channel>,
}

#[derive(Debug)]
pub(crate) struct Routers {
    all: Vec<Service>,
    present: AtomicUsize,
}

impl Routers {
    pub fn new(channels: impl Iterator<Item = Channel>) -> Self {
        let service = |channel: Channel| Service {
            inference: InferenceServiceClient::new(channel.clone()).max_decoding_message_size(MAX_REPLY_BYTES),
            admin: AdminServiceClient::new(channel),
        };
        Self { all: channels.map(service).collect(), present: AtomicUsize::new(0) }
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
