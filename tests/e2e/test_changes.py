"""Changing a cluster on one machine while it serves."""

import os
from concurrent.futures import ThreadPoolExecutor
from signal import SIGCONT, SIGINT, SIGKILL, SIGSTOP

import psutil
import pytest

from harness.cluster import TINY, fetch, wait_for
from harness.probes import metrics, probe
from harness.traffic import Traffic

POOL = {"kv_tokens": 4096}
PAIR = [{"role": "prefill", **POOL}, {"role": "decode", **POOL}]


def is_gone(processes):
    return all(not it.is_running() or it.status() == psutil.STATUS_ZOMBIE for it in processes)


def test_apply_adds_resizes_and_removes_groups_and_leaves_the_others_alone(start, cases):
    cluster = start(TINY, PAIR)
    assert "as the file says" in cluster.ask("apply")
    untouched = (cluster.pids(0), cluster.status()["router"]["pid"])
    with Traffic(cluster, cases):
        cluster.edit(
            group=[PAIR[0], {**PAIR[1], "name": "decode-0", "role": "both", "tp": 2}, {"name": "spare", **POOL}]
        )
        asked = cluster.run("apply")
        assert '~ group decode-0: role from "decode" to "both"\n' in asked.stdout and "+ group spare" in asked.stdout
        assert "nothing was changed" in asked.stderr and len(cluster.groups()) == 2
        cluster.ask("apply", "--yes")
        assert [(it["role"], len(it["ranks"])) for it in cluster.groups()] == [("prefill", 1), ("both", 2), ("both", 1)]
        spare = cluster.pids(2)
        cluster.ask("restart", "spare", "--yes")
        assert cluster.pids(2) != spare
        cluster.edit(group=PAIR)
        assert "- group spare" in cluster.ask("apply", "--yes")
    assert (cluster.pids(0), cluster.status()["router"]["pid"]) == untouched and len(cluster.processes()) == 4
    assert cluster.ask_json("diagnose")["verdict"] == "healthy"


