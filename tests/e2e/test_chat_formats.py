"""How a model's formats are told from its template, and the settings that override that."""

import json

import pytest

from harness import scripted
from harness.cluster import TINY

TOOLS = [{"type": "function", "function": {"name": "get", "parameters": {"properties": {"zip": {"type": "string"}}}}}]
QUESTION = {"role": "user", "content": "Hi"}
FUNCTION = {"name": "get", "arguments": '{"zip": "8001"}'}
HISTORY = [
    QUESTION,
    {
        "role": "assistant",
        "tool_calls": [{"id": "call_0123456789abcdef0000", "type": "function", "function": FUNCTION}],
    },
    {"role": "tool", "tool_call_id": "call_0123456789abcdef0000", "content": "21"},
]


def template(call, tools="{{ tools | tojson }}"):
    """`call` writes the variable `it`, which has an id, a name and arguments."""
    return (
        tools + "{% for message in messages %}<{{ message.role }}>{{ message.content or '' }}{{ message.tool_call_id }}"
        "{% for call in message.tool_calls or [] %}{% set it = dict(call.function, id=call.id) %}"
        + call
        + "{% endfor %}"
        "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
    )


def prompt(cluster, **request):
    tokens = cluster.call("/tokenize", request).json["tokens"]
    return cluster.call("/detokenize", {"tokens": tokens, "skip_special_tokens": False}).json["text"]


GLM = (
    "<tool_call>{{ it.name }}{% for k, v in it.arguments.items() %}"
    "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>"
)
MISTRAL = (
    "{{ raise_exception('bad id') if it.id | length != 9 }}[TOOL_CALLS]{{ it.name }}[ARGS]{{ it.arguments | tojson }}"
)
KIMI = (
    "<|tool_calls_section_begin|><|tool_call_begin|>{{ it.id }}"
    "<|tool_call_argument_begin|>{{ it.arguments | tojson }}<|tool_call_end|><|tool_calls_section_end|>"
)
DEEPSEEK = (
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{{ it.name + '<｜tool▁sep｜>' + it.arguments }}"
    "<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
)


@pytest.mark.parametrize(
    ("source", "name", "written"),
    [
        (template(GLM), "glm", "<arg_value>8001</arg_value>"),
        (template(MISTRAL), "mistral", '[ARGS]{"zip": "8001"}'),
        (template(KIMI), "kimi_k2", "<tool>21functions.get:0"),
        (template(DEEPSEEK, tools=""), "deepseek_v31", "To call one, write:\n<｜tool▁calls▁begin｜>"),
        (template("", tools="{# tools, tool_calls, <tool_call> #}"), "hermes, with the tools", "<tool_response>\n21"),
    ],
    ids=lambda value: value[:12],
)
def test_a_format_is_told_by_what_the_template_renders(configure, variant, source, name, written):
    cluster = configure(variant(chat_template=source))
    assert f"Tool calls: {name}" in cluster.ask("check")
    assert written in prompt(cluster.start(), messages=HISTORY, tools=TOOLS)


def test_a_format_that_cannot_be_parsed_is_refused_and_still_rendered(configure, variant):
    cluster = configure(variant(chat_template=template("<call {{ it.name }} {{ it.arguments }}>")))
    assert "cannot be parsed" in cluster.ask("check") and '"Hello": "null<user>Hello<assistant>"' in cluster.ask(
        "check"
    )
    error = cluster.start().post({"messages": [QUESTION], "tools": TOOLS}).json["error"]
    assert error["param"] == "tools" and "model.tool_format" in error["message"]
    assert prompt(cluster, messages=HISTORY, tools=TOOLS).startswith(json.dumps(TOOLS) + "<user>Hi<assistant><call get")
    assert cluster.post({"messages": HISTORY, "max_tokens": 1}).status == 200


def test_the_template_can_be_replaced_by_a_key_or_a_flag_and_changed_while_it_serves(configure, tmp_path):
    (tmp_path / "mine.jinja").write_bytes("\ufeffA\r\n{{ messages[0].content }}".encode())
    cluster = configure(model={"chat_template": str(tmp_path / "mine.jinja")}, env={"XDG_CACHE_HOME": str(tmp_path)})
    assert prompt(cluster.start(), messages=[QUESTION]) == "A\nHi"
    (tmp_path / "mine.jinja").write_text("B")
    assert "model.chat_template has changed" in cluster.ask("apply", "--yes")
    assert prompt(cluster, messages=[QUESTION]) == "B"
    other = configure()
    assert '"Hello": "B"' in other.ask("check", "--chat-template", str(tmp_path / "mine.jinja"))
    assert "Tool calls: glm" in other.ask("check", "--tool-call-parser", "GLM45", "--enable-auto-tool-choice")
    assert "kimi_k2" in other.run("check", "--tool-call-parser", "nonesuch").stderr
    assert "line 3: model.chat_template" in configure(TINY, model={"chat_template": "nowhere"}).run("check").stderr


@pytest.mark.parametrize(
    ("formats", "answer", "special"),
    [
        (
            {"tool_format": "gemma4", "reasoning_format": "gemma4"},
            '<|channel>thought\nHm.<channel|><|tool_call>call:get{zip:<|"|>8001<|"|>}<tool_call|>',
            ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"],
        ),
        (
            {"tool_format": "gpt-oss"},
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>"
            'commentary to=functions.get <|constrain|>json<|message|>{"zip":"8001"}<|call|>Not said.',
            ["<|end|>", "<|constrain|>", "<|call|>"],
        ),
        (
            {"tool_format": "qwen3_coder"},
            "<think>Hm.</think><tool_call>\n<function=get>\n<parameter=zip>\n8001\n</parameter>\n</function>\n</tool_call>",
            ["<think>", "</think>", "<tool_call>", "</tool_call>"],
        ),
    ],
    ids=["gemma4", "harmony", "qwen3_coder"],
)
def test_tags_that_are_special_tokens_reach_the_grammar_and_the_parser(start, tmp_path, formats, answer, special):
    cluster = start(scripted.build(tmp_path / "model", {"hello": answer}, special), model=formats)
    for choice in ("auto", "required"):
        (reply,) = cluster.post({"messages": [QUESTION], "tools": TOOLS, "tool_choice": choice, "max_tokens": 99}).json[
            "choices"
        ]
        assert (reply["finish_reason"], reply["message"]["reasoning_content"], reply["message"]["content"]) == (
            "tool_calls",
            "Hm.",
            None,
        )
        assert [json.loads(call["function"]["arguments"]) for call in reply["message"]["tool_calls"]] == [
            {"zip": "8001"}
        ]
