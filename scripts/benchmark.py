#!/usr/bin/env python3
"""Measures SmolLM2-135M on this machine: speed beside the ceilings, start-up, memory, recovery, the cache, telemetry,
int8 and speculation. Then what the router carries, and a small DeepSeek-V4 at long context. Name any of those
functions to run only them."""

import json
import math
import os
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain, pairwise
from pathlib import Path
from pydoc_data.topics import topics

import psutil

from harness import weights
from harness.cluster import BOTH, SMOLLM2, SPLIT, Cluster, Json, build_release, fetch
from harness.jaeger import collector
from harness.probes import draft_counts, probe, scores
from load import Load, span
from speed import report

WEIGHTS_MB = 269
SMOLLM2_SHAPE = {"num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152}
SMOLLM2_SHAPE |= {"num_attention_heads": 9, "num_key_value_heads": 3}
PAIR: list[Json] = [{"tp": 2}]
IDLE_S = 10
REPEATS = 5
# Flash's head sizes, window, ratios and selection, with fewer layers, heads and experts.
SMALL_V4 = {
    "model_type": "deepseek_v4",
    "num_hidden_layers": 4,
    "compress_ratios": [4, 128, 4, 128],
    "vocab_size": 8192,
}
SMALL_V4 |= {"hidden_size": 1024, "num_attention_heads": 16, "index_n_heads": 32, "q_lora_rank": 256, "o_groups": 4}
SMALL_V4 |= {"o_lora_rank": 256, "n_routed_experts": 32, "moe_intermediate_size": 512, "expert_dtype": "fp4"}
SMALL_V4 |= {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
EMPTY = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 256}
EMPTY |= {"hidden_size": 16, "intermediate_size": 16}
EDITED_TEXT = """def summarise(orders):
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        customer = order.customer.strip().lower()
        amount = sum(item.price * item.count for item in order.items)
        totals[customer] = totals.get(customer, 0) + amount - order.discount
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    for position, (customer, total) in enumerate(ranked, start=1):
        print(f"{position:>3}. {customer:<30} {total:>10.2f}")
    return ranked
"""


def speed(program: Path) -> None:
    with Cluster(program, SMOLLM2, BOTH) as cluster:
        print(f"{cluster.status()['kernels']} kernels")
        report([Load(cluster.port)], SMOLLM2_SHAPE, rounds=REPEATS)


def footprint(program: Path) -> None:
    starts = []
    for _ in range(REPEATS):
        launched = time.perf_counter()
        with Cluster(program, SMOLLM2, SPLIT):
            starts.append(time.perf_counter() - launched)
    print(f"\nFrom launch to /ready, with a prefill and a decode group: {max(starts):.2f} s at worst")

    with Cluster(program, SMOLLM2, SPLIT) as cluster:
        load = Load(cluster.port)
        load.complete(load.prompt(2048), 32)
        time.sleep(2)
        held_mb = sum(process.memory_info().rss for process in cluster.processes()) / 1e6
        print(
            f"Resident after a 2,048-token prompt: {held_mb:.0f} MB, {held_mb - 2 * WEIGHTS_MB:.0f} beyond the weights"
        )

        def cpu_s() -> float:
            return sum(sum(process.cpu_times()[:2]) for process in cluster.processes())

        before = cpu_s()
        time.sleep(IDLE_S)
        print(f"CPU time in {IDLE_S} idle seconds: {cpu_s() - before:.2f} s")


def recovery(program: Path) -> None:
    print("\n| a rank is killed in | longest pause | serving again after | identical |\n|---|---|---|---|")
    for name, groups in {"a lone group": BOTH, "a lone group, tp 2": PAIR, "the decode group": SPLIT}.items():
        with Cluster(program, SMOLLM2, groups) as cluster:
            drills = [cluster.ask_json("drill") for _ in range(REPEATS)]
        spreads = [[drill[key] for drill in drills] for key in ("pause_s", "recovery_s")]
        pause, back = (f"{statistics.median(times):.2f} s ({max(times):.2f} at worst)" for times in spreads)
        print(f"| {name} | {pause} | {back} | {sum(drill['identical'] for drill in drills)} of {REPEATS} |", flush=True)


def cache(program: Path) -> None:
    times: dict[str, list[float]] = {"computed": [], "from the device": [], "from the host tier": []}
    # The pool holds one prompt, so the next one evicts it.
    with Cluster(program, SMOLLM2, [{"kv_tokens": 2064, "hicache_ratio": 4}]) as cluster:
        load = Load(cluster.port)
        earlier = load.prompt(2048)
        load.complete(earlier, 1)
        for _ in range(REPEATS):
            prompt = load.prompt(2048)
            for samples, asked in zip(times.values(), (prompt, prompt, earlier), strict=True):
                samples.append(span([load.complete(asked, 1)]))
            earlier = prompt
    print("\n| a 2,048-token prompt | first token | times sooner |\n|---|---|---|")
    for name, samples in times.items():
        median = statistics.median(samples)
        print(f"| {name} | {1000 * median:.0f} ms | {statistics.median(times['computed']) / median:.0f} |")


def disk_cache(program: Path) -> None:
    """Each hit is in a new cluster, after the kernel has been told to drop the files from its own cache."""
    times: dict[str, list[float]] = {
        "computed, with no disk cache": [],
        "computed and written": [],
        "from the disk": [],
    }
    tables: Json = {"admission": {"first_token_budget": "off"}}
    for seed in range(3):
        prompt = probe(8000, 1, seed)["prompt"]
        with tempfile.TemporaryDirectory() as folder:
            on_disk = {"disk_cache_dir": folder}
            for samples, group in zip(times.values(), ({}, on_disk, on_disk), strict=True):
                os.sync()
                for path in filter(Path.is_file, Path(folder).rglob("*")):
                    with path.open() as file:
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                with Cluster(program, SMOLLM2, [group], **tables) as cluster:
                    samples.append(span([Load(cluster.port).complete(prompt, 1)]))
                    cluster.ask("down")
    print("\n| an 8,000-token prompt | first token |\n|---|---|")
    for name, samples in times.items():
        print(f"| {name} | {1000 * statistics.median(samples):.0f} ms |")


def adapters(program: Path) -> None:
    """The batch workload, in turns: with no adapter, and with its 16 streams spread over 8."""
    print("\n| 8 adapters | plain, tokens/s | adapted | cost |\n|---|---|---|---|")
    kinds = {"rank 8 on q and v": (8, weights.ATTENTION[::2]), "rank 16 on every projection": (16, weights.ALL_LINEAR)}
    for kind, (rank, modules) in kinds.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(SMOLLM2_SHAPE | {"head_dim": 64}))
            names = [f"adapter-{seed}" for seed in range(8)]
            for seed, name in enumerate(names):
                weights.adapter(Path(folder, name), seed, rank, modules, folder)
            tables = [{"name": name, "path": f"{folder}/{name}"} for name in names]
            with Cluster(program, SMOLLM2, BOTH, adapter=tables) as cluster:
                plain, adapted = Load(cluster.port), Load(cluster.port, models=names)
                pairs = [(plain.batch(), adapted.batch()) for _ in range(REPEATS)]
        cost = 1 - statistics.median(b / a for a, b in pairs)
        print(
            f"| {kind} | {' | '.join(f'{statistics.median(it):.0f}' for it in zip(*pairs, strict=True))} | {cost:.1%} |"
        )


