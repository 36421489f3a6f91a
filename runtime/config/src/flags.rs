//! SGLang's and vLLM's everyday flags. Each stands in for a key of the file, and applies to every model or group.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{anyhow, ensure};
use serde::{Deserialize, Serialize};
use toml::Value;

use crate::admission::QUEUED;
use crate::edits::{self, FileAtLaunch};
use crate::folders;
use crate::group::{CHUNK_TOKENS, Group, HostCache, KV_TOKENS, MAX_RANKS, RUNNING, device};
use crate::keys::Keys;
use crate::keys::fits_a_header;
use crate::model::{
    CONTEXT, SPECULATIONS, Speculation, chat_template, kv_dtype, reasoning_format, revision, tool_format,
};
use crate::router::DEFAULT_GRPC;
use crate::supervision::watchdog;
use crate::values::{choice, count, ratio, size, text};
use crate::{Adapter, Config, Model};

/// SGLang's.
const DEFAULT_HICACHE_RATIO: f64 = 2.0;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, clap::Args)]
#[serde(default)]
#[command(allow_negative_numbers = true)]
pub struct Flags {
    /// A hub id or a folder (model.path)
    #[arg(long, visible_alias = "model-path", value_name = "ID_OR_FOLDER")]
    model: Option<String>,
    /// A branch, a tag or a commit on the hub (model.revision)
    #[arg(long)]
    revision: Option<String>,
    /// "cpu", "cuda" or "auto" (group.device)
    #[arg(long)]
    device: Option<String>,
    /// The model's name in the API (model.name)
    #[arg(long, value_name = "NAME")]
    served_model_name: Option<String>,
    /// The most tokens of prompt and output together (model.max_context)
    #[arg(long, visible_alias = "max-model-len", value_name = "TOKENS")]
    context_length: Option<String>,
    /// A file with a Jinja template, in place of the model's (model.chat_template)
    #[arg(long, value_name = "FILE")]
    chat_template: Option<String>,
    /// The text of that file, as it was at the launch.
    #[arg(skip)]
    chat_template_text: Option<String>,
    /// How the model writes tool calls, if its template does not show that (model.tool_format)
    #[arg(long, value_name = "NAME")]
    tool_call_parser: Option<String>,
    /// How it writes its reasoning (model.reasoning_format)
    #[arg(long, value_name = "NAME")]
    reasoning_parser: Option<String>,
    /// "bf16" or "fp8" (model.kv_dtype)
    #[arg(long, value_name = "TYPE")]
    kv_cache_dtype: Option<String>,
    /// NGRAM, STANDALONE for a draft model, NEXTN or EAGLE for the checkpoint's own head, or EAGLE3 (model.speculation)
    #[arg(long, value_name = "NAME")]
    speculative_algorithm: Option<String>,
    /// The hub id or the folder of what drafts (model.draft_path)
    #[arg(long, value_name = "ID_OR_FOLDER")]
    speculative_draft_model_path: Option<String>,
    /// Adapters, each as NAME=PATH ([[adapter]])
    #[arg(long, visible_alias = "lora-modules", num_args = 1.., value_name = "NAME=PATH")]
    lora_paths: Vec<String>,
    /// Take adapters. It always does
    #[arg(long)]
    enable_lora: bool,
    /// Print a JSON line for each request, even on a terminal (telemetry.log_requests)
    #[arg(long, visible_alias = "enable-log-requests")]
    log_requests: bool,
    /// The folder that `up` was run in.
    #[arg(skip)]
    folder: PathBuf,
    /// Let the model choose whether to call a tool. It always may
    #[arg(long)]
    enable_auto_tool_choice: bool,
    /// Where both ports listen
    #[arg(long)]
    host: Option<String>,
    /// The HTTP port. gRPC takes the next, unless --grpc-port is given or router.grpc differs from its default
    #[arg(long)]
    port: Option<u16>,
    #[arg(long, value_name = "PORT")]
    grpc_port: Option<u16>,
    /// The one API key. Other users can read a command line, so router.api_key_file is safer
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// The one admin key (router.admin_key_file)
    #[arg(long, value_name = "KEY")]
    admin_api_key: Option<String>,
    /// The most requests with no first token yet (admission.max_queued_requests)
    #[arg(long, value_name = "COUNT")]
    max_queued_requests: Option<String>,
    /// How long a rank with work may show no progress (supervision.watchdog)
    #[arg(long, value_name = "SECONDS")]
    watchdog_timeout: Option<String>,
    /// The number of ranks (group.tp)
    #[arg(long, visible_aliases = ["tp", "tensor-parallel-size"], value_name = "RANKS")]
    tp_size: Option<String>,
    /// The stages of a pipeline (group.pp)
    #[arg(long, visible_aliases = ["pp", "pipeline-parallel-size"], value_name = "STAGES")]
    pp_size: Option<String>,
    /// The ranks that each have some experts whole, which is all of a stage's or 1 (group.expert_parallel)
    #[arg(long, visible_aliases = ["ep", "expert-parallel-size"], value_name = "RANKS")]
    ep_size: Option<String>,
    /// Keep each expert whole on one rank (group.expert_parallel)
    #[arg(long, visible_alias = "enable-ep-moe", conflicts_with = "ep_size")]
    enable_expert_parallel: bool,
    /// Have each rank attend for requests of its own (group.data_parallel_attention)
    #[arg(long)]
    enable_dp_attention: bool,
    /// With --enable-dp-attention, it must be --tp-size
    #[arg(long, visible_aliases = ["dp", "data-parallel-size"], value_name = "RANKS")]
    dp_size: Option<String>,
    /// The most requests that hold pages at once (group.max_running_requests)
    #[arg(long, visible_alias = "max-num-seqs", value_name = "COUNT")]
    max_running_requests: Option<String>,
    /// The most prompt tokens in a step (group.max_chunk_tokens)
    #[arg(long, visible_alias = "max-num-batched-tokens", value_name = "TOKENS")]
    chunked_prefill_size: Option<String>,
    /// The size of the KV pool (group.kv_tokens)
    #[arg(long, value_name = "TOKENS")]
    max_total_tokens: Option<String>,
    /// Add a host tier, of twice the pool unless something gives its size
    #[arg(long)]
    enable_hierarchical_cache: bool,
    /// The host tier's size, in multiples of the pool (group.hicache_ratio)
    #[arg(long, value_name = "RATIO")]
    hicache_ratio: Option<String>,
    /// The host tier's size for a whole group, which overrides the ratio (group.hicache_size)
    #[arg(long, value_name = "GB")]
    hicache_size: Option<String>,
    /// Keep no prefixes (group.prefix_cache)
    #[arg(long, visible_alias = "no-enable-prefix-caching", conflicts_with_all = ["enable_hierarchical_cache", "hicache_ratio", "hicache_size"])]
    disable_radix_cache: bool,
    /// Keep prefixes, as is the default (group.prefix_cache)
    #[arg(long, conflicts_with = "disable_radix_cache")]
    enable_prefix_caching: bool,
    /// Use no CUDA graphs (group.cuda_graphs)
    #[arg(long, visible_alias = "enforce-eager")]
    disable_cuda_graph: bool,
    /// Name the metrics as SGLang does (telemetry.metric_prefix). They are always on
    #[arg(long)]
    enable_metrics: bool,
    /// The launcher's `NCCL_*` variables, which ssh would not pass on.
    #[arg(skip)]
    pub nccl_environment: BTreeMap<String, String>,
    /// And those of its `OTEL_*` variables that decide what is traced.
    #[arg(skip)]
    pub otel_environment: BTreeMap<String, String>,
    #[arg(skip)]
    pub(super) file_at_launch: FileAtLaunch,
}

