"""Each cause is staged on a real cluster, which recovers, and must then be named."""

import json
import os
import socket
import subprocess
import time
from signal import SIGCONT, SIGKILL, SIGSTOP

import pytest

from harness.cluster import SMOLLM2, SPLIT, TINY, fetch, wait_for
from harness.probes import metrics, probe, probes

QUICK = {"watchdog": "1s"}


def diagnosis(cluster, verdict):
    """A router's events take a moment to reach the node."""
    cluster.settle()
    found = wait_for(lambda: (found := cluster.ask_json("diagnose"))["verdict"] != "healthy" and found)
    assert found["verdict"] == verdict, found
    assert [it["name"] for it in found["hypotheses"] if it["standing"] == "cause"] == [verdict] * (verdict != "unknown")
    assert all(it["evidence_for"] or it["evidence_against"] for it in found["hypotheses"]) and found["what_to_change"]
    return found


def standing(found, name):
    return next(it["standing"] for it in found["hypotheses"] if it["name"] == name)


def burst(cluster):
    streams = []
    with pytest.raises(RuntimeError, match="503"):
        while len(streams) < 200:
            streams.append(cluster.stream(probe(1000, 2, len(streams))))
    [stream.close() for stream in streams]


def crowd_the_pool(cluster):
    assert cluster.post({**probe(40, 400), "n": 6, "ignore_eos": True}).status == 200


def kill_a_rank(cluster, number=SIGKILL):
    cluster.signal(cluster.pids(-1)[0], number)
    cluster.answer(probe(100, 4))
    wait_for(lambda: cluster.groups()[-1]["restarts"])
    cluster.settle()


def test_a_busy_cluster_is_healthy_while_it_runs_and_after_it_has_stopped(start):
    cluster = start(TINY, SPLIT)
    streams = [cluster.stream(request) for request in probes(200) * 6]
    assert cluster.ask_json("diagnose")["verdict"] == "healthy"
    streams.pop().close()
    [stream.finish() for stream in streams]
    assert cluster.post({"prompt": []}).status == 400
    cluster.run("down")
    found = cluster.ask_json("diagnose")
    assert (found["verdict"], found["first_event"]) == ("healthy", None) and "not running" in found["summary"]


def test_a_burst_of_new_prompts_is_queue_saturation_which_more_host_cache_would_not_help(start):
    cluster = start(SMOLLM2, SPLIT, admission={"first_token_budget": "10s"})
    burst(cluster)
    found = diagnosis(cluster, "queue_saturation")
    assert "first_token_budget" in found["first_event"]["message"]
    assert any(line.startswith("More host cache") for line in found["would_not_help"])


def test_clients_that_give_up_with_admission_off_are_queue_saturation(start):
    cluster = start(SMOLLM2, admission={"first_token_budget": "off"})
    streams = [cluster.stream(probe(8000, 1, seed)) for seed in range(5)]
    wait_for(lambda: min(it["age_s"] for it in cluster.ask_json("requests")["requests"]) > 1.5)
    [stream.close() for stream in streams]
    assert "first_token_budget" in " ".join(diagnosis(cluster, "queue_saturation")["what_to_change"])


def test_a_pool_that_preempts_is_exhausted(start):
    cluster = start(TINY, [{"name": "small", "kv_tokens": 512}])
    crowd_the_pool(cluster)
    assert "kv_tokens of small" in diagnosis(cluster, "kv_pool_exhausted")["what_to_change"][0]


def test_kv_that_vanishes_on_its_way_is_a_stalled_transfer(start, tiny):
    cluster = start(TINY, SPLIT, supervision=QUICK)
    (door,) = cluster.folder.glob("bulkhead-*/default/1-0.sock")
    door.rename(door.with_suffix(".real"))
    with socket.socket(socket.AF_UNIX) as black_hole:
        black_hole.bind(str(door))
        black_hole.listen()
        assert cluster.answer(probe(100, 4)) == tiny.answer(probe(100, 4))
    assert standing(diagnosis(cluster, "transfer_stalled"), "rank_crashed") == "ruled_out"


