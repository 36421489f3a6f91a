use std::path::PathBuf;
use std::sync::Arc;

use bulkhead_cpu::{Cpu, KvPages, Path, Pool};
use bulkhead_models::{ModelConfig, Shard, Trial, Weights};
use bulkhead_ops::Model;

pub fn folder(model: &str) -> PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference").join(model)
}

/// Each that transformers has given its answers for.
pub fn models() -> Vec<String> {
    let names = std::fs::read_dir(folder("")).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut all = Vec::from_iter(names.filter(|name| folder(name).join("config.json").exists()));
    all.sort();
    all
}

pub fn open(model: &str) -> ModelConfig {
    ModelConfig::open(&folder(model), Weights::Checkpoint).unwrap()
}

pub fn on_cpu<'a>(
    model_config: &ModelConfig,
    tokens: &'a [u32],
    path: Path,
    threads: usize,
) -> (Trial<'a>, Cpu, Box<dyn Model<Cpu>>) {
    let trial = Trial { tokens, cache: model_config.cache_shape(Shard::ALONE) };
    let pool = Arc::new(KvPages::new(trial.cache, trial.pages()).unwrap());
    for (page, head) in (0..trial.pages() as u32).flat_map(|page| (0..trial.cache.heads).map(move |head| (page, head)))
    {
        // SAFETY: nothing else has the pool yet. These are NaNs, which show if a stale slot is ever used.
        unsafe { pool.write(page, head, 0, &vec![0xff; trial.cache.head_bytes]) };
    }
    let cpu = Cpu::new(path, Pool::fixed(threads), pool, bulkhead_ops::Place::ALONE).unwrap();
    let model = model_config.load(&cpu, Shard::ALONE, Arc::default()).unwrap();
    (trial, cpu, model)
}
