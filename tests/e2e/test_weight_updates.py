"""What a trainer does: pause generation, and replace the weights in place."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP

import pytest

from harness import weights
from harness.cluster import TINY, read_reply, wait_for
from harness.gpu_checks import CARD, UNTUNED
from harness.probes import REFERENCES, probe

REQUEST, LONG = probe(100, 8), probe(20, 1200)


def update(cluster, path, **options):
    return cluster.call("/update_weights_from_disk", {"model_path": str(path), **options})


def waits_for(cluster):
    return [live["waits_for"] for live in cluster.ask_json("requests")["requests"]]


def test_new_weights_serve_in_the_same_processes_with_nothing_cached_of_the_old(start, tiny, tmp_path):
    tiers = {"kv_tokens": 4096, "hicache_ratio": 2, "disk_cache_dir": str(tmp_path / "cache")}
    cluster = start(TINY, [{"role": "prefill", "tp": 2, **tiers}, {"role": "decode", **tiers}])
    processes = cluster.processes()
    assert cluster.answer_from_cache(REQUEST) == (tiny.answer(REQUEST), 0)
    for step in (1, 2):
        path = weights.retrained(tmp_path / "checkpoint", step)
        expected = start(path).answer(REQUEST)
        assert update(cluster, path, weight_version=f"step-{step}").json["success"]
        assert [cluster.answer_from_cache(REQUEST) for _ in range(2)] == [(expected, 0), (expected, 96)]
        assert cluster.call("/generate", {"text": "a"}).json["meta_info"]["weight_version"] == f"step-{step}"
    assert cluster.processes() == processes and [group["restarts"] for group in cluster.settle()] == [0, 0]

    assert "another shape" in update(cluster, REFERENCES / "qwen3").json["message"]
    assert update(cluster, tmp_path).status == 400 and "as the file says" in cluster.ask("apply")
    cluster.restart(1, 0)
    cluster.ask("restart", "--rolling", "--yes")
    cluster.ask("scale", "decode-0", "2")
    assert [cluster.answer(REQUEST) for _ in range(4)] == [expected] * 4
    assert {group["model_version"] for group in cluster.groups()} == {"step-2"}


@pytest.mark.parametrize("tensor", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight"])
def test_weights_with_a_nan_are_refused_by_name_and_the_old_ones_go_on_serving(start, tiny, tmp_path, tensor):
    path, offset, length = weights.copy_of(TINY, tmp_path)[tensor]
    weights.overwrite(path, offset + length - 2, weights.as_bf16([float("nan")]))
    cluster = start(TINY, [{"tp": 2}])
    refusal = update(cluster, tmp_path).json
    assert not refusal["success"] and f"{tensor} has a value that is NaN" in refusal["message"]
    assert cluster.answer(REQUEST) == tiny.answer(REQUEST)


def test_an_update_waits_for_open_streams_holds_new_requests_and_survives_kills(start, tiny, tmp_path):
    cluster = start(TINY, [{"tp": 2}], supervision={"watchdog": "10min"})
    path = weights.retrained(tmp_path, 1)
    stream = cluster.stream(LONG).read(1)
    cluster.signal(frozen := cluster.pids(0)[1], SIGSTOP)
    with ThreadPoolExecutor() as pool:
        updating = pool.submit(update, cluster, path, weight_version="new")
        wait_for(lambda: cluster.status()["paused"])
        cluster.ask("requests")
        held = pool.submit(cluster.stream, REQUEST)
        wait_for(lambda: "generation to be continued" in waits_for(cluster))
        cluster.signal(frozen, SIGKILL)
        assert stream.finish() == tiny.answer(LONG) and updating.result().json["success"]
        assert held.result().finish() == start(path).answer(REQUEST)
        assert held.result().response.headers["x-model-version"] == "new"


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_a_pause_outlasts_its_router_and_streams_go_on_after_it(start, tiny, mode):
    cluster = start(TINY, supervision={"recovery_timeout": "1s", "watchdog": "10min"})
    stream = cluster.stream(LONG).read(1)
    cluster.signal(rank := cluster.pids(0)[0], SIGSTOP)
    assert cluster.call("/pause_generation", {"mode": mode}).json["status"] == "ok"
    cluster.signal(rank, SIGCONT)
    cluster.settle()
    wait_for(lambda: cluster.ask_json("requests")["requests"][0]["age_s"] > 2)
    assert cluster.call("/continue_generation", b"").status == 200 and stream.finish() == tiny.answer(LONG)

    stream = cluster.stream(LONG).read(1)
    cluster.signal(rank, SIGSTOP)
    cluster.call("/pause_generation", {})
    cluster.signal(rank, SIGCONT)
    assert list(stream)[-1]["error"]["code"] == "aborted"
    cluster.signal(cluster.status()["router"]["pid"], SIGKILL)
    wait_for(lambda: cluster.status()["router"]["restarts"] and cluster.status()["router"]["state"] == "ready")
    held = cluster.send("POST", "/v1/completions", REQUEST)
    wait_for(lambda: waits_for(cluster) == ["generation to be continued"])
    cluster.call("/continue_generation", {})
    assert read_reply(held).status == 200


def test_an_update_brings_back_a_group_whose_last_weights_are_gone(start, tiny, variant):
    cluster = start(TINY, [{"replicas": 2}], supervision={"max_restarts": 1})
    gone = weights.retrained(Path(variant()), 1)
    assert update(cluster, gone).json["success"]
    shutil.rmtree(gone)
    cluster.signal(cluster.pids(0)[0], SIGKILL)
    wait_for(lambda: cluster.groups()[0]["state"] == "out_of_service")
    assert update(cluster, TINY).json["success"] and cluster.answer(REQUEST) == tiny.answer(REQUEST)
    assert [group["state"] for group in cluster.groups()] == ["ready"] * 2


@pytest.mark.parametrize("pauses_first", [True, False])
def test_a_pause_and_an_update_can_each_end_the_streams_that_the_other_keeps(start, tiny, pauses_first):
    cluster = start(TINY, supervision={"watchdog": "10min"})
    cluster.signal(rank := cluster.pids(0)[0], SIGSTOP)
    stream = cluster.stream(LONG)
    with ThreadPoolExecutor() as pool:
        if pauses_first:
            cluster.call("/pause_generation", {"mode": "retract"})
        updating = pool.submit(update, cluster, TINY, abort_all_requests=pauses_first)
        if not pauses_first:
            wait_for(lambda: cluster.status()["paused"])
            pool.submit(cluster.call, "/pause_generation", {"mode": "abort"})
        assert list(stream)[-1]["error"]["code"] == "aborted"
        cluster.signal(rank, SIGCONT)
        assert updating.result().json["success"]
    assert cluster.status()["paused"] and cluster.get("/health_generate").status == 200
    cluster.call("/continue_generation", {})
    assert cluster.answer(REQUEST) == tiny.answer(REQUEST)


def test_a_rolling_restart_during_a_pause_ends_once_generation_is_continued(start):
    cluster = start(TINY)
    cluster.call("/pause_generation", {})
    held = cluster.send("POST", "/v1/completions", REQUEST)
    wait_for(lambda: waits_for(cluster))
    with ThreadPoolExecutor() as pool:
        restart = pool.submit(cluster.ask, "restart", "--rolling", "--yes")
        wait_for(lambda: any(node["state"] == "retiring" for node in cluster.status()["nodes"]))
        assert cluster.call("/continue_generation", {}).status == 200
        assert read_reply(held).status == 200 and "Generation is paused" in restart.result()
    assert "as the file says" in cluster.ask("apply")


def test_on_cards_the_held_weights_are_replaced_too(on_twin, tmp_path):
    request, path = probe(20, 3), weights.retrained(Path(tmp_path, "new"), 1)
    expected = on_twin(path, model=UNTUNED).start().answer(request)
    cluster = on_twin(TINY, [{**CARD, "hicache_ratio": 2}], model=UNTUNED).start()
    ranks = cluster.pids(0)
    assert cluster.answer_from_cache(request)[0] != expected and update(cluster, path).json["success"]
    assert cluster.answer_from_cache(request) == (expected, 0) and cluster.pids(0) == ranks
    cluster.restart(0, 0)
    assert cluster.answer(request) == expected
