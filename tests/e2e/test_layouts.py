"""Whole experts, data-parallel attention and pipelines give the bits of one rank."""

import json
from signal import SIGKILL, SIGSTOP

import pytest

from harness.cluster import TINY
from harness.gpu_checks import CARD, UNTUNED
from harness.marks import usually
from harness.pictures import about, as_file, draw
from harness.probes import (
    FAMILIES,
    REFERENCES,
    at_once,
    draft_counts,
    parity_error,
    probe,
    probes,
    reference,
    repetitive,
)
from harness.traffic import Traffic

WHOLE = {"expert_parallel": True}
ALONE = {"data_parallel_attention": True}
ONE_LAYER = {"awq", "gptq", "gptq_8_bits"}
TIERS = {"kv_tokens": 8192, "hicache_ratio": 2}
MOE = REFERENCES / "qwen3_moe"
FORMAT = {"response_format": {"type": "json_object"}}


def has_experts(family):
    config = json.dumps(reference(f"{family}/config.json"))
    return any(
        f'"{key}": {count}' in config for key in ("num_experts_per_tok", "top_k_experts") for count in range(1, 9)
    )


WITH_EXPERTS = [family for family in FAMILIES if has_experts(family)]


def survives_kills(cluster, plain, victims):
    for group, rank in victims:
        victim = cluster.pids(group)[rank]
        cluster.signal(victim, SIGSTOP)
        stream = cluster.stream(probe(200, 16))
        cluster.signal(victim, SIGKILL)
        assert stream.finish() == plain.answer(probe(200, 16))
        cluster.settle()


@pytest.mark.parametrize("family", usually(WITH_EXPERTS, "deepseek_v4 nemotron_h qwen3_5_moe"))
@pytest.mark.parametrize("layouts", [(WHOLE, ALONE), pytest.param((ALONE, WHOLE), marks=pytest.mark.exhaustive)])
def test_groups_with_whole_experts_hand_off_to_each_other(start, family, layouts):
    plain = start(REFERENCES / family)
    groups = [
        {"role": role, "tp": 3, **TIERS, **layout} for role, layout in zip(("prefill", "decode"), layouts, strict=True)
    ]
    cluster = start(REFERENCES / family, groups)
    assert at_once(cluster, probes()) == at_once(plain, probes())
    assert parity_error(cluster, f"{family}/expected.json") == parity_error(plain, f"{family}/expected.json")
    assert [(group["hand_offs"] > 0, group["failed_hand_offs"]) for group in cluster.settle()] == [(True, 0)] * 2
    survives_kills(cluster, plain, [(0, 2), (1, 1)])


def test_the_pool_grows_with_ranks_that_attend_alone_and_they_may_outnumber_the_experts(start, variant):
    config = reference("qwen3_moe/config.json") | {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2}
    folder, model = variant(MOE, config=json.dumps(config)), {"weights": "random"}
    plain = start(folder, model=model)
    cluster = start(folder, [{"tp": 5, "kv_tokens": 512, "collectives": "network", **ALONE}], model=model)
    assert cluster.groups()[0]["kv"]["total_tokens"] == 5 * 512
    requests = [probe(400, 100, seed) for seed in range(5)]
    assert at_once(cluster, requests) == at_once(plain, requests)
    assert cluster.settle()[0]["preemptions"] == 0
    assert [cluster.answer_from_cache(requests[0])[1] for _ in range(2)] == [0, 384]


@pytest.mark.parametrize("family", usually(sorted({*FAMILIES} - ONE_LAYER), "llama gemma4 deepseek_v4 glm_moe_dsa"))
def test_a_pipeline_hands_off_and_survives_kills(start, family):
    plain = start(REFERENCES / family)
    has_state = plain.get("/server_info").json["page_size"] > 16
    prefill = {"role": "prefill", "pp": 2, "tp": 2, "max_chunk_tokens": 100, **TIERS}
    decode = {"role": "decode", "pp": 2 if has_state else 1, "tp": 1 if has_state else 3, **TIERS}
    cluster = start(REFERENCES / family, [prefill, decode])
    assert at_once(cluster, probes()) == at_once(plain, probes())
    assert parity_error(cluster, f"{family}/expected.json") == parity_error(plain, f"{family}/expected.json")
    assert [(group["hand_offs"] > 0, group["failed_hand_offs"]) for group in cluster.settle()] == [(True, 0)] * 2
    survives_kills(cluster, plain, [(0, 0), (0, 3), (1, 1)])


@pytest.mark.parametrize("layout", [{"pp": 2}, {"tp": 2, **ALONE}, {"tp": 2, "pp": 2, **ALONE}], ids=str)
def test_images_formats_and_drafts_go_through_each(start, layout):
    folder = REFERENCES / "qwen3_vl_moe"
    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 24, "seed": 1, "ignore_eos": False}
    requests = [{**about([as_file(draw(96, 64))]), "max_tokens": 8, "seed": 1}, chat | FORMAT]
    requests += [repetitive(probe(40, 0, seed)) for seed in range(4)]
    drafting = {"speculation": "draft", "draft_path": str(folder), "draft_tokens": 2}
    expected = at_once(start(folder), requests)
    assert at_once(start(folder, [layout]), requests) == expected
    cluster = start(folder, [layout], model=drafting)
    assert at_once(cluster, requests) == expected and draft_counts(cluster)[1] > 0


