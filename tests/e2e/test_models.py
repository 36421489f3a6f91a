"""Each architecture agrees with transformers, and gives the same bits through every mechanism."""

import base64
import json
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from signal import SIGKILL, SIGSTOP

import pytest
import tiktoken

from harness.cluster import TINY
from harness.marks import usually
from harness.probes import FAMILIES, REFERENCES, parity_error, probe, probes, reference

# Between them they have every kind of layer and of cache. tests/exact.rs holds all the others to transformers too.
IN_CI = "qwen2 qwen3_fp8 mistral qwen3_5_moe gpt_oss gemma4 glm_moe_dsa minimax_m2 nemotron_h deepseek_v41"
TIERS = {"kv_tokens": 8192, "hicache_ratio": 2}


@pytest.mark.parametrize("family", usually(FAMILIES, IN_CI))
def test_a_family_agrees_with_transformers_and_with_itself_however_it_is_served(start, family):
    plain = start(REFERENCES / family)
    error, limit = parity_error(plain, f"{family}/expected.json")
    assert error <= limit

    groups = [{"role": "prefill", "tp": 4, "max_chunk_tokens": 100, **TIERS}, {"role": "decode", "tp": 3, **TIERS}]
    cluster = start(REFERENCES / family, groups)
    expected = [plain.answer(request) for request in probes()]
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(cluster.answer, probes())) == expected

    request = probe(300, 16)
    page_tokens = cluster.get("/server_info").json["page_size"]
    assert cluster.answer_from_cache(request) == (plain.answer(request), 0)
    cluster.settle()
    for victim in (cluster.pids(0)[3], cluster.pids(1)[0]):
        cluster.signal(victim, SIGSTOP)
        stream = cluster.stream(probe(200, 16))
        cluster.signal(victim, SIGKILL)
        assert stream.finish() == plain.answer(probe(200, 16))
        cluster.settle()
    assert cluster.answer_from_cache(request) == (plain.answer(request), 300 - 300 % page_tokens)


@pytest.mark.parametrize("name", ["mistral", "some_windows", "yarn", "yarn_with_its_own_ramp", "unnormalised_experts"])
def test_a_variant_of_a_config_agrees_with_transformers(start, variant, name):
    expected = reference(f"variants/{name}.json")
    config = {
        key: value for key, value in reference(f"{expected['base']}/config.json").items() if key != "rope_parameters"
    }
    cluster = start(variant(REFERENCES / expected["base"], config=json.dumps({**config, **expected["config"]})))
    error, limit = parity_error(cluster, f"variants/{name}.json")
    assert error <= limit


def test_a_sliding_window_needs_no_more_memory_for_a_longer_context(start):
    cluster = start(REFERENCES / "mistral", [{"kv_tokens": 1024}])
    assert cluster.post(probe(4000, 4)).status == 200


def test_a_head_that_differs_from_the_embedding_wins_over_the_flag_that_ties_them(start, tiny, variant):
    config = reference("llama/config.json")
    cluster = start(variant(config=json.dumps({**config, "tie_word_embeddings": True})))
    assert not config["tie_word_embeddings"] and cluster.answer(probe(40, 16)) == tiny.answer(probe(40, 16))


def test_a_token_that_is_only_in_added_tokens_decoder_is_one_token(start, variant):
    config = {**reference("llama/tokenizer_config.json"), "added_tokens_decoder": {"258": {"content": "<own>"}}}
    cluster = start(variant(tokenizer_config=json.dumps(config)))
    assert cluster.call("/tokenize", {"prompt": "<own>", "add_special_tokens": False}).json["tokens"] == [258]


