#!/usr/bin/env python3
"""Kills a rank under traffic, and saves the live page and that request's trace as docs/ui.png and docs/trace.png."""

import time
from concurrent.futures import ThreadPoolExecutor
from signal import SIGKILL

from playwright.sync_api import sync_playwright

from harness import tools
from harness.cluster import ROOT, SMOLLM2, SPLIT, Cluster, build_release
from harness.jaeger import jaeger
from load import Load

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
GROUPS = [{**group, "kv_tokens": 8192, "hicache_ratio": 2} for group in SPLIT]


def converse(load: Load) -> None:
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(load.converse, [load.prompt(500) for _ in range(4)], [5] * 4))


def main() -> None:
    with jaeger() as (otlp, jaeger_url), Cluster(build_release(), SMOLLM2, GROUPS, telemetry={"otlp": otlp}) as cluster:
        load = Load(cluster.port)
        (victim,) = cluster.pids(1)
        converse(load)
        request = {"prompt": load.prompt(300), "max_tokens": 80}
        stream = cluster.stream(request, {"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01"}).read(40)
        cluster.signal(victim, SIGKILL)
        stream.finish()
        converse(load)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=tools.find("chromium"))
            for name, url, height in [("ui", cluster.url("/ui"), 600), ("trace", f"{jaeger_url}/trace/{TRACE}", 740)]:
                page = browser.new_page(viewport={"width": 1280, "height": height})
                page.goto(url)
                time.sleep(2)
                page.screenshot(path=ROOT / f"docs/{name}.png", full_page=True)
        print(cluster.run("diagnose").stdout)


if __name__ == "__main__":
    main()
