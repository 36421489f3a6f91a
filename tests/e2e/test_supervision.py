"""Real processes are killed and frozen under streams, which must come out as they do in a quiet run."""

import os
import shutil
import subprocess
from signal import SIGABRT, SIGCONT, SIGKILL, SIGSTOP

import pytest

from harness.cluster import SMOLLM2, SPLIT, TINY, read_reply, wait_for
from harness.probes import REFERENCES, probe

SAMPLED = probe(40, 48, 1)
GREEDY = probe(40, 48, 2)
LENIENT = {"max_restarts": 100, "watchdog": "2s"}


def recover(cluster, group, restarts):
    wait_for(lambda: cluster.groups()[group]["restarts"] == restarts)
    return cluster.settle()[group]


@pytest.mark.parametrize("collectives", ["shared-memory", "network"])
@pytest.mark.parametrize("number", [SIGKILL, SIGSTOP], ids=lambda number: number.name)
def test_any_rank_can_die_inside_a_collective_and_is_restarted_alone(start, tiny, collectives, number):
    cluster = start(TINY, [{"tp": 3, "collectives": collectives}], supervision=LENIENT)
    for rank in range(3):
        before = cluster.pids(0)
        # With this rank stopped, its siblings are sure to be waiting for it in the step's first collective.
        cluster.signal(before[rank], SIGSTOP)
        streams = [cluster.stream(SAMPLED), cluster.stream(GREEDY)]
        cluster.signal(before[rank], number)
        assert [stream.finish() for stream in streams] == [tiny.answer(SAMPLED), tiny.answer(GREEDY)]
        group = recover(cluster, 0, rank + 1)
        assert [old != new for old, new in zip(before, cluster.pids(0), strict=True)] == [n == rank for n in range(3)]
        assert f"rank {rank} {'was killed' if number == SIGKILL else 'did not answer'}" in group["last_failure"]


def test_streams_of_the_real_model_pause_and_go_on_unchanged(start, smol):
    cluster = start(SMOLLM2, SPLIT)
    quiet = [smol.answer(SAMPLED), smol.answer(GREEDY)]
    decode = cluster.pids(1)[0]
    streams = [cluster.stream(SAMPLED), cluster.stream(GREEDY)]
    [stream.read(3) for stream in streams]
    cluster.signal(decode, SIGKILL)
    assert [stream.finish() for stream in streams] == quiet
    recover(cluster, 1, 1)


@pytest.mark.parametrize("group", [0, 1], ids=["prefill", "decode"])
@pytest.mark.parametrize("number", [SIGKILL, SIGSTOP], ids=lambda number: number.name)
def test_a_hand_off_that_loses_either_end_is_computed_again(start, tiny, group, number):
    cluster = start(TINY, SPLIT, supervision=LENIENT)
    request = probe(600, 16)
    (pid,) = cluster.pids(group)
    cluster.signal(pid, SIGSTOP)
    stream = cluster.stream(request)
    cluster.signal(pid, number)
    assert stream.finish() == tiny.answer(request)
    recover(cluster, group, 1)

    hand_offs = wait_for(lambda: cluster.get("/ready").status == 200 and cluster.settle())[1]["hand_offs"]
    wait_for(lambda: cluster.answer(request) and cluster.settle()[1]["hand_offs"] > hand_offs)


def test_decode_goes_on_while_prefill_is_frozen(start, tiny):
    cluster = start(TINY, SPLIT, supervision={"watchdog": "1h"})
    cluster.signal(cluster.pids(0)[0], SIGSTOP)
    stuck = cluster.stream(probe(600, 16))
    assert cluster.answer(probe(8, 200)) == tiny.answer(probe(8, 200))
    stuck.close()
    wait_for(lambda: cluster.groups()[1]["kv"]["used_tokens"] == 0)


@pytest.mark.parametrize("fault", ["kill", "freeze", "panic-scheduler", "panic-kv-manager"])
def test_a_drill_reports_identical_output(start, fault):
    cluster = start(TINY, [{"role": "prefill"}, {"role": "decode", "tp": 2}], supervision=LENIENT)
    before = cluster.pids(1)
    report = cluster.ask_json("drill", "--fault", fault, "--rank", "1")
    assert report["identical"] and report["probes"] > 0
    group = recover(cluster, 1, 1)
    assert ("panicked" in group["last_failure"]) == (cluster.pids(1) == before) == fault.startswith("panic")


