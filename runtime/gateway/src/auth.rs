//! API keys. A key also says whose traffic a request is, even where keys are not checked.

use bulkhead_core::{Salt, Tenant};
use hyper::HeaderMap;
use hyper::header::AUTHORIZATION;
use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use crate::Tls;
use crate::error::{Error, Kind};

type KeyDigest = [u8; 32];

pub struct ApiKeys(Vec<KeyDigest>);

impl ApiKeys {
    pub fn new(keys: &[String]) -> Self {
        Self(keys.iter().map(|key| Sha256::digest(key).into()).collect())
    }

    fn contains(&self, key: &KeyDigest) -> bool {
        self.0.iter().fold(Choice::from(0), |found, known| found | known.ct_eq(key)).into()
    }
}

fn authenticate(keys: Option<&ApiKeys>, kind: &str, headers: &HeaderMap) -> Result<KeyDigest, Error> {
    let credentials = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let bearer = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
    // Anthropic's clients send this header, and some send both, of which one may be left over from elsewhere.
    let given = bearer.into_iter().chain(headers.get("x-api-key").and_then(|value| value.to_str().ok()));
    let given: Vec<_> = given.map(str::trim).filter(|key| !key.is_empty()).collect();
    let mut digests = given.iter().chain(given.is_empty().then_some(&"")).map(|key| Sha256::digest(key).into());
    digests.find(|digest| keys.is_none_or(|keys| keys.contains(digest))).ok_or_else(|| {
        let message = match given.is_empty() {
            true => format!("send an {kind} key, as `Authorization: Bearer KEY` or `x-api-key: KEY`"),
            false => format!("the {kind} key is wrong"),
        };
        Error::new(Kind::Unauthenticated, "invalid_api_key", message)
    })
}

/// They can change while the router serves.
pub struct Secrets {
    pub api_keys: Option<ApiKeys>,
    pub admin_keys: Option<ApiKeys>,
    pub tls: Option<Tls>,
}

/// Who may do what.
pub struct Access {
    pub secrets: watch::Receiver<Secrets>,
    /// Both ports listen on loopback alone.
    pub is_local: bool,
    /// In lower case.
    pub allowed_origins: Vec<String>,
    pub allowed_hosts: Vec<String>,
}

impl Access {
    pub(crate) fn has_api_keys(&self) -> bool {
        self.secrets.borrow().api_keys.is_some()
    }

    pub(crate) fn acceptor(&self, protocol: &str) -> Option<TlsAcceptor> {
        self.secrets.borrow().tls.as_ref().map(|tls| tls.acceptor(protocol))
    }

    pub(crate) fn identify(&self, headers: &HeaderMap) -> Result<Tenant, Error> {
        authenticate(self.secrets.borrow().api_keys.as_ref(), "API", headers).map(|digest| Tenant(shorten(&digest)))
    }

    /// Each key that is checked has a cache of its own, since a hit would show it what another has sent.
    pub(crate) fn salt(&self, tenant: Tenant, cache_salt: &[u8]) -> Salt {
        let owner = if self.has_api_keys() { tenant.0 } else { 0 };
        Salt(shorten(&Sha256::new().chain_update(owner.to_le_bytes()).chain_update(cache_salt).finalize().into()))
    }

    pub(crate) fn require_admin(&self, headers: &HeaderMap) -> Result<(), Error> {
        match &*self.secrets.borrow() {
            Secrets { admin_keys: Some(keys), .. } => authenticate(Some(keys), "admin", headers).map(drop),
            Secrets { api_keys: None, .. } if self.is_local => Ok(()),
            _ => {
                let message = "this router has API keys or listens beyond loopback, so this call needs a key from \
                               router.admin_key_file";
                Err(Error::new(Kind::Forbidden, "admin_only", message))
            }
        }
    }
}

fn shorten(digest: &KeyDigest) -> u64 {
    u64::from_le_bytes(*digest.first_chunk().expect("a digest is longer than that"))
}
