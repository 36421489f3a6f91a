//! A router's line to its node's observatory.

use std::sync::Arc;
use std::time::Duration;

use bulkhead_proto::internal::observatory_client::ObservatoryClient;
use bulkhead_proto::internal::{Empty, Scope, Text};
use bulkhead_proto::transport::{self, MAX_MESSAGE_BYTES};
use futures::{Stream, StreamExt};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Channel;

use crate::Meters;
use crate::record::{Entry, Record};

const QUEUED_RECORDS: usize = 16_384;
const RECORDS_PER_MESSAGE: usize = 256;
const TRAFFIC_INTERVAL: Duration = Duration::from_secs(1);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Reporter {
    pub meters: Arc<Meters>,
    observatory: ObservatoryClient<Channel>,
    /// `None` ends the stream.
    records: mpsc::Sender<Option<Record>>,
}

impl Reporter {
    /// Call it inside a runtime. The task ends when the observatory has all that came before [`Self::close`].
    pub fn start(address: &str, meters: Meters) -> anyhow::Result<(Self, JoinHandle<()>)> {
        let observatory = client(address)?;
        let (records, queue) = mpsc::channel(QUEUED_RECORDS);
        let reporter = Self { meters: Arc::new(meters), observatory, records };
        let mut client = reporter.observatory.clone();
        let ticker = reporter.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(TRAFFIC_INTERVAL).await;
                ticker.report_traffic();
            }
        });
        Ok((reporter, tokio::spawn(async move { _ = client.report(messages(queue)).await })))
    }

    pub fn record(&self, record: Record) {
        let _ = self.records.try_send(Some(record));
    }

    pub fn report_traffic(&self) {
        self.meters.take_recent().into_iter().for_each(|traffic| self.record(Record::now(Entry::Traffic(traffic))));
    }

    pub async fn close(&self, task: JoinHandle<()>) {
        self.report_traffic();
        let _ = self.records.try_send(None);
        let _ = timeout(ANSWER_TIMEOUT, task).await;
    }

    /// The whole cluster's, or the router's alone if the node does not answer.
    pub async fn metrics(&self, tenants: &[String]) -> String {
        let of_node = timeout(ANSWER_TIMEOUT, self.observatory.clone().metrics(Scope::default())).await;
        self.meters.encode(tenants)
            + &of_node.ok().and_then(Result::ok).map(|it| it.into_inner().text).unwrap_or_default()
    }

    pub async fn overview(&self) -> Option<String> {
        Some(timeout(ANSWER_TIMEOUT, self.observatory.clone().overview(Empty {})).await.ok()?.ok()?.into_inner().text)
    }
}

pub(crate) fn client(address: &str) -> std::io::Result<ObservatoryClient<Channel>> {
    Ok(ObservatoryClient::new(transport::channel(address)?).max_decoding_message_size(MAX_MESSAGE_BYTES))
}

fn messages(queue: mpsc::Receiver<Option<Record>>) -> impl Stream<Item = Text> + Send {
    let records = tokio_stream::StreamExt::map_while(ReceiverStream::new(queue), |record| record);
    records
        .ready_chunks(RECORDS_PER_MESSAGE)
        .map(|records| Text { text: records.iter().map(Record::to_line).collect() })
}
