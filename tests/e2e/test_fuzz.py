"""Valid requests, broken at random. None may get a 500, hang, or restart anything."""

import copy
import json
import random
from collections import Counter

from harness.cluster import SPLIT, TINY

SCHEMA = {"type": "object", "properties": {"a": {"type": "array", "items": {"enum": [1, "b"]}, "maxItems": 2}}}
TOOL = {"type": "function", "function": {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "2"},
]
SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 1, "n": 2, "stop": ["x"]}
SAMPLING |= {"presence_penalty": 1, "repetition_penalty": 1.1, "logit_bias": {"5": 1}, "stop_token_ids": [7]}
STREAM = {"stream": True, "stream_options": {"include_usage": True}, "priority": 1, "cache_salt": "s", "rid": "r"}
FORMAT = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
VALID = [
    ("/v1/completions", {"prompt": [[5, 6], [7]], "echo": True, "logprobs": 2, "max_tokens": 2, **SAMPLING}),
    ("/v1/completions", {"prompt": "Hello", "regex": "[a-c]+", "min_tokens": 1, "max_tokens": 2, **STREAM}),
    ("/v1/chat/completions", {"messages": MESSAGES, "tools": [TOOL], "tool_choice": "required", "max_tokens": 2}),
    ("/v1/chat/completions", {"messages": MESSAGES[:1], "response_format": FORMAT, "max_tokens": 2, **STREAM}),
    ("/generate", {"input_ids": [5], "sampling_params": {**SAMPLING, "max_new_tokens": 2}, "logprob_start_len": 0}),
    ("/tokenize", {"messages": MESSAGES, "chat_template_kwargs": {"a": 1}, "continue_final_message": True}),
    ("/detokenize", {"tokens": [[5], [300]], "skip_special_tokens": False}),
    ("/abort_request", {"rid": "nobody"}),
]
ODD = [
    None,
    True,
    0,
    -1,
    320,
    2**31,
    2**32,
    2**63,
    2**64,
    10**30,
    1e308,
    1e-320,
    0.5,
    float("nan"),
    "",
    " ",
    "\0",
    "🦀",
]
ODD += ["\ud800", "{{ 1/0 }}", "(", "a{99999}", "#", "</s>", "a" * 5000, [], [[]], [None], [""], {}, {"$ref": "#"}]


def slots(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


def broken(rng, request):
    request = copy.deepcopy(request)
    for _ in range(rng.randint(1, 3)):
        if places := list(slots(request)):
            (parent, key) = rng.choice(places)
            (other, other_key) = rng.choice(places)
            parent[key] = copy.deepcopy(rng.choice([rng.choice(ODD)] * 4 + [other[other_key], [parent[key]] * 2]))
    body = bytearray(json.dumps(request).encode())
    if rng.random() < 0.15:
        at = rng.randrange(len(body))
        body[at : at + rng.choice([0, 1, 8, len(body)])] = rng.randbytes(rng.randrange(3))
    return bytes(body)


def test_ten_thousand_bad_requests_get_clear_errors_and_harm_nothing(start):
    cluster = start(TINY, SPLIT, model={"max_context": 640})
    rng = random.Random(1)
    statuses = Counter()
    assert {cluster.send("POST", *request).getresponse().status for request in VALID} == {200}
    while statuses[400] < 10_000:
        path, request = rng.choice(VALID)
        link = cluster.send("POST", path, body := broken(rng, request))
        response = link.getresponse()
        reply = response.read()
        link.close()
        statuses[response.status] += 1
        assert response.status in (200, 400), (body, reply)
        assert b'{"error"' not in reply if response.status == 200 else json.loads(reply)["error"]["message"], (
            body,
            reply,
        )
    assert statuses[200] > 200
    assert [it["restarts"] for it in (cluster.status()["router"], *cluster.settle())] == [0, 0, 0]
    assert "panic" not in cluster.log()