def test_a_killed_rank_is_named_also_once_the_node_is_dead_and_its_last_write_torn(start):
    cluster = start(TINY, SPLIT)
    kill_a_rank(cluster)
    assert diagnosis(cluster, "rank_crashed")["first_event"]["group"] == "decode-0"
    (events,) = cluster.folder.glob("bulkhead/default/events-*")
    wait_for(lambda: "serves again" in events.read_text())
    cluster.process.kill(), cluster.process.wait()
    os.truncate(events, events.stat().st_size - 20)
    found = cluster.ask_json("diagnose", "--since", "1h")
    assert found["verdict"] == "rank_crashed" and "no shutdown" in found["cascade"][-1]["message"]

    cluster.start()
    found = cluster.ask_json("diagnose")
    assert (found["verdict"], found["earlier_incidents"][0]["points_to"]) == ("healthy", "rank_crashed")
    assert "Verdict: rank_crashed" in cluster.run("diagnose", "--since", "1h").stdout


def test_a_frozen_rank_is_a_hung_step_and_not_the_hand_off_that_it_held_up(start):
    cluster = start(TINY, SPLIT, supervision=QUICK)
    kill_a_rank(cluster, SIGSTOP)
    assert standing(diagnosis(cluster, "step_hung"), "rank_crashed") == "ruled_out"


def test_a_rank_that_thaws_by_itself_is_still_the_cause_of_the_refusals_that_came_before_any_alarm(start):
    cluster = start(supervision={"watchdog": "1h"}, admission={"max_queued_requests": 2})
    cluster.signal(cluster.pids(0)[0], SIGSTOP)
    streams = [cluster.stream(probe(length, 4)) for length in (10, 2000)]
    assert cluster.post(probe(10, 4)).status == 503
    wait_for(lambda: cluster.ask_json("requests")["requests"][0]["waits_for"] == "a step that is overdue")
    cluster.signal(cluster.pids(0)[0], SIGCONT)
    [stream.finish() for stream in streams]
    assert standing(diagnosis(cluster, "step_hung"), "queue_saturation") == "came_later"


@pytest.mark.parametrize("order", [1, -1], ids=["pool first", "kill first"])
def test_an_incident_with_two_causes_is_put_down_to_the_earlier(start, order):
    cluster = start(TINY, [{"kv_tokens": 512}])
    causes = [(crowd_the_pool, "kv_pool_exhausted"), (kill_a_rank, "rank_crashed")][::order]
    causes[0][0](cluster)
    # A fault is taken to come before anything that began up to a second earlier.
    time.sleep(1.1)
    causes[1][0](cluster)
    assert standing(diagnosis(cluster, causes[0][1]), causes[1][1]) == "came_later"


def test_a_dead_router_fits_no_hypothesis_and_the_nodes_metrics_outlive_it(start):
    cluster = start(supervision={"watchdog": "1h"})
    status = cluster.status()
    cluster.signal(status["router"]["pid"], SIGSTOP)
    assert metrics(fetch(f"http://{status['node_metrics']}/metrics"))['bulkhead_restarts_total{service="router"}'] == 0
    cluster.signal(status["router"]["pid"], SIGKILL)
    assert "the router was killed" in diagnosis(cluster, "unknown")["first_event"]["message"]


def test_a_dead_routers_requests_are_on_record_and_an_earlier_drill_is_not_blamed(start):
    cluster = start(supervision={"watchdog": "1h"})
    cluster.ask("drill")
    cluster.settle()
    cluster.signal(rank := cluster.pids(0)[0], SIGSTOP)
    stream = cluster.stream({**probe(10, 4), "rid": "orphan"})
    cluster.signal(cluster.status()["router"]["pid"], SIGKILL)
    wait_for(lambda: "lost its router" in cluster.run("logs", "--request", "orphan").stdout)
    cluster.signal(rank, SIGCONT), stream.close()
    found = diagnosis(cluster, "unknown")
    assert "the router was killed" in found["first_event"]["message"] and "drill" not in str(found["what_to_change"])


