//! Gets a rank ready on a card: checks the kernels, tunes them, and loads the model.

mod child;
mod held_weights;
mod op_checks;
mod self_check;
mod tuning;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Context;
use bulkhead_cuda::{Choices, Cuda, DevicePages, Kernels, Peers, Settings, WeightStore};
use bulkhead_models::{DRAFTER_ROWS, ModelConfig, Shard, Vision};
use bulkhead_proto::internal::Remark;
pub use child::{CheckOutcome, Checks, TuningJob, serve_tuning_request};
pub use held_weights::HeldWeights;
use tuning::Observer;
pub use tuning::TuningSupervisor;

use crate::runner::{Drafter, Runner};
use crate::status::RankStatus;
use crate::{Gpu, RankConfig};

pub struct Loaded {
    pub runner: Runner<Cuda>,
    pub pages: Arc<DevicePages>,
    pub arithmetic: String,
    pub held: HeldWeights,
}

pub fn load<'a>(
    config: &RankConfig,
    gpu: &Gpu,
    model_config: &'a ModelConfig,
    drafter: Option<&'a ModelConfig>,
    status: &RankStatus,
    log: &dyn Fn(Remark),
) -> anyhow::Result<Loaded> {
    let shard = config.shard;
    let shape = model_config.cache_shape(config.shard);
    let kernels = status.excuse(|| Kernels::open(gpu.ordinal, &gpu.cache))?;
    let failed = || format!("the kernels failed their check on cuda:{} ({})", gpu.ordinal, kernels.card.name);
    let held = HeldWeights::inherit(gpu.weight_holder, config.loadout.weights_serial)?;
    let mapped = status.excuse(|| held.map(&kernels)).context("cannot map the last rank's weights")?;
    if mapped.is_some() {
        log(Remark { text: format!("mapped the weights that were held on cuda:{}", gpu.ordinal), is_warning: false });
    } else {
        status.excuse(|| self_check::run(&kernels, model_config)).with_context(failed)?;
    }

    let tune = |job: TuningJob| {
        let Some(supervisor) = &gpu.tuning else { return anyhow::Ok(Choices::default()) };
        let identity = status.excuse(|| bulkhead_cuda::tuning_identity(&kernels.card))?;
        let progress = &|| _ = status.progress.fetch_add(1, Ordering::Relaxed);
        Ok(supervisor.choices(&job, identity, Observer { progress, log }))
    };
    let job = |own, shard, max_rows| {
        TuningJob::new(
            gpu.ordinal,
            &gpu.cache,
            (&config.loadout.model, config.weights),
            own,
            shard,
            (max_rows, gpu.graphs),
        )
    };
    let choices = tune(job(model_config, shard, gpu.max_rows))?;
    let tune_drafter = |own| tune(job(own, Shard::ALONE, DRAFTER_ROWS).of_drafter(config.drafter.clone()));
    let drafter = drafter.map(|own| anyhow::Ok((own, status.excuse(|| tune_drafter(own))?))).transpose()?;

    // Not before the tuning, which needs the room.
    let bytes =
        model_config.weight_bytes(shard) + drafter.as_ref().map_or(0, |(own, _)| own.weight_bytes(Shard::ALONE));
    let empty = || WeightStore::empty(&kernels, bytes as usize);
    let store = if mapped.is_some() { mapped } else { status.excuse(empty)? };
    let open = |pages, settings, choices| {
        Cuda::new(&kernels, pages, settings, choices).map(|cuda| cuda.with_weights_in(store.clone()))
    };
    let load_drafter = |(own, choices): (&'a ModelConfig, Choices)| {
        let (shape, count) = (own.cache_shape(Shard::ALONE), own.drafter_pages());
        let longest = (own.max_context() as usize).min(count * shape.page_tokens);
        let alone = Settings::alone(own.plain_heads(Shard::ALONE), DRAFTER_ROWS, longest);
        let settings = Settings { graphs: gpu.graphs, progress: Arc::clone(&status.progress), ..alone };
        let mut cuda = open(Arc::new(DevicePages::new(&kernels, shape, count, 0)?), settings, choices)?;
        let mut model = own.load(&cuda, Shard::ALONE, Arc::clone(&status.progress))?;
        cuda.preload(&mut *model)?;
        child::follow_zeros(&mut cuda, &mut *model, own)?;
        anyhow::Ok(Drafter::new(cuda, model, own, model_config)?)
    };
    let drafter = status.excuse(|| drafter.map(load_drafter).transpose())?;
    let settings = Settings {
        place: shard.place(),
        peers: if config.segment.is_some() { Peers::OnThisHost } else { Peers::Nccl },
        heads: model_config.plain_heads(shard),
        max_rows: gpu.max_rows,
        max_context: (model_config.max_context() as usize).min(config.loadout.pages as usize * shape.page_tokens),
        feature_values: model_config.feature_values(),
        graphs: gpu.graphs,
        progress: Arc::clone(&status.progress),
    };
    let pages = Arc::new(
        status
            .excuse(|| DevicePages::new(&kernels, shape, config.loadout.pages as usize, gpu.transfer_buffer_bytes))?,
    );
    let mut cuda = status.excuse(|| open(Arc::clone(&pages), settings, choices))?;
    let mut model = model_config.load(&cuda, shard, Arc::clone(&status.progress))?;
    status.excuse(|| cuda.preload(&mut *model))?;
    let for_tower = |vision: &Vision| {
        let (shape, count) = vision.pool(model_config.tower_precision().values);
        let alone = Settings::alone(vec![vision.attention_heads()], vision.most_patches(), vision.most_patches());
        let settings = Settings { progress: Arc::clone(&status.progress), ..alone };
        Ok(open(Arc::new(DevicePages::new(&kernels, shape, count, 0)?), settings, Choices::default())?)
    };
    let tower = status.excuse(|| model_config.load_tower(for_tower, Arc::clone(&status.progress)))?;
    store.iter().try_for_each(|store| held.loaded(store))?;
    Ok(Loaded {
        held,
        runner: Runner::new(cuda, model, model_config.load_pooler()?).with_tower(tower).with_drafter(drafter),
        pages,
        arithmetic: bulkhead_cuda::arithmetic(kernels.card.architecture, kernels.nvrtc),
    })
}
