//! A client for someone else's JSON API, whose errors say what was asked and what came back.

use std::time::Duration;

use anyhow::{Context, ensure};
use bulkhead_telemetry::log::printable;
use serde_json::Value;
use ureq::http::{Request, Uri};
use ureq::tls::{RootCerts, TlsConfig};

const TIMEOUT: Duration = Duration::from_secs(300);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: u64 = 64 << 20;

pub struct JsonApi {
    agent: ureq::Agent,
    base: String,
    /// The variable that has the bearer token, and its value.
    token: (&'static str, Option<String>),
}

impl JsonApi {
    pub fn new(url: &str, token_variable: &'static str) -> anyhow::Result<Self> {
        let base = url.trim().trim_end_matches('/');
        let base = if base.contains("://") { base.into() } else { format!("http://{base}") };
        ensure!(base.parse::<Uri>().is_ok(), "{url:?} is not a URL");
        ensure!(!base.contains('@'), "put the credentials in {token_variable}, and not in the URL");
        let config = ureq::Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .timeout_global(Some(TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .max_redirects(0)
            .http_status_as_error(false);
        let token = std::env::var(token_variable).ok().map(|token| token.trim().to_owned()).filter(|it| !it.is_empty());
        Ok(Self { agent: config.build().into(), base, token: (token_variable, token) })
    }

    pub fn get(&self, path: &str) -> anyhow::Result<Value> {
        self.send("GET", path, String::new())
    }

    pub fn state(&self, path: &str, body: &Value) -> anyhow::Result<Value> {
        self.send("POST", path, body.to_string())
    }

    fn send(&self, method: &str, path: &str, body: String) -> anyhow::Result<Value> {
        let url = format!("{}{path}", self.base);
        let (variable, token) = &self.token;
        let mut request = Request::builder().method(method).uri(&url).header("content-type", "application/json");
        if let Some(token) = token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let mut response = self.agent.run(request.body(body)?).with_context(|| format!("{method} {url}"))?;
        let status = response.status();
        let text = response.body_mut().with_config().limit(MAX_REPLY_BYTES).read_to_string()?;
        let hint = if matches!(status.as_u16(), 401 | 403) { format!("; check {variable}") } else { String::new() };
        let quoted = printable(text[..text.floor_char_boundary(300)].trim());
        ensure!(status.is_success(), "{method} {url} got {status}: {quoted}{hint}");
        serde_json::from_str(&text).with_context(|| format!("{method} {url} did not answer with JSON: {quoted}"))
    }
}
