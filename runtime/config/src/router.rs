//! The `[router]` table.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bulkhead_core::router::Routing;
use serde::{Deserialize, Serialize};
use toml::{Spanned, Value};

use crate::document::ConfigError;
use crate::folders::resolve;
use crate::keys::Keys;
use crate::tenant::Tenant;
use crate::values::{Address, Text, TimeSpan, choice, count, list, text, value_types};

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
    #[serde(default)]
    pub tenants: Vec<Tenant>,
    /// The certificate and its key.
    pub tls: Option<[Pem; 2]>,
    pub allowed_origins: Vec<String>,
    pub allowed_hosts: Vec<String>,
    /// Those that images may be fetched from.
    #[serde(default)]
    pub image_hosts: Vec<String>,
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Pem {
    File(PathBuf),
    Given(String),
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RouterTable {
    http: Option<Address>,
    grpc: Option<Spanned<Address>>,
    api_key_file: Option<Text>,
    admin_key_file: Option<Text>,
    tls_cert_file: Option<Spanned<Text>>,
    tls_key_file: Option<Spanned<Text>>,
    allowed_origins: Option<Origins>,
    allowed_hosts: Option<Hosts>,
    image_hosts: Option<ImageHosts>,
    max_connections: Option<Connections>,
    slow_client_timeout: Option<TimeSpan>,
    routing: Option<RoutingChoice>,
}

value_types! {
    Origins(Vec<String>) = list(origin);
    Hosts(Vec<String>) = list(host);
    ImageHosts(Vec<String>) = list(image_host);
    Connections(u32) = count(1..=1 << 20);
    RoutingChoice(Routing) = choice(&ROUTINGS);
}

impl RouterTable {
    pub fn resolve(self, base: &Path, tenants: Vec<Tenant>) -> Result<Router, ConfigError> {
        let path = |path: Text| resolve(base, &path.0);
        let http = self.http.map_or("127.0.0.1:8000".into(), |it| it.0);
        if let Some(grpc) = self.grpc.as_ref().filter(|grpc| grpc.get_ref().0 == http && !http.ends_with(":0")) {
            return Err(ConfigError::at(grpc, "router.grpc is the same as router.http"));
        }
        let tls = match (self.tls_cert_file, self.tls_key_file) {
            (Some(certificate), Some(key)) => Some([certificate, key].map(|file| Pem::File(path(file.into_inner())))),
            (Some(certificate), None) => {
                return Err(ConfigError::at(&certificate, "router.tls_cert_file needs tls_key_file"));
            }
            (None, Some(key)) => return Err(ConfigError::at(&key, "router.tls_key_file needs tls_cert_file")),
            (None, None) => None,
        };
        Ok(Router {
            http,
            grpc: self.grpc.map_or(DEFAULT_GRPC.into(), |it| it.into_inner().0),
            api_keys: self.api_key_file.map(path).map(Keys::File),
            admin_keys: self.admin_key_file.map(path).map(Keys::File),
            made_admin_key: None,
            tenants,
            tls,
            allowed_origins: self.allowed_origins.map_or(Vec::new(), |it| it.0),
            allowed_hosts: self.allowed_hosts.map_or(Vec::new(), |it| it.0),
            image_hosts: self.image_hosts.map_or(Vec::new(), |it| it.0),
            max_connections: self.max_connections.map_or(4096, |it| it.0),
            slow_client_timeout: self.slow_client_timeout.map_or(Duration::from_secs(75), |it| it.0),
            routing: self.routing.map_or(Routing::CacheAware, |it| it.0),
        })
    }
}

impl Router {
    pub fn has_keys(&self) -> bool {
        self.api_keys.is_some() || !self.tenants.is_empty()
    }

    /// Of a running cluster, whose addresses are the ones that were bound.
    pub fn is_local(&self) -> bool {
        [&self.http, &self.grpc]
            .iter()
            .all(|it| it.parse().is_ok_and(|it: SocketAddr| it.ip().to_canonical().is_loopback()))
    }
}

fn origin(value: &Value) -> Result<String, String> {
    let origin = text(value)?.trim_end_matches('/').to_lowercase();
    let is_valid =
        origin.split_once("://").is_some_and(|(_, host)| !host.is_empty() && !host.contains(['/', '*', ' ']));
    if is_valid {
        Ok(origin)
    } else {
        Err(format!("has {origin:?}, and each must be such as \"https://chat.example.com\""))
    }
}

fn host(value: &Value) -> Result<String, String> {
    let host = text(value)?.trim_end_matches('.').to_lowercase();
    if host.contains(['/', ':', '*', ' ']) {
        Err(format!("has {host:?}, and each must be a name with no port"))
    } else {
        Ok(host)
    }
}

fn image_host(value: &Value) -> Result<String, String> {
    let host = text(value)?.to_lowercase();
    if host.contains(['/', '*', '@', ' ']) {
        Err(format!("has {host:?}, and each must be such as \"images.example.com\" or \"10.0.0.7:9000\""))
    } else {
        Ok(host)
    }
}