def test_a_layout_is_changed_under_traffic(start, cases):
    cluster = start()
    with Traffic(cluster, cases):
        cluster.edit(group=[{"role": "prefill"}, {"role": "decode", "pp": 2}])
        cluster.ask("apply", "--yes")


@pytest.mark.parametrize(
    ("model", "groups", "advice"),
    [
        (TINY, [{"tp": 2, **WHOLE}], "has none; leave them out"),
        (TINY, [{"pp": 9}], "pp = 3 would work"),
        (TINY, [{"tp": 10}], "tp = 5 with pp = 2 would work"),
        (MOE, [{"tp": 3, "max_running_requests": 2, **ALONE}], "max_running_requests = 3 would work"),
        (MOE, [{"tp": 2, "ep_size": 2}], "group.expert_parallel"),
        (MOE, [{"tp": 20}], "data_parallel_attention = true would work"),
        (
            MOE,
            [{"tp": 2, "expert_parallel": False, **ALONE}],
            "line 9: group.data_parallel_attention needs expert_parallel",
        ),
        (REFERENCES / "gemma4", [{"role": "prefill", "pp": 2}, {"role": "decode"}], "pp = 2 in both would work"),
    ],
)
def test_check_refuses_an_impossible_layout_and_names_one_that_works(configure, model, groups, advice):
    refusal = configure(model, groups).run("check")
    assert refusal.returncode and advice in refusal.stderr


def test_sglangs_flags_choose_the_layout(configure):
    cluster = configure(MOE).start(
        "--tp", "2", "--ep-size", "2", "--dp", "2", "--enable-dp-attention", "--pp-size", "2"
    )
    info = cluster.get("/server_info").json
    assert [info[f"{kind}_size"] for kind in ("tp", "ep", "dp", "pp")] == [2] * 4 and len(cluster.pids(0)) == 4


ON_CARDS = {
    "alone": ("deepseek_v4", ALONE, None),
    "whole": ("qwen3_5_moe", WHOLE, None),
    "latent": ("nemotron_h", WHOLE, None),
    "fallback": ("qwen3_moe", ALONE, "peer-writes-vanish"),
    "no-access": ("gemma4", WHOLE, "no-peer-access"),
    "pipeline": ("deepseek_v41", {"pp": 2}, None),
    "norms": ("gemma4", {"pp": 2}, None),
}


@pytest.mark.parametrize("case", usually(ON_CARDS, "alone whole fallback"))
def test_on_cards(on_twin, tmp_path, case):
    family, layout, fault = ON_CARDS[case]
    requests = [probe(length, 4, seed) for seed, length in enumerate((1, 2, 3, 5, 21))]
    expected = at_once(on_twin(REFERENCES / family, model=UNTUNED).start(), requests)
    group = {**CARD, "device": "cuda:0,1", **layout}
    cluster = on_twin(REFERENCES / family, [group], model=UNTUNED, faults=[fault] if fault else []).start()
    assert at_once(cluster, requests) == expected
    assert ("experts' rows go through NCCL" in cluster.log()) == bool(fault)

    # The other rank is left waiting inside a kernel, and is not restarted.
    survivor, victim = cluster.pids(0)
    cluster.signal(victim, SIGSTOP)
    stream = cluster.stream(requests[2])
    cluster.signal(victim, SIGKILL)
    assert stream.finish() == expected[2] and cluster.pids(0)[0] == survivor


@pytest.mark.exhaustive
def test_steps_beyond_the_graphs_and_between_stages_on_cards(on_twin):
    requests = [probe(600, 2), probe(3, 2)]
    large = {**CARD, "max_chunk_tokens": 1200, "kv_tokens": 2048}
    expected = at_once(on_twin(MOE, [large], model=UNTUNED).start(), requests)
    groups = [
        {**large, "role": "prefill", "device": "cuda:0,1", **ALONE},
        {**large, "role": "decode", "device": "cuda:2,3", "pp": 2},
    ]
    for prefill in (groups[0], groups[0] | WHOLE):
        cluster = on_twin(MOE, [prefill, groups[1]], cards="90 90 90 90", model=UNTUNED).start()
        assert at_once(cluster, requests) == expected and cluster.settle()[0]["hand_offs"] == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", [WHOLE, ALONE], ids=["whole", "alone"])
def test_tuning_changes_no_bit_with_whole_experts(on_twin, layout):
    expected = on_twin(MOE, model=UNTUNED).start().answer(probe(21, 4))
    cluster = on_twin(MOE, [{**CARD, "device": "cuda:0,1", **layout}]).start()
    assert cluster.answer(probe(21, 4)) == expected and "dropped" not in cluster.log()
