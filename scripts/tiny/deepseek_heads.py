"""The heads of DeepSeek-V4, from transformers' layers as vLLM wires them, and V4.1's, from NeMo AutoModel."""

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from nemo_automodel.components.models.deepseek_v41 import dspark
from nemo_automodel.components.models.deepseek_v41.state_dict_adapter import DeepseekV41DSparkStateDictAdapter
from safetensors.torch import load_file

from tiny import layouts
from tiny.configs import SLIDING, Json
from tiny.heads import DEPTH, ENDS, Randomise

DSPARK: Json = {"dspark_block_size": 4, "dspark_noise_token_id": 300, "dspark_markov_rank": 32}
V4_DSPARK: Json = DSPARK | {"dspark_target_layer_ids": [1, 3], "n_mtp_layers": 2}
# From the known tokens after the first, and the state before each: the logits of each draft token, given those before.
Drafter = Callable[[list[int], Any], Callable[[list[int]], Any]]


def drafts(model: Any, ids: list[int], taps: list[Any], drafter: Drafter) -> list[Json]:
    """The states are the streams that go into each of `taps`."""
    states: list[Any] = []
    for module in taps:
        module.register_forward_pre_hook(lambda _, given: states.append(given[0]))
    cases = []
    for end in ENDS:
        states.clear()
        known = [*ids[1:end], int(model(torch.tensor([ids[:end]])).logits[0, -1].argmax())]
        logits_after = drafter(known, torch.stack(states, 2))
        tokens, logprobs = known[-1:], []
        for _ in range(DEPTH):
            best = logits_after(tokens).log_softmax(-1).max(-1)
            tokens.append(int(best.indices))
            logprobs.append(round(float(best.values), 5))
        cases.append({"prompt": ids[:end], "ids": tokens[1:], "logprobs": logprobs})
    return cases


def block_of(known: list[int]) -> Any:
    return torch.tensor([known[-1:] + [DSPARK["dspark_noise_token_id"]] * (DSPARK["dspark_block_size"] - 1)])


def seen_by_block(context: int, window: int) -> Any:
    return torch.where(torch.arange(context + DSPARK["dspark_block_size"]) < context - window, -torch.inf, 0.0)


def v4_layers(model: Any, count: int, randomise: Randomise) -> tuple[Any, Json]:
    """A model of so many layers with only a window, and its tensors as they would be under `mtp`."""
    config = copy.deepcopy(model.config)
    config.update({"num_hidden_layers": count, "layer_types": [SLIDING] * count, "mlp_layer_types": ["moe"] * count})
    config.__dict__.pop("quantization_config", None)
    config._attn_implementation = "eager"
    body = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    randomise(body)
    with tempfile.TemporaryDirectory() as folder:
        body.save_pretrained(folder)
        saved = load_file(Path(folder, "model.safetensors"))
        checkpoint = layouts.Checkpoint({}, dict(saved), {name: it.clone() for name, it in saved.items()})
        layouts.deepseek_v4(checkpoint)
        layouts.save(checkpoint.meant, Path(folder))
        body = type(body).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").float().eval()
    own = {name: it for name, it in checkpoint.stored.items() if name not in ("embed.weight", "head.weight")}
    stem = f"mtp.{count - 1}."
    return body.model, {n.replace("layers.", "mtp.") if n.startswith("layers.") else stem + n: own[n] for n in own}


def through_layers(body: Any, streams: Any, mask: Any) -> Any:
    positions = torch.arange(streams.shape[1])[None]
    turns = {"main": body.rotary_emb(streams[:, :, 0], position_ids=positions, layer_type="main")}
    masks = {SLIDING: mask[None, None]}
    for layer in body.layers:
        streams = layer(streams, position_embeddings=turns, position_ids=positions, attention_mask=masks)
    return streams


