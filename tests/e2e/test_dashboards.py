"""Metrics and alerts, with a real Prometheus, and the Grafana dashboard."""

import json
import subprocess
import threading
import urllib.error
from http.server import BaseHTTPRequestHandler, HTTPServer
from signal import SIGKILL, SIGSTOP
from urllib.parse import parse_qs, urlencode, urlsplit

import pytest

from harness.cluster import SMOLLM2, SPLIT, TINY, fetch, free_port, wait_for
from harness.probes import metrics, probe

CACHED = [{**group, "kv_tokens": 4096, "hicache_ratio": 2} for group in SPLIT]
PREFILL, DECODE = (f'{{engine_type="{role}",group="{role}-0"}}' for role in ("prefill", "decode"))


def test_sglangs_names_have_the_right_values_also_while_a_rank_is_frozen(start):
    cluster = start(TINY, CACHED, telemetry={"metric_prefix": "sglang:"}, admission={"max_queued_requests": 1})
    for prompt in (probe(200, 0)["prompt"], probe(200, 0)["prompt"][:160] + [5] * 640):
        cluster.answer_from_cache({"prompt": prompt, "max_tokens": 5})
    cluster.settle()
    cluster.signal(cluster.pids(0)[0], SIGSTOP)
    stream = cluster.stream(probe(1025, 5))
    assert cluster.post(probe(5, 1)).status == 503
    expected = {
        "prompt_tokens_total": 1000,
        "cached_tokens_total": 160,
        "generation_tokens_total": 10,
        "num_requests_total": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "e2e_request_latency_seconds_count": 2,
        'refused_requests_total{reason="queue_cap"}': 1,
        f"num_running_reqs{PREFILL}": 1,
        f"num_queue_reqs{DECODE}": 0,
        f"token_usage{PREFILL}": 0.25,
        f"num_decode_transfer_queue_reqs{DECODE}": 1,
        f"num_prefill_inflight_queue_reqs{PREFILL}": 0,
        f"hicache_host_total_tokens{PREFILL}": 8192,
        f"hicache_host_used_tokens{PREFILL}": 192 + 784 - 160,
        f"cache_hit_tokens_total{PREFILL}": 160,
        f"kv_transfer_tokens_total{PREFILL}": 208 + 640,
        f"kv_transfer_latency_ms_count{PREFILL}": 2,
        'service_state{service="decode-0",state="ready"}': 1,
    }

    def scrape():
        found = metrics(fetch(cluster.url("/metrics")))
        return found if found[f"sglang:num_decode_transfer_queue_reqs{DECODE}"] else None

    found = wait_for(scrape)
    assert {name: found[f"sglang:{name}"] for name in expected} == expected
    positive = [f"cache_hit_rate{PREFILL}", f"gen_throughput{DECODE}", f"kv_transfer_speed_gb_s_sum{PREFILL}"]
    assert all(found[f"sglang:{name}"] > 0 for name in [*positive, "host_memory_bytes"])
    assert [name for name in found if "gpu" in name] == [] or subprocess.run(["nvidia-smi"]).returncode == 0
    stream.close()


def test_prometheus_scrapes_it_and_has_data_for_every_panel_and_alert(start, tool, tmp_path):
    (tmp_path / "key").write_text("key")
    cluster = start(TINY, CACHED, tenant=[{"name": "a", "key_file": str(tmp_path / "key")}])
    port = free_port()
    targets = [f"127.0.0.1:{cluster.port}", cluster.status()["node_metrics"]]
    (tmp_path / "rules.yml").write_text(cluster.run("dashboard", "--alerts").stdout)
    subprocess.run([tool("promtool"), "check", "rules", "--lint-fatal", tmp_path / "rules.yml"], check=True)
    for target in targets:
        subprocess.run(
            [tool("promtool"), "check", "metrics"], input=fetch(f"http://{target}/metrics"), text=True, check=True
        )
    scrapes = [{"job_name": "bulkhead", "static_configs": [{"targets": targets}]}]
    intervals = {"scrape_interval": "250ms", "evaluation_interval": "250ms"}
    (tmp_path / "config.yml").write_text(
        json.dumps({"global": intervals, "rule_files": ["rules.yml"], "scrape_configs": scrapes})
    )
    panels = json.loads(cluster.run("dashboard").stdout)["panels"]
    assert [it["title"] for it in panels if it["type"] == "row"] == [
        "Node health",
        "Latency",
        "HiCache",
        "Tenants",
        "Failures",
    ]
    queries = [it["expr"] for panel in panels if "GPU" not in panel["title"] for it in panel.get("targets", [])]

    def ask(query):
        try:
            url = f"http://127.0.0.1:{port}/api/v1/query?" + urlencode(
                {"query": query.replace("$__rate_interval", "1m")}
            )
            return [it for it in json.loads(fetch(url))["data"]["result"] if it["value"][1] != "NaN"]
        except urllib.error.URLError as error:
            assert getattr(error, "code", 503) == 503, query

    command = [tool("prometheus"), "--config.file=config.yml", f"--web.listen-address=127.0.0.1:{port}"]
    with subprocess.Popen([*command, "--storage.tsdb.path=data", "--log.level=error"], cwd=tmp_path) as prometheus:
        try:
            wait_for(lambda: cluster.answer(probe(100, 8), {"x-api-key": "key"}) and all(map(ask, queries)), 0.2)
            named = {
                word.split("{")[0]
                for word in (tmp_path / "rules.yml").read_text().replace("(", " ").replace('"', " ").split()
                if word.startswith("bulkhead_")
            }
            assert len(named) > 6 and all(ask(name) for name in named if "gpu" not in name)
            cluster.signal(cluster.pids(1)[0], SIGKILL)
            firing = wait_for(lambda: ask('ALERTS{alertstate="firing"}'))
            assert [(it["metric"]["alertname"], it["metric"]["service"]) for it in firing] == [
                ("BulkheadRestarted", "decode-0")
            ]
        finally:
            prometheus.kill()


