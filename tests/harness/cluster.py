"""Runs a real cluster on free loopback ports, for the tests and the benchmarks."""

import contextlib
import http.client
import json
import os
import random
import re
import signal
import socket
import ssl
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import psutil

ROOT = Path(__file__).resolve().parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = str(ROOT / "tests/reference/llama")
BOTH: list[dict[str, Any]] = [{"role": "both"}]
SPLIT: list[dict[str, Any]] = [{"role": "prefill"}, {"role": "decode"}]
# Only ever reached when something is broken.
TIMEOUT_S = float(os.environ.get("TEST_TIMEOUT_S", 180))

Json = dict[str, Any]
T = TypeVar("T")


def build_release() -> Path:
    if given := os.environ.get("CLUSTERCTL"):
        return Path(given)
    subprocess.run(["cargo", "build", "--release", "--quiet"], cwd=ROOT, check=True)
    return TARGET / "release/clusterctl"


def wait_for(condition: Callable[[], T | None], poll_s: float = 0.02) -> T:
    deadline = time.monotonic() + TIMEOUT_S
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("the condition never came true")
        time.sleep(poll_s)
    return result


def free_port() -> int:
    """For a program that cannot take port 0. It is below the range from which the kernel hands ports out."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port := random.SystemRandom().randrange(15000, 32000)))
            return port


def fetch(url: str) -> str:
    with urllib.request.urlopen(url, timeout=TIMEOUT_S) as response:
        return str(response.read().decode())


def to_toml(settings: Json) -> str:
    def table(heading: str, keys: Json) -> str:
        return "\n".join([heading, *(f"{key} = {json.dumps(value)}" for key, value in keys.items())])

    tables = [table(f"[{name}]", keys) for name, keys in settings.items() if isinstance(keys, dict)]
    lists = [table(f"[[{name}]]", keys) for name, each in settings.items() if isinstance(each, list) for keys in each]
    return "\n".join(tables + lists) + "\n"


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    json: Any


class Answer(NamedTuple):
    """What must be the same, bit for bit, however a request was served."""

    token_ids: list[int]
    logprobs: list[float]
    text: str
    usage: Json


class Stream:
    """A streamed completion that has been admitted."""

    def __init__(self, link: http.client.HTTPConnection) -> None:
        self.link = link
        self.response = link.getresponse()
        if self.response.status != 200:
            raise RuntimeError(f"{self.response.status}: {self.response.read().decode()}")
        self.events: list[Json] = []
        self.is_done = False

    def __iter__(self) -> Iterator[Json]:
        while line := self.response.readline():
            if line.startswith(b"data: [DONE]"):
                self.is_done = True
            elif line.startswith(b"data: "):
                self.events.append(json.loads(line[6:]))
                yield self.events[-1]

    def read(self, events: int) -> Self:
        for _ in range(events):
            next(iter(self))
        return self

    def finish(self) -> Answer:
        list(self)
        self.close()
        if not self.is_done:
            raise RuntimeError(f"the stream ended with {self.events[-1:]}")
        choices = [choice for event in self.events for choice in event["choices"]]
        scores = [choice.get("logprobs") or {} for choice in choices]
        return Answer(
            [token for choice in choices for token in choice.get("token_ids") or []],
            [logprob for it in scores for logprob in it.get("token_logprobs", [])]
            + [token["logprob"] for it in scores for token in it.get("content", [])],
            "".join(choice["text"] if "text" in choice else choice["delta"].get("content") or "" for choice in choices),
            {key: self.events[-1]["usage"][key] for key in ("prompt_tokens", "completion_tokens")},
        )

    def close(self) -> None:
        self.response.close()
        self.link.close()


class Cluster:
    def __init__(self, program: Path, path: str, groups: list[Json], env: Mapping[str, str] = {}, **tables: Any):
        """Each of `tables` is a table of cluster.toml, or a list of them."""
        # Not under TMPDIR, which can be too long for a socket's path.
        self.temporary = tempfile.TemporaryDirectory(dir="/tmp")
        self.program = program
        self.folder = Path(self.temporary.name)
        self.env = {**os.environ, "BULKHEAD_RUN_DIR": str(self.folder), "XDG_STATE_HOME": str(self.folder), **env}
        if not isinstance(tables.get("model"), list):
            tables["model"] = {"path": path, **tables.get("model", {})}
        tables["router"] = {"http": "127.0.0.1:0", "grpc": "127.0.0.1:0", **tables.get("router", {})}
        self.settings: Json = {}
        self.edit(**tables, group=groups)
        self.host = "127.0.0.1"
        self.process: subprocess.Popen[bytes] | None = None
        self.port = self.grpc_port = 0
        self.last_log = ""
        self.tls: ssl.SSLContext | None = None

    def edit(self, **tables: Any) -> None:
        """Replaces these tables of cluster.toml."""
        self.settings |= tables
        (self.folder / "cluster.toml").write_text(to_toml(self.settings))

    def launch(self, *arguments: str) -> subprocess.Popen[bytes]:
        with (self.folder / "log").open("wb") as log:
            command = [str(self.program), "up", *arguments]
            self.process = subprocess.Popen(command, cwd=self.folder, env=self.env, stdout=log, stderr=log)
        return self.process

    def start(self, *arguments: str) -> Self:
        process = self.launch(*arguments)

        def greeting() -> re.Match[str] | None:
            if process.poll() is not None:
                raise RuntimeError(f"the cluster did not start: {self.log()}")
            return re.search(r"HTTP is on \S+:(\d+), and gRPC on \S+:(\d+)\.", self.log())

        self.port, self.grpc_port = map(int, wait_for(greeting, 0.005).groups())
        wait_for(lambda: self.get("/ready").status == 200, 0.005)
        return self

    def stop(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.wait()
            self.last_log = self.log()
            self.process = None
        self.temporary.cleanup()

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.stop()
            raise

    def __exit__(self, failure: object, *_: object) -> None:
        self.stop()
        if failure:
            print(self.last_log)

    def log(self) -> str:
        return (self.folder / "log").read_text()

    def run(self, *arguments: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
        command = [str(self.program), *arguments]
        return subprocess.run(
            command, cwd=self.folder, env=self.env, input=stdin, capture_output=True, text=True, timeout=TIMEOUT_S
        )

    def ask(self, *arguments: str) -> str:
        done = self.run(*arguments)
        if done.returncode:
            raise RuntimeError(done.stdout + done.stderr)
        return done.stdout

    def ask_json(self, *arguments: str) -> Json:
        return dict(json.loads(self.ask(*arguments, "--json")))

    def status(self) -> Json:
        return self.ask_json("status")

    def url(self, path: str) -> str:
        return f"http://{self.host}:{self.port}{path}"

    def call(self, path: str, body: Json | bytes | None = None, headers: Mapping[str, str] = {}) -> Reply:
        return read_reply(self.send("POST", path, body, headers))

    def groups(self) -> list[Json]:
        return list(self.status()["groups"])

    def pids(self, group: int) -> list[int]:
        return [rank["pid"] for rank in self.groups()[group]["ranks"]]

    def processes(self) -> list[psutil.Process]:
        """The node supervisor, then its children."""
        assert self.process is not None
        node = psutil.Process(self.process.pid)
        return [node, *node.children()]

    def signal(self, pid: int, number: signal.Signals) -> None:
        """Only ever to a process of this cluster."""
        next(process for process in self.processes() if process.pid == pid).send_signal(number)

    def restart(self, group: int, rank: int) -> None:
        """Kills a rank of a cluster at rest, and waits until it is back."""
        restarts = self.settle()[group]["restarts"]
        self.signal(self.pids(group)[rank], signal.SIGKILL)
        wait_for(lambda: self.groups()[group]["restarts"] > restarts)
        self.settle()

    def settle(self) -> list[Json]:
        """Waits until every group is ready, with no request and no page in use."""

        def at_rest() -> list[Json] | None:
            groups = self.groups()
            figures = {(it["state"], it["queued"], it["running"], it["kv"]["used_tokens"]) for it in groups}
            return groups if figures == {("ready", 0, 0, 0)} else None

        return wait_for(at_rest)

    def send(
        self, method: str, path: str, body: Json | bytes | None = None, headers: Mapping[str, str] = {}
    ) -> http.client.HTTPConnection:
        link = http.client.HTTPConnection(self.host, self.port, timeout=TIMEOUT_S)
        if self.tls:
            link = http.client.HTTPSConnection(self.host, self.port, timeout=TIMEOUT_S, context=self.tls)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        link.request(method, path, data, {"content-type": "application/json", **headers})
        return link

    def get(self, path: str, headers: Mapping[str, str] = {}) -> Reply:
        return read_reply(self.send("GET", path, None, headers))

    def post(self, body: Json | bytes, headers: Mapping[str, str] = {}) -> Reply:
        is_chat = isinstance(body, dict) and "messages" in body
        return self.call("/v1/chat/completions" if is_chat else "/v1/completions", body, headers)

    def stream(self, request: Json, headers: Mapping[str, str] = {}) -> Stream:
        """It is computed afresh, unless it names a `cache_salt`."""
        form = {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
        form["cache_salt"] = os.urandom(8).hex()
        form["logprobs"], route = (True, "/v1/chat/completions") if "messages" in request else (1, "/v1/completions")
        return Stream(self.send("POST", route, {"ignore_eos": True, **form, **request}, headers))

    def answer(self, request: Json, headers: Mapping[str, str] = {}) -> Answer:
        return self.stream(request, headers).finish()

    def answer_from_cache(self, request: Json, headers: Mapping[str, str] = {}) -> tuple[Answer, int]:
        """With its `cached_tokens`."""
        stream = self.stream({"cache_salt": "", **request}, headers)
        return stream.finish(), stream.events[-1]["usage"]["prompt_tokens_details"]["cached_tokens"]

    def flush_cache(self) -> None:
        if (reply := self.call("/flush_cache")).status != 200:
            raise RuntimeError(reply.json)


def read_reply(link: http.client.HTTPConnection) -> Reply:
    try:
        response = link.getresponse()
        return Reply(response.status, response.headers, json.loads(response.read()))
    finally:
        link.close()
