//! API keys. A key also says whose traffic a request is, even where keys are not checked.

use std::collections::HashMap;
use std::sync::Arc;

use bulkhead_core::Tenant;
use hyper::HeaderMap;
use hyper::header::AUTHORIZATION;
use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use crate::Tls;
use crate::error::{Error, Kind};
use crate::tenant::{Caller, OPERATOR_TENANT, TenantRules};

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

/// The time that a lookup takes can tell only of a digest.
pub struct ClientKeys {
    callers: HashMap<KeyDigest, Caller>,
    tenants: Vec<Arc<TenantRules>>,
}

impl ClientKeys {
    pub fn new(plain: &[String], tenants: &[(TenantRules, Vec<String>)], operators: Option<&str>) -> Self {
        let digest = |key: &str| KeyDigest::from(Sha256::digest(key));
        let plain = plain.iter().map(|key| digest(key));
        let callers =
            plain.map(|key| (key, Caller { id: Tenant(shorten(&key)), is_checked: true, rules: None })).collect();
        let mut all = Self { callers, tenants: Vec::new() };
        let operator = TenantRules { name: OPERATOR_TENANT.into(), weight: 1.0, ..TenantRules::default() };
        let operator = operators.map(|key| (operator, vec![key.into()]));
        for (rules, keys) in tenants.iter().chain(operator.iter().filter(|_| !tenants.is_empty())) {
            // No key has a space.
            let id = Tenant(shorten(&digest(&format!("tenant {}", rules.name))));
            let rules = Arc::new(rules.clone());
            let caller = Caller { id, is_checked: true, rules: Some(Arc::clone(&rules)) };
            all.callers.extend(keys.iter().map(|key| (digest(key), caller.clone())));
            all.tenants.push(rules);
        }
        all
    }
}

fn authenticate<T>(kind: &str, headers: &HeaderMap, look_up: impl Fn(KeyDigest) -> Option<T>) -> Result<T, Error> {
    let credentials = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let bearer = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
    // Anthropic's clients send this header, and some send both, of which one may be left over from elsewhere.
    let given = bearer.into_iter().chain(headers.get("x-api-key").and_then(|value| value.to_str().ok()));
    let given: Vec<_> = given.map(str::trim).filter(|key| !key.is_empty()).collect();
    let mut digests = given.iter().chain(given.is_empty().then_some(&"")).map(|key| Sha256::digest(key).into());
    digests.find_map(look_up).ok_or_else(|| {
        let message = match given.is_empty() {
            true => format!("send an {kind} key, as `Authorization: Bearer KEY` or `x-api-key: KEY`"),
            false => format!("the {kind} key is wrong"),
        };
        Error::new(Kind::Unauthenticated, "invalid_api_key", message)
    })
}

/// They can change while the router serves.
pub struct Secrets {
    pub client_keys: Option<ClientKeys>,
    /// It is the same for all routers, and no client has it.
    pub receipt_key: String,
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
        self.secrets.borrow().client_keys.is_some()
    }

    pub(crate) fn acceptor(&self, protocol: &str) -> Option<TlsAcceptor> {
        self.secrets.borrow().tls.as_ref().map(|tls| tls.acceptor(protocol))
    }

    pub(crate) fn identify(&self, headers: &HeaderMap) -> Result<Caller, Error> {
        let secrets = self.secrets.borrow();
        authenticate("API", headers, |key| match &secrets.client_keys {
            Some(keys) => keys.callers.get(&key).cloned(),
            None => Some(Caller { id: Tenant(shorten(&key)), ..Caller::default() }),
        })
    }

    pub(crate) fn tenants(&self) -> Vec<Arc<TenantRules>> {
        self.secrets.borrow().client_keys.as_ref().map(|keys| keys.tenants.clone()).unwrap_or_default()
    }

    pub(crate) fn tenants_with_quotas(&self) -> Vec<Arc<TenantRules>> {
        let mut all = self.tenants();
        all.retain(|rules| rules.tokens_per_minute.or(rules.max_running_requests).is_some());
        all
    }

    pub(crate) fn require_admin(&self, headers: &HeaderMap) -> Result<(), Error> {
        match &*self.secrets.borrow() {
            Secrets { admin_keys: Some(keys), .. } => {
                authenticate("admin", headers, |key| keys.contains(&key).then_some(()))
            }
            Secrets { client_keys: None, .. } if self.is_local => Ok(()),
            _ => {
                let message = "this router has API keys or listens beyond loopback, so this call needs a key from \
                               router.admin_key_file";
                Err(Error::new(Kind::Forbidden, "admin_only", message))
            }
        }
    }
}

pub(crate) fn shorten(digest: &KeyDigest) -> u64 {
    u64::from_le_bytes(*digest.first_chunk().expect("a digest is longer than that"))
}
