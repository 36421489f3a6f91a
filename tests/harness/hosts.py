"""Several hosts on one machine, each a network namespace with its own home and a real sshd. It needs root.

The calling thread, and what it starts, moves into a namespace of its own that has the switch. So nothing here touches
the machine's own network.
"""

import contextlib
import ctypes
import os
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from harness import tools
from harness.cluster import Cluster, Json, wait_for

CLONE_NEWNET = 0x40000000
# From the range that is set aside for benchmarks.
SUBNET = "198.18.0"


def obstacle() -> str | None:
    """Why there can be no hosts here."""
    if os.geteuid() != 0:
        return "it takes root to make network namespaces"
    if missing := [program for program in ("ip", "ssh", "ssh-keygen", "unshare", "sshd") if not tools.find(program)]:
        return f"{missing[0]} is not installed; see scripts/tools.py"
    probe = subprocess.run(
        ["unshare", "--net", "--mount", "ip", "link", "add", "x", "type", "bridge"], capture_output=True
    )
    return f"network namespaces are not allowed here: {probe.stderr.decode().strip()}" if probe.returncode else None


def ip(*arguments: str) -> str:
    return subprocess.run(["ip", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


@contextlib.contextmanager
def inside(namespace: str) -> Iterator[None]:
    def enter(descriptor: int) -> None:
        if ctypes.CDLL(None, use_errno=True).setns(descriptor, CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "cannot enter a network namespace")

    with open("/proc/thread-self/ns/net") as own, open(f"/run/netns/{namespace}") as other:
        enter(other.fileno())
        try:
            yield
        finally:
            enter(own.fileno())


class Hosts:
    def __init__(self, names: str, environments: Mapping[str, Mapping[str, str]] = {}) -> None:
        """Each letter is a host, which ssh knows by that name. It may have more variables in its environment."""
        self.environments = environments
        self.addresses = {name: f"{SUBNET}.{number}" for number, name in enumerate(names, 2)}
        self.stack = contextlib.ExitStack()
        self.prefix = f"bulkhead-{os.urandom(4).hex()}"
        self.folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))

    def __enter__(self) -> Self:
        with self.stack as stack:
            for name in ("switch", *self.addresses):
                ip("netns", "add", self.namespace(name))
                stack.callback(ip, "netns", "delete", self.namespace(name))
                self.ip(name, "link", "set", "lo", "up")
            self.ip("switch", "link", "add", "name", "switch", "up", "type", "bridge")
            self.ip("switch", "address", "add", f"{SUBNET}.1/24", "dev", "switch")
            for key in ("host", "user"):
                subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.folder / key], check=True)
            self.write_ssh()
            stack.enter_context(inside(self.namespace("switch")))
            for name in self.addresses:
                self.plug_in(name)
                stack.callback(self.start_sshd(name).wait)
                stack.callback(self.kill, name, spare_sshd=False)
                wait_for(lambda address=self.addresses[name]: listens(address, 22))  # type: ignore[misc]
            self.stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.stack.close()

    def namespace(self, name: str) -> str:
        return f"{self.prefix}-{name}"

    def ip(self, name: str, *arguments: str) -> str:
        return ip("-n", self.namespace(name), *arguments)

    def plug_in(self, name: str) -> None:
        self.ip("switch", "link", "add", f"to-{name}", "type", "veth", "peer", "wire", "netns", self.namespace(name))
        self.ip("switch", "link", "set", f"to-{name}", "master", "switch", "up")
        self.ip(name, "address", "add", f"{self.addresses[name]}/24", "dev", "wire")
        self.ip(name, "link", "set", "wire", "up")

    def write_ssh(self) -> None:
        """ssh finds its user's configuration by no variable, so a stand-in on the path names this one."""
        entries = [f"Host {name}\nHostName {address}" for name, address in self.addresses.items()]
        entries.append(f"Host *\nIdentityFile {self.folder}/user\nUserKnownHostsFile {self.folder}/known")
        (self.folder / "config").write_text("\n".join(entries) + "\n")
        (self.folder / "known").write_text(f"{SUBNET}.* {(self.folder / 'host.pub').read_text()}")
        (self.folder / "bin").mkdir()
        (self.folder / "bin/ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {self.folder}/config "$@"\n')
        (self.folder / "bin/ssh").chmod(0o700)

    def start_sshd(self, name: str) -> subprocess.Popen[bytes]:
        """It sees accounts of its own, in which root's home is this host's folder."""
        home = self.folder / name
        sshd = Path(tools.find("sshd") or "sshd").resolve()
        home.mkdir()
        (home / "passwd").write_text(f"root:x:0:0::{home}:/bin/sh\nsshd:*:100:65534::/run/sshd:/bin/false\n")
        (home / "shadow").write_text("root:*:::::::\n")
        settings = {
            "HostKey": self.folder / "host",
            "AuthorizedKeysFile": self.folder / "user.pub",
            "StrictModes": "no",
        }
        settings |= {"PidFile": "none", "AuthenticationMethods": "publickey"}
        variables = {"BULKHEAD_RUN_DIR": str(home), "CUDA_VISIBLE_DEVICES": "", **self.environments.get(name, {})}
        settings |= {"SetEnv": " ".join(f"{variable}={value}" for variable, value in variables.items())}
        helpers = {"SshdSessionPath": "sshd-session", "SshdAuthPath": "sshd-auth"}
        settings |= {key: path for key, it in helpers.items() for path in sshd.parent.parent.glob(f"lib/openssh/{it}")}
        (home / "sshd_config").write_text("".join(f"{key} {value}\n" for key, value in settings.items()))
        steps = [f"mount --bind {home}/{file} /etc/{file}" for file in ("passwd", "shadow")]
        steps += [
            "mount -t tmpfs none /run",
            "mkdir /run/sshd",
            f"exec {shlex.quote(str(sshd))} -Df {home}/sshd_config",
        ]
        libraries = os.pathsep.join(map(str, sshd.parent.parent.glob("lib/*-linux-gnu")))
        command = ["ip", "netns", "exec", self.namespace(name), "sh", "-c", " && ".join(steps)]
        return subprocess.Popen(command, env={**os.environ, "LD_LIBRARY_PATH": libraries}, stdin=subprocess.DEVNULL)

    def processes(self, name: str) -> dict[int, str]:
        """Everything in a host's namespace was started from here. Each has its name."""
        found = {}
        for pid in map(int, ip("netns", "pids", self.namespace(name)).split()):
            with contextlib.suppress(OSError):
                found[pid] = Path(f"/proc/{pid}/comm").read_text().strip()
        return found

    def survivors(self) -> list[str]:
        return [it for name in self.addresses for it in self.processes(name).values() if not it.startswith("sshd")]

    def kill(self, name: str, spare_sshd: bool = True) -> None:
        for pid, program in self.processes(name).items():
            with contextlib.suppress(ProcessLookupError):
                if not (spare_sshd and program.startswith("sshd")):
                    os.kill(pid, signal.SIGKILL)

    @contextlib.contextmanager
    def unplugged(self, name: str) -> Iterator[None]:
        """Its packets vanish, and nothing tells either side."""
        self.ip("switch", "link", "set", f"to-{name}", "nomaster")
        yield
        self.ip("switch", "link", "set", f"to-{name}", "master", "switch")

    @contextlib.contextmanager
    def muted(self, name: str, towards: str) -> Iterator[None]:
        """It still gets that host's packets, and its own to that host are lost."""
        neighbour = (self.addresses[towards], "dev", "wire")
        self.ip(name, "neighbour", "replace", *neighbour, "lladdr", "02:00:00:00:00:01", "nud", "permanent")
        yield
        self.ip(name, "neighbour", "delete", *neighbour)

    def cluster(self, program: Path, path: str, groups: list[Json], routers: str, **tables: Any) -> Cluster:
        """Its requests go to the first of `routers`."""
        nodes = [
            {"name": name, "address": address, "router": name in routers} for name, address in self.addresses.items()
        ]
        env = {"PATH": f"{self.folder}/bin{os.pathsep}{os.environ['PATH']}"}
        ports = {"http": "0.0.0.0:8000", "grpc": "0.0.0.0:8001"}
        cluster = Cluster(program, path, groups, env, **{"node": nodes, "router": ports, **tables})
        cluster.host = self.addresses[routers[0]]
        cluster.port = 8000
        cluster.grpc_port = 8001
        self.stack.callback(cluster.stop)
        return cluster


def listens(address: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0
