"""Seeded requests, for comparing one way of serving with another."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from statistics import mean

from harness.cluster import ROOT, Answer, Cluster, Json, fetch

REFERENCES = ROOT / "tests/reference"
FAMILIES = sorted(path.parent.name for path in REFERENCES.glob("*/config.json"))
# On each side of the edges of a page and of an attention block.
LENGTHS = (1, 2, 15, 16, 17, 63, 129, 257, 600)
# A logit bias against the tiny models' white space, of which they would write all that a tool call may have.
TERSE = dict.fromkeys([199, 200, 203, 222], -20)


def probe(length: int, max_tokens: int, seed: int = 1) -> Json:
    """It suits any model. An odd seed samples, with penalties, and an even one is greedy."""
    rng = random.Random(f"{length} {seed}")
    sampled = {"temperature": 0.8, "top_p": 0.95, "frequency_penalty": 0.3, "seed": seed}
    return {
        "prompt": [rng.randrange(2, 258) for _ in range(length)],
        "max_tokens": max_tokens,
        **(sampled if seed % 2 else {"temperature": 0}),
    }


def probes(max_tokens: int = 32) -> list[Json]:
    return [probe(length, max_tokens, seed) for seed, length in enumerate(LENGTHS)]


def scores(cluster: Cluster, tokens: list[int]) -> list[float]:
    """The first is None."""
    reply = cluster.post({"prompt": tokens, "max_tokens": 0, "echo": True, "logprobs": 1})
    return list(reply.json["choices"][0]["logprobs"]["token_logprobs"])


def metrics(text: str) -> dict[str, float]:
    """By name and labels, less the two labels that every series has."""
    lines = (re.sub(r'(cluster|model_name)="[^"]*",?', "", line) for line in text.splitlines() if line[0] != "#")
    series = (line.replace(",}", "}").replace("{}", "").rpartition(" ") for line in lines)
    return {name: float(value) for name, _, value in series}


def reference(name: str) -> Json:
    return dict(json.loads((REFERENCES / name).read_text()))


def parity_error(cluster: Cluster, name: str) -> tuple[float, float]:
    """The mean distance from transformers' f32, and that of transformers' own bf16, which it must not pass."""
    expected = reference(name)
    pairs = [zip(scores(cluster, case["ids"])[1:], case["logprobs"], strict=True) for case in expected["cases"]]
    return mean(abs(got - wanted) for case in pairs for got, wanted in case), expected["bf16_error"]


def repetitive(request: Json) -> Json:
    """Biased towards two tokens, so that some draft tokens are right and some wrong."""
    penalties = {"frequency_penalty": 0.02, "repetition_penalty": 1.05}
    return {**request, **penalties, "logit_bias": {"7": 14, "9": 12}, "max_tokens": 150}


def at_once(cluster: Cluster, requests: list[Json]) -> list[Answer]:
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(cluster.answer, requests))


def draft_counts(cluster: Cluster) -> list[float]:
    """Of the draft tokens that were checked, and of those that were right."""
    cluster.settle()
    found = metrics(fetch(cluster.url("/metrics"))).items()
    return [sum(count for name, count in found if f"spec_{kind}_tokens" in name) for kind in ("guessed", "accepted")]
