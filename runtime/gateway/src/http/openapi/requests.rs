//! The bodies that the routes take.

use serde_json::{Value, json};

use super::schema::*;
use crate::conversation::EFFORTS;
use crate::limits::{CHOICES, POOLED_INPUTS, TOP_LOGPROBS};

pub fn all() -> Properties {
    let hello = json!([{"role": "user", "content": "Hello"}]);
    let with_example = |mut schema: Value, example: Value| {
        schema["examples"] = json!([example]);
        schema
    };
    let update_options =
        vec![model(), ("weight_version", string()), ("abort_all_requests", boolean()), ("keep_pause", boolean())];
    vec![
        ("CompletionRequest", with_example(completion(), json!({"prompt": "Once upon a time", "logprobs": 2}))),
        ("ChatRequest", with_example(chat(), json!({"messages": hello, "max_tokens": 16, "logprobs": true}))),
        ("ResponseRequest", with_example(response(), json!({"input": "Hello", "max_output_tokens": 16}))),
        ("ResponseCountRequest", with_example(object(vec![], response_prompt()), json!({"input": "Hello"}))),
        ("MessageRequest", with_example(message(), json!({"messages": hello, "max_tokens": 16}))),
        (
            "MessageCountRequest",
            with_example(object(vec![anthropic_messages()], message_prompt()), json!({"messages": hello})),
        ),
        (
            "GenerateRequest",
            with_example(generate(), json!({"text": "Once", "sampling_params": {"max_new_tokens": 16}})),
        ),
        ("EmbeddingRequest", with_example(embedding(), json!({"input": ["Hello", "there"]}))),
        ("RerankRequest", with_example(rerank(), json!({"query": "Hello", "documents": ["Hi", "Bye"]}))),
        ("TokenizeRequest", with_example(tokenize(), json!({"prompt": "Hello"}))),
        ("DetokenizeRequest", with_example(detokenize(), json!({"tokens": [70, 71]}))),
        (
            "AbortRequest",
            with_example(object(vec![], vec![("rid", string()), ("abort_all", boolean())]), json!({"rid": "a"})),
        ),
        ("UpdateRequest", object(vec![("model_path", string())], update_options)),
        ("PauseRequest", object(vec![], vec![("mode", one_of(&["abort", "retract", "in_place"]))])),
        (
            "LoadAdapterRequest",
            object(vec![("lora_name", string()), ("lora_path", string())], vec![model(), ("load_inplace", boolean())]),
        ),
        ("UnloadAdapterRequest", object(vec![("lora_name", string())], vec![])),
        ("ChatMessage", chat_message()),
        ("Prompts", either([string(), list(string()), list(count()), list(list(count()))])),
    ]
}

fn model() -> (&'static str, Value) {
    ("model", described("A model, an alias, an adapter, or \"default\"", string()))
}

fn limit() -> Value {
    described("-1 sets no limit", at_least(-1))
}

fn top_logprobs() -> Value {
    count_between(0, TOP_LOGPROBS as usize)
}

fn scheduling() -> Properties {
    vec![
        ("cache_salt", described("Prefixes are shared only among requests with the same key and salt", string())),
        ("priority", described("Among one key's requests, higher goes first", integer())),
        ("first_token_timeout", described("In seconds", json!({"type": "number", "exclusiveMinimum": 0}))),
    ]
}

fn sampling() -> Properties {
    let schema = || either([any_object(), boolean(), string()]);
    let structured = vec![
        ("json", schema()),
        ("json_object", boolean()),
        ("regex", string()),
        ("grammar", string()),
        ("choice", list(string())),
    ];
    vec![
        ("temperature", between(0.0, 100.0)),
        ("top_p", between(0.0, 1.0)),
        ("top_k", limit()),
        ("min_p", between(0.0, 1.0)),
        ("seed", described("Choice i uses seed + i", integer())),
        ("presence_penalty", between(-2.0, 2.0)),
        ("frequency_penalty", between(-2.0, 2.0)),
        ("repetition_penalty", between(0.01, 10.0)),
        ("logit_bias", json!({"type": "object", "additionalProperties": between(-100.0, 100.0)})),
        ("min_tokens", count()),
        ("stop", either([string(), list(string())])),
        ("stop_token_ids", list(count())),
        ("include_stop_str_in_output", boolean()),
        ("bad_words", list(string())),
        ("ignore_eos", boolean()),
        ("skip_special_tokens", boolean()),
        ("truncate_prompt_tokens", limit()),
        ("json_schema", schema()),
        ("regex", string()),
        ("ebnf", described("A grammar in EBNF or in Lark", string())),
        ("guided_choice", list(string())),
        ("structured_outputs", object(vec![], structured)),
    ]
}

fn openai() -> Properties {
    let stream_options = vec![("include_usage", boolean()), ("continuous_usage_stats", boolean())];
    let format = described(
        "With json_schema, the schema is in json_schema.schema",
        object(vec![("type", one_of(&["text", "json_object", "json_schema"]))], vec![]),
    );
    let own = vec![
        model(),
        ("n", count_between(1, CHOICES)),
        ("max_tokens", limit()),
        ("max_completion_tokens", limit()),
        ("response_format", format),
        ("stream", boolean()),
        ("stream_options", object(vec![], stream_options)),
        ("prompt_logprobs", top_logprobs()),
        ("return_token_ids", boolean()),
        ("rid", described("What logs and /abort_request know the request by", string())),
    ];
    [own, sampling(), scheduling()].concat()
}

fn completion() -> Value {
    let own = vec![("logprobs", top_logprobs()), ("echo", boolean()), ("add_special_tokens", boolean())];
    object(vec![("prompt", named("Prompts"))], [own, openai()].concat())
}

