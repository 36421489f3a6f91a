"""Turns what transformers saves into what a model's makers, or a quantizer, publish."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from tiny import formats
from tiny.formats import Json, Quantizer

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


@dataclass
class Checkpoint:
    config: Json
    # What is published, and what transformers computes the answers from.
    stored: Json
    meant: Json
    files: dict[str, Json] = field(default_factory=dict)

    def quantize(self, pattern: str, quantizer: Quantizer) -> list[str]:
        names = [name for name in self.meant if re.search(rf"({pattern})\.weight$", name)]
        assert names, pattern
        for name in names:
            parts, self.meant[name] = quantizer(self.stored.pop(name))
            self.stored |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
        return [name.removesuffix(".weight") for name in names]

    def rename(self, new_name: Callable[[str], str]) -> None:
        self.stored = {new_name(name): tensor for name, tensor in self.stored.items()}

    def keep_in_f32(self, pattern: str) -> None:
        self.stored |= {name: tensor.float() for name, tensor in self.stored.items() if re.search(pattern, name)}


def save(tensors: Json, folder: Path, name: str = "model.safetensors") -> None:
    save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, folder / name, {"format": "pt"})


def by_blocks(pattern: str, block: int, by_powers_of_two: bool = False) -> Callable[[Checkpoint], None]:
    def publish(it: Checkpoint) -> None:
        it.quantize(pattern, formats.fp8_by_block((block, block), by_powers_of_two))
        it.config["quantization_config"] = FP8 | {"weight_block_size": [block, block]}

    return publish


def in_deepseeks_formats(it: Checkpoint, in_fp8: str, block: int) -> None:
    it.quantize(r"\.experts\..*", formats.mxfp4)
    by_blocks(rf"attn\.(wq_a|wq_b|wkv|wo_a|wo_b|indexer\.wq_b)|shared_experts.*{in_fp8}", block, True)(it)
    it.config["quantization_config"]["scale_fmt"] = "ue8m0"
    for name, tensor in it.stored.items():
        if name.endswith("scale_inv"):
            it.stored[name] = tensor.to(torch.float8_e8m0fnu)
        elif tensor.dtype == torch.uint8:
            it.stored[name] = tensor.view(torch.int8)
    it.rename(lambda name: name.replace("weight_scale_inv", "scale"))
    it.keep_in_f32(r"hc_|attn_sink|\.ape$|gate\.bias")


def deepseek_v4(it: Checkpoint) -> None:
    in_deepseeks_formats(it, "", 128)
    it.rename(lambda name: name.removeprefix("model.").replace("embed_tokens", "embed"))
    it.rename(lambda name: name.replace("hc_head.hc_", "hc_head_").replace("attn.norm.", "attn.kv_norm."))


def deepseek_v41(it: Checkpoint) -> None:
    it.quantize(r"engram\.embed", formats.fp8_by_block((1, 32), by_powers_of_two=True))
    in_deepseeks_formats(it, r"|engram\.wkv", 32)
    it.config["quantization_config"]["expert_dtype"] = "fp4"
    for name in ("image_start", "aligner.w1.bias", "vision.norm.weight", "layers.0.ffn.gate.bias_vl"):
        it.stored[name] = torch.ones(4)


def gpt_oss(it: Checkpoint) -> None:
    for name in [name for name in it.meant if re.search(r"experts\.(gate_up|down)_proj$", name)]:
        stack = it.stored.pop(name).mT
        parts, meant = formats.mxfp4(stack.flatten(0, 1))
        it.meant[name] = meant.view(stack.shape).mT
        it.stored[f"{name}_blocks"] = parts["weight"].view(*stack.shape[:2], -1, 16)
        it.stored[f"{name}_scales"] = parts["scale"].view(torch.uint8).view(*stack.shape[:2], -1)
    plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    it.config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": plain}


def qwen3_5_moe(it: Checkpoint) -> None:
    """One tensor for all of a layer's experts."""
    count = it.config["text_config"]["num_experts"]
    for stem in {name.split(".experts.")[0] + ".experts" for name in it.stored if ".experts." in name}:
        gates, ups, downs = (
            torch.stack([it.stored.pop(f"{stem}.{index}.{part}_proj.weight") for index in range(count)])
            for part in ("gate", "up", "down")
        )
        it.stored |= {f"{stem}.gate_up_proj": torch.cat([gates, ups], 1), f"{stem}.down_proj": downs}
    it.keep_in_f32(r"A_log|linear_attn\.norm")


def qwen3_vl_moe(it: Checkpoint) -> None:
    it.stored |= {name: tensor.mT for name, tensor in it.stored.items() if ".experts." in name}