/// What to do in place of one of their other flags.
pub fn advice_on(flag: &str) -> Option<&'static str> {
    Some(match flag {
        "--trust-remote-code" => "a model's own code is never run, so leave it out",
        "--dtype" => "weights that are not quantized are bf16, so leave it out",
        "--quantization" => "a checkpoint's fp8 is found by itself, and model.quantize in cluster.toml gives int8",
        "--speculative-num-steps" | "--speculative-num-draft-tokens" | "--speculative-eagle-topk" => {
            "drafts are one chain, whose length is chosen for each step or by model.draft_tokens, so leave it out"
        }
        _ if flag.starts_with("--speculative") => {
            "speculation is set by --speculative-algorithm and --speculative-draft-model-path alone"
        }
        "--enable-chunked-prefill" => "prompts are always computed in chunks, so leave it out",
        "--task" | "--runner" | "--is-embedding" => "the checkpoint's own files say what it is for, so leave it out",
        "--seed" => "give each request its own seed",
        "--swap-space" | "--kv-offloading-size" => "--hicache-size gives the size of the cache in host memory",
        "--log-level" => "`clusterctl logs` has every request, so leave it out",
        "--max-loras-per-batch" | "--max-loras" | "--max-lora-rank" | "--max-cpu-loras" | "--lora-target-modules" => {
            "a batch takes any adapters, of any rank up to 256, so leave it out"
        }
        "--mem-fraction-static" | "--gpu-memory-utilization" => {
            "the pool is sized from free memory, or by --max-total-tokens"
        }
        "--moe-a2a-backend" | "--all2all-backend" | "--deepep-mode" | "--enable-dp-lm-head" | "--moe-dense-tp-size" => {
            "--enable-dp-attention does all that there is to choose, so leave it out"
        }
        "--base-gpu-id" => "set group.device in cluster.toml, such as \"cuda:4,5,6,7\"",
        _ if flag.starts_with("--disaggregation") || flag == "--kv-transfer-config" => {
            "give cluster.toml a [[group]] of each role, prefill and decode"
        }
        _ => return None,
    })
}

