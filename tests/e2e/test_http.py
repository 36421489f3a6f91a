"""The HTTP API, through OpenAI's own client where that can say it."""

import json
import math
from collections import Counter
from contextlib import closing

import openai
import pytest

from harness.cluster import SMOLLM2, read_reply

FRANCE = {"prompt": "The capital of France is"}
COUNT = {"prompt": "1, 2, 3, 4,"}
HI = [{"role": "user", "content": "Hi"}]


def client_of(cluster, key="unused"):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{cluster.port}/v1", api_key=key, max_retries=0)


@pytest.fixture
def client(smol):
    return client_of(smol)


def text(client, **fields):
    reply = client.completions.create(**{"model": SMOLLM2, "temperature": 0, "max_tokens": 16, **fields})
    return "".join(event.choices[0].text for event in (reply if fields.get("stream") else [reply]))


def test_the_openai_client_streams_a_chat_that_equals_the_whole_reply(client):
    (model,) = client.models.list().data
    request = {"model": model.id, "messages": HI, "temperature": 0, "max_tokens": 40}
    *events, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    whole = client.chat.completions.create(**request)
    assert "".join(event.choices[0].delta.content for event in events) == whole.choices[0].message.content
    assert whole.choices[0].message.content.startswith("Hello")
    assert (events[0].choices[0].delta.role, events[-1].choices[0].finish_reason) == ("assistant", "stop")
    assert (last.choices, last.usage.prompt_tokens) == ([], 31)
    assert last.usage.completion_tokens == whole.usage.completion_tokens == len(events)


def test_a_stop_string_never_shows_and_what_was_held_back_for_one_is_released(client):
    assert text(client, **COUNT, stop=["6, 7"], stream=True) == text(client, **COUNT, stop="6, 7") == " 5, "
    assert text(client, **COUNT, stop=["5, X"], max_tokens=3, stream=True) == " 5,"


def test_a_stream_equals_the_whole_reply_when_it_is_cut_inside_a_character(client):
    texts = [text(client, prompt="🦀" * 6, max_tokens=count) for count in range(1, 5)]
    assert [text(client, prompt="🦀" * 6, max_tokens=count, stream=True) for count in range(1, 5)] == texts
    assert any("\ufffd" in it for it in texts)


def test_a_seed_repeats_and_choices_differ(client):
    def choices(**fields):
        reply = client.completions.create(model=SMOLLM2, **FRANCE, temperature=1.5, **fields)
        return [choice.text for choice in reply.choices]

    three = choices(seed=42, n=3)
    assert len(set(three)) == 3 and choices(seed=42) == three[:1]
    assert choices() != choices()


@pytest.mark.parametrize("narrowest", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}], ids=str)
def test_each_filter_at_its_narrowest_is_greedy(client, narrowest):
    assert text(client, **FRANCE, temperature=2, extra_body=narrowest) == text(client, **FRANCE)


def test_echo_returns_the_prompt_with_its_scores(client):
    reply = client.completions.create(model=SMOLLM2, **FRANCE, temperature=0, max_tokens=1, echo=True, logprobs=2)
    (choice,) = reply.choices
    assert choice.text == "".join(choice.logprobs.tokens) == "The capital of France is Paris"
    assert choice.logprobs.text_offset == [0, 3, 11, 14, 21, 24]
    assert [score is None for score in choice.logprobs.token_logprobs] == [True] + [False] * 5


def test_log_probabilities_are_the_models_own_whatever_the_sampling(client):
    def top(**fields):
        reply = client.chat.completions.create(
            model=SMOLLM2, messages=HI, max_tokens=1, logprobs=True, top_logprobs=5, **fields
        )
        return [(it.token, it.logprob) for it in reply.choices[0].logprobs.content[0].top_logprobs]

    assert top(temperature=2, top_p=0.3, logit_bias={"223": 100}) == top(temperature=0)
    assert 0.5 < sum(math.exp(logprob) for _, logprob in top()) <= 1


def test_prompts_may_be_text_or_token_ids_alone_or_in_lists(client):
    ids = [504, 3575, 282, 4649, 314]
    for prompt in ([ids] * 2, [FRANCE["prompt"]] * 2):
        reply = client.completions.create(model=SMOLLM2, prompt=prompt, temperature=0)
        assert [choice.text for choice in reply.choices] == [text(client, prompt=ids)] * 2


