//! Between the public protobuf messages and the gateway's own types.

use bulkhead_api::v1::{self, GenerateResponse, generate_request};
use bulkhead_core::{Bias, Sampling};
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use crate::conversation::{
    Conversation, Message, Role, Tool, ToolCall, ToolChoice, Tools, check_effort, check_message_count,
};
use crate::error::Error;
use crate::grammar::Format;
use crate::json_size::Allowance;
use crate::limits;
use crate::output::{CallDelta, FinishReason, FlatOutput, LocatedToken, OutputChunk, Usage};
use crate::request::{GenerateRequest, Input, Truncation};

/// As a template gets it.
const VALUES_IN_A_CALL: usize = 6;

pub fn decode_request(request: v1::GenerateRequest, default: &Sampling) -> Result<GenerateRequest, Error> {
    let schemas = &Allowance::for_schemas();
    let input = request.input.map(|input| match input {
        generate_request::Input::Prompt(text) => Ok(Input::Text(text)),
        generate_request::Input::PromptTokenIds(tokens) => Ok(Input::Tokens(tokens.ids)),
        generate_request::Input::Chat(chat) => decode_conversation(chat, schemas),
    });
    let given = request.sampling.unwrap_or_default();
    let sampling = Sampling {
        temperature: given.temperature.unwrap_or(default.temperature),
        top_k: given.top_k.or(default.top_k).filter(|count| *count > 0),
        top_p: given.top_p.unwrap_or(default.top_p),
        min_p: given.min_p.unwrap_or(default.min_p),
        seed: given.seed.unwrap_or_else(|| fastrand::u64(..)),
        presence_penalty: given.presence_penalty.unwrap_or(default.presence_penalty),
        frequency_penalty: given.frequency_penalty.unwrap_or(default.frequency_penalty),
        repetition_penalty: given.repetition_penalty.unwrap_or(default.repetition_penalty),
        logit_bias: given.logit_bias.into_iter().map(|(token, bias)| Bias { token, bias }).collect(),
        min_tokens: request.min_tokens,
        logprobs: request.logprobs,
        ..Sampling::default()
    };
    let format = match request.format {
        Some(generate_request::Format::JsonSchema(json)) => {
            Some(("json_schema", Format::JsonSchema(Format::parse_schema("json_schema", &json, schemas)?)))
        }
        Some(generate_request::Format::Regex(regex)) => Some(("regex", Format::Regex(regex))),
        Some(generate_request::Format::Grammar(grammar)) => Some(("grammar", Format::Grammar(grammar))),
        None => None,
    };
    Ok(GenerateRequest {
        inputs: Vec::from_iter(input.transpose()?),
        n: request.n.map(|n| n as usize),
        max_tokens: request.max_tokens,
        is_seed_random: given.seed.is_none(),
        sampling,
        format,
        stop: request.stop,
        stop_token_ids: request.stop_token_ids,
        keeps_stop: request.include_stop,
        bad_words: request.bad_words,
        truncation: request.truncate_prompt_tokens.filter(|kept| *kept > 0).map(Truncation::To),
        ignore_eos: request.ignore_eos,
        keeps_special_tokens: request.keep_special_tokens,
        echo: request.echo,
        resume: request.resume_token_ids,
        cache_salt: Sha256::digest(request.cache_salt).into(),
        priority: request.priority,
        ..GenerateRequest::default()
    })
}

