//! All that a node needs to run: the configuration with its secrets, and the cluster's credentials.
//!
//! The operator's machine keeps one too. That is how its commands find the nodes, and are let in.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use bulkhead_proto::transport::{self, Credentials, DOMAIN, Home};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair};
use serde::{Deserialize, Serialize};

use crate::run_dir::RunDir;
use bulkhead_config::folders::{create_private, state_folder, write_private};
use bulkhead_config::{Config, Keys, Node, make_key};

const FORMAT_VERSION: u64 = 2;

#[derive(Clone, Serialize, Deserialize)]
pub struct Bundle {
    bulkhead_bundle: u64,
    pub config: Config,
    /// A cluster with no `[[node]]` needs none.
    pub credentials: Option<Credentials>,
    /// Its only API key was made for it.
    #[serde(default)]
    pub has_made_api_key: bool,
}

/// What must stay the same whichever machine writes a bundle, or its nodes and clients would be shut out. Where a file
/// of this name is beside a bundle, it takes the place of the bundle's own.
pub const IDENTITY_FILE: &str = "identity.json";

#[derive(Serialize, Deserialize)]
pub struct Identity {
    credentials: Credentials,
    pub api_key: String,
    pub admin_key: String,
}

impl Identity {
    /// The same each time on one machine.
    pub fn of(bundle: &Bundle) -> anyhow::Result<Self> {
        let path = state_folder().join(format!("{}.{IDENTITY_FILE}", bundle.config.name));
        if !path.exists() {
            let credentials = bundle.credentials.clone().map_or_else(make_credentials, Ok)?;
            create_private(&state_folder())?;
            write_private(
                &path,
                serde_json::to_string(&Self { credentials, api_key: make_key()?, admin_key: make_key()? })?,
            )?;
        }
        Self::read(&path)
    }

    fn read(path: &Path) -> anyhow::Result<Self> {
        serde_json::from_str(&bulkhead_config::text_file::read(path)?)
            .with_context(|| format!("cannot use {}", path.display()))
    }

    pub fn give_to(&self, bundle: &mut Bundle) {
        bundle.credentials = bundle.config.has_nodes().then(|| self.credentials.clone());
        bundle.config.router.made_admin_key = Some(self.admin_key.clone());
        if bundle.has_made_api_key {
            bundle.config.router.api_keys = Some(Keys::Given(vec![self.api_key.clone()]));
        }
    }
}

impl Bundle {
    pub fn new(config: Config, credentials: Option<Credentials>) -> Self {
        Self { bulkhead_bundle: FORMAT_VERSION, config, credentials, has_made_api_key: false }
    }

    /// A cluster keeps its credentials from one launch to the next, so that a node can be started again by itself.
    pub fn issue(mut config: Config) -> anyhow::Result<Self> {
        config.router.read_secrets()?;
        config.router.keep_or_make_admin_key()?;
        if !config.has_nodes() {
            return Ok(Self::new(config, None));
        }
        let run_dir = RunDir::of(&config.name)?;
        let in_use = run_dir.is_claimed().then(|| run_dir.credentials().ok().flatten()).flatten();
        let earlier = Self::recall(&config.name)?;
        let known = in_use.or(earlier.as_ref().and_then(|bundle| bundle.credentials.clone()));
        let bundle = Self::new(config, Some(known.map_or_else(make_credentials, Ok)?));
        // The cluster may still be running where it was.
        let mut record = bundle.clone();
        let is_new = |node: &Node| bundle.config.nodes.iter().all(|it| it.address != node.address);
        record.config.nodes.extend(earlier.into_iter().flat_map(|earlier| earlier.config.nodes).filter(is_new));
        record.remember().map(|()| bundle)
    }

    pub fn recall(cluster: &str) -> anyhow::Result<Option<Self>> {
        Some(record(cluster)).filter(|path| path.exists()).map(|path| Self::load(&path)).transpose()
    }

    pub fn remember(&self) -> anyhow::Result<()> {
        create_private(&state_folder())?;
        write_private(&record(&self.config.name), &self.to_text()?)
    }

    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let not_one = || format!("{} is not a bundle; `clusterctl systemd` writes one", path.display());
        let json: serde_json::Value =
            serde_json::from_str(&bulkhead_config::text_file::read(path)?).with_context(not_one)?;
        let version = json["bulkhead_bundle"].as_u64().with_context(not_one)?;
        ensure!(
            version <= FORMAT_VERSION,
            "{} has format {version}, and this release reads up to {FORMAT_VERSION}",
            path.display()
        );
        let mut bundle: Self = serde_json::from_value(json).with_context(not_one)?;
        ensure!(!bundle.config.nodes.is_empty(), not_one());
        if path.with_file_name(IDENTITY_FILE).exists() {
            Identity::read(&path.with_file_name(IDENTITY_FILE))?.give_to(&mut bundle);
        }
        Ok(bundle)
    }

    pub fn to_text(&self) -> anyhow::Result<String> {
        Ok(serde_json::to_string_pretty(self)? + "\n")
    }

    /// Makes this process one that reaches every node through its gate.
    pub fn call_from_outside(&self) -> anyhow::Result<()> {
        let folder = RunDir::of(&self.config.name)?.0;
        transport::settle(Home { folder, gate: None, credentials: self.credentials.clone() });
        Ok(())
    }
}

fn record(cluster: &str) -> PathBuf {
    state_folder().join(format!("{cluster}.bundle.json"))
}

/// The authority's key is dropped here, so it never vouches for any other certificate.
fn make_credentials() -> anyhow::Result<Credentials> {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.distinguished_name.push(DnType::CommonName, "Bulkhead cluster authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
    let mut member = CertificateParams::new([format!("*.{DOMAIN}")])?;
    let key = KeyPair::generate()?;
    member.distinguished_name.push(DnType::CommonName, "Bulkhead cluster member");
    member.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
    Ok(Credentials {
        certificate: member.signed_by(&key, &authority)?.pem(),
        authority: authority.pem(),
        key: key.serialize_pem(),
    })
}
