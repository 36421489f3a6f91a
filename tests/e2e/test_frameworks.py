"""Frameworks for agents, given only a base URL and a key. And their APIs through a killed rank."""

import asyncio
import importlib
import json
from signal import SIGKILL, SIGSTOP

import openai
import pytest

from harness.cluster import SPLIT, TINY


def test_the_openai_agents_sdk_runs_a_tool_whole_and_streamed(agent):
    # These packages take seconds to import, which the other workers are spared.
    agents = importlib.import_module("agents")
    agents.set_tracing_disabled(True)
    agents.set_default_openai_client(openai.AsyncOpenAI(base_url=agent.url("/v1"), api_key="one"), False)
    asked = []

    @agents.function_tool
    def get_weather(city: str) -> str:
        asked.append(city)
        return "21"

    async def run():
        assistant = agents.Agent(name="Assistant", instructions="Be brief.", tools=[get_weather])
        whole = await agents.Runner.run(assistant, "[weather]")
        streamed = agents.Runner.run_streamed(assistant, "[twice]")
        _ = [event async for event in streamed.stream_events()]
        return {whole.final_output, streamed.final_output}

    assert asyncio.run(run()) == {"It is 21 degrees outside."} and sorted(asked) == ["Lima", "Oslo", "Zürich"]


@pytest.mark.parametrize("provider", ["openai", "hosted_vllm", "openai/responses", "anthropic"])
def test_litellm_calls_a_tool_by_each_api(agent, provider, monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    monkeypatch.setenv("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")
    litellm = importlib.import_module("litellm")
    tool = {"name": "get_weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
    fields = {"model": f"{provider}/scripted", "api_key": "one", "tools": [{"type": "function", "function": tool}]}
    fields["api_base"] = agent.url("" if provider == "anthropic" else "/v1")
    question = {"role": "user", "content": "[twice]"}
    whole = litellm.completion(messages=[question], **fields)
    streamed = litellm.stream_chunk_builder(list(litellm.completion(messages=[question], stream=True, **fields)))
    for reply in (whole, streamed):
        message = reply.choices[0].message
        assert [json.loads(call.function.arguments)["city"] for call in message.tool_calls] == ["Oslo", "Lima"]
        results = [{"role": "tool", "tool_call_id": call.id, "content": "21"} for call in message.tool_calls]
        last = litellm.completion(messages=[question, message, *results], **fields)
        assert last.choices[0].message.content == "It is 21 degrees outside."


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 1000, "top_logprobs": 1}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1000}),
    ],
)
def test_a_stream_is_the_same_through_a_killed_rank(start, route, fields):
    cluster = start(TINY, SPLIT)

    def deltas(interrupt):
        link = cluster.send("POST", route, {**fields, "seed": 1, "ignore_eos": True, "stream": True})
        events = (json.loads(line[6:]) for line in link.getresponse() if line.startswith(b"data: "))
        pieces = (
            [it["delta"], it.get("logprobs")] for it in events if it["type"].endswith(("text.delta", "block_delta"))
        )
        first = next(pieces)
        interrupt()
        return [first, *pieces]

    rank = cluster.pids(1)[0]
    quiet = deltas(lambda: None)
    assert deltas(lambda: [cluster.signal(rank, number) for number in (SIGSTOP, SIGKILL)]) == quiet and len(quiet) > 250
    assert "placed again" in cluster.ask("logs")
