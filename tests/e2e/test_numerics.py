"""The model is right, and gives the same bits however it is served."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.cluster import SMOLLM2, SPLIT, TINY
from harness.probes import parity_error, probe, probes, reference, scores


def assert_parity(cluster, name):
    error, limit = parity_error(cluster, name)
    assert error <= limit


def at_once(cluster, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(cluster.answer, requests))


def test_smollm2_and_its_chat_template_agree_with_transformers(smol):
    assert_parity(smol, "smollm2-135m.json")
    for case in reference("smollm2-135m.json")["cases"][:5]:
        reply = smol.post({"messages": case["messages"], "max_tokens": 4, "temperature": 0}).json
        assert reply["usage"]["prompt_tokens"] == case["prompt_tokens"]
        assert case["greedy_text"].startswith(reply["choices"][0]["message"]["content"])


def test_a_sharded_llama_with_scaled_rope_agrees_with_transformers(tiny):
    assert_parity(tiny, "llama/expected.json")


@pytest.mark.parametrize("kernels", ["portable", "portable-bf16"])
def test_the_portable_kernels_agree_with_transformers(start, kernels):
    assert_parity(start(model={"kernels": kernels}), "llama/expected.json")


@pytest.mark.parametrize(
    "groups",
    [
        [{"max_chunk_tokens": 16}],
        [{"tp": 2}],
        [{"tp": 3}],
        [{"tp": 4}],
        [{"tp": 8}],
        [{"tp": 3, "collectives": "network"}],
        SPLIT,
        [{"role": "prefill", "tp": 3}, {"role": "decode", "tp": 2}],
        [{"role": "prefill"}, {"role": "decode", "tp": 5}],
        SPLIT * 2,
    ],
    ids=str,
)
def test_every_layout_gives_the_same_bits_alone_and_in_a_crowd(start, tiny, groups):
    cluster = start(TINY, groups)
    plain = [tiny.answer(request) for request in probes()]
    assert at_once(cluster, probes()) == plain
    assert [cluster.answer(request) for request in probes()] == plain
    after = cluster.settle()
    assert sum(group["failed_hand_offs"] + group["restarts"] for group in after) == 0
    # Five of the prompts are long enough to be handed off, twice each, and both ends count it.
    assert sum(group["hand_offs"] for group in after) == (20 if len(groups) > 1 else 0)


@pytest.mark.parametrize("groups", [[{}], SPLIT], ids=str)
def test_a_pool_so_small_that_it_preempts_gives_the_same_bits(start, tiny, groups):
    cluster = start(TINY, [{**group, "kv_tokens": 512} for group in groups])
    # All the choices of one request arrive together, so they must compete for pages.
    request = {**probe(40, 400), "n": 6, "logprobs": 1, "ignore_eos": True}
    assert cluster.post(request).json["choices"] == tiny.post(request).json["choices"]
    assert cluster.settle()[-1]["preemptions"] > 0


def test_a_token_scores_the_same_in_a_prompt_as_when_it_was_decoded(tiny):
    for request in probes():
        answer = tiny.answer(request)
        assert scores(tiny, request["prompt"] + answer.token_ids)[len(request["prompt"]) :] == answer.logprobs


def test_smollm2_gives_the_same_bits_over_uneven_shares_of_its_heads(start, smol):
    cluster = start(SMOLLM2, [{"role": "prefill", "tp": 4}, {"role": "decode", "tp": 2}])
    requests = [probe(17, 8, 0), probe(70, 8, 1), probe(270, 8, 3)]
    assert at_once(cluster, requests) == [smol.answer(request) for request in requests]
    assert cluster.settle()[1]["hand_offs"] == 3
