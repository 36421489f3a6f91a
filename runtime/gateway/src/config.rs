//! What the gateway is started with.

use std::time::Duration;

use bulkhead_grammar::Workers;
use bulkhead_proto::internal::Terms;
use tokio::sync::watch;

use crate::auth::Access;
use crate::error::Error;
use crate::language::Language;

pub struct GatewayConfig {
    pub model_name: String,
    pub language: Language,
    pub terms: watch::Receiver<Terms>,
    /// Another router has the same sockets, so this one leaves them to it until it is ready.
    pub has_predecessor: bool,
    /// A prompt no longer than this is not handed off.
    pub page_tokens: u32,
    /// Some group has a prefix cache.
    pub keeps_prefixes: bool,
    pub access: Access,
    /// Those that images may be fetched from.
    pub image_hosts: Vec<String>,
    pub grammar_workers: Workers,
    /// The gRPC API is also served here, with no TLS, for `clusterctl`.
    pub private_address: String,
    /// What `/model_info` and `/server_info` say.
    pub model_info: serde_json::Value,
    pub server_info: serde_json::Value,
    /// For each port.
    pub max_connections: usize,
    pub slow_client_timeout: Duration,
    /// In traces and in the log.
    pub records_prompts: bool,
}

impl GatewayConfig {
    /// The most tokens of prompt and output together that some group can hold, and the setting that limits it.
    pub(crate) fn max_context(&self) -> (u32, &'static str) {
        let terms = self.terms.borrow();
        (terms.longest_request, terms.limiting_key())
    }

    pub(crate) fn too_long(&self, param: &str, what: &str) -> Error {
        let (context, setting) = self.max_context();
        // Clients tell this error by Anthropic's phrase or by OpenAI's, and then shorten the history or change models.
        let message = format!(
            "prompt is too long: {what}, and this model's maximum context length is {context} tokens ({setting})"
        );
        Error { code: "context_length_exceeded", ..Error::invalid(param, message) }
    }
}
