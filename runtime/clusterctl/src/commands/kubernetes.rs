//! `clusterctl kubernetes`: a pod for each node, with a stable name by which the others find it.
//!
//! A group that has replicas becomes a StatefulSet of workers, which Kubernetes can scale.

use std::collections::BTreeSet;

use anyhow::ensure;
use serde_json::{Value, json};

use bulkhead_agent::bundle::{Bundle, IDENTITY_FILE, Identity};
use bulkhead_agent::say;
use bulkhead_config::{Config, Device, GATE_PORT, Group, HostCache, Node, ReplicaSet};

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
    /// The namespace of every object [default: kubectl's]
    #[arg(long, value_name = "NAME", value_parser = parse_namespace)]
    namespace: Option<String>,
    /// A taint that every pod tolerates. Pods with cards always tolerate nvidia.com/gpu
    #[arg(long = "toleration", value_name = "KEY[=VALUE][:EFFECT]", value_parser = parse_toleration)]
    tolerations: Vec<Value>,
    /// Add a ServiceMonitor, which needs the Prometheus Operator
    #[arg(long)]
    service_monitor: bool,
}

fn parse_namespace(text: &str) -> Result<String, String> {
    let is_plain = text.bytes().all(|it| it.is_ascii_lowercase() || it.is_ascii_digit() || it == b'-');
    let is_valid = is_plain && (1..=63).contains(&text.len()) && text.trim_matches('-') == text;
    is_valid.then(|| text.into()).ok_or("it must be up to 63 small letters, digits or inner `-`".into())
}

/// As `kubectl taint` writes it.
fn parse_toleration(text: &str) -> Result<Value, String> {
    const EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];
    let (taint, effect) = text.split_once(':').unwrap_or((text, ""));
    let mut toleration = match taint.split_once('=') {
        Some((key, value)) => json!({"key": key, "operator": "Equal", "value": value}),
        None => json!({"key": taint, "operator": "Exists"}),
    };
    if !effect.is_empty() {
        let known = EFFECTS.into_iter().find(|known| known.eq_ignore_ascii_case(effect));
        toleration["effect"] = known.ok_or(format!("its effect must be one of {}", EFFECTS.join(", ")))?.into();
    }
    if toleration["key"] == "" { Err("it needs a key".into()) } else { Ok(toleration) }
}

/// Makes workers of the replicas that have one node each.
fn hand_replicas_to_kubernetes(config: &mut Config) {
    for set in config
        .replica_sets
        .iter_mut()
        .filter(|set| set.nodes.iter().chain([&set.template.nodes]).all(|it| it.len() == 1))
    {
        set.is_of_workers = true;
        set.nodes.clear();
        let node = set.template.nodes[0].clone();
        renumber_cards(std::slice::from_mut(&mut set.template), &node);
        config.groups.retain(|group| group.set_name() != set.name());
        // They need a node to join.
        config.nodes[0].address.get_or_insert_default();
    }
}

