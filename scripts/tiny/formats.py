"""Quantizers. Each takes a matrix, and gives the tensors that stand for it and the weights that those mean.

Scales differ enough that a wrong one shows. A scale of a block or a group is applied in bf16, as the formats' own
libraries do for a bf16 model.
"""

from collections.abc import Callable
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

Json = dict[str, Any]
Quantizer = Callable[[Any], tuple[Json, Any]]

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP8 = torch.float8_e4m3fn


def block_scales(weights: Any, block: tuple[int, int], largest: float, by_powers_of_two: bool) -> Any:
    scales = torch.nn.functional.max_pool2d(weights.float().abs()[None], block, ceil_mode=True)[0] / largest
    return (scales.log2().ceil().exp2() if by_powers_of_two else scales) * 2 ** torch.randint(0, 2, scales.shape)


def spread(scales: Any, block: tuple[int, int], like: Any) -> Any:
    return scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: len(like), : like.shape[1]]


def fp4_codes(values: Any) -> tuple[Any, Any]:
    nearest = (values.abs()[..., None] - E2M1).abs().argmin(-1)
    codes = (nearest + 8 * (values < 0)).to(torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4, E2M1[nearest] * values.sign()


def fp8_by_block(block: tuple[int, int], by_powers_of_two: bool = False) -> Quantizer:
    def quantize(weights: Any) -> tuple[Json, Any]:
        scales = block_scales(weights, block, 448, by_powers_of_two)
        codes = (weights / spread(scales, block, weights)).to(FP8)
        meant = codes.float() * spread(scales, block, weights)
        return {"weight": codes, "weight_scale_inv": scales}, meant.bfloat16()

    return quantize


def mxfp4(weights: Any) -> tuple[Json, Any]:
    scales = block_scales(weights, (1, 32), 6, True)
    codes, values = fp4_codes(weights / spread(scales, (1, 32), weights))
    return {"weight": codes, "scale": scales.to(torch.float8_e8m0fnu)}, values * spread(scales, (1, 32), weights)


def modelopt_fp8(weights: Any) -> tuple[Json, Any]:
    scale = weights.float().abs().max() / 448 * (1 + torch.rand(()))
    codes = (weights / scale).to(FP8)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.rand(())}, codes.float() * scale


def modelopt_nvfp4(weights: Any) -> tuple[Json, Any]:
    whole = weights.float().abs().max() / (6 * 224) * (1 + torch.rand(()))
    scales = (block_scales(weights, (1, 16), 6, False) / whole).to(FP8)
    each = spread(scales, (1, 16), weights) * whole
    codes, values = fp4_codes(weights / each)
    stored = {"weight": codes, "weight_scale": scales, "weight_scale_2": whole, "input_scale": torch.rand(())}
    return stored, values * each


def words(fields: Any, bits: int, order: list[int] | None = None) -> Any:
    """Packs along the last dimension, with the first field in the lowest bits."""
    each = fields.long().unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (each << bits * torch.arange(32 // bits)).sum(-1).int()


def integers(weights: Any, bits: int, group: int) -> tuple[Any, Any, Any, Any]:
    """Codes, zero points, scales and what they mean."""
    scales = block_scales(weights, (1, group), 2 ** (bits - 1), False).half()
    zeros = 2 ** (bits - 1) + torch.randint(-2, 3, scales.shape)
    step, zero = spread(scales, (1, group), weights), spread(zeros, (1, group), weights)
    codes = (weights / step + zero).round().clamp(0, 2**bits - 1)
    return codes, zeros, scales, ((codes - zero) * step).bfloat16()


def awq(weights: Any) -> tuple[Json, Any]:
    codes, zeros, scales, meant = integers(weights, 4, 32)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order), "scales": scales.T}, meant


def gptq(bits: int, group: int, zero_offset: int) -> Quantizer:
    def quantize(weights: Any) -> tuple[Json, Any]:
        codes, zeros, scales, meant = integers(weights, bits, group)
        stored = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - zero_offset, bits), "scales": scales.T}
        return stored | {"g_idx": torch.arange(weights.shape[1]).int() // group}, meant

    return quantize


def compressed(format_name: str, arguments: Json) -> Quantizer:
    """By compressed-tensors' own code, both ways."""

    def quantize(weights: Any) -> tuple[Json, Any]:
        args = QuantizationArgs(**arguments)
        scheme = QuantizationScheme(targets=["Linear"], weights=args)
        whole = (1, 1, -1) if args.strategy == "tensor" else (len(weights), -1, args.group_size or weights.shape[1])
        least, most = weights.float().reshape(whole).aminmax(dim=-1)
        state = {"weight": weights.float()}
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(least.min(), most.max())
        scales, zeros = calculate_qparams(least, most, args, state.get("weight_global_scale"))
        state["weight_scale"] = scales.flatten() if args.strategy == "tensor" else scales
        state |= {} if args.symmetric else {"weight_zero_point": zeros}
        compressor = BaseCompressor.get_value_from_registry(format_name)
        stored = compressor.compress(state, scheme)
        meant = compressor.decompress(dict(stored), scheme)["weight"]
        if args.strategy == "tensor_group":
            # It rounds the product of the two scales, which Bulkhead applies one after the other.
            values = unpack_fp4_from_uint8(stored["weight_packed"], *weights.shape, dtype=torch.float32)
            exact = values * spread(stored["weight_scale"], (1, 16), weights) / stored["weight_global_scale"]
            assert torch.allclose(exact, meant.float(), rtol=2**-6)
            meant = exact
        return stored, meant.bfloat16() if args.strategy == "group" else meant

    return quantize