def test_requests_says_what_each_waits_for(start):
    cluster = start(SMOLLM2, SPLIT, supervision={"watchdog": "1h"}, admission={"first_token_budget": "off"})
    cluster.signal(cluster.pids(0)[0], SIGSTOP)
    streams = [cluster.stream(request) for request in (probe(8000, 2), probe(7000, 2), probe(8, 8000))]
    streams[2].read(1)
    live = cluster.ask_json("requests")["requests"]
    assert [it["id"] for it in live] == [stream.response.getheader("x-request-id") for stream in streams]
    assert [(it["group"], it["stage"], it["prompt_tokens"]) for it in live] == [
        ("prefill-0", "prefill", 8000),
        ("prefill-0", "queue", 7000),
        ("decode-0", "decode", 8),
    ]
    assert live[1]["waits_for"].startswith("1 requests ahead") and live[1]["id"] in cluster.run("requests").stdout


@pytest.mark.parametrize("record_prompts", [False, True])
def test_logs_are_merged_in_order_and_have_prompts_only_if_asked_to(start, record_prompts):
    cluster = start(telemetry={"record_prompts": record_prompts})
    cluster.signal(cluster.pids(0)[0], SIGSTOP)
    stream = cluster.stream({"prompt": "a secret\n\x1b[2J", "max_tokens": 2})
    cluster.signal(cluster.pids(0)[0], SIGKILL)
    stream.finish()
    assert cluster.post({"prompt": "a", "a secret": 1}, {"x-request-id": "mine-1"}).headers["x-request-id"] == "mine-1"
    cluster.run("down")

    lines = [json.loads(line) for line in cluster.run("logs", "--json").stdout.splitlines()]
    assert [line["time"] for line in lines] == sorted(line["time"] for line in lines)
    assert {line["source"] for line in lines} == {"node", "router"}
    own = cluster.run("logs", "--request", stream.events[0]["id"]).stdout.splitlines()
    assert len(own) == 2 + record_prompts and "placed again" in own[-2] and "ok after" in own[-1]
    assert "unsupported_parameter" in cluster.run("logs", "--request", "mine-1").stdout
    stored = "".join(path.read_text() for path in cluster.folder.glob("bulkhead/default/**/*") if path.is_file())
    assert ("secret" in stored) == record_prompts and "\x1b" not in cluster.run("logs").stdout


def test_a_full_disk_stops_nothing_and_recording_resumes_when_there_is_room(configure, tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "none", tmp_path], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        with pytest.raises(OSError, match="No space"):
            (tmp_path / "filler").write_bytes(bytes(1 << 20))
        cluster = configure(telemetry={"recorder_dir": str(tmp_path)}).start()
        kill_a_rank(cluster)
        diagnosis(cluster, "rank_crashed")
        assert metrics(fetch(cluster.url("/metrics")))["bulkhead_recorder_dropped_records_total"] > 0
        assert cluster.log().count("flight recorder cannot write") == 1
        (tmp_path / "filler").unlink()
        wait_for(lambda: cluster.answer(probe(4, 1)) and any(it.stat().st_size for it in tmp_path.glob("*/requests-*")))
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_log_pipe_that_nobody_reads_stalls_no_actor(configure, tiny):
    cluster = configure(supervision={"max_restarts": 100})
    (reading, writing) = os.pipe()
    os.set_blocking(writing, False)
    with pytest.raises(BlockingIOError):
        while True:
            os.write(writing, b"x")
    os.set_blocking(writing, True)
    command = [cluster.program, "up"]
    cluster.process = subprocess.Popen(command, cwd=cluster.folder, env=cluster.env, stdout=writing, stderr=writing)
    (cluster.folder / "log").touch()
    wait_for(lambda: " ready " in cluster.run("status").stdout)
    cluster.port = int(cluster.status()["router"]["http"].split(":")[1])
    kill_a_rank(cluster)
    assert cluster.answer(probe(20, 4)) == tiny.answer(probe(20, 4))
    diagnosis(cluster, "rank_crashed")
    assert cluster.run("down").returncode == 0
    os.close(reading), os.close(writing)
