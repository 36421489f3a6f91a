#!/usr/bin/env python3
"""Holds adapters on SmolLM2-135M to peft. It needs torch, transformers and peft.

peft makes and saves each adapter, and scores a text with it in f32. The server must be no further from that than
peft's own bf16 is."""

import statistics
import sys
import tempfile
from pydoc_data.topics import topics
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness.cluster import BOTH, SMOLLM2, Cluster, Json, build_release

KINDS: dict[str, Json] = {
    "usual": {"r": 8, "lora_alpha": 16},
    "all-linear": {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"},
    "patterns": {
        "r": 5,
        "target_modules": "all-linear",
        "use_rslora": True,
        "rank_pattern": {"k_proj": 32},
        "alpha_pattern": {"layers.3.mlp.up_proj": 40},
    },
}


def base(dtype: torch.dtype) -> Any:
    return AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype)


def scores(model: Any, tokens: list[int]) -> list[float]:
    with torch.no_grad():
        logprobs = model(torch.tensor([tokens])).logits[0].float().log_softmax(-1)
    return [float(logprobs[position, token]) for position, token in enumerate(tokens[1:])]


def distance(first: list[float], second: list[float]) -> float:
    return statistics.mean(abs(a - b) for a, b in zip(first, second, strict=True))


def compare(cluster: Cluster, name: str, folder: str, tokens: list[int]) -> bool:
    model = get_peft_model(base(torch.float32), LoraConfig(**KINDS[name]))
    for key, parameter in model.named_parameters():
        if "lora_B" in key:
            torch.nn.init.normal_(parameter, std=0.03)
    model.save_pretrained(folder)
    exact = scores(model.eval(), tokens)
    cluster.call("/load_lora_adapter", {"lora_name": name, "lora_path": folder})
    request = {"model": name, "prompt": tokens, "max_tokens": 0, "echo": True, "logprobs": 1}
    own = distance(cluster.post(request).json["choices"][0]["logprobs"]["token_logprobs"][1:], exact)
    rounded = distance(scores(PeftModel.from_pretrained(base(torch.bfloat16), folder), tokens), exact)
    print(f"| {name} | {own:.4f} | {rounded:.4f} | {distance(scores(base(torch.float32), tokens), exact):.4f} |")
    return own <= rounded


if __name__ == "__main__":
    torch.manual_seed(0)
    text = AutoTokenizer.from_pretrained(SMOLLM2)(" ".join(topics["assignment"].split())).input_ids[:512]
    print("| adapter | Bulkhead | peft in bf16 | no adapter |\n|---|---|---|---|")
    with Cluster(build_release(), SMOLLM2, BOTH) as server, tempfile.TemporaryDirectory() as root:
        verdicts = [compare(server, kind, f"{root}/{kind}", text) for kind in KINDS]
    sys.exit(not all(verdicts))