/// With the reader of the file's key, so that both take the same values.
fn read<T>(
    flag: &str,
    given: Option<String>,
    reader: impl Fn(&Value) -> Result<T, String>,
) -> anyhow::Result<Option<T>> {
    given.map(|text| reader(&Value::String(text)).map_err(|problem| anyhow!("--{flag} {problem}"))).transpose()
}

fn replace<T>(setting: &mut T, given: Option<T>) {
    if let Some(value) = given {
        *setting = value;
    }
}

impl Flags {
    pub fn with_environment(self) -> Self {
        let variables = |is_wanted: fn(&str) -> bool| {
            let all =
                std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
            all.filter(|(name, _)| is_wanted(name)).collect()
        };
        // A host's id is its own.
        let nccl_environment = variables(|name| name.starts_with("NCCL_") && name != "NCCL_HOSTID");
        let otel_environment = variables(|name| bulkhead_telemetry::trace::VARIABLES.contains(&name));
        Self { nccl_environment, otel_environment, ..self }
    }

    pub fn apply(self, file: Config) -> anyhow::Result<Config> {
        let chat_template_text = self.chat_template.as_ref().map(|it| chat_template(Path::new(""), it)).transpose()?;
        let has_paths =
            self.model.is_some() || self.speculative_draft_model_path.is_some() || !self.lora_paths.is_empty();
        let folder = if has_paths { std::env::current_dir()? } else { PathBuf::new() };
        let file_at_launch = edits::digests(&file);
        let config = Self { file_at_launch, chat_template_text, folder, ..self }.override_values(file)?;
        config.groups.iter().try_for_each(check_group).map(|()| config)
    }

    /// To a later version of the file. A value that has been edited in it wins.
    pub fn apply_again(self, file: &Config) -> anyhow::Result<Config> {
        let config = edits::overlay(file, self.override_values(file.clone())?)?;
        config.groups.iter().try_for_each(check_group).map(|()| config)
    }

