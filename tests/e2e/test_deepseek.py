"""What DeepSeek-V4 and V4.1 have that other families do not: their caches, packed weights and chat formats."""

import json
import re
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from signal import SIGKILL

import pytest

from harness.cluster import BOTH, ROOT, Cluster
from harness.probes import REFERENCES, TERSE, probe, reference, scores

V4 = REFERENCES / "deepseek_v4"
V41 = REFERENCES / "deepseek_v41"
# Round the ratio of 4, the window, the first selection, and the pages, which end where the ratio of 128 does.
EDGES = [edge + offset for edge in (4, 32, 128, 132, 256, 384) for offset in (-1, 0, 1, 2)]
REQUESTS = [probe(length, 12, length) for length in EDGES]
TIERS = {"kv_tokens": 32768, "hicache_ratio": 1}
FLASH = {
    "model_type": "deepseek_v4",
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "expert_dtype": "fp4",
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
PARAMETERS = {
    "properties": {
        "city": {"type": "string", "enum": ["Paris", 'Os"lo']},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"$ref": "#/$defs/unit"},
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "until": {"$ref": "#/properties/days"},
    },
    "required": ["city", "days", "code", "until"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": [1, "c", None]}},
}


@pytest.fixture(scope="module")
def plain(program):
    with Cluster(program, str(V4), [{"prefix_cache": False}]) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def expected(plain):
    return [plain.answer(request) for request in REQUESTS]


@pytest.fixture
def chatty(start, variant):
    folder = variant(V4)
    Path(folder, "chat_template.jinja").unlink()
    return start(folder)


def at_once(cluster):
    with ThreadPoolExecutor(len(REQUESTS)) as pool:
        return list(pool.map(cluster.answer_from_cache, REQUESTS))


@pytest.mark.parametrize(
    "groups",
    [
        [{"tp": 4, "max_chunk_tokens": 50, **TIERS}],
        [{"role": "prefill", "tp": 4, **TIERS}, {"role": "decode", "tp": 2, **TIERS}],
    ],
    ids=["both", "split"],
)
def test_prompts_round_every_edge_give_the_same_bits_computed_cached_and_from_the_host(start, expected, groups):
    cluster = start(V4, groups)
    assert at_once(cluster) == [(answer, 0) for answer in expected]
    cached = [(answer, (length - 1) // 128 * 128) for answer, length in zip(expected, EDGES, strict=True)]
    assert at_once(cluster) == cached
    for group in range(len(groups)):
        cluster.restart(group, 0)
    assert at_once(cluster) == cached


def test_streams_are_the_same_through_preemption_and_a_killed_rank_and_when_scored(start, plain):
    # Any two of them outgrow the pool.
    requests = [probe(length, 420, length) for length in (110, 127, 128)]
    answers = [plain.answer(request) for request in requests]
    assert scores(plain, requests[0]["prompt"] + answers[0].token_ids)[110:] == answers[0].logprobs
    cluster = start(V4, [{"tp": 2, "kv_tokens": 768, "hicache_ratio": 4}], admission={"first_token_budget": "off"})
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(cluster.answer, requests)) == answers
    assert cluster.settle()[0]["preemptions"] > 0
    stream = cluster.stream(requests[0]).read(25)
    cluster.signal(cluster.pids(0)[1], SIGKILL)
    assert stream.finish() == answers[0]


def test_transformers_spelling_of_the_config_gives_the_same_bits(start, variant, expected):
    config = reference("deepseek_v4/config.json")
    kinds = {0: "sliding_attention", 4: "compressed_sparse_attention", 128: "heavily_compressed_attention"}
    turned = {"partial_rotary_factor": config.pop("qk_rope_head_dim") / config["head_dim"]}
    far = {**config.pop("rope_scaling"), **turned, "rope_theta": 160000, "attention_factor": 1.0}
    config["rope_parameters"] = {"main": {"rope_theta": 10000, **turned}, "compress": far}
    config["layer_types"] = [kinds[ratio] for ratio in config.pop("compress_ratios")]
    config["mlp_layer_types"] = ["hash_moe"] * config.pop("num_hash_layers") + ["moe"] * 3
    assert start(variant(V4, config=json.dumps(config))).answer(REQUESTS[-1]) == expected[-1]


def rename(header, old, new):
    header[new] = header.pop(old)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda it: rename(it, "layers.1.attn.wkv.scale", "mtp.0.x"), "layers.1.attn.wkv.scale is missing"),
        (lambda it: it["layers.0.attn.wo_a.scale"].update(shape=[2, 4]), r"wo_a.scale is \[2, 4\], but .* \[4, 2\]"),
        (lambda it: it["layers.2.ffn.experts.7.w2.weight"].update(shape=[64, 128]), r"7.w2.weight is \[64, 128\]"),
        (lambda it: it["layers.0.attn.wkv.weight"].update(dtype="F8_E5M2"), "wkv.weight is F8_E5M2"),
    ],
)
def test_a_missing_or_misshapen_packed_tensor_is_named(configure, variant, change, cause):
    path = Path(variant(V4), "model.safetensors")
    (length,) = struct.unpack_from("<Q", data := path.read_bytes())
    change(header := json.loads(data[8 : 8 + length]))
    path.write_bytes(struct.pack("<Q", len(text := json.dumps(header).encode())) + text + data[8 + length :])
    done = configure(path.parent).run("check")
    assert done.returncode == 1 and re.search(cause, done.stderr), done.stderr


