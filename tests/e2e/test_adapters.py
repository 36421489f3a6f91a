"""LoRA adapters: against merged weights, in any batch, and loaded while the cluster serves."""

import json
from signal import SIGKILL
from statistics import mean

import pytest

from harness import weights
from harness.cluster import TINY, Cluster, wait_for
from harness.gpu_checks import CARD, UNTUNED
from harness.probes import REFERENCES, at_once, probe, scores
from harness.traffic import Traffic

KINDS = {"wide": {"rank": 16}, "odd": {"rank": 3}, "attention": {"modules": weights.ATTENTION[::2]}}
MIXED = [
    probe(length, 12, seed) | {"model": name} for seed, length in enumerate((1, 17, 70)) for name in ("default", *KINDS)
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    factors = {name: weights.adapter(folder / name, seed, **kind) for seed, (name, kind) in enumerate(KINDS.items())}
    weights.merged(folder / "merged", factors["odd"])
    return folder


@pytest.fixture(scope="module")
def tables(folders):
    return [{"name": name, "path": str(folders / name)} for name in KINDS]


@pytest.fixture(scope="module")
def adapted(program, tables):
    with Cluster(program, TINY, [{}], adapter=tables, model={"name": "base"}) as cluster:
        yield cluster


def distance(first, second):
    return mean(abs(a - b) for a, b in zip(first[1:], second[1:], strict=True))


def scores_with(cluster, model, tokens):
    request = {"model": model, "prompt": tokens, "max_tokens": 0, "echo": True, "logprobs": 1}
    return cluster.post(request).json["choices"][0]["logprobs"]["token_logprobs"]


def test_an_adapter_gives_what_its_merged_weights_give(adapted, start, folders, tiny):
    tokens = probe(200, 0)["prompt"]
    own, merged = scores_with(adapted, "odd", tokens), scores(start(folders / "merged"), tokens)
    assert distance(own, merged) < distance(own, scores(tiny, tokens)) / 10
    assert scores(adapted, tokens) == scores(tiny, tokens)


def test_it_has_every_name_that_clients_use_and_a_cache_of_its_own(adapted):
    request = probe(100, 6)
    names = [{"model": "odd"}, {"model": "base:odd"}, {"lora_path": "odd"}, {"model": "wide"}, {}]
    answers, cached = zip(*(adapted.answer_from_cache(request | name) for name in names), strict=True)
    assert cached == (0, 96, 96, 0, 0) and answers[0] == answers[1] == answers[2] != answers[3] != answers[4]
    assert {it["id"]: it["parent"] for it in adapted.get("/v1/models").json["data"]} == {"base": None} | dict.fromkeys(
        KINDS, "base"
    )
    assert adapted.post(request | {"model": "odd"}).json["model"] == "odd"
    assert [
        adapted.call("/generate", {"text": "a", **it}).status for it in ({"lora_path": "x"}, {"model": "base:x"})
    ] == [404] * 2


def test_the_bits_are_the_same_in_any_batch_and_layout_and_after_a_kill(adapted, start, tables):
    alone = [adapted.answer(request) for request in MIXED]
    assert at_once(adapted, MIXED) == alone
    groups = [{"role": "prefill", "tp": 2, "pp": 2, "max_chunk_tokens": 32}, {"role": "decode", "tp": 3}]
    cluster = start(TINY, groups, adapter=tables, model={"speculation": "ngram"})
    assert at_once(cluster, MIXED) == alone
    request = probe(20, 400) | {"model": "wide"}
    stream = cluster.stream(request).read(2)
    cluster.signal(cluster.pids(1)[1], SIGKILL)
    assert stream.finish() == adapted.answer(request)


def test_on_cards(on_twin, adapted, tables):
    cluster = on_twin(TINY, [{**CARD, "device": "cuda:0,1"}], model=UNTUNED, adapter=tables).start()
    requests = [request | {"max_tokens": 3} for request in MIXED[:8]]
    assert at_once(cluster, requests) == [cluster.answer(request) for request in requests]
    tokens = probe(24, 0)["prompt"]
    on_cpu = scores_with(adapted, "wide", tokens)
    assert distance(scores_with(cluster, "wide", tokens), on_cpu) < distance(scores(adapted, tokens), on_cpu) / 10


def test_adapters_come_and_go_while_others_serve(start, adapted, folders, cases, tmp_path):
    cluster = start(TINY)
    request, long = (probe(30, tokens) | {"model": "mine"} for tokens in (9, 900))
    weights.adapter(tmp_path / "temporary", 0, **KINDS["wide"])
    with Traffic(cluster, cases):
        processes = cluster.processes()
        assert cluster.post(request).status == 404
        load = {"lora_name": "mine", "lora_path": str(tmp_path / "temporary")}
        assert cluster.call("/load_lora_adapter", load).json["success"]
        assert "already" in cluster.call("/v1/load_lora_adapter", load).json["message"]
        assert cluster.answer(request) == adapted.answer(request | {"model": "wide"})
        assert cluster.processes() == processes and "as the file says" in cluster.ask("apply")

        (tmp_path / "temporary").rename(tmp_path / "gone")
        cluster.ask("restart", "--rolling", "--yes")
        stream = cluster.stream(long).read(1)
        cluster.call("/v1/load_lora_adapter", {**load, "lora_path": str(folders / "odd"), "load_inplace": True})
        assert cluster.answer(request) == adapted.answer(request | {"model": "odd"})
        assert cluster.call("/unload_lora_adapter", {"lora_name": "mine"}).status == 200
        assert cluster.post(request).status == 404 and stream.finish() == adapted.answer(long | {"model": "wide"})
    wait_for(lambda: not list(cluster.folder.glob("*/default/adapter-*")))


def test_an_adapter_that_would_not_be_computed_as_peft_does_is_refused(adapted, tmp_path):
    weights.adapter(tmp_path / "other", 0, model=str(REFERENCES / "qwen2"))
    weights.adapter(tmp_path / "dora", 0)
    config = tmp_path / "dora/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_dora": True}))
    for name, cause in (("other", "another model"), ("dora", "use_dora"), (".", "not a PEFT adapter")):
        reply = adapted.call("/load_lora_adapter", {"lora_name": "bad", "lora_path": str(tmp_path / name)})
        assert (reply.status, reply.json["success"]) == (400, False) and cause in reply.json["message"]
    assert adapted.status()["models"][0]["adapters"] == list(KINDS)
