#!/usr/bin/env python3
"""Makes tests/reference: Hugging Face transformers, in f32, says what each model should answer.

usage: make_reference.py tiny FOLDER      a small model with random weights, of the kind that FOLDER is named for
       make_reference.py variant FILE     answers for the variant that FILE.json is named for
       make_reference.py eagle3 FOLDER    a head that drafts for the model in the folder above
       make_reference.py v4_head FOLDER   the same for DeepSeek-V4, of the kind that FOLDER is named for
       make_reference.py real FILE.json   new answers for the model and the conversations in that file
needs: pip install torch torchvision pillow accelerate compressed-tensors psutil 'transformers>=5.27'
       pip install --no-deps nemo-automodel==0.7.0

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

import torch
import transformers
from safetensors.torch import load_file
from tiny import deepseek_heads, deepseek_v41, heads, processors
from tiny.configs import CONFIGS, VARIANTS, Json
from tiny.layouts import LAYOUTS, Checkpoint, save
from transformers import AutoConfig, AutoTokenizer

from harness.pictures import draw


def logprobs(model: Any, tokens: list[int]) -> Any:
    ids = torch.tensor([tokens])
    return model(ids, use_cache=False).logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]


def loader(config: Any) -> Any:
    has_images = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM


def load(name: str) -> Any:
    return loader(AutoConfig.from_pretrained(name)).from_pretrained(name, dtype=torch.float32).float().eval()


def score(name: str, cases: list[Json]) -> Json:
    rounded = load(name)
    for weight in rounded.parameters():
        weight.data = weight.data.bfloat16()
    return compare(load(name), rounded, cases)


def compare(exact: Any, rounded: Any, cases: list[Json]) -> Json:
    errors = []
    for case in cases:
        values = logprobs(exact, case["ids"])
        case["logprobs"] = [round(value, 5) for value in values.tolist()]
        errors.append((logprobs(rounded, case["ids"]) - values).abs())
    return {"bf16_error": round(torch.cat(errors).mean().item(), 5), "cases": cases}


def score_images(name: str, config: Json) -> Json:
    """A part is a text, or the size of a picture. One is enlarged, one shrunk, and one only rounded."""
    parts: list[Any] = ["Look at this. " * 7, [21, 30], [301, 173], "And then at this one.", [90, 51], "What are they?"]
    content = [
        {"type": "text", "text": it} if isinstance(it, str) else {"type": "image", "image": draw(*it)} for it in parts
    ]
    inputs = processors.whole(config).apply_chat_template(
        [{"role": "user", "content": content}], tokenize=True, return_dict=True, return_tensors="pt"
    )
    ids = inputs["input_ids"][0]
    every = load(name)(**inputs, use_cache=False).logits[0].log_softmax(-1)
    own, following = every[:-1].gather(1, ids[1:, None])[:, 0], every[-1]
    rounded = {
        "logprobs": own.double().round(decimals=5).tolist(),
        "next": following.double().round(decimals=5).tolist(),
    }
    return {"parts": parts, "ids": ids.tolist(), **rounded}


def randomise(model: Any, config: Json) -> None:
    """Every tensor gets enough weight that a wrong use of it shows."""
    for name, tensor in model.state_dict().items():
        is_qwen_text = config["model_type"].startswith("qwen3_5") and "visual" not in name
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), config["n_routed_experts"]).argsort()[:, : tensor.shape[1]])
        elif name.endswith("A_log"):
            tensor.uniform_(-5, 0.5)
        elif name.endswith("sinks") and config["model_type"] == "gpt_oss":
            tensor.normal_(2, 1)
        elif name.endswith("bias") or ("norm" in name and is_qwen_text and "linear_attn" not in name):
            tensor.normal_(0, 0.3)
        elif re.search(r"[qk]_norm", name) and config["model_type"] == "gemma4":
            # Its scores are not scaled down.
            tensor.uniform_(0.35, 0.65)
        elif "norm" in name or name.endswith(("scale", "scalar", "q_weight", "k_weight")):
            tensor.uniform_(0.7, 1.3)
        else:
            inputs = tensor[0].numel() if tensor.ndim == 5 else tensor.shape[-1]
            tensor.normal_(0, 0.3 if tensor.ndim == 1 else inputs**-0.5)
        tensor.copy_(tensor.bfloat16() if tensor.is_floating_point() else tensor)


def random_cases() -> list[Json]:
    return [{"ids": torch.randint(2, 258, (length,)).tolist()} for length in (7, 130, 701)]


def published(kind: str, config: Json, saved: Json) -> Checkpoint:
    checkpoint = Checkpoint(config, dict(saved), {name: tensor.clone() for name, tensor in saved.items()})
    LAYOUTS.get(kind, lambda _: None)(checkpoint)
    return checkpoint


def by_transformers(kind: str, config: Json) -> tuple[Any, Checkpoint, Json]:
    parsed = AutoConfig.for_model(**copy.deepcopy(config))
    model = loader(parsed).from_config(parsed, dtype=torch.bfloat16)
    randomise(model, config)
    with tempfile.TemporaryDirectory() as plain:
        model.save_pretrained(plain)
        checkpoint = published(kind, config, load_file(Path(plain, "model.safetensors")))
        save(checkpoint.meant, Path(plain))
        expected = score(plain, random_cases())
        if "image_token_id" in config:
            expected["images"] = score_images(plain, config)
        if kind in ("glm_moe_dsa", "qwen3_5_moe"):
            head, expected["drafts"] = heads.mtp(
                load(plain), expected["cases"][-1]["ids"], lambda it: randomise(it, config)
            )
            checkpoint.stored |= head
    return model, checkpoint, expected


def by_nemo(kind: str, config: Json) -> tuple[Any, Checkpoint, Json]:
    model = deepseek_v41.build(config, "float32")
    randomise(model, config)
    checkpoint = published(kind, copy.deepcopy(config), deepseek_v41.tensors(model))
    exact, rounded = (deepseek_v41.load(config, dtype, checkpoint.meant) for dtype in ("float32", "bfloat16"))
    expected = compare(lambda ids, use_cache: exact(ids), lambda ids, use_cache: rounded(ids), random_cases())
    ids = expected["cases"][-1]["ids"]
    head, expected["drafts"] = deepseek_heads.v41_dspark(exact, ids, lambda it: randomise(it, config))
    checkpoint.stored |= head
    return model, checkpoint, expected


def tiny(folder: Path) -> None:
    torch.manual_seed(0)
    config = {"model_type": folder.name} | copy.deepcopy(CONFIGS[folder.name])
    model, checkpoint, expected = (by_nemo if folder.name == "deepseek_v41" else by_transformers)(folder.name, config)
    folder.mkdir(exist_ok=True)
    if folder.name == "llama":
        model.save_pretrained(folder, max_shard_size="600KB")
    else:
        save(checkpoint.stored, folder)
        for name, contents in (checkpoint.files | {"config.json": checkpoint.config}).items():
            (folder / name).write_text(json.dumps(contents, indent=2))
    for processor in processors.for_config(config):
        processor.save_pretrained(folder)
    (folder / "expected.json").write_text(json.dumps(expected))


def eagle3(folder: Path) -> None:
    torch.manual_seed(0)
    tensors, drafts = heads.eagle3(
        load(str(folder.parent)), random_cases()[-1]["ids"], lambda it: randomise(it, heads.EAGLE3)
    )
    folder.mkdir(exist_ok=True)
    save(tensors, folder)
    (folder / "config.json").write_text(json.dumps(heads.EAGLE3, indent=2))
    (folder / "expected.json").write_text(json.dumps({"drafts": drafts}))


def v4_head(folder: Path) -> None:
    """Its checkpoint is that of the folder above, and one more file."""
    torch.manual_seed(0)
    config = json.loads((folder.parent / "config.json").read_text())
    make = {"mtp": deepseek_heads.v4_mtp, "dspark": deepseek_heads.v4_dspark}[folder.name]
    tensors, drafts = make(load(str(folder.parent)), random_cases()[-1]["ids"], lambda it: randomise(it, config))
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    save(tensors, folder, "head.safetensors")
    (folder / "body.safetensors").symlink_to("../model.safetensors")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).symlink_to(f"../{name}")
    files = {
        name: f"{file}.safetensors" for file in ("body", "head") for name in load_file(folder / f"{file}.safetensors")
    }
    config |= deepseek_heads.V4_DSPARK if folder.name == "dspark" else {"num_nextn_predict_layers": 1}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / "expected.json").write_text(json.dumps({"drafts": drafts}))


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
    commands = {"tiny": tiny, "variant": variant, "eagle3": eagle3, "v4_head": v4_head, "real": real}
    if len(sys.argv) != 3 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    with torch.no_grad():
        commands[sys.argv[1]](Path(sys.argv[2]))
