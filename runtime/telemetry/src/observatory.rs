//! A node's observatory: it samples the node, keeps the journal, and answers questions, on a thread of its own.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use axum::routing::get;
use bulkhead_proto::internal::observatory_server::{self, ObservatoryServer};
use bulkhead_proto::internal::{Empty, Scope, Text};
use bulkhead_proto::transport::{self, MAX_MESSAGE_BYTES};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tonic::{Request, Response, Status, Streaming};

use crate::cluster_events::{self, ClusterEvents};
use crate::hardware::Hardware;
use crate::metrics::{self, METRICS_CONTENT_TYPE, Moving, Naming};
use crate::overview;
use crate::record::{Entry, Group, Record, Sample, Series, now_us};
use crate::reporter::client;
use crate::{Journal, NodeInfo, RequestLines};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// A cluster in which nothing changes is still recorded this often, which shows that it was alive.
const QUIET_SAMPLE_INTERVAL: Duration = Duration::from_secs(30);
const RATE_WINDOW_US: u64 = 10_000_000;
const MAX_SCRAPERS: usize = 32;
const PREDECESSOR_TIMEOUT: Duration = Duration::from_secs(1);
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Observatory {
    pub naming: Naming,
    /// Where the node has a standard output that someone may read.
    pub request_lines: Option<RequestLines>,
    pub journal: Journal,
    pub node_info: Arc<dyn NodeInfo>,
}

/// The observatory stops when this is dropped.
pub struct Watch {
    _alive: tokio::sync::oneshot::Sender<()>,
}

#[derive(Clone)]
struct Service(Arc<Observatory>, Hardware, Arc<ClusterEvents>);

impl Observatory {
    pub fn start(self, address: &str, scrapes: std::net::TcpListener) -> anyhow::Result<Watch> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let hardware = Hardware::start(Arc::clone(&self.node_info))?;
        let service = Service(Arc::new(self), hardware, Arc::default());
        let scrapes = {
            let _inside = runtime.enter();
            let rpc = ObservatoryServer::new(service.clone());
            transport::serve(address, tonic::service::Routes::new(rpc.max_decoding_message_size(MAX_MESSAGE_BYTES)))?;
            TcpListener::from_std(scrapes)?
        };
        let (watch, is_dropped) = tokio::sync::oneshot::channel();
        std::thread::Builder::new().name("observatory".into()).spawn(move || {
            let work = futures::future::join(service.keep_sampling(), service.serve_scrapes(scrapes));
            runtime.block_on(async {
                tokio::select! { _ = work => (), _ = is_dropped => () }
            });
        })?;
        Ok(Watch { _alive: watch })
    }
}

impl Service {
    fn sample(&self) -> Sample {
        self.with_hardware(self.0.node_info.sample())
    }

    fn with_hardware(&self, sample: Sample) -> Sample {
        Sample { host: self.1.host(), gpus: self.1.gpus(), ..sample }
    }

    async fn keep_sampling(&self) {
        let mut last = Sample::default();
        let mut recorded_at = Instant::now();
        loop {
            let sample = self.0.node_info.sample();
            let is_busy = sample.groups.iter().any(|group| group.work.queued + group.work.running > 0);
            if is_busy || sample != last || recorded_at.elapsed() >= QUIET_SAMPLE_INTERVAL {
                last = sample.clone();
                recorded_at = Instant::now();
                self.0.journal.add(Record::now(Entry::Sample(self.with_hardware(sample))));
            }
            tokio::time::sleep(SAMPLE_INTERVAL).await;
        }
    }

