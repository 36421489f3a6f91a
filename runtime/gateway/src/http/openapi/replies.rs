//! The bodies that the routes give.

use serde_json::Value;

use super::schema::*;

pub fn all() -> Properties {
    let error = vec![("message", string()), ("type", string()), ("code", string())];
    let model = vec![
        ("id", string()),
        ("object", one_of(&["model"])),
        ("created", count()),
        ("owned_by", string()),
        ("max_model_len", count()),
    ];
    let one_or_all = |schema: Value| either([schema.clone(), list(schema)]);
    let page = vec![
        ("data", list(any_object())),
        ("first_id", nullable(string())),
        ("last_id", nullable(string())),
        ("has_more", boolean()),
    ];
    vec![
        ("Error", whole(vec![("error", object(error.clone(), vec![("param", string())]))])),
        ("AnthropicError", typed("error", vec![("error", whole(error))], vec![])),
        ("Completion", completion("text_completion", ("text", string()))),
        ("ChatCompletion", completion("chat.completion", ("message", chat_message()))),
        ("Response", response()),
        ("InputItems", whole(page)),
        ("Deleted", whole(vec![("id", string()), ("deleted", boolean())])),
        ("Message", message()),
        ("TokenCount", counts(&["input_tokens"])),
        ("Generated", one_or_all(generated())),
        ("Embeddings", embeddings()),
        ("Ranking", ranking()),
        (
            "Tokens",
            whole(vec![
                ("tokens", one_or_all(list(count()))),
                ("count", one_or_all(count())),
                ("max_model_len", count()),
            ]),
        ),
        ("Text", whole(vec![("text", one_or_all(string())), ("prompt", one_or_all(string()))])),
        ("Model", whole(model)),
        ("Models", whole(vec![("object", one_of(&["list"])), ("data", list(named("Model")))])),
        ("ModelInfo", whole(vec![("model_path", string()), ("is_generation", boolean()), ("model_type", string())])),
        (
            "ServerInfo",
            whole(vec![("version", string()), ("context_length", count()), ("internal_states", list(any_object()))]),
        ),
        ("Status", object(vec![("status", one_of(&["ok", "unavailable"]))], vec![("reason", string())])),
        ("Done", whole(vec![("success", boolean()), ("message", string())])),
        ("Aborted", counts(&["aborted"])),
    ]
}

/// With none that is optional.
fn whole(properties: Properties) -> Value {
    object(properties, vec![])
}

fn counts(names: &[&'static str]) -> Value {
    whole(names.iter().map(|name| (*name, count())).collect())
}

fn completion(kind: &str, output: (&'static str, Value)) -> Value {
    let choice = vec![("index", count()), output, ("finish_reason", one_of(&["stop", "length", "tool_calls"]))];
    let choice = object(choice, vec![("logprobs", any_object()), ("token_ids", list(count()))]);
    whole(vec![
        ("id", string()),
        ("object", one_of(&[kind])),
        ("created", count()),
        ("model", string()),
        ("choices", list(choice)),
        ("usage", counts(&["prompt_tokens", "completion_tokens", "total_tokens"])),
    ])
}

fn chat_message() -> Value {
    let function = whole(vec![("name", string()), ("arguments", string())]);
    let call = typed("function", vec![("id", string()), ("function", function)], vec![]);
    let parts = vec![("content", string()), ("reasoning_content", string()), ("tool_calls", list(call))];
    object(vec![("role", one_of(&["assistant"]))], parts)
}

fn response() -> Value {
    let text = |kind| ("content", list(typed(kind, vec![("text", string())], vec![])));
    let call = |kind, input| {
        typed(kind, vec![("call_id", string()), ("name", string()), (input, string())], vec![("namespace", string())])
    };
    let item = either([
        typed("message", vec![("id", string()), text("output_text")], vec![]),
        typed("reasoning", vec![("id", string()), text("reasoning_text")], vec![]),
        call("function_call", "arguments"),
        call("custom_tool_call", "input"),
        typed("tool_search_call", vec![("call_id", string()), ("arguments", any_object())], vec![]),
    ]);
    whole(vec![
        ("id", string()),
        ("object", one_of(&["response"])),
        ("created_at", count()),
        ("model", string()),
        ("status", one_of(&["completed", "incomplete"])),
        ("output", list(item)),
        ("usage", counts(&["input_tokens", "output_tokens", "total_tokens"])),
    ])
}

fn message() -> Value {
    let block = either([
        typed("text", vec![("text", string())], vec![]),
        typed("thinking", vec![("thinking", string()), ("signature", string())], vec![]),
        typed("tool_use", vec![("id", string()), ("name", string()), ("input", any_object())], vec![]),
    ]);
    let required = vec![
        ("id", string()),
        ("role", one_of(&["assistant"])),
        ("model", string()),
        ("content", list(block)),
        ("stop_reason", one_of(&["end_turn", "stop_sequence", "max_tokens", "tool_use"])),
        ("usage", counts(&["input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens"])),
    ];
    typed("message", required, vec![("stop_sequence", string())])
}

fn generated() -> Value {
    let meta = counts(&["prompt_tokens", "completion_tokens", "cached_tokens"]);
    whole(vec![("text", string()), ("output_ids", list(count())), ("meta_info", meta)])
}

fn pooled(results: (&'static str, Value)) -> Value {
    whole(vec![("id", string()), ("model", string()), results, ("usage", counts(&["prompt_tokens", "total_tokens"]))])
}

fn embeddings() -> Value {
    let vector = either([list(number()), described("Little-endian f32, in base64", string())]);
    pooled(("data", list(whole(vec![("index", count()), ("embedding", vector)]))))
}

fn ranking() -> Value {
    let document = ("document", whole(vec![("text", string())]));
    let result = object(vec![("index", count()), ("relevance_score", number())], vec![document]);
    pooled(("results", described("The best first", list(result))))
}
