"""Tuning on the host twin. Its clock counts work, so the choices are the same on any machine."""

import contextlib
import json
import re
import shutil

import psutil
import pytest

from harness import twin
from harness.cluster import TINY, wait_for
from harness.gpu_checks import CARD, PAIR, REQUESTS, UNTUNED, at_once
from harness.probes import REFERENCES, probe

SMALL = {**CARD, "max_chunk_tokens": 56}
# Each: what marks the source of one variant (`~` ends a line), some of that source, and what takes its place.
BUGS = {
    "mma 32x8x256, 4 stages gave other bits": (
        "DEPTH = 8;",
        "float2 value = warp.pair(own, slot);",
        "float2 value = warp.pair(own, slot); if (fabsf(value.x) < 1e-30f) value.x = 0.0f;",
    ),
    "mma 32x8x128, 5 stages gave other bits": (
        "STAGES = 5;",
        "if (row_of(slot) >= end) continue;",
        "if (row_of(slot) >= (end + 7) / 8 * 8) continue;",
    ),
    "wgmma 64x64x64, 7 stages failed": ("STAGES = 7;", "int own_row =", "__builtin_trap(); int own_row ="),
    "wgmma 128 rows, 8 warps, 3 stages hung": (
        "GROUPS = 8;~constexpr int PARTS = 1;~constexpr int STAGES = 3;",
        "Work work(a, index);",
        "Work work(a, index); for (;;) __syncthreads();",
    ),
}


def plant(folder, *bugs):
    """Returns the settings for a cache of their own."""
    for number, lines in enumerate(bugs):
        (folder / f"plant-{number}").write_text("\n".join(lines) + "\n")
    return {"env": {"XDG_CACHE_HOME": str(folder)}, "groups": [SMALL]}


def tuner_of(supervisor):
    with contextlib.suppress(psutil.NoSuchProcess):
        return next((it for it in supervisor.children(recursive=True) if it.cmdline()[1:] == ["tuner"]), None)


def dropped(cluster):
    return re.findall("dropped a variant on cuda:0: (.*), for ", cluster.log())


@pytest.mark.parametrize(("architecture", "tiles"), [(80, 8), (90, 12), (120, 7)])
def test_every_variant_of_an_architecture_gives_the_plain_bits(on_twin, built, plain, architecture, tiles):
    group = {**CARD, "max_chunk_tokens": 248}
    cluster = on_twin(groups=[group], cards=str(architecture)).start()
    assert at_once(cluster) == plain
    files = [json.loads(path.read_text()) for path in built.glob("cache/bulkhead/tuning/*.json")]
    (tuning,) = [
        it["tuning"]
        for it in files
        if re.search(f", 6 multi.* no cuBLASLt, cuda sm_{architecture} nvrtc 13", it["identity"])
    ]
    tried = {json.dumps(timing["trial"]["variant"]) for timing in tuning["timings"]}
    assert sum("Tile" in variant for variant in tried) == tiles and not tuning["dropped"]
    assert any('"dependent": true' in variant for variant in tried) == (architecture >= 90)


def test_fp8_and_fp4_give_the_plain_bits_without_wgmma_too(on_twin):
    folder = REFERENCES / "deepseek_v4"
    group = {**CARD, "max_chunk_tokens": 56}
    clusters = [on_twin(folder, [group], cards="120", model=model).start() for model in (UNTUNED, {})]
    assert clusters[0].answer(probe(40, 3)) == clusters[1].answer(probe(40, 3)) and not dropped(clusters[1])


def test_variants_that_differ_fault_or_hang_are_dropped_for_good_and_serving_goes_on(on_twin, plain, tmp_path):
    """The first differs only for tiny values, and the second only for rows that do not fill its tile."""
    settings = plant(tmp_path, *BUGS.values()) | {"supervision": {"watchdog": "15s"}}
    cluster = on_twin(**settings, faults=["dependent-launches-race"]).start()
    found = [re.sub(r" \(.*", "", variant) for variant in dropped(cluster)]
    assert sorted(found[:-1]) == sorted(BUGS) and re.match("dependent launches.* gave other bits", found[-1])
    assert at_once(cluster) == plain and cluster.settle()[0]["restarts"] == 0
    wait_for(lambda: cluster.ask("logs").count("dropped a variant") == len(found))
    again = on_twin(**settings).start()
    assert at_once(again) == plain and "tuned the kernels" in cluster.log() and "tuned the kernels" not in again.log()


