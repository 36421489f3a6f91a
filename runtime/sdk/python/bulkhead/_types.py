"""What goes into a request, and what comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, TypedDict


@dataclass
class ToolCall:
    """In a stream it comes in parts: the first has the id and the name, and all add to the arguments."""

    index: int
    id: str
    name: str
    arguments: str


class Message(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str
    tool_calls: NotRequired[Sequence[ToolCall]]
    tool_call_id: NotRequired[str]
    reasoning: NotRequired[str]
    name: NotRequired[str]


class Tool(TypedDict):
    name: str
    description: NotRequired[str]
    parameters: NotRequired[Mapping[str, Any]]
    strict: NotRequired[bool]


# Text to continue, its token ids, or a conversation.
Prompt = str | Sequence[int | Message]


class ChatOptions(TypedDict, total=False):
    """Those that only a list of messages can have."""

    tools: Sequence[Tool]
    tool_choice: Literal["auto", "none", "required"]
    allowed_tools: Sequence[str]
    parallel_tool_calls: bool
    template_kwargs: Mapping[str, Any]
    continue_final_message: bool
    omit_generation_prompt: bool
    reasoning_effort: str
    keep_reasoning_inline: bool


class Options(ChatOptions, total=False):
    """inference.proto explains each, and None is the same as leaving one out."""

    model: str | None
    max_tokens: int | None
    min_tokens: int
    n: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int | None
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: Mapping[int, float]
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    keep_special_tokens: bool
    logprobs: int
    echo: bool
    json_schema: Mapping[str, Any]
    regex: str
    grammar: str
    bad_words: Sequence[str]
    include_stop: bool
    truncate_prompt_tokens: int
    resume_token_ids: Sequence[int]
    priority: int
    cache_salt: str
    # Seconds for the whole of it, with any retries. It is refused at once if even its first token would be late.
    timeout: float | None
    # In place of the present OpenTelemetry context.
    traceparent: str
    request_id: str


@dataclass
class Token:
    id: int
    logprob: float | None
    top_logprobs: dict[int, float]


@dataclass
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass
class Model:
    name: str
    max_context: int
    vocabulary_size: int
    version: str = field(default="", compare=False)


@dataclass
class Output:
    """A part of one choice, or all of it."""

    index: int = 0
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    prompt_tokens: list[Token] = field(default_factory=list)
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None
    usage: Usage | None = None

    def extend(self, part: "Output") -> None:
        self.text += part.text
        self.reasoning += part.reasoning
        self.tokens += part.tokens
        self.prompt_tokens += part.prompt_tokens
        for call in part.tool_calls:
            if self.tool_calls and self.tool_calls[-1].index == call.index:
                self.tool_calls[-1].arguments += call.arguments
            else:
                self.tool_calls.append(ToolCall(call.index, call.id, call.name, call.arguments))
        self.finish_reason = part.finish_reason
        self.usage = part.usage

    def as_message(self) -> Message:
        """For the next turn of the conversation."""
        return {"role": "assistant", "content": self.text, "tool_calls": self.tool_calls, "reasoning": self.reasoning}
