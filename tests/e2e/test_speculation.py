"""Drafts of every kind change no bit. How much time they save is for scripts/benchmark.py."""

import json
from itertools import pairwise
from signal import SIGKILL

import pytest

from harness.cluster import SMOLLM2, TINY
from harness.gpu_checks import CARD, UNTUNED
from harness.marks import usually
from harness.probes import REFERENCES, TERSE, at_once, draft_counts, probe, probes, reference, repetitive, scores

NGRAM = {"speculation": "ngram"}
TEXT = "The keeper lit the lamp at dusk, wound the clockwork, wrote the weather in his book and went down to supper. "
SCHEMA = {"type": "object", "properties": {"a": {"type": "array", "items": {"enum": [11, 12]}, "minItems": 20}}}
SCHEMA |= {"required": ["a"], "additionalProperties": False}
FORMATTED = [
    {**repetitive(probe(9, 1)), "regex": "a{40}", "ignore_eos": False},
    {**probe(9, 99), "json_schema": json.dumps(SCHEMA), "logit_bias": TERSE, "ignore_eos": False},
]
# The model, and what drafts for it.
KINDS = {
    "ngram": ("llama", NGRAM),
    "ngram-with-entries": ("deepseek_v4", {**NGRAM, "draft_tokens": 11}),
    "ngram-with-windows": ("gpt_oss", {**NGRAM, "draft_tokens": 11}),
    "ngram-with-mamba": ("nemotron_h", NGRAM),
    "draft": ("deepseek_v41", {"speculation": "draft", "draft_path": str(REFERENCES / "qwen3_5"), "draft_tokens": 4}),
    "mtp": ("qwen3_5_moe", {"speculation": "mtp", "draft_tokens": 3}),
    "mtp-with-an-indexer": ("glm_moe_dsa", {"speculation": "mtp"}),
    "mtp-of-v4": ("deepseek_v4/mtp", {"speculation": "mtp", "draft_tokens": 3}),
    "dspark": ("deepseek_v4/dspark", {"speculation": "mtp"}),
    "dspark-of-v41": ("deepseek_v41", {"speculation": "mtp", "draft_tokens": 11}),
    "eagle3": ("llama", {"speculation": "eagle3", "draft_path": str(REFERENCES / "llama/eagle3"), "draft_tokens": 2}),
}


def itself(family, **more):
    return {"speculation": "draft", "draft_path": str(REFERENCES / family), **more}


@pytest.mark.parametrize("kind", usually(KINDS, "ngram ngram-with-entries mtp"))
def test_no_bit_changes_through_formats_hand_offs_preemption_and_a_kill(start, kind):
    family, model = KINDS[kind]
    requests = [repetitive(request) for request in probes()[:5]] + [probe(140, 60), *FORMATTED]
    expected = at_once(start(REFERENCES / family), requests)
    groups = [{"role": "prefill"}, {"role": "decode", "tp": 2, "kv_tokens": 640}]
    cluster = start(REFERENCES / family, groups, model=model, admission={"first_token_budget": "off"})
    assert [cluster.answer(request) for request in requests] == expected == at_once(cluster, requests)
    for rank in range(2):
        stream = cluster.stream(requests[1]).read(3)
        cluster.signal(cluster.pids(1)[rank], SIGKILL)
        assert stream.finish() == expected[1]
        cluster.settle()
    drafted, right = draft_counts(cluster)
    assert drafted > right > 0


@pytest.mark.parametrize("family", usually(["llama", "qwen3_5", "deepseek_v4", "gemma4"], "llama qwen3_5"))
def test_a_model_that_drafts_for_itself_is_always_right_and_soon_stops_trying(start, family):
    requests = [probe(length, 150, length) for length in (5, 300)]
    forced = start(REFERENCES / family, model=itself(family, draft_tokens=5))
    free = start(REFERENCES / family, model=itself(family))
    assert at_once(forced, requests) == at_once(free, requests)
    (drafted, right), (tried, right_in_trials) = draft_counts(forced), draft_counts(free)
    assert drafted == right > 200 and tried == right_in_trials > 0


def test_a_format_is_drafted_through(start, tiny):
    cluster = start(model={**NGRAM, "draft_tokens": 8})
    assert cluster.answer(FORMATTED[0]) == tiny.answer(FORMATTED[0]) and draft_counts(cluster)[1] > 0