def test_the_dashboard_and_alerts_ask_for_the_names_that_the_running_cluster_has(configure):
    cluster = configure().start("--enable-metrics")
    for text in (cluster.ask("dashboard"), cluster.ask("dashboard", "--alerts")):
        assert "sglang:service_state" in text and "bulkhead_" not in text


def test_an_incident_in_which_clients_give_up_and_none_is_refused_fires_an_alert(start, tool, tmp_path):
    cluster = start(SMOLLM2, admission={"first_token_budget": "off"})
    scrapes = []

    def scrape():
        lines = (line.rpartition(" ") for line in fetch(cluster.url("/metrics")).splitlines() if line[0] != "#")
        scrapes.append({series: value for series, _, value in lines})

    scrape(), scrape()
    streams = [cluster.stream(probe(8000, 1, seed)) for seed in range(5)]
    wait_for(lambda: min(it["age_s"] for it in cluster.ask_json("requests")["requests"]) > 1.5)
    scrape()
    [stream.close() for stream in streams]
    cluster.settle()
    scrape()
    series = [{"series": name, "values": " ".join(it.get(name, "_") for it in scrapes)} for name in scrapes[-1]]

    def firing(at, *names):
        samples = [{"labels": f'{{alertname="Bulkhead{name}"}}', "value": 1} for name in names]
        return {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": at, "exp_samples": samples}

    test = {"interval": "15s", "input_series": series}
    test["promql_expr_test"] = [firing("15s"), firing("45s", "ClientsGivingUp")]
    (tmp_path / "rules.yml").write_text(cluster.ask("dashboard", "--alerts"))
    file = {"rule_files": ["rules.yml"], "evaluation_interval": "15s", "tests": [test]}
    (tmp_path / "test.yml").write_text(json.dumps(file))
    subprocess.run([tool("promtool"), "test", "rules", "test.yml"], cwd=tmp_path, check=True)


def test_counters_never_go_back_and_forth_during_a_rolling_restart(start):
    cluster = start()
    readings = []
    cluster.answer(probe(4, 100))
    with subprocess.Popen(
        [cluster.program, "restart", "--rolling", "--yes"], cwd=cluster.folder, env=cluster.env
    ) as it:
        while it.poll() is None:
            found = metrics(fetch(cluster.url("/metrics")))
            readings.append(found["bulkhead_generation_tokens_total"])
    assert it.returncode == 0 and set(readings) == {100}


class Grafana(BaseHTTPRequestHandler):
    """The folder and dashboard routes of Grafana's HTTP API, as its documentation has them."""

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def route(self):
        state = self.server
        (_, _, path, query, _) = urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
        if self.headers["authorization"] != "Bearer token":
            return 401, {"message": "Unauthorized"}
        match self.command, path.removeprefix("/grafana/api/").split("/"):
            case "GET", ["folders"]:
                limit, page = (int(parse_qs(query)[name][0]) for name in ("limit", "page"))
                return 200, state.folders[limit * (page - 1) : limit * page]
            case "POST", ["folders"]:
                state.folders.append({"id": len(state.folders) + 1, "uid": "made", "title": body["title"]})
                return 200, state.folders[-1]
            case "POST", ["dashboards", "db"]:
                uid = body["dashboard"]["uid"]
                folder = body.get(state.folder_field, "")
                if uid in state.dashboards and not body.get("overwrite"):
                    return 412, {"status": "version-mismatch"}
                state.dashboards[uid] = {
                    "dashboard": body["dashboard"],
                    "meta": {"folderUid": folder, "url": f"/d/{uid}"},
                }
                return 200, {"uid": uid, "status": "success"}
            case "GET", ["dashboards", "uid", uid] if uid in state.dashboards:
                return 200, state.dashboards[uid]
        return 404, {"message": "Not found"}

    def do_GET(self):
        self.answer(*self.route())

    do_POST = do_GET


@pytest.fixture
def grafana():
    with HTTPServer(("127.0.0.1", 0), Grafana) as server:
        server.folders = [{"id": n, "uid": f"u{n}", "title": f"Team {n}"} for n in range(1500)]
        server.dashboards = {}
        server.folder_field = "folderUid"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_the_dashboard_is_uploaded_into_its_folder_and_read_back(configure, grafana):
    def upload(folder, token="token"):
        url = f"http://127.0.0.1:{grafana.server_port}/grafana/"
        return configure(env={"GRAFANA_TOKEN": token}).run("dashboard", "--upload", url, "--folder", folder)

    for folder, uid in [('LLM "serving"', "made"), ('LLM "serving"', "made"), ("team 1200", "u1200"), ("u7", "u7")]:
        assert f"(uid {uid})" in upload(folder).stdout
        assert (grafana.dashboards["bulkhead-default"]["meta"]["folderUid"], len(grafana.folders)) == (uid, 1501)
    assert "401 Unauthorized" in upload("u7", "wrong").stderr
    # Older versions know only folderId, and put the dashboard at the root without a word.
    grafana.folder_field = "folderId"
    assert (done := upload("u7")).returncode == 1 and 'and not in "u7"' in done.stderr
