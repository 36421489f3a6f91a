"""One trace for each request, over OTLP."""

import json
import socket
import urllib.error
from signal import SIGKILL

import pytest

from harness.cluster import SMOLLM2, SPLIT, fetch, wait_for
from harness.jaeger import collector, jaeger
from harness.probes import probe

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
CALLER = "00f067aa0ba902b7"


def test_jaeger_shows_a_request_that_survived_a_killed_rank_as_one_trace(start, tool):
    tool("jaeger-all-in-one")
    with jaeger() as (otlp, page):
        cluster = start(SMOLLM2, SPLIT, telemetry={"otlp": otlp})
        victim = cluster.pids(1)[0]
        request = {"prompt": "My secret is " * 30, "max_tokens": 100, "temperature": 0}
        stream = cluster.stream(request, {"traceparent": f"00-{TRACE}-{CALLER}-01"}).read(3)
        cluster.signal(victim, SIGKILL)
        stream.finish()

        def whole_trace():
            try:
                (trace,) = json.loads(fetch(f"{page}/api/traces/{TRACE}"))["data"]
            except urllib.error.HTTPError:
                return None
            names = [(trace["processes"][it["processID"]]["serviceName"], it["operationName"]) for it in trace["spans"]]
            expected = [("router", name) for name in (f"text_completion {SMOLLM2}", "admission", "recovery")]
            expected += [("node", name) for name in ("queue", "prefill", "transfer", "decode")] + [("rank", "step")]
            return trace["spans"] if {(f"bulkhead-{it}", name) for it, name in expected} <= set(names) else None

        spans = wait_for(whole_trace)
    (root,) = [span for span in spans if span["references"][0]["spanID"] == CALLER]
    assert all(span["references"][0]["spanID"] == root["spanID"] for span in spans if span is not root)
    tags = {tag["key"]: tag["value"] for tag in root["tags"]}
    assert (tags["gen_ai.usage.output_tokens"], tags["gen_ai.response.finish_reasons"]) == ("100", "length")
    assert "error" not in tags and "secret" not in json.dumps(spans)
    assert any(tag["key"] == "error" for it in spans if it["operationName"] == "decode" for tag in it["tags"])


def test_the_caller_decides_on_sampling_if_it_says_and_the_ratio_does_if_not(start):
    spans = []
    with collector(spans.extend) as otlp:
        cluster = start(telemetry={"otlp": otlp, "sample_ratio": 0.25, "record_prompts": True})
        for number in range(200):
            cluster.post(probe(2, 1), {"traceparent": "nonsense"} if number % 2 else {})
        for trace, flags in (("1" * 32, "00"), ("2" * 32, "01")):
            cluster.post({"prompt": "Hello"}, {"traceparent": f"00-{trace}-{CALLER}-{flags}"})
        cluster.run("down")
    roots = {span["traceId"]: span for span in spans if span["name"].startswith("text_completion")}
    assert 15 < len(roots) < 100 and "1" * 32 not in roots and {span["traceId"] for span in spans} == set(roots)
    assert json.loads(roots["2" * 32]["tags"]["gen_ai.input.messages"])[0]["parts"][0]["content"] == "Hello"


@pytest.mark.parametrize(
    ("env", "services"),
    [
        ({"OTEL_SERVICE_NAME": "chat"}, {"chat"}),
        ({"OTEL_SDK_DISABLED": "TRUE"}, set()),
        ({"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0"}, set()),
    ],
    ids=str,
)
def test_opentelemetrys_variables_are_heeded_and_a_span_agrees_with_its_reply(start, env, services):
    spans = []
    with collector(spans.extend) as otlp:
        cluster = start(env=env, telemetry={"otlp": otlp})
        reply = cluster.post({"messages": [{"role": "user", "content": "Hi"}], "n": 3, "max_tokens": 2}).json
        cluster.run("down")
    assert {span["localEndpoint"]["serviceName"] for span in spans} == services
    roots = [span["tags"] for span in spans if span["name"].startswith("chat ")]
    found = [(tags["gen_ai.response.id"], int(tags["gen_ai.usage.input_tokens"])) for tags in roots]
    assert found == [(reply["id"], reply["usage"]["prompt_tokens"])] * len(services)


@pytest.mark.parametrize("listens", [False, True], ids=["refuses", "never answers"])
def test_a_dead_collector_holds_up_neither_serving_nor_a_shutdown(start, tiny, listens):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if listens:
            dead.listen()
        cluster = start(telemetry={"otlp": f"127.0.0.1:{dead.getsockname()[1]}"}, supervision={"watchdog": "2s"})
        request = {**probe(20, 2), "n": 128}
        assert all(cluster.post(request).json["choices"] == tiny.post(request).json["choices"] for _ in range(8))
        assert cluster.settle()[0]["restarts"] == cluster.run("down").returncode == cluster.process.wait() == 0
