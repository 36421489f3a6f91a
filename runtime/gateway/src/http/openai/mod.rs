//! OpenAI's completions and chat completions: the parameters that are their own.

mod chat;
mod encoder;

use std::sync::Arc;

pub use chat::decode_conversation;
use encoder::OpenAiEncoder;
pub use encoder::token_logprobs;

use super::api::{Api, Context, Decoded};
use super::errors::openai_error_body;
use super::fields::Fields;
use super::params;
use crate::error::{Error, require};
use crate::limits::TOP_LOGPROBS;

pub const COMPLETIONS: Api = Api {
    operation: "text_completion",
    decode: |context, fields| decode(context, fields, false),
    error_body: openai_error_body,
};
pub const CHAT: Api =
    Api { operation: "chat", decode: |context, fields| decode(context, fields, true), error_body: openai_error_body };

/// OpenAI's default for `/v1/completions`.
const DEFAULT_MAX_TOKENS: u32 = 16;
const IMMATERIAL: [&str; 12] = [
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "cache_prompt",
    "keep_alive",
    "request_id",
];
const NEUTRAL: [(&str, &[&str]); 14] = [
    ("best_of", &["1"]),
    ("suffix", &["\"\""]),
    ("functions", &["[]"]),
    ("function_call", &["\"none\"", "\"auto\""]),
    ("modalities", &["[\"text\"]"]),
    ("verbosity", &["\"medium\""]),
    ("echo", &["false"]),
    ("add_generation_prompt", &["true"]),
    ("stream_reasoning", &["true"]),
    ("use_beam_search", &["false"]),
    ("length_penalty", &["1", "1.0"]),
    ("repeat_penalty", &["1", "1.0"]),
    ("return_hidden_states", &["false"]),
    ("spaces_between_special_tokens", &["true"]),
];

fn decode(
    Context { model, trace, headers, .. }: &Context,
    mut fields: Fields,
    is_chat: bool,
) -> Result<Decoded, Error> {
    let rest = &mut fields;
    let mut request = params::generation(rest, model)?;
    params::scheduling(std::slice::from_mut(&mut request), rest, headers)?;
    let limit = rest.take_limit("max_completion_tokens")?.or(rest.take_limit("max_tokens")?);
    if is_chat {
        request.max_tokens = limit.flatten();
        request.inputs = vec![decode_conversation(rest)?];
        require!(
            rest.take("add_special_tokens")? != Some(true),
            "add_special_tokens",
            "a chat has its template's special tokens and no others"
        );
        let wanted = rest.take("logprobs")?.unwrap_or(false);
        let top = rest.take("top_logprobs")?.unwrap_or(0);
        require!(wanted || top == 0, "top_logprobs", "top_logprobs needs logprobs to be true");
        request.sampling.logprobs = wanted.then_some(top);
    } else {
        request.inputs = params::prompts(rest, "prompt")?.0;
        request.max_tokens = limit.unwrap_or(Some(DEFAULT_MAX_TOKENS.max(request.sampling.min_tokens)));
        request.omits_added_tokens = rest.take("add_special_tokens")? == Some(false);
        request.sampling.logprobs = rest.take("logprobs")?;
        request.echo = rest.take("echo")?.unwrap_or(false);
    }
    rest.take("rid")?.map(|id| trace.rename("rid", id)).transpose()?;
    let streams = rest.take("stream")?.unwrap_or(false);
    let logprobs = request.sampling.logprobs;
    let echoes = request.echo;
    let prompt_logprobs = rest.take::<u32>("prompt_logprobs")?;
    if let Some(top) = prompt_logprobs {
        require!(!streams, "prompt_logprobs", "prompt_logprobs cannot be streamed");
        require!(top <= TOP_LOGPROBS, "prompt_logprobs", "prompt_logprobs is {top}, and the limit is {TOP_LOGPROBS}");
        request.sampling.logprobs = logprobs.max(Some(top));
        request.echo = true;
    }
    let mut options = rest.take_object("stream_options")?;
    let encoder = OpenAiEncoder {
        model: Arc::clone(model),
        id: format!("{}-{}", if is_chat { "chatcmpl" } else { "cmpl" }, trace.id()),
        created: chrono::Utc::now().timestamp(),
        is_chat,
        n: request.n.unwrap_or(1),
        streams,
        includes_usage: options.take("include_usage")?.unwrap_or(false),
        continuous_usage: options.take("continuous_usage_stats")?.unwrap_or(false),
        logprobs: logprobs.map(|top| top as usize),
        prompt_logprobs: prompt_logprobs.map(|top| top as usize),
        echoes,
        returns_token_ids: rest.take("return_token_ids")?.unwrap_or(false),
        opened: Vec::new(),
    };
    options.finish(&["include_obfuscation"], &[])?;
    fields.finish(&IMMATERIAL, &NEUTRAL)?;
    trace.name_reply(encoder.id.clone());
    Ok(Decoded { requests: vec![request], streams, encoder: Box::new(encoder), ignored_tools: Vec::new() })
}
