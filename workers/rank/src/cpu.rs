//! Gets a rank ready on the CPU.

use std::sync::Arc;

use bulkhead_cpu::{Cpu, KvPages, Pool};
use bulkhead_models::{ModelConfig, Shard, Vision};
use bulkhead_ops::Place;
use bulkhead_platform::{CoreBoard, usable_cores};

use crate::pages::Pages;
use crate::runner::{Drafter, Runner};
use crate::status::RankStatus;
use crate::{Kernels, RankConfig};

pub fn load(
    config: &RankConfig,
    (kernels, board): (Kernels, &Arc<CoreBoard>),
    model_config: &ModelConfig,
    drafter: Option<&ModelConfig>,
    RankStatus { progress, .. }: &RankStatus,
) -> anyhow::Result<(Runner<Cpu>, Pages)> {
    let RankConfig { shard, core_board: (_, slot), .. } = *config;
    let open = |pages, place| {
        let board = Arc::clone(board);
        Cpu::new(kernels, Pool::new(usable_cores(), move || board.share(slot), Arc::clone(progress)), pages, place)
    };
    let for_tower = |vision: &Vision| {
        let (shape, count) = vision.pool(model_config.tower_precision().values);
        Ok(open(Arc::new(KvPages::new(shape, count)?), Place::ALONE)?)
    };
    let tower = model_config.load_tower(for_tower, Arc::clone(progress))?;
    let load_drafter = |own: &ModelConfig| {
        let cpu = open(Arc::new(KvPages::new(own.cache_shape(Shard::ALONE), own.drafter_pages())?), Place::ALONE)?;
        let model = own.load(&cpu, Shard::ALONE, Arc::clone(progress))?;
        anyhow::Ok(Drafter::new(cpu, model, own, model_config)?)
    };
    let drafter = drafter.map(load_drafter).transpose()?;
    let pages = Arc::new(KvPages::new(model_config.cache_shape(shard), config.loadout.pages as usize)?);
    let cpu = open(Arc::clone(&pages), shard.place())?;
    let model = model_config.load(&cpu, shard, Arc::clone(progress))?;
    let runner = Runner::new(cpu, model, model_config.load_pooler()?).with_tower(tower).with_drafter(drafter);
    Ok((runner, Pages::Cpu(pages)))
}