@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({}, "prompt", "missing"),
        ({"prompt": ""}, "prompt", "empty"),
        ({"prompt": []}, "prompt", "empty"),
        ({"prompt": [49152]}, "prompt", "under 49152"),
        ({"prompt": [2**32 - 1]}, "prompt", "under 49152"),
        ({"prompt": [-1]}, "prompt[0]", "whole number"),
        ({**FRANCE, "logit_bias": {"49152": 1}}, "logit_bias", "under 49152"),
        ({**FRANCE, "stop_token_ids": [49152]}, "stop_token_ids", "under 49152"),
        ({**FRANCE, "temperature": -1}, "temperature", "from 0"),
        ({**FRANCE, "temperature": "hot"}, "temperature", "expected a number"),
        ({**FRANCE, "top_p": 1.5}, "top_p", "from 0 to 1"),
        ({**FRANCE, "max_tokens": 2**32 - 1}, "prompt", "8192"),
        ({**FRANCE, "n": 0}, "n", "at least 1"),
        ({**FRANCE, "n": 257}, "n", "limit is 256"),
        ({**FRANCE, "stop": ["a"] * 65}, "stop", "limit is 64"),
        ({**FRANCE, "stop": "a" * 1025}, "stop", "limit is 1024"),
        ({**FRANCE, "logprobs": 21}, "logprobs", "limit is 20"),
        ({**FRANCE, "best_of": 2}, "best_of", "not supported"),
        ({"messages": []}, "messages", "from 1"),
        ({"messages": [{"role": "cat", "content": "Hi"}]}, "messages[0]", "role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0]", "text"),
        ({"messages": [{"role": "user", "content": "7" * 9000}], "stream": True}, "messages", "8192"),
        (b"{", None, "not a JSON object"),
        (b'{"prompt": "\xff"}', None, "not a JSON object"),
        (b'{"prompt": ' + b"[" * 100_000, None, "nested more than 64"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_a_bad_request_is_a_400_that_names_its_cause(smol, body, param, cause):
    reply = smol.post(body)
    error = reply.json["error"]
    assert (reply.status, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert cause in error["message"]


def test_other_mistakes_have_their_own_status(smol):
    assert smol.post({**FRANCE, "model": "other"}).status == 404
    assert smol.get("/v2/models").status == 404
    assert smol.get("/v1/completions").status == 405
    assert read_reply(smol.send("POST", "/v1/completions", b" " * (17 << 20))).status == 413


@pytest.mark.parametrize(("size", "status"), [(63 << 10, 200), (64 << 10, 431)])
def test_headers_are_held_to_their_limit(tiny, size, status):
    with closing(tiny.send("GET", "/health", None, {"x-padding": "a" * size})) as link:
        assert link.getresponse().status == status


def test_keys_guard_everything_but_the_probes(start, tmp_path):
    keys = tmp_path / "keys.txt"
    keys.write_bytes(b"\xef\xbb\xbf# the team's\r\nfirst\r\n\r\nsecond \r\n")
    cluster = start(router={"api_key_file": str(keys)})
    assert [len(client_of(cluster, key).models.list().data) for key in ("first", "second")] == [1, 1]
    with pytest.raises(openai.AuthenticationError):
        client_of(cluster, "third").completions.create(model="default", prompt="a")
    assert [cluster.get(path).status for path in ("/v1/models", "/health", "/ready")] == [401, 200, 200]
    assert cluster.run("chat", "--max-tokens", "3", "Hi").returncode == 0


def test_min_tokens_holds_off_the_end_and_stop_strings(smol):
    eager = {**COUNT, "temperature": 0, "logit_bias": {"2": 100}, "max_tokens": 30}
    assert [smol.post({**eager, "min_tokens": it}).json["usage"]["completion_tokens"] for it in (0, 9)] == [1, 10]
    assert smol.post({**COUNT, "temperature": 0, "stop": ",", "min_tokens": 4}).json["choices"][0]["text"] == " 5, 6"
    begun_earlier = {**COUNT, "temperature": 0, "stop": "5,", "min_tokens": 2}
    assert smol.post(begun_earlier).json["choices"][0]["text"] == " "


def test_presence_and_frequency_penalties_count_the_output_and_repetition_the_prompt_too(client):
    penalties = {"presence_penalty": 0.7, "frequency_penalty": 1.1}
    request = {**COUNT, "temperature": 0, "max_tokens": 30, "logprobs": 20, **penalties}
    scores = client.completions.create(model=SMOLLM2, **request).choices[0].logprobs
    for at, top in enumerate(scores.top_logprobs):
        counts = Counter(scores.tokens[:at])
        penalised = {token: score - 0.7 * (token in counts) - 1.1 * counts[token] for token, score in top.items()}
        assert scores.tokens[at] == max(penalised, key=penalised.get)
    assert "".join(scores.tokens) != text(client, **COUNT, max_tokens=30)

    again = {"prompt": "The capital of France is Paris. The capital of", "max_tokens": 1}
    assert [text(client, **again, extra_body={"repetition_penalty": it}) for it in (1, 2)] == [" France", " the"]


def test_the_models_generation_config_gives_the_defaults(start, tiny, variant):
    defaults = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3}
    cluster = start(variant(generation_config=json.dumps({**defaults, "do_sample": True, "eos_token_id": [1, 320]})))
    request = {"prompt": "Hello", "seed": 1, "min_tokens": 2}
    neutral = {"temperature": 1, "top_k": 0, "top_p": 1, "repetition_penalty": 1}
    assert cluster.answer(request) == tiny.answer({**request, **defaults}) != tiny.answer(request)
    assert cluster.answer({**request, **neutral}) == tiny.answer(request)


def test_content_parts_equal_plain_text_and_a_final_message_can_be_continued(client):
    def answer(messages, **fields):
        reply = client.chat.completions.create(
            model=SMOLLM2, messages=messages, temperature=0, max_completion_tokens=3, logprobs=True, extra_body=fields
        )
        (choice,) = reply.choices
        assert b"".join(bytes(token.bytes) for token in choice.logprobs.content).decode() == choice.message.content
        return choice.message.content

    assert answer([{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]) == answer(HI)
    assert answer([*HI, {"role": "assistant", "content": "1, 2, 3,"}], continue_final_message=True) == " 4,"


@pytest.mark.parametrize("opening", ["d", "end", "<", " a b "])
def test_a_continued_message_ends_the_prompt_whatever_it_says(smol, opening):
    request = {"messages": [*HI, {"role": "assistant", "content": opening}], "continue_final_message": True}
    tokens = smol.call("/tokenize", request).json["tokens"]
    text = smol.call("/detokenize", {"tokens": tokens, "skip_special_tokens": False}).json["text"]
    assert text.endswith(f"<|im_start|>assistant\n{opening}")


def test_whole_numbers_may_be_written_as_floats(tiny):
    reply = tiny.post({"prompt": "a", "max_tokens": 2.0, "n": 2.0, "top_k": 40.0, "ignore_eos": True})
    assert reply.json["usage"]["completion_tokens"] == 4
