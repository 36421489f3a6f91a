"""Pins the CPU's bits between commits. A change that moves them must raise NUMERICS_VERSION and rewrite the file:

UPDATE_GOLDEN=1 pytest tests/e2e/test_golden.py
"""

import json
import os
import platform

import pytest

from harness.cluster import SMOLLM2
from harness.probes import REFERENCES, probe, scores

GOLDEN = REFERENCES / "golden"
FAMILIES = ["llama", "qwen2", "qwen3", "qwen3_fp8", "qwen3_moe", "deepseek_v4"]
MODELS = {family: (REFERENCES / family, {}) for family in FAMILIES} | {
    "llama-int8": (REFERENCES / "llama", {"quantize": "int8"}),
    "llama-ngram": (REFERENCES / "llama", {"speculation": "ngram"}),
    "smollm2-135m": (SMOLLM2, {"kernels": "avx2" if platform.machine() == "x86_64" else "portable"}),
}
MODELS |= {f"{family}-bf16": (REFERENCES / family, {"kernels": "portable-bf16"}) for family in FAMILIES}
REQUESTS = [
    probe(1, 8, 0),
    probe(17, 8, 1),
    probe(260, 8, 3),
    {**probe(9, 8, 5), "top_k": 20, "min_p": 0.02, "repetition_penalty": 1.3},
    {**probe(8, 16, 2), "logit_bias": {"70": 50}},
]


@pytest.mark.parametrize("name", MODELS)
def test_tokens_and_log_probabilities_are_the_golden_ones(start, name):
    path, options = MODELS[name]
    # Every other instruction path of this arithmetic is held to the portable one by the kernels' own tests.
    cluster = start(path, model={"kernels": "portable", **options}, admission={"first_token_budget": "off"})
    answers = [cluster.answer(request) for request in REQUESTS]
    found = [[answer.token_ids, answer.logprobs] for answer in answers] + [scores(cluster, probe(12, 0)["prompt"])]
    file = GOLDEN / f"{name}.jsonl"
    if os.environ.get("UPDATE_GOLDEN"):
        file.write_text("".join(json.dumps(line) + "\n" for line in found))
    assert found == [json.loads(line) for line in file.read_text().splitlines()]
