"""Refusals, cancellations and clients that misbehave. A frozen rank holds a queue still, so that nothing is timed."""

import contextlib
import json
import os
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from signal import SIGCONT, SIGSTOP

import openai
import pytest

from harness.cluster import BOTH, SMOLLM2, SPLIT, TINY, fetch, read_reply, wait_for
from harness.probes import metrics, probe, probes

PATIENT = {"watchdog": "1h"}


def remarks(cluster):
    """All that it has printed, but for each request's line."""
    return "".join(line for line in cluster.log().splitlines(True) if '"outcome":' not in line).strip().splitlines()


def refusal(cluster, request):
    reply = cluster.post({**request, "stream": True})
    assert reply.status == 503 and int(reply.headers["retry-after"]) >= 1
    return reply.json["error"]


@pytest.mark.parametrize("groups", [BOTH, SPLIT], ids=["both", "split"])
@pytest.mark.parametrize("cap", [{"max_queued_requests": 3}, {"max_queued_tokens": 350}], ids=str)
def test_the_caps_refuse_at_the_door_and_what_was_admitted_is_served(start, tiny, groups, cap):
    cluster = start(TINY, groups, admission=cap, supervision=PATIENT)
    request = probe(100, 4)
    cluster.signal(cluster.pids(0)[0], SIGSTOP)
    streams = [cluster.stream(request) for _ in range(3)]
    message = refusal(cluster, request)["message"]
    assert next(iter(cap)) in message and "3 requests with 300 prompt tokens" in message
    cluster.signal(cluster.pids(0)[0], SIGCONT)
    assert [stream.finish() for stream in streams] == [tiny.answer(request)] * 3


def predicted_wait_s(cluster):
    return max(wait for name, wait in metrics(fetch(cluster.url("/metrics"))).items() if "predicted_wait" in name)


@pytest.mark.parametrize("groups", [BOTH, SPLIT], ids=["both", "split"])
def test_a_few_long_prompts_fill_the_budget_long_before_the_cap(start, groups):
    cluster = start(SMOLLM2, groups, admission={"first_token_budget": "24h"}, supervision=PATIENT)
    cluster.signal(cluster.pids(0)[0], SIGSTOP)
    streams = [cluster.stream(probe(2000, 4, seed)) for seed in range(8)]
    # The budget is set by the group's own prediction, so that the machine's speed does not matter.
    queued_s = wait_for(lambda: predicted_wait_s(cluster))
    cluster.edit(admission={"first_token_budget": f"{round(1000 * queued_s)}ms"})
    cluster.ask("apply", "--yes")
    with pytest.raises(RuntimeError, match=r"503.*admission\.first_token_budget.*prompt tokens are queued"):
        while len(streams) < 200:
            streams.append(cluster.stream(probe(2000, 4, len(streams))))


def test_the_openai_clients_timeout_and_the_request_field_are_deadlines(smol):
    request = {"prompt": [7] * 8000, "max_tokens": 1}
    assert "deadline" in refusal(smol, {**request, "first_token_timeout": 0.001})["message"]
    # The client states its timeout, and does not act on it.
    patient = openai.DefaultHttpxClient(event_hooks={"request": [lambda request: request.extensions.pop("timeout")]})
    client = openai.OpenAI(
        base_url=smol.url("/v1"), api_key="unused", max_retries=0, timeout=0.001, http_client=patient
    )
    with pytest.raises(openai.InternalServerError, match="deadline"):
        client.completions.create(model=SMOLLM2, **request)


def test_a_deadline_counts_from_the_requests_arrival(tiny):
    body = json.dumps({**probe(8, 1), "first_token_timeout": 0.5}).encode()
    link = tiny.send("POST", "/v1/completions", None, {"content-length": str(len(body)), "expect": "100-continue"})
    assert link.sock.recv(100).startswith(b"HTTP/1.1 100")
    # The request has arrived, so however slow the machine is, its deadline has passed after this.
    time.sleep(0.5)
    link.send(body)
    reply = read_reply(link)
    assert (reply.status, reply.json["error"]["code"]) == (503, "deadline")


def test_a_request_that_can_never_fit_is_refused_and_one_that_just_fits_is_served(start):
    cluster = start(TINY, [{"kv_tokens": 128}])
    reply = cluster.post(probe(100, 29))
    assert reply.status == 400 and "group.kv_tokens" in reply.json["error"]["message"]
    assert len(cluster.answer(probe(100, 28)).token_ids) == 28


@pytest.mark.parametrize("streamed", [True, False], ids=["streamed", "whole"])
def test_a_disconnect_in_any_state_frees_everything_without_a_word(smol, streamed):
    def send(length):
        request = {**probe(length, 8192 - length), "ignore_eos": True, "stream": streamed}
        request["cache_salt"] = os.urandom(8).hex()
        links.callback(smol.send("POST", "/v1/completions", request).close)

    before = smol.settle()
    log = remarks(smol)
    with contextlib.ExitStack() as links:
        send(20)
        wait_for(lambda: smol.groups()[1]["hand_offs"] > before[1]["hand_offs"])
        send(8000), send(8000)
        wait_for(lambda: [(group["running"], group["queued"]) for group in smol.groups()] == [(1, 1), (2, 1)])
    after = smol.settle()
    assert after[1]["hand_offs"] == before[1]["hand_offs"] + 1
    assert after[1]["steps"] - before[1]["steps"] < 8000
    assert remarks(smol) == log


