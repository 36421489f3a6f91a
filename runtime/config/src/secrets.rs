//! The router's keys and certificate: the files that they come from, and the form in which they reach it.

use std::collections::HashMap;

use anyhow::{Context, bail, ensure};
use bulkhead_gateway::{ApiKeys, ClientKeys, TenantRules, Tls};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio_rustls::rustls::crypto::aws_lc_rs;

use crate::digest::digest_of;
use crate::keys::Keys;
use crate::router::{Pem, Router};
use crate::tenant::Tenant;
use crate::text_file;

/// They can change while a router serves.
#[derive(Serialize, Deserialize)]
pub struct Secrets {
    api_keys: Option<Vec<String>>,
    tenants: Vec<(TenantRules, Vec<String>)>,
    /// No client has it. It lets `clusterctl` in, and signs receipts.
    cluster_key: Option<String>,
    admin_keys: Option<Vec<String>>,
    tls: Option<[String; 2]>,
}

impl Router {
    pub fn secrets(&self) -> anyhow::Result<Secrets> {
        let read = |keys: &Option<Keys>| keys.as_ref().map(Keys::read_some).transpose();
        let admin_keys = read(&self.admin_keys).context("router.admin_key_file")?;
        Ok(Secrets {
            api_keys: read(&self.api_keys).context("router.api_key_file")?,
            tenants: self.tenant_keys()?,
            cluster_key: self.made_admin_key.as_ref().map(|made| hex(&Sha256::digest(format!("cluster {made}")))),
            admin_keys: admin_keys.or(self.admin_key_in_use().map(|made| vec![made.into()])),
            tls: self.tls.as_ref().map(|[chain, key]| anyhow::Ok([chain.read()?, key.read()?])).transpose()?,
        })
    }

    fn tenant_keys(&self) -> anyhow::Result<Vec<(TenantRules, Vec<String>)>> {
        let mut owners = HashMap::new();
        for (keys, owner) in [(&self.api_keys, "router.api_key_file"), (&self.admin_keys, "router.admin_key_file")] {
            owners.extend(keys.iter().flat_map(Keys::read).flatten().map(|key| (key, owner.to_owned())));
        }
        let read = |Tenant { rules, keys, line }: &Tenant| {
            let own = format!("tenant {}", rules.name);
            let place = format!("line {}: the key_file of {own}", line.0);
            let keys = keys.read().context(place.clone())?;
            if let Some(other) =
                keys.iter().find_map(|key| owners.insert(key.clone(), own.clone()).filter(|it| *it != own))
            {
                bail!("{place} has a key that {other} has too");
            }
            Ok((rules.clone(), keys))
        };
        self.tenants.iter().map(read).collect()
    }

    pub fn keep_or_make_admin_key(&mut self) -> anyhow::Result<()> {
        self.made_admin_key = Some(self.made_admin_key.take().map_or_else(make_key, Ok)?);
        Ok(())
    }

    /// The one that was made at launch, where there are API keys and no admin key was given.
    pub fn admin_key_in_use(&self) -> Option<&str> {
        self.made_admin_key.as_deref().filter(|_| self.has_keys() && self.admin_keys.is_none())
    }

    /// Checks the keys and the certificate, and keeps them in place of their files, which other nodes do not have.
    pub fn read_secrets(&mut self) -> anyhow::Result<()> {
        self.secrets()?.open()?;
        let of_tenants = self.tenants.iter_mut().map(|tenant| &mut tenant.keys);
        for keys in self.api_keys.iter_mut().chain(&mut self.admin_keys).chain(of_tenants) {
            *keys = Keys::Given(keys.read()?);
        }
        self.tls.iter_mut().flatten().try_for_each(|pem| pem.read().map(|text| *pem = Pem::Given(text)))
    }
}

impl Secrets {
    pub fn open(&self) -> anyhow::Result<bulkhead_gateway::Secrets> {
        let Self { api_keys, tenants, cluster_key, admin_keys, tls } = self;
        let mut of_clients = api_keys.iter().chain(tenants.iter().map(|(_, keys)| keys)).flatten();
        let is_shared = of_clients.any(|key| admin_keys.iter().flatten().any(|other| other == key));
        ensure!(!is_shared, "an admin key is also an API key, so any client could do what only an operator should");
        Ok(bulkhead_gateway::Secrets {
            client_keys: (self.owners() > 0)
                .then(|| ClientKeys::new(api_keys.as_deref().unwrap_or_default(), tenants, cluster_key.as_deref())),
            receipt_key: cluster_key.clone().unwrap_or_default(),
            admin_keys: admin_keys.as_deref().map(ApiKeys::new),
            tls: tls.as_ref().map(|[chain, key]| Tls::new(chain, key)).transpose()?,
        })
    }

    /// Those who each have a share: a tenant, or a key that is no tenant's.
    pub fn owners(&self) -> usize {
        self.api_keys.as_ref().map_or(0, Vec::len) + self.tenants.len()
    }

    /// The API key for `clusterctl`'s own requests, which no tenant pays for.
    pub fn key_for_commands(&self) -> Option<&String> {
        self.api_keys.iter().flatten().last().or(self.cluster_key.as_ref().filter(|_| self.owners() > 0))
    }

    pub fn to_text(&self) -> String {
        serde_json::to_string(self).expect("they are plain data")
    }

    pub fn digest(&self) -> u64 {
        digest_of(self)
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn make_key() -> anyhow::Result<String> {
    let mut bytes = [0; 24];
    aws_lc_rs::default_provider().secure_random.fill(&mut bytes).ok().context("the system gives no random bytes")?;
    Ok(hex(&bytes))
}

impl Pem {
    fn read(&self) -> anyhow::Result<String> {
        match self {
            Self::File(path) => text_file::read(path),
            Self::Given(text) => Ok(text.clone()),
        }
    }
}
