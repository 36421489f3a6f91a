//! Reads a request's body, within the limits on its size, its speed and the memory of all bodies together.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use bulkhead_core::Tenant;
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout, timeout_at};

use crate::error::{Error, Kind};
use crate::lanes::Reservation;
use crate::limits::{BODY_BYTES, MIN_BODY_BYTES_PER_SECOND};
use crate::server::Server;
use crate::tenant::Caller;

const DISCARD_FOR: Duration = Duration::from_secs(1);

/// A client that has no `permission` gets that error, and its body takes no room.
pub async fn read_if(
    permission: Result<Caller, Error>,
    mut body: Body,
    server: &Server,
) -> Result<(Caller, Vec<u8>, Reservation), Error> {
    let outcome = match permission {
        Ok(who) => collect(&mut body, who.id, server).await.map(|(bytes, room)| (who, bytes, room)),
        Err(error) => Err(error),
    };
    if outcome.is_err() {
        discard(body).await;
    }
    outcome
}

/// Closing a connection with unread bytes resets it, and a client that is still sending would never see its error.
pub async fn discard(mut body: Body) {
    let _ = timeout(DISCARD_FOR, async { while let Some(Ok(_)) = body.frame().await {} }).await;
}

async fn collect(body: &mut Body, tenant: Tenant, server: &Server) -> Result<(Vec<u8>, Reservation), Error> {
    let started = Instant::now();
    let patience = server.config.slow_client_timeout;
    let mut bytes = Vec::new();
    let mut room = server.lanes.reserve(tenant);
    loop {
        if bytes.len() as u64 + body.size_hint().lower().min(u32::MAX.into()) > BODY_BYTES as u64 {
            let message = format!("the body is over the limit of {} MiB", BODY_BYTES >> 20);
            return Err(Error::new(Kind::TooLarge, "body_too_large", message));
        }
        let earned = Duration::from_secs_f64(bytes.len() as f64 / MIN_BODY_BYTES_PER_SECOND);
        let deadline = (started + earned).min(Instant::now()) + patience;
        let frame = timeout_at(deadline, body.frame()).await.map_err(|_| {
            Error::new(
                Kind::TooSlow,
                "slow_client",
                format!("the body came too slowly for router.slow_client_timeout ({patience:?})"),
            )
        })?;
        let Some(frame) = frame else { return Ok((bytes, room)) };
        let frame = frame
            .map_err(|error| Error::new(Kind::Invalid, "invalid_body", format!("cannot read the body: {error}")))?;
        if let Some(data) = frame.data_ref() {
            room.grow_to(bytes.len() + data.len())?;
            bytes.extend_from_slice(data);
        }
    }
}
