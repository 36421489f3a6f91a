//! A node's Prometheus metrics, made afresh from a sample. Where SGLang has one of the same meaning, it has that name.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use bulkhead_core::scheduler::{GroupStats, Histogram};
use prometheus::proto::{self, MetricFamily, MetricType};
use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};

use crate::NodeInfo;
use crate::record::{Gpu, Group, Host, Sample};

pub const DEFAULT_PREFIX: &str = "bulkhead_";
pub const METRICS_CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";
pub(crate) const MODEL_LABEL: &str = "model_name";
const STATES: [&str; 7] = ["starting", "ready", "stalled", "restarting", "out_of_service", "draining", "unreachable"];

/// What every series of a cluster has in common.
#[derive(Clone, Debug)]
pub struct Naming {
    pub prefix: String,
    pub cluster: String,
    pub model: String,
}

impl Naming {
    pub(crate) fn of_model(&self, model: &str) -> Self {
        Self { model: model.into(), ..self.clone() }
    }

    pub(crate) fn opts(&self, name: &str, help: &str) -> Opts {
        let labels = [("cluster".into(), self.cluster.clone()), (MODEL_LABEL.into(), self.model.clone())];
        Opts::new(format!("{}{name}", self.prefix), help).const_labels(HashMap::from(labels))
    }
}

pub(crate) fn encode(registry: &Registry, histograms: impl IntoIterator<Item = MetricFamily>) -> String {
    let histograms = histograms.into_iter().filter(|family| !family.get_metric().is_empty());
    TextEncoder::new()
        .encode_to_string(&Vec::from_iter(registry.gather().into_iter().chain(histograms)))
        .unwrap_or_default()
}

/// One series of a histogram that is counted elsewhere.
pub(crate) struct Buckets<'a> {
    pub labels: Vec<(&'a str, &'a str)>,
    /// Each one's upper bound and its own count. The last bound is infinite.
    pub counts: Vec<(f64, u64)>,
    pub sum: f64,
}

pub(crate) fn histogram<'a>(opts: &Opts, all: impl IntoIterator<Item = Buckets<'a>>) -> MetricFamily {
    let series = |Buckets { labels, counts, sum }| {
        let mut metric = proto::Metric::default();
        let mut histogram = proto::Histogram::default();
        let mut total = 0;
        let bucket = |(bound, count): (f64, u64)| {
            let mut bucket = proto::Bucket::default();
            total += count;
            bucket.set_upper_bound(bound);
            bucket.set_cumulative_count(total);
            bound.is_finite().then_some(bucket)
        };
        histogram.set_bucket(counts.into_iter().filter_map(bucket).collect());
        histogram.set_sample_count(total);
        histogram.set_sample_sum(sum);
        metric.set_histogram(histogram);
        let pair = |(name, value): (&str, &str)| {
            let mut pair = proto::LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(value.into());
            pair
        };
        let labels =
            BTreeMap::from_iter(opts.const_labels.iter().map(|(name, value)| (&**name, &**value)).chain(labels));
        metric.set_label(labels.into_iter().map(pair).collect());
        metric
    };
    let mut family = MetricFamily::default();
    family.set_name(opts.name.clone());
    family.set_help(opts.help.clone());
    family.set_field_type(MetricType::HISTOGRAM);
    family.set_metric(all.into_iter().map(series).collect());
    family
}

/// A name, its help, and how to read it. A name that ends in `_total` is a counter's.
type Metric<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

/// A group now, and its totals some seconds before.
pub(crate) struct Moving {
    pub now: Group,
    pub before: GroupStats,
    pub seconds: f64,
    /// Its totals when a prompt had last begun in an earlier sample, so that the hit rate outlasts idleness.
    pub before_prompts: GroupStats,
}

fn ratio(part: u64, whole: u64) -> Option<f64> {
    Some(if whole == 0 { 0.0 } else { part as f64 / whole as f64 })
}

