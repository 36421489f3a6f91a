"""The Responses API, with OpenAI's own client, which is made to validate every reply and event."""

import json

import openai
import pydantic
import pytest

from harness.cluster import read_reply

KEY = {"authorization": "Bearer one"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "get_weather", "parameters": CITY, "strict": True}
CRM = {"type": "namespace", "name": "crm", "description": "", "tools": [{"type": "function", "name": "find"}]}


@pytest.fixture
def client(agent):
    return openai.OpenAI(base_url=agent.url("/v1"), api_key="one", max_retries=0, _strict_response_validation=True)


@pytest.fixture(params=["whole", "streamed"])
def ask(client, request):
    def streamed(**fields):
        with client.responses.stream(model="gpt-5", **fields) as stream:
            events = list(stream)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        response = events[-1].response
        done = [event.item.id for event in events if event.type == "response.output_item.done"]
        assert done == [item.id for item in response.output]
        text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
        assert text == response.output_text
        return response

    return (
        streamed if request.param == "streamed" else lambda **fields: client.responses.create(model="gpt-5", **fields)
    )


def test_text_and_reasoning_are_items_and_any_name_of_a_model_will_do(ask):
    response = ask(input="[think]", instructions="Be brief.", metadata={"a": "b"}, max_output_tokens=1 << 20)
    reasoning, message = response.output
    assert (reasoning.content[0].text, message.content[0].text) == ("Let me see now.", "The answer is four.")
    assert (response.model, response.status, response.metadata) == ("scripted", "completed", {"a": "b"})
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens


def test_an_answer_that_is_cut_off_is_incomplete(ask):
    response = ask(input="Hi", max_output_tokens=2)
    assert (response.output_text, response.output[0].status) == ("Hello there, a", "incomplete")
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_loop_gives_one_prompt_whether_it_is_stored_replayed_or_referred_to(ask, agent):
    question = {"role": "user", "content": "[weather]"}
    first = ask(input=[question], tools=[WEATHER])
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]
    call = first.output[-1]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "21"}
    replayed = [item.model_dump(exclude_none=True, warnings=False) for item in first.output]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    ways = [
        ask(input=[result], previous_response_id=first.id, tools=[WEATHER]),
        ask(input=[question, *replayed, result], tools=[WEATHER], store=False),
        ask(input=[question, *references, result], tools=[WEATHER]),
    ]
    function = {"name": "get_weather", "arguments": call.arguments}
    answer = {"role": "assistant", "content": "I will look.", "reasoning_content": "A tool knows."}
    chat = {
        "messages": [question, {**answer, "tool_calls": [{"function": function}]}, {"role": "tool", "content": "21"}],
        "tools": [{"type": "function", "function": {"name": "get_weather", "description": "", "parameters": CITY}}],
    }
    expected = ("It is 21 degrees outside.", agent.call("/tokenize", chat, KEY).json["count"])
    assert [(way.output_text, way.usage.input_tokens) for way in ways] == [expected] * 3
    assert json.loads(call.arguments) == {"city": "Zürich"} and ways[-1].usage.input_tokens_details.cached_tokens > 0


def test_parallel_custom_and_namespaced_calls(ask):
    calls = ask(input="[twice]", tools=[WEATHER]).output
    assert [call.arguments for call in calls] == ['{"city": "Oslo"}', '{"city": "Lima"}']
    assert calls[0].call_id != calls[1].call_id
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
    }
    (call,) = ask(input="[patch]", tools=[patch], tool_choice={"type": "custom", "name": "patch"}).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", '*** Begin\n"quoted"')
    (call,) = ask(
        input=[
            {"type": "additional_tools", "role": "developer", "tools": [CRM]},
            {"role": "user", "content": "[spaced]"},
        ]
    ).output
    assert (call.namespace, call.name, call.arguments) == ("crm", "find", '{"customer": 7}')


def test_a_clients_own_search_for_tools_adds_those_that_it_finds(ask):
    search = [{"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}]
    first = ask(input="[search]", tools=search)
    assert (first.output[0].type, first.output[0].arguments) == ("tool_search_call", {"query": "customers"})
    found = {"type": "tool_search_output", "call_id": first.output[0].call_id, "tools": [CRM]}
    second = ask(input=[found, {"role": "user", "content": "[spaced]"}], previous_response_id=first.id, tools=search)
    assert second.output[0].name == "find"


def test_a_format_and_log_probabilities(client, tiny):
    class Weather(pydantic.BaseModel):
        city: str
        degrees: int

    response = client.responses.parse(model="any", input="[json]", text_format=Weather, top_logprobs=2)
    assert response.output_parsed == Weather(city="Quito", degrees=14)
    logprobs = response.output[0].content[0].logprobs
    assert "".join(it.token for it in logprobs) == response.output_text and len(logprobs[0].top_logprobs) == 2
    fixed = {"format": {"type": "json_schema", "name": "it", "schema": {"const": [1]}}}
    assert tiny.call("/v1/responses", {"input": "Hi", "text": fixed}).json["output"][0]["content"][0]["text"] == "[1]"


def test_hosted_tools_are_left_out_and_named(client):
    reply = client.responses.with_raw_response.create(input="Hi", tools=[{"type": "web_search"}, WEATHER])
    assert reply.headers["x-ignored-tools"] == "web_search"
    assert (
        reply.parse().usage.input_tokens
        == client.responses.input_tokens.count(input="Hi", tools=[WEATHER]).input_tokens
    )


def test_the_store_is_each_keys_own(client):
    first = client.responses.create(input="Hi")
    second = client.responses.create(input="Again", previous_response_id=first.id)
    assert client.responses.retrieve(first.id) == first
    items = list(client.responses.input_items.list(second.id, order="asc", limit=2))
    assert [item.content[0].text for item in items] == ["Hi", first.output_text, "Again"]
    other = client.with_options(api_key="two").responses
    for attempt in (other.retrieve, other.delete, other.input_items.list):
        with pytest.raises(openai.NotFoundError):
            attempt(first.id)
    client.responses.delete(first.id)
    for owner, gone in (
        (other, second),
        (client.responses, first),
        (client.responses, client.responses.create(input="Hi", store=False)),
    ):
        with pytest.raises(openai.BadRequestError, match="not found") as caught:
            owner.create(input="Hi", previous_response_id=gone.id)
        assert caught.value.code == "previous_response_not_found"
    assert (
        client.responses.create(input="More", previous_response_id=second.id).usage.input_tokens
        > second.usage.total_tokens
    )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": [7]}, "input[0]"),
        ({"input": [{"role": "king", "content": "Hi"}]}, "input[0].role"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].image_url"),
        ({"input": [{"type": "function_call", "call_id": "a", "arguments": "{}"}]}, "input[0].name"),
        ({"input": [{"type": "item_reference", "id": "msg_1_0"}]}, "input[0].id"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [{**CRM, "tools": [{"type": "function", "name": 7}]}]}, "tools[0].tools[0].name"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort"),
        ({"background": True}, "background"),
    ],
)
def test_an_error_names_its_field(agent, fields, param):
    reply = read_reply(agent.send("POST", "/v1/responses", {"input": "Hi", **fields}, KEY))
    assert (reply.status, reply.json["error"]["param"]) == (400, param)
