"""The Python and Rust SDKs, and the .proto files that they come from."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from signal import SIGCONT, SIGKILL, SIGSTOP

import pytest

import bulkhead
from harness.cluster import ROOT, SMOLLM2, TARGET, wait_for
from harness.jaeger import collector
from harness.probes import metrics, probe

SDK = ROOT / "runtime/sdk/python"
LONG = {"max_tokens": 700, "ignore_eos": True, "seed": 2**64 - 1, "n": 3, "logprobs": 1, "frequency_penalty": 0.5}


def address(cluster):
    return f"127.0.0.1:{cluster.grpc_port}"


def output_of(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def essence(outputs):
    return [(it.text, it.tokens, it.prompt_tokens, it.tool_calls, it.usage.completion_tokens) for it in outputs]


@pytest.fixture
def flaky_link():
    """Makes a relay to a cluster that cuts each connection once it has passed on so many bytes."""
    listener = socket.create_server(("127.0.0.1", 0))
    cuts = []

    def pump(source, sink, budget):
        with suppress(OSError):
            while budget > 0 and (data := source.recv(min(budget, 4096))):
                sink.sendall(data)
                budget -= len(data)
            cuts.extend([source] * (budget == 0))
            sink.shutdown(socket.SHUT_RDWR)
            source.shutdown(socket.SHUT_RDWR)

    def relay(port, budget):
        with suppress(OSError):
            while client := listener.accept()[0]:
                server = socket.create_connection(("127.0.0.1", port))
                for way in ((client, server, 2**40), (server, client, budget)):
                    threading.Thread(target=pump, args=way, daemon=True).start()

    def flaky_link(cluster, budget):
        threading.Thread(target=relay, args=(cluster.grpc_port, budget), daemon=True).start()
        return f"127.0.0.1:{listener.getsockname()[1]}"

    with listener:
        yield flaky_link
    assert len(cuts) > 1


def test_the_protos_pass_buf_lint_and_the_python_package_has_the_present_one(tool, tmp_path):
    output_of(tool("buf"), "lint", cwd=ROOT / "proto")
    build = "build --exclude-source-info --as-file-descriptor-set -o"
    output_of(tool("buf"), *build.split(), tmp_path / "fresh.binpb", cwd=ROOT / "proto")
    assert (tmp_path / "fresh.binpb").read_bytes() == (SDK / "bulkhead/inference.binpb").read_bytes(), (
        f"run buf {build}"
    )


def test_the_python_examples_run_on_the_package_that_pip_installs(smol, tmp_path):
    output_of(sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path, SDK)
    assert (tmp_path / "bulkhead/py.typed").exists()
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    assert "sky" in output_of(sys.executable, SDK / "examples/stream.py", address(smol), env=env)
    call, answer = output_of(sys.executable, SDK / "examples/call_tool.py", address(smol), env=env).split("\n", 1)
    assert call == 'temperature {"city": "Paris"}' and answer.strip()


def test_the_rust_example_says_the_same_over_a_link_that_keeps_breaking(smol, flaky_link):
    quiet = output_of(TARGET / "debug/examples/chat", address(smol))
    assert "\nOr: " in quiet and list(json.loads(quiet.splitlines()[-1])) == ["colour"]
    assert output_of(TARGET / "debug/examples/chat", flaky_link(smol, 1200)) == quiet


def test_grpc_gives_what_http_does(smol):
    request = {"max_tokens": 12, "seed": 4, "min_p": 0.05, "repetition_penalty": 1.2, "ignore_eos": True}
    with bulkhead.Client(address(smol)) as client:
        assert len(client.tokenize([{"role": "user", "content": "Hi"}])) == 31
        ids = client.tokenize("Once upon a time")
        assert (client.detokenize(ids), client.model()) == ("Once upon a time", bulkhead.Model(SMOLLM2, 8192, 49152))
        output = client.generate(ids, **request, echo=True, logprobs=2)
    assert output.text == smol.answer({"prompt": ids, **request}).text
    assert [(token.id, len(token.top_logprobs)) for token in output.prompt_tokens] == [
        *zip(ids, [0, 2, 2, 2], strict=True)
    ]


def test_python_reaches_every_field_and_call(start, smol):
    wire = bulkhead._wire
    request = wire.METHODS["Generate"].input_type.fields_by_name
    fields = {*request, *request["chat"].message_type.fields_by_name, *request["sampling"].message_type.fields_by_name}
    given_otherwise = {"prompt", "prompt_token_ids", "chat", "messages", "sampling", "template_kwargs_json"}
    given_otherwise.add("resume_receipt")
    assert fields - given_otherwise <= bulkhead.Options.__annotations__.keys()

    cluster = start(supervision={"watchdog": "1h"})
    chat = [{"role": "user", "content": "Hi"}]
    with bulkhead.Client(address(smol)) as client:
        assert len(client.tokenize(chat, omit_generation_prompt=True)) < len(client.tokenize(chat))
    with bulkhead.Client(address(cluster)) as client:
        assert client.generate(chat, grammar='root ::= "yes"').text == "yes"
        whole = client.tokenize(chat, tools=[{"name": "look_up"}])
        assert "look_up" in client.detokenize(whole, keep_special_tokens=True)
        cached = [client.generate(whole, max_tokens=1).usage.cached_tokens for _ in range(2)]
        client.flush_cache()
        assert cached[1] > client.generate(whole, max_tokens=1).usage.cached_tokens == 0
        cluster.signal(cluster.pids(0)[0], SIGSTOP)
        streams = [client.stream("a", request_id=name) for name in ("one", "two")]
        assert [client.abort("one"), client.abort_all()] == [1, 1]
        with pytest.raises(bulkhead.Aborted):
            streams[0].collect()


def test_python_streams_lose_and_repeat_nothing_over_a_link_that_keeps_breaking(tiny, flaky_link):
    direct = bulkhead.Client(address(tiny))
    flaky = flaky_link(tiny, 15_000)
    request = {**LONG, "echo": True}
    quiet = essence(direct.stream("Hello", **request).collect())
    assert essence(bulkhead.Client(flaky).stream("Hello", **request).collect()) == quiet

    words = {"properties": {"words": {"type": "string", "pattern": "^[a-zé ]{900}$"}}, "required": ["words"]}
    call = {"tools": [{"name": "say", "parameters": {**words, "additionalProperties": False}}], "seed": 1}
    call |= {"tool_choice": "required", "parallel_tool_calls": False, "logprobs": 2}
    messages = [{"role": "user", "content": "Hi"}]

    async def with_asyncio():
        async with bulkhead.AsyncClient(flaky) as client:
            return await client.generate(messages, **call)

    assert essence([asyncio.run(with_asyncio())]) == essence([direct.generate(messages, **call)])


def test_a_python_stream_outlives_the_router(start, tiny):
    cluster = start()
    rank = cluster.pids(0)[0]
    router = cluster.status()["router"]["pid"]
    cluster.signal(rank, SIGSTOP)
    stream = bulkhead.Client(address(cluster)).stream("Hello", **LONG)
    cluster.signal(router, SIGKILL)
    cluster.signal(rank, SIGCONT)
    assert essence(stream.collect()) == essence(bulkhead.Client(address(tiny)).stream("Hello", **LONG).collect())


def test_errors_are_typed_a_refusal_is_retried_and_closing_cancels(start):
    cluster = start(admission={"max_queued_requests": 1}, supervision={"watchdog": "1h"})
    client = bulkhead.Client(address(cluster), retries=0)
    rank = cluster.pids(0)[0]
    with pytest.raises(bulkhead.InvalidRequest, match="top_p"):
        client.generate("a", top_p=2)
    with pytest.raises(bulkhead.InvalidRequest, match=r"messages\[0\]\.content"):
        client.generate([{"role": "user", "content": [{"type": "text"}], "tool_calls": None}])
    with pytest.raises(bulkhead.InvalidRequest, match="top_k"):
        client.generate("a", top_k=-1, logit_bias={5: 1})
    cluster.signal(rank, SIGSTOP)
    with pytest.raises(bulkhead.DeadlineExceeded):
        client.generate("a", timeout=2)
    wait_for(lambda: not cluster.ask_json("requests")["requests"])

    blocker = client.stream("a")
    with pytest.raises(bulkhead.Overloaded) as refusal:
        client.generate("a")
    assert refusal.value.code == "queue_cap" and refusal.value.retry_after >= 1
    with ThreadPoolExecutor() as pool:
        patient = pool.submit(bulkhead.Client(address(cluster), retries=100).generate, "a", max_tokens=1)
        refused = 'bulkhead_refused_requests_total{reason="queue_cap"}'
        wait_for(lambda: metrics(cluster.send("GET", "/metrics").getresponse().read().decode())[refused] >= 2)
        blocker.close()
        cluster.signal(rank, SIGCONT)
        assert patient.result().usage.completion_tokens == 1


def test_a_trace_is_continued(start):
    spans = []
    with collector(spans.extend) as otlp:
        cluster = start(telemetry={"otlp": otlp, "sample_ratio": 0})
        parent = f"00-{'3' * 32}-{'4' * 16}-01"
        bulkhead.Client(address(cluster)).generate(probe(4, 1)["prompt"], max_tokens=2, traceparent=parent)
        cluster.run("down")
    assert {span["traceId"] for span in spans} == {"3" * 32}
