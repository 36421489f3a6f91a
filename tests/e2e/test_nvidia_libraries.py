"""Which of NVIDIA's libraries are loaded, with what environment, and that the twin refuses to be misused."""

import subprocess

import psutil
import pytest

from harness import twin
from harness.cluster import TINY
from harness.gpu_checks import CARD, PAIR, REQUESTS, SPLIT, UNTUNED
from harness.hosts import Hosts, obstacle


@pytest.fixture(scope="module")
def older(built, tmp_path_factory):
    """A toolkit with NVRTC 11.5, and an environment with the wheel of 12.4."""
    folder = tmp_path_factory.mktemp("older")
    twin.build_library(built, "nvrtc", folder / "toolkit/libnvrtc.so", 115)
    twin.build_library(
        built, "nvrtc", folder / "lib/python3.11/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12", 124
    )
    return folder


def with_cuda_12(built, older, has_wheel, has_toolkit):
    path = [built / "driver", built / "nvrtc", *[older / "toolkit"] * has_toolkit]
    env = {"TWIN_DRIVER_VERSION": "12040", "LD_LIBRARY_PATH": ":".join(map(str, path))}
    return env | ({"VIRTUAL_ENV": str(older)} if has_wheel else {})


def test_the_nvrtc_that_suits_the_driver_wins_over_a_newer_one_and_an_older_one(on_twin, built, older, plain):
    cluster = on_twin(env=with_cuda_12(built, older, True, True), model=UNTUNED).start()
    loaded = {it.path for it in psutil.Process(cluster.pids(0)[0]).memory_maps() if "libnvrtc" in it.path}
    assert loaded == set(map(str, older.rglob("libnvrtc.so.12"))) and cluster.answer(REQUESTS[0]) == plain[0]


@pytest.mark.parametrize(
    ("has_wheel", "has_toolkit", "cards", "problem"),
    [
        (False, False, "90", "NVRTC 13.0 is too new for the driver, which is for CUDA 12.4"),
        (False, True, "90", "NVRTC 11.5 is too old"),
        (True, False, "120", "NVRTC 12.4 does not know sm_120"),
    ],
)
def test_check_refuses_an_nvrtc_that_cannot_work(on_twin, built, older, has_wheel, has_toolkit, cards, problem):
    done = on_twin(env=with_cuda_12(built, older, has_wheel, has_toolkit), cards=cards).run("check")
    assert done.returncode == 1 and problem in done.stderr and "nvidia-cuda-nvrtc-cu12" in done.stderr


def test_an_old_nccl_is_refused_with_the_wheel_for_this_driver(on_twin):
    done = on_twin(groups=[PAIR], env={"TWIN_NCCL_VERSION": "21700"}).run("check")
    assert done.returncode == 1 and "older than 2.18" in done.stderr and "nvidia-nccl-cu13" in done.stderr


def test_settings_that_would_make_nccl_block_are_overruled_and_others_are_kept(on_twin, plain):
    env = {"NCCL_GRAPH_REGISTER": "1", "NCCL_RUNTIME_CONNECT": "1", "NCCL_COMM_BLOCKING": "1", "NCCL_DEBUG": "WARN"}
    cluster = on_twin(groups=[PAIR], env=env).start()
    found = {name: value for name, value in psutil.Process(cluster.pids(0)[0]).environ().items() if "NCCL_" in name}
    assert found.pop("NCCL_HOSTID") and cluster.answer(REQUESTS[0]) == plain[0]
    assert found == {
        "NCCL_GRAPH_REGISTER": "0",
        "NCCL_RUNTIME_CONNECT": "0",
        "NCCL_DEBUG": "WARN",
        "NCCL_SOCKET_IFNAME": "=lo",
    }


def test_nodes_get_the_launchers_nccl_settings_and_their_own_interface_and_need_one_version(built, program, tmp_path):
    if why := obstacle():
        pytest.skip(why)
    usual = twin.environment(built, tmp_path)
    environments = {"a": usual, "b": usual | {"NCCL_DEBUG": "INFO"}, "c": usual | {"TWIN_NCCL_VERSION": "22703"}}
    with Hosts("abc", environments) as hosts:
        groups = [{**SPLIT[0], "node": "a"}, {**SPLIT[1], "node": "c"}]
        cluster = hosts.cluster(program, TINY, groups, "a", model=UNTUNED, supervision={"watchdog": "2min"})
        assert "node a has NCCL 2.30.0 and node c has NCCL 2.27.3" in cluster.run("check").stderr
        cluster.edit(group=[{**CARD, "node": node} for node in "ab"])
        cluster.env |= {"NCCL_DEBUG": "WARN", "NCCL_IB_DISABLE": "1"}
        cluster.ask("up", "--detach")
        names = ["NCCL_DEBUG", "NCCL_IB_DISABLE", "NCCL_SOCKET_IFNAME"]
        found = [list(map(psutil.Process(cluster.pids(group)[0]).environ().get, names)) for group in (0, 1)]
        assert found == [["WARN", "1", "=wire"], ["INFO", "1", "=wire"]]


@pytest.fixture(scope="module")
def misuses(built, tmp_path_factory):
    program = tmp_path_factory.mktemp("misuses") / "misuses"
    twin.compile_sources(built, ["misuses"], program, str(built / "nccl/libnccl.so.2"))
    return program


@pytest.mark.parametrize(
    ("misuse", "complaint"),
    [
        ("none", ""),
        ("two-communicators", "two communicators have operations under way on one card"),
        ("registering-capture", "a capture would wait for the communicator's peers"),
        ("connecting-capture", "a capture would wait for the communicator's peers"),
        ("endless-retries", "failed connections are tried again without limit"),
        ("any-interface", "NCCL is left to pick a network interface"),
        ("calls-outside-graphs", "all-gathers outside graphs start a thread each"),
    ],
)
def test_the_twin_refuses_each_misuse_of_nccl(built, misuses, tmp_path, misuse, complaint):
    done = subprocess.run([misuses, misuse], env=twin.environment(built, tmp_path), capture_output=True, text=True)
    assert (done.stderr.removeprefix("twin: ").strip(), done.returncode == 0) == (complaint, not complaint)
