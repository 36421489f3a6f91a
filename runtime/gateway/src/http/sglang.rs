//! SGLang's `/generate`: its parameters, and its replies, in which each event has all the output so far.

use std::sync::Arc;
use std::time::Instant;

use serde_json::{Value, json};

use super::api::{Api, Context, Decoded, Encoder, data_event};
use super::errors::openai_error_body;
use super::fields::Fields;
use super::json::Json;
use super::params;
use crate::chosen_model::ChosenModel;
use crate::error::{Error, require};
use crate::limits::CHOICES;
use crate::output::{FinishReason, FlatOutput, LocatedToken, OutputChunk, Usage};
use crate::request::GenerateRequest;

pub const GENERATE: Api = Api { operation: "text_completion", decode, error_body: openai_error_body };

const DEFAULT_MAX_NEW_TOKENS: u32 = 128;
const IMMATERIAL: [&str; 6] =
    ["session_id", "conversation_id", "routing_key", "log_metrics", "no_logs", "stream_options"];
const NEUTRAL: [(&str, &[&str]); 5] = [
    ("image_data", &["[]"]),
    ("return_hidden_states", &["false"]),
    ("return_routed_experts", &["false"]),
    ("token_ids_logprob", &["[]"]),
    ("background", &["false"]),
];
const NEUTRAL_SAMPLING: [(&str, &[&str]); 2] = [("stop_regex", &["[]"]), ("spaces_between_special_tokens", &["true"])];

struct SglangEncoder {
    model: Arc<ChosenModel>,
    id: String,
    arrived: Instant,
    is_batch: bool,
    logprobs: Option<u32>,
    /// The position of the first of the prompt's tokens whose log-probability is wanted.
    logprob_start: usize,
    spells_logprobs: bool,
    so_far: Vec<OutputChunk>,
}

fn decode(Context { model, trace, headers, .. }: &Context, mut fields: Fields) -> Result<Decoded, Error> {
    const PARAMS: &str = "sampling_params";
    let rest = &mut fields;
    let is_for_each = rest.peek(PARAMS).is_some_and(|json| json.starts_with('['));
    let all = if is_for_each { rest.take_objects(PARAMS)? } else { vec![rest.take_object(PARAMS)?] };
    require!(all.len() <= CHOICES, PARAMS, "{PARAMS} has {} entries, and the limit is {CHOICES}", all.len());
    let mut requests = all.into_iter().map(|each| sampling_params(each, model)).collect::<Result<Vec<_>, _>>()?;
    params::scheduling(&mut requests, rest, headers)?;
    let name = if rest.peek("input_ids").is_some() { "input_ids" } else { "text" };
    require!(name == "text" || rest.peek("text").is_none(), "text", "text and input_ids cannot both be given");
    let (inputs, is_list) = params::prompts(rest, name)?;
    let wanted = rest.take("return_logprob")?.unwrap_or(false);
    let top = rest.take("top_logprobs_num")?.unwrap_or(0);
    let logprob_start = usize::try_from(rest.take::<i64>("logprob_start_len")?.unwrap_or(-1)).ok();
    let count = inputs.len();
    let logprobs = wanted.then_some(top);
    require!(
        !is_for_each || requests.len() == count,
        PARAMS,
        "{PARAMS} has {} entries for {count} prompts",
        requests.len()
    );
    let mut inputs = inputs.into_iter();
    for request in &mut requests {
        request.inputs = inputs.by_ref().take(if is_for_each { 1 } else { count }).collect();
        request.sampling.logprobs = logprobs;
        request.echo = wanted && logprob_start.is_some();
    }
    rest.take("rid")?.map(|id| trace.rename("rid", id)).transpose()?;
    let encoder = SglangEncoder {
        model: Arc::clone(model),
        id: trace.id(),
        arrived: Instant::now(),
        is_batch: is_list || requests[0].n > Some(1),
        logprobs,
        logprob_start: logprob_start.unwrap_or(0),
        spells_logprobs: rest.take("return_text_in_logprobs")?.unwrap_or(false),
        so_far: Vec::new(),
    };
    let streams = rest.take("stream")?.unwrap_or(false);
    fields.finish(&IMMATERIAL, &NEUTRAL)?;
    Ok(Decoded { requests, streams, encoder: Box::new(encoder), ignored_tools: Vec::new() })
}

