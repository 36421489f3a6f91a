//! The `[[node]]` tables. With none, the cluster has one node: the machine that `up` runs on.

use serde::{Deserialize, Serialize};
use toml::{Spanned, Value};

use crate::document::ConfigError;
use crate::values::{Address, Flag, name, text, value_types};

pub const GATE_PORT: u16 = 8002;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    pub ssh: String,
    /// Where the other nodes reach it. A cluster with no `[[node]]` has none.
    pub address: Option<String>,
    pub router: bool,
    pub http: Option<String>,
    pub grpc: Option<String>,
    /// It is in no file: it has joined by itself, with one replica.
    #[serde(default)]
    pub is_worker: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NodeTable {
    name: Option<Spanned<NodeName>>,
    ssh: Option<Destination>,
    address: Option<GateAddress>,
    router: Option<Spanned<Flag>>,
    http: Option<Address>,
    grpc: Option<Address>,
}

value_types! {
    NodeName(String) = node_name;
    Destination(String) = destination;
    GateAddress(String) = gate;
}

pub fn resolve_all(tables: Vec<Spanned<NodeTable>>) -> Result<Vec<Node>, ConfigError> {
    let Some(first) = tables.first().map(|first| Spanned::new(first.span(), ())) else {
        return Ok(vec![Node {
            name: "local".into(),
            ssh: String::new(),
            address: None,
            router: true,
            http: None,
            grpc: None,
            is_worker: false,
        }]);
    };
    let mut nodes = Vec::<Node>::new();
    for table in tables {
        let heading = Spanned::new(table.span(), ());
        let node = table.into_inner().resolve(&nodes)?;
        if let Some(twin) = nodes.iter().find(|earlier| earlier.address == node.address) {
            return Err(ConfigError::at(
                &heading,
                format!("node {} and node {} have the same address", twin.name, node.name),
            ));
        }
        nodes.push(node);
    }
    match nodes.iter().any(|node| node.router) {
        true => Ok(nodes),
        false => Err(ConfigError::at(&first, "node needs router = true in at least one")),
    }
}

impl NodeTable {
    fn resolve(self, earlier: &[Node]) -> Result<Node, ConfigError> {
        let is_taken = |name: &str| earlier.iter().any(|node| node.name == name);
        let name = match self.name {
            Some(name) if is_taken(&name.get_ref().0) => {
                return Err(ConfigError::at(
                    &name,
                    format!("node.name is {:?}, and so is an earlier node's", name.get_ref().0),
                ));
            }
            Some(name) => name.into_inner().0,
            None => (0..).map(|number| format!("node-{number}")).find(|name| !is_taken(name)).unwrap_or_default(),
        };
        let has_ports = self.http.is_some() || self.grpc.is_some();
        let router = match self.router {
            Some(router) if has_ports && !router.get_ref().0 => {
                return Err(ConfigError::at(&router, "node.router is false, so the node can have no http or grpc"));
            }
            router => router.map_or(has_ports || earlier.is_empty(), |it| it.into_inner().0),
        };
        let ssh = self.ssh.map_or(name.clone(), |it| it.0);
        let address = Some(self.address.map_or(with_port(ssh.rsplit('@').next().unwrap_or_default()), |it| it.0));
        let [http, grpc] = [self.http, self.grpc].map(|given| given.map(|it| it.0));
        Ok(Node { name, ssh, address, router, http, grpc, is_worker: false })
    }
}

impl Node {
    pub fn worker(name: &str, address: &str) -> anyhow::Result<Self> {
        let is_plain = bulkhead_gateway::limits::is_plain_id(name);
        anyhow::ensure!(is_plain, "--node is {name:?}, and must be letters, digits, `-`, `_` or `.`");
        let address = Some(gate(&address.into()).map_err(|problem| anyhow::anyhow!("--address {problem}"))?);
        Ok(Self {
            name: name.into(),
            ssh: String::new(),
            address,
            router: false,
            http: None,
            grpc: None,
            is_worker: true,
        })
    }

    /// Of one of its listeners.
    pub fn reach(&self, name: &str) -> String {
        bulkhead_proto::transport::address(name, self.address.as_deref())
    }
}

/// It is also its default name to ssh, which must not take it for an option.
fn node_name(value: &Value) -> Result<String, String> {
    Some(name(value)?).filter(|name| !name.starts_with('-')).ok_or("must not start with `-`".into())
}

/// ssh puts parts of it into a `ProxyCommand`, which a shell runs.
fn destination(value: &Value) -> Result<String, String> {
    let text = text(value)?;
    let is_plain = |part: &str| {
        !part.is_empty()
            && !part.starts_with('-')
            && part.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_.:".contains(&it))
    };
    if text.split('@').all(is_plain) && text.rsplit('@').next().is_some_and(|host| host.matches(':').count() != 1) {
        return Ok(text);
    }
    Err(format!("is {text:?}, and must be a host or user@host; a port or any other option goes in ssh's own config"))
}

fn gate(value: &Value) -> Result<String, String> {
    let gate = with_port(&text(value)?.to_lowercase());
    let port = gate.parse::<tonic::transport::Uri>().ok().and_then(|uri| uri.port_u16());
    let is_valid = port.is_some_and(|port| port > 0) && !gate.contains(['/', '@']) && !gate.starts_with("0.0.0.0:");
    is_valid
        .then_some(gate)
        .ok_or("must be a host that the other nodes can reach, such as \"10.0.0.5\" or \"gpu-a:8002\"".into())
}

fn with_port(host: &str) -> String {
    match host.matches(':').count() {
        0 => format!("{host}:{GATE_PORT}"),
        _ if host.ends_with(']') => format!("{host}:{GATE_PORT}"),
        2.. if !host.starts_with('[') => format!("[{host}]:{GATE_PORT}"),
        _ => host.into(),
    }
}