def gemma4_nvfp4(it: Checkpoint) -> None:
    it.quantize(r"language_model.*mlp\.\w+", formats.modelopt_nvfp4)
    plain = ["lm_head", "model.embed_vision*", "model.vision_tower*", "model.language_model.layers.*.self_attn*"]
    table = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16, "exclude_modules": plain}
    it.files["hf_quant_config.json"] = {"producer": {"name": "modelopt"}, "quantization": table}


def nemotron_h(it: Checkpoint) -> None:
    layers: Json = {
        name: {"quant_algo": "FP8"} for name in it.quantize(r"\.(in|out)_proj|shared.*", formats.modelopt_fp8)
    }
    for name in it.quantize(r"\.experts\..*", formats.modelopt_nvfp4):
        layers[name] = {"quant_algo": "NVFP4", "group_size": 16}
    table = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8", "quantized_layers": layers}
    it.files["hf_quant_config.json"] = {"producer": {"name": "modelopt"}, "quantization": table}


def weights(kind: str, bits: int, strategy: str, **more: Any) -> Json:
    return {"type": kind, "num_bits": bits, "strategy": strategy, "symmetric": True} | more


def kimi_k25(it: Checkpoint) -> None:
    int4 = weights("int", 4, "group", group_size=32)
    it.quantize(r"\.experts\..*", formats.compressed("pack-quantized", int4))
    plain = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]
    table: Json = {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": plain}
    table |= {"config_groups": {"group_0": {"targets": ["Linear"], "weights": int4}}}
    text = it.config | {"model_type": "kimi_k2", "quantization_config": table}
    it.config = {"model_type": "kimi_k25", "text_config": text, "vision_config": {"patch_size": 14}}
    it.rename(lambda name: f"language_model.{name}")
    it.stored["vision_tower.encoder.final_layernorm.weight"] = torch.ones(48)


def compressed_tensors(it: Checkpoint) -> None:
    """Each of its formats is in some module."""
    exponents = {"group_size": 32, "scale_dtype": "torch.uint8", "zp_dtype": "torch.uint8"}
    groups: Json = {}
    for pattern, format_name, arguments in [
        (r".*0\.self_attn\.[qkv]_proj", "float-quantized", weights("float", 8, "tensor")),
        (r".*0\.self_attn\.o_proj|lm_head", "float-quantized", weights("float", 8, "channel")),
        (r".*0\.mlp\.(gate|up)_proj", "nvfp4-pack-quantized", weights("float", 4, "tensor_group", group_size=16)),
        (r".*0\.mlp\.down_proj", "mxfp4-pack-quantized", weights("float", 4, "group", **exponents)),
        (r".*1\.self_attn\.[qk]_proj", "pack-quantized", weights("int", 4, "group", group_size=32, symmetric=False)),
        (r".*1\.self_attn\.[vo]_proj", "int-quantized", weights("int", 8, "channel")),
        (r".*1\.mlp\.(gate|up)_proj", "pack-quantized", weights("int", 8, "group", group_size=32)),
        (r".*1\.mlp\.down_proj", "pack-quantized", weights("int", 4, "channel")),
    ]:
        it.quantize(pattern, formats.compressed(format_name, arguments))
        groups[f"group_{len(groups)}"] = {"targets": [f"re:{pattern}"], "format": format_name, "weights": arguments}
    table = {"quant_method": "compressed-tensors", "format": "mixed-precision", "quantization_status": "compressed"}
    it.config["quantization_config"] = table | {"config_groups": groups}


def in_qweights(quantizer: Quantizer, **table: Any) -> Callable[[Checkpoint], None]:
    def publish(it: Checkpoint) -> None:
        it.quantize("_proj", quantizer)
        it.config["quantization_config"] = table

    return publish


GPTQ = {"quant_method": "gptq", "desc_act": False, "sym": False}
LAYOUTS: dict[str, Callable[[Checkpoint], None]] = {
    "qwen3_fp8": by_blocks("_proj", 128),
    "deepseek_v3": by_blocks(r"_proj|_with_mqa", 32),
    "deepseek_v32": by_blocks(r"(?<!weights)_proj|_with_mqa|wq_b|wk", 128, by_powers_of_two=True),
    "minimax_m2": by_blocks(r"_proj|w\d", 128),
    "awq": in_qweights(formats.awq, quant_method="awq", bits=4, group_size=32, version="gemm", zero_point=True),
    "gptq": in_qweights(formats.gptq(4, 32, 1), **GPTQ, bits=4, group_size=32),
    "gptq_8_bits": in_qweights(formats.gptq(8, 64, 0), **GPTQ, bits=8, group_size=64, checkpoint_format="gptq_v2"),
} | {
    layout.__name__: layout
    for layout in (deepseek_v4, deepseek_v41, gpt_oss, qwen3_5_moe, qwen3_vl_moe, gemma4_nvfp4, nemotron_h, kimi_k25)
}
LAYOUTS["compressed_tensors"] = compressed_tensors
