"""On cards, a rank's weights outlive it."""

import os
from pathlib import Path
from signal import SIGKILL

import psutil
import pytest

from harness.cluster import wait_for
from harness.gpu_checks import CARD, UNTUNED
from harness.marks import usually
from harness.pictures import about, as_file, draw
from harness.probes import REFERENCES, probe

REQUEST = probe(20, 6)
MODELS = {
    "drafter and tower": (
        "qwen3_5",
        {"speculation": "draft", "draft_path": str(REFERENCES / "qwen3_5"), "draft_tokens": 2},
    ),
    "packed": ("gpt_oss", {}),
    "computed": ("deepseek_v3", {}),
    "tables": ("deepseek_v41", {}),
}


def kill(cluster, rank=0):
    """Returns whether the next rank has mapped its weights."""
    before, victim = cluster.log().count("mapped the weights"), cluster.pids(0)[rank]
    cluster.signal(victim, SIGKILL)
    wait_for(lambda: victim not in cluster.pids(0) and cluster.groups()[0]["state"] == "ready")
    return cluster.log().count("mapped the weights") > before


@pytest.mark.parametrize("model", usually(MODELS, "tables"))
def test_a_restarted_rank_maps_them_and_gives_the_same_bits(on_twin, tmp_path, model):
    family, settings = MODELS[model]
    cluster = on_twin(REFERENCES / family, [{**CARD, "device": "cuda:0,1"}], model=UNTUNED | settings).start()
    request = {**about([as_file(draw(64, 64))]), "max_tokens": 6, "seed": 1, "logprobs": True} if settings else REQUEST
    before = cluster.answer(request)
    (tmp_path / "saw-shareable-memory").unlink()
    for rank in (0, 1, 0):
        assert kill(cluster, rank) and cluster.answer(request) == before
    assert not (tmp_path / "saw-shareable-memory").exists()


@pytest.mark.parametrize("fault", ["memory-cannot-be-shared", "imports-fail"])
def test_where_the_driver_refuses_they_are_loaded_again(on_twin, fault):
    cluster = on_twin(model=UNTUNED, faults=[fault]).start()
    before = cluster.answer(REQUEST)
    assert not kill(cluster) and cluster.answer(REQUEST) == before


def test_they_are_freed_with_their_group(on_twin):
    cluster = on_twin(model=UNTUNED).start()
    rank = psutil.Process(cluster.pids(0)[0])
    (mapped,) = [it for it in rank.memory_maps(grouped=False) if "twin-card" in it.path]
    assert mapped.perms == "r--s"

    def sockets(pid):
        names = {os.path.realpath(fd).rpartition("/")[2] for fd in Path(f"/proc/{pid}/fd").iterdir()}
        return {name for name in names if name.startswith("socket:")}

    holder = sockets(rank.pid) & sockets(cluster.process.pid)
    assert len(holder) == 2
    cluster.edit(group=[{**CARD, "max_running_requests": 7}])
    cluster.ask("apply", "--yes")
    wait_for(lambda: not holder & sockets(cluster.process.pid))


def test_a_card_that_has_failed_takes_its_group_out_and_is_named(on_twin, tmp_path):
    groups = [{**CARD, "device": "cuda:1"}, {**CARD, "device": "cuda:0"}]
    cluster = on_twin(groups=groups, model=UNTUNED, supervision={"watchdog": "2min", "max_restarts": 2}).start()
    before = cluster.answer(REQUEST)
    (tmp_path / "ecc-error-on-1").touch()

    def is_out():
        assert cluster.answer({**REQUEST, "cache_salt": os.urandom(4).hex()}) == before
        return cluster.groups()[0]["state"] == "out_of_service"

    wait_for(is_out)
    cause = cluster.groups()[0]["last_failure"]
    assert "cuda:1" in cause and "CUDA_ERROR_ECC_UNCORRECTABLE" in cause
    assert "mapped the weights" not in cluster.log()


def test_so_does_one_that_fails_while_it_only_sends_a_hand_off(on_twin, tmp_path):
    groups = [{**CARD, "role": "prefill", "device": "cuda:1", "hand_off": "host"}, {**CARD, "role": "decode"}]
    cluster = on_twin(groups=groups, model=UNTUNED).start()
    before = cluster.answer(REQUEST)
    (tmp_path / "ecc-error-in-copies-on-1").touch()
    assert cluster.answer(REQUEST) == before
    wait_for(lambda: cluster.groups()[0]["restarts"])
    assert "on cuda:1" in cluster.settle()[0]["last_failure"] and "mapped the weights" not in cluster.log()
