#!/usr/bin/env python3
"""Measures what one request can cost a server: memory, time, and the pause in another client's stream. Linux only.

`request_cost.py [WORD]` runs the requests that have the word in their name.
"""

import contextlib
import itertools
import json
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from harness.cluster import BOTH, SMOLLM2, TINY, Cluster, Json, build_release
from harness.probes import probe

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
NEARLY_A_BODY = 15 << 20


def tool_loop(turns: int) -> Json:
    call = {"id": "a", "function": {"name": "f", "arguments": '{"a": 1}'}}
    results = [{"role": "tool", "tool_call_id": "a", "content": "ok"}] * turns
    return {"messages": [*HI, {"role": "assistant", "tool_calls": [call] * turns}, *results], **tools(1)}


def tools(count: int) -> Json:
    parameters = {"type": "object", "properties": {name: {"type": "string"} for name in "abcde"}, "required": ["a"]}
    return {"tools": [{"function": {"name": f"f{n}", "parameters": parameters}} for n in range(count)]}


def formatted(schema: Json) -> tuple[str, Json]:
    return COMPLETIONS, {"prompt": "a", "max_tokens": 16, "json_schema": schema}


def requests() -> dict[str, tuple[str, Json]]:
    doubling = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(30)}
    ambiguous = r"[ -~]*([aeiou][ -~]{40}|[st][ -~]{50}|[nr][ -~]{60})"
    scored = {"messages": HI, "n": 48, "max_tokens": 1000, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    return {
        "nothing": ("/tokenize", {"prompt": "a"}),
        "tokenize 0.4M digits": ("/tokenize", {"prompt": "1234567890" * 40_000}),
        "tokenize 4M digits": ("/tokenize", {"prompt": "1234567890" * 400_000}),
        "tokenize 15 MiB of digits": ("/tokenize", {"prompt": "7" * NEARLY_A_BODY}),
        "tokenize 15 MiB of one letter": ("/tokenize", {"prompt": "a" * NEARLY_A_BODY}),
        "tokenize 1M prompts": ("/tokenize", {"prompt": ["a"] * 1_000_000}),
        "detokenize 4M tokens": ("/detokenize", {"tokens": [5] * 2**22}),
        "a prompt of 7M ids": (COMPLETIONS, {"prompt": [5] * 7_000_000}),
        "nested lists in a message": (CHAT, {"messages": [{**HI[0], "own": [[[]]] * 2_500_000}]}),
        "260,000 values in a message": (CHAT, {"messages": [{**HI[0], "own": [{"a": {}}] * 86_000}], "max_tokens": 1}),
        "a message of 15 MiB": ("/tokenize", {"messages": [{"role": "user", "content": "word " * 3_000_000}]}),
        "1,600 messages": ("/tokenize", {"messages": HI * 1600}),
        "16,000 messages": ("/tokenize", {"messages": HI * 16_000}),
        "1,600 tool results": ("/tokenize", tool_loop(1600)),
        "16,000 tool results": ("/tokenize", tool_loop(16_000)),
        "100 tools": ("/tokenize", {"messages": HI, **tools(100)}),
        "1,000 tools": ("/tokenize", {"messages": HI, **tools(1000)}),
        "tiny model: a reply of 1M log-probabilities": (CHAT, scored),
        "format: 30 doubling references": formatted({"$defs": {**doubling, "d30": {}}, "$ref": "#/$defs/d0"}),
        "format: 1,000 optional properties": formatted(
            {"properties": {f"p{n}": {"type": "integer"} for n in range(1000)}, "minProperties": 1, "type": "object"}
        ),
        "format: 1,000 patternProperties": formatted(
            {"patternProperties": {f"^p{n}_[a-z]+x{n}": {"enum": [n]} for n in range(1000)}, "type": "object"}
        ),
        "format: 2^40 cases": formatted(
            {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]}
        ),
        "format: an ambiguous regex": (COMPLETIONS, {"prompt": "Once", "regex": ambiguous, "max_tokens": 100}),
        "format: the same, with n=256": (COMPLETIONS, {"prompt": "Once", "regex": ambiguous, "n": 256}),
    }


def status_bytes(pid: int, name: str) -> int:
    found = re.search(rf"{name}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) << 10 if found else 0


@contextlib.contextmanager
def growth(cluster: Cluster) -> Iterator[dict[int, int]]:
    """By process, the most that its memory has grown. A process that is started meanwhile grows from nothing."""
    node = cluster.processes()[0]
    before = {}
    grown = dict[int, int]()
    for process in (node, *node.children(recursive=True)):
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")
        before[process.pid] = status_bytes(process.pid, "VmRSS")

    def look() -> None:
        for process in (node, *node.children(recursive=True)):
            with contextlib.suppress(OSError, psutil.Error):
                more = status_bytes(process.pid, "VmHWM") - before.get(process.pid, 0)
                grown[process.pid] = max(grown.get(process.pid, 0), more)

    with repeatedly(look, 0.05):
        yield grown
    look()


@contextlib.contextmanager
def repeatedly(work: Callable[[], object], pause_s: float) -> Iterator[None]:
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(pause_s):
            work()

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def measure(cluster: Cluster, path: str, body: Json) -> str:
    data = json.dumps(body, separators=(",", ":")).encode()
    times = list[float]()
    stream = cluster.stream(probe(8, 4000)).read(8)

    def time_a_token() -> None:
        stream.read(1)
        times.append(time.perf_counter())

    with contextlib.closing(stream), growth(cluster) as grown, repeatedly(time_a_token, 0):
        started = time.perf_counter()
        response = cluster.send("POST", path, data).getresponse()
        reply = response.read()
        took_s = time.perf_counter() - started
        time.sleep(0.2)
    outcome = "served" if response.status == 200 else json.loads(reply)["error"]["code"]
    pause_s = max(later - earlier for earlier, later in itertools.pairwise(times))
    return f"{outcome} | {took_s:.2f} | {max(grown.values()) / 1e6:.0f} | {1e3 * pause_s:.0f}"


def main() -> None:
    program = build_release()
    print("| request | outcome | seconds | most MB in a process | longest gap of a stream, ms |\n|---|---|---|---|---|")
    for name, (path, body) in requests().items():
        if "".join(sys.argv[1:]) in name:
            with Cluster(
                program, TINY if name.startswith("tiny") else SMOLLM2, BOTH, admission={"first_token_budget": "off"}
            ) as cluster:
                print(f"| {name} | {measure(cluster, path, body)} |", flush=True)


if __name__ == "__main__":
    main()
