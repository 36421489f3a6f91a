"""Fetches the outside programs that the tests run, into target/tools. It does nothing for one that is there already."""

import hashlib
import io
import os
import platform
import shutil
import subprocess
import tarfile
import tempfile
import urllib.request
import zipfile
from pathlib import Path

import zstandard

from harness.cluster import TARGET

FOLDER = TARGET / "tools"
CONDA_FORGE = "https://conda.anaconda.org/conda-forge"
PACKAGES = {
    "jaeger-all-in-one": (
        "linux-64/jaeger-all-in-one-1.31.0-ha770c72_0.tar.bz2",
        "2023dd489e901052100a6ca47fd29d7f569db9493332460eb2e0ea6cd9ca95ac",
    ),
    "buf": ("linux-64/buf-1.66.0-ha8f183a_0.conda", "7c6ee35d348ab57625507cb136b87a224730d93d9aa86d3387d29532a243418f"),
}
# A compiler and its libraries for macOS on Arm, which is where the NEON kernels and the portable system calls are used.
CROSS_COMPILER = {
    "linux-64/rust-1.96.0-h53717f1_0.conda": "d084a53a1ce2cea8d6f9cf45108e516a629118dd3f8fb3113d87d1dcd3eea669",
    "noarch/rust-std-x86_64-unknown-linux-gnu-1.96.0-h2c6d0dc_0.conda": (
        "e8c453fc331eedd6b7a02356d177802a2c03b0bc6490d86c0e63c15ef172d53f"
    ),
    "noarch/rust-std-aarch64-apple-darwin-1.96.0-hf6ec828_0.conda": (
        "d897ede88a854758ddf5a2b03068892dcfff52bb3ece156afeff85490cf4da58"
    ),
}
SERVICES = {
    "prometheus": ["prometheus"],
    "promtool": ["promtool"],
    "sshd": ["openssh-server", "libwrap0", "libwtmpdb0"],
}
INSTALLED = {"chromium": "chromium", "ip": "iproute2", "ssh": "openssh-client", "systemd-analyze": "systemd"}


def find(program: str) -> str | None:
    return shutil.which(program, path=f"{FOLDER}{os.pathsep}{os.environ['PATH']}")


def unpack_conda_package(file: str, digest: str, prefixes: tuple[str, ...], folder: str) -> None:
    with urllib.request.urlopen(f"{CONDA_FORGE}/{file}", timeout=120) as response:
        data = response.read()
    if hashlib.sha256(data).hexdigest() != digest:
        raise RuntimeError(f"{file} does not have the checksum that it should")
    if file.endswith(".conda"):
        with zipfile.ZipFile(io.BytesIO(data)) as outer:
            data = zstandard.open(io.BytesIO(outer.read(f"pkg-{Path(file).stem}.tar.zst"))).read()
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        archive.extractall(folder, [it for it in archive if it.name.startswith(prefixes)], filter="data")


def from_conda_forge() -> None:
    """Each gets its name only when it is whole."""
    with tempfile.TemporaryDirectory(dir=FOLDER) as unpacked:
        for program, (file, digest) in PACKAGES.items():
            if not find(program):
                unpack_conda_package(file, digest, (f"bin/{program}",), unpacked)
                Path(unpacked, "bin", program).rename(FOLDER / program)
        if not (FOLDER / "cross").exists():
            for file, digest in CROSS_COMPILER.items():
                unpack_conda_package(file, digest, ("bin/rustc", "lib/"), f"{unpacked}/cross")
            Path(unpacked, "cross").rename(FOLDER / "cross")


def from_debian(folder: Path, *packages: str) -> None:
    """Unpacked and not installed, since installing these starts a service."""
    folder.mkdir(exist_ok=True)
    for package in packages:
        subprocess.run(["apt-get", "-qq", "download", package], cwd=folder, capture_output=True, check=False)
    for archive in folder.glob("*.deb"):
        subprocess.run(["dpkg", "--extract", archive, folder], check=True)
        archive.unlink()


def unpack_services() -> None:
    for program, packages in SERVICES.items():
        if not find(program):
            from_debian(FOLDER / "debian", *packages)
            for path in FOLDER.glob(f"debian/usr/*bin/{program}"):
                (FOLDER / program).symlink_to(path.relative_to(FOLDER))


def fetch_all() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    if (platform.system(), platform.machine()) == ("Linux", "x86_64"):
        from_conda_forge()
    if shutil.which("apt-get") and not all(map(find, (*SERVICES, *INSTALLED))):
        is_root = os.geteuid() == 0
        if is_root:
            subprocess.run(["apt-get", "-qq", "update"], check=False)
        unpack_services()
        if is_root and (missing := [package for program, package in INSTALLED.items() if not find(program)]):
            install = ["apt-get", "-qq", "install", "--yes", "--no-install-recommends", *missing]
            subprocess.run(install, check=True, stdout=subprocess.DEVNULL)
    for program in (*PACKAGES, *SERVICES, *INSTALLED):
        if not find(program):
            print(f"{program} is not installed, so the tests that need it will be skipped")
