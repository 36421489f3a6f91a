"""Formats, tool calls and reasoning. The tiny model's weights are random, so only a grammar can make it write them."""

import json
import re
from pathlib import Path
from signal import SIGKILL, SIGSTOP
from typing import Literal

import grpc
import openai
import pydantic
import pytest
from google.protobuf.message_factory import GetMessageClass

from bulkhead._wire import SERVICE
from harness.cluster import SMOLLM2, SPLIT, TINY, Stream, wait_for
from harness.probes import TERSE

HI = [{"role": "user", "content": "Hi"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Zürich", 'a "}" </tool_call>']}, "days": {"enum": [1, 2, 30]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "A city's weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]
TURNS = """{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}{% for m in messages %}<s>{{ ROLE }}
{{ m.content }}{% for call in m.tool_calls or [] %}CALL{% endfor %}</s>{% endfor %}<s>assistant\n"""
HERMES = TURNS.replace("ROLE", "m.role").replace("CALL", "<tool_call>{{ call.function | tojson }}</tool_call>")
LLAMA3 = TURNS.replace("ROLE", "'ipython' if m.role == 'tool' else m.role").replace(
    "CALL", '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}'
)
THINKS = HERMES + "<think>{% if enable_thinking is false %}</think>{% endif %}"
END_OF_THOUGHT = 258
TINY_Z = 91


@pytest.fixture
def thinker(variant):
    tokenizer = json.loads(Path(TINY, "tokenizer.json").read_text())
    tag = {**tokenizer["added_tokens"][0], "id": END_OF_THOUGHT, "content": "</think>", "special": False}
    tokenizer["added_tokens"].append(tag)
    return variant(chat_template=THINKS, tokenizer=json.dumps(tokenizer))


def open_chat(cluster, request):
    return Stream(cluster.send("POST", "/v1/chat/completions", {"messages": HI, "stream": True, **request}))


def joined(stream):
    """Each choice's content, reasoning, calls and finish reason."""
    list(stream)
    assert stream.is_done
    choices = {}
    for choice in (choice for event in stream.events for choice in event["choices"]):
        whole = choices.setdefault(choice["index"], ["", "", [], None])
        delta = choice["delta"]
        whole[0] += delta["content"] or ""
        whole[1] += delta.get("reasoning_content", "")
        for call in delta.get("tool_calls", []):
            if "id" in call:
                whole[2].append([call["id"], call["function"]["name"], ""])
            whole[2][call["index"]][2] += call["function"]["arguments"]
        whole[3] = choice["finish_reason"]
    return [choices[index] for index in sorted(choices)]


def chat(cluster, **request):
    """As `joined` gives them, once the whole reply is seen to equal the stream."""
    request = {"messages": HI, "seed": 1, "max_tokens": 600, **request}
    if cluster.settings["model"]["path"] != SMOLLM2:
        request.setdefault("logit_bias", TERSE)
    reply = cluster.post(request)
    assert reply.status == 200, reply.json

    def parts(message):
        calls = [
            [it["id"], it["function"]["name"], it["function"]["arguments"]] for it in message.get("tool_calls", [])
        ]
        return message["content"] or "", message.get("reasoning_content", ""), calls

    whole = [[*parts(choice["message"]), choice["finish_reason"]] for choice in reply.json["choices"]]
    assert joined(open_chat(cluster, request)) == whole
    return whole


def schema(body):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "any", "schema": body}}}


def unique_tool(strict):
    parameters = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    return {"type": "function", "function": {"name": "odd", "parameters": parameters, "strict": strict}}


def is_city(text):
    value = json.loads(text)
    return sorted(value) == CITY["required"] and all(value[it] in CITY["properties"][it]["enum"] for it in value)


def test_the_openai_client_parses_into_a_pydantic_model(smol):
    class Place(pydantic.BaseModel):
        name: str
        is_capital: bool

    class Country(pydantic.BaseModel):
        continent: Literal["Europe", "Asia"]
        largest_city: Place

    client = openai.OpenAI(base_url=smol.url("/v1"), api_key="unused")
    messages = [{"role": "user", "content": "Describe France as JSON."}]
    reply = client.chat.completions.parse(model=SMOLLM2, messages=messages, response_format=Country, temperature=0)
    assert reply.choices[0].message.parsed.largest_city.name == "Paris"