def routing(program: Path) -> None:
    print("\n| routing | prompt tokens found in a cache | turns a second |\n|---|---|---|")
    for name in ("cache-aware", "round-robin"):
        with Cluster(program, SMOLLM2, BOTH * 4, router={"routing": name}) as cluster, ThreadPoolExecutor(7) as pool:
            load = Load(cluster.port)
            replies = list(chain.from_iterable(pool.map(load.converse, [load.prompt(192) for _ in range(7)], [6] * 7)))
        hit_rate = sum(reply.cached_tokens for reply in replies) / sum(reply.prompt_tokens for reply in replies)
        print(f"| {name} | {hit_rate:.0%} | {len(replies) / span(replies):.2f} |", flush=True)


def busy_s(cluster: Cluster) -> tuple[float, float]:
    """The CPU time of all threads, and of those that are not a rank's compute threads."""
    tasks = [task for process in cluster.processes() for task in Path(f"/proc/{process.pid}/task").iterdir()]
    times = [(int((it / "schedstat").read_text().split()[0]) / 1e9, (it / "comm").read_text()) for it in tasks]
    return sum(time for time, _ in times), sum(time for time, name in times if not name.startswith("compute"))


def watch(cluster: Cluster, is_over: threading.Event) -> None:
    while not is_over.wait(2):
        fetch(cluster.url("/metrics")), fetch(cluster.url("/ui/data"))


