//! Between the public protobuf messages and the gateway's own types.

use bulkhead_core::{Bias, Sampling};
use bulkhead_proto::v1::{self, GenerateRequest, GenerateResponse, generate_request};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::ask::{Ask, Input};
use crate::chat::{CallPart, Chat, Message, Tool, Tools};
use crate::completion::Usage;
use crate::error::Error;
use crate::grammar::Format;
use crate::json_size::Allowance;
use crate::limits;
use crate::reader::{Ending, Piece, Placed};

pub fn to_ask(request: GenerateRequest, default: &Sampling) -> Result<Ask, Error> {
    let schemas = &Allowance::for_schemas();
    let input = request.input.map(|input| match input {
        generate_request::Input::Prompt(text) => Ok(Input::Text(text)),
        generate_request::Input::PromptTokenIds(tokens) => Ok(Input::Tokens(tokens.ids)),
        generate_request::Input::Chat(chat) => to_chat(chat, schemas),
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
        grammar: None,
        logprobs: request.logprobs,
    };
    let format = match request.format {
        Some(generate_request::Format::JsonSchema(json)) => {
            Some(("json_schema", Format::JsonSchema(Format::parse_schema("json_schema", &json, schemas)?)))
        }
        Some(generate_request::Format::Regex(regex)) => Some(("regex", Format::Regex(regex))),
        None => None,
    };
    Ok(Ask {
        inputs: Vec::from_iter(input.transpose()?),
        n: request.n.map(|n| n as usize),
        max_tokens: request.max_tokens,
        is_seed_drawn: given.seed.is_none(),
        sampling,
        format,
        stop: request.stop,
        stop_token_ids: request.stop_token_ids,
        ignore_eos: request.ignore_eos,
        keeps_special_tokens: request.keep_special_tokens,
        echo: request.echo,
        resume: request.resume_token_ids,
        cache_salt: Sha256::digest(request.cache_salt).into(),
        priority: request.priority,
        ..Ask::default()
    })
}

/// By way of OpenAI's forms, so that both fronts render the same prompt.
pub fn to_chat(chat: v1::Chat, schemas: &Allowance) -> Result<Input, Error> {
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
        Tool::read(index, json!({"type": "function", "function": function}))
    };
    let is_required = match v1::ToolChoice::try_from(chat.tool_choice) {
        Ok(v1::ToolChoice::Unspecified) => None,
        Ok(choice) => Some(choice == v1::ToolChoice::Required),
        Err(_) => return Err(Error::unsupported("tool_choice")),
    };
    let template_kwargs = match parse("template_kwargs_json", &chat.template_kwargs_json)? {
        None => Message::new(),
        Some(Value::Object(variables)) => variables,
        Some(_) => return Err(Error::invalid("template_kwargs_json", "template_kwargs_json must be an object")),
    };
    // One more than a limit is enough to be refused for it.
    let tools = Tools {
        all: chat.tools.iter().take(limits::TOOLS + 1).enumerate().map(tool).collect::<Result<_, _>>()?,
        is_required,
        allowed: chat.allowed_tools,
        one_at_most: chat.parallel_tool_calls == Some(false),
    };
    Ok(Input::Chat(Box::new(Chat {
        messages: chat.messages.into_iter().take(limits::MESSAGES + 1).map(to_message).collect(),
        allowance: Allowance::for_messages(),
        tools,
        template_kwargs,
        continues_final_message: chat.continue_final_message,
        thinks: None,
        reasoning_effort: Some(chat.reasoning_effort).filter(|effort| !effort.is_empty()),
        keeps_reasoning_inline: chat.keep_reasoning_inline,
    })))
}

fn to_message(message: v1::ChatMessage) -> Message {
    let call = |call: v1::ToolCall| json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}});
    let mut fields = object([
        ("role", message.role.into()),
        ("name", message.name.into()),
        ("tool_calls", message.tool_calls.into_iter().map(call).collect()),
        ("tool_call_id", message.tool_call_id.into()),
        ("reasoning_content", message.reasoning.into()),
    ]);
    fields.insert("content".into(), message.content.into());
    fields
}

/// In protobuf, an empty string is an absent one.
fn object<const N: usize>(fields: [(&str, Value); N]) -> Message {
    let present = fields.into_iter().filter(|(_, value)| !value.is_null() && value != "");
    present.map(|(name, value)| (name.into(), value)).collect()
}

pub fn to_response(index: usize, piece: Piece, usage: Usage) -> GenerateResponse {
    let to_token = |Placed { token, .. }| v1::Token {
        id: token.id,
        logprob: token.logprob,
        top_logprobs: token.top.iter().map(|top| v1::Candidate { id: top.id, logprob: top.logprob }).collect(),
    };
    let to_call = |CallPart { index, id_and_name, arguments }| {
        let (id, name) = id_and_name.unwrap_or_default();
        v1::ToolCall { index, id, name, arguments }
    };
    let finish_reason = match piece.ending {
        None | Some(Ending::Aborted) => v1::FinishReason::Unspecified,
        Some(Ending::StopToken(_) | Ending::StopString(_)) => v1::FinishReason::Stop,
        Some(Ending::Length) => v1::FinishReason::Length,
        Some(Ending::ToolCalls) => v1::FinishReason::ToolCalls,
    };
    let Usage { prompt_tokens, completion_tokens, cached_tokens } = usage;
    GenerateResponse {
        index: index as u32,
        text: piece.parts.text,
        reasoning: piece.parts.reasoning,
        tool_calls: piece.parts.calls.into_iter().map(to_call).collect(),
        prompt_tokens: piece.echoed.into_iter().map(to_token).collect(),
        tokens: piece.tokens.into_iter().map(to_token).collect(),
        finish_reason: finish_reason.into(),
        usage: piece.ending.map(|_| v1::Usage { prompt_tokens, completion_tokens, cached_tokens }),
        ..GenerateResponse::default()
    }
}
