import contextlib
import fcntl
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from harness import gpu_checks, scripted, tools, twin
from harness.cluster import BOTH, SMOLLM2, SPLIT, TARGET, TINY, Cluster
from harness.probes import probe

PROGRAM = Path(os.environ.get("CLUSTERCTL", TARGET / "debug/clusterctl"))
# The tests mean the same on a machine that has cards.
os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session")
def program():
    return PROGRAM


@pytest.fixture
def configure():
    """Makes clusters that have not been started, and ends them after the test."""
    with contextlib.ExitStack() as stack:

        def configure(path=TINY, groups=BOTH, **tables):
            cluster = Cluster(PROGRAM, str(path), groups, **tables)
            stack.callback(lambda: print(cluster.last_log))
            stack.callback(cluster.stop)
            return cluster

        yield configure


@pytest.fixture
def start(configure):
    return lambda *arguments, **tables: configure(*arguments, **tables).start()


@pytest.fixture(scope="session")
def smol():
    """The default cluster. Tests that share it must leave it unharmed."""
    # Admission is on, but no machine is slow or busy enough for it to refuse.
    with Cluster(PROGRAM, SMOLLM2, SPLIT, admission={"first_token_budget": "24h"}) as cluster:
        yield cluster
        assert [group["restarts"] for group in cluster.settle()] == [0, 0]


@pytest.fixture(scope="session")
def tiny():
    """The plain run that every other way of serving the tiny model must equal."""
    with Cluster(PROGRAM, TINY, BOTH) as cluster:
        yield cluster
        assert [group["restarts"] for group in cluster.settle()] == [0]


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """A model that gives these answers, behind the API keys "one" and "two"."""
    folder = tmp_path_factory.mktemp("agent")
    answers = {
        "hello": "Hello there, and welcome.",
        "done": "It is 21 degrees outside.",
        "think": "<think>Let me see now.</think>The answer is four.",
        "weather": "<think>A tool knows.</think>I will look." + scripted.call("get_weather", city="Zürich"),
        "twice": scripted.call("get_weather", city="Oslo") + scripted.call("get_weather", city="Lima"),
        "patch": scripted.call("patch", input='*** Begin\n"quoted"'),
        "spaced": scripted.call("crm__find", customer=7),
        "search": scripted.call("tool_search", query="customers"),
        "json": '{"city": "Quito", "degrees": 14}',
    }
    (folder / "keys").write_text("one\ntwo\n")
    tables = {"model": {"name": "scripted"}, "router": {"api_key_file": str(folder / "keys")}}
    with Cluster(
        PROGRAM, str(scripted.build(folder / "model", answers)), [{"kv_tokens": 1 << 17}], **tables
    ) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def cases(tiny):
    """For a `Traffic`."""
    return [(request, tiny.answer(request)) for request in (probe(40, 48, 1), probe(200, 32, 2), probe(17, 64, 3))]


@pytest.fixture
def upgrade(tmp_path):
    """The same program in a file that differs."""
    path = Path(shutil.copy(PROGRAM, tmp_path / "upgrade"))
    with path.open("ab") as file:
        file.write(b"\0")
    return path


@pytest.fixture(scope="session")
def tool():
    def tool(name):
        if not (path := tools.find(name)):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed; see scripts/tools.py")
        return path

    return tool


@pytest.fixture
def variant(tmp_path):
    """A tiny model, with some of its files replaced."""

    def variant(base=TINY, **files):
        folder = shutil.copytree(base, tempfile.mkdtemp(dir=tmp_path), dirs_exist_ok=True)
        for stem, text in files.items():
            next(Path(folder).glob(f"{stem}.*")).write_text(text)
        return folder

    return variant


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """The host twin. Every worker shares it, and with it the compiled kernels and their tuning."""
    if sys.platform != "linux":
        pytest.skip("NVIDIA's libraries are for Linux")
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "twin"
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            twin.build(folder)
    return folder


@pytest.fixture(scope="session")
def plain(built):
    """What the plain kernels give on the twin, launched one by one."""
    env = twin.environment(built, built)
    return gpu_checks.plain_run(lambda path, groups, **tables: Cluster(PROGRAM, path, groups, env, **tables))


@pytest.fixture
def on_twin(configure, built, tmp_path):
    def on_twin(path=TINY, groups=(gpu_checks.CARD,), cards="90 90 90", without="", faults=(), env=None, **tables):
        [(tmp_path / fault).touch() for fault in faults]
        # The twin is slow, and only the tests of the watchdog are about time.
        tables = {"admission": {"first_token_budget": "off"}, "supervision": {"watchdog": "2min"}, **tables}
        usual = twin.environment(built, tmp_path, cards, [name for name in twin.USUAL if name != without])
        return configure(path, list(groups), env=usual | (env or {}), **tables)

    yield on_twin
    assert not (tmp_path / "saw-misuse").exists()