    fn override_model(self, model: &mut Model) -> anyhow::Result<()> {
        if let Some(path) = read("model", self.model, text)? {
            model.path = path;
            model.base.clone_from(&self.folder);
        }
        let own_head = ["nextn", "eagle", "dspark"].map(|name| (name, Some(Speculation::Mtp)));
        let sglangs = [&[("standalone", Some(Speculation::Draft))], &own_head[..]].concat();
        let algorithm =
            read("speculative-algorithm", self.speculative_algorithm, choice(&[&SPECULATIONS[..], &sglangs].concat()))?;
        replace(&mut model.speculation, algorithm);
        if let Some(path) = read("speculative-draft-model-path", self.speculative_draft_model_path, text)? {
            model.draft_path = Some(folders::folder_or_id(&self.folder, &path));
        }
        let needs_path = model.speculation.is_some_and(Speculation::has_path);
        ensure!(
            needs_path == model.draft_path.is_some(),
            "--speculative-draft-model-path goes with --speculative-algorithm STANDALONE or EAGLE3, and each needs the other"
        );
        replace(&mut model.kv_dtype, read("kv-cache-dtype", self.kv_cache_dtype, kv_dtype)?);
        replace(&mut model.revision, read("revision", self.revision, revision)?.map(Some));
        replace(&mut model.name, read("served-model-name", self.served_model_name, text)?.map(Some));
        replace(&mut model.chat_template, self.chat_template_text.map(Some));
        replace(&mut model.tool_format, read("tool-call-parser", self.tool_call_parser, tool_format)?);
        replace(&mut model.reasoning_format, read("reasoning-parser", self.reasoning_parser, reasoning_format)?);
        replace(&mut model.max_context, read("context-length", self.context_length, count(CONTEXT))?.map(Some));
        Ok(())
    }

