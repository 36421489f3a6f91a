#!/usr/bin/env python3
"""Checks the CUDA back end on card 0, and then times it beside PyTorch. gpu_pack.sh packs it with all that it needs."""

import argparse
import json
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar

from harness.cluster import ROOT, Cluster, Json
from harness.gpu_checks import CHECKS, UNTUNED, Configure, parity_and_the_same_bits, plain_run
from harness.probes import FAMILIES
from load import Load

T = TypeVar("T")
LLAMA_8B = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
}
PROMPT_TOKENS = 2048
# Seconds from the start. The whole stays under eight minutes, and checks that hang leave the benchmarks their time.
CHECKS_END_S = 320
OWN_SPEED_ENDS_S = 400
PEER_SPEED_ENDS_S = 470
LONGEST_PART_S = 120
STARTED = time.monotonic()


def attempt(name: str, ends_s: int, work: Callable[[], T]) -> T | None:
    limit_s = max(1, min(LONGEST_PART_S, int(STARTED + ends_s - time.monotonic())))

    def give_up(*_: object) -> NoReturn:
        raise TimeoutError(f"it took more than {limit_s} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(limit_s)
    started = time.monotonic()
    try:
        outcome = work()
        print(f"ok     {name} ({time.monotonic() - started:.0f} s)", flush=True)
        return outcome
    except Exception:
        print(f"FAILS  {name}\n{traceback.format_exc(limit=-3)}", flush=True)
        return None
    finally:
        signal.alarm(0)


def time_bulkhead(configure: Configure, folder: str, shape: Json) -> Json:
    group = {"device": "cuda:0", "kv_tokens": 16384}
    with configure(folder, [group], model={"weights": "random"}, admission={"first_token_budget": "off"}) as cluster:
        load = Load(cluster.port, shape["vocab_size"])
        return {"device": cluster.status()["device"], "decode": load.decode(), "prefill": load.prefill()}


def time_pytorch(folder: str, device: str) -> Json:
    command = [sys.executable, str(Path(__file__).with_name("torch_peer.py")), folder, device, str(PROMPT_TOKENS)]
    return dict(json.loads(subprocess.check_output(command)))


def report(shape: Json, own: Json, peer: Json, options: argparse.Namespace) -> None:
    hidden = shape["hidden_size"]
    layers = shape["num_hidden_layers"]
    keys = hidden * shape["num_key_value_heads"] // shape["num_attention_heads"]
    weights = layers * hidden * (2 * hidden + 2 * keys + 3 * shape["intermediate_size"])
    gb_per_token = 2 * (weights + shape["vocab_size"] * hidden) / 1e9
    tflop_per_token = (2 * weights + 4 * layers * hidden * PROMPT_TOKENS / 2) / 1e12
    print(f"\nOn {own['device']}. Shares are of {options.bandwidth} GB/s and {options.peak} TFLOP/s.")
    if peer:
        print(
            f"PyTorch copies at {peer['copy_gb_s']:.0f} GB/s, and multiplies at {peer['product_tflop_s']:.1f} TFLOP/s."
        )
    print("| workload | Bulkhead, tokens/s | share | target | PyTorch, tokens/s |\n|---|---|---|---|---|")
    for name, share_per_token, target in [
        ("decode", gb_per_token / options.bandwidth, 0.8),
        ("prefill", tflop_per_token / options.peak, 0.55),
    ]:
        theirs = f"{peer[name]:.0f}" if peer else "not run"
        print(f"| {name} | {own[name]:.0f} | {own[name] * share_per_token:.0%} | {target:.0%} | {theirs} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=ROOT / "clusterctl")
    parser.add_argument("--shape", type=Path, help="a config.json to time, in place of Llama-8B's")
    parser.add_argument("--bandwidth", type=float, default=3350, help="the card's GB/s; the default is an H100 SXM's")
    parser.add_argument("--peak", type=float, default=989, help="its dense bf16 TFLOP/s")
    parser.add_argument("--torch-device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--only", default="", help="run only the checks with this in their names, or only `speed`")
    options = parser.parse_args()

    # PyTorch's own wheels have NVRTC and NCCL, whether or not its environment is the active one.
    wheels = map(str, Path(sysconfig.get_path("purelib")).glob("nvidia/*/lib"))
    env = {"LD_LIBRARY_PATH": ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *wheels]))}

    def configure(path: str, groups: list[Json], **tables: Json) -> Cluster:
        return Cluster(options.program.resolve(), path, groups, env, **tables)

    def passes(check: Callable[..., None]) -> bool:
        check(configure, plain)
        return True

    def serves(family: str) -> bool:
        parity_and_the_same_bits(configure, family, UNTUNED)
        return True

    plain = attempt("a plain run", CHECKS_END_S, partial(plain_run, configure))
    if plain is None:
        return 1
    checks = [check for check in CHECKS if options.only in check.__name__]
    outcomes: list[object] = [attempt(check.__name__, CHECKS_END_S, partial(passes, check)) for check in checks]
    for family in [family for family in FAMILIES if options.only in f"families {family}"]:
        outcomes.append(attempt(family, CHECKS_END_S, partial(serves, family)))
    if options.only in "speed":
        shape = json.loads(options.shape.read_text()) if options.shape else LLAMA_8B
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(shape))
            own = attempt("Bulkhead's speed", OWN_SPEED_ENDS_S, partial(time_bulkhead, configure, folder, shape))
            peer = attempt("PyTorch's speed", PEER_SPEED_ENDS_S, partial(time_pytorch, folder, options.torch_device))
        outcomes += [own, peer]
        if own:
            report(shape, own, peer or {}, options)
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
