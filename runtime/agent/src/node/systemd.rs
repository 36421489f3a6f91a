//! What a node tells systemd. A notice blocks while systemd's queue is full, so each is sent from a thread of its own.

use std::time::Duration;

use sd_notify::NotifyState;
use tokio::sync::oneshot;

pub fn say_ready() {
    drop(notify(NotifyState::Ready));
}

pub fn say_stopping() {
    drop(notify(NotifyState::Stopping));
}

/// It runs on the supervisors' own thread, so it stops if they hang.
pub async fn feed_watchdog() {
    let Some(period_us) = std::env::var("WATCHDOG_USEC").ok().and_then(|text| text.parse::<u64>().ok()) else { return };
    loop {
        let _ = notify(NotifyState::Watchdog).await;
        tokio::time::sleep(Duration::from_micros(period_us / 4)).await;
    }
}

/// The receiver hears when the notice has gone, or cannot go.
fn notify(state: NotifyState<'static>) -> oneshot::Receiver<std::io::Result<()>> {
    let (sent, is_sent) = oneshot::channel();
    let _ =
        std::thread::Builder::new().name("notify".into()).spawn(move || sent.send(sd_notify::notify(false, &[state])));
    is_sent
}