def test_an_expert_that_does_not_exist_and_more_ranks_than_groups_are_named(configure, variant):
    path = Path(variant(V4), "model.safetensors")
    (length,) = struct.unpack_from("<Q", data := bytearray(path.read_bytes()))
    data[8 + length + json.loads(data[8 : 8 + length])["layers.0.ffn.gate.tid2eid"]["data_offsets"][0]] = 8
    path.write_bytes(data)
    assert "tid2eid has a number that is not from 0 to 7" in configure(path.parent, BOTH).run("check").stderr
    assert "more than the model's 4 groups of heads" in configure(V4, [{"tp": 5}]).run("check").stderr


def test_the_example_fits_its_machine_and_stores_the_one_kv_head_once(program, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(FLASH))

    def check(card, host):
        command = [program, "check", "-f", ROOT / "examples/deepseek-v4-flash.toml", "--model", tmp_path]
        return subprocess.run([*command, "--card-memory", card, "--host-memory", host], capture_output=True, text=True)

    plan = check("96GB", "480GB").stdout
    # 21 layers with an entry and a key for each 4 tokens, and 20 with an entry for each 128.
    assert f"KV cache: {21 * (512 + 128) * 2 // 4 + 20 * 512 * 2 // 128} bytes for each token" in plan
    weights, pool = re.search(r"cuda:3.*\n.*: ([\d.]+) GiB of weights.* ([\d.]+) GiB of KV", plan).groups()
    host = re.search(r"NUMA node 0.*\n.* ([\d.]+) GiB of host cache", plan)[1]
    assert 36 < float(weights) < 39 and float(host) == pytest.approx(2 * float(pool), abs=0.02)
    cost = r" \(.*\n.*?(\d+) collectives.*\n.*?(\d+) collectives, ([\d.]+) kB"
    few_streams = int(re.search("expert_parallel" + cost, plan)[1])
    collectives, kilobytes = map(float, re.search("card at tp 4, data_parallel_attention" + cost, plan).groups()[1:])
    assert few_streams <= 135 and collectives <= 90 and kilobytes <= 1100
    one_group = [program, "check", "--model", tmp_path, "--card-memory", "96GB", "--host-memory", "480GB"]
    asked = subprocess.run([*one_group, "--tp", "4", "--ep-size", "4"], capture_output=True, text=True, cwd=tmp_path)
    assert "(both, tp 4, expert_parallel)" in asked.stdout
    assert "too little memory on cuda:0" in check("40GB", "480GB").stderr
    assert "too little memory on NUMA node 0" in check("96GB", "128GB").stderr


def prompt_of(cluster, messages, **request):
    tokens = cluster.call("/tokenize", {"messages": messages, **request}).json["tokens"]
    return cluster.call("/detokenize", {"tokens": tokens}).json["text"]


def test_a_checkpoint_with_no_template_gets_deepseeks_format(chatty):
    begin = "<｜begin▁of▁sentence｜>"
    end = "<｜end▁of▁sentence｜>"
    talk = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Hello", "reasoning_content": "Hm"},
        {"role": "user", "content": "Bye"},
    ]
    past = f"{begin}Be brief.<｜User｜>Hi<｜Assistant｜></think>Hello{end}<｜User｜>Bye<｜Assistant｜>"
    assert prompt_of(chatty, talk) == f"{past}</think>"
    assert prompt_of(chatty, talk, chat_template_kwargs={"thinking": True}) == f"{past}<think>"
    assert prompt_of(chatty, talk, reasoning_effort="high") == f"{past}<think>"
    assert prompt_of(chatty, talk, reasoning_effort="max").startswith(f"{begin}Reasoning Effort: Absolute maximum")
    assert (
        prompt_of(chatty, talk, reasoning_effort="low", chat_template_kwargs={"thinking": False}) == f"{past}</think>"
    )
    for role in ("system", "developer"):
        later = {"role": role, "content": "D"}
        assert prompt_of(chatty, [talk[1], later]).endswith("Hi\n\nD<｜Assistant｜></think>")
        assert prompt_of(chatty, [*talk[:3], later, talk[3]]).endswith(
            f"{end}<｜User｜>D\n\nBye<｜Assistant｜></think>"
        )
    cut_off = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a'}}]}
    assert 'string="true">{"a</' in prompt_of(chatty, [talk[1], cut_off, talk[3]])

    calls = [{"id": it, "function": {"name": "f", "arguments": json.dumps({it: "<é>", "n": [1]})}} for it in "ab"]
    results = [{"role": "tool", "tool_call_id": it, "content": it.upper()} for it in "ba"]
    talk = [talk[1], {"role": "assistant", "reasoning_content": "Hm", "tool_calls": calls}, *results]
    prompt = prompt_of(chatty, talk, tools=[{"function": {"name": "f"}}], chat_template_kwargs={"thinking": True})
    invokes = "".join(
        f'<｜DSML｜invoke name="f">\n<｜DSML｜parameter name="{it}" string="true"><é></｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="n" string="false">[1]</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        for it in "ab"
    )
    assert prompt.startswith(f"{begin}\n\n## Tools\n\n") and '\n\n{"name": "f"}\n\n' in prompt
    assert prompt.endswith(
        f"calls.\n<｜User｜>Hi<｜Assistant｜><think>Hm</think>\n\n<｜DSML｜tool_calls>\n{invokes}</｜DSML｜tool_calls>{end}"
        "<｜User｜><tool_result>A</tool_result>\n\n<tool_result>B</tool_result><｜Assistant｜><think>"
    )


