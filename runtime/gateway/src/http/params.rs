//! The parameters that OpenAI's routes and SGLang's have in common. One that is not supported is refused, never
//! ignored.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::http::HeaderMap;
use bulkhead_core::{Bias, Sampling};
use serde_json::{Number, Value};
use sha2::{Digest, Sha256};

use super::fields::Fields;
use crate::chosen_model::ChosenModel;
use crate::error::{Error, require};
use crate::grammar::{Format, NamedFormat};
use crate::request::{GenerateRequest, Input, Truncation};

/// How tokens are picked, and when they stop.
pub fn generation(fields: &mut Fields, model: &ChosenModel) -> Result<GenerateRequest, Error> {
    Ok(GenerateRequest {
        n: fields.take("n")?,
        is_seed_random: fields.peek("seed").or(fields.peek("sampling_seed")).is_none(),
        sampling: sampling(fields, &model.language.default_sampling)?,
        format: format(fields)?,
        stop: fields.take_strings("stop")?,
        stop_token_ids: fields.take("stop_token_ids")?.unwrap_or_default(),
        keeps_stop: fields.take("include_stop_str_in_output")?.or(fields.take("no_stop_trim")?).unwrap_or(false),
        bad_words: fields.take("bad_words")?.unwrap_or_default(),
        truncation: truncation(fields)?,
        ignore_eos: fields.take("ignore_eos")?.unwrap_or(false),
        keeps_special_tokens: fields.take("skip_special_tokens")? == Some(false),
        ..GenerateRequest::default()
    })
}

/// For the APIs that agents use. They have one choice, and know no model's context.
pub fn one_answer(fields: &mut Fields, headers: &HeaderMap, model: &ChosenModel) -> Result<GenerateRequest, Error> {
    let mut request = GenerateRequest { is_max_tokens_a_ceiling: true, ..generation(fields, model)? };
    require!(request.n.is_none_or(|n| n == 1), "n", "this API has one answer to a request");
    scheduling(std::slice::from_mut(&mut request), fields, headers).map(|()| request)
}

pub fn truncation(fields: &mut Fields) -> Result<Option<Truncation>, Error> {
    const NAME: &str = "truncate_prompt_tokens";
    let kept = fields.take_limit(NAME)?;
    require!(kept != Some(Some(0)), NAME, "{NAME} must be at least 1, or -1 for as many as fit");
    Ok(kept.map(|kept| kept.map_or(Truncation::ToFit, Truncation::To)))
}

fn sampling(fields: &mut Fields, default: &Sampling) -> Result<Sampling, Error> {
    let seed = match fields.take::<Number>("seed")?.or(fields.take("sampling_seed")?) {
        None => Some(fastrand::u64(..)),
        Some(seed) => seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned)),
    };
    let top_k = fields.take::<i64>("top_k")?.or(default.top_k.map(i64::from)).unwrap_or(0);
    require!(top_k >= -1, "top_k", "top_k is {top_k}, and must be a count, or 0 or -1 for no limit");
    let logit_bias = fields.take::<BTreeMap<u32, f32>>("logit_bias")?.unwrap_or_default();
    Ok(Sampling {
        temperature: fields.take("temperature")?.unwrap_or(default.temperature),
        top_k: u32::try_from(top_k).ok().filter(|count| *count > 0),
        top_p: fields.take("top_p")?.unwrap_or(default.top_p),
        min_p: fields.take("min_p")?.unwrap_or(default.min_p),
        seed: seed.ok_or_else(|| Error::invalid("seed", "seed must be a whole number of 64 bits"))?,
        presence_penalty: fields.take("presence_penalty")?.unwrap_or(default.presence_penalty),
        frequency_penalty: fields.take("frequency_penalty")?.unwrap_or(default.frequency_penalty),
        repetition_penalty: fields.take("repetition_penalty")?.unwrap_or(default.repetition_penalty),
        logit_bias: logit_bias.into_iter().map(|(token, bias)| Bias { token, bias }).collect(),
        min_tokens: fields.take("min_tokens")?.or(fields.take("min_new_tokens")?).unwrap_or(0),
        ..Sampling::default()
    })
}