def test_the_openai_client_makes_a_round_trip_with_a_tool(smol):
    class Weather(pydantic.BaseModel):
        city: Literal["Paris", "Oslo"]

    client = openai.OpenAI(base_url=smol.url("/v1"), api_key="unused")
    messages = [{"role": "user", "content": "How warm is it in Paris?"}]
    request = {"model": SMOLLM2, "messages": messages, "temperature": 0, "max_tokens": 60}
    tools = {"tools": [openai.pydantic_function_tool(Weather)], "parallel_tool_calls": False}
    with client.chat.completions.stream(**request, **tools, tool_choice="required") as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.parsed_arguments) == ("tool_calls", Weather(city="Paris"))

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "It is 21 degrees in Paris."}]
    assert "21" in client.chat.completions.create(**request, **tools, tool_choice="none").choices[0].message.content


def test_every_choice_matches_its_schema_or_its_regex(tiny):
    choices = chat(tiny, n=16, **schema(CITY))
    assert all(is_city(text) and reason == "stop" for text, _, _, reason in choices)
    assert len({choice[0] for choice in choices}) > 3 and all(it[0].startswith('{"city": ') for it in choices)
    for regex in (r"\d{3}/[a-c]{2,4}é", r"/\\|\n\"", r"(?i)aye|no"):
        assert all(re.fullmatch(regex, text, re.ASCII) for text, *_ in chat(tiny, n=8, regex=regex))


def test_json_object_gives_an_object_and_max_tokens_still_cuts_it(smol):
    request = {"messages": [{"role": "user", "content": "Give Ann's age, 31, as JSON."}], "temperature": 0}
    ((text, *_),) = chat(smol, **request, response_format={"type": "json_object"})
    assert 31 in json.loads(text).values()
    ((cut, _, _, reason),) = chat(smol, **request, response_format={"type": "json_object"}, max_tokens=2)
    assert text.startswith(cut) and reason == "length"


