"""What can be counted of the CUDA kernels without a card: by the real NVRTC, and in the twin's trace of launches."""

import json
import os
import re
import subprocess
from itertools import pairwise
from typing import NamedTuple

import pytest

from harness import twin
from harness.cluster import TARGET
from harness.gpu_checks import CARD, UNTUNED
from harness.marks import usually
from harness.probes import FAMILIES, REFERENCES, probe

LAYERS = 4
SMALL = {"model_type": "qwen3", "num_hidden_layers": LAYERS, "hidden_size": 64, "intermediate_size": 64}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "vocab_size": 300}
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


class Launch(NamedTuple):
    kernel: str
    blocks: int
    is_dependent: int
    bytes_read: int
    # Of the latest product's output.
    product_bytes_read: int
    bytes_to_peers: int


def steps_of(pid, folder):
    """Each begins after the launch that lays it out."""
    steps = (folder / f"trace-{pid}.txt").read_text().split("lay_out_step")[1:]
    return [[Launch(name, *map(int, rest)) for name, *rest in map(str.split, it.splitlines()[1:])] for it in steps]


def last_step(cluster, folder, request):
    cluster.answer(request)
    cluster.settle()
    return steps_of(cluster.pids(0)[-1], folder)[-1]


@pytest.fixture
def trace(on_twin, tmp_path):
    """Serves a model of this shape, and gives a function that lists the launches of a request's last step."""

    def trace(shape, group=CARD, **settings):
        (tmp_path / "config.json").write_text(json.dumps(SMALL | shape))
        model = {"weights": "random", **settings.pop("model", UNTUNED)}
        cluster = on_twin(tmp_path, [group], model=model, **settings).start()
        (tmp_path / "trace").touch()

        return lambda request: last_step(cluster, tmp_path, request)

    return trace


@pytest.mark.parametrize(
    ("architecture", "shared_kib", "heads_and_encodings"),
    [
        (90, 227, "128 bf16 fp8"),
        (120, 99, "64 576 fp4 nvfp4"),
        pytest.param(80, 163, "128 bf16 uint4", marks=pytest.mark.exhaustive),
        pytest.param(80, 163, "64 256 512 576", marks=pytest.mark.exhaustive),
        pytest.param(90, 227, "64 96 256 512 576", marks=pytest.mark.exhaustive),
        pytest.param(120, 99, "128 256 512", marks=pytest.mark.exhaustive),
    ],
)
def test_nvrtc_compiles_every_variant_with_no_spill_and_no_serialised_wgmma(
    built, architecture, shared_kib, heads_and_encodings
):
    command = [TARGET / "debug/examples/compile", str(architecture), str(shared_kib), *heads_and_encodings.split()]
    env = {**os.environ, "LD_LIBRARY_PATH": str(twin.WHEELS / "lib")}
    report = subprocess.run(command, env=env, check=True, capture_output=True, text=True).stdout
    assert not re.search("warning|serializ|Performance", report)
    units = report.split("# ")[1:]
    assert len(units) > 30 and any("BY_WARPGROUP=1" in unit for unit in units) == (architecture == 90)
    for unit in units:
        assert set(re.findall(r"(\d+) bytes spill", unit)) == {"0"}, unit
        # Only the maths library's slow paths have a stack.
        most_stack = 0 if unit.startswith(("Linear", "Attention")) else 32
        assert max(map(int, re.findall(r"(\d+) bytes stack frame", unit))) <= most_stack, unit
        dynamic = re.search(r"(\d+) bytes of dynamic", unit)[1]
        declared = re.findall(r"(\d+) bytes smem", unit)
        assert int(dynamic) + max(map(int, declared), default=0) <= shared_kib << 10, unit


@pytest.mark.parametrize(("shape", "most"), [({}, 8), (EXPERTS, 11)], ids=["dense", "experts"])
def test_a_layer_takes_few_launches_and_each_is_a_dependent_one(trace, shape, most):
    launches = trace(shape, {**CARD, "max_chunk_tokens": 24}, model={})(probe(5, 3))
    starts = [index for index, launch in enumerate(launches) if launch.kernel == "attend"]
    assert [end - start for start, end in pairwise(starts)] == [most] * (LAYERS - 1)
    assert all(launch.is_dependent for launch in launches[starts[0] : starts[-1]])