    fn override_values(self, mut config: Config) -> anyhow::Result<Config> {
        let Config { models, adapters, router, admission, supervision, telemetry, groups, replica_sets, flags, .. } =
            &mut config;
        ensure!(
            models.len() == 1 || self.model.is_none() && self.served_model_name.is_none() && self.revision.is_none(),
            "--model, --revision and --served-model-name are for a file with one model, and this has several"
        );
        *flags = self.clone();
        models.iter_mut().try_for_each(|model| self.clone().override_model(model))?;
        for given in &self.lora_paths {
            let (name, path) = given.split_once('=').unwrap_or((given, given));
            let adapter =
                Adapter { name: name.into(), path: folders::folder_or_id(&self.folder, path), model: None, load: None };
            adapters.retain(|other| other.name != name);
            adapter
                .check(models, adapters)
                .map_err(|problem| anyhow!("--lora-paths takes NAME=PATH, and {problem}"))?;
            adapters.push(adapter);
        }
        replace(&mut telemetry.log_requests, self.log_requests.then_some(Some(true)));
        replace(
            &mut admission.max_queued_requests,
            read("max-queued-requests", self.max_queued_requests, count(QUEUED))?,
        );
        replace(&mut supervision.watchdog, read("watchdog-timeout", self.watchdog_timeout, watchdog)?);
        replace(&mut telemetry.metric_prefix, self.enable_metrics.then(|| "sglang:".into()));

        let key = |value: &Value| {
            Some(text(value)?)
                .filter(|key| fits_a_header(key))
                .map(|key| vec![key])
                .ok_or("must be ASCII, with no spaces".into())
        };
        replace(&mut router.api_keys, read("api-key", self.api_key, key)?.map(Keys::Given).map(Some));
        replace(&mut router.admin_keys, read("admin-api-key", self.admin_api_key, key)?.map(Keys::Given).map(Some));
        let next_port = self.port.filter(|_| router.grpc == DEFAULT_GRPC).map(|port| port.wrapping_add(port.min(1)));
        ensure!(
            self.grpc_port.is_some() || next_port.is_none() || self.port != Some(u16::MAX),
            "--port 65535 needs --grpc-port"
        );
        let host = read("host", self.host, text)?
            .map(|it| if it.contains(':') && !it.starts_with('[') { format!("[{it}]") } else { it });
        for (address, port) in [(&mut router.http, self.port), (&mut router.grpc, self.grpc_port.or(next_port))] {
            let (old_host, old_port) = address.rsplit_once(':').expect("an address has a port");
            *address = format!(
                "{}:{}",
                host.as_deref().unwrap_or(old_host),
                port.map_or(old_port.into(), |it| it.to_string())
            );
        }

        let tp = read("tp-size", self.tp_size, count(1..=MAX_RANKS))?;
        let pp = read("pp-size", self.pp_size, count(1..=MAX_RANKS))?;
        let ep = read("ep-size", self.ep_size, count(1..=MAX_RANKS))?;
        let dp = read("dp-size", self.dp_size, count(1..=MAX_RANKS))?;
        let running = read("max-running-requests", self.max_running_requests, count(RUNNING))?;
        let chunk = read("chunked-prefill-size", self.chunked_prefill_size, count(CHUNK_TOKENS))?;
        let pool = read("max-total-tokens", self.max_total_tokens, count(KV_TOKENS))?;
        // To SGLang, a size of 0 is none.
        let by_size = read("hicache-size", self.hicache_size.filter(|size| size != "0"), size)?.map(HostCache::Bytes);
        let host_cache = by_size.or(read("hicache-ratio", self.hicache_ratio, ratio)?.map(HostCache::Ratio));
        let device = read("device", self.device, device)?;
        for group in groups.iter_mut().chain(replica_sets.iter_mut().map(|set| &mut set.template)) {
            replace(&mut group.device, device.clone());
            replace(&mut group.tp, tp);
            replace(&mut group.pp, pp);
            let tp = group.tp;
            ensure!(ep.is_none_or(|ep| ep == 1 || ep == tp), "--ep-size must be 1 or --tp-size, which is {tp}");
            ensure!(
                dp.is_none_or(|dp| dp == if self.enable_dp_attention { tp } else { 1 }),
                "--dp-size goes with --enable-dp-attention, and must be --tp-size, which is {tp}"
            );
            let is_whole = ep.map(|ep| ep > 1).or(self.enable_expert_parallel.then_some(true));
            replace(&mut group.expert_parallel, is_whole.map(Some));
            replace(&mut group.data_parallel_attention, self.enable_dp_attention.then_some(Some(true)));
            replace(&mut group.max_running_requests, running);
            replace(&mut group.max_chunk_tokens, chunk);
            replace(&mut group.kv_tokens, pool.map(Some));
            let lacks_one = self.enable_hierarchical_cache && group.host_cache == HostCache::None;
            replace(&mut group.host_cache, host_cache.or(lacks_one.then_some(HostCache::Ratio(DEFAULT_HICACHE_RATIO))));
            group.prefix_cache = self.enable_prefix_caching || group.prefix_cache && !self.disable_radix_cache;
            group.cuda_graphs &= !self.disable_cuda_graph;
        }
        Ok(config)
    }
}

fn check_group(group @ Group { name, .. }: &Group) -> anyhow::Result<()> {
    ensure!(group.ranks() <= MAX_RANKS as usize, "--tp-size times --pp-size must be at most {MAX_RANKS}");
    ensure!(
        !group.layouts().is_empty(),
        "data-parallel attention needs expert parallelism, which {name} has switched off"
    );
    ensure!(
        group.cards().is_none_or(|cards| cards.len() == group.ranks()),
        "--tp-size differs from the cards of {name}"
    );
    ensure!(group.nodes.len() <= group.ranks(), "--tp-size is less than the number of nodes of {name}");
    ensure!(
        group.prefix_cache || group.host_cache == HostCache::None,
        "{name} has a host cache, which needs its prefix cache"
    );
    ensure!(group.prefix_cache || group.disk_cache.is_none(), "{name} has a disk cache, which needs its prefix cache");
    Ok(())
}
