//! `clusterctl dashboard`.

use bulkhead_telemetry::dashboard;

use crate::grafana::Grafana;
use bulkhead_agent::say;
use bulkhead_config::{Config, Flags};
use bulkhead_control::running::Running;

#[derive(clap::Args)]
pub struct Options {
    /// Print Prometheus alert rules, and not the dashboard
    #[arg(long, conflicts_with = "upload")]
    alerts: bool,
    /// Upload the dashboard to the Grafana at this address, with the service account's token in GRAFANA_TOKEN
    #[arg(long, value_name = "URL")]
    upload: Option<String>,
    /// The title or uid of the folder to upload into. It is created if there is none
    #[arg(long, default_value = "Bulkhead", requires = "upload")]
    folder: String,
}

pub fn run(config: Config, flags: Flags, options: &Options) -> anyhow::Result<()> {
    // A flag of `up` may have named the metrics otherwise than the file does.
    let running = bulkhead_agent::block_on(Running::find(&config.name)).ok().filter(|_| flags == Flags::default());
    let naming = running.map_or(config, |cluster| cluster.plan.config).naming();
    Ok(match &options.upload {
        Some(url) => say!("{}", Grafana::new(url)?.upload(dashboard::grafana(&naming), options.folder.trim())?),
        None if options.alerts => say!("{}", dashboard::alert_rules(&naming)),
        None => say!("{:#}", dashboard::grafana(&naming)),
    }?)
}