@pytest.mark.parametrize("family", usually(FAMILIES, "deepseek_v41"))
def test_the_cost_that_check_prints_is_what_a_step_does(on_twin, tmp_path, family):
    cluster = on_twin(REFERENCES / family, [{**CARD, "device": "cuda:0,1", "expert_parallel": False}], model=UNTUNED)
    printed = re.search(r" 1 at once: (\d+) launches, (\d+) collectives, (\S+) kB", cluster.run("check").stdout)
    cluster.start()
    (tmp_path / "trace").touch()
    step = last_step(cluster, tmp_path, {"prompt": [5, 6], "max_tokens": 2, "temperature": 1, "ignore_eos": True})
    gathers = [launch.bytes_read for launch in step if launch.kernel == "all_gather"]
    assert printed.groups() == (str(1 + len(step) - len(gathers)), str(len(gathers)), f"{sum(gathers) / 1e3:.1f}")


@pytest.mark.parametrize(
    ("layout", "collectives"),
    [
        ("data_parallel_attention", "shared-memory"),
        pytest.param("data_parallel_attention", "network", marks=pytest.mark.exhaustive),
        pytest.param("expert_parallel", "shared-memory", marks=pytest.mark.exhaustive),
        pytest.param("expert_parallel", "network", marks=pytest.mark.exhaustive),
    ],
)
def test_so_is_the_cost_of_64_streams_with_whole_experts(on_twin, tmp_path, layout, collectives):
    shape = SMALL | EXPERTS | {"num_experts": 8, "num_hidden_layers": 2, "num_key_value_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps(shape))
    group = {**CARD, "device": "cuda:0,1", "data_parallel_attention": False, layout: True, "collectives": collectives}
    group |= {"max_running_requests": 64, "kv_tokens": 8192}
    cluster = on_twin(tmp_path, [group], model={"weights": "random", **UNTUNED})
    figures = r" 64 at once: (\d+) launches, (\d+) collectives, (\S+) kB"
    launches, collectives, kilobytes = re.search(
        rf"(?s){layout} \(both-0\).*?{figures}", cluster.run("check").stdout
    ).groups()
    cluster.start()
    (tmp_path / "trace").touch()
    prompts = [[token] for token in range(2, 66)]
    assert (
        cluster.post({"prompt": prompts, "max_tokens": 12, "temperature": 1, "seed": 1, "ignore_eos": True}).status
        == 200
    )
    cluster.settle()
    samples = 64 // 2
    full = [step for pid in cluster.pids(0) for step in steps_of(pid, tmp_path)]
    full = [step for step in full if any(it.kernel == "finish_samples" and it.blocks == samples for it in step)]
    by_nccl = [launch for launch in full[-1] if launch.kernel.startswith("all_")]
    meetings = [launch for launch in full[-1] if launch.kernel == "meet_peers"]
    assert (int(launches), int(collectives)) == (1 + len(full[-1]) - len(by_nccl), len(by_nccl) + len(meetings))
    # What one of two ranks sends, the other receives. The routing is only about even.
    sent = [sum(it.bytes_read if it.kernel.startswith("all_") else it.bytes_to_peers for it in step) for step in full]
    assert sum(sent) / len(sent) / 64e3 == pytest.approx(float(kilobytes), rel=0.15, abs=0.05)


def test_v4_selects_with_several_blocks_and_takes_few_launches(on_twin, tmp_path):
    cluster = on_twin(REFERENCES / "deepseek_v4", model=UNTUNED).start()
    (tmp_path / "trace").touch()
    step = last_step(cluster, tmp_path, probe(5, 2))
    assert {launch.blocks > 1 for launch in step if launch.kernel == "select_best"} == {True}
    starts = [index for index, launch in enumerate(step) if launch.kernel == "gate_streams"][::2]
    assert max(end - start for start, end in pairwise(starts[:-1])) == 16


def test_one_stream_fills_a_large_card_and_reads_its_logits_at_most_three_times(trace):
    vocabulary = 128256
    shape = {"vocab_size": vocabulary, "hidden_size": 32, "tie_word_embeddings": True}
    launches_of = trace(shape, {**CARD, "max_chunk_tokens": 16}, env={"TWIN_MULTIPROCESSORS": "132"})
    filters = {"top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1, "logprobs": 5}
    for sampling, reads in [({"temperature": 0}, 1), ({"temperature": 1}, 2), ({"temperature": 0.7, **filters}, 3)]:
        launches = launches_of({"prompt": [5, 6], "max_tokens": 2, **sampling})
        passes = [launch for launch in launches if launch.kernel.endswith("_logits")]
        assert [launch.blocks for launch in passes] == [126] * reads
        assert all(launch.blocks >= 132 for launch in launches if launch.kernel == "attend")
        head = max(index for index, launch in enumerate(launches) if launch.kernel == "linear")
        assert 1 <= launches[head].bytes_read / (2 * 32 * vocabulary) < 1.2
        assert (
            reads <= sum(launch.product_bytes_read for launch in launches[head + 1 :]) / (4 * vocabulary) < reads + 0.05
        )
