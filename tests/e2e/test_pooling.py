"""Embeddings and reranking, against what sentence-transformers gives. See scripts/make_pooling_reference.py."""

import importlib
import json
import math
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from harness.cluster import BOTH, ROOT, SPLIT, Cluster, wait_for

FOLDER = ROOT / "tests/reference/pooling"
QUERY, TEXTS, MODELS = json.loads((FOLDER / "expected.json").read_text()).values()
EMBEDDER, RERANKER = (name for name in MODELS if "/" in name)
PATIENT = {"admission": {"first_token_budget": "24h"}}


def path(name):
    return name if "/" in name else FOLDER / name


def embed(cluster, texts, **fields):
    reply = cluster.call("/v1/embeddings", {"input": texts, "truncate_prompt_tokens": -1, **fields})
    assert reply.status == 200, reply.json
    assert [it["index"] for it in reply.json["data"]] == list(range(len(reply.json["data"])))
    return [it["embedding"] for it in reply.json["data"]]


def scores(cluster, texts):
    reply = cluster.call("/v1/rerank", {"query": QUERY, "documents": texts})
    assert reply.status == 200, reply.json
    return [it["relevance_score"] for it in sorted(reply.json["results"], key=lambda it: it["index"])]


def check_parity(cluster, name):
    """Keys and values are rounded to bf16, and so are the real models' weights. Some kernels round activations too."""
    slack = 3 if "avx512-bf16" in cluster.log() or "cuda:0" in cluster.log() else 1
    expected = MODELS[name]
    assert scores(cluster, TEXTS) == pytest.approx(
        expected["scores"], abs=slack * (0.05 if name == RERANKER else 0.005)
    )
    if "embeddings" in expected:
        for got, wanted in zip(embed(cluster, TEXTS), expected["embeddings"], strict=True):
            assert math.dist(got, wanted) < slack * 0.012 * math.hypot(*wanted)


@pytest.fixture(scope="module")
def minilm(program):
    with Cluster(program, EMBEDDER, BOTH, **PATIENT) as cluster:
        yield cluster


@pytest.mark.parametrize("name", MODELS)
def test_it_matches_sentence_transformers_with_the_same_bits_in_any_batch_chunk_or_tp(start, name):
    plain = start(path(name), **PATIENT)
    check_parity(plain, name)
    alone = [scores(plain, [text])[0] for text in TEXTS]
    assert scores(plain, TEXTS[::-1]) == alone[::-1]
    other = start(path(name), [{"role": "prefill", "tp": 2, "max_chunk_tokens": 48}, SPLIT[1]], **PATIENT)
    assert scores(other, TEXTS) == alone
    assert other.get("/health_generate").status == 200
    assert [group["restarts"] for group in other.settle()] == [0, 0]


@pytest.mark.parametrize("name", ["roberta_dense", "qwen3_judge"])
def test_a_card_matches_it_too(on_twin, name):
    cluster = on_twin(path(name), model={"tuning": "off"}).start()
    check_parity(cluster, name)
    assert scores(cluster, TEXTS[:4])[1:3] == scores(cluster, TEXTS[1:3])


@pytest.mark.parametrize("name", ["roberta_dense", "llama_mean"])
def test_a_killed_rank_changes_no_bit(start, name):
    cluster = start(path(name), [{"max_chunk_tokens": 48, "kv_tokens": 1024}], **PATIENT)
    texts = [f"{number} {TEXTS[4]}" for number in range(40)]
    expected = embed(cluster, texts)
    rank = cluster.pids(0)[0]
    cluster.signal(rank, signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(embed, cluster, texts)
        wait_for(lambda: cluster.groups()[0]["queued"] > 1)
        cluster.signal(rank, signal.SIGKILL)
        assert answer.result() == expected


def test_openais_client_and_litellm_embed_and_rerank(minilm, monkeypatch):
    client = openai.OpenAI(base_url=minilm.url("/v1"), api_key="none")
    expected = embed(minilm, TEXTS[:2])
    # It asks for base64.
    reply = client.embeddings.create(model=EMBEDDER, input=TEXTS[:2])
    assert [it.embedding for it in reply.data] == [pytest.approx(it, rel=1e-7) for it in expected]
    tokens = minilm.call("/tokenize", {"prompt": TEXTS[:2]}).json["tokens"]
    assert reply.usage.prompt_tokens == sum(map(len, tokens)) and embed(minilm, tokens) == expected
    assert minilm.call("/detokenize", {"tokens": tokens[1]}).json["text"] == "cats purr ."
    [short] = client.embeddings.create(model=EMBEDDER, input=TEXTS[0], dimensions=8).data
    assert short.embedding == pytest.approx([it / math.hypot(*expected[0][:8]) for it in expected[0][:8]])

    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    litellm = importlib.import_module("litellm")
    own = {"model": f"hosted_vllm/{EMBEDDER}", "api_base": minilm.url("/v1"), "api_key": "none"}
    assert litellm.embedding(input=TEXTS[:1], **own).data[0]["embedding"] == pytest.approx(expected[0])
    [best] = litellm.rerank(query=QUERY, documents=TEXTS[1::-1], top_n=1, **own).results
    assert (best["index"], best["document"]["text"]) == (1, TEXTS[0])


def test_more_inputs_than_the_queue_has_places_are_all_served(start):
    cluster = start(path("roberta_dense"), admission={"max_queued_requests": 8, "first_token_budget": "24h"})
    assert embed(cluster, ["a", "b"] * 1024) == embed(cluster, ["a", "b"]) * 1024


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("embeddings", {"input": []}, "input"),
        ("embeddings", {"input": ["a"] * 2049}, "input"),
        ("embeddings", {"input": ["a", TEXTS[-1]]}, "input[1]"),
        ("embeddings", {"input": [30522]}, "input"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "input"),
        ("embeddings", {"input": "a", "dimensions": 385}, "dimensions"),
        ("embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("embeddings", {"input": "a", "prompt_name": "query"}, "prompt_name"),
        ("rerank", {"documents": ["a"]}, "query"),
        ("rerank", {"query": "a", "documents": ["a", 1]}, "documents[1]"),
        ("rerank", {"query": "a", "documents": TEXTS, "truncate": False}, "documents[5]"),
        ("completions", {"prompt": "a"}, "model"),
        ("chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "model"),
    ],
)
def test_bad_input_is_named(minilm, route, body, param):
    reply = minilm.call(f"/v1/{route}", body)
    assert (reply.status, reply.json["error"]["param"]) == (400, param)


def test_a_model_that_generates_does_not_embed(tiny):
    assert tiny.call("/v1/embeddings", {"input": "a"}).json["error"]["code"] == "wrong_model_kind"


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("modules.json", 'Normalize"\n', 'Whitening"\n', "Whitening"),
        ("modules.json", "2_Dense", "../2_Dense", "not a folder beside it"),
        ("1_Pooling/config.json", '"max"', '"median"', "median"),
        ("2_Dense/config.json", '"out_features": 24', '"out_features": 25', "2_Dense/linear.weight"),
        ("config.json", '"gelu"', '"relu"', "hidden_act"),
    ],
)
def test_files_that_ask_for_something_else_are_refused(configure, tmp_path, file, old, new, cause):
    folder = shutil.copytree(path("roberta_dense"), tmp_path / "model")
    (folder / file).write_text("\ufeff" + (folder / file).read_text().replace(old, new))
    assert cause in configure(folder).run("check").stderr