def telemetry(program: Path) -> None:
    """The recorder and the meters cannot be switched off, so all that is not computing is counted against them."""
    print("\n| telemetry | batch, tokens/s | CPU time outside the compute threads |\n|---|---|---|")
    with (
        collector(len) as otlp,
        Cluster(program, SMOLLM2, BOTH) as plain,
        Cluster(program, SMOLLM2, BOTH, telemetry={"otlp": otlp}) as watched,
    ):
        runs: dict[Cluster, list[tuple[float, float]]] = {plain: [], watched: []}
        for cluster in [plain, watched, watched, plain] * 2:
            load = Load(cluster.port)
            is_over = threading.Event()
            before = busy_s(cluster)
            if cluster is watched:
                threading.Thread(target=watch, args=(cluster, is_over), daemon=True).start()
            rate = load.batch()
            is_over.set()
            whole, outside = (now - then for now, then in zip(busy_s(cluster), before, strict=True))
            runs[cluster].append((rate, outside / whole))
    for name, results in zip(("the defaults", "every request traced, scraped and watched"), runs.values(), strict=True):
        rates, shares = zip(*results, strict=True)
        spread = f"{statistics.median(rates):.0f} ({min(rates):.0f} to {max(rates):.0f})"
        print(f"| {name} | {spread} | {statistics.median(shares):.2%} |")


def split(program: Path) -> None:
    """The last column is one stream's, while prompts of 2,048 tokens come one after another."""
    print(
        "\n| groups | decode | prefill | batch | chat | token gap under long prompts, 50% and 99% |\n"
        + "|---" * 6
        + "|"
    )
    for name, groups in {"both": BOTH, "prefill and decode": SPLIT}.items():
        with Cluster(program, SMOLLM2, groups) as cluster, ThreadPoolExecutor(1) as pool:
            load = Load(cluster.port)
            rates = " | ".join(f"{workload():.4g}" for workload in (load.decode, load.prefill, load.batch, load.chat))
            stream = cluster.stream(probe(16, 4000, 0)).read(1)
            prompts = pool.submit(load.prefill)
            times = []
            while not prompts.done():
                times.append((stream.read(1), time.perf_counter())[1])
            stream.close()
        gaps = statistics.quantiles(
            (1000 * (after - before) for before, after in pairwise(times)), n=100, method="inclusive"
        )
        print(f"| {name} | {rates} | {gaps[49]:.0f} and {gaps[98]:.0f} ms |", flush=True)


