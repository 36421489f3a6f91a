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


def last_step(cluster, folder, request):
    cluster.answer(request)
    cluster.settle()
    lines = (folder / f"trace-{cluster.pids(0)[-1]}.txt").read_text().rpartition("lay_out_step")[2]
    return [Launch(name, *map(int, rest)) for name, *rest in map(str.split, lines.splitlines()[1:])]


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


@pytest.mark.parametrize(("shape", "most"), [({}, 8), (EXPERTS, 12)], ids=["dense", "experts"])
def test_a_layer_takes_few_launches_and_each_is_a_dependent_one(trace, shape, most):
    launches = trace(shape, {**CARD, "max_chunk_tokens": 24}, model={})(probe(5, 3))
    starts = [index for index, launch in enumerate(launches) if launch.kernel == "attend"]
    assert [end - start for start, end in pairwise(starts)] == [most] * (LAYERS - 1)
    assert all(launch.is_dependent for launch in launches[starts[0] : starts[-1]])


@pytest.mark.parametrize("family", usually(FAMILIES, "deepseek_v41"))
def test_the_cost_that_check_prints_is_what_a_step_does(on_twin, tmp_path, family):
    cluster = on_twin(REFERENCES / family, [{**CARD, "device": "cuda:0,1"}], model=UNTUNED)
    printed = re.search(r" 1 at once: (\d+) launches, (\d+) collectives, (\S+) kB", cluster.run("check").stdout)
    cluster.start()
    (tmp_path / "trace").touch()
    step = last_step(cluster, tmp_path, {"prompt": [5, 6], "max_tokens": 2, "temperature": 1, "ignore_eos": True})
    gathers = [launch.bytes_read for launch in step if launch.kernel == "all_gather"]
    # The trace begins after the launch that lays out the step.
    assert printed.groups() == (str(1 + len(step) - len(gathers)), str(len(gathers)), f"{sum(gathers) / 1e3:.1f}")


@pytest.mark.exhaustive
def test_v4_selects_with_several_blocks_and_takes_few_launches(on_twin, tmp_path):
    cluster = on_twin(REFERENCES / "deepseek_v4", model=UNTUNED).start()
    (tmp_path / "trace").touch()
    step = last_step(cluster, tmp_path, probe(5, 2))
    assert {launch.blocks > 1 for launch in step if launch.kernel == "select_best"} == {True}
    starts = [index for index, launch in enumerate(step) if launch.kernel == "gate_streams"][::2]
    assert max(end - start for start, end in pairwise(starts[:-1])) <= 25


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