pub fn decode_conversation(chat: v1::Chat, schemas: &Allowance) -> Result<Input, Error> {
    let parse =
        |param: &str, json: &str| (!json.is_empty()).then(|| Format::parse_schema(param, json, schemas)).transpose();
    let tool = |(index, tool): (usize, &v1::Tool)| {
        let parameters = parse(&format!("tools[{index}].parameters_json"), &tool.parameters_json)?;
        let function = object([
            ("name", tool.name.clone().into()),
            ("description", tool.description.clone().into()),
            ("parameters", parameters.into()),
            ("strict", tool.strict.then_some(true).into()),
        ]);
        Tool::from_definition(index, json!({"type": "function", "function": function}))
    };
    let choice = match v1::ToolChoice::try_from(chat.tool_choice) {
        Ok(v1::ToolChoice::Unspecified) => ToolChoice::Auto,
        Ok(v1::ToolChoice::None) => ToolChoice::None,
        Ok(v1::ToolChoice::Required) => ToolChoice::Required,
        Err(_) => return Err(Error::unsupported("tool_choice")),
    };
    let template_kwargs = match parse("template_kwargs_json", &chat.template_kwargs_json)? {
        None => Map::new(),
        Some(Value::Object(variables)) => variables,
        Some(_) => return Err(Error::invalid("template_kwargs_json", "template_kwargs_json must be an object")),
    };
    // One more than a limit is enough to be refused for it.
    let tools = Tools {
        all: chat.tools.iter().take(limits::TOOLS + 1).enumerate().map(tool).collect::<Result<_, _>>()?,
        choice,
        allowed: chat.allowed_tools,
        one_at_most: chat.parallel_tool_calls == Some(false),
    };
    check_message_count("messages", chat.messages.len())?;
    let allowance = Allowance::for_messages();
    let message = |(index, message)| decode_message(&format!("messages[{index}]"), message, &allowance);
    Ok(Input::Chat(Box::new(Conversation {
        images: Default::default(),
        messages: chat.messages.into_iter().enumerate().map(message).collect::<Result<_, _>>()?,
        tools,
        template_kwargs,
        continues_final_message: chat.continue_final_message,
        thinks: None,
        reasoning_effort: check_effort("reasoning_effort", present(chat.reasoning_effort))?,
        omits_generation_prompt: chat.omit_generation_prompt,
        is_translated: false,
        keeps_reasoning_inline: chat.keep_reasoning_inline,
    })))
}

fn decode_message(param: &str, message: v1::ChatMessage, allowance: &Allowance) -> Result<Message, Error> {
    allowance.take_values(param, VALUES_IN_A_CALL * message.tool_calls.len())?;
    let call = |call: v1::ToolCall| {
        let arguments = ToolCall::parse_arguments(param, &call.arguments, allowance)?;
        Ok(ToolCall { id: Some(call.id), name: call.name, arguments, ..ToolCall::default() })
    };
    Ok(Message {
        role: Role::parse(param, &message.role)?,
        content: message.content,
        given_content: None,
        reasoning: present(message.reasoning),
        tool_calls: message.tool_calls.into_iter().map(call).collect::<Result<_, Error>>()?,
        tool_call_id: present(message.tool_call_id),
        template_fields: object([("name", message.name.into())]),
    })
}

/// In protobuf, an empty string is an absent one.
fn present(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}

/// Of the fields that are present.
fn object<const N: usize>(fields: [(&str, Value); N]) -> Map<String, Value> {
    let present = fields.into_iter().filter(|(_, value)| !value.is_null() && value != "");
    present.map(|(name, value)| (name.into(), value)).collect()
}

pub fn encode_chunk(index: usize, chunk: &OutputChunk, usage: Usage) -> GenerateResponse {
    let to_token = |LocatedToken { token, .. }: &LocatedToken| v1::Token {
        id: token.id,
        logprob: token.logprob,
        top_logprobs: token.top.iter().map(|top| v1::Candidate { id: top.id, logprob: top.logprob }).collect(),
    };
    let to_call = |CallDelta { header, is_new, arguments }| {
        let [id, name] = [&header.id, &header.name].map(|text| if is_new { text.clone() } else { String::new() });
        v1::ToolCall { index: header.index, id, name, arguments: arguments.into() }
    };
    let FlatOutput { text, reasoning, calls } = FlatOutput::of(&chunk.events);
    let finish_reason = match chunk.finish_reason {
        None | Some(FinishReason::Aborted) => v1::FinishReason::Unspecified,
        Some(FinishReason::StopToken(_) | FinishReason::StopString(_)) => v1::FinishReason::Stop,
        Some(FinishReason::Length) => v1::FinishReason::Length,
        Some(FinishReason::ToolCalls) => v1::FinishReason::ToolCalls,
    };
    let Usage { prompt_tokens, completion_tokens, cached_tokens, .. } = usage;
    GenerateResponse {
        index: index as u32,
        text,
        reasoning,
        tool_calls: calls.into_iter().map(to_call).collect(),
        prompt_tokens: chunk.echoed.iter().map(to_token).collect(),
        tokens: chunk.tokens.iter().map(to_token).collect(),
        finish_reason: finish_reason.into(),
        usage: chunk.finish_reason.as_ref().map(|_| v1::Usage { prompt_tokens, completion_tokens, cached_tokens }),
        ..GenerateResponse::default()
    }
}