#[rustfmt::skip]
const GROUP: [Metric<Group>; 29] = [
    ("num_running_reqs", "Requests that hold pages.", |it| Some(it.work.running.into())),
    ("num_queue_reqs", "Requests that wait for pages, other than for a hand-off's.", |it| Some((it.work.queued - it.work.to_import).into())),
    ("num_prefill_prealloc_queue_reqs", "Prompts to hand off that have not begun.", |it| Some(it.work.to_export.into())),
    ("num_prefill_bootstrap_queue_reqs", "The same, under SGLang's later name.", |it| Some(it.work.to_export.into())),
    ("num_prefill_inflight_queue_reqs", "Computed prompts whose hand-off is not over.", |it| Some(it.work.exporting.into())),
    ("num_decode_prealloc_queue_reqs", "Hand-offs to come that have no pages yet.", |it| Some(it.work.to_import.into())),
    ("num_decode_transfer_queue_reqs", "Hand-offs that are being received.", |it| Some(it.work.importing.into())),
    ("pending_tokens", "Prompt tokens that are admitted and not computed.", |it| Some(it.work.pending_tokens as f64)),
    ("predicted_wait_seconds", "Until the last of the queue has had its turn.", |it| Some(it.work.predicted_wait_s.into())),
    ("token_usage", "The share of the KV pool that requests hold.", |it| ratio(it.work.used_tokens, it.total_tokens)),
    ("num_used_tokens", "The KV pool's tokens that requests hold.", |it| Some(it.work.used_tokens as f64)),
    ("num_cached_tokens", "The KV pool's tokens that only the prefix cache holds.", |it| Some(it.work.cached_tokens as f64)),
    ("max_total_num_tokens", "The size of the KV pool.", |it| Some(it.total_tokens as f64)),
    ("hicache_host_used_tokens", "The tokens in the host tier.", |it| Some(it.work.host_tokens as f64)),
    ("hicache_host_total_tokens", "The size of the host tier.", |it| Some(it.host_total_tokens as f64)),
    ("cache_lookup_tokens_total", "The tokens of the prompts that were begun.", |it| Some(it.work.stats.started_tokens as f64)),
    ("cache_hit_tokens_total", "Those that any tier had.", |it| Some(it.work.stats.hit_tokens as f64)),
    ("disk_cache_hit_tokens_total", "Those that came from the disk.", |it| Some(it.work.stats.disk_hit_tokens as f64)),
    ("spec_guessed_tokens_total", "Draft tokens that speculation proposed.", |it| Some(it.work.stats.draft_tokens as f64)),
    ("spec_accepted_tokens_total", "Those that were right.", |it| Some(it.work.stats.accepted_draft_tokens as f64)),
    ("steps_total", "Steps that the ranks have run.", |it| Some(it.work.stats.steps as f64)),
    ("num_retracted_requests_total", "Streams that were preempted.", |it| Some(it.work.stats.preemptions as f64)),
    ("hand_offs_total", "Hand-offs that were sent or received.", |it| Some(it.work.stats.hand_offs as f64)),
    ("num_transfer_failed_reqs_total", "Hand-offs that failed.", |it| Some(it.work.stats.failed_hand_offs as f64)),
    ("kv_transfer_tokens_total", "The tokens whose KV was sent.", |it| Some(it.work.stats.sent_tokens as f64)),
    ("kv_transfer_seconds_total", "The time spent sending them.", |it| Some(it.work.stats.sending_s)),
    ("kv_transfer_latency_seconds", "How long the last hand-off outlasted its prefill.", |it| Some(it.work.stats.hand_off_tail_s.into())),
    ("ranks", "The ranks that the group should have.", |it| Some(it.rank_pids.len() as f64)),
    ("ranks_up", "Those that have a process.", |it| Some(it.rank_pids.iter().filter(|pid| **pid != 0).count() as f64)),
];

