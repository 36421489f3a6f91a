"""Between this package's types and the protobuf messages.

The messages are made from a descriptor. Generated code would tie the package to one protobuf version.
"""

import contextlib
import dataclasses
import importlib
import json
from importlib.resources import files
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from bulkhead._errors import InvalidRequest
from bulkhead._types import ChatOptions, Options, Output, Prompt, Token, ToolCall, Usage

POOL = descriptor_pool.DescriptorPool()
for file in descriptor_pb2.FileDescriptorSet.FromString(
    files("bulkhead").joinpath("inference.binpb").read_bytes()
).file:
    POOL.Add(file)
SERVICE = POOL.FindServiceByName("bulkhead.v1.InferenceService")
METHODS = {it.name: it for service in SERVICE.file.services_by_name.values() for it in service.methods}
SAMPLING = set(POOL.FindMessageTypeByName("bulkhead.v1.Sampling").fields_by_name)
CHAT = set(ChatOptions.__annotations__)
LOCAL = {"timeout", "traceparent", "request_id"}
TOOL_CHOICES = {"auto": 0, "none": 1, "required": 2}
FINISH_REASONS: dict[int, Any] = {0: None, 1: "stop", 2: "length", 3: "tool_calls"}
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_retries", 0),
]


def open_channel(library: Any, address: str, authority: bytes | None) -> Any:
    """`library` is grpc or grpc.aio."""
    scheme, _, target = address.rstrip("/").rpartition("://")
    if scheme == "https" or authority:
        return library.secure_channel(target, grpc.ssl_channel_credentials(authority), CHANNEL_OPTIONS)
    return library.insecure_channel(target, CHANNEL_OPTIONS)


def stub(channel: Any, name: str) -> Any:
    response: Any = message_factory.GetMessageClass(METHODS[name].output_type)
    make = channel.unary_stream if name == "Generate" else channel.unary_unary
    path = f"/{METHODS[name].containing_service.full_name}/{name}"
    return make(path, lambda request: request.SerializeToString(), response.FromString)


def message(method: str, **fields: Any) -> Any:
    return _build(METHODS[method].input_type, fields, "")


def _build(kind: Any, fields: Any, path: str) -> Any:
    """A field at a time, since protobuf's own errors do not say which is wrong."""
    make: Any = message_factory.GetMessageClass(kind)
    if dataclasses.is_dataclass(fields):
        fields = vars(fields)
    if not isinstance(fields, dict):
        raise InvalidRequest(f"{path.rstrip('.')} must be a dict")
    built = make()
    for name, value in fields.items():
        inner = kind.fields_by_name[name].message_type if name in kind.fields_by_name else None
        if inner is not None and isinstance(value, list | tuple):
            value = [_build(inner, item, f"{path}{name}[{index}].") for index, item in enumerate(value)]
        elif inner is not None and value is not None and not inner.GetOptions().map_entry:
            value = _build(inner, value, f"{path}{name}.")
        try:
            built.MergeFrom(make(**{name: value}))
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"{path}{name} cannot be {value!r:.60}: {error}") from None
    return built


def metadata(api_key: str | None) -> dict[str, str]:
    """With the present OpenTelemetry context, if that library is installed."""
    pairs = {"authorization": f"Bearer {api_key.strip()}"} if api_key else {}
    with contextlib.suppress(ImportError):
        importlib.import_module("opentelemetry.propagate").inject(pairs)
    return pairs


def generate_request(prompt: Prompt, options: Options) -> Any:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"there is no option {unknown.pop()!r}")
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None and name not in LOCAL}
    sampling, chat = ({name: given.pop(name) for name in names & given.keys()} for names in (SAMPLING, CHAT))
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    if len(formats := sorted(given.keys() & {"json_schema", "regex", "grammar"})) > 1:
        raise InvalidRequest(f"{formats[0]} and {formats[1]} cannot both be given")
    if "json_schema" in given:
        given["json_schema"] = json.dumps(given["json_schema"])
    return message("Generate", sampling=sampling, **given, **_input(prompt, chat))


def tokenize_fields(prompt: Prompt, add_special_tokens: bool, options: ChatOptions) -> dict[str, Any]:
    chat = {name: value for name, value in options.items() if value is not None}
    return {"add_special_tokens": add_special_tokens, **_input(prompt, chat)}


def _input(prompt: Any, chat: dict[str, Any]) -> dict[str, Any]:
    if isinstance(prompt, str) or not all(isinstance(item, dict) for item in prompt):
        if chat:
            raise InvalidRequest(f"{next(iter(chat))} needs a list of messages")
        return {"prompt": prompt} if isinstance(prompt, str) else {"prompt_token_ids": {"ids": prompt}}
    if (choice := chat.get("tool_choice", "auto")) not in list(TOOL_CHOICES):
        raise InvalidRequest("tool_choice must be auto, none or required; allowed_tools names the tools")
    tools = [_as_json(dict(tool), "parameters") for tool in chat.get("tools", ())]
    chat |= {"messages": list(prompt), "tools": tools, "tool_choice": TOOL_CHOICES[choice]}
    return {"chat": _as_json(chat, "template_kwargs")}


def _as_json(fields: dict[str, Any], name: str) -> dict[str, Any]:
    if name in fields:
        fields[f"{name}_json"] = json.dumps(fields.pop(name))
    return fields


def output(response: Any, index: int) -> Output:
    def token(it: Any) -> Token:
        top = {candidate.id: candidate.logprob for candidate in it.top_logprobs}
        return Token(it.id, it.logprob if it.HasField("logprob") else None, top)

    usage = Usage(response.usage.prompt_tokens, response.usage.completion_tokens, response.usage.cached_tokens)
    return Output(
        index,
        response.text,
        response.reasoning,
        [ToolCall(it.index, it.id, it.name, it.arguments) for it in response.tool_calls],
        [token(it) for it in response.tokens],
        [token(it) for it in response.prompt_tokens],
        FINISH_REASONS.get(response.finish_reason, "stop"),
        usage if response.HasField("usage") else None,
    )
