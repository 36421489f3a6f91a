"""Replicas: by command, by the load, and as workers that join and leave."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from signal import SIGKILL, SIGTERM
from threading import Event

from harness.cluster import TINY, fetch, free_port, wait_for
from harness.probes import probe
from harness.traffic import Traffic

POOL = {"kv_tokens": 4096}


def names(cluster, state="ready"):
    return [group["name"] for group in cluster.groups() if group["state"] == state]


def test_scale_adds_and_removes_replicas_under_traffic(start, cases):
    cluster = start(TINY, [{"role": "prefill", **POOL}, {"name": "d", "role": "decode", "replicas": 2, **POOL}])
    assert names(cluster) == ["prefill-0", "d", "d.1"]
    kept = cluster.pids(1)
    with Traffic(cluster, cases) as traffic:
        cluster.ask("scale", "d", "3")
        cluster.ask("scale", "prefill-0", "--replicas", "2")
        assert names(cluster) == ["prefill-0", "prefill-0.1", "d", "d.1", "d.2"]
        cluster.signal(cluster.pids(4)[0], SIGKILL)
        traffic.flows()
        cluster.ask("scale", "d", "1")
        assert names(cluster) == ["prefill-0", "prefill-0.1", "d"] and cluster.pids(2) == kept
        assert "+ group d.1\n- group prefill-0.1" in cluster.ask("apply", "--yes")
    assert "there is prefill-0, d" in cluster.run("scale", "e", "2").stderr
    assert "from 1 to 256 replicas" in cluster.run("scale", "d", "0").stderr


def test_replicas_follow_the_load_and_a_change_of_file_or_binary_keeps_them(start, tiny):
    group = {"name": "g", "role": "auto", "max_replicas": 3, "max_running_requests": 1, **POOL}
    scaling = {"target_wait": "10ms", "up_after": "500ms", "down_after": "1h"}
    cluster = start(TINY, [group], scaling=scaling, admission={"first_token_budget": "1h"})
    assert [it["role"] for it in cluster.groups()] == ["decode", "prefill"]
    request, is_over = probe(40, 300), Event()
    expected = tiny.answer(request)

    def load():
        while not is_over.is_set():
            assert cluster.answer(request) == expected

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(load) for _ in range(8)]
        wait_for(lambda: len(names(cluster)) == 3 or any(client.done() for client in clients), 0.2)
        is_over.set()
    [client.result() for client in clients]
    wait_for(lambda: "as the file says" in cluster.run("apply").stdout)
    cluster.ask("restart", "--rolling", "--yes")
    assert [it["role"] for it in cluster.groups()] == ["decode", "prefill", "decode"]
    cluster.edit(scaling=scaling | {"down_after": "1s"})
    cluster.ask("apply", "--yes")
    wait_for(lambda: len(cluster.groups()) == 2, 0.2)
    assert (
        sorted(it["role"] for it in cluster.groups()) == ["decode", "prefill"] and cluster.answer(request) == expected
    )


def test_workers_join_and_leave_and_follow_a_changed_bundle(configure, cases, tmp_path):
    node = [{"name": "head", "address": f"127.0.0.1:{free_port()}"}]
    ports = {"http": f"127.0.0.1:{free_port()}"}
    group = {"name": "w", "workers": True, **POOL}
    operator = configure(TINY, [group], node=node, router=ports, supervision={"recovery_timeout": "5s"})
    operator.port = int(ports["http"].rpartition(":")[2])
    bundle, head = tmp_path / "bundle.json", configure()

    def write_bundle():
        operator.ask("systemd")
        shutil.move(operator.folder / "systemd/default.bundle.json", bundle)

    def worker(name):
        pod = configure()
        pod.launch("--bundle", str(bundle), "--worker", "w", "--node", name, "--address", f"127.0.0.1:{free_port()}")
        return pod

    def start_head():
        head.launch("--bundle", str(bundle), "--follow")
        wait_for(lambda: "Ready in" in head.log())

    def nodes():
        return sorted(group["node"] for group in operator.groups() if group["state"] == "ready")

    write_bundle()
    first = worker("first")
    start_head()
    wait_for(lambda: nodes() == ["first"] and operator.get("/ready").status == 200)
    with Traffic(operator, cases) as traffic:
        second, third = worker("second"), worker("third")
        wait_for(lambda: nodes() == ["first", "second", "third"])
        assert fetch(f"http://{operator.status()['nodes'][-1]['node_metrics']}/ready") == ""
        assert "kubectl scale" in operator.run("scale", "w", "2").stderr
        first.process.send_signal(SIGTERM)
        assert first.process.wait() == 0 and [it["node"] for it in operator.groups()].count("first") == 0
        traffic.flows()
        third.process.kill()
        wait_for(lambda: [it["name"] for it in operator.status()["nodes"]] == ["head", "second"], 0.2)

        operator.edit(group=[group | {"tp": 2}], telemetry={"record_prompts": True})
        write_bundle()
        wait_for(
            lambda: len(operator.status()["nodes"]) == 2 and [len(it["ranks"]) for it in operator.groups()] == [2], 0.2
        )
        wait_for(lambda: "as the file says" in operator.run("apply").stdout, 0.2)

    ranks = operator.pids(0)
    head.process.kill()
    head.process.wait()
    wait_for(
        lambda: json.loads(second.ask("status", "--json"))["nodes"][0]["state"] == "unreachable" or len(nodes()) == 1
    )
    start_head()
    assert operator.answer(cases[0][0]) == cases[0][1] and operator.pids(0) == ranks
    second.process.send_signal(SIGTERM)
    assert second.process.wait() == 0 and operator.groups() == []