def v4_mtp(model: Any, ids: list[int], randomise: Randomise) -> tuple[Json, list[Json]]:
    body, tensors = v4_layers(model, 1, randomise)
    hidden, window = model.config.hidden_size, model.config.sliding_window
    norms = {name: type(body.norm)(hidden, model.config.rms_norm_eps) for name in ("enorm", "hnorm")}
    own = torch.nn.ModuleDict(norms | {name: torch.nn.Linear(hidden, hidden, False) for name in ("e_proj", "h_proj")})
    randomise(own)

    def drafter(known: list[int], given: Any) -> Callable[[list[int]], Any]:
        states = [given[:, :, 0]]

        def logits_after(tokens: list[int]) -> Any:
            embedded = own.e_proj(own.enorm(model.model.embed_tokens(torch.tensor([known + tokens[1:]]))))
            behind = torch.arange(embedded.shape[1])[:, None] - torch.arange(embedded.shape[1])
            mask = torch.where((behind >= 0) & (behind < window), 0.0, -torch.inf)
            streams = own.h_proj(own.hnorm(torch.cat(states, 1))) + embedded[:, :, None]
            states.append(through_layers(body, streams, mask)[:, -1:])
            return model.lm_head(body.norm(body.hc_head(states[-1])))[0, 0]

        return logits_after

    tensors |= {f"mtp.0.{name}": tensor.bfloat16() for name, tensor in own.state_dict().items()}
    return tensors, drafts(model, ids, [model.model.hc_head], drafter)


def v4_dspark(model: Any, ids: list[int], randomise: Randomise) -> tuple[Json, list[Json]]:
    body, tensors = v4_layers(model, V4_DSPARK["n_mtp_layers"], randomise)
    config, rank = model.config, DSPARK["dspark_markov_rank"]
    first = {"main_proj": torch.nn.Linear(2 * config.hidden_size, config.hidden_size, False)}
    first["main_norm"] = type(body.norm)(config.hidden_size, config.rms_norm_eps)
    markov = {"markov_w1": torch.nn.Embedding(config.vocab_size, rank)}
    markov["markov_w2"] = torch.nn.Linear(rank, config.vocab_size, False)
    last = {"markov_head": torch.nn.ModuleDict(markov)}
    own = torch.nn.ModuleList([torch.nn.ModuleDict(first), torch.nn.ModuleDict(last)])
    randomise(own)

    def drafter(known: list[int], states: Any) -> Callable[[list[int]], Any]:
        context = first["main_norm"](first["main_proj"](states.mean(3).flatten(2)))
        length = context.shape[1]

        def with_context(_: Any, given: Any) -> Any:
            return torch.cat([context, given[0][:, length:]], 1)

        hooks = [layer.self_attn.kv_proj.register_forward_pre_hook(with_context) for layer in body.layers]
        rows = torch.cat([context, model.model.embed_tokens(block_of(known))], 1)
        mask = seen_by_block(length, config.sliding_window).expand(rows.shape[1], -1)
        streams = through_layers(body, rows[:, :, None].repeat(1, 1, config.hc_mult, 1), mask)[:, length:]
        for hook in hooks:
            hook.remove()
        logits = model.lm_head(body.norm(body.hc_head(streams)))[0]
        return lambda tokens: logits[len(tokens) - 1] + markov["markov_w2"](markov["markov_w1"].weight[tokens[-1]])

    tensors |= {f"mtp.{name}": tensor.bfloat16() for name, tensor in own.state_dict().items()}
    return tensors, drafts(model, ids, [model.model.layers[2], model.model.hc_head], drafter)


def v41_dspark(model: Any, ids: list[int], randomise: Randomise) -> tuple[Json, list[Json]]:
    dspark.quantize_cache = lambda values, **_: values
    config = model.config.text_config
    body = dspark.DeepseekV41DSparkBackbone(config, model.backend).eval()
    randomise(body)

    def drafter(known: list[int], states: Any) -> Callable[[list[int]], Any]:
        length, block = states.shape[1], block_of(known)
        mask = seen_by_block(length, config.sliding_window).expand(1, 1, block.shape[1], -1)
        placed = {"position_ids": torch.arange(mask.shape[-1])[None], "attention_mask": mask}
        final = body(model.model.embed_tokens(block), states.mean(3).flatten(2), **placed).normalized_hidden_states
        logits, markov = model.lm_head(final)[0], body.mtp[-1].markov_head
        return lambda tokens: logits[len(tokens) - 1] + markov(torch.tensor(tokens[-1]))[0]

    adapter = DeepseekV41DSparkStateDictAdapter(config, body.moe_config, model.backend, torch.float32)
    tensors = {name: tensor.bfloat16() for name, tensor in adapter.to_hf(body.state_dict()).items()}
    return tensors, drafts(
        model, ids, list(model.get_dspark_target_feature_modules(config.dspark_target_layer_ids)), drafter
    )
