"""Heads that draft. transformers has none, so each is put together from its layers, as vLLM wires them."""

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from tiny.configs import FULL, Json

Randomise = Callable[[Any], None]
# From the tokens and the hidden states before each, to the last one's logits and its own hidden state.
Head = Callable[[list[int], Any], tuple[Any, Any]]

ENDS = (1, 2, 40, 600)
DEPTH = 3
EAGLE3: Json = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "num_hidden_layers": 1}
EAGLE3 |= {"hidden_size": 128, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
EAGLE3 |= {"vocab_size": 320, "draft_vocab_size": 200, "head_dim": 32, "rms_norm_eps": 1e-5, "rope_theta": 5e4}
EAGLE3 |= {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2], "use_aux_hidden_state": True}}


def drafts(model: Any, ids: list[int], states_of: Callable[[Any], Any], head: Head) -> list[Json]:
    """Greedy ones, after some of `ids` and the token that the model then picks."""
    cases = []
    for end in ENDS:
        output = model(torch.tensor([ids[:end]]), use_cache=False, output_hidden_states=True)
        tokens, states, logprobs = (
            [*ids[1:end], int(output.logits[0, -1].argmax())],
            states_of(output.hidden_states),
            [],
        )
        for _ in range(DEPTH):
            logits, own = head(tokens, states)
            tokens, states = [*tokens, int(logits.argmax())], torch.cat([states, own[None, None]], 1)
            logprobs.append(round(float(logits.log_softmax(-1).max()), 5))
        cases.append({"prompt": ids[:end], "ids": tokens[-DEPTH:], "logprobs": logprobs})
    return cases


def mtp(model: Any, ids: list[int], randomise: Randomise) -> tuple[Json, list[Json]]:
    """Its tensors by their published names, and its drafts."""
    text = model.config.get_text_config()
    is_qwen, hidden = text.model_type.startswith("qwen"), text.hidden_size
    kinds = {"layer_types": FULL if is_qwen else text.layer_types[0]}
    kinds |= {} if is_qwen else {"mlp_layer_types": "sparse", "indexer_types": "full"}
    config = copy.deepcopy(text)
    config.update({"num_hidden_layers": 1, "first_k_dense_replace": 0} | {key: [it] for key, it in kinds.items()})
    body = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    norm = type(body.model.norm)
    names = ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc"] if is_qwen else ["enorm", "hnorm", "eh_proj"]
    parts = [
        norm(hidden, text.rms_norm_eps),
        norm(hidden, text.rms_norm_eps),
        torch.nn.Linear(2 * hidden, hidden, False),
    ]
    join = torch.nn.ModuleDict(dict(zip(names, parts, strict=True)))
    randomise(body)
    randomise(join)

    def head(tokens: list[int], states: Any) -> tuple[Any, Any]:
        embedded = model.get_input_embeddings()(torch.tensor([tokens]))
        joined = parts[2](torch.cat([parts[0](embedded), parts[1](states)], -1))
        own = body.model(inputs_embeds=joined, use_cache=False).last_hidden_state[0, -1]
        return model.lm_head(own), own

    with tempfile.TemporaryDirectory() as folder:
        body.save_pretrained(folder)
        saved = {
            name.replace("language_model.", ""): it for name, it in load_file(Path(folder, "model.safetensors")).items()
        }
    stem = "mtp." if is_qwen else f"model.layers.{text.num_hidden_layers}."
    layer = "mtp.layers.0." if is_qwen else stem
    tensors = {name.replace("model.layers.0.", layer): it for name, it in saved.items() if ".layers." in name}
    tensors |= {stem + name: tensor for name, tensor in join.state_dict().items()}
    tensors[stem + ("norm.weight" if is_qwen else "shared_head.norm.weight")] = saved["model.norm.weight"]
    return {name: it.bfloat16() for name, it in tensors.items()}, drafts(model, ids, lambda all: all[-1], head)


def eagle3(model: Any, ids: list[int], randomise: Randomise) -> tuple[Json, list[Json]]:
    config = transformers.LlamaConfig(**copy.deepcopy(EAGLE3))
    config._attn_implementation = "sdpa"
    body, hidden = transformers.LlamaModel(config).eval(), config.hidden_size
    layer = body.layers[0]
    for name in ("q_proj", "k_proj", "v_proj"):
        setattr(layer.self_attn, name, torch.nn.Linear(2 * hidden, getattr(layer.self_attn, name).out_features, False))
    layer.hidden_norm = LlamaRMSNorm(hidden, config.rms_norm_eps)
    fc, lm_head = torch.nn.Linear(3 * hidden, hidden, False), torch.nn.Linear(hidden, config.draft_vocab_size, False)
    whole = torch.nn.ModuleDict({"midlayer": layer, "fc": fc, "norm": body.norm, "lm_head": lm_head})
    randomise(whole)
    known = torch.randperm(config.vocab_size)[: config.draft_vocab_size].sort().values

    def head(tokens: list[int], states: Any) -> tuple[Any, Any]:
        embedded = model.get_input_embeddings()(torch.tensor([tokens]))
        joined = torch.cat([layer.input_layernorm(embedded), layer.hidden_norm(states)], -1)
        turns = body.rotary_emb(states, torch.arange(len(tokens))[None])
        own = states + layer.self_attn(joined, position_embeddings=turns, attention_mask=None)[0]
        own = (own + layer.mlp(layer.post_attention_layernorm(own)))[0, -1]
        return torch.full([config.vocab_size], -torch.inf).index_copy(0, known, lm_head(body.norm(own))), own

    tensors = {name: tensor.bfloat16() for name, tensor in whole.state_dict().items()}
    tensors["d2t"] = known - torch.arange(len(known))
    tensors["t2d"] = torch.zeros(config.vocab_size, dtype=torch.bool).index_fill(0, known, True)
    return tensors, drafts(model, ids, lambda all: fc(torch.cat(all[:3], -1)), head)