fn sampling_params(mut fields: Fields, model: &ChosenModel) -> Result<GenerateRequest, Error> {
    let usual = (!fields.is_null("max_new_tokens")).then_some(DEFAULT_MAX_NEW_TOKENS);
    let request = params::generation(&mut fields, model)?;
    let max_tokens = fields.take_limit("max_new_tokens")?.unwrap_or(usual);
    fields.finish(&["stream_interval"], &NEUTRAL_SAMPLING).map(|()| GenerateRequest { max_tokens, ..request })
}

impl Encoder for SglangEncoder {
    fn whole(&mut self, choices: Vec<OutputChunk>, usages: &[Usage]) -> String {
        let all = choices.iter().zip(usages).map(|(choice, usage)| self.choice(choice, *usage));
        if self.is_batch { Json::list(all) } else { self.choice(&choices[0], usages[0]) }.into_text()
    }

    fn stream_chunk(&mut self, index: usize, chunk: OutputChunk, usages: &[Usage]) -> String {
        self.so_far.resize_with(usages.len(), OutputChunk::default);
        self.so_far[index].append(chunk);
        let event = self.choice(&self.so_far[index], usages[index]);
        data_event(if self.is_batch { event.with("index", json!(index)) } else { event }.into_text())
    }

    fn stream_end(&mut self, _: &[Usage]) -> String {
        data_event("[DONE]")
    }

    fn stream_error(&mut self, error: &Error) -> String {
        data_event(openai_error_body(error))
    }

    fn repeats_output(&self) -> bool {
        true
    }

    fn reports_aborts(&self) -> bool {
        true
    }
}

impl SglangEncoder {
    fn choice<'a>(
        &'a self,
        chunk: &'a OutputChunk,
        Usage { prompt_tokens, completion_tokens, cached_tokens, .. }: Usage,
    ) -> Json<'a> {
        let finish_reason = chunk.finish_reason.as_ref().map(|finish_reason| match finish_reason {
            FinishReason::StopToken(id) => json!({"type": "stop", "matched": id}),
            FinishReason::StopString(string) => json!({"type": "stop", "matched": string}),
            FinishReason::Length => json!({"type": "length", "length": completion_tokens}),
            FinishReason::Aborted | FinishReason::ToolCalls => json!({"type": finish_reason.name()}),
        });
        let mut meta = json!({
            "id": self.id,
            "finish_reason": finish_reason,
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "cached_tokens": cached_tokens,
            "weight_version": self.model.version(),
        });
        if chunk.finish_reason.is_some() {
            meta["e2e_latency"] = self.arrived.elapsed().as_secs_f64().into();
        }
        let entry = move |id, logprob| {
            json!([logprob, id, self.spells_logprobs.then(|| self.model.language.spell(id).to_text())])
        };
        let top = move |LocatedToken { token, .. }: &LocatedToken| {
            token.logprob.map(|_| Value::from_iter(token.top.iter().map(|top| entry(top.id, Some(top.logprob)))))
        };
        let sides = [("input", chunk.echoed.get(self.logprob_start..).unwrap_or_default()), ("output", &chunk.tokens)];
        let mut meta = Json::from(meta);
        for (side, tokens) in sides.into_iter().filter(|_| self.logprobs.is_some()) {
            let own = tokens.iter().map(move |it| entry(it.token.id, it.token.logprob));
            meta = meta.with(format!("{side}_token_logprobs"), Json::list(own));
            if self.logprobs > Some(0) {
                meta = meta.with(format!("{side}_top_logprobs"), Json::list(tokens.iter().map(top).map(Value::from)));
            }
        }
        let ids = Json::list(chunk.tokens.iter().map(|located| json!(located.token.id)));
        Json::from(json!({"text": FlatOutput::of(&chunk.events).text})).with("output_ids", ids).with("meta_info", meta)
    }
}
