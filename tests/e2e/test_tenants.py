"""Tenants: their keys, their quotas and their usage."""

import json
import subprocess
from signal import SIGKILL, SIGSTOP

import pytest

import bulkhead
from harness.cluster import SPLIT, TINY, fetch, free_port, wait_for
from harness.probes import metrics, probe

KEYS = {"red": "red-key-1\nred-key-2\n", "blue": "\ufeffblue-key\r\n"}
RED, ALSO_RED, BLUE = ({"authorization": f"Bearer {key}"} for key in ("red-key-1", "red-key-2", "blue-key"))
ENDLESS = {"max_tokens": 4000, "prompt": [5]}


@pytest.fixture
def shared(configure):
    def shared(red={}, blue={}, groups=({},), **tables):  # noqa: B006
        tenants = [{"name": name, "key_file": name, **rules} for name, rules in (("red", red), ("blue", blue))]
        cluster = configure(TINY, list(groups), tenant=tenants, **tables)
        [(cluster.folder / name).write_text(keys) for name, keys in KEYS.items()]
        return cluster

    return shared


def usage(cluster, *flags):
    counts = ("requests", "prompt_tokens", "cached_tokens", "output_tokens")
    return {it["name"]: [it[count] for count in counts] for it in cluster.ask_json("usage", *flags)["tenants"]}


def test_a_tenants_keys_share_a_cache_and_a_bill_which_outlasts_kills_and_the_cluster(shared):
    cluster = shared(groups=SPLIT, telemetry={"recorder_size": "1MB"}).start()
    request = probe(100, 10)
    assert cluster.post(request).status == 401
    assert [cluster.answer_from_cache(request, key)[1] for key in (RED, ALSO_RED, BLUE)] == [0, 96, 0]
    assert cluster.post({**request, "n": 3, "ignore_eos": True, "cache_salt": "n"}, BLUE).status == 200
    assert usage(cluster) == {"red": [2, 200, 96, 20], "blue": [2, 200, 0, 40]}
    assert metrics(fetch(cluster.url("/metrics")))['bulkhead_tenant_prompt_tokens_total{tenant="blue"}'] == 200

    stream = cluster.stream(probe(50, 2000), RED).read(5)
    cluster.signal(cluster.pids(1)[0], SIGKILL)
    stream.finish()
    cluster.ask("restart", "--rolling", "--yes")
    cluster.answer(probe(7, 3), BLUE)
    cluster.ask("chat", "--max-tokens", "1", "hi")
    cluster.ask("down")
    totals = usage(cluster)
    assert (totals["red"], totals["blue"], totals["clusterctl"][0]) == ([3, 250, 96, 2020], [3, 207, 0, 43], 1)
    assert usage(cluster, "--since", "1h") == totals and usage(cluster, "--until", "2001-01-01")["red"] == [0] * 4
    assert "OUTPUT TOKENS" in cluster.ask("usage")


def test_a_stream_that_the_sdk_resumes_after_its_router_is_killed_counts_once(shared):
    cluster = shared().start()
    with bulkhead.Client(f"127.0.0.1:{cluster.grpc_port}", api_key="red-key-1", retries=50) as client:
        stream = client.stream(list(range(2, 202)), max_tokens=3000, ignore_eos=True)
        tokens = [token.id for token in next(stream).tokens]
        cluster.signal(rank := cluster.pids(0)[0], SIGSTOP)
        while len(tokens) < (counted := usage(cluster)["red"])[3]:
            while len(tokens) < counted[3]:
                tokens += [token.id for token in next(stream).tokens]
        assert counted[:2] == [1, 200]
        cluster.signal(cluster.status()["router"]["pid"], SIGKILL)
        cluster.signal(rank, SIGKILL)
        assert len(tokens) + len(stream.collect()[0].tokens) == 3000
        requests, prompt_tokens, _, output_tokens = usage(cluster)["red"]
        assert (requests, prompt_tokens) == (1, 200) and 0 < output_tokens <= 3000

        # With no receipt, what a client says that it has is only more of a prompt.
        client.generate([2, 3], resume_token_ids=tokens, max_tokens=len(tokens) + 1, ignore_eos=True)
        assert usage(cluster)["red"][:2] == [2, 202 + len(tokens)]


def test_quotas_refuse_only_their_own_tenant_outlast_a_router_and_change_with_no_restart(shared):
    cluster = shared(red={"tokens_per_minute": 600}, blue={"max_running_requests": 1, "max_priority": 2}).start()
    first = cluster.post({**probe(300, 290), "ignore_eos": True}, RED)
    assert (
        first.headers["x-ratelimit-limit-tokens"] == "600" and int(first.headers["x-ratelimit-remaining-tokens"]) < 300
    )
    cluster.signal(cluster.status()["router"]["pid"], SIGKILL)
    wait_for(lambda: cluster.status()["router"]["restarts"] and cluster.status()["router"]["state"] == "ready")
    refused = cluster.post(probe(500, 90), ALSO_RED)
    assert (refused.status, refused.json["error"]["code"]) == (429, "rate_limit_exceeded")
    assert 1 <= int(refused.headers["retry-after"]) <= 60 and refused.headers["x-ratelimit-reset-tokens"].endswith("s")
    for too_large in (probe(601, 1), probe(1, 600), probe(1, 200) | {"n": 3}):
        assert cluster.post(too_large, RED).headers["x-should-retry"] == "false"
    question = {"model": "any", "max_tokens": 1, "messages": [{"role": "user", "content": "hello, " * 70}]}
    assert cluster.call("/v1/messages", question, RED).json["error"]["type"] == "rate_limit_error"

    assert [cluster.post({**probe(9, 2), "priority": it}, BLUE).status for it in (2, 3)] == [200, 400]
    admin = {"authorization": f"Bearer {next(cluster.folder.glob('*/default/admin.key')).read_text().strip()}"}
    cluster.call("/pause_generation", {"mode": "retract"}, admin)
    held = cluster.send("POST", "/v1/completions", probe(9, 2), BLUE)
    (live,) = wait_for(lambda: cluster.ask_json("requests")["requests"])
    second = cluster.post(probe(9, 2), BLUE)
    assert (live["tenant"], second.status, second.headers["x-ratelimit-remaining-requests"]) == ("blue", 429, "0")
    assert cluster.call("/continue_generation", {}, BLUE).status == 401
    cluster.call("/continue_generation", {}, admin)
    assert held.getresponse().status == 200

    processes = cluster.processes()
    cluster.edit(tenant=[{"name": "red", "key_file": "red", "tokens_per_minute": 1_000_000}])
    assert "~ tenant red: tokens_per_minute from 600 to 1000000\n- tenant blue" in cluster.ask("apply", "--yes")
    assert [cluster.post(probe(500, 9), key).status for key in (RED, BLUE)] == [200, 401]
    (cluster.folder / "red").write_text("# suspended\n")
    cluster.ask("apply", "--yes")
    assert [cluster.post(probe(9, 1), key).status for key in (RED, {})] == [401, 401]
    assert cluster.processes() == processes