def test_a_case_that_cannot_be_set_up_takes_the_plain_variant_and_the_rest_is_tuned(on_twin, plain, tmp_path):
    bug = ("KERNEL(checksum", "u64 sum = 0;", "u64 sum = 0; if (a.words == 320) __builtin_trap();")
    settings = plant(tmp_path, bug) | {"groups": [{**CARD, "max_chunk_tokens": 16}]}
    cluster = on_twin(**settings).start()
    assert len(re.findall(r"bf16 320x128 store, \d+ rows takes the plain variant", cluster.log())) == 3
    assert "tuned the kernels" in cluster.log() and cluster.answer(REQUESTS[1]) == plain[1]


def test_the_twin_catches_a_kernel_that_reads_before_it_waits(on_twin, plain, tmp_path):
    wait = "if (!begin_row(a.live_rows, blockIdx.x)) return;"
    load = "Values values(a.x + (u64)blockIdx.x * a.stride);"
    cluster = on_twin(**plant(tmp_path, ("KERNEL(rms_norm", f"{wait}~    {load}", load + wait))).start()
    assert "twin: rms_norm reads an earlier kernel's output before it waits" in cluster.log()
    assert [variant.partition(" (")[0] for variant in dropped(cluster)] == ["dependent launches failed"]
    (tmp_path / "saw-misuse").unlink()
    assert cluster.answer(REQUESTS[1]) == plain[1]


def test_with_tuning_off_no_other_variant_is_even_compiled(on_twin, plain, tmp_path):
    bug = ("FOLDS_SCALES = 1;", "no such line, so the twin refuses to compile it", "")
    cluster = on_twin(**plant(tmp_path, bug), model=UNTUNED).start()
    assert cluster.answer(REQUESTS[1]) == plain[1] and not list(tmp_path.glob("bulkhead/tuning/*"))


@pytest.mark.exhaustive
def test_a_killed_child_a_torn_cache_and_one_that_cannot_be_written_cost_only_time(on_twin, plain, tmp_path):
    settings = {"groups": [{**CARD, "max_chunk_tokens": 16}], "env": {"XDG_CACHE_HOME": str(tmp_path)}}
    cluster = on_twin(**settings)
    supervisor = psutil.Process(cluster.launch().pid)
    wait_for(lambda: tuner_of(supervisor)).kill()
    wait_for(lambda: "tuned the kernels" in cluster.log() and "Ready" in cluster.log())
    assert not dropped(cluster)

    (file,) = tmp_path.glob("bulkhead/tuning/*.json")
    file.write_text(file.read_text()[:500])
    assert "tuned the kernels" in on_twin(**settings).start().log()

    shutil.rmtree(file.parent)
    file.parent.touch()
    cluster = on_twin(**settings).start()
    cluster.restart(0, 0)
    assert cluster.answer(REQUESTS[1]) == plain[1] and cluster.log().count("tuning the kernels") == 1


def test_cublaslt_is_used_where_it_gives_the_plain_bits(on_twin, built, plain, tmp_path):
    env = twin.environment(built, tmp_path, libraries=twin.LIBRARIES)
    cluster = on_twin(groups=[SMALL], env=env).start()
    assert [re.sub(r" \w{4} ", " ", variant, count=1) for variant in dropped(cluster)] == ["cuBLASLt gave other bits"]
    (tmp_path / "trace").touch()
    assert at_once(cluster) == plain and cluster.answer(REQUESTS[2]) == plain[2]
    steps = (tmp_path / f"trace-{cluster.pids(0)[0]}.txt").read_text().split("lay_out_step")[1:]
    assert len({step.count("linear") for step in steps}) > 1


