"""What the CUDA back end must show on one card. CI runs these on the host twin, and gpu_run.py on a real one."""

import json
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from signal import SIGKILL, SIGSTOP
from statistics import mean
from typing import Protocol

from harness.cluster import TINY, Answer, Cluster, Json, wait_for
from harness.pictures import about, next_token_error
from harness.probes import REFERENCES, parity_error, probe, reference, scores

# Steps are kept small, since each class of sizes is tuned, and the twin is slow.
CARD = {"device": "cuda:0", "kv_tokens": 4096, "max_chunk_tokens": 120, "max_running_requests": 8}
SPLIT = [{**CARD, "role": "prefill"}, {**CARD, "role": "decode"}]
PAIR = {**CARD, "device": "cuda:0,0"}
UNTUNED: Json = {"tuning": "off"}
REQUESTS = [probe(length, 10, seed) for seed, length in enumerate((1, 17, 64, 150, 250))]
# Between them: every head size, more and fewer than 16 queries for each KV head, and no size that fills a tile.
SHAPES: list[Json] = [
    {"head_dim": 64, "num_attention_heads": 18, "num_key_value_heads": 1, "hidden_size": 96, "vocab_size": 301},
    {"head_dim": 96, "num_attention_heads": 2, "hidden_size": 1056, "vocab_size": 260, "tie_word_embeddings": True},
    {"head_dim": 128, "num_attention_heads": 6, "num_key_value_heads": 2, "hidden_size": 64, "vocab_size": 9001},
    {"model_type": "qwen3_moe", "head_dim": 128, "num_attention_heads": 4, "hidden_size": 96, "vocab_size": 260}
    | {"num_experts": 37, "num_experts_per_tok": 5, "moe_intermediate_size": 96, "decoder_sparse_step": 2}
    | {"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32}},
]


class Configure(Protocol):
    def __call__(self, path: str, groups: list[Json], **tables: Json) -> Cluster: ...


def require(holds: object, what: object) -> None:
    if not holds:
        raise AssertionError(what)


def at_once(cluster: Cluster, count: int = len(REQUESTS)) -> list[Answer]:
    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        return list(pool.map(cluster.answer, REQUESTS[:count]))


def plain_run(configure: Configure) -> list[Answer]:
    with configure(TINY, [{**CARD, "cuda_graphs": False}], model=UNTUNED) as cluster:
        return [cluster.answer(request) for request in REQUESTS]


def connect_nccl(cluster: Cluster) -> None:
    def route() -> str | None:
        cluster.answer(probe(20, 2))
        route = str(cluster.groups()[0]["hand_off_route"])
        return None if "until" in route else route

    require((found := wait_for(route)) == "nccl", f"hand-offs go through {found}")


def kernels_agree_with_the_cpu(configure: Configure, _: list[Answer]) -> None:
    """Each rank's own check at start-up runs here too, for each head size."""
    for shape in SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            config = {"model_type": "llama", "num_hidden_layers": 2, "intermediate_size": 160, **shape}
            Path(folder, "config.json").write_text(json.dumps(config))
            runs = []
            for group in ({**CARD, "max_chunk_tokens": 24}, {"device": "cpu"}):
                with configure(folder, [group], model={"weights": "random"}) as cluster:
                    runs.append(scores(cluster, probe(70, 0)["prompt"])[1:])
                    decoded = cluster.answer(probe(5, 3))
                    rescored = scores(cluster, probe(5, 3)["prompt"] + decoded.token_ids)[5:]
                    require(rescored == decoded.logprobs, f"decoding and scoring differ for {shape}")
        error = mean(abs(on_card - on_cpu) for on_card, on_cpu in zip(*runs, strict=True))
        require(error < 0.02, f"log-probabilities are off by {error} for {shape}")


def parity_with_transformers(configure: Configure, _: list[Answer]) -> None:
    for group in (CARD, PAIR):
        with configure(TINY, [group]) as cluster:
            error, limit = parity_error(cluster, "llama/expected.json")
            require(error <= limit, f"the mean error is {error}, and the limit is {limit}")


def parity_and_the_same_bits(configure: Configure, family: str, model: Json, tokens: int | None = None) -> None:
    """From the host tier too, after a hand-off. `tokens` cuts the parity short."""
    folder = str(REFERENCES / family)
    requests = [probe(30, 5), probe(134, 5)]
    expected = reference(f"{family}/expected.json")
    cases = expected["cases"][-1:] if tokens else expected["cases"]
    with configure(folder, [CARD], model=model) as cluster:
        pairs = [zip(scores(cluster, case["ids"][:tokens])[1:], case["logprobs"], strict=False) for case in cases]
        error = mean(abs(got - it) for case in pairs for got, it in case)
        require(error <= expected["bf16_error"], f"the mean error is {error}, and the limit {expected['bf16_error']}")
        plain = [cluster.answer(request) for request in requests]
        if "images" in expected:
            error = next_token_error(cluster, expected["images"])
            require(error <= 2 * expected["bf16_error"], f"after images, the mean error is {error}")
            seen = cluster.answer(about(expected["images"]["parts"]))
    groups = [{**SPLIT[0], "max_chunk_tokens": 50}, {**PAIR, "role": "decode", "hicache_ratio": 2}]
    with configure(folder, groups, model=model) as cluster:
        require([cluster.answer_from_cache(request)[0] for request in requests] == plain, "the output differs")
        cluster.restart(1, 1)
        require(cluster.answer_from_cache(requests[1]) == (plain[1], 128), "the output from the host tier differs")
        if "images" in expected:
            require(cluster.answer(about(expected["images"]["parts"])) == seen, "the output for images differs")


def same_bits_in_a_crowd_in_graphs_and_in_a_prompt(configure: Configure, plain: list[Answer]) -> None:
    for groups in ([CARD], [{**CARD, "max_chunk_tokens": 48, "kv_tokens": 272}], [PAIR]):
        with configure(TINY, groups) as cluster:
            require(at_once(cluster) == plain, f"the output differs for {groups}")
            prompt = REQUESTS[-1]["prompt"]
            rescored = scores(cluster, prompt + plain[-1].token_ids)[len(prompt) :]
            require(rescored == plain[-1].logprobs, f"decoding and scoring differ for {groups}")


def same_bits_in_a_step_beyond_the_buckets(configure: Configure, _: list[Answer]) -> None:
    """Such a step is recorded afresh, and its all-gathers are graphs of their own."""
    runs = []
    for group, model in [(CARD, UNTUNED), ({**PAIR, "max_chunk_tokens": 528}, {})]:
        with configure(TINY, [group], model=model) as cluster:
            runs.append(cluster.answer(probe(520, 2)))
    require(runs[0] == runs[1], "the output differs")


def hand_off_over_nccl(configure: Configure, plain: list[Answer]) -> None:
    with configure(TINY, SPLIT) as cluster:
        connect_nccl(cluster)
        before = cluster.settle()[1]["hand_offs"]
        require(at_once(cluster) == plain, "the output differs")
        require(cluster.settle()[1]["hand_offs"] == before + 4, "not every hand-off succeeded")


def hand_off_through_host_memory(configure: Configure, plain: list[Answer]) -> None:
    with configure(TINY, [{**SPLIT[0], "hand_off": "host"}, SPLIT[1]]) as cluster:
        require(at_once(cluster) == plain, "the output differs")
        require(cluster.settle()[1]["hand_offs"] == 4, "not every hand-off succeeded")


def same_bits_from_the_card_and_from_pinned_memory(configure: Configure, plain: list[Answer]) -> None:
    with configure(TINY, [{**PAIR, "hicache_ratio": 2}]) as cluster:
        found = [cluster.answer_from_cache(REQUESTS[3]) for _ in range(2)]
        cluster.settle()
        cluster.signal(cluster.pids(0)[1], SIGKILL)
        found.append(cluster.answer_from_cache(REQUESTS[3]))
        require(found == [(plain[3], cached) for cached in (0, 144, 144)], f"cached: {[it[1] for it in found]}")


def masks_and_penalties_hold_on_the_card(configure: Configure, _: list[Answer]) -> None:
    request = {**probe(20, 12), "ignore_eos": False, "repetition_penalty": 1.5}
    with configure(TINY, [PAIR]) as cluster:
        for temperature in (0, 1):
            text = cluster.answer({**request, "temperature": temperature, "regex": "[0-9]{3}-[a-f]{3}"}).text
            require(re.fullmatch("[0-9]{3}-[a-f]{3}", text), f"{text!r} does not match")
        eager = cluster.answer({**request, "logit_bias": {1: 100}, "min_tokens": 4}).token_ids
        require(eager.index(1) == 4, f"{eager} does not end right after min_tokens")
        shy = cluster.answer({**request, "temperature": 0, "repetition_penalty": 10}).token_ids
        require(len(set(shy) - set(request["prompt"])) == len(shy), f"{shy} has a token that was used before")


def guesses_change_no_bit(configure: Configure, _: list[Answer]) -> None:
    request = {**probe(8, 40), "logit_bias": {"70": 50}}
    runs = []
    for speculation in ("none", "ngram"):
        with configure(TINY, [CARD], model={"speculation": speculation}) as cluster:
            runs.append(cluster.answer(request))
    require(runs[0] == runs[1], "the output differs")


def a_rank_killed_inside_a_collective(configure: Configure, plain: list[Answer]) -> None:
    with configure(TINY, [PAIR], supervision={"watchdog": "1h"}) as cluster:
        # So that there are graphs for the abort to get past.
        cluster.answer(REQUESTS[0])
        survivor, victim = cluster.pids(0)
        cluster.signal(victim, SIGSTOP)
        stream = cluster.stream(REQUESTS[0])
        cluster.signal(victim, SIGKILL)
        require(stream.finish() == plain[0], "the output differs")
        require((cluster.settle()[0]["restarts"], cluster.pids(0)[0]) == (1, survivor), "the sibling restarted too")


def a_rank_killed_inside_a_hand_off(configure: Configure, plain: list[Answer]) -> None:
    with configure(TINY, SPLIT, supervision={"watchdog": "1h"}) as cluster:
        for group in (1, 0):
            connect_nccl(cluster)
            (victim,) = cluster.pids(group)
            cluster.signal(victim, SIGSTOP)
            stream = cluster.stream(REQUESTS[-1])
            cluster.signal(victim, SIGKILL)
            require(stream.finish() == plain[-1], "the output differs")
            cluster.settle()
        require(at_once(cluster) == plain, "the output differs afterwards")
        require([group["restarts"] for group in cluster.settle()] == [1, 1], "the other end restarted too")


CHECKS: list[Callable[[Configure, list[Answer]], None]] = [
    parity_with_transformers,
    same_bits_in_a_crowd_in_graphs_and_in_a_prompt,
    same_bits_in_a_step_beyond_the_buckets,
    hand_off_over_nccl,
    hand_off_through_host_memory,
    same_bits_from_the_card_and_from_pinned_memory,
    masks_and_penalties_hold_on_the_card,
    guesses_change_no_bit,
    a_rank_killed_inside_a_collective,
    a_rank_killed_inside_a_hand_off,
    kernels_agree_with_the_cpu,
]
