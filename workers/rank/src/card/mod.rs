//! Gets a rank ready on a card: checks the kernels, tunes them, and loads the model.

mod child;
mod op_checks;
mod self_check;
mod tuning;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Context;
use bulkhead_cuda::{Choices, Cuda, DevicePages, Kernels, Peers, Settings};
use bulkhead_models::Blueprint;
use bulkhead_ops::Model;
use bulkhead_proto::internal::Remark;
pub use child::{CheckOutcome, Checks, TuningJob, serve_tuning_request};
use tuning::Observer;
pub use tuning::TuningSupervisor;

use crate::vitals::Vitals;
use crate::{Config, Gpu};

pub struct Loaded {
    pub cuda: Cuda,
    pub model: Box<dyn Model<Cuda>>,
    pub pages: Arc<DevicePages>,
    pub arithmetic: String,
}

pub fn load(
    config: &Config,
    gpu: &Gpu,
    blueprint: &Blueprint,
    vitals: &Vitals,
    log: &dyn Fn(Remark),
) -> anyhow::Result<Loaded> {
    let (place, shape) = (config.place, blueprint.cache_shape(config.place));
    let kernels = vitals.excuse(|| Kernels::open(gpu.ordinal, &gpu.cache))?;
    let failed = || format!("the kernels failed their check on cuda:{} ({})", gpu.ordinal, kernels.card.name);
    vitals.excuse(|| self_check::run(&kernels, blueprint)).with_context(failed)?;

    let choices = match &gpu.tuning {
        None => Choices::default(),
        Some(supervisor) => {
            let model = (&*config.model, config.weights);
            let job = TuningJob::new(gpu.ordinal, &gpu.cache, model, blueprint, place, (gpu.max_rows, gpu.graphs));
            let identity = vitals.excuse(|| bulkhead_cuda::tuning_identity(&kernels.card))?;
            let progress = &|| _ = vitals.progress.fetch_add(1, Ordering::Relaxed);
            supervisor.choices(&job, identity, Observer { progress, log })
        }
    };
    let settings = Settings {
        rank: place.rank,
        ranks: place.ranks,
        peers: Peers::Nccl,
        heads: blueprint.plain_heads(place),
        max_rows: gpu.max_rows,
        max_context: (blueprint.max_context() as usize).min(config.pages as usize * shape.page_tokens),
        graphs: gpu.graphs,
        progress: Arc::clone(&vitals.progress),
    };
    let pages = Arc::new(vitals.excuse(|| DevicePages::new(&kernels, shape, config.pages as usize, gpu.parcel_bytes))?);
    let mut cuda = vitals.excuse(|| Cuda::new(&kernels, Arc::clone(&pages), settings, choices))?;
    let mut model = blueprint.load(&cuda, place, Arc::clone(&vitals.progress))?;
    vitals.excuse(|| cuda.preload(&mut *model))?;
    Ok(Loaded { cuda, model, pages, arithmetic: bulkhead_cuda::arithmetic(kernels.card.architecture, kernels.nvrtc) })
}
