"""The live page, in a real browser."""

from concurrent.futures import ThreadPoolExecutor
from signal import SIGCONT, SIGKILL, SIGSTOP

import pytest
from playwright.sync_api import expect, sync_playwright

from harness.cluster import SPLIT, TIMEOUT_S, TINY, wait_for
from harness.gpu_checks import CARD, UNTUNED
from harness.hosts import Hosts, obstacle
from harness.probes import probe

POOL = {"kv_tokens": 4096}
PAIR = [{**group, **POOL} for group in SPLIT]


@pytest.fixture
def page(tool):
    expect.set_options(timeout=1000 * TIMEOUT_S)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=tool("chromium")).new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert errors == []


def refreshes(page):
    for _ in range(2):
        with page.expect_response("**/ui/data"):
            pass


def test_it_follows_a_failure_and_its_end_and_loads_nothing_from_elsewhere(start, page, tmp_path):
    (model := tmp_path / f"<img src=x>{'long' * 40}").symlink_to(TINY)
    cluster = start(model, PAIR)
    fetched = []
    complaints = []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(cluster.url("/ui/"))
    expect(page.locator("h2").first).to_have_text("Now: healthy")
    expect(page.locator("#diagnosis h2")).to_have_text("No incident since the launch")
    expect(page.locator("#model")).to_have_text(str(model))
    expect(page.locator("#services h2")).to_contain_text(["router", "prefill-0", "decode-0"])
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    cluster.answer(probe(100, 8))
    cluster.signal(cluster.pids(1)[0], SIGKILL)
    expect(page.locator("#diagnosis h2")).to_have_text("Last incident: rank crashed")
    expect(page.locator("#events")).to_contain_text("group decode-0: rank 0 was killed")
    expect(page.locator("#services")).to_contain_text("1 of 1 up, 1 restarts")
    expect(page.locator("#present h2.good")).to_have_text("Now: healthy")
    wait_for(lambda: page.get_by_role("img", name="Time to first token").locator("path").first.get_attribute("d"))

    page.locator("summary").click()
    page.evaluate(
        "getSelection().selectAllChildren(document.querySelector('#events td:last-child').firstChild.parentNode)"
    )
    selected = page.evaluate("getSelection().toString()")
    refreshes(page)
    assert page.evaluate("[document.activeElement.tagName, getSelection().toString()]") == ["SUMMARY", selected]
    assert selected and complaints == [] and all(url.startswith(cluster.url("/ui")) for url in fetched)

    cluster.ask("restart", "--rolling", "--yes")
    refreshes(page)
    expect(page.locator("#diagnosis h2")).to_have_text("Last incident: rank crashed")
    assert cluster.ask_json("diagnose")["verdict"] == "rank_crashed"
    cluster.run("down")
    expect(page.get_by_role("alert")).to_contain_text("Contact is lost")


def test_it_is_not_healthy_while_a_rank_is_down_a_group_stalls_or_the_cluster_drains(start, page, variant):
    model = variant()
    cluster = start(model, PAIR, supervision={"watchdog": "1h", "drain_timeout": "1h", "max_restarts": 1})
    page.goto(cluster.url("/ui"))
    (rank,) = cluster.pids(0)
    cluster.signal(rank, SIGSTOP)
    stream = cluster.stream(probe(100, 8))
    expect(page.locator("#present h2.bad")).to_be_visible()
    with ThreadPoolExecutor() as pool:
        down = pool.submit(cluster.run, "down")
        expect(page.locator("#present h2.bad")).to_have_text("Now: draining")
        cluster.signal(rank, SIGCONT)
        assert stream.finish() and down.result().returncode == 0

    cluster.process.wait()
    page.goto(cluster.start().url("/ui"))
    next(iter((cluster.folder / model).glob("*.safetensors"))).unlink()
    cluster.signal(cluster.pids(1)[0], SIGKILL)
    expect(page.locator("#present")).to_contain_text("decode-0 is out of service; rank 0 is down")
    expect(page.locator("#services")).to_contain_text("rank 0 is down")


