#!/usr/bin/env python3
"""Compares the prompts of /tokenize with transformers', for each .jinja file in a folder. It needs transformers."""

import argparse
import collections
import json
import operator
import sys
from itertools import takewhile
from pathlib import Path

from transformers import AutoTokenizer

from harness.cluster import BOTH, TINY, Cluster, Json, build_release


def tool(name: str, **properties: Json) -> Json:
    schema = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {
        "type": "function",
        "function": {"name": name, "description": f"Use <{name}> & 'more'.", "parameters": schema},
    }


def call(number: int, name: str, **arguments: object) -> Json:
    return {"id": f"abcdefgh{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


def result(number: int, content: str) -> Json:
    return {"role": "tool", "tool_call_id": f"abcdefgh{number}", "content": content}


def said(role: str, content: object, **fields: object) -> Json:
    return {"role": role, "content": content, **fields}


TOOLS = [
    tool(
        "get_weather",
        city={"type": "string", "description": "Such as Zürich"},
        unit={"type": "string", "enum": ["C", "F"], "description": "The unit", "default": "C"},
        days={"type": ["integer", "null"], "description": "How many", "minimum": 1, "default": None},
    ),
    tool(
        "search",
        terms={"type": "array", "items": {"type": "string"}, "description": "Words"},
        options={"type": "object", "properties": {"exact": {"type": "boolean"}}, "description": "More"},
        weight={"anyOf": [{"type": "number"}, {"type": "null"}], "description": "It's 0 to 1", "default": 1e-05},
    ),
]
SYSTEM = said("system", "Be brief.")
QUESTION = said("user", ' What is "the" weather?\n')
WEATHER = call(1, "get_weather", city='Zürich\'s "old" town\n', days=2)
SEARCH = call(2, "search", terms=["a", "it's"], options={"exact": True, "none": None}, weight=0.5)
ONE_CALL = [QUESTION, said("assistant", "", tool_calls=[WEATHER]), result(1, '{"degrees": 21}')]
CASES: dict[str, Json] = {
    "a question": {"messages": [QUESTION]},
    "several turns": {"messages": [SYSTEM, QUESTION, said("assistant", "Fine. "), said("user", "Thanks 😀")]},
    "no generation prompt": {"messages": [QUESTION, said("assistant", "Fine.")], "add_generation_prompt": False},
    "parts": {"messages": [said("user", [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}])]},
    "reasoning": {"messages": [QUESTION, said("assistant", "Fine.", reasoning_content="Hm"), QUESTION]},
    "no thinking": {"messages": [QUESTION], "chat_template_kwargs": {"enable_thinking": False}},
    "tools": {"messages": [SYSTEM, QUESTION], "tools": TOOLS},
    "a call": {"messages": ONE_CALL, "tools": TOOLS},
    "null content": {
        "messages": [QUESTION, said("assistant", None, tool_calls=[WEATHER]), result(1, "21")],
        "tools": TOOLS,
    },
    "parallel calls": {
        "messages": [
            QUESTION,
            said("assistant", "Wait.", tool_calls=[WEATHER, SEARCH]),
            result(1, "21"),
            result(2, ""),
        ],
        "tools": TOOLS,
    },
    "a loop": {
        "messages": [
            SYSTEM,
            *ONE_CALL,
            said("assistant", "", reasoning_content="More?", tool_calls=[SEARCH]),
            result(2, "None"),
            said("assistant", "It is warm."),
            QUESTION,
        ],
        "tools": TOOLS,
    },
}


def on_the_wire(case: Json) -> Json:
    # Unlike deepcopy, this also separates the calls that messages share.
    case = dict(json.loads(json.dumps(case)))
    for each in (each for message in case["messages"] for each in message.get("tool_calls", [])):
        each["function"]["arguments"] = json.dumps(each["function"]["arguments"])
    return case


def outcome(cluster: Cluster, case: Json, expected: str) -> str:
    # Bulkhead departs from transformers on purpose in these three cases.
    if "tools" in case and "get_weather" not in expected.partition("What is")[0] and "Such as" not in expected:
        return "the template ignores tools, so they are added"
    reply = cluster.call("/tokenize", on_the_wire(case)).json
    if "tokens" not in reply:
        return f"DIFFERENT: {reply['error']['message']}"
    got = cluster.call("/detokenize", {"tokens": reply["tokens"], "skip_special_tokens": False}).json["text"]
    if got == expected:
        return "equal"
    if case is CASES["null content"] and expected.count("None") > got.count("None"):
        return "transformers prints a null as None"
    if case is CASES["parts"] and ("'type': 'text'" in expected or "One." not in expected):
        return "the template cannot read parts, so they are joined"
    same = sum(1 for _ in takewhile(bool, map(operator.eq, got, expected)))
    at = max(0, same - 30)
    return f"DIFFERENT: {got[at : at + 110]!r}, where transformers has {expected[at : at + 110]!r}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    files = sorted(parser.parse_args().folder.resolve().glob("*.jinja"))
    program = build_release()
    tokenizer = AutoTokenizer.from_pretrained(TINY)
    counts: collections.Counter[str] = collections.Counter()
    for file in files:
        cluster = Cluster(program, TINY, BOTH, model={"chat_template": str(file)})
        checked = cluster.run("check")
        found = [
            line.split(": ")[1][:48] for line in checked.stdout.splitlines() if line.startswith(("Tool c", "Reas"))
        ]
        print(f"{file.stem}: {'; '.join(found) or checked.stderr.strip()}")
        with cluster:
            for name, case in CASES.items():
                options = {"add_generation_prompt": True, **case, **case.get("chat_template_kwargs", {})}
                try:
                    expected = tokenizer.apply_chat_template(
                        options.pop("messages"), chat_template=file.read_text(), tokenize=False, **options
                    )
                except Exception:
                    counts["transformers cannot render it"] += 1
                    continue
                what = outcome(cluster, case, expected)
                counts[what.partition(":")[0]] += 1
                if what.startswith("DIFFERENT"):
                    print(f"  {name}: {what}")
    print(f"{len(files)} templates: {dict(counts)}")
    sys.exit(counts["DIFFERENT"] > 0)


if __name__ == "__main__":
    main()
