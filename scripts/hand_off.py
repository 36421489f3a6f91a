#!/usr/bin/env python3
"""Times a KV hand-off between two hosts, beside a plain TLS stream on the same link. It needs root.

Prefill has the prompt in its cache and decode keeps none, so a first token waits only for the pages.
"""

import json
import multiprocessing
import socket
import ssl
import statistics
import subprocess
import sys
import time
from pathlib import Path

from harness.cluster import Cluster, Json, build_release
from harness.hosts import Hosts, inside, obstacle
from harness.probes import probe

TOKENS = 2048
# Llama-8B's KV, with next to nothing to compute.
SHAPE = {"num_hidden_layers": 32, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
SHAPE |= {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 512, "max_position_embeddings": 4096}
KV_BYTES = TOKENS * 32 * 8 * 128 * 2 * 2
RATES = ["1gbit", "10gbit", None]
REPEATS = 7
BLOCK = bytes(1 << 20)


def hand_off_s(cluster: Cluster) -> float:
    before = cluster.settle()[1]["hand_offs"]
    started = time.perf_counter()
    stream = cluster.stream({**probe(TOKENS, 2, 0), "cache_salt": ""}).read(1)
    took_s = time.perf_counter() - started
    stream.finish()
    if cluster.settle()[1]["hand_offs"] != before + 1:
        raise RuntimeError("the prompt was not handed off")
    return took_s


def receive(listener: socket.socket, pem: Path) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    room = bytearray(BLOCK)
    context.load_cert_chain(pem)
    with context.wrap_socket(listener.accept()[0], server_side=True) as link:
        left = KV_BYTES
        while left:
            left -= link.recv_into(room)
        link.sendall(b".")


def plain_s(hosts: Hosts, pem: Path) -> float:
    with inside(hosts.namespace("b")), socket.create_server((hosts.addresses["b"], 0)) as listener:
        address = listener.getsockname()
        receiver = multiprocessing.get_context("fork").Process(target=receive, args=(listener, pem))
        receiver.start()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    with inside(hosts.namespace("a")), context.wrap_socket(socket.create_connection(address)) as link:
        started = time.perf_counter()
        for _ in range(KV_BYTES // len(BLOCK)):
            link.sendall(BLOCK)
        link.recv(1)
        took_s = time.perf_counter() - started
    receiver.join()
    return took_s


def main() -> None:
    program = build_release()
    with Hosts("ab") as hosts:
        (hosts.folder / "config.json").write_text(json.dumps({"model_type": "llama", **SHAPE}))
        groups: list[Json] = [{"role": "prefill", "node": "a"}, {"role": "decode", "node": "b", "prefix_cache": False}]
        cluster = hosts.cluster(program, str(hosts.folder), groups, "a", model={"weights": "random"}).start()
        credentials = json.loads((cluster.folder / "bulkhead/default.bundle.json").read_text())["credentials"]
        (pem := hosts.folder / "plain.pem").write_text(credentials["certificate"] + credentials["key"])
        hand_off_s(cluster)
        print("| link | plain TLS, MB/s | hand-off, MB/s | share |\n|---|---|---|---|")
        for rate in RATES:
            shaper = ["tbf", "rate", rate, "burst", "2mb", "latency", "50ms"] if rate else ["pfifo"]
            subprocess.run(
                ["tc", "-n", hosts.namespace("a"), "qdisc", "replace", "dev", "wire", "root", *shaper], check=True
            )
            runs = [(plain_s(hosts, pem), hand_off_s(cluster)) for _ in range(REPEATS)]
            plain, own = (KV_BYTES / 1e6 / statistics.median(times) for times in zip(*runs, strict=True))
            print(f"| {rate or 'unshaped'} | {plain:.0f} | {own:.0f} | {own / plain:.0%} |", flush=True)


if __name__ == "__main__":
    if why := obstacle():
        sys.exit(why)
    main()