def test_a_drills_probes_pass_through_the_prefill_group_of_a_model_with_a_state(start):
    cluster = start(REFERENCES / "deepseek_v4", [{"role": "prefill"}, {"role": "decode"}], supervision=LENIENT)
    assert cluster.ask_json("drill", "--group", "prefill-0", "--fault", "freeze")["identical"]


@pytest.mark.parametrize("number", [SIGKILL, SIGSTOP], ids=lambda number: number.name)
def test_a_new_connection_waits_for_a_dead_routers_successor(start, tiny, number):
    cluster = start(supervision=LENIENT)
    router = cluster.status()["router"]["pid"]
    ranks = cluster.pids(0)
    cluster.signal(router, SIGSTOP)
    link = cluster.send("POST", "/v1/completions", GREEDY)
    cluster.signal(router, number)
    assert read_reply(link).json["choices"] == tiny.post(GREEDY).json["choices"]
    assert (cluster.status()["router"]["restarts"], cluster.pids(0)) == (1, ranks)


def test_a_dead_router_ends_http_streams_and_the_sdk_resumes_its_own(start):
    cluster = start(SMOLLM2)
    arguments = ["chat", "--seed", "3", "--max-tokens", "64", "Tell me a long story"]
    quiet = cluster.run(*arguments).stdout
    router = cluster.status()["router"]["pid"]
    http = cluster.stream(probe(4, 8000)).read(1)
    with subprocess.Popen([cluster.program, *arguments], cwd=cluster.folder, env=cluster.env, stdout=-1) as chat:
        begun = chat.stdout.read(8)
        cluster.signal(router, SIGKILL)
        assert (begun + chat.stdout.read()).decode() == quiet
    with pytest.raises(Exception, match=r"IncompleteRead|ended with|reset"):
        http.finish()
    cluster.settle()


def test_health_fails_while_a_rank_is_frozen_with_work_and_status_still_answers(start):
    cluster = start(supervision={"watchdog": "6s"})
    cluster.signal(cluster.pids(0)[0], SIGSTOP)
    assert cluster.get("/health").status == 200
    stream = cluster.stream(GREEDY)
    wait_for(lambda: "no progress" in cluster.get("/health").json.get("reason", ""))
    assert (cluster.groups()[0]["state"], cluster.get("/ready").status) == ("stalled", 503)
    stream.finish()
    wait_for(lambda: cluster.get("/health").status == 200)


def test_a_busy_group_is_healthy_and_outlasts_the_watchdog(start):
    cluster = start(SMOLLM2, supervision={"watchdog": "2s"}, admission={"first_token_budget": "off"})
    streams = [cluster.stream(probe(8000, 1)) for _ in range(4)]
    # The first keep-alive comes after more than twice the watchdog's limit.
    assert streams[-1].response.readline() == b"\n"
    assert [cluster.get(path).status for path in ("/health", "/ready")] == [200, 200]
    [stream.close() for stream in streams]
    assert cluster.settle()[0]["restarts"] == 0


def test_a_group_that_cannot_come_back_goes_out_of_service_and_says_why(start, tiny, tmp_path):
    model = shutil.copytree(TINY, tmp_path / "model")
    cluster = start(model, SPLIT, supervision={"max_restarts": 2})
    (model / "model-00002-of-00003.safetensors").unlink()
    cluster.signal(cluster.pids(1)[0], SIGKILL)
    wait_for(lambda: cluster.groups()[1]["state"] == "out_of_service")
    assert "model-00002-of-00003.safetensors" in cluster.groups()[1]["last_failure"]
    assert cluster.answer(SAMPLED) == tiny.answer(SAMPLED)
    assert [cluster.get(path).status for path in ("/health", "/ready")] == [200, 200]

    cluster.signal(cluster.pids(0)[0], SIGKILL)
    wait_for(lambda: cluster.get("/health").status == 503)
    refusal = cluster.post(GREEDY)
    assert (refusal.status, refusal.json["error"]["code"]) == (503, "unavailable")
    assert int(refusal.headers["retry-after"]) > 1


