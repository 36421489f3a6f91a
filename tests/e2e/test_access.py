"""Who may call what: keys, TLS, and pages on other origins."""

import http.client
import ssl
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

import bulkhead
from probes import probe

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


def test_beyond_loopback_admin_calls_are_closed_until_there_is_an_admin_key(start, keys):
    cluster = start(router={"http": "0.0.0.0:0", "api_key_file": keys["api_key_file"]})
    assert admin_statuses(cluster, "api-key") == {403}


def test_one_key_cannot_be_both_kinds(configure, keys):
    done = configure(router={**keys, "admin_key_file": keys["api_key_file"]}).run("check")
    assert done.returncode and "also an API key" in done.stderr


def test_the_live_page_asks_for_the_admin_key(start, keys, tool):
    cluster = start(router=keys)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=tool("chromium")).new_page()
        page.goto(cluster.url("/ui"))
        page.locator("#key").fill("admin-key")
        page.keyboard.press("Enter")
        expect(page.locator("#diagnosis h2")).to_have_text("Diagnosis: healthy")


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
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    cluster = configure(router={"tls_cert_file": str(certificate), "tls_key_file": str(key)})
    cluster.tls = ssl.create_default_context(cafile=certificate)
    cluster.start()
    assert cluster.answer(probe(4, 8)) == tiny.answer(probe(4, 8))
    assert bulkhead.Client(f"127.0.0.1:{cluster.grpc_port}", authority=certificate.read_bytes()).tokenize("ab")
    assert cluster.run("chat", "--max-tokens", "2", "Hi").returncode == 0
    cluster.tls = None
    with pytest.raises((OSError, http.client.HTTPException)):
        cluster.get("/health")

    key.write_text(certificate.read_text())
    assert "key" in cluster.run("check").stderr
