//! SGLang's `/generate`: its parameters, and its replies, in which each event has all the output so far.

use std::sync::Arc;
use std::time::Instant;

use serde_json::{Value, json};

use super::fields::Fields;
use super::reply::{Form, Reply};
use super::{Incoming, params};
use crate::ask::Ask;
use crate::completion::Usage;
use crate::error::{Error, require};
use crate::front::Front;
use crate::reader::{Ending, Piece, Placed};

const DEFAULT_MAX_NEW_TOKENS: u32 = 128;
const IMMATERIAL: [&str; 7] =
    ["model", "session_id", "conversation_id", "routing_key", "log_metrics", "no_logs", "stream_options"];
const NEUTRAL: [(&str, &[&str]); 6] = [
    ("lora_path", &["\"\""]),
    ("image_data", &["[]"]),
    ("return_hidden_states", &["false"]),
    ("return_routed_experts", &["false"]),
    ("token_ids_logprob", &["[]"]),
    ("background", &["false"]),
];
const NEUTRAL_SAMPLING: [(&str, &[&str]); 3] =
    [("stop_regex", &["[]"]), ("no_stop_trim", &["false"]), ("spaces_between_special_tokens", &["true"])];

struct Generate {
    front: Arc<Front>,
    id: String,
    arrived: Instant,
    is_batch: bool,
    logprobs: Option<u32>,
    /// The position of the first of the prompt's tokens whose log-probability is wanted.
    logprob_start: usize,
    spells_logprobs: bool,
    so_far: Vec<Piece>,
}

pub fn read(Incoming { front, call, headers }: &Incoming, mut fields: Fields) -> Result<(Ask, Reply), Error> {
    let is_unlimited = fields.is_null("sampling_params", "max_new_tokens");
    let mut sampling = fields.take_object("sampling_params")?;
    let mut ask = params::generation(&mut sampling, &front.config)?;
    ask.max_tokens =
        sampling.take_limit("max_new_tokens")?.unwrap_or((!is_unlimited).then_some(DEFAULT_MAX_NEW_TOKENS));
    sampling.finish(&["stream_interval"], &NEUTRAL_SAMPLING)?;

    let rest = &mut fields;
    params::scheduling(&mut ask, rest, headers)?;
    let name = if rest.peek("input_ids").is_some() { "input_ids" } else { "text" };
    require!(name == "text" || rest.peek("text").is_none(), "text", "text and input_ids cannot both be given");
    let (inputs, is_list) = params::prompts(rest, name)?;
    let (wanted, top) = (rest.take("return_logprob")?.unwrap_or(false), rest.take("top_logprobs_num")?.unwrap_or(0));
    let logprob_start = usize::try_from(rest.take::<i64>("logprob_start_len")?.unwrap_or(-1)).ok();
    (ask.inputs, ask.sampling.logprobs, ask.echo) = (inputs, wanted.then_some(top), wanted && logprob_start.is_some());
    rest.take("rid")?.map(|id| call.rename("rid", id)).transpose()?;
    let form = Generate {
        front: Arc::clone(front),
        id: call.id(),
        arrived: Instant::now(),
        is_batch: is_list || ask.n > Some(1),
        logprobs: ask.sampling.logprobs,
        logprob_start: logprob_start.unwrap_or(0),
        spells_logprobs: rest.take("return_text_in_logprobs")?.unwrap_or(false),
        so_far: Vec::new(),
    };
    let streams = rest.take("stream")?.unwrap_or(false);
    fields.finish(&IMMATERIAL, &NEUTRAL)?;
    Ok((ask, Reply { streams, form: Box::new(form) }))
}

impl Form for Generate {
    fn whole(&self, choices: Vec<Piece>, usages: &[Usage]) -> Value {
        let mut all = choices.iter().zip(usages).map(|(choice, usage)| self.choice(choice, *usage));
        if self.is_batch { all.collect() } else { all.next().into() }
    }

    fn event(&mut self, index: usize, piece: Piece, usages: &[Usage]) -> Value {
        self.so_far.resize_with(usages.len(), Piece::default);
        self.so_far[index].append(piece);
        let mut event = self.choice(&self.so_far[index], usages[index]);
        if self.is_batch {
            event["index"] = index.into();
        }
        event
    }

    /// SGLang's clients take every line that is not blank for JSON.
    fn keep_alive(&self) -> &'static str {
        "\n"
    }

    fn reports_aborts(&self) -> bool {
        true
    }
}

impl Generate {
    fn choice(&self, piece: &Piece, Usage { prompt_tokens, completion_tokens, cached_tokens }: Usage) -> Value {
        let finish_reason = piece.ending.as_ref().map(|ending| match ending {
            Ending::StopToken(id) => json!({"type": "stop", "matched": id}),
            Ending::StopString(string) => json!({"type": "stop", "matched": string}),
            Ending::Length => json!({"type": "length", "length": completion_tokens}),
            Ending::Aborted | Ending::ToolCalls => json!({"type": ending.name()}),
        });
        let mut meta = json!({
            "id": self.id,
            "finish_reason": finish_reason,
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "cached_tokens": cached_tokens,
        });
        if piece.ending.is_some() {
            meta["e2e_latency"] = self.arrived.elapsed().as_secs_f64().into();
        }
        let entry = |id, logprob| {
            json!([logprob, id, self.spells_logprobs.then(|| self.front.config.language.spell(id).to_text())])
        };
        let top = |Placed { token, .. }: &Placed| {
            token.logprob.map(|_| Value::from_iter(token.top.iter().map(|top| entry(top.id, Some(top.logprob)))))
        };
        let sides = [("input", piece.echoed.get(self.logprob_start..).unwrap_or_default()), ("output", &piece.tokens)];
        for (side, tokens) in sides.into_iter().filter(|_| self.logprobs.is_some()) {
            meta[format!("{side}_token_logprobs")] =
                tokens.iter().map(|it| entry(it.token.id, it.token.logprob)).collect();
            if self.logprobs > Some(0) {
                meta[format!("{side}_top_logprobs")] = tokens.iter().map(top).collect();
            }
        }
        let ids = Value::from_iter(piece.tokens.iter().map(|placed| placed.token.id));
        Value::from_iter([("text", piece.parts.text.clone().into()), ("output_ids", ids), ("meta_info", meta)])
    }
}
