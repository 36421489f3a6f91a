"""Whatever comes from the prefix cache or the host tier has the bits that computing it would give."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from signal import SIGKILL

import pytest

from harness.cluster import SPLIT, TINY, wait_for
from harness.probes import probe

REQUEST = probe(600, 12)
EVICTOR = probe(1000, 2, 2)


@pytest.mark.parametrize("policy", ["write-through", "write-back"])
@pytest.mark.parametrize("groups", [[{"tp": 3}], [{"role": "prefill", "tp": 2}, {"role": "decode"}]], ids=str)
def test_a_recompute_a_device_hit_and_a_host_hit_give_the_same_bits(start, tiny, groups, policy):
    tiers = {"kv_tokens": 1024, "hicache_ratio": 4, "hicache_write_policy": policy}
    cluster = start(TINY, [{**group, **tiers} for group in groups])
    plain = tiny.answer(REQUEST)
    assert [cluster.answer_from_cache(REQUEST) for _ in range(2)] == [(plain, 0), (plain, 592)]
    cluster.answer(EVICTOR)
    assert all(group["host_cache"]["used_tokens"] >= 560 for group in cluster.settle())
    assert cluster.answer_from_cache(REQUEST) == (plain, 592)
    assert cluster.answer_from_cache({**REQUEST, "cache_salt": "another tenant"}) == (plain, 0)

    cluster.settle()
    cluster.flush_cache()
    wait_for(
        lambda: {(it["kv"]["cached_tokens"], it["host_cache"]["used_tokens"]) for it in cluster.groups()} == {(0, 0)}
    )
    assert cluster.answer_from_cache(REQUEST) == (plain, 0)


@pytest.mark.parametrize(("tier", "cached"), [({"hicache_size": "8 MiB"}, 592), ({}, 0)], ids=str)
def test_a_restarted_rank_comes_back_warm_if_it_has_a_host_tier(start, tiny, tier, cached):
    cluster = start(TINY, [{"tp": 2, "kv_tokens": 1024, **tier}])
    cluster.answer_from_cache(REQUEST)
    cluster.settle()
    cluster.signal(cluster.pids(0)[1], SIGKILL)
    wait_for(lambda: cluster.groups()[0]["restarts"])
    assert cluster.answer_from_cache(REQUEST) == (tiny.answer(REQUEST), cached)


def test_preempted_streams_resume_from_the_host_unchanged(start, tiny):
    cluster = start(TINY, [{"kv_tokens": 512, "hicache_ratio": 8}])
    request = {**probe(40, 400), "n": 6, "logprobs": 1, "ignore_eos": True}
    assert cluster.post(request).json["choices"] == tiny.post(request).json["choices"]
    assert cluster.settle()[0]["preemptions"] > 0


def test_requests_that_arrive_together_share_a_prefix(start, tiny):
    cluster = start()
    requests = [{**REQUEST, "prompt": REQUEST["prompt"] + [own] * 20} for own in range(8)]
    with ThreadPoolExecutor(8) as pool:
        answers, cached = zip(*pool.map(cluster.answer_from_cache, requests), strict=True)
    assert (list(answers), sorted(cached)) == ([tiny.answer(request) for request in requests], [0] + [592] * 7)


def test_a_second_turn_reuses_the_answer_that_decode_made(smol):
    messages = [{"role": "user", "content": "Tell me a long story about a ship with many compartments."}]
    first = smol.post({"messages": messages, "max_tokens": 48, "temperature": 0}).json
    messages += [first["choices"][0]["message"], {"role": "user", "content": "What was its name, and who built it?"}]
    request = {"messages": messages, "max_tokens": 4, "temperature": 0, "logprobs": True}
    second = smol.post(request).json
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] > first["usage"]["total_tokens"] - 17
    assert second["choices"] == smol.post({**request, "cache_salt": "afresh"}).json["choices"]


def test_the_cache_can_be_switched_off(start):
    cluster = start(TINY, [{**group, "prefix_cache": False} for group in SPLIT])
    assert [cluster.answer_from_cache(REQUEST)[1] for _ in range(2)] == [0, 0]


def test_a_host_tier_that_does_not_fit_fails_the_check_with_the_size_that_would(configure):
    done = configure(TINY, [{"kv_tokens": 1024, "hicache_size": "300 TB"}]).run("check")
    largest = re.search(r'hicache_size = "([^"]+)"', done.stderr)
    assert done.returncode == 1 and largest, done.stderr
    # Other processes' use of memory changes between the two checks.
    size, unit = re.fullmatch(r"([\d.]+) ?(\w+)", largest[1]).groups()
    plan = configure(TINY, [{"kv_tokens": 1024, "hicache_size": f"{float(size) / 2} {unit}"}]).run("check")
    assert plan.returncode == 0 and "host cache" in plan.stdout, plan.stderr


@pytest.mark.skipif(sys.platform != "linux" or not Path("/sys/devices/system/node/node0").exists(), reason="no NUMA")
def test_numa_node_binds_every_thread_and_the_memory_of_a_rank(start, configure):
    cluster = start(TINY, [{"numa_node": 0, "kv_tokens": 1024, "hicache_ratio": 2}])
    (pid,) = cluster.pids(0)
    cpus = {int(path.name[3:]) for path in Path("/sys/devices/system/node/node0").glob("cpu[0-9]*")}
    threads = Path(f"/proc/{pid}/task").iterdir()
    workers = [task for task in threads if (task / "comm").read_text().startswith(("compute", "host-tier"))]
    assert len(workers) >= 2 and all(os.sched_getaffinity(int(task.name)) <= cpus for task in workers)
    assert {line.split()[1] for task in workers for line in (task / "numa_maps").read_text().splitlines()} == {"bind:0"}
    assert "numa_node = 999, and those with CPUs are [0" in configure(TINY, [{"numa_node": 999}]).run("check").stderr
