//! The router's keys and certificate: the files that they come from, and the form in which they reach it.

use anyhow::{Context, bail, ensure};
use bulkhead_gateway::{ApiKeys, Tls};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio_rustls::rustls::crypto::aws_lc_rs;

use crate::router::{Keys, Pem, Router};
use crate::text_file;

/// They can change while a router serves.
#[derive(Serialize, Deserialize)]
pub struct Secrets {
    pub api_keys: Option<Vec<String>>,
    admin_keys: Option<Vec<String>>,
    tls: Option<[String; 2]>,
}

impl Router {
    pub fn secrets(&self) -> anyhow::Result<Secrets> {
        let read = |keys: &Option<Keys>| keys.as_ref().map(Keys::read).transpose();
        let admin_keys = read(&self.admin_keys).context("router.admin_key_file")?;
        Ok(Secrets {
            api_keys: read(&self.api_keys).context("router.api_key_file")?,
            admin_keys: admin_keys.or(self.admin_key_in_use().map(|made| vec![made.into()])),
            tls: self.tls.as_ref().map(|[chain, key]| anyhow::Ok([chain.read()?, key.read()?])).transpose()?,
        })
    }

    pub fn keep_or_make_admin_key(&mut self) -> anyhow::Result<()> {
        self.made_admin_key = Some(self.made_admin_key.take().map_or_else(make_key, Ok)?);
        Ok(())
    }

    /// The one that was made at launch, where there are API keys and no admin key was given.
    pub fn admin_key_in_use(&self) -> Option<&str> {
        self.made_admin_key.as_deref().filter(|_| self.api_keys.is_some() && self.admin_keys.is_none())
    }

    /// Checks the keys and the certificate, and keeps them in place of their files, which other nodes do not have.
    pub fn read_secrets(&mut self) -> anyhow::Result<()> {
        self.secrets()?.open()?;
        for keys in self.api_keys.iter_mut().chain(&mut self.admin_keys) {
            *keys = Keys::Given(keys.read()?);
        }
        self.tls.iter_mut().flatten().try_for_each(|pem| pem.read().map(|text| *pem = Pem::Given(text)))
    }
}

impl Secrets {
    pub fn open(&self) -> anyhow::Result<bulkhead_gateway::Secrets> {
        let Self { api_keys, admin_keys, tls } = self;
        let is_shared = admin_keys.iter().flatten().any(|key| api_keys.iter().flatten().any(|other| other == key));
        ensure!(!is_shared, "an admin key is also an API key, so any client could do what only an operator should");
        Ok(bulkhead_gateway::Secrets {
            api_keys: api_keys.as_deref().map(ApiKeys::new),
            admin_keys: admin_keys.as_deref().map(ApiKeys::new),
            tls: tls.as_ref().map(|[chain, key]| Tls::new(chain, key)).transpose()?,
        })
    }

    pub fn to_text(&self) -> String {
        serde_json::to_string(self).expect("they are plain data")
    }

    pub fn digest(&self) -> u64 {
        u64::from_le_bytes(*Sha256::digest(self.to_text()).first_chunk().expect("a digest is longer than that"))
    }
}

pub fn make_key() -> anyhow::Result<String> {
    let mut bytes = [0; 24];
    aws_lc_rs::default_provider().secure_random.fill(&mut bytes).ok().context("the system gives no random bytes")?;
    Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
}

impl Pem {
    fn read(&self) -> anyhow::Result<String> {
        match self {
            Self::File(path) => text_file::read(path),
            Self::Given(text) => Ok(text.clone()),
        }
    }
}

impl Keys {
    fn read(&self) -> anyhow::Result<Vec<String>> {
        let path = match self {
            Self::Given(keys) => return Ok(keys.clone()),
            Self::File(path) => path,
        };
        let text = text_file::read(path)?;
        let mut keys = Vec::new();
        for (number, line) in (1..).zip(text.lines()) {
            match Vec::from_iter(line.split_whitespace().take_while(|word| !word.starts_with('#')))[..] {
                [] => {}
                [key] if fits_a_header(key) => keys.push(key.into()),
                _ => bail!("{}, line {number}: a key must be ASCII, with no spaces", path.display()),
            }
        }
        ensure!(!keys.is_empty(), "{} holds no key", path.display());
        Ok(keys)
    }
}

pub(super) fn fits_a_header(key: &str) -> bool {
    !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic())
}
