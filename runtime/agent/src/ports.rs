//! A node's listening sockets. They are its agent's, so they outlive a router, and pass to a successor.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::os::fd::{AsRawFd, RawFd};

use anyhow::anyhow;
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};

use bulkhead_config::{Config, Node};

/// Connections wait in this queue during a burst, and while the router restarts.
const BACKLOG: i32 = 4096;
/// The port that OpenTelemetry's Prometheus exporters take. If it is in use, any free one will do.
const NODE_METRICS: [&str; 2] = ["127.0.0.1:9464", "127.0.0.1:0"];

#[derive(Serialize, Deserialize)]
pub struct Ports<T = TcpListener> {
    /// HTTP's and gRPC's.
    pub router: Option<[T; 2]>,
    pub metrics: T,
    pub gate: Option<T>,
}

impl Ports {
    pub fn open(config: &Config, node: &Node) -> anyhow::Result<Self> {
        let either = |name, own: &Option<String>, usual| match own {
            Some(own) => listen(&format!("node.{name}"), own),
            None => listen(&format!("router.{name}"), usual),
        };
        let router = || {
            anyhow::Ok([
                either("http", &node.http, &config.router.http)?,
                either("grpc", &node.grpc, &config.router.grpc)?,
            ])
        };
        let metrics = |address| listen("telemetry.node_metrics", address);
        Ok(Self {
            router: node.router.then(router).transpose()?,
            gate: node.address.as_deref().map(open_gate).transpose()?,
            metrics: match &config.telemetry.node_metrics {
                Some(address) => metrics(address)?,
                None => metrics(NODE_METRICS[0]).or_else(|_| metrics(NODE_METRICS[1]))?,
            },
        })
    }

    /// The router's, and that of the metrics.
    pub fn addresses(&self) -> io::Result<(Option<[String; 2]>, String)> {
        let Ports { router, metrics, .. } =
            self.try_map(|port| port.local_addr().map(|address| address.to_string()))?;
        Ok((router, metrics))
    }

    pub fn descriptors(&self) -> Ports<RawFd> {
        self.try_map(|port| Ok(port.as_raw_fd())).expect("nothing here fails")
    }
}

impl<T> Ports<T> {
    pub fn try_map<U>(&self, change: impl Fn(&T) -> io::Result<U>) -> io::Result<Ports<U>> {
        Ok(Ports {
            router: self
                .router
                .as_ref()
                .map(|[http, grpc]| io::Result::Ok([change(http)?, change(grpc)?]))
                .transpose()?,
            metrics: change(&self.metrics)?,
            gate: self.gate.as_ref().map(&change).transpose()?,
        })
    }

    pub fn all(&self) -> impl Iterator<Item = &T> {
        self.router.iter().flatten().chain([&self.metrics]).chain(&self.gate)
    }
}

/// On a machine itself its name often means loopback, and an address behind NAT is not its own. Then it listens on all.
fn open_gate(address: &str) -> anyhow::Result<TcpListener> {
    let port = address.rsplit(':').next().unwrap_or_default();
    let exact = address.parse::<SocketAddr>().is_ok().then(|| address.to_owned());
    let can_be_had =
        |address: &String| bind(address).map_or_else(|error| error.kind() == ErrorKind::AddrInUse, |_| true);
    let choice = exact.into_iter().chain([format!("[::]:{port}")]).find(can_be_had);
    listen("node.address", &choice.unwrap_or_else(|| format!("0.0.0.0:{port}")))
}

fn listen(key: &str, address: &str) -> anyhow::Result<TcpListener> {
    bind(address).map_err(|error| match error.kind() {
        ErrorKind::AddrInUse => anyhow!("{address} is in use already; stop what is using it, or change {key}"),
        _ => anyhow!("cannot listen on {address} ({key}): {error}"),
    })
}

fn bind(address: &str) -> io::Result<TcpListener> {
    // A name such as localhost may have both kinds of address, and clients most often try IPv4.
    let address = address.to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6).ok_or(ErrorKind::AddrNotAvailable)?;
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG).map(|()| socket.into())
}
