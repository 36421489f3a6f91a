//! The events of the whole cluster, as `clusterctl diagnose` finds them, so that the live page tells of the same
//! incident.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bulkhead_proto::internal::Empty;
use futures::future::join_all;
use tokio::sync::Mutex;

use crate::Journal;
use crate::diagnosis::DEFAULT_WINDOW;
use crate::record::{Record, Series, now_us};
use crate::reporter::client;

/// Every tab that is open asks every two seconds.
const FRESH_FOR: Duration = Duration::from_secs(1);
/// A router waits twice as long for the page's data.
const NODE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct ClusterEvents(Mutex<Known>);

#[derive(Default)]
struct Known {
    read_at: Option<Instant>,
    /// By node. One that does not answer keeps what it last gave.
    events: HashMap<Option<String>, Vec<Arc<Record>>>,
}

pub(crate) async fn own(journal: &Journal) -> Vec<Record> {
    let journal = journal.clone();
    let since_us = now_us().saturating_sub(DEFAULT_WINDOW.as_micros() as u64);
    tokio::task::spawn_blocking(move || journal.history(&[Series::Events], since_us)).await.unwrap_or_default()
}

impl ClusterEvents {
    /// `others` has each other node's name, and its observatory's address.
    pub async fn read(
        &self,
        journal: &Journal,
        node: Option<String>,
        others: Vec<(String, String)>,
    ) -> Vec<Arc<Record>> {
        let mut known = self.0.lock().await;
        if known.read_at.is_none_or(|then| then.elapsed() > FRESH_FOR) {
            let ask = async |(name, address): (String, String)| {
                let lines =
                    tokio::time::timeout(NODE_TIMEOUT, client(&address).ok()?.events(Empty {})).await.ok()?.ok()?;
                Some((
                    Some(name),
                    lines.get_ref().text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect(),
                ))
            };
            let (own, theirs) = tokio::join!(own(journal), join_all(others.into_iter().map(ask)));
            for (node, records) in theirs.into_iter().flatten().chain([(node, own)]) {
                let named =
                    records.into_iter().map(|record| Arc::new(Record { node: node.clone(), ..record })).collect();
                known.events.insert(node, named);
            }
            known.read_at = Some(Instant::now());
        }
        known.events.values().flatten().cloned().collect()
    }
}