def test_tokens_that_were_drafted_are_cached_for_the_next_turn(start):
    cluster = start(model=NGRAM)
    for length in (58, 59, 60, 90):
        request = {**probe(7, length, 0), "logit_bias": {"70": 50}, "cache_salt": str(length)}
        turn = {**request, "prompt": request["prompt"] + cluster.answer(request).token_ids + [5, 6], "max_tokens": 1}
        assert cluster.answer_from_cache(turn)[1] == (6 + length) // 16 * 16
    assert draft_counts(cluster)[1] > 0


def test_drafts_leave_a_state_checkpoint_at_each_pages_edge(start):
    cluster = start(REFERENCES / "qwen3_5", model={**NGRAM, "draft_tokens": 11})
    request = {**probe(7, 270, 0), "logit_bias": {"70": 50}, "cache_salt": "a"}
    turn = {**request, "prompt": request["prompt"] + cluster.answer(request).token_ids + [5], "max_tokens": 1}
    assert cluster.answer_from_cache(turn) == (start(REFERENCES / "qwen3_5").answer(turn), 256)
    assert draft_counts(cluster)[1] > 200


def test_a_real_model_that_copies_text_takes_fewer_steps_and_stops_in_the_same_place(start, smol):
    cluster = start(SMOLLM2, model=NGRAM)
    request = {"prompt": 3 * TEXT, "max_tokens": 60, "temperature": 0.3, "seed": 1}
    for each in (request, {**request, "stop": ["weather in"]}):
        assert cluster.answer(each) == smol.answer(each)
    assert draft_counts(cluster)[1] > 0


@pytest.mark.parametrize("kind", usually(["draft", "mtp", "mtp-of-v4", "dspark-of-v41", "eagle3"], "eagle3"))
def test_the_twin_changes_no_bit_and_drafts_what_the_cpu_does(on_twin, start, kind):
    """Heat makes the shared noise count, so a drafter with random weights is often right, and a wrong one shows."""
    family, model = KINDS[kind]
    requests = [{**probe(length, 14, length), "temperature": 2, "top_p": 1} for length in (3, 5, 25)]
    model = {"draft_tokens": 3, "max_image_tokens": 0, **model}

    def drafts(cluster):
        totals = [([], 0, 0)] + [(cluster.answer(it).token_ids, *draft_counts(cluster)) for it in requests]
        return [(now[0], now[1] - before[1], now[2] - before[2]) for before, now in pairwise(totals)]

    with on_twin(REFERENCES / family, [CARD], model={**UNTUNED, **model}) as cluster:
        on_card = drafts(cluster)
        answer = cluster.answer(requests[-1])
        assert scores(cluster, requests[-1]["prompt"] + answer.token_ids)[25:] == answer.logprobs
    on_cpu = drafts(start(REFERENCES / family, model={"kernels": "portable", **model}))
    # A near tie in the model itself may rightly go either way.
    alike = [(own, other) for own, other in zip(on_card, on_cpu, strict=True) if own[0] == other[0]]
    assert len(alike) >= 2 and all(own == other and own[1] > own[2] > 0 for own, other in alike)


def test_what_cannot_draft_is_refused_by_name(configure, variant):
    tokenizer = reference("llama/tokenizer.json")
    tokenizer["model"]["vocab"]["own"] = 258
    other = {"speculation": "draft", "draft_path": variant(tokenizer=json.dumps(tokenizer))}
    for family, model, cause in [
        (TINY, {"speculation": "draft"}, "needs model.draft_path"),
        (TINY, {**NGRAM, "draft_path": "x"}, 'model.draft_path needs model.speculation to be "draft"'),
        (TINY, {"draft_tokens": 2}, "model.draft_tokens needs model.speculation"),
        (TINY, {"speculation": "draft", "draft_path": "no such"}, "neither a folder"),
        (TINY, other, "its tokenizer is another"),
        (TINY, {"speculation": "mtp"}, "no head of llama is supported"),
        (TINY, {**itself("llama"), "speculation": "eagle3"}, "it is not an EAGLE-3 head"),
        (REFERENCES / "qwen3_5", {"speculation": "mtp"}, "has no layer for multi-token prediction"),
        (REFERENCES / "mistral", KINDS["eagle3"][1], "(128, 320), and this one's are (64, 320)"),
    ]:
        assert cause in configure(family, model=model).run("check").stderr, cause
