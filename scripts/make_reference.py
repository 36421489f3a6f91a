#!/usr/bin/env python3
"""Makes tests/reference: Hugging Face transformers, in f32, says what each model should answer.

usage: make_reference.py tiny FOLDER      a small model with random weights, of the family that FOLDER is named for
       make_reference.py variant FILE     answers for the variant that FILE.json is named for
       make_reference.py real FILE.json   new answers for the model and the conversations in that file
needs: pip install torch accelerate 'transformers>=5.19'

A case holds token ids and the log-probability of each id after the first. `bf16_error` is the mean distance of
transformers' own bf16 run from those values: a server should be no further away.
"""

import copy
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

Json = dict[str, Any]

ROPE = {"rope_type": "llama3", "rope_theta": 500000.0, "factor": 8.0, "original_max_position_embeddings": 256}
COMMON = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 4096,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
YARN = {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 256}
FAMILIES: dict[str, Json] = {
    "llama": {"head_dim": 32, "rope_parameters": {**ROPE, "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "qwen2": {"num_key_value_heads": 2, "hidden_size": 256, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 64},
    "qwen3_moe": {"head_dim": 32, **EXPERTS},
    "qwen3_fp8": {"model_type": "qwen3", "head_dim": 32, "num_hidden_layers": 2},
    "deepseek_v4": {"num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4], "num_hash_layers": 1}
    | {"num_key_value_heads": 1, "head_dim": 128, "qk_rope_head_dim": 32, "sliding_window": 32, "rope_scaling": YARN}
    | {"q_lora_rank": 128, "o_groups": 4, "o_lora_rank": 128, "index_n_heads": 16, "index_head_dim": 32}
    | {"index_topk": 32, "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    | {"intermediate_size": 128, "swiglu_limit": 2.0, "num_nextn_predict_layers": 0, "expert_dtype": "fp4"},
}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
OWN_RAMP = {"beta_fast": 16, "beta_slow": 2, "truncate": False, "mscale": 1.0, "mscale_all_dim": 0.5}
# Another config.json for one of those checkpoints, with RoPE in its older spelling.
VARIANTS: dict[str, tuple[str, Json]] = {
    "mistral": ("llama", {"model_type": "mistral", "rope_theta": 1e6, "sliding_window": 1024}),
    "yarn": ("qwen3", {"rope_theta": 1e6, "rope_scaling": YARN}),
    "yarn_with_its_own_ramp": ("qwen2", {"rope_scaling": {**YARN, **OWN_RAMP}}),
    "unnormalised_experts": ("qwen3_moe", {"norm_topk_prob": False, "num_experts_per_tok": 3}),
    "long": ("deepseek_v4", {"max_position_embeddings": 8192}),
}


def logprobs(model: Any, tokens: list[int]) -> Any:
    ids = torch.tensor([tokens])
    return model(ids, use_cache=False).logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]


def load(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).float().eval()


def score(name: str, cases: list[Json]) -> Json:
    exact = load(name)
    rounded = load(name)
    errors = []
    for weight in rounded.parameters():
        weight.data = weight.data.bfloat16()
    for case in cases:
        values = logprobs(exact, case["ids"])
        case["logprobs"] = [round(value, 5) for value in values.tolist()]
        errors.append((logprobs(rounded, case["ids"]) - values).abs())
    return {"bf16_error": round(torch.cat(errors).mean().item(), 5), "cases": cases}


def byte_tokenizer() -> Any:
    words = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({word: index for index, word in enumerate(words)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    template = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}<s>assistant\n"
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template)


def pack(weights: Any, block: tuple[int, int], largest: float, by_powers_of_two: bool) -> tuple[Any, Any]:
    """The weights divided by their blocks' scales, and those scales, which differ enough that a wrong one shows."""
    blocks = weights.float().unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0]))
    scales = blocks.abs().amax((1, 3), keepdim=True) / largest
    scales = (scales.log2().ceil().exp2() if by_powers_of_two else scales) * 2 ** torch.randint(0, 2, scales.shape)
    dtype = torch.float8_e8m0fnu if by_powers_of_two else torch.float32
    return (blocks / scales).reshape(weights.shape), scales[:, 0, :, 0].to(dtype).contiguous()