def test_admission_changes_with_no_restart_and_the_flags_of_up_still_hold(configure):
    cluster = configure("not/there").start("--model", TINY)
    before = [process.pid for process in cluster.processes()]
    cluster.edit(admission={"max_queued_tokens": 50})
    assert cluster.ask("apply", "--yes").startswith("~ admission.max_queued_tokens from 4194304 to 50\nDone")
    assert "max_queued_tokens" in wait_for(lambda: cluster.post(probe(60, 1)).json.get("error"))["message"]
    assert cluster.post(probe(40, 1)).status == 200 and [process.pid for process in cluster.processes()] == before


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ({"router": {"http": "127.0.0.1:1"}}, "needs `down` and `up`"),
        ({"group": [{"kv_tokens": 1 << 30}]}, "too little memory"),
        ({"group": [{"tp": 9}]}, "8 query heads"),
        ({"group": [{"device": "cuda"}]}, "asks for CUDA"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_change_that_cannot_work_is_refused_before_anything_stops(start, tables, cause):
    cluster = start()
    before = cluster.pids(0)
    cluster.edit(**tables)
    assert cause in cluster.run("apply", "--yes").stderr and cluster.pids(0) == before


def test_a_change_that_fails_is_rolled_back(start, cases, variant):
    model = variant()
    cluster = start(model, PAIR)
    before = (cluster.pids(0), cluster.pids(1))
    with Traffic(cluster, cases):
        os.utime(f"{model}/model-00002-of-00003.safetensors", (0, 0))
        cluster.edit(group=[PAIR[0], {**PAIR[1], "tp": 2}], admission={"max_queued_requests": 99})
        done = cluster.run("apply", "--yes")
        assert "has changed since the cluster was launched" in done.stderr and "was rolled back" in done.stderr
    assert (cluster.pids(0), cluster.pids(1)) == before and len(cluster.settle()) == 2
    cluster.edit(group=PAIR, admission={})
    assert "as the file says" in cluster.ask("apply")


def test_an_upgrade_whose_router_cannot_start_is_rolled_back(configure, cases, tmp_path):
    cluster = configure(TINY, PAIR, env={"XDG_CACHE_HOME": str(tmp_path)}).start()
    (copy,) = cluster.folder.glob("bulkhead-*/default/model-*.tokenizer.json")
    copy.write_text("{")
    with Traffic(cluster, cases):
        done = cluster.run("restart", "--rolling", "--yes")
        assert "tokenizer.json" in done.stderr and "was rolled back" in done.stderr
    assert len(cluster.status()["nodes"]) == 1 and cluster.run("down").returncode == cluster.process.wait() == 0


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_rolling_restarts_replace_every_process_and_the_first_still_stands_for_all(configure, cases, upgrade, ending):
    cluster = configure(TINY, PAIR, env={"XDG_CACHE_HOME": str(upgrade.parent)}).start()
    cluster.program = upgrade
    with Traffic(cluster, cases):
        for _ in range(2):
            status = cluster.status()
            old = [psutil.Process(pid) for pid in (status["router"]["pid"], *cluster.pids(0), *cluster.pids(1))]
            cluster.ask("restart", "--rolling", "--yes")
            wait_for(lambda old=old: is_gone(old))
    (node,) = cluster.status()["nodes"]
    serving = psutil.Process(node["pid"])
    assert serving.exe().endswith(node["binary"]) and cluster.ask_json("diagnose")["verdict"] == "healthy"
    everything = [serving, *serving.children()]
    getattr(cluster.process, ending)()
    assert cluster.process.wait() == (0 if ending == "terminate" else -SIGKILL)
    wait_for(lambda: is_gone(everything))


@pytest.mark.parametrize("changed", [{"kernels": "portable-bf16"}, {"kernels": "portable", "kv_dtype": "fp8"}])
def test_across_fingerprints_a_stream_drains_and_the_old_router_finishes_it(configure, changed):
    tables = {"model": {"kernels": "portable"}, "supervision": {"drain_timeout": 0, "watchdog": "1h"}}
    cluster = configure(TINY, [POOL], **tables).start()
    request = probe(40, 400)
    before = cluster.answer(request)
    (rank,) = cluster.pids(0)
    stream = cluster.stream(request).read(1)
    cluster.signal(rank, SIGSTOP)
    cluster.edit(model={"path": TINY, **changed})
    with ThreadPoolExecutor() as pool:
        change = pool.submit(cluster.ask, "apply", "--yes")
        wait_for(lambda: [group["state"] for group in cluster.groups()] == ["draining", "ready"])
        assert cluster.answer(request).logprobs != before.logprobs and not change.done()
        cluster.signal(rank, SIGCONT)
        assert stream.finish() == before and "to the last stream" in change.result()
    assert cluster.status()["kernels"] == changed["kernels"]
    assert metrics(fetch(cluster.url("/metrics"))).get("bulkhead_fingerprint_crossings_total") == 0


def start_change(cluster, *arguments, until, stdin=None):
    command = [cluster.program, *arguments]
    change = psutil.Popen(command, cwd=cluster.folder, env=cluster.env, stdin=stdin, stdout=-1, stderr=-1, text=True)
    assert any(until in line for line in change.stdout)
    return change


def test_a_change_that_was_overtaken_at_its_question_undoes_nothing(start):
    cluster = start(TINY, PAIR)
    (keyboard, terminal) = os.openpty()
    slow = start_change(cluster, "restart", "decode-0", until="is restarted", stdin=terminal)
    cluster.edit(group=[*PAIR, POOL])
    cluster.ask("apply", "--yes")
    before = [cluster.pids(group) for group in range(3)]
    os.write(keyboard, b"y\n")
    assert "has changed meanwhile" in slow.communicate()[1] and [cluster.pids(it) for it in range(3)] == before
    os.close(keyboard), os.close(terminal)


@pytest.mark.parametrize("number", [SIGINT, SIGKILL], ids=lambda number: number.name)
@pytest.mark.parametrize("moment", ["Starting a new supervisor", "Starting decode-0"])
def test_after_a_change_is_cut_off_the_old_file_brings_back_the_old_cluster(configure, tmp_path, number, moment):
    (tmp_path / "keys").write_text("old\n")
    cluster = configure(TINY, PAIR, router={"api_key_file": str(tmp_path / "keys")}).start()
    (tmp_path / "keys").write_text("new\n")
    cluster.edit(supervision={"max_restarts": 9})
    change = start_change(cluster, "apply", "--yes", until=moment)
    change.send_signal(number)
    change.communicate()
    (tmp_path / "keys").write_text("old\n")
    cluster.edit(supervision={})
    cluster.ask("apply", "--yes")
    assert {cluster.post(probe(4, 1), {"authorization": "Bearer old"}).status for _ in range(20)} == {200}
    assert "as the file says" in cluster.ask("apply") and len(cluster.settle()) == 2
    assert cluster.run("down").returncode == cluster.process.wait() == 0


def test_apply_never_takes_a_missing_file_for_an_empty_one(start):
    cluster = start(TINY, PAIR)
    (cluster.folder / "cluster.toml").unlink()
    assert "cannot read cluster.toml" in cluster.run("apply", "--yes").stderr


def test_a_detached_cluster_outlives_its_launcher(configure, cases):
    cluster = configure()
    try:
        assert "Ready in" in cluster.ask("up", "--detach")
        cluster.port = int(cluster.status()["router"]["http"].rpartition(":")[2])
        assert cluster.answer(cases[0][0]) == cases[0][1]
        assert "running already" in cluster.run("up", "--detach").stderr
    finally:
        assert "has stopped" in cluster.ask("down")
    assert "8 query heads" in configure(groups=[{"tp": 9}]).run("up", "--detach").stderr