def test_calls_in_deepseeks_markup_meet_their_schema_and_come_back_as_json(chatty):
    tool = {"type": "function", "function": {"name": "forecast", "parameters": PARAMETERS, "strict": True}}
    request = {"messages": [{"role": "user", "content": "Hi"}], "tools": [tool], "tool_choice": "required"}
    request["logit_bias"] = TERSE
    reply = chatty.post(
        {**request, "parallel_tool_calls": False, "n": 16, "temperature": 2, "seed": 1, "max_tokens": 600}
    ).json
    assert {choice["finish_reason"] for choice in reply["choices"]} == {"tool_calls"}
    calls = [json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]) for choice in reply["choices"]]
    for call in calls:
        assert call["city"] in ("Paris", 'Os"lo') and 1 <= call["days"] <= 9 and re.fullmatch("[a-c]{2}", call["code"])
        assert call.get("unit") in (1, "c", None) and 1 <= call["until"] <= 9
    assert {"unit" in call for call in calls} == {True, False} and len({next(iter(call)) for call in calls}) > 1
    free = {"properties": {"a": {"type": "string"}, "b": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "c": {}}}
    for parameters in (free, {"anyOf": [free]}, {"properties": {"a": {"uniqueItems": True}}}, None):
        tools = [{"function": {"name": "f", "parameters": parameters}}]
        assert chatty.post({**request, "tools": tools, "max_tokens": 80}).status == 200


def test_v41_has_its_own_marks_for_the_system_its_effort_and_its_calls(start, variant):
    folder = variant(V41)
    Path(folder, "chat_template.jinja").unlink()
    cluster = start(folder)
    begin = "<｜begin▁of▁sentence｜>"
    effort = "Reasoning Effort: {} (range 1-100, the higher the value, the more thorough the reasoning)\n\n"
    user, system = {"role": "user", "content": "Hi"}, {"role": "system", "content": "S"}
    assert prompt_of(cluster, [user]) == f"{begin}<｜System｜>{effort.format(75)}<｜User｜>Hi<｜Assistant｜><think>"
    assert effort.format(100) + "S<｜User｜>" in prompt_of(cluster, [system, user], reasoning_effort="max")
    plain = prompt_of(cluster, [user, system], reasoning_effort="none")
    assert plain == f"{begin}<｜User｜>Hi<｜System｜>S<｜Assistant｜></think>"

    tool = {"type": "function", "function": {"name": "forecast", "parameters": PARAMETERS, "strict": True}}
    request = {"messages": [user], "tools": [tool], "tool_choice": "required", "reasoning_effort": "none"}
    request |= {"parallel_tool_calls": False, "logit_bias": TERSE, "seed": 1, "max_tokens": 600}
    message = cluster.post(request).json["choices"][0]["message"]
    assert json.loads(message["tool_calls"][0]["function"]["arguments"])["city"] in ("Paris", 'Os"lo')
    assert '<｜DSML｜ calls>\n<｜DSML｜ invoke name="forecast">\n<｜DSML｜ parameter' in prompt_of(
        cluster, [user, message]
    )


def test_v41_refuses_a_tokenizer_that_would_hash_its_ngrams_otherwise(configure, variant):
    tokenizer = reference("deepseek_v41/tokenizer.json")
    tokenizer["model"]["vocab"]["own"] = 258
    refusal = configure(variant(V41, tokenizer=json.dumps(tokenizer))).run("check").stderr
    assert "has 230 classes of tokens, and engram_compressed_vocab_size is 229" in refusal