def test_a_groups_history_keeps_its_name_when_another_is_put_before_it(start, page):
    cluster = start(TINY, [{"name": "old", **POOL}])
    page.goto(cluster.url("/ui"))
    lines = page.get_by_role("img", name="KV pool in use").locator("path")
    wait_for(lambda: lines.count() and (lines.first.get_attribute("d") or "").count(" ") > 2)
    cluster.edit(group=[{"name": "new", **POOL}, {"name": "old", **POOL}])
    cluster.ask("apply", "--yes")
    expect(page.locator("#services h2")).to_contain_text(["new", "old"])
    refreshes(page)
    new, old = (len(line.get_attribute("d")) for line in lines.all()[-2:])
    assert 0 < new < old


def test_it_shows_each_tenants_traffic(configure, page):
    cluster = configure(tenant=[{"name": "red", "key_file": "red", "tokens_per_minute": 100}])
    (cluster.folder / "red").write_text("secret")
    page.goto(cluster.start().url("/ui"))
    page.locator("#key").fill(next(cluster.folder.glob("*/default/admin.key")).read_text().strip())
    page.keyboard.press("Enter")
    [cluster.post(probe(tokens, 5) | {"ignore_eos": True}, {"x-api-key": "secret"}) for tokens in (30, 200)]
    expect(page.locator("#tenants td")).to_have_text(["red", "2", "1", "0", "30", "5"])
    assert "secret" not in page.content()


def test_beyond_loopback_it_takes_the_admin_key_that_was_made_and_survives_a_curly_quote(start, page, tmp_path):
    (tmp_path / "keys").write_text("api-key\n")
    cluster = start(router={"http": "0.0.0.0:0", "api_key_file": str(tmp_path / "keys")})
    (made,) = cluster.folder.glob("bulkhead-*/default/admin.key")
    page.goto(cluster.url("/ui"))
    for key, answer in [("“key”", "curly quote"), ("api-key", "admin key"), (made.read_text(), "Now: healthy")]:
        page.locator("#key").fill(key.strip())
        page.keyboard.press("Enter")
        expect(page.locator("#problem:visible, #present:visible")).to_contain_text(answer)


def test_beyond_loopback_with_no_key_at_all_it_says_what_it_needs(start, page):
    page.goto(start(router={"http": "0.0.0.0:0"}).url("/ui"))
    expect(page.get_by_role("alert")).to_contain_text("router.admin_key_file")


def test_it_has_a_row_for_each_card_in_use(on_twin, page, tmp_path):
    page.goto(on_twin(groups=[{**CARD, "device": "cuda:1"}], model=UNTUNED).start().url("/ui"))
    router = page.locator("#services article").first
    expect(router).to_contain_text("cuda:175% busy, 2 GiB, 61 °C")
    assert "cuda:0" not in router.inner_text()
    (tmp_path / "card-is-lost").touch()
    expect(router).to_contain_text("no reading")


def test_it_shows_a_lost_node_and_the_same_incident_as_diagnose(program, tool, request, tmp_path):
    if why := obstacle():
        pytest.skip(why)
    (tmp_path / "admin").write_text("admin-key\n")
    router = {"http": "0.0.0.0:8000", "grpc": "0.0.0.0:8001", "admin_key_file": str(tmp_path / "admin")}
    groups = [{"name": name, "node": name, **POOL} for name in "ab"]
    with Hosts("ab") as hosts:
        cluster = hosts.cluster(program, TINY, groups, "a", router=router, supervision={"watchdog": "3s"})
        cluster.ask("up", "--detach")
        # The browser has to start among the hosts.
        page = request.getfixturevalue("page")
        page.goto(cluster.url("/ui"))
        page.locator("#key").fill("admin-key")
        page.keyboard.press("Enter")
        cluster.ask_json("drill", "--group", "b")
        expect(page.locator("#diagnosis h2")).to_have_text("Last incident: rank crashed")
        hosts.kill("b")
        expect(page.locator("#present h2.bad")).to_have_text("Now: unreachable")
        expect(page.locator("#services")).to_contain_text("their node does not answer")
        expect(page.locator("#diagnosis")).to_contain_text("node b cannot be reached")