pub fn run(config: Config, source: &str, options: &Options) -> anyhow::Result<()> {
    let mut bundle = Bundle::issue(config)?;
    let identity = Identity::of(&bundle)?;
    hand_replicas_to_kubernetes(&mut bundle.config);
    ensure!(
        !options.no_api_key || !bundle.config.router.has_keys(),
        "--no-api-key contradicts router.api_key_file and [[tenant]]"
    );
    bundle.has_made_api_key = !options.no_api_key && !bundle.config.router.has_keys();
    identity.give_to(&mut bundle);
    let Config { name, router, telemetry, nodes, groups, replica_sets, .. } = &mut bundle.config;
    let cluster = label(&format!("bulkhead-{name}"));
    let of_workers = replica_sets.iter().filter(|set| set.is_of_workers);
    let names = nodes.iter().map(|node| &*node.name).chain(of_workers.clone().map(ReplicaSet::name));
    let sets: Vec<_> = names.map(|name| label(&format!("{cluster}-{name}"))).collect();
    ensure!(
        BTreeSet::from_iter(&sets).len() == sets.len(),
        "two nodes or groups of replicas have the same name once it is in lower case, with `-` for `_` and `.`"
    );
    if let Some(long) = sets.iter().find(|set| set.len() > MAX_NAME_BYTES) {
        anyhow::bail!(
            "{long} is over Kubernetes' limit of {MAX_NAME_BYTES} letters; shorten the cluster's name or the node's"
        );
    }
    for group in groups.iter().chain(of_workers.map(|set| &set.template)).filter(|group| group.device == Device::Auto) {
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
        renumber_cards(groups, &node.name);
    }
    if bundle.has_made_api_key {
        eprintln!(
            "note: the API key is: kubectl get secret {cluster}-identity -o jsonpath='{{.data.api-key}}' | base64 -d"
        );
    }

    let config = &bundle.config;
    let labels = json!({"app.kubernetes.io/name": "bulkhead", "app.kubernetes.io/instance": cluster});
    let object = |kind: &str, name: String, body: Value| {
        let version = match kind {
            "StatefulSet" => "apps/v1",
            "PodDisruptionBudget" => "policy/v1",
            "HorizontalPodAutoscaler" => "autoscaling/v2",
            "ServiceMonitor" => "monitoring.coreos.com/v1",
            _ => "v1",
        };
        let mut metadata = json!({"name": name, "labels": labels});
        options.namespace.iter().for_each(|namespace| metadata["namespace"] = namespace.as_str().into());
        merged(&json!({"apiVersion": version, "kind": kind, "metadata": metadata}), body)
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
    // A drain of Kubernetes' nodes takes one pod at a time, so the others go on serving.
    let budget =
        json!({"maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow", "selector": {"matchLabels": labels}});
    items.push(object("PodDisruptionBudget", cluster.clone(), json!({"spec": budget})));
    if options.service_monitor {
        // A router's port has the requests' series, and a node's has those of its own groups.
        // Prometheus calls a pod by its address, which no certificate has, and sends no secret.
        let tls = json!({"scheme": "https", "tlsConfig": {"insecureSkipVerify": true}});
        let routers = merged(
            &json!({"port": "http", "honorLabels": true}),
            if config.router.tls.is_some() { tls } else { json!({}) },
        );
        let spec = json!({"selector": {"matchLabels": labels}, "endpoints": [routers, {"port": "metrics", "honorLabels": true}]});
        items.push(object("ServiceMonitor", cluster.clone(), json!({"spec": spec})));
    }
    let stateful_set = |name: &String, pod: Value, is_router: bool, more: Value| {
        let own = merged(&labels, json!({"bulkhead/node": name}));
        let spec = json!({
            "serviceName": format!("{cluster}-nodes"),
            "selector": {"matchLabels": own},
            "template": {"metadata": {"labels": merged(&own, json!({"bulkhead/router": is_router.to_string()}))}, "spec": pod},
            "volumeClaimTemplates": [{
                "metadata": {"name": "home"},
                "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": options.storage.to_string()}}},
            }],
        });
        object("StatefulSet", name.clone(), json!({"spec": merged(&spec, more)}))
    };
    for (node, set) in config.nodes.iter().zip(&sets) {
        let pod = pod(config, node, &["--node", &node.name, "--follow"], &cluster, options);
        // Otherwise a new image would stop every node at once.
        items.push(stateful_set(set, pod, node.router, json!({"replicas": 1, "updateStrategy": {"type": "OnDelete"}})));
    }
    for (replicas, set) in config.replica_sets.iter().filter(|set| set.is_of_workers).zip(&sets[config.nodes.len()..]) {
        let (mut joined, worker) = (config.clone(), Node::worker(&format!("{set}-0"), "worker")?);
        joined.add_worker(replicas.name(), worker.clone())?;
        let address = format!("$(POD_NAME).{cluster}-nodes:{GATE_PORT}");
        let mut pod = pod(
            &joined,
            &worker,
            &["--worker", replicas.name(), "--node", "$(POD_NAME)", "--address", &address],
            &cluster,
            options,
        );
        pod["containers"][0]["env"] =
            json!([{"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}]);
        let mut more = json!({"podManagementPolicy": "Parallel", "updateStrategy": {"type": "RollingUpdate"}});
        match replicas.bounds {
            // A number here would undo the autoscaler's at each `kubectl apply`.
            Some(bounds) => items.push(object("HorizontalPodAutoscaler", set.clone(), autoscaler(config, set, bounds))),
            None => more["replicas"] = replicas.replicas.into(),
        }
        items.push(stateful_set(set, pod, false, more));
    }
    Ok(items.iter().try_for_each(|item| say!("---\n{item:#}"))?)
}

fn autoscaler(config: &Config, stateful_set: &str, [least, most]: [u32; 2]) -> Value {
    let scaling = config.scaling;
    let window = |time: std::time::Duration| json!({"stabilizationWindowSeconds": time.as_secs().min(3600)});
    json!({"spec": {
        "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": stateful_set},
        "minReplicas": least,
        "maxReplicas": most,
        "metrics": [{"type": "Pods", "pods": {
            "metric": {"name": format!("{}predicted_wait_seconds", config.telemetry.metric_prefix)},
            "target": {"type": "AverageValue", "averageValue": format!("{}m", scaling.target_wait.as_millis().max(1))},
        }}],
        "behavior": {"scaleUp": window(scaling.up_after), "scaleDown": window(scaling.down_after)},
    }})
}

fn pod(config: &Config, node: &Node, arguments: &[&str], cluster: &str, options: &Options) -> Value {
    let scrape = json!({"path": "/metrics", "port": METRICS_PORT});
    let scheme = if config.router.tls.is_some() { "HTTPS" } else { "HTTP" };
    let ready = match node {
        Node { router: true, .. } => json!({"path": "/ready", "port": HTTP_PORT, "scheme": scheme}),
        Node { is_worker: true, .. } => json!({"path": "/ready", "port": METRICS_PORT}),
        _ => scrape.clone(),
    };
    let cards = cards(config, node);
    let for_cards = (cards > 0).then(|| json!({"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}));
    let limits = if cards > 0 { json!({"nvidia.com/gpu": cards.to_string()}) } else { json!({}) };
    let variables = options.env_secret.clone().unwrap_or_else(|| format!("{cluster}-env"));
    let secrets = [cluster.into(), format!("{cluster}-identity")].map(|name| json!({"secret": {"name": name}}));
    json!({
        "terminationGracePeriodSeconds": config.supervision.drain_timeout.as_secs() + 20,
        "automountServiceAccountToken": false,
        "tolerations": Value::from_iter(options.tolerations.iter().cloned().chain(for_cards)),
        "securityContext": {"runAsNonRoot": true, "runAsUser": USER, "fsGroup": USER},
        "containers": [{
            "name": "node",
            "image": options.image,
            "args": ([&["up", "--bundle", &format!("{SECRETS}/bundle.json")], arguments].concat()),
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
fn renumber_cards(groups: &mut [Group], node: &str) {
    let listed =
        |group: &Group| group.cards().map(|cards| Vec::from_iter(group.ranks_on(node).map(|rank| cards[rank])));
    let used = BTreeSet::from_iter(groups.iter().filter_map(listed).flatten());
    for group in groups {
        let ranks = Vec::from_iter(group.ranks_on(node));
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
