"""Builds tests/twin: stand-ins for NVIDIA's libraries that run the real kernels' source on the host."""

import subprocess
import sysconfig
from collections.abc import Collection
from pathlib import Path

from harness.cluster import ROOT

# NVIDIA's wheels: the real NVRTC, and the real headers, which hold the twin to the real signatures.
WHEELS = Path(sysconfig.get_path("purelib"), "nvidia/cu13")
SOURCE = ROOT / "tests/twin"
# Each has a folder of its own, so that a test can leave it out.
LIBRARIES = {
    "driver": ("libcuda.so.1", ["driver", "block", "warp", "memory"]),
    "nvrtc": ("libnvrtc.so.13", ["nvrtc"]),
    "nccl": ("libnccl.so.2", ["nccl"]),
    "nvml": ("libnvidia-ml.so.1", ["nvml"]),
    "cublaslt": ("libcublasLt.so.13", ["cublaslt"]),
}
USUAL = ("driver", "nvrtc", "nccl", "nvml")
# A shadow stack would refuse a return on another fiber's.
FLAGS = ["-std=c++20", "-Wall", "-Werror", "-ffp-contract=off", "-fcf-protection=none"]


def compile_sources(built: Path, names: list[str], out: Path, *flags: str) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    sources = [str(SOURCE / f"{name}.cpp") for name in names]
    links = [] if "driver" in names else [str(built / "driver/libcuda.so.1")]
    subprocess.run(
        ["c++", *FLAGS, "-isystem", str(WHEELS / "include"), *sources, *flags, *links, "-o", out], check=True
    )


def build_library(built: Path, name: str, out: Path, nvrtc_version: int = 130) -> None:
    is_gcc = "clang" not in subprocess.check_output(["c++", "--version"], text=True)
    settings = {
        "SOURCE": SOURCE,
        "CACHE": built / "modules",
        "DRIVER": built / "driver/libcuda.so.1",
        "FLAGS": "--param=tsan-instrument-func-entry-exit=0" if is_gcc else "",
    }
    defines = [f'-DTWIN_{key}="{value}"' for key, value in settings.items()] + [f"-DTWIN_NVRTC={nvrtc_version}"]
    speed = ["-O3", "-march=native", "-fno-semantic-interposition"] if name == "driver" else ["-O1"]
    shared = ["-shared", "-fPIC", "-Wl,-Bsymbolic-functions", f"-Wl,-soname,{out.name}"]
    compile_sources(built, LIBRARIES[name][1], out, *defines, *speed, *shared)


def build(folder: Path) -> None:
    (folder / "modules").mkdir(parents=True, exist_ok=True)
    for name, (library, _) in LIBRARIES.items():
        build_library(folder, name, folder / name / library)


def environment(built: Path, controls: Path, cards: str = "90", libraries: Collection[str] = USUAL) -> dict[str, str]:
    """Files in `controls` switch faults on, and record what the twin saw."""
    return {
        "LD_LIBRARY_PATH": ":".join(str(built / name) for name in libraries),
        "XDG_CACHE_HOME": str(built / "cache"),
        "TWIN_FOLDER": str(controls),
        "TWIN_CARDS": cards,
        # So that no real library is found in place of one that is left out.
        "VIRTUAL_ENV": str(built),
    }
