//! A node supervisor's process. Whatever can be found wrong is found before a child is started.
//!
//! It takes its ports and its model, finds the cluster's plan in [`join`], and then follows each plan that comes.

mod child_factory;
mod join;
mod node_info;
mod plan_store;
mod repair;
mod serve;
mod succession;
mod systemd;

use std::fs::File;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use bulkhead_models::Blueprint;
use bulkhead_platform::CoreBoard;
use bulkhead_proto::internal::PlanVersion;
use bulkhead_telemetry::{Journal, log};
use repair::Caretaker;
use succession::Lineage;

use crate::bundle::Bundle;
use crate::peers::Peers;
use crate::ports::Ports;
use crate::run_dir::RunDir;
use crate::spec::Charter;
use crate::task::{self, Inheritance, News, Orders};
use bulkhead_config::Config;
use bulkhead_config::folders::{create_private, write_private};
use bulkhead_planner::hardware::Hardware;
use bulkhead_planner::inventory::Site;
use bulkhead_planner::model::{self, Source};
use bulkhead_planner::plan::Station;

/// All that a supervisor holds for as long as it serves.
struct Post {
    /// The cluster's, with no port filled in.
    config: Config,
    charter: Charter,
    blueprint: Blueprint,
    run_dir: RunDir,
    caretaker: Caretaker,
    ports: Ports,
    cores: Arc<CoreBoard>,
    lineage: Arc<Lineage>,
    journal: Journal,
    launched: Instant,
    /// To whoever started it by an errand.
    news: Option<fn(&News)>,
}

pub fn run(Orders { bundle, node, binary, inheritance }: Orders, news: Option<fn(&News)>) -> anyhow::Result<()> {
    let Bundle { mut config, credentials, .. } = bundle;
    let run_dir = RunDir::of(&config.name)?;
    let _claim = inheritance.is_none().then(|| run_dir.claim()).transpose()?;
    if inheritance.is_some() {
        run_dir.move_in()?;
    } else {
        run_dir.found(own_entry(&config, &node)?.address.clone(), credentials)?;
        if news.is_some() {
            task::stop_unless_committed();
            detach_errors(&config);
        }
        // The cluster may have been changed since this node's bundle was written.
        let (peers, others) = (Peers::default(), config.nodes.iter().filter(|other| other.name != node));
        let running = crate::block_on(peers.latest(others, PlanVersion::default()))?;
        config = running.map(|it| it.plan.config).filter(|it| it.node(&node).is_some()).unwrap_or(config);
    }
    let journal = Journal::open(config.recorder_folder(), config.telemetry.recorder_bytes)?;
    let sink = journal.clone();
    let _log = log::start("node", config.traces().as_ref(), move |record| sink.add(record))?;
    let outcome =
        Post::take_up(config, (&node, binary), inheritance, (run_dir, journal.clone()), news).and_then(|post| {
            let lineage = Arc::clone(&post.lineage);
            crate::block_on(serve::serve(post)).inspect_err(|error| lineage.pass_on(error))
        });
    journal.flush();
    outcome
}

fn own_entry<'a>(config: &'a Config, node: &str) -> anyhow::Result<&'a bulkhead_config::Node> {
    let names = || config.nodes.iter().map(|node| &*node.name).collect::<Vec<_>>().join(", ");
    config.node(node).with_context(|| format!("there is no node {node:?}; there is {}", names()))
}

/// Libraries and panics write to standard error, which is about to lose its reader.
fn detach_errors(config: &Config) {
    let folder = config.recorder_folder();
    let file = create_private(&folder).ok().and_then(|()| File::create(folder.join("stderr.log")).ok());
    file.or_else(|| File::create("/dev/null").ok()).iter().for_each(bulkhead_platform::redirect_errors);
}

impl Post {
    fn take_up(
        config: Config,
        (node, binary): (&str, Option<String>),
        inheritance: Option<Inheritance>,
        (run_dir, journal): (RunDir, Journal),
        news: Option<fn(&News)>,
    ) -> anyhow::Result<Self> {
        let (entry, stage) =
            (own_entry(&config, node)?.clone(), |it: &str| news.map(|tell| tell(&News::Stage(it.into()))));
        let (ports, cores, lineage, earlier) = match inheritance {
            Some(inheritance) => inheritance.accept()?,
            None => (
                Ports::open(&config, &entry)?,
                CoreBoard::create(bulkhead_platform::usable_cores())?,
                Lineage::found()?,
                None,
            ),
        };
        let folder = match &earlier {
            Some(site) => site.folder.clone(),
            None => match model::source(&config.model)? {
                Source::Folder(folder) => folder,
                Source::Hub(model) => model.fetch(|| _ = stage("getting the model"))?,
            },
        };
        let launched = Instant::now();
        stage("checking the model, the devices and the memory");
        let (mut site, blueprint) = Site::survey(&config, node, folder)?;
        blueprint.caveats().iter().for_each(|caveat| tracing::warn!("the model is served with a change: {caveat}"));
        if let Some(earlier) = &earlier {
            site.remember_memory(earlier);
        } else {
            model::copy_language(&site.folder, &run_dir.0)?;
            if let Hardware::Cuda(gpus) = &mut site.hardware {
                gpus.try_out(&config, node)?;
            }
        }

        let (router_ports, metrics_port) = ports.addresses()?;
        let mut bound = config.clone();
        if let Some([http, grpc]) = router_ports.clone() {
            (bound.router.http, bound.router.grpc) = (http, grpc);
            if !bound.router.is_local() && config.router.api_keys.is_none() {
                tracing::warn!(
                    "the router listens beyond loopback with no router.api_key_file, so anyone who can reach it can use it"
                );
            }
        }
        let station = Station {
            binary,
            router_ports,
            metrics_port,
            recorder: config.recorder_folder(),
            ..Station::new(&config, entry, site)
        };
        let (vocabulary, page_tokens) = (blueprint.vocabulary(), blueprint.layout().page_tokens);
        let charter =
            Charter { send_bytes: station.send_bytes(&blueprint), config: bound, station, vocabulary, page_tokens };
        write_private(&run_dir.0.join(Charter::file(charter.station.id)), &serde_json::to_string(&charter)?)?;
        // Otherwise the router does it, and no request comes before that.
        if charter.config.has_nodes() {
            charter.language(&run_dir)?;
        }
        let (cores, lineage) = (Arc::new(cores), Arc::new(lineage));
        let caretaker = Caretaker::new(run_dir.clone());
        Ok(Self { config, charter, blueprint, run_dir, caretaker, ports, cores, lineage, journal, launched, news })
    }

    fn tell(&self, news: &News) {
        self.news.iter().for_each(|tell| tell(news));
    }
}