def test_kimis_tiktoken_file_gives_tiktokens_tokens(start, variant):
    kimi = [r"[\p{Han}]+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]
    upper, lower = (rf"[{kinds}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for kinds in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    word = r"[^\r\n\p{{L}}\p{{N}}]?{}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    kimi[1:1] = [word.format(f"{upper}*{lower}+"), word.format(f"{upper}+{lower}*")]
    merged = ["th", "he", "the", " the", "er", "her", "'s", "11", "111", "  ", "中".encode()[:2], "中", "中a", "eH"]
    ranks = [bytes([byte]) for byte in range(256)] + [it if isinstance(it, bytes) else it.encode() for it in merged]
    listed = {"added_tokens_decoder": {str(len(ranks) + 2): {"content": "<|im_end|>", "special": True}}}
    folder = Path(variant(REFERENCES / "kimi_k25", tokenizer_config=json.dumps(listed)))
    (folder / "tokenizer.json").unlink()
    lines = (f"{base64.b64encode(token).decode()} {rank}\r\n" for rank, token in enumerate(ranks))
    (folder / "tiktoken.model").write_text("".join(lines))
    numbered = {token: rank for rank, token in enumerate(ranks)}
    special = {"<|im_end|>": len(ranks) + 2}
    peer = tiktoken.Encoding("kimi", pat_str="|".join(kimi), mergeable_ranks=numbered, special_tokens=special)
    text = "there's the   other中a中 11111 theHer\r\n\n é\0<|im_end|>"
    cluster = start(folder)
    ids = cluster.call("/tokenize", {"prompt": text}).json["tokens"]
    assert ids == peer.encode(text, allowed_special="all")
    assert cluster.call("/detokenize", {"tokens": ids, "skip_special_tokens": False}).json["text"] == text


def test_deepseek_v32_gets_the_prompt_that_its_own_encoder_writes(start, variant):
    folder = Path(variant(REFERENCES / "deepseek_v32"))
    (folder / "chat_template.jinja").unlink()
    cluster = start(folder)
    calls = [{"id": it, "function": {"name": "get", "arguments": f'{{"city": "{it}", "days": 2}}'}} for it in "ab"]
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "Q"}]
    messages += [{"role": "assistant", "content": "A", "reasoning_content": "old"}, {"role": "user", "content": "R"}]
    messages += [{"role": "assistant", "reasoning_content": "new", "tool_calls": calls}]
    messages += [{"role": "tool", "tool_call_id": it, "content": it.upper()} for it in "ba"]
    ids = cluster.call("/tokenize", {"messages": messages, "enable_thinking": True}).json["tokens"]
    invoke = (
        '<|invoke name="get">\n<|parameter name="city" string="true">{}</|parameter>\n'
        '<|parameter name="days" string="false">2</|parameter>\n</|invoke>\n'
    )
    assert cluster.call("/detokenize", {"tokens": ids}).json["text"].replace("｜DSML｜", "|") == (
        "<｜begin▁of▁sentence｜>S<｜User｜>Q<｜Assistant｜></think>A<｜end▁of▁sentence｜><｜User｜>R<｜Assistant｜><think>"
        f"new</think>\n\n<|function_calls>\n{invoke.format('a')}{invoke.format('b')}</|function_calls>"
        "<｜end▁of▁sentence｜>\n\n<function_results>\n<result>A</result>\n<result>B</result>\n</function_results>\n\n<think>"
    )
    assert "Tool calls: deepseek_v32\n" in cluster.run("check").stdout


def test_check_judges_a_modelopt_checkpoint_by_the_file_beside_its_config(configure, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(reference("llama/config.json")))
    for algorithm, status in [("W4A8_AWQ", 1), ("NVFP4", 0), (None, 0)]:
        quantization = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}))
        done = configure(tmp_path).run("check", "--card-memory", "80GB", "--host-memory", "100GB")
        assert (done.returncode, "W4A8_AWQ" in done.stderr) == (status, bool(status))


def rewrite(path, dtype, code):
    data = path.read_bytes()
    (length,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + length])
    count = (len(data) - 8 - length) // 2
    words = struct.unpack_from(f"<{count}H", data, 8 + length)
    values = struct.unpack(f"<{count}f", struct.pack(f"<{count}I", *(word << 16 for word in words)))
    header.pop("__metadata__", None)
    for tensor in header.values():
        tensor.update(dtype=dtype, data_offsets=[it // 2 * struct.calcsize(code) for it in tensor["data_offsets"]])
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + struct.pack(f"<{count}{code}", *values))


@pytest.mark.parametrize(("dtype", "code"), [("F32", "f"), ("F16", "e")])
def test_other_floats_are_rounded_to_bf16_and_the_log_says_so(start, tiny, variant, dtype, code):
    folder = variant(TINY)
    for path in Path(folder).glob("*.safetensors"):
        rewrite(path, dtype, code)
    cluster = start(folder, [{"tp": 2}])
    error, limit = parity_error(cluster, "llama/expected.json")
    assert error <= limit and f"its {dtype} matrices are rounded to bf16" in cluster.log()
    # Only f32 holds every bf16 value.
    assert dtype == "F16" or cluster.answer(probe(40, 16)) == tiny.answer(probe(40, 16))
