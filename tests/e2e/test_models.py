"""Each architecture agrees with transformers, and gives the same bits through every mechanism."""

import json
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from signal import SIGKILL, SIGSTOP

import pytest

from harness.cluster import TINY
from harness.probes import REFERENCES, parity_error, probe, probes, reference

FAMILIES = ["qwen2", "qwen3", "qwen3_moe", "qwen3_fp8", "deepseek_v4"]
TIERS = {"kv_tokens": 2048, "hicache_ratio": 4}


@pytest.mark.parametrize("family", FAMILIES)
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
    assert cluster.answer_from_cache(request) == (plain.answer(request), 0)
    cluster.settle()
    for victim in (cluster.pids(0)[3], cluster.pids(1)[0]):
        cluster.signal(victim, SIGSTOP)
        stream = cluster.stream(probe(200, 16))
        cluster.signal(victim, SIGKILL)
        assert stream.finish() == plain.answer(probe(200, 16))
        cluster.settle()
    assert cluster.answer_from_cache(request) == (plain.answer(request), 256 if family == "deepseek_v4" else 288)


@pytest.mark.parametrize("name", ["mistral", "yarn", "yarn_with_its_own_ramp", "unnormalised_experts"])
def test_a_variant_of_a_config_agrees_with_transformers(start, variant, name):
    expected = reference(f"variants/{name}.json")
    config = {
        key: value for key, value in reference(f"{expected['base']}/config.json").items() if key != "rope_parameters"
    }
    cluster = start(variant(REFERENCES / expected["base"], config=json.dumps({**config, **expected["config"]})))
    error, limit = parity_error(cluster, f"variants/{name}.json")
    assert error <= limit


def test_a_sliding_window_is_the_longest_context_and_check_says_so(start, variant):
    config = {**reference("llama/config.json"), "model_type": "mistral", "sliding_window": 64}
    cluster = start(variant(config=json.dumps(config)))
    assert [cluster.post(probe(60, count)).status for count in (4, 5)] == [200, 400]
    assert "cut from 4096 tokens to its sliding window of 64" in cluster.run("check").stdout


def test_a_head_that_differs_from_the_embedding_wins_over_the_flag_that_ties_them(start, tiny, variant):
    config = reference("llama/config.json")
    cluster = start(variant(config=json.dumps({**config, "tie_word_embeddings": True})))
    assert not config["tie_word_embeddings"] and cluster.answer(probe(40, 16)) == tiny.answer(probe(40, 16))


def test_a_token_that_is_only_in_added_tokens_decoder_is_one_token(start, variant):
    config = {**reference("llama/tokenizer_config.json"), "added_tokens_decoder": {"258": {"content": "<own>"}}}
    cluster = start(variant(tokenizer_config=json.dumps(config)))
    assert cluster.call("/tokenize", {"prompt": "<own>", "add_special_tokens": False}).json["tokens"] == [258]


def test_check_refuses_a_modelopt_checkpoint_by_the_file_beside_its_config(configure, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(reference("llama/config.json")))
    for algorithm, status in [("NVFP4", 1), (None, 0)]:
        quantization = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}))
        done = configure(tmp_path).run("check", "--card-memory", "80GB", "--host-memory", "100GB")
        assert (done.returncode, "NVFP4" in done.stderr) == (status, bool(status))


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
