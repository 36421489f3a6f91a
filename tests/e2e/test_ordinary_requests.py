"""What clients of other servers really send, and what they must get for it."""

import json
import random
import re

import pytest

import bulkhead
from harness.cluster import TINY
from harness.probes import TERSE

HI = [{"role": "user", "content": "Hi"}]
COUNTING = [{"role": "user", "content": "Count to five"}, {"role": "assistant", "content": "1, 2,"}]


def content(cluster, **request):
    reply = cluster.post({"messages": HI, "max_tokens": 4, "temperature": 0, **request})
    assert reply.status == 200, reply.json
    return reply.json["choices"][0]["message"]["content"]


def prompt_of(cluster, messages):
    tokens = cluster.call("/tokenize", {"messages": messages}).json["tokens"]
    return cluster.call("/detokenize", {"tokens": tokens, "skip_special_tokens": False}).json["text"]


def samples(cluster, route, copies, n, **sampling):
    """The output's tokens, for each of `n` choices of each copy of a prompt."""
    common = {"ignore_eos": True, "temperature": 5, **sampling}
    if route == "grpc":
        with bulkhead.Client(f"127.0.0.1:{cluster.grpc_port}") as client:
            replies = [client.generate([5, 6], max_tokens=16, **common) for _ in range(copies * n)]
        return [tuple(token.id for token in reply.tokens) for reply in replies]
    if route.startswith("generate"):
        own = {"max_new_tokens": 16, "n": n, **common}
        request = {"input_ids": [[5, 6]] * copies, "sampling_params": [own] * copies if "list" in route else own}
        return [tuple(choice["output_ids"]) for choice in cluster.call("/generate", request).json]
    request = {"max_tokens": 16, "return_token_ids": True, "n": n, **common}
    bodies = [{"messages": HI}] * copies if route == "chat" else [{"prompt": [[5, 6]] * copies}]
    return [tuple(it["token_ids"]) for body in bodies for it in cluster.post({**body, **request}).json["choices"]]


@pytest.mark.parametrize("route", ["completions", "chat", "generate", "generate with a list", "grpc"])
def test_samples_are_independent_on_every_route_unless_there_is_a_seed(tiny, route):
    rng = random.Random(route)
    drawn = []
    for copies, n in ((rng.randint(2, 4), rng.randint(1, 4)) for _ in range(4)):
        drawn += samples(tiny, route, copies, n)
        assert len(set(drawn)) == len(drawn) >= copies * n
    assert samples(tiny, route, 3, 2, seed=7) == samples(tiny, route, 1, 2, seed=7) * 3


def test_a_format_leaves_an_escape_as_the_model_would_write_it(smol):
    line = '{"city": "Z\\u00fcrich"}'
    request = {"prompt": f"{line}\n" * 4, "json_schema": {"type": "object"}, "max_tokens": 20, "temperature": 0}
    assert smol.post(request).json["choices"][0]["text"] == line


def test_every_way_to_ask_for_the_last_message_to_go_on_does_so(smol):
    expected = content(smol, messages=COUNTING, continue_final_message=True)
    prefixed = [COUNTING[0], {**COUNTING[1], "prefix": True}]
    assert expected.startswith(" 3") and content(smol, messages=prefixed) == expected
    assert content(smol, messages=COUNTING, continue_final_message=True, add_generation_prompt=False) == expected
    assert smol.post({"messages": [*prefixed, *HI]}).json["error"]["message"] == "only the last message can be a prefix"


def test_a_tool_with_empty_properties_gets_no_arguments(tiny):
    tool = {"type": "function", "function": {"name": "clock", "parameters": {"type": "object", "properties": {}}}}
    request = {"messages": HI, "tools": [tool], "tool_choice": tool, "n": 8, "max_tokens": 100, "seed": 1}
    request["logit_bias"] = TERSE
    calls = [choice["message"]["tool_calls"] for choice in tiny.post(request).json["choices"]]
    assert {call["function"]["arguments"] for (call,) in calls} == {"{}"}