def test_output_with_no_stated_end_is_a_debt_that_must_be_waited_off(shared):
    cluster = shared(red={"tokens_per_minute": 60}, model={"max_context": 600}).start()
    assert cluster.post(probe(10, -1) | {"ignore_eos": True}, RED).json["usage"]["total_tokens"] == 600
    assert 300 < int(cluster.post(probe(1, 1), RED).headers["retry-after"]) <= 542


def test_a_quota_holds_across_routers_whose_usage_adds_up(shared, configure):
    nodes = [{"name": name, "address": f"127.0.0.1:{free_port()}", "router": True} for name in "ab"]
    operator = shared(red={"tokens_per_minute": 600}, blue={"max_running_requests": 1}, node=nodes)
    operator.ask("systemd")
    bundle = str(operator.folder / "systemd/default.bundle.json")
    a, b = routers = [configure(), configure()]
    [router.launch("--bundle", bundle, "--node", name) for router, name in zip(routers, "ab", strict=True)]
    wait_for(lambda: all("Ready in" in router.log() for router in routers))
    a.port, b.port = (int(node["router"]["http"].rpartition(":")[2]) for node in operator.status()["nodes"])

    def remaining(router):
        return int(router.post({"prompt": []}, RED).headers["x-ratelimit-remaining-tokens"])

    a.answer(probe(280, 10), RED)
    wait_for(lambda: remaining(b) < 600)
    b.answer(probe(280, 10), RED)
    wait_for(lambda: remaining(a) < 300)
    assert [router.post(probe(580, 10), RED).status for router in routers] == [429, 429]
    assert usage(operator)["red"] == [2, 560, 0, 20]

    # One client that waits for each answer is never over its one request.
    assert {router.post(probe(5, 150) | {"ignore_eos": True}, BLUE).status for router in routers * 8} == {200}


def test_everything_names_the_tenant_and_nothing_shows_its_key(shared):
    cluster = shared(red={"tokens_per_minute": 100}).start()
    command = [cluster.program, "logs", "--follow", "--json", "--tenant", "red"]
    with subprocess.Popen(command, cwd=cluster.folder, env=cluster.env, stdout=subprocess.PIPE, text=True) as follower:
        cluster.answer(probe(30, 5), {**RED, "x-request-id": "first"})
        assert json.loads(follower.stdout.readline())["request"] == "first"
        cluster.answer(probe(30, 5), BLUE)
        assert cluster.post(probe(200, 5), RED).status == 429
        assert json.loads(follower.stdout.readline())["outcome"] == "request_over_quota"

        line = wait_for(lambda: next((it for it in cluster.log().splitlines() if '"request":"first"' in it), None))
        expected = {"tenant": "red", "outcome": "ok", "model": TINY, "prompt_tokens": 30, "output_tokens": 5}
        assert json.loads(line).items() >= expected.items()
        scraped = fetch(cluster.url("/metrics"))
        counts = [
            metrics(scraped)[f'bulkhead_tenant_{name}_total{{tenant="red"}}']
            for name in ("generation_tokens", "over_quota_requests")
        ]
        assert counts == [5, 1]
        wait_for(lambda: cluster.ask_json("diagnose")["tenants"].get("red", {}).get("over_quota") == 1)
        shown = [scraped, cluster.log(), cluster.ask("logs"), cluster.ask("diagnose"), cluster.ask("status", "--json")]
        assert "request first of red: ok" in shown[2] and "red: 30 tokens in" in shown[3]
        cluster.ask("down")
        assert (follower.stdout.read(), follower.wait()) == ("", 0)
    stored = [path.read_text() for path in cluster.folder.glob("bulkhead/**/*.jsonl")]
    assert len(stored) > 3 and not any("-key" in text for text in shown + stored)


def test_a_key_file_that_is_wrong_is_named_with_its_line(shared):
    cluster = shared()
    line = (cluster.folder / "cluster.toml").read_text().splitlines().index('key_file = "blue"') + 1
    (cluster.folder / "blue").write_text("red-key-2\n")
    assert f"line {line}: the key_file of tenant blue has a key that tenant red has too" in cluster.run("check").stderr
    (cluster.folder / "blue").unlink()
    assert f"line {line}: the key_file of tenant blue: cannot read" in cluster.run("up").stderr
