//! Keeps the board up to date with the groups that other node supervisors have.

use std::time::Duration;

use bulkhead_proto::internal::Empty;
use bulkhead_proto::internal::node_client::NodeClient;
use bulkhead_proto::transport::{self, PING_INTERVAL};
use bulkhead_telemetry::log;
use bulkhead_telemetry::record::Kind;
use tokio::time::{Instant, sleep, timeout};

use crate::Neighbour;
use crate::board::StatusBoard;

const ASK_INTERVAL: Duration = Duration::from_millis(250);
/// Failures are counted, and not time alone, so that this machine's own sleep loses it no neighbour.
const FAILURES_UNTIL_LOST: u32 = 3;

pub async fn follow(Neighbour { address, node }: Neighbour, board: StatusBoard) -> std::io::Result<()> {
    let mut client = NodeClient::new(transport::channel(&address)?);
    let mut heard_at = Instant::now();
    let mut failures = 0;
    let mut is_lost = false;
    let note = |kind, lasted, what: &str| {
        node.iter().for_each(|node| log::notable(kind, None, lasted, &format!("node {node} {what}")));
    };
    loop {
        let answer = timeout(PING_INTERVAL, client.status(Empty {})).await.map_err(|_| "it is silent".into());
        match answer.and_then(|answer| answer.map_err(|status| transport::cause(&status))) {
            Ok(view) => {
                board.hear_from(&address, view.into_inner());
                heard_at = Instant::now();
                failures = 0;
                if std::mem::take(&mut is_lost) {
                    note(Kind::Recovered, Duration::ZERO, "answers again");
                }
            }
            Err(cause) => {
                failures += 1;
                if failures >= FAILURES_UNTIL_LOST && heard_at.elapsed() > PING_INTERVAL {
                    board.lose(&address);
                    if !std::mem::replace(&mut is_lost, true) {
                        note(Kind::NodeLost, heard_at.elapsed(), &format!("cannot be reached: {cause}"));
                    }
                }
            }
        }
        sleep(ASK_INTERVAL).await;
    }
}
