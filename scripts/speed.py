#!/usr/bin/env python3
"""Runs load.py's workloads on OpenAI-compatible servers on this machine, and sets their rates beside the ceilings."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from load import Load

WORKLOADS = ("decode", "long", "prefill", "batch", "chat")
# vLLM spins on a core for a second after its last request.
SETTLE_S = 2


def machine_limits(march: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("limits.c")
        program = f"{folder}/limits"
        flags = ["-O3", f"-march={march}", "-fopenmp", "-ffp-contract=fast"]
        subprocess.run(["cc", *flags, source, "-o", program], check=True)
        time.sleep(SETTLE_S)
        # Unbound threads can land on one core, which halves the ceilings and doubles every share.
        return dict(json.loads(subprocess.check_output([program], env={**os.environ, "OMP_PROC_BIND": "true"})))


def settled_rate(load: Load, workload: str) -> float:
    time.sleep(SETTLE_S)
    return float(getattr(load, workload)())


def ceilings(limits: dict[str, float], config: dict[str, Any], context: int) -> dict[str, float]:
    """The most that a machine could do for a dense model in bf16, from its bandwidth and its arithmetic rate."""
    bandwidth = limits["read_gb_s"] * 1e9
    flops = max(limits["f32_gflop_s"], limits["bf16_gflop_s"]) * 1e9
    layers = config["num_hidden_layers"]
    hidden = config["hidden_size"]
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or hidden // heads
    queries = heads * head_size
    keys = config.get("num_key_value_heads", heads) * head_size
    # A weight is two bytes to read, and two operations for each token.
    body = 2 * layers * hidden * (2 * queries + 2 * keys + 3 * config["intermediate_size"])
    whole = body + 2 * hidden * config["vocab_size"]
    position_flop = 4 * layers * queries
    position_bytes = 4 * layers * keys

    def prompt_s(tokens: int, mean_position: int) -> float:
        return float(tokens * (body + position_flop * mean_position) / flops)

    def step_s(streams: int, position: int) -> float:
        arithmetic_s = streams * (whole + position_flop * position) / flops
        return float(max(arithmetic_s, (whole + streams * position * position_bytes) / bandwidth))

    return {
        "decode": 1 / step_s(1, context + 64),
        "long": 1 / step_s(1, 8064),
        "prefill": 2048 / prompt_s(2048, 1024),
        "batch": 4096 / (prompt_s(32 * 256, 128) + 256 * step_s(16, 320)),
        "chat": 32 / (prompt_s(512, 256) + prompt_s(32 * 96, 704) + 128 * step_s(8, 770)),
    }


def report(
    loads: Sequence[Load],
    config: dict[str, Any],
    workloads: Iterable[str] = WORKLOADS,
    rounds: int = 1,
    march: str = "native",
) -> None:
    """A shared machine drifts, so the servers and the limits are measured in turn, and each figure is a median."""
    print("| workload |", *(f"port {load.port} |" for load in loads), "ceiling | first's share | GB/s | GFLOP/s |")
    print("|---" * (len(loads) + 5) + "|")
    for name in workloads:
        turns = [(machine_limits(march), [settled_rate(load, name) for load in loads]) for _ in range(rounds)]
        limits = {key: statistics.median(limits[key] for limits, _ in turns) for key in turns[0][0]}
        samples = list(zip(*(rates for _, rates in turns), strict=True))
        rates = " | ".join(f"{statistics.median(it):.4g} ({min(it):.4g} to {max(it):.4g})" for it in samples)
        ceiling = ceilings(limits, config, loads[0].context)[name]
        share = statistics.median(samples[0]) / ceiling
        flops = max(limits["f32_gflop_s"], limits["bf16_gflop_s"])
        print(f"| {name} | {rates} | {ceiling:.4g} | {share:.0%} | {limits['read_gb_s']:.1f} | {flops} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ports", type=int, nargs="+", help="servers of the same model")
    parser.add_argument("config", type=Path, help="that model's config.json")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--rounds", type=int, choices=range(1, 101), default=3, metavar="1-100")
    parser.add_argument("--context", type=int, default=128, help="the prompt tokens of `decode`")
    parser.add_argument("--march", default="native", help="`haswell` gives the ceilings of AVX2")
    options = parser.parse_args()
    servers = [Load(port, context=options.context) for port in options.ports]
    report(servers, json.loads(options.config.read_bytes()), options.workloads, options.rounds, options.march)