def layouts(program: Path) -> None:
    """In turn, since the machine's speed drifts."""
    keys: dict[str, Json] = {
        "tensor-parallel": {},
        "whole experts": {"expert_parallel": True},
        "data-parallel attention": {"data_parallel_attention": True},
    }
    print("\n| two ranks | decode | prefill | batch |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        Path(folder, "config.json").write_text(json.dumps(SMALL_V4))
        clusters = [Cluster(program, folder, [{"tp": 2, **own}], model={"weights": "random"}) for own in keys.values()]
        loads = [Load(stack.enter_context(cluster).port, 8000) for cluster in clusters]
        rounds = [[(load.decode(), load.prefill(), load.batch()) for load in loads] for _ in range(REPEATS)]
    for name, own in zip(keys, zip(*rounds, strict=True), strict=True):
        print(f"| {name} | {' | '.join(f'{statistics.median(rates):.0f}' for rates in zip(*own, strict=True))} |")


def int8(program: Path) -> None:
    print("\n| weights | perplexity | decode | prefill | batch |\n|---|---|---|---|---|")
    for name in ("none", "int8"):
        with Cluster(program, SMOLLM2, BOTH, model={"quantize": name}) as cluster:
            measured = perplexity(cluster)
            load = Load(cluster.port)
            rates = " | ".join(f"{workload():.0f}" for workload in (load.decode, load.prefill, load.batch))
        print(f"| {name} | {measured} | {rates} |", flush=True)


def fp8_kv(program: Path) -> None:
    print("\n| KV | perplexity |\n|---|---|")
    for name in ("bf16", "fp8"):
        with Cluster(program, SMOLLM2, BOTH, model={"kv_dtype": name}) as cluster:
            print(f"| {name} | {perplexity(cluster)} |", flush=True)


def perplexity(cluster: Cluster) -> str:
    """The text is Python's language reference."""
    texts = [" ".join(topics[topic].split()) for topic in sorted(topics) if len(topics[topic]) > 5000]
    passages = [cluster.call("/tokenize", {"prompt": text}).json["tokens"][:1024] for text in texts]
    logprobs = [logprob for passage in passages for logprob in scores(cluster, passage)[1:]]
    return f"{math.exp(-statistics.mean(logprobs)):.3f} on {len(logprobs)} tokens"


def speculation(program: Path) -> None:
    beside_plain(program, SMOLLM2, {"speculation": "ngram"}, 2 * REPEATS - 1)


def draft_model(program: Path) -> None:
    beside_plain(program, SMOLLM2.replace("135M", "360M"), {"speculation": "draft", "draft_path": SMOLLM2}, REPEATS)


def beside_plain(program: Path, model: str, settings: Json, rounds: int) -> None:
    """Each figure is a whole request's time. The guesses miss in a story, and in random text."""
    edit = f"Rename the function to report, and change nothing else:\n```python\n{EDITED_TEXT}```"
    chats = {"editing code": (edit, 0), "a story": ("Tell me a long story about a lighthouse.", 1)}
    requests: dict[str, Json] = {
        name: {"messages": [{"role": "user", "content": text}], "temperature": heat, "seed": 1, "max_tokens": 170}
        for name, (text, heat) in chats.items()
    }
    requests["random tokens"] = {**probe(128, 170), "temperature": 2, "top_p": 1, "ignore_eos": True}
    print("\n| request | plain, tokens/s | drafted | ratio | draft tokens | right |\n|---|---|---|---|---|---|")
    with (
        Cluster(program, model, BOTH) as plain,
        Cluster(program, model, BOTH, model=settings) as guessing,
    ):

        def rate(cluster: Cluster, request: Json) -> float:
            started = time.perf_counter()
            reply = cluster.post({**request, "cache_salt": str(started)}).json
            return float(reply["usage"]["completion_tokens"] / (time.perf_counter() - started))

        for name, request in requests.items():
            before = draft_counts(guessing)
            pairs = [(rate(plain, request), rate(guessing, request)) for _ in range(rounds)]
            drafted, right = (now - then for now, then in zip(draft_counts(guessing), before, strict=True))
            ratio = statistics.median(b / a for a, b in pairs)
            slow, fast = (statistics.median(rates) for rates in zip(*pairs, strict=True))
            print(f"| {name} | {slow:.0f} | {fast:.0f} | {ratio:.2f} | {drafted:.0f} | {right:.0f} |", flush=True)


def overhead(program: Path) -> None:
    with Cluster(program, SMOLLM2, BOTH) as cluster:
        before = busy_s(cluster)
        gap_s = 1 / Load(cluster.port).decode()
        whole, outside = (now - then for now, then in zip(busy_s(cluster), before, strict=True))
    print(f"\nOne stream: {outside / whole:.1%} of the CPU time is outside the compute threads")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(EMPTY))
        group = {"max_running_requests": 1000}
        admission = {"max_queued_requests": 1000}
        with Cluster(program, folder, [group], model={"weights": "random"}, admission=admission) as cluster:
            for streams, tokens in ((1, 2000), (1000, 300)):
                sizes = ["--concurrency", str(streams), "--prompt-tokens", "8", "--output-tokens", str(tokens)]
                (run,) = cluster.ask_json("bench", *sizes)["runs"]
                rate = run["output_tokens_per_s"]
                lost = run["refused"] + run["failed"]
                print(f"A model that computes next to nothing, {streams} at once: {rate:.0f} tokens/s, {lost} lost")
                if streams == 1:
                    print(f"Its whole step is {1 / rate / gap_s:.1%} of SmolLM2's")