def test_a_request_that_crashes_a_rank_again_when_it_runs_alone_is_poison(start):
    cluster = start(SMOLLM2, admission={"first_token_budget": "off"})
    link = cluster.send("POST", "/v1/completions", probe(8000, 1))
    for crashes in range(2):
        at_work = {"state": "ready", "restarts": crashes, "running": 1}
        wait_for(lambda at_work=at_work: at_work.items() <= cluster.groups()[0].items())
        cluster.signal(cluster.pids(0)[0], SIGABRT)
    reply = read_reply(link)
    assert (reply.status, reply.json["error"]["code"], reply.headers["x-should-retry"]) == (500, "poison", "false")
    assert cluster.post(probe(4, 1)).status == 200


def test_files_that_change_under_a_running_cluster_never_change_its_output(start, tiny, tmp_path):
    model = shutil.copytree(TINY, tmp_path / "model")
    cluster = start(model, SPLIT)
    request = {"prompt": "Once upon", "temperature": 0}
    (model / "tokenizer.json").write_text("{}")
    with (model / "model-00002-of-00003.safetensors").open("r+b") as weights:
        weights.seek(-5000, 2)
        weights.write(b"\x7f")
    cluster.signal(cluster.pids(1)[0], SIGKILL)
    cluster.signal(cluster.status()["router"]["pid"], SIGKILL)
    wait_for(lambda: "has changed since" in (cluster.groups()[1]["last_failure"] or ""))
    assert cluster.post(request).json["choices"] == tiny.post(request).json["choices"]
    (cluster.folder / "cluster.toml").write_text("[[group]]\nroel = 3")
    assert "was killed" in cluster.status()["router"]["last_failure"]


def test_one_event_that_kills_six_ranks_is_one_failure(start, tiny):
    cluster = start(TINY, [{"tp": 6}], supervision={"max_restarts": 2})
    ranks = cluster.pids(0)
    cluster.signal(cluster.process.pid, SIGSTOP)
    [cluster.signal(rank, SIGKILL) for rank in ranks]
    cluster.signal(cluster.process.pid, SIGCONT)
    wait_for(lambda: (group := cluster.groups()[0])["restarts"] and group["state"] in ("ready", "out_of_service"))
    assert cluster.answer(GREEDY) == tiny.answer(GREEDY) and "out of service" not in cluster.log()


def test_health_and_readiness_fail_while_the_node_supervisor_is_frozen(start):
    cluster = start(supervision={"watchdog": "2s"})
    cluster.signal(cluster.process.pid, SIGSTOP)
    wait_for(lambda: "node supervisor" in cluster.get("/health").json.get("reason", ""))
    assert [cluster.get(path).status for path in ("/ready", "/health_generate")] == [503, 503]
    cluster.signal(cluster.process.pid, SIGCONT)
    wait_for(lambda: cluster.get("/ready").status == 200 and cluster.post(GREEDY).status == 200)


def test_a_deleted_run_folder_is_put_back(start, tiny):
    cluster = start(TINY, SPLIT)
    request = {**probe(40, 8), "regex": "[a-z]+", "ignore_eos": False}
    (root,) = cluster.folder.glob("bulkhead-*")
    wait_for(lambda: shutil.rmtree(root, ignore_errors=True) or not root.exists())
    assert cluster.answer(request) == tiny.answer(request)
    cluster.restart(1, 0)
    assert cluster.answer(request) == tiny.answer(request) and cluster.settle()[0]["restarts"] == 0
    wait_for(lambda: shutil.rmtree(root, ignore_errors=True) or not root.exists())
    assert "has stopped" in cluster.ask("down") and cluster.process.wait() == 0


def test_a_rank_whose_checkpoint_was_touched_names_the_cure_and_it_works(start, tiny, variant):
    cluster = start(model := variant(), supervision={"max_restarts": 1})
    os.utime(f"{model}/model-00002-of-00003.safetensors", (0, 0))
    cluster.signal(cluster.pids(0)[0], SIGKILL)
    wait_for(lambda: cluster.groups()[0]["state"] == "out_of_service")
    assert all("clusterctl restart --rolling" in cluster.ask(command) for command in ("status", "diagnose"))
    assert "clusterctl status" in wait_for(lambda: cluster.get("/health").json.get("reason"))
    cluster.ask("restart", "--rolling", "--yes")
    assert cluster.answer(GREEDY) == tiny.answer(GREEDY)
