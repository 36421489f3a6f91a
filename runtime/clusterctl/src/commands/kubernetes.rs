//! `clusterctl kubernetes`: a pod for each node, with a stable name by which the others find it.

use std::collections::BTreeSet;

use anyhow::ensure;
use serde_json::{Value, json};

use bulkhead_agent::bundle::{Bundle, IDENTITY_FILE, Identity};
use bulkhead_agent::say;
use bulkhead_config::{Config, Device, GATE_PORT, Group, HostCache, Node};

const HTTP_PORT: u16 = 8000;
const GRPC_PORT: u16 = 8001;
const METRICS_PORT: u16 = 9464;
/// A StatefulSet's name must leave room in a label for a hash.
const MAX_NAME_BYTES: usize = 52;
const SECRETS: &str = "/etc/bulkhead";
const HOME: &str = "/var/lib/bulkhead";
/// The Dockerfile's.
const USER: u32 = 10_001;
/// What a pod requests unless it is told, for its supervisor and router, and again for each rank.
const CORES_EACH: u32 = 1;
const BYTES_EACH: u64 = 2 << 30;

#[derive(clap::Args)]
pub struct Options {
    /// An image that was built from the Dockerfile
    #[arg(long)]
    image: String,
    /// Each node's volume, for the model and the flight recorder
    #[arg(long, value_name = "SIZE", default_value = "200GB", value_parser = bulkhead_config::parse_size)]
    storage: u64,
    /// The cores that each pod requests [default: one, and one for each rank]
    #[arg(long, value_name = "CORES", value_parser = clap::value_parser!(u32).range(1..))]
    cpu: Option<u32>,
    /// The memory that each pod requests [default: 2 GiB, 2 GiB for each rank, and each hicache_size]
    #[arg(long, value_name = "SIZE", value_parser = bulkhead_config::parse_size)]
    memory: Option<u64>,
    /// A Secret whose keys become each pod's variables, such as HF_TOKEN [default: bulkhead-NAME-env, if there is one]
    #[arg(long, value_name = "NAME")]
    env_secret: Option<String>,
    /// Let anyone who can reach the service use it. Otherwise an API key is made, if the file names none
    #[arg(long)]
    no_api_key: bool,
}

pub fn run(config: Config, source: &str, options: &Options) -> anyhow::Result<()> {
    let mut bundle = Bundle::issue(config)?;
    let identity = Identity::of(&bundle)?;
    ensure!(
        !options.no_api_key || bundle.config.router.api_keys.is_none(),
        "--no-api-key contradicts router.api_key_file"
    );
    bundle.has_made_api_key = !options.no_api_key && bundle.config.router.api_keys.is_none();
    identity.give_to(&mut bundle);
    let Config { name, router, telemetry, nodes, groups, .. } = &mut bundle.config;
    let cluster = label(&format!("bulkhead-{name}"));
    let sets: Vec<_> = nodes.iter().map(|node| label(&format!("{cluster}-{}", node.name))).collect();
    ensure!(
        BTreeSet::from_iter(&sets).len() == sets.len(),
        "two nodes have the same name once it is in lower case, with `-` for `_` and `.`"
    );
    if let Some(long) = sets.iter().find(|set| set.len() > MAX_NAME_BYTES) {
        anyhow::bail!(
            "{long} is over Kubernetes' limit of {MAX_NAME_BYTES} letters; shorten the cluster's name or the node's"
        );
    }
    for group in groups.iter().filter(|group| group.device == Device::Auto) {
        eprintln!(
            "note: group {} has device = \"auto\", so no GPU is requested for it; \"cuda\" requests them",
            group.name
        );
    }
    router.http = format!("0.0.0.0:{HTTP_PORT}");
    router.grpc = format!("0.0.0.0:{GRPC_PORT}");
    telemetry.node_metrics = Some(format!("0.0.0.0:{METRICS_PORT}"));
    telemetry.recorder_dir = None;
    for (node, set) in nodes.iter_mut().zip(&sets) {
        node.address = node.address.as_ref().map(|_| format!("{set}-0.{cluster}-nodes:{GATE_PORT}"));
        node.http = None;
        node.grpc = None;
        renumber_cards(groups, node);
    }
    if bundle.has_made_api_key {
        eprintln!(
            "note: the API key is: kubectl get secret {cluster}-identity -o jsonpath='{{.data.api-key}}' | base64 -d"
        );
    }

    let config = &bundle.config;
    let labels = json!({"app.kubernetes.io/name": "bulkhead", "app.kubernetes.io/instance": cluster});
    let object = |kind: &str, name: String, body: Value| {
        let version = if kind == "StatefulSet" { "apps/v1" } else { "v1" };
        merged(&json!({"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": labels}}), body)
    };
    let port = |name, number| json!({"name": name, "port": number});
    let mut items = vec![
        // cluster.toml is there so that commands which are run in a pod know the cluster's name.
        object(
            "Secret",
            cluster.clone(),
            json!({"stringData": {"bundle.json": bundle.to_text()?, "cluster.toml": source}}),
        ),
        // Manifests from another machine have another, which Kubernetes then refuses to put in this one's place.
        object(
            "Secret",
            format!("{cluster}-identity"),
            json!({"immutable": true, "stringData": {
                IDENTITY_FILE: serde_json::to_string(&identity)?,
                "api-key": identity.api_key,
                "admin-key": identity.admin_key,
            }}),
        ),
        object(
            "Service",
            cluster.clone(),
            json!({"spec": {
                "selector": merged(&labels, json!({"bulkhead/router": "true"})),
                "ports": [port("http", HTTP_PORT), port("grpc", GRPC_PORT)],
            }}),
        ),
        // No node is ready until they have found each other.
        object(
            "Service",
            format!("{cluster}-nodes"),
            json!({"spec": {
                "clusterIP": "None",
                "publishNotReadyAddresses": true,
                "selector": labels,
                "ports": [port("nodes", GATE_PORT), port("metrics", METRICS_PORT)],
            }}),
        ),
    ];
    for (node, set) in config.nodes.iter().zip(sets) {
        let own = merged(&labels, json!({"bulkhead/node": set}));
        let spec = json!({
            "serviceName": format!("{cluster}-nodes"),
            "replicas": 1,
            // Otherwise a new image would stop every node at once.
            "updateStrategy": {"type": "OnDelete"},
            "selector": {"matchLabels": own},
            "template": {
                "metadata": {"labels": merged(&own, json!({"bulkhead/router": node.router.to_string()}))},
                "spec": pod(config, node, &cluster, options),
            },
            "volumeClaimTemplates": [{
                "metadata": {"name": "home"},
                "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": options.storage.to_string()}}},
            }],
        });
        items.push(object("StatefulSet", set, json!({"spec": spec})));
    }
    Ok(items.iter().try_for_each(|item| say!("---\n{item:#}"))?)
}