def test_tune_reports_shares_and_checks_and_spares_the_next_start_its_tuning(on_twin, tmp_path):
    settings = {"cards": "90", "env": {"XDG_CACHE_HOME": str(tmp_path)}}
    other = [{**CARD, "max_chunk_tokens": 16}]
    on_twin(TINY, other, **settings).start().stop()
    cluster = on_twin(TINY, [SMALL], **settings)
    report = cluster.ask_json("tune")
    checks = {check["name"]: check for check in report["checks"]}
    (card,) = report["cards"]
    assert report["passed"] and len(checks) == 52 and not card["dropped"]
    assert checks["a hand-off"]["detail"] == "the same bits over NCCL" and checks["a killed rank"]["passed"]
    products = [case for case in card["cases"] if case["case"].startswith("bf16")]
    assert len(products) == 16 and all(case["bandwidth_share"] > 0 < case["peak_share"] <= 1 for case in products)
    assert all(len(case["variants"]) > 1 for case in card["cases"])
    assert "tuning the kernels" not in cluster.start().log() + on_twin(TINY, other, **settings).start().log()


def test_tune_names_each_operation_that_is_wrong_and_fails(on_twin, tmp_path):
    bugs = {
        "embedding": ("KERNEL(embed", "own.y * a.scale}", "own.y}"),
        "tokens from the step before": ("KERNEL(lay_out", "span.previous_sample >= 0", "span.previous_sample > 0"),
        "norm": ("KERNEL(rms_norm", "(float)(4 * QUADS) + epsilon", "(float)(4 * QUADS)"),
        "fp8 product, scales near 1e-3": ("KERNEL(pack", "to_bf16(scale - from_bf16_pair(high).x)", "0"),
        "experts, by softplus": ("KERNEL(choose_by", "affinity(expert) + a.biases[expert]", "affinity(expert)"),
        "attention, heads of 576": (
            "SIZE = 576;~constexpr int IS_FP8 = 0;~constexpr int TILE",
            "key > max(own,",
            "key > 1 + max(own,",
        ),
        "the delta rule": ("KERNEL(convolve", "written *= tile.strengths[token];", ""),
        "sampling": ("KERNEL(scan_logits", "spec.top_k - edge.count_before", "spec.top_k + 9 - edge.count_before"),
        "hyper-connections": ("KERNEL(gate_streams", "turn < 2 * a.rounds", "turn < 2"),
        "compressed attention": ("KERNEL(prepare_heads", "if (first < row.start) even = saved[0], odd = saved[1];", ""),
    }
    settings = plant(tmp_path, *bugs.values()) | {"groups": [{**CARD, "max_chunk_tokens": 16}]}
    done = on_twin(**settings, cards="80", without="nccl").run("tune")
    failed = set(re.findall(r"^(\S.*?)  +FAILED: ", done.stdout, re.MULTILINE))
    assert done.returncode == 1 and failed >= set(bugs), done.stdout + done.stderr
    assert re.search(r"^bf16 product +ok: .*\n(.*\n)*fp4 product, scales near 4e3 +ok", done.stdout, re.MULTILINE)
    assert re.search(r"^bf16 128x256 add, 8 rows +[\d.]+ms +\d+% +\d+% +mma 32x8", done.stdout, re.MULTILINE)
    assert "these checks failed: tokens from the step before; norm; " in done.stderr


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"without": "nvrtc"}, "group both-0 cannot use CUDA: NVRTC .*install"),
        ({"groups": [{"device": "cpu"}]}, "there is nothing to tune: this cluster would run on the CPU, since group"),
        ({"groups": [PAIR], "without": "nccl"}, "group both-0 has tp = 2, which needs NCCL"),
    ],
    ids=["nvrtc", "cpu", "nccl"],
)
def test_tune_refuses_a_file_that_could_not_use_it(on_twin, settings, cause):
    done = on_twin(**settings).run("tune")
    assert done.returncode == 1 and re.fullmatch(f"error: {cause}.*\n", done.stderr), done.stderr