@pytest.mark.parametrize("template", [HERMES, LLAMA3, None], ids=["Hermes", "Llama 3", "no tools of its own"])
def test_calls_follow_tool_choice_and_go_back_into_the_prompt(start, variant, template):
    cluster = start(variant(chat_template=template) if template else TINY)
    choices = chat(cluster, n=12, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    assert {(text, len(calls), reason) for text, _, calls, reason in choices} == {("", 1, "tool_calls")}
    calls = [calls[0] for _, _, calls, _ in choices]
    assert all(is_city(arguments) if name == "weather" else arguments == "{}" for _, name, arguments in calls)
    assert (len({call[0] for call in calls}), {call[1] for call in calls}) == (12, {"weather", "time"})

    named = {"type": "function", "function": {"name": "time"}}
    assert {call[1] for choice in chat(cluster, n=6, tools=TOOLS, tool_choice=named) for call in choice[2]} == {"time"}
    assert chat(cluster, tools=TOOLS, tool_choice="none", max_tokens=20) == chat(cluster, max_tokens=20)
    ((text, _, calls, _),) = chat(cluster, tools=TOOLS, max_tokens=20)
    assert text and not calls

    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Zürich"}'}}
    history = [
        *HI,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Fog"},
    ]
    tokens = cluster.call("/tokenize", {"messages": history, "tools": TOOLS}).json["tokens"]
    prompt = cluster.call("/detokenize", {"tokens": tokens}).json["text"]
    assert re.search(r"""A city's weather.*"(arguments|parameters)": \{"city": "Zürich"}}.*Fog""", prompt, re.DOTALL)


def test_keywords_that_bind_nothing_and_the_widest_bounds_are_taken(tiny):
    properties = {
        "format": {"type": "string", "format": "path", "maxLength": 2},
        "long": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        "list": {"type": "array", "uniqueItems": False, "maxItems": 0},
    }
    body = {**CITY, "properties": properties, "required": list(properties), "propertyNames": {"type": "string"}}
    for request in (schema(body), {"response_format": {"type": "json_object", "schema": body}}):
        assert [type(value) for value in json.loads(chat(tiny, **request)[0][0]).values()] == [str, int, list]


def test_a_tool_that_cannot_be_enforced_leaves_the_others_enforced(tiny):
    choices = chat(tiny, n=12, tools=[TOOLS[0], unique_tool(strict=False)], tool_choice="required", max_tokens=120)
    firsts = [calls[0] for _, _, calls, _ in choices]
    assert {name for _, name, _ in firsts} == {"weather", "odd"}
    assert all(is_city(arguments) for _, name, arguments in firsts if name == "weather")


def test_a_keyword_that_cannot_be_enforced_leaves_the_rest_of_its_tool_enforced(tiny):
    odd = {"type": "array", "items": {"type": "boolean"}, "maxItems": 2, "contains": {"const": True}}
    parameters = {**CITY, "properties": {**CITY["properties"], "odd": odd}}
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    for _, _, (call,), _ in chat(tiny, n=8, tools=[tool], tool_choice=tool, parallel_tool_calls=False):
        assert is_city(json.dumps({key: value for key, value in json.loads(call[2]).items() if key != "odd"}))


def test_arguments_come_in_the_models_own_order(smol):
    lines = {"type": "object", "properties": {"end": {"type": "integer"}, "start": {"type": "integer"}}}
    call = {"id": "a", "type": "function", "function": {"name": "read", "arguments": '{"start": 10, "end": 20}'}}
    messages = [
        {"role": "user", "content": "Show lines 10 to 20"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "ok"},
        {"role": "user", "content": "Show lines 30 to 40"},
    ]
    tool = {"type": "function", "function": {"name": "read", "parameters": {**lines, "additionalProperties": False}}}
    ((_, _, calls, _),) = chat(smol, messages=messages, temperature=0, max_tokens=50, tools=[tool], tool_choice=tool)
    assert calls[0][2] == '{"start": 30, "end": 40}'


def test_one_answer_may_have_several_calls(tiny):
    counts = [len(calls) for _, _, calls, _ in chat(tiny, n=16, tools=TOOLS[1:], tool_choice="required")]
    assert min(counts) == 1 < max(counts)


def test_reasoning_is_split_from_the_answer_and_a_format_binds_only_the_answer(start, thinker):
    cluster = start(thinker)
    request = {"logit_bias": {END_OF_THOUGHT: 3, 1: -100}, "n": 8, "regex": "[0-9]{4}"}
    choices = chat(cluster, **request)
    assert all(re.fullmatch("[0-9]{4}", text) and "</think>" not in reasoning for text, reasoning, *_ in choices)
    assert any(reasoning for _, reasoning, *_ in choices)
    inline = [text.partition("</think>") for text, *_ in chat(cluster, **request, separate_reasoning=False)]
    assert [[after.strip(), before.strip()] for before, _, after in inline] == [[a, b.strip()] for a, b, *_ in choices]
    switches = [{"thinking": {"type": "disabled"}}, {"enable_thinking": False}, {"reasoning_effort": "none"}]
    for unthinking in [{"chat_template_kwargs": {"enable_thinking": False}}, *switches]:
        assert {(len(text), reasoning) for text, reasoning, *_ in chat(cluster, **request, **unthinking)} == {(4, "")}


def continued(cluster, output, letter, **fields):
    """The next two tokens of an answer that began with `output`, from a model that wants only to write `letter`."""
    *tokens, wanted = cluster.call("/tokenize", {"prompt": output + letter, "add_special_tokens": False}).json["tokens"]
    method = SERVICE.methods_by_name["Generate"]
    request, reply = map(GetMessageClass, (method.input_type, method.output_type))
    tools = [] if fields else [{"name": "weather", "parameters_json": json.dumps(CITY)}]
    fields["chat"] = {"messages": HI, "tools": tools}
    fields |= {"sampling": {"logit_bias": {wanted: 100}}, "resume_token_ids": tokens, "max_tokens": len(tokens) + 2}
    with grpc.insecure_channel(f"127.0.0.1:{cluster.grpc_port}") as channel:
        stub = channel.unary_stream(f"/{SERVICE.full_name}/Generate", request.SerializeToString, reply.FromString)
        parts = list(stub(request(**fields)))
    return "".join(it.text for it in parts), "".join(call.arguments for it in parts for call in it.tool_calls)


def test_a_thought_neither_starts_a_call_nor_meets_a_regex(start, variant):
    cluster = start(variant(chat_template=HERMES), model={"reasoning_format": "qwen3"})
    assert continued(cluster, "<think>I could write <tool_call> here.</think>The answer is", "z") == ("zz", "")
    assert continued(cluster, '<think></think><tool_call>{"name": "weather", "arguments": {"own', "z") == ("", "zz")
    assert continued(cluster, "<think>One sentence.</think>It", "z", regex=r"[^.]+\.") == ("zz", "")


def test_llamas_compact_call_is_a_call(start, variant):
    cluster = start(variant(chat_template=LLAMA3))
    assert continued(cluster, '{"name":"weather","parameters":{"city":"', "z") == ("", "zz")
    assert continued(cluster, '{"name":"Ann","parameters":{"city":"', "z") == ("zz", "")


def test_a_message_that_is_continued_counts_towards_its_format_and_its_reasoning(start, thinker):
    cluster = start(thinker)

    def rest_of(begun, **request):
        return chat(cluster, messages=[*HI, {"role": "assistant", "content": begun, "prefix": True}], **request)[0]

    for begun in ('{"city": ', '{\n  "days":1,"ci'):
        assert is_city(begun + rest_of(begun, **schema(CITY))[0])
    assert is_city(rest_of("Here it is: ", **schema(CITY))[0])
    mismatch = [*HI, {"role": "assistant", "content": "[", "prefix": True}]
    assert "does not match" in cluster.post({"messages": mismatch, **schema(CITY)}).json["error"]["message"]
    assert rest_of("<think>Let me", logit_bias={TINY_Z: 100}, max_tokens=2)[:2] == ["", "zz"]


def test_a_switch_that_a_reasoning_template_lacks_is_refused(start, variant):
    cluster = start(variant(chat_template=HERMES + "<think>"))
    for name, value in [("reasoning_effort", "high"), ("thinking", {"type": "disabled"})]:
        error = cluster.post({"messages": HI, "max_tokens": 1, name: value}).json["error"]
        assert error["param"] == name and "template" in error["message"]
    assert cluster.post({"messages": HI, "max_tokens": 1, "thinking": {"type": "enabled"}}).status == 200


def test_formats_calls_reasoning_and_choices_survive_killed_ranks_unchanged(start, thinker):
    groups = [{"role": "prefill"}, {"role": "decode", "tp": 2}]
    cluster = start(thinker, groups, supervision={"max_restarts": 100})
    common = {"seed": 5, "n": 3, "max_tokens": 3000, "logit_bias": {END_OF_THOUGHT: 3, **TERSE}}
    long_list = {"type": "array", "items": CITY, "minItems": 12, "maxItems": 12}
    with_list = {"name": "plan", "parameters": {"properties": {"stops": long_list}, "required": ["stops"]}}
    with_list["parameters"]["additionalProperties"] = False
    call = {"tools": [{"type": "function", "function": with_list}], "tool_choice": "required"}
    requests = [{**common, **it} for it in (schema(long_list), {"regex": "(ab|cde){150}"}, call)]
    quiet = [joined(open_chat(cluster, request)) for request in requests]

    victim = cluster.pids(1)[1]
    streams = [open_chat(cluster, request) for request in requests]
    streams[0].read(60)
    cluster.signal(victim, SIGSTOP)
    wait_for(lambda: cluster.groups()[1]["running"])
    cluster.signal(victim, SIGKILL)
    assert [joined(stream) for stream in streams] == quiet
    wait_for(lambda: cluster.groups()[1]["restarts"] == 1)


def test_a_format_gives_the_same_output_through_a_hand_off(start, tiny):
    request = {"messages": [{"role": "user", "content": "Hi " * 40}], "n": 4, **schema(CITY)}
    cluster = start(TINY, SPLIT)
    assert chat(cluster, **request) == chat(tiny, **request)
    assert cluster.settle()[1]["hand_offs"] > 0


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"regex": "(a"}, "regex", "unclosed group"),
        ({"regex": r"(a)\1"}, "regex", "backreferences"),
        ({"regex": "a", "json_schema": "{}"}, "regex", "both"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos", "able to end"),
        ({"json_schema": "{"}, "json_schema", "not JSON"),
        (
            schema({"type": "array", "uniqueItems": True, "items": {"type": "object"}, "minItems": 2}),
            "response_format",
            "uniqueItems",
        ),
        (schema({"$ref": "http://127.0.0.1:1/schema"}), "response_format", "cannot be enforced"),
        (schema({"type": "integer", "minimum": 5, "maximum": 4}), "response_format", "cannot be enforced"),
        (schema({"description": "a" * 600_000}), "response_format", "512 KiB"),
        (schema({"properties": {f"p{n}": {} for n in range(10_000)}}), "response_format", "limit is 1000"),
        (schema({"anyOf": [{"required": [f"{n}" for n in range(999)]}] * 11}), "response_format", "together"),
        (schema({"oneOf": [{"type": "integer"}, {"type": "integer", "multipleOf": 2}]}), "response_format", "anyOf"),
        ({"tools": [unique_tool(strict=True)]}, "tools", 'the property "a" of the tool odd cannot'),
        ({"reasoning_effort": "banana"}, "reasoning_effort", "one of"),
        ({"response_format": {"type": "xml"}}, "response_format", "json_object"),
        ({"tools": TOOLS * 2}, "tools", "two tools"),
        ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "tools[0]", "letters"),
        ({"tool_choice": "required"}, "tool_choice", "needs tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "tool_choice", "not in"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs", "cannot set"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_what_cannot_be_enforced_is_a_400_that_says_why(tiny, fields, param, cause):
    reply = tiny.post({"messages": HI, **fields})
    assert (reply.status, reply.json["error"]["param"]) == (400, param)
    assert cause in reply.json["error"]["message"]