/// OpenAI's `response_format`, or SGLang's or vLLM's own names.
fn format(fields: &mut Fields) -> Result<Option<NamedFormat>, Error> {
    const NAME: &str = "response_format";
    let mut formats = Vec::new();
    if let Some(mut given) = fields.take_small::<Value>(NAME)? {
        let schema = given.pointer_mut("/json_schema/schema").map(Value::take);
        let schema = schema.or(given.get_mut("schema").map(Value::take)).filter(|schema| !schema.is_null());
        formats.extend(match (given["type"].as_str(), schema) {
            (Some("text"), _) => None,
            (Some("json_object"), None) => Some((NAME, Format::any_object())),
            (Some("json_schema" | "json_object"), Some(schema)) => Some((NAME, Format::JsonSchema(schema))),
            (Some("json_schema"), None) => {
                return Err(Error::invalid(NAME, "response_format.json_schema.schema is missing"));
            }
            _ => return Err(Error::invalid(NAME, "response_format.type must be text, json_object or json_schema")),
        });
    }
    let mut structured = fields.take_object("structured_outputs")?;
    formats.extend(named_formats(
        fields,
        &["json_schema", "guided_json"],
        &["regex", "guided_regex"],
        &["ebnf", "guided_grammar"],
        "guided_choice",
    )?);
    let mut own = named_formats(&mut structured, &["json"], &["regex"], &["grammar"], "choice")?;
    own.extend((structured.take("json_object")? == Some(true)).then(|| ("json_object", Format::any_object())));
    require!(own.len() < 2, "structured_outputs", "structured_outputs must have one format");
    formats.extend(own.pop().map(|(_, format)| ("structured_outputs", format)));
    structured
        .finish(&["disable_fallback", "disable_any_whitespace"], &[("disable_additional_properties", &["false"])])?;
    if let [(first, _), (second, _), ..] = formats[..] {
        return Err(Error::invalid(second, format!("{first} and {second} cannot both be given")));
    }
    Ok(formats.pop())
}

/// Those that are given under these names.
fn named_formats(
    fields: &mut Fields,
    schemas: &[&'static str],
    regexes: &[&'static str],
    grammars: &[&'static str],
    choice: &'static str,
) -> Result<Vec<NamedFormat>, Error> {
    let mut formats = Vec::new();
    for &name in schemas {
        let schema = fields.take_small(name)?.map(|given| match given {
            Value::String(json) => Format::parse_schema(name, &json, &fields.schemas),
            schema => Ok(schema),
        });
        formats.extend(schema.transpose()?.map(|schema| (name, Format::JsonSchema(schema))));
    }
    for &name in regexes {
        formats.extend(fields.take(name)?.map(|regex| (name, Format::Regex(regex))));
    }
    for &name in grammars {
        formats.extend(fields.take(name)?.map(|grammar| (name, Format::Grammar(grammar))));
    }
    if let Some(texts) = fields.take_small::<Vec<String>>(choice)? {
        require!(!texts.is_empty(), choice, "{choice} must have at least one text");
        formats.push((choice, Format::Choice(texts)));
    }
    Ok(formats)
}

/// Where it goes in the queue, and whose cache it may use.
pub fn scheduling(requests: &mut [GenerateRequest], fields: &mut Fields, headers: &HeaderMap) -> Result<(), Error> {
    const TIMEOUT: &str = "first_token_timeout";
    let salts = [fields.take::<String>("cache_salt")?, fields.take("extra_key")?];
    let cache_salt = Sha256::digest(Vec::from_iter(salts.into_iter().flatten()).join("\0")).into();
    let priority = fields.take("priority")?.unwrap_or(0);
    let own = fields.take::<f64>(TIMEOUT)?;
    require!(own.is_none_or(|seconds| seconds > 0.0), TIMEOUT, "{TIMEOUT} must be a positive number of seconds");
    // OpenAI's clients state their timeout.
    let stated = headers.get("x-stainless-read-timeout").and_then(|value| value.to_str().ok()?.parse().ok());
    let deadline = own.into_iter().chain(stated).filter_map(|seconds| Duration::try_from_secs_f64(seconds).ok()).min();
    requests.iter_mut().for_each(|request| {
        (request.cache_salt, request.priority, request.deadline) = (cache_salt, priority, deadline)
    });
    Ok(())
}

/// A text, a list of token ids, or a list of either. It also returns whether they were a list of prompts.
pub fn prompts(fields: &mut Fields, name: &str) -> Result<(Vec<Input>, bool), Error> {
    let json = fields.peek(name).ok_or_else(|| Error::invalid(name, format!("{name} is missing")))?;
    Ok(match json.strip_prefix('[').map(|inside| inside.trim_start().chars().next()) {
        None => (fields.take(name)?.into_iter().map(Input::Text).collect(), false),
        Some(Some('"')) => (fields.take::<Vec<_>>(name)?.into_iter().flatten().map(Input::Text).collect(), true),
        Some(Some('[')) => (fields.take::<Vec<_>>(name)?.into_iter().flatten().map(Input::Tokens).collect(), true),
        Some(_) => (fields.take(name)?.into_iter().map(Input::Tokens).collect(), false),
    })
}
