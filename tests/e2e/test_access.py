"""Who may call what: keys, TLS, and pages on other origins."""

import http.client
import re
import ssl
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

import bulkhead
from harness.cluster import SMOLLM2, wait_for
from harness.probes import probe

ADMIN_CALLS = [("POST", "/flush_cache", None), ("POST", "/abort_request", b'{"rid": "x"}')]
ADMIN_CALLS += [("GET", "/server_info", None), ("GET", "/ui/data", None)]


def admin_statuses(cluster, key):
    return {cluster.send(*call, {"authorization": f"Bearer {key}"}).getresponse().status for call in ADMIN_CALLS}


@pytest.fixture
def keys(tmp_path):
    for name in ("api", "admin"):
        (tmp_path / name).write_text(f"{name}-key\n")
    return {f"{name}_key_file": str(tmp_path / name) for name in ("api", "admin")}


@pytest.mark.parametrize(("has_keys", "cached"), [(True, [0, 0, 32, 32, 0]), (False, [0, 32, 32, 32, 0])])
def test_each_key_that_is_checked_has_a_cache_of_its_own(start, tmp_path, has_keys, cached):
    (tmp_path / "keys").write_text("a\nb\n")
    cluster = start(router={"api_key_file": str(tmp_path / "keys")} if has_keys else {})

    def cached_tokens(key, salt=""):
        reply = cluster.post({**probe(40, 1), "cache_salt": salt}, {"authorization": f"Bearer {key}"})
        return reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [*map(cached_tokens, "abab"), cached_tokens("a", "other")] == cached


def test_admin_calls_take_the_admin_key_alone_and_it_generates_nothing(start, keys):
    cluster = start(router=keys)
    assert [admin_statuses(cluster, key) for key in ("", "api-key", "admin-key")] == [{401}, {401}, {200}]
    statuses = [
        cluster.post(probe(2, 1), {"authorization": f"Bearer {key}"}).status for key in ("api-key", "admin-key")
    ]
    assert statuses == [200, 401]
    address = f"127.0.0.1:{cluster.grpc_port}"
    assert bulkhead.Client(address, api_key="api-key").model().vocabulary_size == 320
    with pytest.raises(bulkhead.Unauthenticated):
        bulkhead.Client(address, api_key="admin-key").generate("a")


@pytest.mark.parametrize("http", ["127.0.0.1:0", "0.0.0.0:0"])
def test_an_api_key_is_no_admin_key_and_the_launch_says_where_one_is(start, keys, http):
    cluster = start(router={"http": http, "api_key_file": keys["api_key_file"]})
    made = Path(wait_for(lambda: re.search(r"has been made, and is in (\S+)\.", cluster.log()))[1])
    assert [admin_statuses(cluster, key) for key in ("api-key", made.read_text().strip())] == [{401}, {200}]
    assert made.stat().st_mode & 0o777 == 0o600 and str(made) in cluster.ask("status")


def test_beyond_loopback_with_no_keys_admin_calls_are_closed(start):
    assert admin_statuses(start(router={"http": "0.0.0.0:0"}), "any") == {403}


def test_keys_change_at_once_with_no_restart_and_an_edit_wins_over_the_flag(configure, tmp_path):
    cluster = configure().start("--api-key", "old-secret")

    def statuses():
        keys = ({"authorization": f"Bearer {it}-secret"} for it in ("old", "new", "newer"))
        return [cluster.post(probe(40, 1), key).status for key in keys]

    pids = [process.pid for process in cluster.processes()]
    cluster.edit(router={**cluster.settings["router"], "api_key_file": str(tmp_path / "keys")})
    for text, expected in [("new-secret # Ann's\n", [401, 200, 401]), ("newer-secret\nnew-secret", [401, 200, 200])]:
        (tmp_path / "keys").write_text(text)
        shown = cluster.ask("apply", "--yes")
        assert "router.api_key_file" in shown and "secret" not in shown and statuses() == expected
    assert [process.pid for process in cluster.processes()] == pids
    assert cluster.settle()[0]["kv"]["cached_tokens"] == 2 * 32


def test_many_long_choices_leave_room_for_another_key(start, tmp_path):
    (tmp_path / "keys").write_text("loud\nquiet\n")
    cluster = start(SMOLLM2, [{"max_running_requests": 8}], router={"api_key_file": str(tmp_path / "keys")})
    request = {**probe(4, 8000), "n": 256, "priority": 2**31 - 1}
    with closing(cluster.stream(request, {"authorization": "Bearer loud"})):
        wait_for(lambda: cluster.groups()[0]["running"] == 8)
        assert cluster.post(probe(4, 4), {"authorization": "Bearer quiet"}).status == 200


def test_one_key_cannot_be_both_kinds(configure, keys):
    done = configure(router={**keys, "admin_key_file": keys["api_key_file"]}).run("check")
    assert done.returncode and "also an API key" in done.stderr


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://elsewhere.example"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"host": "rebound.example", "origin": "http://rebound.example"}, 403),
        ({"host": "rebound.example"}, 403),
        ({"host": "localhost:80", "origin": "http://localhost:80"}, 200),
    ],
    ids=str,
)
def test_only_the_servers_own_pages_can_drive_it(tiny, headers, status):
    assert (tiny.post(probe(2, 1), headers).status, tiny.get("/flush_cache", headers).status) == (status, status)


def test_a_listed_origin_and_a_listed_name_are_served(start):
    cluster = start(router={"allowed_origins": ["https://Chat.example/"], "allowed_hosts": ["llm.internal"]})
    origin = {"origin": "https://chat.example", "access-control-request-headers": "authorization"}
    preflight = cluster.send("OPTIONS", "/v1/completions", None, origin).getresponse()
    assert (preflight.status, preflight.headers["access-control-allow-headers"]) == (204, "authorization")
    assert cluster.post(probe(2, 1), origin).headers["access-control-allow-origin"] == "https://chat.example"
    assert cluster.post(probe(2, 1), {"host": "LLM.internal:8000"}).status == 200


def test_tls_covers_both_ports_and_the_commands_still_work(configure, tiny, tmp_path):
    certificate = tmp_path / "certificate.pem"
    key = tmp_path / "key.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    make = [*make.split(), "-out", certificate, "-keyout", key]
    subprocess.run(make, check=True, capture_output=True)
    cluster = configure(router={"tls_cert_file": str(certificate), "tls_key_file": str(key)})
    cluster.tls = ssl.create_default_context(cafile=certificate)
    cluster.start()
    assert cluster.answer(probe(4, 8)) == tiny.answer(probe(4, 8))
    assert bulkhead.Client(f"127.0.0.1:{cluster.grpc_port}", authority=certificate.read_bytes()).tokenize("ab")
    assert cluster.run("chat", "--max-tokens", "2", "Hi").returncode == 0
    pids = [process.pid for process in cluster.processes()]
    subprocess.run(make, check=True, capture_output=True)
    cluster.ask("apply", "--yes")
    cluster.tls = ssl.create_default_context(cafile=certificate)
    assert cluster.get("/health").status == 200 and [process.pid for process in cluster.processes()] == pids
    cluster.tls = None
    with pytest.raises((OSError, http.client.HTTPException)):
        cluster.get("/health")

    key.write_text(certificate.read_text())
    assert "key" in cluster.run("check").stderr