    async fn serve_scrapes(&self, listener: TcpListener) {
        let service = self.clone();
        let permits = Arc::new(Semaphore::new(MAX_SCRAPERS));
        let scrape = async move || {
            ([("content-type", METRICS_CONTENT_TYPE)], service.exposition(Scope { is_own_node: true }).await)
        };
        let node_info = Arc::clone(&self.0.node_info);
        let ready = async move || {
            let (here, groups) = (node_info.groups_here(), node_info.sample().groups);
            let serves = groups.iter().filter(|group| here.contains(&group.id)).any(|group| group.state == "ready");
            if serves { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
        };
        let routes = axum::Router::new().route("/metrics", get(scrape)).route("/ready", get(ready));
        while let Ok(permit) = Arc::clone(&permits).acquire_owned().await {
            let Ok((socket, _)) = listener.accept().await else {
                tokio::time::sleep(SAMPLE_INTERVAL).await;
                continue;
            };
            let socket = TokioIo::new(socket);
            let routes = TowerToHyperService::new(routes.clone());
            let connection =
                hyper::server::conn::http1::Builder::new().keep_alive(false).serve_connection(socket, routes);
            tokio::spawn(async move { (tokio::time::timeout(SCRAPE_TIMEOUT, connection).await, permit).0 });
        }
    }

    /// While two supervisors share the node's ports, the older answers for both. Counters then start again only once.
    async fn exposition(&self, scope: Scope) -> String {
        let forward = async { client(&self.0.node_info.predecessor()?).ok()?.metrics(scope).await.ok() };
        match tokio::time::timeout(PREDECESSOR_TIMEOUT, forward).await {
            Ok(Some(reply)) => reply.into_inner().text,
            _ => self.own_exposition(scope),
        }
    }

    fn own_exposition(&self, scope: Scope) -> String {
        let here = self.0.node_info.groups_here();
        let covers = |group: &Group| !scope.is_own_node || here.contains(&group.id);
        let gauges = self.0.journal.read(&[Series::Gauges]);
        let mut sample = self.sample();
        let now_us = now_us();
        // A group and the one that is replacing it have one name, and a series may come only once.
        let mut names = HashSet::new();
        sample.groups.retain(|group| covers(group) && names.insert(group.name.clone()));
        let moving = sample.groups.iter().map(|now| {
            let is_same_run = |then: &&Group| (&then.name, then.id) == (&now.name, now.id);
            let totals = |record: &Arc<Record>| {
                Some((record.at_us, record.sample()?.groups.iter().find(is_same_run)?.work.stats))
            };
            let older = || gauges.iter().rev().filter_map(totals).filter(|(at_us, _)| at_us + RATE_WINDOW_US <= now_us);
            let started = now.work.stats.started_tokens;
            let launched_us = gauges.first().map_or(now_us, |record| record.at_us);
            Moving {
                now: now.clone(),
                // Nothing changed between that sample and the window's start, or there would be a later one.
                before: older().next().unwrap_or_default().1,
                seconds: now_us.saturating_sub(launched_us).min(RATE_WINDOW_US) as f64 / 1e6,
                before_prompts: older().find(|(_, then)| then.started_tokens < started).unwrap_or_default().1,
            }
        });
        let Observatory { naming, journal, node_info, .. } = &*self.0;
        metrics::of_node(naming, &**node_info, &sample, &Vec::from_iter(moving), journal.dropped())
    }
}

#[tonic::async_trait]
impl observatory_server::Observatory for Service {
    async fn report(&self, request: Request<Streaming<Text>>) -> Result<Response<Empty>, Status> {
        let mut messages = request.into_inner();
        let Observatory { journal, request_lines, node_info, .. } = &*self.0;
        while let Some(Text { text }) = messages.message().await? {
            for record in text.lines().filter_map(|line| serde_json::from_str(line).ok()) {
                request_lines.iter().for_each(|lines| lines.offer(&record, node_info.logs_requests()));
                journal.add(record);
            }
        }
        Ok(Response::new(Empty {}))
    }

    async fn metrics(&self, request: Request<Scope>) -> Result<Response<Text>, Status> {
        Ok(Response::new(Text { text: self.exposition(request.into_inner()).await }))
    }

    async fn events(&self, _: Request<Empty>) -> Result<Response<Text>, Status> {
        Ok(Response::new(Text {
            text: cluster_events::own(&self.0.journal).await.iter().map(Record::to_line).collect(),
        }))
    }

    async fn overview(&self, _: Request<Empty>) -> Result<Response<Text>, Status> {
        let Observatory { journal, node_info, .. } = &*self.0;
        let mut records = self.2.read(journal, node_info.node(), node_info.other_nodes()).await;
        records.extend(journal.read(&[Series::Gauges]));
        records.sort_by_key(|record| record.at_us);
        records.push(Arc::new(Record::now(Entry::Sample(self.sample()))));
        let records: Vec<&Record> = records.iter().map(|record| &**record).collect();
        Ok(Response::new(Text { text: overview::of(&self.0.naming, &records).to_string() }))
    }
}