@pytest.mark.parametrize("groups", [BOTH, [{"role": "prefill", "tp": 2}, {"role": "decode"}]], ids=["both", "split"])
def test_2000_cancellations_leak_nothing_and_change_no_other_stream(start, tiny, groups):
    cluster = start(TINY, [{**group, "kv_tokens": 16384} for group in groups], admission={"first_token_budget": "off"})
    quiet = [tiny.answer(request) for request in probes()]

    def cancel(seed):
        rng = random.Random(seed)
        request = {**probe(rng.randrange(1, 300), 1000, seed), "ignore_eos": True, "stream": rng.random() < 0.7}
        link = cluster.send("POST", "/v1/completions", request)
        time.sleep(0.3 * rng.random() ** 3)
        link.close()

    with ThreadPoolExecutor(24) as pool:
        storm = [pool.submit(cancel, seed) for seed in range(2000)]
        rounds = 0
        while not rounds or not storm[-1].done():
            assert [cluster.answer(request) for request in probes()] == quiet
            rounds += 1
        [connection.result() for connection in storm]
    assert [(group["restarts"], group["failed_hand_offs"]) for group in cluster.settle()] == [(0, 0)] * len(groups)
    # On a slow machine, clients that leave a queue are rightly taken for a sign of overload.
    assert len([line for line in remarks(cluster) if "giving up" not in line]) == 4


def test_a_client_that_stops_reading_is_paused_and_then_dropped(start):
    cluster = start(router={"slow_client_timeout": "2s"})
    request = {**probe(8, 4000), "n": 32, "logprobs": 20, "ignore_eos": True, "stream": True}
    link = cluster.send("POST", "/v1/completions", request)
    wait_for(lambda: cluster.groups()[0]["running"])
    assert cluster.settle()[0]["steps"] < 4000
    link.close()


def test_a_slow_sender_is_cut_off(start):
    cluster = start(router={"slow_client_timeout": "500ms"})
    assert read_reply(cluster.send("POST", "/v1/completions", b"{", {"content-length": "100"})).status == 408
    with socket.create_connection(("127.0.0.1", cluster.port), timeout=60) as half_a_header:
        half_a_header.sendall(b"POST /v1/comp")
        assert not half_a_header.recv(1000).startswith(b"HTTP/1.1 200")


def test_past_the_limit_on_connections_requests_are_refused_and_probes_still_answer(start):
    cluster = start(router={"max_connections": 4})

    def kept_connection():
        # The server may still count a connection that has just closed, so only a reply shows that this one has a place.
        connection = HTTPConnection("127.0.0.1", cluster.port)
        connection.request("GET", "/v1/models")
        reply = connection.getresponse()
        reply.read()
        return connection if reply.status == 200 else connection.close()

    idle = [wait_for(kept_connection) for _ in range(4)]
    assert "router.max_connections" in refusal(cluster, probe(4, 1))["message"]
    assert cluster.get("/health").status == 200
    [connection.close() for connection in idle]
    wait_for(lambda: cluster.post(probe(4, 1)).status == 200)


def test_a_chat_with_no_limit_starts_in_a_small_decode_group_and_is_not_cut_short_by_it(start, tiny):
    cluster = start(TINY, [{"role": "prefill", "kv_tokens": 1024}, {"role": "decode", "kv_tokens": 256}])
    request = {"messages": [{"role": "user", "content": "Tell me all that you know."}], "ignore_eos": True, "seed": 1}
    reply = cluster.post(request).json
    whole = tiny.post({**request, "max_tokens": reply["usage"]["completion_tokens"]}).json
    assert (reply["usage"]["total_tokens"], reply["choices"]) == (1024, whole["choices"])
    assert cluster.settle()[1]["kv"]["cached_tokens"] > 0


def test_a_batch_that_is_more_than_the_caps_and_the_budget_is_served_whole(start, tiny):
    cluster = start(admission={"max_queued_requests": 2, "first_token_budget": "50ms"})
    request = {"prompt": [probe(300, 0, seed)["prompt"] for seed in range(12)], "max_tokens": 2, "temperature": 0}
    reply = wait_for(lambda: (reply := cluster.post(request)).status == 200 and reply)
    assert reply.json["choices"] == tiny.post(request).json["choices"]


def test_a_batch_leaves_places_in_the_queue_for_others(start):
    cluster = start(admission={"max_queued_requests": 8}, supervision=PATIENT)
    cluster.signal(cluster.pids(0)[0], SIGSTOP)
    streams = [cluster.stream({**probe(10, 1), "n": choices}) for choices in (12, 1, 1, 1)]
    cluster.signal(cluster.pids(0)[0], SIGCONT)
    assert [len(stream.finish().token_ids) for stream in streams] == [12, 1, 1, 1]
