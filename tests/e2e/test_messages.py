"""The Messages API, with Anthropic's own client, which is made to validate every reply and event."""

import anthropic
import pytest

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "input_schema": CITY}
THINKING = {"type": "enabled", "budget_tokens": 1024}
KEY = {"x-api-key": "one"}


def user(content):
    return {"role": "user", "content": content}


@pytest.fixture
def client(agent):
    return anthropic.Anthropic(
        base_url=agent.url(""), api_key="one", max_retries=0, timeout=600, _strict_response_validation=True
    )


@pytest.fixture(params=["whole", "streamed"])
def ask(client, request):
    def ask(*messages, **fields):
        fields = {"model": "claude-any", "max_tokens": 1 << 20, "messages": list(messages), **fields}
        if request.param == "whole":
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return ask


def test_thinking_comes_only_when_it_is_asked_for_and_max_tokens_is_a_ceiling(ask):
    message = ask(user("[think]"), thinking=THINKING)
    assert (message.content[0].thinking, message.content[1].text) == ("Let me see now.", "The answer is four.")
    assert (message.model, message.stop_reason) == ("scripted", "end_turn") and message.content[0].signature
    assert [block.text for block in ask(user("[think]")).content] == ["The answer is four."]


def test_each_reason_to_stop(ask):
    stopped = ask(user("Hi"), stop_sequences=["there"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("Hello ", "stop_sequence", "there")
    cut = ask(user("[twice]"), tools=[WEATHER], max_tokens=1)
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 1)


def test_a_tools_round_trip(ask, client):
    fields = {"tools": [WEATHER], "thinking": THINKING, "system": [{"type": "text", "text": "Be brief."}]}
    first = ask(user("[weather]"), **fields)
    assert ([block.type for block in first.content], first.stop_reason) == (
        ["thinking", "text", "tool_use"],
        "tool_use",
    )
    assert (first.content[2].name, first.content[2].input) == ("get_weather", {"city": "Zürich"})
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    result = {
        "type": "tool_result",
        "tool_use_id": first.content[2].id,
        "content": [{"type": "text", "text": "21"}, picture],
    }
    history = [user("[weather]"), {"role": "assistant", "content": first.content}, user([result])]
    second = ask(*history, **fields)
    counted = client.messages.count_tokens(model="any", messages=history, **fields).input_tokens
    assert second.content[0].text == "It is 21 degrees outside."
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == counted
    both = ask(user("[twice]"), tools=[WEATHER], tool_choice={"type": "any"})
    assert [block.input["city"] for block in both.content] == ["Oslo", "Lima"]


def test_claude_codes_billing_line_does_not_defeat_the_cache(ask, request):
    def usage(checksum):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1.358.79a; cch={checksum};"}
        prompt = {"type": "text", "text": request.node.name * 20, "cache_control": {"type": "ephemeral"}}
        return ask(user("Hi"), system=[billing, prompt]).usage

    first, second = usage("1a2b3"), usage("ffff0")
    assert first.cache_creation_input_tokens > 1000 and first.input_tokens == second.input_tokens <= 16
    assert second.cache_read_input_tokens == first.cache_creation_input_tokens + first.cache_read_input_tokens
    assert second.cache_creation_input_tokens == 0


def test_a_deferred_tool_is_shown_once_it_is_loaded_and_a_server_tool_never(agent):
    def count(*blocks, tools):
        messages = [user("Hi"), user([{"type": "tool_result", "tool_use_id": "a", "content": list(blocks)}])]
        return agent.call("/v1/messages/count_tokens", {"messages": messages, "tools": tools}, KEY).json["input_tokens"]

    deferred = {**WEATHER, "defer_loading": True}
    reference = {"type": "tool_reference", "tool_name": "get_weather"}
    search = {"type": "web_search_20250305", "name": "web_search"}
    assert count(tools=[deferred, search]) == count(tools=[])
    assert count(reference, tools=[deferred]) == count(reference, tools=[WEATHER]) > count(reference, tools=[])
    reply = agent.call("/v1/messages?beta=true", {"messages": [user("Hi")], "max_tokens": 9, "tools": [search]}, KEY)
    assert (reply.status, reply.headers["x-ignored-tools"]) == (200, "web_search_20250305")


def test_a_last_message_of_the_assistant_is_continued(agent):
    def count(*more):
        return agent.call("/v1/messages/count_tokens", {"messages": [user("Hi"), *more]}, KEY).json["input_tokens"]

    # The template's token that opens the answer gives way to a token for each letter.
    assert count({"role": "assistant", "content": "Well"}) == count() - 1 + len("Well")


def test_a_format(tiny):
    config = {"format": {"type": "json_schema", "schema": {"const": [1]}}}
    reply = tiny.call("/v1/messages", {"messages": [user("Hi")], "max_tokens": 99, "output_config": config})
    assert reply.json["content"] == [{"type": "text", "text": "[1]"}]


def test_either_header_has_the_key_and_errors_are_anthropics(client, agent):
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        client.with_options(api_key="wrong").messages.count_tokens(model="any", messages=[user("Hi")])
    for keys in [("one", "left-over"), ("left-over", "one")]:
        both = {"x-api-key": keys[0], "authorization": f"Bearer {keys[1]}"}
        assert agent.call("/v1/messages/count_tokens", {"messages": [user("Hi")]}, both).json["input_tokens"] > 0
    assert agent.get("/v1/messages/batches", KEY).json["error"]["type"] == "not_found_error"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(model="any", max_tokens=1, messages=[user("x" * (1 << 17))])


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": [user([{"type": "image"}])]}, "messages[0].content[0].source"),
        ({"messages": [user([{"type": "tool_result"}])]}, "messages[0].content[0].tool_use_id"),
        ({"system": 7}, "system"),
        ({"tools": [{"name": "a"}]}, "tools[0].input_schema"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        ({"thinking": {"type": "some"}}, "thinking.type"),
        ({"temperature": -1}, "temperature"),
        ({"container": "a"}, "container"),
    ],
)
def test_an_error_names_its_field(agent, fields, name):
    reply = agent.call("/v1/messages", {"messages": [user("Hi")], "max_tokens": 9, **fields}, KEY)
    assert (reply.status, reply.json["type"], reply.json["error"]["type"]) == (400, "error", "invalid_request_error")
    assert name in reply.json["error"]["message"]
