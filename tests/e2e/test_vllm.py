"""vLLM's flags and parameters."""

import re

import pytest

from harness.probes import probe, scores

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


def choice(cluster, **request):
    reply = cluster.post({"temperature": 0, **request})
    assert reply.status == 200, reply.json
    return reply.json["choices"][0]


def test_its_everyday_flags(configure):
    cluster = configure()
    flags = (
        "--max-model-len 300 --max-num-seqs 7 --max-num-batched-tokens 64 --no-enable-prefix-caching --enforce-eager"
    )
    info = cluster.start(*flags.split()).get("/server_info").json
    names = ("context_length", "max_running_requests", "chunked_prefill_size", "disable_radix_cache")
    assert [info[name] for name in names] == [300, 7, 64, True]
    assert "--max-total-tokens" in cluster.run("check", "--gpu-memory-utilization", "0.9").stderr


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"grammar": 'root ::= "(" root ")" | [0-9]{2}'}},
        {"guided_grammar": 'start: "(" start ")" | /[0-9]{2}/'},
        {"ebnf": 'root ::= "(" root ")" | [0-9] [0-9]'},
    ],
    ids=["ebnf", "lark", "sglang"],
)
def test_grammars(tiny, fields):
    for it in tiny.post({**CHAT, **fields, "n": 8, "seed": 1, "max_tokens": 99}).json["choices"]:
        opened, closed = re.fullmatch(r"(\(*)\d\d(\)*)", it["message"]["content"]).groups()
        assert len(opened) == len(closed)


@pytest.mark.parametrize("grammar", ["root ::= missing", "start: missing", "start: (", "}\nother: 1"])
def test_a_bad_grammar_names_its_field(tiny, grammar):
    reply = tiny.post({**CHAT, "guided_grammar": grammar})
    assert (reply.status, reply.json["error"]["param"]) == (400, "guided_grammar")


def test_truncation_keeps_the_last_tokens(tiny):
    prompt = probe(5000, 4)["prompt"]
    expected = choice(tiny, prompt=prompt[-10:], max_tokens=8)
    assert choice(tiny, prompt=prompt, max_tokens=8, truncate_prompt_tokens=10) == expected
    reply = tiny.post({"prompt": "x" * 50_000, "max_tokens": 4000, "truncate_prompt_tokens": -1, "stop": ["a", "e"]})
    assert reply.json["usage"]["prompt_tokens"] == 96


def test_prompt_logprobs_are_the_scores_and_change_nothing_else(tiny):
    request = {"prompt": probe(9, 1)["prompt"], "max_tokens": 3, "logprobs": 1}
    scored = choice(tiny, **request, prompt_logprobs=3)
    first, *rest = scored.pop("prompt_logprobs")
    assert first is None and scored == choice(tiny, **request)
    assert [it[str(token)]["logprob"] for it, token in zip(rest, request["prompt"][1:], strict=True)] == scores(
        tiny, request["prompt"]
    )[1:]
    assert all({1, 2, 3} <= {entry["rank"] for entry in it.values()} for it in rest)
    chat = tiny.post({**CHAT, "max_tokens": 1, "prompt_logprobs": 0}).json
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"] and chat["choices"][0]["logprobs"] is None


def test_bad_words_and_stop_strings(smol):
    request = {"prompt": "The largest city in the United States is", "max_tokens": 12}
    assert "New York" in choice(smol, **request)["text"]
    avoided = choice(smol, **request, bad_words=["New York"])["text"]
    assert avoided.startswith(" New") and "New York" not in avoided
    assert choice(smol, **request, stop="York", include_stop_str_in_output=True)["text"] == " New York"


def test_the_generation_prompt_can_be_left_out(smol):
    whole = smol.call("/tokenize", CHAT).json["tokens"]
    bare = smol.call("/tokenize", {**CHAT, "add_generation_prompt": False}).json["tokens"]
    assert smol.call("/detokenize", {"tokens": whole[len(bare) :]}).json["text"] == "assistant\n"
    assert smol.post({**CHAT, "add_generation_prompt": False, "max_tokens": 1}).json["usage"]["prompt_tokens"] == len(
        bare
    )
