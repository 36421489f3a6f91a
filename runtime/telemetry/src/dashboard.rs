//! A Grafana dashboard and Prometheus alert rules for one cluster.
//!
//! In a query, `@name` stands for that metric of this cluster, and `@name{...}` adds to its selector.

use serde_json::{Value, json};

use crate::metrics::Naming;

/// A title, Grafana's name for the unit, and queries with their legends.
type Panel = (&'static str, &'static str, &'static [(&'static str, &'static str)]);

#[rustfmt::skip]
const ROWS: [(&str, &[Panel]); 5] = [
    ("Node health", &[
        ("Service state: 1 is ready", "none", &[(r#"max by (service) (@service_state{state="ready"})"#, "{{service}}")]),
        ("Prefill queue: tokens", "short", &[(r#"max by (group) (@pending_tokens{engine_type!="decode"})"#, "{{group}}")]),
        ("Prefill queue: predicted wait", "s", &[(r#"max by (group) (@predicted_wait_seconds{engine_type!="decode"})"#, "{{group}}")]),
        ("Decode KV use", "percentunit", &[(r#"max by (group) (@token_usage{engine_type!="prefill"})"#, "{{group}}")]),
        ("Requests", "short", &[
            ("max by (group) (@num_running_reqs)", "{{group}} running"),
            ("max by (group) (@num_queue_reqs)", "{{group}} queued"),
        ]),
        ("Host CPU and memory", "percentunit", &[
            ("max by (node) (@host_cpu_utilization_ratio)", "{{node}} CPU"),
            ("max by (node) (1 - @host_memory_available_bytes / @host_memory_bytes)", "{{node}} memory"),
        ]),
        ("GPU memory", "bytes", &[("max by (node, gpu) (@gpu_memory_used_bytes)", "{{node}} cuda:{{gpu}}")]),
        ("GPU utilisation", "percentunit", &[("max by (node, gpu) (@gpu_utilization_ratio)", "{{node}} cuda:{{gpu}}")]),
    ]),
    ("Latency", &[
        ("First token", "s", &[
            ("histogram_quantile(0.5, sum by (le) (rate(@time_to_first_token_seconds_bucket[$__rate_interval])))", "median"),
            ("histogram_quantile(0.99, sum by (le) (rate(@time_to_first_token_seconds_bucket[$__rate_interval])))", "99%"),
        ]),
        ("Between tokens", "s", &[
            ("histogram_quantile(0.5, sum by (le) (rate(@inter_token_latency_seconds_bucket[$__rate_interval])))", "median"),
            ("histogram_quantile(0.99, sum by (le) (rate(@inter_token_latency_seconds_bucket[$__rate_interval])))", "99%"),
        ]),
        ("Whole request", "s", &[
            ("histogram_quantile(0.5, sum by (le) (rate(@e2e_request_latency_seconds_bucket[$__rate_interval])))", "median"),
            ("histogram_quantile(0.99, sum by (le) (rate(@e2e_request_latency_seconds_bucket[$__rate_interval])))", "99%"),
        ]),
        ("Tokens a second", "short", &[
            ("sum(rate(@prompt_tokens_total[$__rate_interval]))", "prompt"),
            ("sum(rate(@generation_tokens_total[$__rate_interval]))", "output"),
        ]),
    ]),
    ("HiCache", &[
        ("Host tier use", "percentunit", &[("max by (group) (@hicache_host_used_tokens / clamp_min(@hicache_host_total_tokens, 1))", "{{group}}")]),
        ("Host tier capacity: tokens", "short", &[("max by (group) (@hicache_host_total_tokens)", "{{group}}")]),
        ("Hit rate", "percentunit", &[("max by (group) (@cache_hit_rate)", "{{group}}")]),
        ("Cached on the device: tokens", "short", &[("max by (group) (@num_cached_tokens)", "{{group}}")]),
    ]),
    ("Tenants", &[
        ("Prompt tokens a second", "short", &[("sum by (tenant) (rate(@tenant_prompt_tokens_total[$__rate_interval]))", "{{tenant}}")]),
        ("Output tokens a second", "short", &[("sum by (tenant) (rate(@tenant_generation_tokens_total[$__rate_interval]))", "{{tenant}}")]),
        ("Over a quota: requests a second", "short", &[("sum by (tenant) (rate(@tenant_over_quota_requests_total[$__rate_interval]))", "{{tenant}}")]),
        ("Refused for overload: requests a second", "short", &[("sum by (tenant) (rate(@tenant_refused_requests_total[$__rate_interval]))", "{{tenant}}")]),
    ]),
    ("Failures", &[
        ("Restarts", "short", &[("max by (service) (increase(@restarts_total[$__rate_interval]))", "{{service}}")]),
        ("Refusals a second", "short", &[("sum by (reason) (rate(@refused_requests_total[$__rate_interval]))", "{{reason}}")]),
        ("Requests that failed, recovered or were cancelled", "short", &[
            ("sum(increase(@failed_requests_total[$__rate_interval]))", "failed"),
            ("sum(increase(@recoveries_total[$__rate_interval]))", "recovered"),
            ("sum(increase(@num_aborted_requests_total[$__rate_interval]))", "cancelled"),
            ("sum(increase(@abandoned_requests_total[$__rate_interval]))", "gave up waiting"),
        ]),
        ("Preemptions and failed hand-offs", "short", &[
            ("max by (group) (increase(@num_retracted_requests_total[$__rate_interval]))", "{{group}} preempted"),
            ("max by (group) (increase(@num_transfer_failed_reqs_total[$__rate_interval]))", "{{group}} hand-off"),
        ]),
    ]),
];

/// A name, its condition, for how long, its severity and its summary.
#[rustfmt::skip]
const ALERTS: [[&str; 5]; 12] = [
    ["Absent", "absent(@service_state)", "1m", "critical", "The cluster is not being scraped."],
    ["ServiceNotReady", r#"max by (service) (@service_state{state="ready"}) == 0"#, "2m", "critical", "{{ $labels.service }} is not ready."],
    ["StepHung", r#"max by (service) (@service_state{state="stalled"}) == 1"#, "0s", "warning", "{{ $labels.service }} has work and makes no progress."],
    ["Restarted", "max by (service) (increase(@restarts_total[10m])) > 0", "0s", "warning", "{{ $labels.service }} has failed and been restarted."],
    ["QueueSaturated", r#"sum(increase(@refused_requests_total{reason=~"backlog|kv_full|long_lane|fair_share|queue_cap"}[5m])) >= 3"#, "0s", "warning", "Requests are being refused for the backlog."],
    ["ClientsGivingUp", "sum(increase(@abandoned_requests_total[5m])) >= 3", "0s", "critical", "Clients are giving up before their first token."],
    ["QueueSlow", "max by (group) (@predicted_wait_seconds) > 60", "1m", "warning", "The queue of {{ $labels.group }} is over a minute long."],
    ["KvPoolExhausted", "max by (group) (@token_usage) > 0.95 or max by (group) (rate(@num_retracted_requests_total[2m])) > 0", "3m", "warning", "The KV pool of {{ $labels.group }} is full."],
    ["TransferStalled", "max by (group) (increase(@num_transfer_failed_reqs_total[5m])) > 0", "0s", "warning", "Hand-offs of {{ $labels.group }} are failing."],
    ["RequestsFailing", r#"sum(increase(@failed_requests_total{reason=~"poison|interrupted|unavailable"}[5m])) > 0"#, "0s", "critical", "Requests that were admitted have not been served."],
    ["GpuFailing", "min by (node, gpu) (@gpu_up) == 0 or max by (node, gpu) (increase(@gpu_ecc_uncorrected_errors_total[10m])) > 0", "0s", "critical", "Card {{ $labels.node }} cuda:{{ $labels.gpu }} does not answer, or has memory errors."],
    ["RecorderDropping", "max(increase(@recorder_dropped_records_total[10m])) > 0", "0s", "warning", "The flight recorder cannot write."],
];

const PANELS_ACROSS: usize = 4;
const PANEL_WIDTH: usize = 24 / PANELS_ACROSS;
const PANEL_HEIGHT: usize = 8;
const MAX_UID_BYTES: usize = 40;

fn expand(query: &str, naming: &Naming) -> String {
    let mut parts = query.split('@');
    let start = parts.next().unwrap_or_default().to_owned();
    parts.fold(start, |done, part| {
        let (name, rest) =
            part.split_at(part.find(|it: char| !it.is_alphanumeric() && it != '_').unwrap_or(part.len()));
        let rest = rest.strip_prefix('{').map_or_else(|| format!("}}{rest}"), |more| format!(", {more}"));
        format!("{done}{}{name}{{cluster={:?}{rest}", naming.prefix, naming.cluster)
    })
}

pub fn grafana(naming: &Naming) -> Value {
    let source = json!({"type": "prometheus", "uid": "${datasource}"});
    let mut panels = Vec::new();
    let mut top = 0;
    for (heading, row) in ROWS {
        let place = json!({"x": 0, "y": top, "w": 24, "h": 1});
        panels.push(
            json!({"id": panels.len() + 1, "type": "row", "title": heading, "collapsed": false, "gridPos": place}),
        );
        for (index, (title, unit, queries)) in row.iter().enumerate() {
            let target = |((query, legend), id): (&(&str, &str), char)| json!({"refId": id, "datasource": source, "expr": expand(query, naming), "legendFormat": legend});
            let x = index % PANELS_ACROSS * PANEL_WIDTH;
            let y = top + 1 + index / PANELS_ACROSS * PANEL_HEIGHT;
            panels.push(json!({
                "id": panels.len() + 1,
                "type": "timeseries",
                "title": title,
                "datasource": source,
                "gridPos": {"x": x, "y": y, "w": PANEL_WIDTH, "h": PANEL_HEIGHT},
                "fieldConfig": {"defaults": {"unit": unit, "min": 0}, "overrides": []},
                "targets": Value::from_iter(queries.iter().zip('A'..).map(target)),
            }));
        }
        top += 1 + row.len().div_ceil(PANELS_ACROSS) * PANEL_HEIGHT;
    }
    json!({
        "id": null,
        "uid": uid(&naming.cluster),
        "title": format!("Bulkhead: {}", naming.cluster),
        "tags": ["bulkhead"],
        "schemaVersion": 39,
        "refresh": "10s",
        "time": {"from": "now-1h", "to": "now"},
        "templating": {"list": [{"name": "datasource", "label": "Prometheus", "type": "datasource", "query": "prometheus"}]},
        "panels": panels,
    })
}

/// A name that Grafana would refuse is spelt as a digest, so that two clusters never share a dashboard.
fn uid(cluster: &str) -> String {
    let digest = cluster.bytes().fold(0_u64, |sum, byte| sum.wrapping_mul(131).wrapping_add(byte.into()));
    Some(format!("bulkhead-{cluster}"))
        .filter(|uid| uid.len() <= MAX_UID_BYTES && !uid.contains('.'))
        .unwrap_or_else(|| format!("bulkhead-{digest:x}"))
}

/// YAML, whose quoted strings are JSON's.
pub fn alert_rules(naming: &Naming) -> String {
    let cluster = json!(naming.cluster);
    let rule = |[name, condition, lasts, severity, summary]: [&str; 5]| {
        let condition = json!(expand(condition, naming));
        let summary = json!(format!("{summary} Run `clusterctl diagnose`."));
        format!(
            "      - alert: Bulkhead{name}\n        expr: {condition}\n        for: {lasts}\n        \
             labels: {{severity: {severity}, cluster: {cluster}}}\n        annotations: {{summary: {summary}}}"
        )
    };
    format!("groups:\n  - name: {}\n    rules:\n{}", json!(uid(&naming.cluster)), ALERTS.map(rule).join("\n"))
}
