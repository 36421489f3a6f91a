"""The CUDA back end without a card: the real binary serves on the host twin."""

import contextlib
import random
import re
import shutil
import time

import pytest

from harness import gpu_checks
from harness.cluster import fetch, wait_for
from harness.gpu_checks import CARD, REQUESTS, SPLIT, UNTUNED, at_once, connect_nccl
from harness.marks import usually
from harness.probes import FAMILIES, metrics, probe

TWO_CARDS = [{**SPLIT[0], "device": "cuda:0"}, {**SPLIT[1], "device": "cuda:1"}]
TP2 = [{**CARD, "device": "cuda:0,1"}]


@pytest.mark.parametrize("check", gpu_checks.CHECKS, ids=lambda check: check.__name__)
def test_the_checks_for_a_real_card_hold_on_the_twin(on_twin, plain, check):
    check(on_twin, plain)


@pytest.mark.parametrize("family", usually(FAMILIES, "qwen3_5_moe gemma4 deepseek_v41"))
def test_a_family_has_parity_and_the_same_bits_on_the_twin(on_twin, family):
    gpu_checks.parity_and_the_same_bits(
        on_twin, family, UNTUNED, 200 if "deepseek" in family or "glm" in family else None
    )


def test_groups_of_uneven_sizes_re_shard_over_nccl_after_a_timed_preflight(on_twin, plain, tmp_path):
    groups = [{**SPLIT[0], "device": "cuda:0,1,2"}, {**SPLIT[1], "device": "cuda:3,4"}]
    cluster = on_twin(groups=groups, cards="120 " * 5, model=UNTUNED).start()
    assert re.search(r"preflight: an all-gather runs at [\d.]+ GB/s, and the slowest send, from cuda:\d", cluster.log())
    connect_nccl(cluster)
    wait_for(lambda: at_once(cluster) == plain and (tmp_path / "saw-chunk").exists())
    assert [group["failed_hand_offs"] for group in cluster.settle()] == [0, 0]


def test_steps_with_collectives_and_hand_offs_take_turns_at_nccl(on_twin, plain, tmp_path):
    """Both ends gather while chunks pass between them. The twin refuses two communicators at work on one card."""
    groups = [{**SPLIT[0], "device": "cuda:0,1"}, {**SPLIT[1], "device": "cuda:2,3"}]
    cluster = on_twin(groups=groups, cards="90 " * 4).start()
    connect_nccl(cluster)
    with contextlib.closing(cluster.stream(probe(20, 1000)).read(2)):
        wait_for(lambda: at_once(cluster) == plain and (tmp_path / "saw-chunk").exists())
    assert [(group["failed_hand_offs"], group["restarts"]) for group in cluster.settle()] == [(0, 0), (0, 0)]


def test_cancellations_never_leave_a_send_without_its_receive(on_twin, plain, tmp_path):
    cluster = on_twin(groups=[{**SPLIT[0], "max_chunk_tokens": 16}, SPLIT[1]]).start()
    rng = random.Random(1)
    connect_nccl(cluster)
    for _ in range(40):
        stream = cluster.stream(probe(200, 5))
        time.sleep(0.15 * rng.random())
        stream.close()
    cluster.settle()
    (tmp_path / "saw-chunk").unlink(missing_ok=True)
    assert cluster.answer(REQUESTS[2]) == plain[2] and (tmp_path / "saw-chunk").exists()
    assert [group["failed_hand_offs"] for group in cluster.settle()] == [0, 0]
    # Each end says this once for each communicator, so the first one lasted.
    assert cluster.log().count("twin: NCCL rank") == 2


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"groups": SPLIT, "faults": ["nccl-refuses"]}, "told to refuse"),
        ({"groups": TWO_CARDS, "faults": ["nccl-corrupts"]}, "preflight failed"),
        ({"groups": TWO_CARDS, "without": "nccl"}, "libnccl.so.2"),
    ],
    ids=["refused", "corrupt", "missing"],
)
def test_without_nccl_a_hand_off_goes_through_host_memory_and_status_says_why(on_twin, plain, settings, cause):
    cluster = on_twin(**settings).start()
    assert at_once(cluster) == plain
    wait_for(lambda: re.search(f"hand-offs from prefill-0: host memory, since .*{cause}", cluster.run("status").stdout))
    assert cluster.settle()[1]["hand_offs"] == 4


@pytest.mark.parametrize("graphs", [True, False])
def test_decode_steps_are_replayed_as_graphs_unless_that_is_off(on_twin, plain, tmp_path, graphs):
    cluster = on_twin(groups=[{**TP2[0], "cuda_graphs": graphs}], faults=[] if graphs else ["graphs-are-off"]).start()
    (tmp_path / "saw-graph").unlink(missing_ok=True)
    assert cluster.answer(REQUESTS[0]) == plain[0]
    assert (tmp_path / "saw-graph").exists() == graphs


