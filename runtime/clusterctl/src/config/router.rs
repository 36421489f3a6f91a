//! The `[router]` table.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use bulkhead_core::router::Routing;
use serde::{Deserialize, Serialize};
use toml::de::DeValue;

use super::resolve;
use super::secrets::{Keys, Pem};
use super::section::{Mistake, Section};
use super::values::{address, choice, count, duration, list, text};

pub(super) const DEFAULT_GRPC: &str = "127.0.0.1:8001";
const ROUTINGS: [(&str, Routing); 2] = [("cache-aware", Routing::CacheAware), ("round-robin", Routing::RoundRobin)];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Router {
    pub http: String,
    pub grpc: String,
    pub api_keys: Option<Keys>,
    pub admin_keys: Option<Keys>,
    /// Made at launch, since an API key is never an admin key.
    #[serde(default)]
    pub made_admin_key: Option<String>,
    /// The certificate and its key.
    pub tls: Option<[Pem; 2]>,
    pub allowed_origins: Vec<String>,
    pub allowed_hosts: Vec<String>,
    pub max_connections: u32,
    pub slow_client_timeout: Duration,
    #[serde(with = "RoutingName")]
    pub routing: Routing,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Routing")]
enum RoutingName {
    CacheAware,
    RoundRobin,
}

impl Router {
    pub(super) fn read(section: &mut Section, base: &Path) -> Result<Self, Mistake> {
        let path = |value: &DeValue| text(value).map(|path| resolve(base, &path));
        let http = section.take("http", address)?.unwrap_or_else(|| "127.0.0.1:8000".into());
        let grpc = section.take("grpc", |value| match address(value)? {
            grpc if grpc == http && !grpc.ends_with(":0") => Err("is the same as router.http".into()),
            grpc => Ok(grpc),
        })?;
        let key = section.take("tls_key_file", path)?;
        let tls =
            section.take("tls_cert_file", |value| Ok([path(value)?, key.clone().ok_or("needs tls_key_file")?]))?;
        section.take("tls_key_file", |_| tls.as_ref().map(drop).ok_or("needs tls_cert_file".into()))?;
        Ok(Self {
            http,
            grpc: grpc.unwrap_or_else(|| DEFAULT_GRPC.into()),
            api_keys: section.take("api_key_file", path)?.map(Keys::File),
            admin_keys: section.take("admin_key_file", path)?.map(Keys::File),
            made_admin_key: None,
            tls: tls.map(|paths| paths.map(Pem::File)),
            allowed_origins: section.take("allowed_origins", list(origin))?.unwrap_or_default(),
            allowed_hosts: section.take("allowed_hosts", list(host))?.unwrap_or_default(),
            max_connections: section.take("max_connections", count(1..=1 << 20))?.unwrap_or(4096),
            slow_client_timeout: section.take("slow_client_timeout", duration)?.unwrap_or(Duration::from_secs(75)),
            routing: section.take("routing", choice(&ROUTINGS))?.unwrap_or(Routing::CacheAware),
        })
    }

    /// Of a running cluster, whose addresses are the ones that were bound.
    pub fn is_local(&self) -> bool {
        [&self.http, &self.grpc]
            .iter()
            .all(|it| it.parse().is_ok_and(|it: SocketAddr| it.ip().to_canonical().is_loopback()))
    }
}

fn origin(value: &DeValue) -> Result<String, String> {
    let origin = text(value)?.trim_end_matches('/').to_lowercase();
    let is_valid =
        origin.split_once("://").is_some_and(|(_, host)| !host.is_empty() && !host.contains(['/', '*', ' ']));
    if is_valid {
        Ok(origin)
    } else {
        Err(format!("has {origin:?}, and each must be such as \"https://chat.example.com\""))
    }
}

fn host(value: &DeValue) -> Result<String, String> {
    let host = text(value)?.trim_end_matches('.').to_lowercase();
    if host.contains(['/', ':', '*', ' ']) {
        Err(format!("has {host:?}, and each must be a name with no port"))
    } else {
        Ok(host)
    }
}
