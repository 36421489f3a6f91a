#!/usr/bin/env python3
"""Kills and freezes real ranks under streaming load. No request may fail or change, and nothing may leak."""

import argparse
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from signal import SIGKILL, SIGSTOP

from harness.cluster import SMOLLM2, Answer, Cluster, Json, build_release, wait_for
from harness.probes import probe

# The pools are small, so that pages are evicted to the host and loaded back.
TIERS = {"kv_tokens": 1024, "hicache_ratio": 2}
GROUPS = [{"role": "prefill", "tp": 2, **TIERS}, {"role": "decode", "tp": 3, **TIERS}]
CLIENTS = 4
ROUNDS = 4
# Allocators settle by this much, and then no further.
MEMORY_SLACK_MB = 40


def strike(cluster: Cluster, rng: random.Random) -> None:
    """One fault, at a random moment. It may well land while the last is still being repaired."""
    time.sleep(rng.random() * 2)
    group = rng.randrange(len(GROUPS))
    rank = rng.randrange(len(cluster.pids(group)))
    pid = wait_for(lambda: cluster.pids(group)[rank])
    cluster.signal(pid, rng.choice([SIGKILL, SIGSTOP]))
    wait_for(lambda: cluster.pids(group)[rank] != pid)


def stream(cluster: Cluster, cases: list[tuple[Json, Answer]], is_over: threading.Event, seed: int) -> int:
    rng = random.Random(seed)
    served = 0
    try:
        while not is_over.is_set():
            request, quiet = rng.choice(cases)
            if cluster.answer({**request, "cache_salt": str(rng.randrange(8))}) != quiet:
                raise RuntimeError(f"the output changed for {request}")
            served += 1
    finally:
        is_over.set()
    return served


def measure(cluster: Cluster, cases: list[tuple[Json, Answer]]) -> tuple[float, int]:
    """Memory and open files at rest, once every rank has done the same work."""
    cluster.settle()
    for request, _ in cases:
        cluster.answer(request)
    cluster.settle()
    time.sleep(2)
    processes = cluster.processes()
    return sum(it.memory_info().rss for it in processes) / 1e6, sum(it.num_fds() for it in processes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    marks = []
    requests = [probe(length, 48, seed) for seed, length in enumerate((5, 20, 33, 64, 100, 150))]
    with Cluster(build_release(), SMOLLM2, GROUPS, supervision={"max_restarts": 1000, "watchdog": "1s"}) as cluster:
        cases = [(request, cluster.answer(request)) for request in requests]
        for number in range(ROUNDS):
            is_over = threading.Event()
            faults = len(range(number, options.faults, ROUNDS))
            with ThreadPoolExecutor(CLIENTS) as pool:
                clients = [pool.submit(stream, cluster, cases, is_over, rng.getrandbits(32)) for _ in range(CLIENTS)]
                try:
                    for _ in range(faults):
                        if not is_over.is_set():
                            strike(cluster, rng)
                finally:
                    is_over.set()
            served = sum(client.result() for client in clients)
            marks.append(measure(cluster, cases))
            print(f"{faults} faults, {served} identical streams; at rest {marks[-1][0]:.0f} MB, {marks[-1][1]} files")
        print(f"{sum(group['restarts'] for group in cluster.settle())} restarts, and no page in use")
    (first_mb, first_files) = marks[0]
    (last_mb, last_files) = marks[-1]
    if last_mb > first_mb + MEMORY_SLACK_MB or last_files > first_files:
        sys.exit("memory or open files grew")


if __name__ == "__main__":
    main()
