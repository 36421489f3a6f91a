"""A tiny Llama whose weights are worked out so that it gives scripted answers.

Its layers add nothing, so each token depends only on the one before. An answer is a chain of tokens of its own, and
the chat template ends the prompt with the token that starts the right chain.
"""

import array
import json
import random
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness.cluster import TINY

WIDTH = 128
HEAD = 32
END = 1
PIECE_LETTERS = 7
# In Qwen's manner. A user picks an answer by naming it in brackets, and "done" follows a tool's result.
TEMPLATE = """
{%- for tool in tools or [] %}<tool>{{ tool | tojson }}</tool>{% endfor %}
{%- set state = namespace(answer="hello") %}
{%- for message in messages %}
    {{- "<" + message.role + ">" }}
    {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
    {{- message.content or "" }}
    {%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
    {{- eos_token }}
    {%- if message.role == "tool" %}{% set state.answer = "done" %}{% endif %}
    {%- for name in NAMES if message.role == "user" and "[" + name + "]" in message.content %}
        {%- set state.answer = name %}
    {%- endfor %}
{%- endfor %}
{%- if add_generation_prompt %}<assistant><|{{ state.answer }}|>{% endif %}
"""


def in_byte_level(text: str) -> str:
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return "".join(chr(byte if byte in printable else 256 + others.index(byte)) for byte in text.encode())


def cut(answer: str, special: Sequence[str], vocabulary: dict[str, int]) -> list[int]:
    """Into tokens that nothing else uses, which it adds. A special token stays whole, and must come only once."""
    chain = []
    for part in filter(None, re.split(f"({'|'.join(map(re.escape, special))})", answer) if special else [answer]):
        if part in special:
            chain.append(vocabulary[part])
            continue
        pieces = [part[start : start + PIECE_LETTERS] for start in range(0, len(part), PIECE_LETTERS)]
        index = 0
        while index < len(pieces):
            if in_byte_level(pieces[index]) in vocabulary or pieces[index] in pieces[:index]:
                if len(pieces) == 1:
                    raise ValueError(f"{part!r} is in two answers")
                index = min(index, len(pieces) - 2)
                pieces[index : index + 2] = ["".join(pieces[index : index + 2])]
            else:
                index += 1
        chain += [vocabulary.setdefault(in_byte_level(piece), len(vocabulary)) for piece in pieces]
    return chain


def write_safetensors(path: Path, tensors: Mapping[str, tuple[list[int], list[float]]]) -> None:
    header = {}
    data = b""
    for name, (shape, values) in tensors.items():
        own = array.array("f", values).tobytes()
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + len(own)]}
        data += own
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_weights(path: Path, size: int, following: Mapping[int, int]) -> None:
    rng = random.Random(1)
    codes = [[rng.choice((-1.0, 1.0)) for _ in range(WIDTH)] for _ in range(size)]
    head = [[0.0] * WIDTH for _ in range(size)]
    for token, successor in following.items():
        head[successor] = [sum(pair) for pair in zip(head[successor], codes[token], strict=True)]
    layer = {f"self_attn.{name}_proj": [HEAD, WIDTH] for name in "qkv"}
    layer |= {"mlp.gate_proj": [HEAD, WIDTH], "mlp.up_proj": [HEAD, WIDTH]}
    layer |= {"self_attn.o_proj": [WIDTH, HEAD], "mlp.down_proj": [WIDTH, HEAD]}
    tensors = {f"model.layers.0.{name}.weight": (shape, [0.0] * HEAD * WIDTH) for name, shape in layer.items()}
    for norm in ("layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"):
        tensors[f"model.{norm}.weight"] = ([WIDTH], [1.0] * WIDTH)
    for name, rows in (("model.embed_tokens", codes), ("lm_head", head)):
        tensors[f"{name}.weight"] = ([size, WIDTH], [value for row in rows for value in row])
    write_safetensors(path, tensors)


def build(folder: Path, answers: Mapping[str, str], special: Sequence[str] = ()) -> Path:
    """`answers` has at least "hello". `special` are the tags in them that the tokenizer counts as special tokens."""
    tokenizer = json.loads(Path(TINY, "tokenizer.json").read_text())
    vocabulary: dict[str, int] = tokenizer["model"]["vocab"]
    for tag in [*(f"<|{name}|>" for name in answers), *special]:
        added = {"id": vocabulary.setdefault(tag, len(vocabulary)), "content": tag}
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | added)
    following: dict[int, int] = {}
    for name, answer in answers.items():
        chain = [vocabulary[f"<|{name}|>"], *cut(answer, special, vocabulary)]
        following |= dict(zip(chain, [*chain[1:], END], strict=True))
    size = len(vocabulary) + -len(vocabulary) % 32
    config = json.loads(Path(TINY, "config.json").read_text()) | {
        "vocab_size": size,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "intermediate_size": HEAD,
        "max_position_embeddings": 1 << 17,
    }
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": False}))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("NAMES", json.dumps(list(answers))))
    shutil.copy(Path(TINY, "tokenizer_config.json"), folder)
    write_weights(folder / "model.safetensors", size, following)
    return folder


def call(name: str, /, **arguments: object) -> str:
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"
