//! `clusterctl systemd`: a unit for each node, and the bundle that they all run from.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, ensure};

use bulkhead_agent::bundle::Bundle;
use bulkhead_agent::say;
use bulkhead_config::folders::write_private;
use bulkhead_config::{Config, Device, Node};

/// Beyond the drain: more than a node supervisor's own deadlines add up to.
const STOP_GRACE_S: u64 = 20;

#[derive(clap::Args)]
pub struct Options {
    /// The folder to write in
    #[arg(short, long, default_value = "systemd")]
    output: PathBuf,
    /// The user that the nodes run as
    #[arg(long, default_value = "bulkhead")]
    user: String,
    /// Where the nodes have this binary
    #[arg(long, value_name = "PATH", default_value = "/usr/local/bin/clusterctl")]
    program: String,
}

pub fn run(config: Config, options: &Options) -> anyhow::Result<()> {
    let Options { output, user, program } = options;
    let is_plain = |text: &str, also: &[u8]| {
        !text.is_empty() && text.bytes().all(|it| it.is_ascii_alphanumeric() || also.contains(&it))
    };
    ensure!(is_plain(user, b"-_."), "--user is {user:?}, and must be letters, digits, `-`, `_` or `.`");
    let is_path = program.starts_with('/') && is_plain(program, b"-_./+@ ");
    ensure!(is_path, "--program is {program:?}, and must be a full path of letters, digits, spaces and `-_./+@`");
    let bundle = Bundle::issue(config)?;
    let config = &bundle.config;
    let file = format!("{}.bundle.json", bundle.config.name);
    std::fs::create_dir_all(output).with_context(|| format!("cannot create {}", output.display()))?;
    write_private(&output.join(&file), &bundle.to_text()?)?;
    say!(
        "{} has the cluster's secrets. On each node, put it in /etc/bulkhead for root alone, and then:",
        output.join(&file).display()
    )?;
    for node in &config.nodes {
        let name = if config.has_nodes() {
            format!("bulkhead-{}-{}.service", config.name, node.name)
        } else {
            format!("bulkhead-{}.service", config.name)
        };
        let path = output.join(&name);
        std::fs::write(&path, unit(config, node, options))
            .with_context(|| format!("cannot write {}", path.display()))?;
        say!(
            "  on {}, put {} in /etc/systemd/system, and run: systemctl enable --now {name}",
            node.name,
            path.display()
        )?;
    }
    Ok(())
}

/// Each rank binds itself. This keeps the rest of the node within the NUMA nodes that its groups name.
fn numa_policy(config: &Config, node: &Node) -> String {
    let named: Option<BTreeSet<_>> = config.groups_on(&node.name).iter().map(|group| group.numa_node).collect();
    match named.filter(|named| !named.is_empty()) {
        Some(named) => {
            format!("NUMAPolicy=bind\nNUMAMask={}", named.iter().map(u32::to_string).collect::<Vec<_>>().join(","))
        }
        None => "NUMAPolicy=local".into(),
    }
}

fn unit(config: &Config, node: &Node, Options { user, program, .. }: &Options) -> String {
    let cluster = &config.name;
    let name = &node.name;
    let numa_policy = numa_policy(config, node);
    let watchdog_s = (3 * config.supervision.watchdog.as_secs()).max(30);
    let stop_s = config.supervision.drain_timeout.as_secs() + STOP_GRACE_S;
    // After a boot the driver makes its devices through nvidia-modprobe, which needs its setuid bit.
    let is_on_cpu = config.groups_on(name).iter().all(|group| group.device == Device::Cpu);
    let privileges = if is_on_cpu { "NoNewPrivileges=yes\n" } else { "" };
    format!(
        r#"[Unit]
Description=Bulkhead cluster {cluster}, node {name}
Wants=network-online.target
After=network-online.target nvidia-persistenced.service nvidia-fabricmanager.service
StartLimitIntervalSec=0

[Service]
Type=notify
# After a rolling restart, it is a successor of the main process that notifies.
NotifyAccess=all
User={user}
# For HF_TOKEN and the like.
EnvironmentFile=-/etc/bulkhead/{cluster}.env
LoadCredential=bundle:/etc/bulkhead/{cluster}.bundle.json
ExecStart="{program}" up --bundle ${{CREDENTIALS_DIRECTORY}}/bundle --node {name}
# It may have a model to download, and other nodes to wait for.
TimeoutStartSec=infinity
WatchdogSec={watchdog_s}
Restart=on-failure
RestartSec=2
# The supervisor drains its children in order, and restarts a rank that the kernel has killed.
KillMode=mixed
TimeoutStopSec={stop_s}
OOMPolicy=continue
{numa_policy}
LimitMEMLOCK=infinity
LimitNOFILE=1048576
{privileges}
[Install]
WantedBy=multi-user.target
"#
    )
}
