"""One request against the server: costly formats, and the largest bodies. Each must harm nothing but itself."""

import contextlib
import json
from signal import SIGKILL, SIGSTOP

import psutil
import pytest

from harness.cluster import SMOLLM2, TINY, wait_for
from harness.probes import probe

HI = [{"role": "user", "content": "Hi"}]
DOUBLING = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(30)} | {"d30": {"enum": [7]}}
OPTIONAL = {"type": "object", "properties": {f"p{n}": {"type": "integer"} for n in range(1000)}, "minProperties": 1}
PATTERNED = {"type": "object", "patternProperties": {f"^p{n}_[a-z]+x{n}": {"enum": [n]} for n in range(1000)}}
DIVERGING = {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]}
AMBIGUOUS = r"[ -~]*([aeiou][ -~]{40}|[st][ -~]{50}|[nr][ -~]{60})"


def within(name, schema):
    return {"prompt": "a", "max_tokens": 8, "json_schema": {"properties": {name: schema}, "required": [name]}}


def grammar_workers(cluster):
    """Those that have been forked for a request, which are the grandchildren of the node or of its router."""
    found = []
    for process in cluster.processes()[0].children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] * all("grammar-workers" in it.cmdline() for it in (process, process.parent()))
    return found


def test_a_schema_that_doubles_and_one_of_a_thousand_optional_properties_are_served(tiny):
    reply = tiny.post({"prompt": "a", "json_schema": {"$defs": DOUBLING, "$ref": "#/$defs/d0"}, "max_tokens": 1})
    assert reply.json["choices"][0]["text"] == "7"
    assert tiny.post({"prompt": "a", "json_schema": OPTIONAL}).json["choices"][0]["text"].startswith('{"')


@pytest.mark.parametrize("schema", [PATTERNED, DIVERGING], ids=["patterns", "choices"])
def test_a_schema_that_is_too_costly_is_a_400_that_names_its_property(tiny, schema):
    error = tiny.post(within("dear", schema)).json["error"]
    assert error["message"].startswith('the property "dear') and "takes more than" in error["message"]


def test_a_tool_that_is_not_strict_is_served_without_what_is_too_costly(tiny):
    tool = {"type": "function", "function": {"name": "f", "parameters": within("dear", DIVERGING)["json_schema"]}}
    assert tiny.post({"messages": HI, "tools": [tool], "tool_choice": "required", "max_tokens": 4}).status == 200


def test_work_on_a_format_blocks_no_other_request_and_ends_when_its_client_leaves(start):
    cluster = start()
    links = [cluster.send("POST", "/v1/completions", within("dear", DIVERGING)) for _ in range(8)]
    wait_for(lambda: grammar_workers(cluster))
    assert cluster.post({"prompt": "a", "regex": "yes"}).json["choices"][0]["text"] == "yes"
    [link.close() for link in links]
    wait_for(lambda: not grammar_workers(cluster))
    wait_for(lambda: "cancelled after" in cluster.ask("logs"))


def test_a_mask_that_does_not_come_holds_up_no_other_stream_and_a_killed_worker_changes_nothing(start, tiny):
    cluster = start()
    request = {**probe(8, 1000), "regex": "(ab|cde){300}", "ignore_eos": False}
    stream = cluster.stream(request).read(5)
    (worker,) = wait_for(lambda: len(found := grammar_workers(cluster)) == 1 and found)
    worker.send_signal(SIGSTOP)
    assert cluster.answer(probe(40, 48)) == tiny.answer(probe(40, 48))
    wait_for(lambda: cluster.ask_json("requests")["requests"][0]["waits_for"].startswith("its format"))
    worker.send_signal(SIGKILL)
    assert stream.finish() == tiny.answer(request) and cluster.settle()[0]["restarts"] == 0


def test_choices_whose_masks_take_too_much_end_with_an_error_that_names_the_pattern(smol):
    error = smol.post({"prompt": "Once", "regex": AMBIGUOUS, "n": 256, "max_tokens": 200, "seed": 1}).json["error"]
    assert (error["code"], error["param"]) == ("format_too_costly", "regex") and AMBIGUOUS in error["message"]


def test_a_kill_never_makes_a_format_fail(start):
    cluster = start(SMOLLM2)
    request = {"prompt": "Once upon", "regex": r"(.{1,80}\n?){1,20}", "seed": 1, "max_tokens": 90, "ignore_eos": False}
    # Where it would stop by itself depends on the processor's kernels.
    request["min_tokens"] = 90
    quiet = cluster.answer(request)
    (rank,) = cluster.pids(0)
    stream = cluster.stream(request)
    # An event has several tokens if its client is slow.
    while sum(len(choice["token_ids"]) for event in stream.events for choice in event["choices"]) < 65:
        stream.read(1)
    cluster.signal(rank, SIGKILL)
    assert stream.finish() == quiet


NESTED = [[[]]] * 600_000


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/chat/completions", {"messages": [{**HI[0], "unknown": NESTED}]}, "1048576"),
        ("/v1/chat/completions", {"messages": [{**HI[0], "unknown": [0] * 300_000}]}, "262144 JSON values"),
        ("/v1/chat/completions", {"messages": HI, "chat_template_kwargs": {"a": [0] * 70_000}}, "65536 JSON values"),
        ("/v1/completions", {"prompt": "a", "json_schema": json.dumps({"enum": [0] * 70_000})}, "65536 JSON values"),
        ("/v1/completions", {**probe(4, 4000), "n": 16, "logprobs": 20, "ignore_eos": True}, "stream it"),
        ("/v1/completions", {**probe(4000, 0), "n": 16, "logprobs": 20, "echo": True}, "stream it"),
        (
            "/generate",
            {"text": ["a"] * 8, "sampling_params": [{"regex": it * 99_000} for it in "abcdefgh"]},
            "together",
        ),
        ("/detokenize", {"tokens": [5] * (2**22 + 1)}, "limit is 4194304"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_take_too_much_memory_is_refused_with_its_limit(tiny, path, body, cause):
    reply = tiny.call(path, body)
    assert reply.status in (400, 413) and cause in reply.json["error"]["message"]


def test_a_text_of_many_windows_has_the_tokens_of_its_parts(smol):
    def tokens(text):
        return smol.call("/tokenize", {"prompt": text}).json["tokens"]

    part = "In 1815, naïve crabs 🦀 paid 3.50 for\n\n    tea.\n"
    assert tokens(part * 12_000) == tokens(part) * 12_000


def test_anyone_may_ask_health_generate_and_the_model_runs_once_for_all(start):
    cluster = start(TINY)
    before = cluster.settle()[0]["steps"]
    assert {cluster.get("/health_generate").status for _ in range(40)} == {200}
    assert 0 < cluster.settle()[0]["steps"] - before < 40