@pytest.mark.parametrize(
    ("fault", "cause"), [("illegal-address", "CUDA_ERROR_ILLEGAL_ADDRESS"), ("kernel-hangs", "made no progress")]
)
def test_a_card_that_fails_or_hangs_ends_its_own_rank_alone(on_twin, plain, tmp_path, fault, cause):
    # Nothing is left to compile or to tune under the short watchdog.
    on_twin(groups=TP2).start().stop()
    cluster = on_twin(groups=TP2, supervision={"watchdog": "2s"}).start()
    survivor, victim = cluster.pids(0)
    (tmp_path / f"{fault}-{victim}").touch()
    assert cluster.answer(REQUESTS[0]) == plain[0]
    assert re.match(f"rank 1 .*{cause}", cluster.settle()[0]["last_failure"]) and cluster.pids(0)[0] == survivor


def test_auto_takes_the_cards_and_sizes_the_pool_from_their_memory(on_twin):
    groups = [{"role": "prefill", "tp": 2}, {"role": "decode", "max_running_requests": 65536}]
    plan = on_twin(groups=groups).run("check").stdout
    assert "Device: cuda:0,1,2 (host twin, not a GPU)" in plan
    assert re.search(r"on cuda:2: 15\.\d+ GiB, of 16.00 GiB available\n    decode-0", plan), plan
    assert re.search(r"on cuda:1: .*\n    prefill-0", plan)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"without": "nvrtc"}, "pip install --upgrade 'nvidia-cuda-nvrtc<14'"),
        ({"without": "driver"}, "install NVIDIA driver 525"),
        ({"env": {"TWIN_DRIVER_VERSION": "11040"}}, "install NVIDIA driver 525"),
        ({"cards": ""}, "shows no card"),
        ({"cards": "75"}, "need sm_80"),
    ],
    ids=str,
)
def test_what_is_missing_is_an_error_and_auto_takes_the_cpu_only_where_there_is_no_driver(on_twin, settings, advice):
    done = on_twin(**settings).run("up")
    assert done.returncode == 1 and advice in done.stderr and len(done.stderr.splitlines()) == 1
    auto = on_twin(groups=[{}], **settings)
    if settings.get("without") == "driver":
        assert re.search(f"kernels on the CPU, since .*{advice}", auto.start().log())
    else:
        del auto.env["CUDA_VISIBLE_DEVICES"]
        assert re.match(f"error: .*{advice}.*--device cpu", auto.run("up").stderr)
        assert "kernels on the CPU" in auto.start("--device", "cpu").log()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"faults": ["wrong-sums"]}, "the kernels failed their check on cuda:0 .* differ from the CPU's"),
        ({"faults": ["out-of-memory"]}, r"cannot give \d+ MiB for .*CUDA_ERROR_OUT_OF_MEMORY"),
        ({"groups": [{**CARD, "kv_tokens": 1 << 24}]}, "too little memory on cuda:0; the most kv_tokens"),
        ({"groups": TP2, "without": "nccl"}, "tp = 2, which needs NCCL: .*install libnccl2"),
        ({"groups": TP2, "faults": ["nccl-corrupts"]}, "a send from cuda:. to cuda:.: the bytes .* arrived corrupt"),
        ({"groups": TP2, "faults": ["nccl-hangs"], "supervision": {"watchdog": 1}}, "all-gather: no answer.*P2P"),
        ({"groups": TP2, "cards": "90 120"}, "do not give the same bits"),
        ({"groups": TP2, "cards": "90"}, "there is no cuda:1"),
        ({"groups": [{"tp": 4}]}, "3 cards can be used"),
        ({"groups": [CARD, {"device": "cpu"}]}, "devices cannot mix"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_launch_that_cannot_work_says_why(on_twin, settings, cause):
    done = on_twin(**settings).run("up")
    assert done.returncode == 1 and re.search(f"^error: .*{cause}", done.stderr, re.MULTILINE), done.stderr


def test_kernels_are_compiled_once_and_again_if_the_cached_file_is_torn(on_twin, plain, built, tmp_path):
    shutil.copytree(
        built / "cache/bulkhead/kernels", tmp_path / "bulkhead/kernels", ignore=shutil.ignore_patterns(".*")
    )
    settings = {"env": {"XDG_CACHE_HOME": str(tmp_path)}, "model": UNTUNED}
    on_twin(**settings).start()
    assert not (tmp_path / "saw-compile").exists()
    [path.write_bytes(path.read_bytes()[:1000]) for path in tmp_path.glob("bulkhead/kernels/*")]
    assert on_twin(**settings).start().answer(REQUESTS[0]) == plain[0] and (tmp_path / "saw-compile").exists()


def test_each_card_in_use_has_metrics_for_what_it_can_measure_and_a_lost_one_only_says_so(on_twin, tmp_path):
    cluster = on_twin(groups=TWO_CARDS, model=UNTUNED).start()

    def card(index):
        found = metrics(fetch(cluster.url("/metrics"))).items()
        return {name.split("{")[0][13:]: value for name, value in found if f'gpu="{index}"' in name}

    readings = {"up": 1, "memory_bytes": 16 << 30, "utilization_ratio": 0.75, "power_watts": 312.5}
    readings |= {"temperature_celsius": 61, "pcie_replays_total": 4}
    errors = {"ecc_corrected_errors_total": 7, "ecc_uncorrected_errors_total": 0}
    assert wait_for(lambda: card(0)) == {**readings, **errors, "memory_used_bytes": 1 << 30}
    assert card(1) == {**readings, "memory_used_bytes": 2 << 30} and card(2) == {}
    (tmp_path / "card-is-lost").touch()
    wait_for(lambda: card(1) == {"up": 0})