def as_deepseek_publishes(tensors: Json, has_fp4: bool) -> Json:
    out = {}
    for saved, tensor in tensors.items():
        name = saved.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
        name = name.replace("attn.norm.", "attn.kv_norm.")
        if ".experts." in name and has_fp4:
            values, out[name.replace(".weight", ".scale")] = pack(tensor, (1, 32), 6, True)
            codes = ((values.abs()[..., None] - E2M1).abs().argmin(-1) + 8 * (values < 0)).to(torch.uint8)
            out[name] = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int8).contiguous()
        elif re.search(r"attn\.(wq_a|wq_b|wkv|wo_a|wo_b|indexer\.wq_b)\.|experts", name):
            values, out[name.replace(".weight", ".scale")] = pack(tensor, (128, 128), 448, has_fp4)
            out[name] = values.to(torch.float8_e4m3fn)
        else:
            out[name] = tensor.float() if re.search(r"hc_|attn_sink|\.ape$|gate\.bias", name) else tensor
    return out


def quantize(folder: Path, shape: Json) -> None:
    tensors = load_file(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "deepseek_v4":
        tensors = as_deepseek_publishes(tensors, shape["expert_dtype"] == "fp4")
        config = shape
    else:
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            values, tensors[f"{name}_scale_inv"] = pack(tensors[name], (128, 128), 448, False)
            tensors[name] = values.to(torch.float8_e4m3fn)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    packing = FP8 | ({"scale_fmt": "ue8m0"} if shape.get("expert_dtype") == "fp4" else {})
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": packing}, indent=2))


def tiny(folder: Path) -> None:
    torch.manual_seed(0)
    shape = {"model_type": folder.name} | COMMON | FAMILIES[folder.name]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**copy.deepcopy(shape)), dtype=torch.bfloat16)
    # Every tensor gets enough weight that a wrong use of it shows.
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), shape["n_routed_experts"]).argsort()[:, : tensor.shape[1]])
        elif "norm" in name or name.endswith("scale"):
            tensor.uniform_(0.7, 1.3)
        else:
            tensor.normal_(0, 0.3 if tensor.ndim == 1 or name.endswith("position_bias") else tensor.shape[-1] ** -0.5)
    is_packed = folder.name in ("qwen3_fp8", "deepseek_v4")
    model.save_pretrained(folder, max_shard_size="1GB" if is_packed else "600KB")
    if is_packed:
        quantize(folder, shape)
    byte_tokenizer().save_pretrained(folder)
    cases = [{"ids": torch.randint(2, 258, (length,)).tolist()} for length in (7, 130, 701)]
    (folder / "expected.json").write_text(json.dumps(score(str(folder), cases)))


def variant(file: Path) -> None:
    torch.manual_seed(0)
    base, changes = VARIANTS[file.stem]
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(file.parent.parent / base, folder, dirs_exist_ok=True)
        config = json.loads(Path(folder, "config.json").read_text())
        config.pop("rope_parameters", None)
        Path(folder, "config.json").write_text(json.dumps(config | changes))
        cases = [{"ids": torch.randint(2, 258, (8000 if file.stem == "long" else 400,)).tolist()}]
        file.write_text(json.dumps({"base": base, "config": changes, **score(folder, cases)}))


def real(file: Path) -> None:
    old = json.loads(file.read_text())
    cases = []
    tokenizer = AutoTokenizer.from_pretrained(old["model"])
    model = load(old["model"])
    for messages in (case["messages"] for case in old["cases"]):
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        ids = model.generate(**prompt, max_new_tokens=48, do_sample=False)[0].tolist()
        length = len(prompt["input_ids"][0])
        text = tokenizer.decode(ids[length:], skip_special_tokens=True)
        cases.append({"messages": messages, "prompt_tokens": length, "ids": ids, "greedy_text": text})
    file.write_text(json.dumps({"model": old["model"], **score(old["model"], cases)}, ensure_ascii=False))


if __name__ == "__main__":
    commands = {"tiny": tiny, "variant": variant, "real": real}
    if len(sys.argv) != 3 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    with torch.no_grad():
        commands[sys.argv[1]](Path(sys.argv[2]))
