"""Runs a Jaeger on loopback that takes OTLP.

conda-forge's Jaeger is older than OTLP, so a bridge passes each span on in Zipkin's form. A recent Jaeger needs none.
"""

import contextlib
import json
import socket
import subprocess
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp

from harness import tools
from harness.cluster import Json, free_port, wait_for

OTHER_LISTENERS = [
    "admin.http.host-port",
    "collector.grpc-server.host-port",
    "collector.http-server.host-port",
    "http-server.host-port",
    "processor.jaeger-binary.server-host-port",
    "processor.jaeger-compact.server-host-port",
    "processor.zipkin-compact.server-host-port",
    "query.grpc-server.host-port",
]


def as_text(value: Any) -> str:
    plain = getattr(value, value.WhichOneof("value"))
    return ",".join(map(as_text, plain.values)) if value.HasField("array_value") else str(plain)


def as_tags(attributes: Iterable[Any]) -> dict[str, str]:
    return {attribute.key: as_text(attribute.value) for attribute in attributes}


def to_zipkin(request: otlp.ExportTraceServiceRequest) -> list[Json]:
    return [
        {
            "traceId": span.trace_id.hex(),
            "id": span.span_id.hex(),
            **({"parentId": span.parent_span_id.hex()} if span.parent_span_id else {}),
            "name": span.name,
            "timestamp": span.start_time_unix_nano // 1000,
            "duration": max(1, (span.end_time_unix_nano - span.start_time_unix_nano) // 1000),
            "localEndpoint": {"serviceName": as_tags(process.resource.attributes)["service.name"]},
            "tags": as_tags([*span.attributes, *(it for it in process.resource.attributes if it.key == "process.pid")])
            | ({"error": span.status.message} if span.status.code == span.status.STATUS_CODE_ERROR else {}),
        }
        for process in request.resource_spans
        for scope in process.scope_spans
        for span in scope.spans
    ]


@contextlib.contextmanager
def collector(take: Callable[[list[Json]], object]) -> Iterator[str]:
    """An OTLP server that hands each batch of spans to `take`. It yields its URL."""

    def export(request: otlp.ExportTraceServiceRequest, _: object) -> bytes:
        take(to_zipkin(request))
        return b""

    method: grpc.RpcMethodHandler[Any, Any] = grpc.unary_unary_rpc_method_handler(
        export, otlp.ExportTraceServiceRequest.FromString
    )
    service = grpc.method_handlers_generic_handler(
        "opentelemetry.proto.collector.trace.v1.TraceService", {"Export": method}
    )
    server = grpc.server(ThreadPoolExecutor(2), [service])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"http://127.0.0.1:{port}"
    finally:
        server.stop(0)


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def jaeger() -> Iterator[tuple[str, str]]:
    """Yields the URLs of the OTLP endpoint and of Jaeger's page."""
    zipkin = free_port()
    page = free_port()
    ports = {"collector.zipkin.host-port": zipkin, "query.http-server.host-port": page}
    ports |= {name: free_port() for name in OTHER_LISTENERS}
    flags = [f"--{name}=127.0.0.1:{port}" for name, port in ports.items()]

    def forward(spans: list[Json]) -> None:
        url = f"http://127.0.0.1:{zipkin}/api/v2/spans"
        headers = {"content-type": "application/json"}
        urllib.request.urlopen(urllib.request.Request(url, json.dumps(spans).encode(), headers), timeout=30).close()

    with subprocess.Popen([str(tools.find("jaeger-all-in-one")), *flags, "--log-level=error"]) as process:
        try:
            wait_for(lambda: is_listening(zipkin) and is_listening(page))
            with collector(forward) as endpoint:
                yield endpoint, f"http://127.0.0.1:{page}"
        finally:
            process.kill()
