//! Fetches images, only ever from the hosts that the operator has listed.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use ureq::Agent;
use ureq::http::Uri;
use ureq::tls::{RootCerts, TlsConfig};

use super::{GivenImage, Images, Source};
use crate::error::Error;
use crate::lanes::Reservation;
use crate::limits::{FETCH_TIME, FETCHED_BYTES};

/// It blocks.
pub fn fetch_all(images: &mut Images, hosts: &[String], room: &mut Reservation) -> Result<(), Error> {
    let deadline = Instant::now() + FETCH_TIME;
    let mut bytes = 0;
    for GivenImage { param, source, .. } in &mut images.given {
        let Source::Url(url) = source else { continue };
        let left = (deadline.saturating_duration_since(Instant::now()), FETCHED_BYTES - bytes);
        let file = fetch(url, hosts, left).map_err(|error| Error {
            code: "invalid_image",
            ..Error::invalid(param, format!("{param} cannot be fetched: {error:#}"))
        })?;
        bytes += file.len();
        room.grow_to(bytes)?;
        *source = Source::Fetched(file);
    }
    Ok(())
}

fn fetch(url: &str, hosts: &[String], (time, bytes): (Duration, usize)) -> anyhow::Result<Vec<u8>> {
    let uri = url.parse::<Uri>().ok().filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
    let uri = uri.context("it is not a data:, http or https URL")?;
    // A port, or a user's name, is part of what must be listed.
    let host = uri.authority().map(|authority| authority.as_str().to_lowercase()).unwrap_or_default();
    ensure!(hosts.contains(&host), "{host:?} is not in router.image_hosts; send the image in a data: URL");
    let config = Agent::config_builder()
        .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
        .user_agent(concat!("bulkhead/", env!("CARGO_PKG_VERSION")))
        .max_redirects(0)
        .timeout_global(Some(time));
    let mut response = Agent::from(config.build()).get(uri).call()?;
    ensure!(response.status().is_success(), "its host answered {}, and redirects are not followed", response.status());
    let too_large =
        || format!("a request's images can have {} MiB together, and {FETCH_TIME:?} to come", FETCHED_BYTES >> 20);
    response.body_mut().with_config().limit(bytes as u64).read_to_vec().with_context(too_large)
}