fn chat_message() -> Value {
    let role = one_of(&["system", "developer", "user", "assistant", "tool"]);
    let call = object(vec![("function", object(vec![("name", string())], vec![]))], vec![]);
    let content = either([string(), list(object(vec![("type", string())], vec![]))]);
    let message = object(vec![("role", role)], vec![("content", content), ("tool_calls", list(call))]);
    described("It may also have tool_call_id, reasoning_content, name, and whatever else the template reads", message)
}

fn conversation() -> Properties {
    let function = object(vec![("name", string())], vec![("parameters", any_object())]);
    vec![
        ("tools", list(object(vec![("function", function)], vec![]))),
        ("tool_choice", either([one_of(&["auto", "none", "required"]), any_object()])),
        ("parallel_tool_calls", boolean()),
        ("reasoning_effort", one_of(&EFFORTS)),
        ("chat_template_kwargs", any_object()),
        ("continue_final_message", boolean()),
        ("add_generation_prompt", boolean()),
    ]
}

fn chat() -> Value {
    let own = vec![("logprobs", boolean()), ("top_logprobs", top_logprobs()), ("separate_reasoning", boolean())];
    object(vec![("messages", list(named("ChatMessage")))], [own, conversation(), openai()].concat())
}

fn response_prompt() -> Properties {
    vec![
        ("model", described("Where the key has only one model, any name will do", string())),
        ("input", either([string(), list(described("An item of OpenAI's Responses API", any_object()))])),
        ("instructions", string()),
        ("previous_response_id", string()),
        ("tools", list(object(vec![("type", string())], vec![]))),
        ("tool_choice", either([one_of(&["auto", "none", "required"]), any_object()])),
        ("parallel_tool_calls", boolean()),
        ("reasoning", object(vec![], vec![("effort", one_of(&EFFORTS))])),
        (
            "text",
            object(
                vec![],
                vec![("format", object(vec![("type", one_of(&["text", "json_object", "json_schema"]))], vec![]))],
            ),
        ),
        ("chat_template_kwargs", any_object()),
    ]
}

fn response() -> Value {
    let own = vec![
        ("max_output_tokens", count()),
        ("stream", boolean()),
        ("store", boolean()),
        ("include", list(string())),
        ("top_logprobs", top_logprobs()),
        ("metadata", any_object()),
    ];
    object(vec![], [response_prompt(), own, sampling(), scheduling()].concat())
}

fn anthropic_content() -> Value {
    either([string(), list(described("A content block of Anthropic's API", object(vec![("type", string())], vec![])))])
}

fn anthropic_messages() -> (&'static str, Value) {
    let message = vec![("role", one_of(&["user", "assistant", "system"])), ("content", anthropic_content())];
    ("messages", list(object(message, vec![])))
}

fn message_prompt() -> Properties {
    vec![
        ("model", described("Where the key has only one model, any name will do", string())),
        ("system", anthropic_content()),
        ("tools", list(described("With a name and an input_schema", any_object()))),
        ("tool_choice", object(vec![("type", one_of(&["auto", "any", "none", "tool"]))], vec![])),
        ("thinking", object(vec![("type", string())], vec![])),
        ("output_config", object(vec![], vec![("effort", one_of(&EFFORTS)), ("format", any_object())])),
        ("chat_template_kwargs", any_object()),
    ]
}

fn message() -> Value {
    let max_tokens = ("max_tokens", described("A ceiling, which may be more than the context has room for", count()));
    let own = vec![("stop_sequences", list(string())), ("stream", boolean())];
    object(vec![anthropic_messages(), max_tokens], [message_prompt(), own, sampling(), scheduling()].concat())
}

fn generate() -> Value {
    let parameters =
        object(vec![], [vec![("max_new_tokens", limit()), ("n", count_between(1, CHOICES))], sampling()].concat());
    let own = vec![
        ("text", named("Prompts")),
        ("input_ids", named("Prompts")),
        ("sampling_params", either([parameters.clone(), list(parameters)])),
        ("stream", boolean()),
        ("return_logprob", boolean()),
        ("top_logprobs_num", count()),
        ("logprob_start_len", integer()),
        ("return_text_in_logprobs", boolean()),
        ("rid", string()),
    ];
    object(vec![], [own, scheduling()].concat())
}

fn pooling() -> Properties {
    let own = vec![
        model(),
        ("truncate", described("Whether an input that is too long is cut, and not refused", boolean())),
        ("truncate_prompt_tokens", limit()),
        ("prompt_name", described("One of the checkpoint's own prompts", string())),
    ];
    [own, scheduling()].concat()
}

fn embedding() -> Value {
    let own = vec![("encoding_format", one_of(&["float", "base64"])), ("dimensions", at_least(1))];
    object(vec![("input", named("Prompts"))], [own, pooling()].concat())
}

fn rerank() -> Value {
    let document = either([string(), object(vec![("text", string())], vec![])]);
    let documents = json!({"type": "array", "items": document, "minItems": 1, "maxItems": POOLED_INPUTS});
    let own = vec![("top_n", count()), ("return_documents", boolean())];
    object(vec![("query", string()), ("documents", documents)], [own, pooling()].concat())
}

fn tokenize() -> Value {
    let shared = || vec![model(), ("add_special_tokens", boolean())];
    either([
        object(vec![("prompt", named("Prompts"))], shared()),
        object(vec![("messages", list(named("ChatMessage")))], [shared(), conversation()].concat()),
    ])
}

fn detokenize() -> Value {
    let tokens = either([list(count()), list(list(count()))]);
    object(vec![("tokens", tokens)], vec![model(), ("skip_special_tokens", boolean())])
}