fn pod(config: &Config, node: &Node, cluster: &str, options: &Options) -> Value {
    let scrape = json!({"path": "/metrics", "port": METRICS_PORT});
    let scheme = if config.router.tls.is_some() { "HTTPS" } else { "HTTP" };
    let ready =
        if node.router { json!({"path": "/ready", "port": HTTP_PORT, "scheme": scheme}) } else { scrape.clone() };
    let cards = cards(config, node);
    let limits = if cards > 0 { json!({"nvidia.com/gpu": cards.to_string()}) } else { json!({}) };
    let variables = options.env_secret.clone().unwrap_or_else(|| format!("{cluster}-env"));
    let secrets = [cluster.into(), format!("{cluster}-identity")].map(|name| json!({"secret": {"name": name}}));
    json!({
        "terminationGracePeriodSeconds": config.supervision.drain_timeout.as_secs() + 20,
        "automountServiceAccountToken": false,
        "securityContext": {"runAsNonRoot": true, "runAsUser": USER, "fsGroup": USER},
        "containers": [{
            "name": "node",
            "image": options.image,
            "args": ["up", "--bundle", format!("{SECRETS}/bundle.json"), "--node", node.name],
            "workingDir": SECRETS,
            "envFrom": [{"secretRef": {"name": variables, "optional": options.env_secret.is_none()}}],
            "resources": {"limits": limits, "requests": requests(config, node, options)},
            // A day, for a download and for the other nodes.
            "startupProbe": {"httpGet": scrape, "periodSeconds": 5, "timeoutSeconds": 3, "failureThreshold": 17_280},
            // Only the supervisor: a stalled rank is its business, and no reason to end the pod.
            "livenessProbe": {"httpGet": scrape, "periodSeconds": 10, "timeoutSeconds": 5, "failureThreshold": 6},
            "readinessProbe": {"httpGet": ready, "periodSeconds": 2, "timeoutSeconds": 2},
            "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
            "volumeMounts": [
                {"name": "bundle", "mountPath": SECRETS, "readOnly": true},
                {"name": "home", "mountPath": HOME},
                {"name": "nccl", "mountPath": "/dev/shm"},
            ],
        }],
        "volumes": [
            {"name": "bundle", "projected": {"sources": secrets, "defaultMode": 0o440}},
            {"name": "nccl", "emptyDir": {"medium": "Memory"}},
        ],
    })
}

/// A pod that requests nothing is the first to be evicted.
fn requests(config: &Config, node: &Node, options: &Options) -> Value {
    let mut processes = 1;
    let mut host_cache = 0;
    for group in config.groups_on(&node.name) {
        let ranks = group.ranks_on(&node.name).count() as u32;
        processes += ranks;
        if let HostCache::Bytes(bytes) = group.host_cache {
            host_cache += bytes / group.ranks() as u64 * u64::from(ranks);
        }
    }
    let memory = options.memory.unwrap_or(u64::from(processes) * BYTES_EACH + host_cache);
    json!({"cpu": options.cpu.unwrap_or(processes * CORES_EACH).to_string(), "memory": memory.to_string()})
}

/// Kubernetes chooses a pod's cards, and they are numbered from 0. Ranks that shared a card still do.
fn renumber_cards(groups: &mut [Group], node: &Node) {
    let listed =
        |group: &Group| group.cards().map(|cards| Vec::from_iter(group.ranks_on(&node.name).map(|rank| cards[rank])));
    let used = BTreeSet::from_iter(groups.iter().filter_map(listed).flatten());
    for group in groups {
        let ranks = Vec::from_iter(group.ranks_on(&node.name));
        if let Device::Cuda(Some(cards)) = &mut group.device {
            ranks.into_iter().for_each(|rank| cards[rank] = used.range(..cards[rank]).count());
        }
    }
}

fn cards(config: &Config, node: &Node) -> usize {
    let mut listed = BTreeSet::new();
    let mut unlisted = 0;
    for group in config.groups_on(&node.name) {
        match &group.device {
            Device::Cuda(Some(cards)) => listed.extend(group.ranks_on(&node.name).map(|rank| cards[rank])),
            Device::Cuda(None) => unlisted += group.ranks_on(&node.name).count(),
            Device::Auto | Device::Cpu => {}
        }
    }
    listed.len() + unlisted
}

fn label(name: &str) -> String {
    name.to_lowercase().replace(['_', '.'], "-").trim_end_matches('-').into()
}

fn merged(first: &Value, second: Value) -> Value {
    let entries = [first.clone(), second].into_iter().filter_map(|part| part.as_object().cloned()).flatten();
    Value::Object(entries.collect())
}
