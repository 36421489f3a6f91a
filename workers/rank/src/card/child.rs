//! The short-lived process in which variants are tried. It reads one request, and answers a line of JSON at a time.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bulkhead_cuda::{
    Ceilings, Choices, Cuda, DevicePages, Kernels, Peers, Settings, Share, Tuner, Tuning, TuningEvent,
    measure_ceilings, pages_needed,
};
use bulkhead_models::{DRAFTER_ROWS, DrafterSource, ModelConfig, Shard, Weights};
use bulkhead_ops::{Backend, Executor, Fill, HeadInput, Inspect, Model};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::{op_checks, self_check};

/// One rank's shard of a model, on one card.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TuningJob {
    pub ordinal: usize,
    pub cache: PathBuf,
    model: PathBuf,
    weights: Weights,
    /// With one, the job is for that, and not for the model.
    drafter: Option<DrafterSource>,
    is_kv_fp8: bool,
    has_fp8_activations: bool,
    shard: Shard,
    max_rows: usize,
    graphs: bool,
    /// It is the same for the ranks of a group whose shards have the same sizes.
    pub key: Share,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// What is known already is not tried again.
    Tune(TuningJob, Tuning),
    Check(TuningJob),
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Event(TuningEvent),
    Tuned,
    Checked(Checks),
    Failed(String),
}

#[derive(Serialize, Deserialize)]
pub struct Checks {
    pub ceilings: Ceilings,
    pub outcomes: Vec<CheckOutcome>,
}

#[derive(Serialize, Deserialize)]
pub struct CheckOutcome {
    pub name: String,
    pub passed: bool,
    pub detail: String,
}

impl CheckOutcome {
    pub fn new(name: &str, outcome: anyhow::Result<String>) -> Self {
        Self {
            name: name.into(),
            passed: outcome.is_ok(),
            detail: outcome.unwrap_or_else(|error| format!("{error:#}")),
        }
    }
}

impl TuningJob {
    pub fn new(
        ordinal: usize,
        cache: &Path,
        (model, weights): (&Path, Weights),
        model_config: &ModelConfig,
        shard: Shard,
        (max_rows, graphs): (usize, bool),
    ) -> Self {
        let shard = shard.of_all_layers();
        let queries = model_config.plain_heads(shard).first().map(|heads| heads.query.len());
        let share = (shard.parallelism, model_config.weight_bytes(shard), model_config.cache_shape(shard), queries);
        let digest = xxh3_64(format!("{} {share:?} {max_rows} {graphs}", model_config.numerics_digest()).as_bytes());
        let key = Share { ranks: shard.parallelism.tp, digest };
        Self {
            ordinal,
            cache: cache.into(),
            model: model.into(),
            weights,
            drafter: None,
            is_kv_fp8: model_config.has_fp8_kv(),
            has_fp8_activations: model_config.has_fp8_activations(),
            shard,
            max_rows,
            graphs,
            key,
        }
    }

    pub fn of_drafter(self, drafter: Option<DrafterSource>) -> Self {
        Self { drafter, ..self }
    }

    /// The first layers have every shape that the rest have.
    fn open(&self) -> anyhow::Result<(ModelConfig, Kernels, Cuda)> {
        let mut model_config = ModelConfig::open(&self.model, self.weights)?;
        if let Some(source) = &self.drafter {
            model_config = model_config.open_drafter(source, &self.model, self.weights)?;
        }
        let model_config =
            model_config.with_fp8_kv(self.is_kv_fp8)?.with_fp8_activations(self.has_fp8_activations)?.abridged();
        let kernels = Kernels::open(self.ordinal, &self.cache)?;
        let shape = model_config.cache_shape(self.shard);
        let pages = DevicePages::new(&kernels, shape, pages_needed(&kernels.card, shape), 0)?;
        let alone =
            Settings::alone(model_config.plain_heads(self.shard), self.max_rows, pages.count() * shape.page_tokens);
        let settings = Settings { place: self.shard.place(), peers: Peers::Emulated, graphs: self.graphs, ..alone };
        let cuda = Cuda::new(&kernels, Arc::new(pages), settings, Choices::default())?;
        Ok((model_config, kernels, cuda))
    }

    fn tune(&self, known: Tuning, report: &(dyn Fn(TuningEvent) + Sync)) -> anyhow::Result<Reply> {
        let (model_config, _, mut cuda) = self.open()?;
        let mut model = model_config.load(&cuda, self.shard, Arc::default())?;
        follow_zeros(&mut cuda, &mut *model, &model_config)?;
        report(TuningEvent::Preparing);
        Tuner { cuda: &mut cuda, key: self.key, vocabulary: model_config.vocabulary(), known, report }
            .tune(&mut *model)?;
        Ok(Reply::Tuned)
    }

    fn check(&self, report: &dyn Fn(TuningEvent)) -> anyhow::Result<Reply> {
        let (model_config, kernels, cuda) = self.open()?;
        let ceilings = measure_ceilings(&cuda)?;
        drop(cuda);
        let mut outcomes = Vec::new();
        for check in op_checks::all(kernels.card.architecture) {
            outcomes.push(CheckOutcome::new(&check.name, check.run(&kernels)));
            report(TuningEvent::Preparing);
        }
        outcomes.push(CheckOutcome::new("parity of a small model", self_check::run(&kernels, &model_config)));
        Ok(Reply::Checked(Checks { ceilings, outcomes }))
    }
}

/// Gives a head states for steps of every size. That also loads the kernels that it needs to take them.
pub(super) fn follow_zeros(cuda: &mut Cuda, head: &mut dyn Model<Cuda>, own: &ModelConfig) -> anyhow::Result<()> {
    let Some((width, usage)) = own.head_input() else { return Ok(()) };
    let mut states = cuda.tensor(1, width, usage)?;
    cuda.fill(&vec![0.0; width], &mut states)?;
    for rows in (0..=DRAFTER_ROWS.ilog2()).map(|power| vec![0; 1 << power]) {
        cuda.follow(head, HeadInput::Model { states: &states, rows: &rows })?;
    }
    // It waits for them, before the states are freed.
    Ok(cuda.values(&states, 1).map(drop)?)
}

/// The whole of the child's life. It ends the process, since a card that has failed could hang a tidy exit.
pub fn serve_tuning_request() -> anyhow::Result<()> {
    let mut line = String::new();
    std::io::stdin().read_line(&mut line)?;
    let parent = bulkhead_platform::become_child()?;
    let send = |reply: Reply| {
        let line = serde_json::to_string(&reply).expect("a reply is plain data") + "\n";
        // With no parent the process is about to be ended.
        let _ = (&parent).write_all(line.as_bytes());
    };
    let report = |event| send(Reply::Event(event));
    let outcome = match serde_json::from_str(&line)? {
        Request::Tune(job, known) => job.tune(known, &report),
        Request::Check(job) => job.check(&report),
    };
    send(outcome.unwrap_or_else(|error| Reply::Failed(format!("{error:#}"))));
    bulkhead_platform::exit_at_once(0)
}
