"""`model.kv_dtype = "fp8"`. What it does to perplexity is for scripts/benchmark.py."""

import re
from signal import SIGKILL
from statistics import mean

import pytest

from harness.gpu_checks import CARD, UNTUNED
from harness.marks import usually
from harness.probes import REFERENCES, at_once, probe, probes, scores

FP8 = {"kv_dtype": "fp8"}
KINDS = ["llama", "gpt_oss", "qwen3_5", "deepseek_v32", "deepseek_v4"]
PROMPT = probe(150, 0)["prompt"]


def distance(one, other):
    return mean(abs(own - its) for own, its in zip(one[1:], other[1:], strict=True))


@pytest.mark.parametrize("family", usually(KINDS, "gpt_oss deepseek_v32"))
def test_it_is_near_bf16_and_has_the_same_bits_however_it_is_served(start, family):
    plain = start(REFERENCES / family, model=FP8)
    assert 0 < distance(scores(plain, PROMPT), scores(start(REFERENCES / family), PROMPT)) < 0.15
    tiers = {"kv_tokens": 4096, "hicache_ratio": 2}
    groups = [{"role": "prefill", "tp": 3, "max_chunk_tokens": 100, **tiers}, {"role": "decode", "tp": 2, **tiers}]
    cluster = start(REFERENCES / family, groups, model=FP8)
    assert at_once(cluster, probes(8)) == [plain.answer(request) for request in probes(8)]
    stream = cluster.stream(probe(300, 200)).read(2)
    cluster.signal(cluster.pids(1)[1], SIGKILL)
    assert stream.finish() == plain.answer(probe(300, 200))


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", KINDS)
def test_on_the_twin_it_is_near_the_cpu_and_decodes_what_it_scores(on_twin, start, family):
    model = {**FP8, "max_image_tokens": 0} | ({} if family == "llama" else UNTUNED)
    cluster = on_twin(REFERENCES / family, [{**CARD, "max_chunk_tokens": 64}], model=model).start()
    assert distance(scores(cluster, PROMPT), scores(start(REFERENCES / family, model=FP8), PROMPT)) < 0.1
    answer = cluster.answer(probe(70, 8))
    assert scores(cluster, probe(70, 8)["prompt"] + answer.token_ids)[70:] == answer.logprobs
    assert "dropped" not in cluster.log()


def test_it_halves_the_cache(configure):
    def token_bytes(*flags):
        return int(re.search(r"KV cache: (\d+) bytes", configure().run("check", *flags).stdout)[1])

    assert token_bytes() == 2 * token_bytes("--kv-cache-dtype", "fp8_e4m3") == token_bytes("--kv-cache-dtype", "auto")
    assert 'one of "bf16", "fp8"' in configure(model={"kv_dtype": "fp8_e5m2"}).run("check").stderr
