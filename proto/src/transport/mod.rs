//! Connections between a cluster's processes.
//!
//! Each listener has a name. On its own node it is a Unix socket, in a folder that only the cluster's user can enter.
//! From elsewhere it is `NAME@HOST:PORT`, through that node's gate and under mutual TLS.

mod bound;
mod gate;

use std::error::Error;
use std::io;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use bound::Bound;
pub use bound::{REPAIR_INTERVAL, leave};
pub use gate::keep_gate;
use serde::{Deserialize, Serialize};
use tokio::net::{UnixDatagram, UnixListener};
use tonic::service::Routes;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity, Server, ServerTlsConfig};

/// Internal peers are trusted, and what they send is bounded by the limits on requests: a long prompt's scores, with
/// alternatives for each token, come to far more than tonic's default of 4 MiB.
pub const MAX_MESSAGE_BYTES: usize = 1 << 30;
/// A cluster's certificate is for every name under it.
pub const DOMAIN: &str = "bulkhead.internal";
/// Room for a whole KV chunk, so that sending one takes no round trips.
const WINDOW_BYTES: u32 = 16 << 20;
const FRAME_BYTES: u32 = 1 << 20;
/// A connection to another node is pinged this often, and is dead if no answer comes in as long again.
pub const PING_INTERVAL: Duration = Duration::from_secs(2);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

static HOME: OnceLock<Home> = OnceLock::new();

/// Where a process is.
#[derive(Debug)]
pub struct Home {
    pub folder: PathBuf,
    /// Its node's `HOST:PORT`, if it is on a node that has one.
    pub gate: Option<String>,
    pub credentials: Option<Credentials>,
}

/// What makes a process one of a cluster's. All three are PEM.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Credentials {
    pub authority: String,
    pub certificate: String,
    pub key: String,
}

impl std::fmt::Debug for Credentials {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}

impl Credentials {
    fn parts(&self) -> (Certificate, Identity) {
        (Certificate::from_pem(&self.authority), Identity::from_pem(&self.certificate, &self.key))
    }
}

/// It comes before any other call here. A process belongs to one cluster, so only the first counts.
pub fn settle(home: Home) {
    let _ = HOME.set(home);
}

fn home() -> &'static Home {
    HOME.get().expect("a process settles before it connects or listens")
}

pub fn address(name: &str, gate: Option<&str>) -> String {
    gate.map_or_else(|| name.into(), |gate| format!("{name}@{gate}"))
}

/// A channel that connects when it is first used, and again whenever the connection is lost.
pub fn channel(address: &str) -> io::Result<Channel> {
    let (name, gate) = address.split_once('@').map_or((address, None), |(name, gate)| (name, Some(gate)));
    let endpoint = match gate.filter(|gate| Some(*gate) != home().gate.as_deref()) {
        None => Endpoint::from_shared(format!("unix:{}", path(name, "sock").display())),
        Some(gate) => {
            let credentials = home().credentials.as_ref().ok_or(io::Error::other("there are no credentials"))?;
            let (authority, identity) = credentials.parts();
            let tls = ClientTlsConfig::new().ca_certificate(authority).identity(identity).timeout(HANDSHAKE_TIMEOUT);
            let endpoint = Endpoint::from_shared(format!("https://{gate}"));
            endpoint.and_then(|it| it.tls_config(tls.domain_name(format!("{name}.{DOMAIN}")))).map(|endpoint| {
                let endpoint = endpoint.connect_timeout(2 * PING_INTERVAL).keep_alive_while_idle(true);
                endpoint.http2_keep_alive_interval(PING_INTERVAL).keep_alive_timeout(PING_INTERVAL)
            })
        }
    };
    let endpoint = endpoint.map_err(io::Error::other)?;
    Ok(endpoint.initial_stream_window_size(WINDOW_BYTES).initial_connection_window_size(WINDOW_BYTES).connect_lazy())
}

/// Serves at an address on the present runtime, in place of any earlier process that did.
pub fn serve(address: &str, routes: Routes) -> io::Result<()> {
    let name = address.split('@').next().unwrap_or(address);
    let server = Server::builder()
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES);
    let local =
        futures::stream::unfold(Bound::new(path(name, "sock"), |path| UnixListener::bind(path))?, |mut bound| async {
            Some((bound.wait(UnixListener::poll_accept).await.map(|(socket, _)| socket), bound))
        });
    tokio::spawn(server.clone().add_routes(routes.clone()).serve_with_incoming(local));
    if let Some((authority, identity)) = home().credentials.as_ref().map(Credentials::parts) {
        let tls = ServerTlsConfig::new().client_ca_root(authority).identity(identity).timeout(HANDSHAKE_TIMEOUT);
        let server = server.http2_keepalive_interval(Some(PING_INTERVAL)).http2_keepalive_timeout(Some(PING_INTERVAL));
        let arrivals = gate::arrivals(Bound::new(path(name, "door"), |path| UnixDatagram::bind(path))?);
        tokio::spawn(
            server.tls_config(tls).map_err(io::Error::other)?.add_routes(routes).serve_with_incoming(arrivals),
        );
    }
    Ok(())
}

/// Why a call failed, down to the root of it.
pub fn cause(status: &tonic::Status) -> String {
    match root(status) {
        Some(cause) if cause.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::UnexpectedEof) => {
            "it hung up".into()
        }
        cause => cause.map_or_else(|| status.message().into(), ToString::to_string),
    }
}

/// Whether the machine itself answered, that nothing listens there.
pub fn is_absent(status: &tonic::Status) -> bool {
    let kind = root(status).and_then(|cause| cause.downcast_ref()).map(io::Error::kind);
    matches!(kind, Some(io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound))
}

fn root(status: &tonic::Status) -> Option<&(dyn Error + 'static)> {
    std::iter::successors(status.source(), |cause| (*cause).source()).last()
}

fn path(name: &str, extension: &str) -> PathBuf {
    home().folder.join(format!("{name}.{extension}"))
}