const RATES: [Metric<Moving>; 2] = [
    ("gen_throughput", "Tokens generated a second, lately.", |it| {
        Some((it.now.work.stats.generated_tokens - it.before.generated_tokens) as f64 / it.seconds.max(1.0))
    }),
    ("cache_hit_rate", "The share of the latest prompts' tokens that the cache had.", |it| {
        let now = &it.now.work.stats;
        let before = &it.before_prompts;
        ratio(now.hit_tokens - before.hit_tokens, now.started_tokens - before.started_tokens)
    }),
];

/// Their units are against Prometheus's conventions, so only a cluster that poses as SGLang has them.
fn sglangs_histograms(naming: &Naming, groups: &[Group], token_bytes: &[(String, u64)]) -> [MetricFamily; 2] {
    let of = |name, help, unit: &dyn Fn(&Group) -> f64, read: fn(&GroupStats) -> Histogram| {
        let series = groups.iter().map(|group| {
            let unit = unit(group);
            let Histogram { counts, sum } = read(&group.work.stats);
            let bounds = (0..counts.len() as i32 - 1).map(|power| unit * 2_f64.powi(power)).chain([f64::INFINITY]);
            let counts = bounds.zip(counts.map(u64::from)).collect();
            let labels = BY_GROUP.into_iter().zip(labels(group)).chain([(MODEL_LABEL, &*group.model)]).collect();
            Buckets { labels, counts, sum: unit * sum }
        });
        histogram(&naming.opts(name, help), series)
    };
    let megabytes =
        |group: &Group| token_bytes.iter().find(|(model, _)| *model == group.model).map_or(0.0, |it| it.1 as f64 / 1e6);
    [
        of("kv_transfer_latency_ms", "How long hand-offs outlasted their prefill.", &|_| 1.0, |it| {
            it.hand_off_tails_ms
        }),
        of("kv_transfer_speed_gb_s", "The speed of their sends.", &megabytes, |it| it.hand_off_speeds),
    ]
}

const BY_GROUP: [&str; 2] = ["group", "engine_type"];

fn labels(group: &Group) -> [&str; 2] {
    [&group.name, if group.role == "both" { "unified" } else { &group.role }]
}

#[rustfmt::skip]
const HOST: [Metric<Host>; 4] = [
    ("host_cpu_utilization_ratio", "The share of all cores that is busy.", |it| Some(it.cpu.into())),
    ("host_memory_bytes", "The host's memory.", |it| Some(it.memory_bytes as f64)),
    ("host_memory_available_bytes", "What is left of it, within the cgroup's limit.", |it| Some(it.available_bytes as f64)),
    ("host_oom_kills_total", "Processes that the kernel has killed for memory.", |it| Some(it.oom_kills as f64)),
];

#[rustfmt::skip]
const GPU: [Metric<Gpu>; 9] = [
    ("gpu_up", "Whether the card answers NVML.", |it| Some(u8::from(it.answers).into())),
    ("gpu_memory_used_bytes", "The card's memory that is in use.", |it| Some(it.used_bytes? as f64)),
    ("gpu_memory_bytes", "The card's memory.", |it| Some(it.memory_bytes? as f64)),
    ("gpu_utilization_ratio", "The share of time in which a kernel ran.", |it| it.utilization.map(f64::from)),
    ("gpu_power_watts", "What the card draws.", |it| it.watts.map(f64::from)),
    ("gpu_temperature_celsius", "The die's temperature.", |it| it.celsius.map(f64::from)),
    ("gpu_ecc_corrected_errors_total", "Memory errors that were corrected.", |it| Some(it.corrected_errors? as f64)),
    ("gpu_ecc_uncorrected_errors_total", "Memory errors that were not.", |it| Some(it.uncorrected_errors? as f64)),
    ("gpu_pcie_replays_total", "PCIe packets that were sent again.", |it| it.pcie_replays.map(f64::from)),
];

struct Exposition<'a> {
    naming: Naming,
    /// A label for all that is added, if it is set.
    node: Option<String>,
    registry: &'a Registry,
}

