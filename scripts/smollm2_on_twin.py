#!/usr/bin/env python3
"""Serves the real SmolLM2-135M through the tuned CUDA path, on the host twin as sm_90. It is too slow for CI."""

import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

import harness.cluster
from harness import twin
from harness.cluster import SMOLLM2, Cluster, build_release
from harness.gpu_checks import require
from harness.probes import probe, reference, scores

LONGEST_CASE_TOKENS = 100
GROUP = {"device": "cuda:0", "kv_tokens": 1024, "max_chunk_tokens": 28, "max_running_requests": 4}


def check(cluster: Cluster) -> None:
    require("tuned the kernels" in cluster.log() and "dropped" not in cluster.log(), "tuning went wrong")
    expected = reference("smollm2-135m.json")
    cases = [case for case in expected["cases"] if len(case["ids"]) <= LONGEST_CASE_TOKENS]
    pairs = [pair for case in cases for pair in zip(scores(cluster, case["ids"])[1:], case["logprobs"], strict=True)]
    error = mean(abs(got - wanted) for got, wanted in pairs)
    limit = expected["bf16_error"]
    print(
        f"parity: off by {error:.4f} over {len(pairs)} tokens of {len(cases)} cases; the limit is {limit:.4f}",
        flush=True,
    )
    require(error <= limit, "parity")

    request = probe(9, 8, 1)
    others = [probe(3, 8, 2), probe(18, 6, 3)]
    alone = cluster.answer(request)
    with ThreadPoolExecutor() as pool:
        require(next(pool.map(cluster.answer, [request, *others])) == alone, "the output differs in a crowd")
    print(f"the same bits in a crowd: {alone.token_ids}", flush=True)

    cluster.settle()
    stream = cluster.stream(request).read(3)
    cluster.signal(cluster.pids(0)[0], signal.SIGKILL)
    require(stream.finish() == alone and cluster.settle()[0]["restarts"] == 1, "the output differs after a kill")
    print("the same bits through a killed rank")


def main() -> None:
    program = build_release()
    started = time.monotonic()
    harness.cluster.TIMEOUT_S = 3600
    with tempfile.TemporaryDirectory() as name:
        twin.build(folder := Path(name))
        slow = {"admission": {"first_token_budget": "off"}, "supervision": {"watchdog": "1h", "recovery_timeout": "1h"}}
        with Cluster(program, SMOLLM2, [GROUP], twin.environment(folder, folder), **slow) as cluster:
            print(cluster.log(), flush=True)
            check(cluster)
        require(not (folder / "saw-misuse").exists(), "the twin was misused")
    print(f"It took {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