def test_the_error_for_a_long_prompt_has_the_phrases_that_clients_look_for(smol):
    for request in ({"messages": HI, "max_tokens": 8190}, {"prompt": [5] * 8200}, {"prompt": "a b " * 400_000}):
        error = smol.post(request).json["error"]
        assert "prompt is too long" in error["message"] and "maximum context length is 8192 tokens" in error["message"]


@pytest.mark.parametrize(
    "extra",
    [
        {"cache_prompt": True, "keep_alive": "5m", "repeat_penalty": 1.0, "request_id": "a1"},
        {"reasoning_effort": "medium"},
        {"thinking": {"type": "enabled"}},
        {"thinking": {"type": "disabled"}, "enable_thinking": False},
    ],
    ids=str,
)
def test_parameters_that_cannot_change_the_result_do_not(tiny, extra):
    assert content(tiny, **extra) == content(tiny)


@pytest.mark.parametrize(
    "extra",
    [
        {"repeat_penalty": 1.2},
        {"thinking": {"type": "enabled", "budget_tokens": 9}},
        {"thinking": {"type": "sometimes"}},
        {"structured_outputs": {"structural_tag": "{}"}},
        {"structured_outputs": {"regex": "a", "choice": ["a"]}},
        {"structured_outputs": {"regex": "a"}, "regex": "a"},
        {"guided_choice": []},
        {"max_tokens": -2},
    ],
    ids=str,
)
def test_their_kin_that_could_change_it_are_refused(tiny, extra):
    assert tiny.post({"messages": HI, "max_tokens": 1, **extra}).status == 400


@pytest.mark.parametrize(
    ("format_", "pattern"),
    [
        ({"structured_outputs": {"regex": "yes|no"}}, "yes|no"),
        ({"structured_outputs": {"choice": ["a.*", 'b"\n/']}}, 'a\\.\\*|b"\n/'),
        ({"guided_choice": ["yes", "né"]}, "yes|né"),
        ({"structured_outputs": {"json": {"enum": [10, 20]}}}, "10|20"),
        ({"structured_outputs": {"json_object": True}}, "(?s){.*"),
    ],
    ids=str,
)
def test_vllms_formats_are_enforced(tiny, format_, pattern):
    assert re.fullmatch(pattern, content(tiny, **format_, max_tokens=8))


def test_minus_one_is_the_rest_of_the_context(start):
    cluster = start(TINY, model={"max_context": 200})
    request = {"ignore_eos": True, "max_tokens": -1}
    for body in ({"prompt": [5, 6]}, {"messages": HI}):
        assert cluster.post({**body, **request}).json["usage"]["total_tokens"] == 200
    native = {"input_ids": [5, 6], "sampling_params": {"ignore_eos": True, "max_new_tokens": -1}}
    assert len(cluster.call("/generate", native).json["output_ids"]) == 198


def test_a_completion_counts_the_tokens_that_tokenize_does_with_or_without_special_ones(tiny):
    for adds in (True, False):
        request = {"prompt": "Hi", "add_special_tokens": adds}
        assert tiny.post(request).json["usage"]["prompt_tokens"] == tiny.call("/tokenize", request).json["count"]


def test_half_of_a_surrogate_pair_is_the_replacement_character(smol):
    for sent, read in [
        ("a \ud83e", "a \ufffd"),
        ("\udd2a\ud83e\ud83e\udd2a", "\ufffd\ufffd🤪"),
        ("\\ud83e", "\\ud83e"),
    ]:
        assert f"\n{read}<|im_end|>" in prompt_of(smol, [{"role": "user", "content": sent}]), json.dumps(sent)


def test_thinking_parts_of_a_history_are_its_reasoning(start, variant):
    cluster = start(
        variant(chat_template="{% for m in messages %}({{ m.reasoning_content }}|{{ m.content }}){% endfor %}")
    )
    parts = [{"type": "thinking", "thinking": "Hm"}, {"type": "redacted_thinking", "data": "x"}]
    parts += [{"type": "reasoning", "text": "So"}, {"type": "text", "text": "Hello"}]
    assert prompt_of(cluster, [*HI, {"role": "assistant", "content": parts}]) == "(|Hi)(Hm\nSo|Hello)"
    assert cluster.call("/tokenize", {"messages": [{"role": "user", "content": parts}]}).status == 400
