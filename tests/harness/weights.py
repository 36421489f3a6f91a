"""Other weights for a tiny model, and adapters for any Llama, written with no library."""

import array
import json
import random
import shutil
from pathlib import Path

from harness.cluster import TINY

ATTENTION = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj")
ALL_LINEAR = (*ATTENTION, "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")

Matrix = list[list[float]]
# By module: A and B.
Factors = dict[str, tuple[Matrix, Matrix]]


def as_bf16(values: list[float]) -> bytes:
    words = array.array("I", array.array("f", values).tobytes())
    return array.array("H", ((word + 0x8000) >> 16 for word in words)).tobytes()


def from_bf16(data: bytes) -> list[float]:
    return list(array.array("f", array.array("I", (half << 16 for half in array.array("H", data))).tobytes()))


def copy_of(model: str, folder: Path) -> dict[str, tuple[Path, int, int]]:
    """It returns each tensor's file, offset and length."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    places = {}
    for path in folder.glob("*.safetensors"):
        data = path.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        for name, about in json.loads(data[8:start]).items():
            if "data_offsets" in about:
                first, end = about["data_offsets"]
                places[name] = (path, start + first, end - first)
    return places


def overwrite(path: Path, offset: int, data: bytes) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def retrained(folder: Path, seed: int) -> str:
    """Only the middle of each matrix differs, which a digest of the tensors' ends does not see."""
    rng = random.Random(seed)
    for name, (path, offset, length) in sorted(copy_of(TINY, folder).items()):
        if name.endswith("down_proj.weight"):
            overwrite(path, offset + length // 8 * 3, as_bf16([rng.gauss(0, 0.2) for _ in range(length // 8)]))
    return str(folder)


def adapter(
    folder: Path, seed: int, rank: int = 4, modules: tuple[str, ...] = ALL_LINEAR, model: str = TINY
) -> Factors:
    """As PEFT saves one. Its scale is 2."""
    rng, config = random.Random(seed), json.loads(Path(model, "config.json").read_text())
    hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    queries, keys = (config.get("head_dim", hidden // heads) * it for it in (heads, config["num_key_value_heads"]))
    shapes = [
        (hidden, queries),
        (hidden, keys),
        (hidden, keys),
        (queries, hidden),
        *[(hidden, inner)] * 2,
        (inner, hidden),
    ]

    def matrix(rows: int, columns: int) -> Matrix:
        return [from_bf16(as_bf16([rng.gauss(0, 0.05) for _ in range(columns)])) for _ in range(rows)]

    factors = {
        f"model.layers.{layer}.{module}": (matrix(rank, inputs), matrix(outputs, rank))
        for layer in range(config["num_hidden_layers"])
        for module, (inputs, outputs) in zip(ALL_LINEAR, shapes, strict=True)
        if module in modules
    }
    header, body = {}, bytearray()
    for module, pair in factors.items():
        for half, rows in zip("AB", pair, strict=True):
            data = array.array("f", [value for row in rows for value in row]).tobytes()
            about = {
                "dtype": "F32",
                "shape": [len(rows), len(rows[0])],
                "data_offsets": [len(body), len(body) + len(data)],
            }
            header[f"base_model.model.{module}.lora_{half}.weight"] = about
            body += data
    text = json.dumps(header).encode()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + body)
    targets = [module.split(".")[1] for module in modules]
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return factors


def merged(folder: Path, factors: Factors) -> str:
    """The tiny model, with an adapter added to its weights."""
    places = copy_of(TINY, folder)
    for module, (down, up) in factors.items():
        path, offset, length = places[f"{module}.weight"]
        columns = list(zip(*down, strict=True))
        change = (2 * sum(map(float.__mul__, row, column)) for row in up for column in columns)
        weights = from_bf16(path.read_bytes()[offset : offset + length])
        overwrite(path, offset, as_bf16([weight + more for weight, more in zip(weights, change, strict=True)]))
    return str(folder)
