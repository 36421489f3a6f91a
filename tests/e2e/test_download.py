"""Downloads, from a stand-in for the hub that can be made to misbehave."""

import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from harness.cluster import TINY
from harness.probes import probe

SHARD = "model-00002-of-00003.safetensors"
COMMITS = {"main": "c" * 40, "c" * 40: "c" * 40, "refs%2Fpr%2F1": "d" * 40, "d" * 40: "d" * 40}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.name = self.path.rpartition("/")[2]
        path = Path(TINY, self.name)
        revision = self.path.split("/")[-2]
        if self.server.refusals or self.path.startswith("/owner/moved/"):
            self.send_response(self.server.refusals.pop() if self.server.refusals else 307)
            self.send_header("location", self.server.env["HF_ENDPOINT"] + self.path.replace("moved", "tiny"))
            self.send_header("retry-after", "0")
            return self.end_headers()
        if not (self.path.startswith("/owner/tiny/resolve/") and path.exists() and revision in COMMITS):
            return self.send_error(404)
        whole = path.read_bytes()
        offset = int(self.headers.get("range", "bytes=0-")[6:-1])
        self.send_response(206 if offset else 200)
        self.send_header("x-repo-commit", COMMITS[revision])
        self.send_header("etag", f'"{hashlib.sha256(whole).hexdigest()}"')
        self.send_header("content-length", str(len(whole) - offset))
        self.end_headers()
        return whole[offset:]

    def do_GET(self):
        if (body := self.do_HEAD()) is not None:
            self.server.requests.append((self.name, self.headers["range"], self.headers["authorization"]))
            self.wfile.write(self.server.damage(body) if self.name == SHARD else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests = []
        server.refusals = []
        server.damage = lambda body: body
        server.cache = tmp_path / "hub"
        server.env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(server.cache)}
        server.env |= {"HF_TOKEN": "secret", "HF_HUB_OFFLINE": "0"}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_model_is_downloaded_once_and_then_served_from_the_cache(start, hub, tiny):
    assert start("owner/tiny", env=hub.env).answer(probe(20, 8)) == tiny.answer(probe(20, 8))
    assert {token for *_, token in hub.requests} == {"Bearer secret"}
    hub.requests.clear()
    start("owner/tiny", env=hub.env)
    assert not hub.requests


def test_an_interrupted_download_leaves_nothing_that_looks_whole_and_is_resumed(configure, hub):
    cluster = configure("owner/tiny", env=hub.env)
    pieces = iter([1000] * 8)
    hub.damage = lambda body: body[: next(pieces, 0)]
    done = cluster.run("up")
    assert done.returncode == 1 and f"cannot download {SHARD}" in done.stderr
    assert not list(hub.cache.glob(f"**/{SHARD}")) and not list(hub.cache.glob("**/refs/main"))
    hub.damage = lambda body: body
    cluster.start()
    assert [offset for name, offset, _ in hub.requests if name == SHARD][-1] == "bytes=8000-"


def test_a_corrupt_download_is_thrown_away(configure, hub):
    hub.damage = lambda body: bytes(len(body))
    assert "checksum" in configure("owner/tiny", env=hub.env).run("up").stderr
    assert not list(hub.cache.glob(f"**/{SHARD}")) and not list(hub.cache.glob("**/*.incomplete"))


def test_a_model_that_cannot_be_had_is_named(configure, hub):
    assert "no such model" in configure("owner/other", env=hub.env).run("up").stderr
    assert "HF_HUB_OFFLINE" in configure("owner/tiny", env={**hub.env, "HF_HUB_OFFLINE": "1"}).run("up").stderr
    assert not hub.requests


def test_a_busy_hub_is_tried_again_and_a_model_that_has_moved_is_followed(start, hub):
    hub.refusals += [429, 503, 429]
    assert start("owner/moved", env=hub.env).post(probe(4, 1)).status == 200 and not hub.refusals


def test_a_cache_that_another_tool_filled_serves_when_the_hub_fails_or_nothing_can_be_recorded(start, hub):
    start("owner/tiny", env=hub.env).stop()
    (markers,) = hub.cache.glob("*/.no_exist")
    shutil.rmtree(markers)
    hub.refusals += [503]
    assert "is served as the cache has it" in start("owner/tiny", env=hub.env).log()
    # Unlike a folder's mode, this stops root too.
    markers.touch()
    assert start("owner/tiny", env=hub.env).post(probe(4, 1)).status == 200


def test_a_revision_is_pinned_and_the_token_may_be_in_a_file(configure, hub, tmp_path):
    (tmp_path / "token").write_text("from-file\n")
    env = {**hub.env, "HF_TOKEN": "", "HF_TOKEN_PATH": str(tmp_path / "token")}
    configure("owner/tiny", env=env, model={"revision": "refs/pr/1"}).start()
    assert [it.name for it in hub.cache.glob("*/snapshots/*")] == ["d" * 40]
    assert {token for *_, token in hub.requests} == {"Bearer from-file"}
    configure("owner/tiny", env={**env, "HF_HUB_OFFLINE": "1"}).start("--revision", "d" * 40)
    assert 'no revision "v9"' in configure("owner/tiny", env=env).run("up", "--revision", "v9").stderr
    assert "a branch, a tag or a commit" in configure("owner/tiny", env=env).run("up", "--revision", "../x").stderr