impl Exposition<'_> {
    fn add<T, const N: usize>(&self, metrics: &[Metric<T>], labels: [&str; N], rows: &[([&str; N], &T)]) {
        for (name, help, read) in metrics {
            let opts = self.node.iter().fold(self.naming.opts(name, help), |opts, node| opts.const_label("node", node));
            let values = rows.iter().filter_map(|(row, it)| Some((row, read(it)?)));
            let registered = if name.ends_with("_total") {
                CounterVec::new(opts, &labels).and_then(|family| {
                    values.for_each(|(row, value)| family.with_label_values(row).inc_by(value));
                    self.registry.register(Box::new(family))
                })
            } else {
                GaugeVec::new(opts, &labels).and_then(|family| {
                    values.for_each(|(row, value)| family.with_label_values(row).set(value));
                    self.registry.register(Box::new(family))
                })
            };
            registered.expect("the prefix was checked, and no name comes twice");
        }
    }

    fn add_values<const N: usize>(
        &self,
        name: &'static str,
        help: &'static str,
        labels: [&str; N],
        rows: &[([&str; N], f64)],
    ) {
        let rows: Vec<_> = rows.iter().map(|(row, value)| (*row, value)).collect();
        self.add(&[(name, help, |value: &f64| Some(*value))], labels, &rows);
    }
}

pub(crate) fn of_node(
    naming: &Naming,
    node_info: &dyn NodeInfo,
    sample: &Sample,
    moving: &[Moving],
    dropped_records: u64,
) -> String {
    let registry = &Registry::new();
    let token_bytes = node_info.token_bytes();
    let of_model = |model: &str| Exposition { naming: naming.of_model(model), node: None, registry };
    for model in BTreeSet::from_iter(sample.groups.iter().map(|group| &group.model)) {
        let groups = sample.groups.iter().filter(|group| group.model == *model);
        of_model(model).add(&GROUP, BY_GROUP, &Vec::from_iter(groups.map(|group| (labels(group), group))));
        let moving = moving.iter().filter(|group| group.now.model == *model);
        of_model(model).add(&RATES, BY_GROUP, &Vec::from_iter(moving.map(|group| (labels(&group.now), group))));
    }

    // What belongs to no model goes under the default one.
    let all = of_model(token_bytes.first().map_or(&naming.model, |(model, _)| model));
    let router = ("router", if sample.router_ready { "ready" } else { "restarting" }, sample.router_restarts);
    let services = sample.groups.iter().map(|group| (&*group.name, &*group.state, group.restarts)).chain([router]);
    let states = |(name, now, _)| STATES.map(|state| ([name, state], f64::from(u8::from(state == now))));
    let states: Vec<_> = services.clone().flat_map(states).collect();
    let restarts: Vec<_> = services.map(|(name, _, count)| ([name], count.into())).collect();
    all.add_values("service_state", "1 for the state that a group or the router is in.", ["service", "state"], &states);
    all.add_values("restarts_total", "Failures of a group or the router.", ["service"], &restarts);
    let dropped = [([], dropped_records as f64)];
    all.add_values("recorder_dropped_records_total", "Records that did not reach the disk.", [], &dropped);

    let all = Exposition { node: node_info.node(), ..all };
    all.add(&HOST, [], &Vec::from_iter(sample.host.iter().map(|host| ([], host))));
    let indices: Vec<_> = sample.gpus.iter().map(|gpu| gpu.index.to_string()).collect();
    let cards = sample.gpus.iter().zip(&indices).map(|(gpu, index)| ([&**index, &gpu.uuid, &gpu.name], gpu));
    all.add(&GPU, ["gpu", "uuid", "gpu_name"], &Vec::from_iter(cards));
    let sglangs = naming.prefix.contains(':').then(|| sglangs_histograms(naming, &sample.groups, &token_bytes));
    encode(registry, sglangs.into_iter().flatten())
}
