"""A gRPC client for Bulkhead. Its streams outlive a lost connection or a router's crash."""

from bulkhead._async import AsyncClient, AsyncStream
from bulkhead._errors import (
    Aborted,
    BulkheadError,
    DeadlineExceeded,
    InvalidRequest,
    Overloaded,
    Unauthenticated,
    Unavailable,
)
from bulkhead._sync import Client, Stream
from bulkhead._types import ChatOptions, Message, Model, Options, Output, Prompt, Token, Tool, ToolCall, Usage

__all__ = [
    "Aborted",
    "AsyncClient",
    "AsyncStream",
    "BulkheadError",
    "ChatOptions",
    "Client",
    "DeadlineExceeded",
    "InvalidRequest",
    "Message",
    "Model",
    "Options",
    "Output",
    "Overloaded",
    "Prompt",
    "Stream",
    "Token",
    "Tool",
    "ToolCall",
    "Unauthenticated",
    "Unavailable",
    "Usage",
]
