"""Starting and stopping: mistakes end in one message, and nothing is ever left running."""

import json
import os
import random
import re
import shutil
import socket
import time
from pathlib import Path
from signal import SIGINT, SIGKILL, SIGSTOP, SIGTERM

import psutil
import pytest

from harness.cluster import SMOLLM2, SPLIT, TINY, wait_for
from harness.probes import probe

SHARD = "model-00002-of-00003.safetensors"
WIDE = [{"role": "prefill", "tp": 2}, {"role": "decode", "tp": 2}]


def survivors(cluster):
    """Every child has the cluster's folder among its arguments. A zombie has no arguments."""
    arguments = (" ".join(process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"]))
    return [line for line in arguments if str(cluster.folder) in line]


def assert_fails(cluster, *causes):
    done = cluster.run("up")
    assert done.returncode == 1 and re.fullmatch(r"error: .*\n(  .*\n)*", done.stderr), done.stderr
    assert all(cause in done.stderr for cause in causes), done.stderr
    assert not survivors(cluster)


def edit_config(**keys):
    def edit(model):
        (model / "config.json").write_text(json.dumps({**json.loads((model / "config.json").read_text()), **keys}))

    return edit


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda model: shutil.rmtree(model), "there is no folder"),
        (lambda model: (model / SHARD).unlink(), SHARD),
        (lambda model: os.truncate(model / SHARD, 100_000), "cut off"),
        (lambda model: (model / SHARD).write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda model: (model / "tokenizer.json").write_text("{"), "tokenizer.json"),
        (lambda model: (model / "chat_template.jinja").write_text("{% for"), "chat template"),
        (edit_config(model_type="t5"), '"t5"'),
        (edit_config(attention_bias=True), "attention_bias"),
        (edit_config(num_hidden_layers=4), "model.layers.3"),
        (edit_config(num_hidden_layers=2), "model.layers.2"),
        (edit_config(intermediate_size=512), "config.json implies"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_checkpoint_is_named(configure, tmp_path, damage, cause):
    damage(shutil.copytree(TINY, tmp_path / "model"))
    cluster = configure(tmp_path / "model", SPLIT)
    assert_fails(cluster, cause)
    assert cause in cluster.run("check").stderr


def test_a_bad_setting_is_named(configure):
    assert_fails(configure(groups=[{"rolle": "both"}]), "line 7", "`group.role`")
    assert_fails(configure(groups=[{"tp": 9}]), "8 query heads")
    assert_fails(configure(groups=[{"kv_tokens": 1 << 30}]), "too little memory", "the most kv_tokens")
    assert_fails(configure(model={"max_context": 5000}), "at most 4096")


def test_a_port_or_a_name_in_use_is_named(configure, tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_fails(configure(router={"grpc": f"127.0.0.1:{taken.getsockname()[1]}"}), "in use", "router.grpc")
    assert "running already" in tiny.run("up").stderr


def test_the_commands_work_on_a_running_cluster(configure):
    cluster = configure("not/there", SPLIT)
    assert "no cluster" in cluster.run("status").stderr
    assert "KV cache" in cluster.run("check", "--model", TINY).stdout
    cluster.start("--model", TINY)
    assert f"curl -N http://127.0.0.1:{cluster.port}/v1/chat/completions" in cluster.log()
    rows = [line.split()[:3] for line in cluster.run("status").stdout.splitlines()[-2:]]
    assert rows == [["prefill-0", "prefill", "ready"], ["decode-0", "decode", "ready"]]
    assert cluster.run("down").returncode == cluster.process.wait() == 0
    assert not survivors(cluster)


def test_chat_keeps_the_conversation(smol):
    done = smol.run("chat", "--temperature", "0", "--max-tokens", "24", stdin="My name is Zed.\nWhat is my name?\n")
    assert "Zed" in done.stdout.strip().splitlines()[-1]


@pytest.mark.parametrize("number", [SIGTERM, SIGINT], ids=lambda number: number.name)
def test_a_drain_finishes_admitted_requests_and_refuses_new_ones(start, tiny, number):
    cluster = start(supervision={"watchdog": "1h", "drain_timeout": "1h"})
    request = probe(40, 48)
    (rank,) = cluster.pids(0)
    cluster.signal(rank, SIGSTOP)
    stream = cluster.stream(request)
    cluster.process.send_signal(number)
    wait_for(lambda: cluster.get("/ready").status == 503)
    assert cluster.post(request).json["error"]["code"] == "draining"
    psutil.Process(rank).resume()
    assert stream.finish() == tiny.answer(request)
    assert cluster.process.wait() == 0 and not survivors(cluster)


def test_a_drain_finishes_the_choices_that_are_still_waiting(start):
    cluster = start(admission={"max_queued_requests": 1}, supervision={"watchdog": "1h", "drain_timeout": "1h"})
    (rank,) = cluster.pids(0)
    cluster.signal(rank, SIGSTOP)
    stream = cluster.stream({**probe(40, 2), "n": 4})
    cluster.process.terminate()
    wait_for(lambda: cluster.get("/ready").status == 503)
    psutil.Process(rank).resume()
    assert len(stream.finish().token_ids) == 4 * 2
    assert cluster.process.wait() == 0


def test_a_drain_is_bounded_even_if_every_child_is_frozen(start):
    cluster = start(TINY, WIDE, supervision={"watchdog": "1h", "drain_timeout": "500ms"})
    [child.suspend() for child in cluster.processes()[1:]]
    cluster.process.terminate()
    assert cluster.process.wait() == 0 and not survivors(cluster)


def test_a_request_that_outlasts_the_drain_ends_with_an_error_and_not_as_a_whole_stream(start):
    cluster = start(SMOLLM2, supervision={"drain_timeout": "200ms"})
    stream = cluster.stream(probe(4, 8000)).read(1)
    cluster.process.terminate()
    assert list(stream)[-1]["error"]["code"] == "shut_down" and not stream.is_done


def test_nothing_outlives_a_node_supervisor_that_is_killed(start):
    segments = set(Path("/dev/shm").iterdir())
    cluster = start(TINY, WIDE)
    cluster.signal(cluster.pids(0)[1], SIGSTOP)
    assert len(survivors(cluster)) == 5
    cluster.process.send_signal(SIGKILL)
    wait_for(lambda: not survivors(cluster))
    assert set(Path("/dev/shm").iterdir()) <= segments
    cluster.process.wait()
    assert cluster.start().post(probe(40, 1)).status == 200


def test_a_signal_at_any_moment_from_launch_on_leaves_nothing(configure):
    rng = random.Random(1)
    for _ in range(20):
        cluster = configure(TINY, WIDE)
        process = cluster.launch()
        time.sleep(0.3 * rng.random() ** 3)
        process.terminate()
        assert process.wait() in (0, -SIGTERM), cluster.log()
        wait_for(lambda cluster=cluster: not survivors(cluster))


def test_ranks_restart_from_the_running_image_after_its_file_is_gone(configure, tmp_path):
    cluster = configure()
    program = cluster.program
    cluster.program = Path(shutil.copy(cluster.program, tmp_path))
    cluster.start().program.unlink()
    cluster.program = program
    assert cluster.ask_json("drill")["identical"]


def test_serving_outlives_whoever_read_the_launchers_output(configure, tiny):
    cluster = configure(TINY, SPLIT)
    request = probe(40, 48)
    cluster.process = psutil.Popen([cluster.program, "up"], cwd=cluster.folder, env=cluster.env, stdout=-1, stderr=-1)
    (cluster.folder / "log").write_bytes(cluster.process.stdout.readline())
    cluster.process.stdout.close(), cluster.process.stderr.close()
    cluster.port = int(cluster.status()["router"]["http"].rpartition(":")[2])
    assert cluster.ask_json("drill")["identical"]
    assert cluster.answer(request) == tiny.answer(request)