def long_context(program: Path) -> None:
    short = 4000
    long = 40_000
    group = {"kv_tokens": 1 << 21}
    held = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SMALL_V4))
        tables: Json = {"model": {"weights": "random"}, "admission": {"first_token_budget": "off"}}
        for length in (short, long):
            # A cluster each: a prompt that comes right behind a cancelled one cannot take its pages yet.
            with Cluster(program, folder, [{**group, "prefix_cache": False}], **tables) as cluster:
                stream = cluster.stream(probe(length, 1000, 0)).read(1)
                # The pool is the rank's largest mapping, and only what has been written is resident.
                held.append(
                    max(psutil.Process(cluster.pids(0)[0]).memory_maps(grouped=False), key=lambda it: it.size).rss
                )
                stream.close()
        with Cluster(program, folder, [group], **tables) as cluster:

            def step_s(length: int) -> float:
                times = [time.perf_counter() for _ in cluster.stream({**probe(length, 100, 0), "cache_salt": ""})]
                return statistics.median(after - before for before, after in pairwise(times))

            # In turn and from the cache, since the machine's speed drifts by more than the difference.
            pairs = [(step_s(short), step_s(long)) for _ in range(3 * REPEATS)]
    short_s = statistics.median(a for a, _ in pairs)
    added_s = statistics.median(b - a for a, b in pairs)
    token_bytes = 2 * (512 + 128) * 2 // 4 + 2 * 512 * 2 // 128
    print(
        f"\nBytes for each further token: {(held[1] - held[0]) / (long - short):.0f}, and {token_bytes} by arithmetic"
    )
    print(f"A decode step: {1000 * short_s:.2f} ms at {short} tokens, and {1000 * added_s:.2f} ms more at {long}")
    added = {"index keys and heavy entries": 2 * 32 * 128 / 4 + 2 * 2 * 16 * 512 / 128, "every token": 4 * 2 * 16 * 512}
    for name, products in added.items():
        rate = 2 * products * (long - short) / added_s / 1e9
        print(f"Reading {name} in that difference would be {rate:.0f} GFLOP/s")


if __name__ == "__main__":
    release = build_release()
    for measure in (
        speed,
        footprint,
        recovery,
        cache,
        disk_cache,
        adapters,
        routing,
        telemetry,
        split,
        layouts,
        int8,
        speculation,
        draft_model,
        fp8_kv,
        overhead,
        long_context,
    ):
        if measure.__name__ in sys.argv or len(sys.argv) == 1:
            measure(release)
