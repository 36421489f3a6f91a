"""Pictures that any language can draw."""

import base64
import io
from statistics import mean
from typing import Any

from PIL import Image

from harness.cluster import Cluster, Json


def draw(width: int, height: int) -> Any:
    """It has smooth parts and sharp edges."""
    points = ((x, y, channel) for y in range(height) for x in range(width) for channel in range(3))
    pixels = bytes((x * (2 + channel) + y * (5 - 2 * channel) + x * y // 16 + width) % 256 for x, y, channel in points)
    return Image.frombytes("RGB", (width, height), pixels)


def as_file(picture: Any, kind: str = "PNG", **options: Any) -> bytes:
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def as_url(file: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def about(parts: list[Any], max_tokens: int = 6) -> Json:
    """A chat request. Each part is a text, the size of a picture, or a file."""

    def part(given: Any) -> Json:
        if isinstance(given, str):
            return {"type": "text", "text": given}
        file = given if isinstance(given, bytes) else as_file(draw(*given))
        return {"type": "image_url", "image_url": {"url": as_url(file)}}

    return {"messages": [{"role": "user", "content": list(map(part, parts))}], "max_tokens": max_tokens, "seed": 1}


def next_token_error(cluster: Cluster, expected: Json) -> float:
    """The mean distance from transformers' log-probabilities, over the likeliest tokens."""
    reply = cluster.post({**about(expected["parts"], 1), "logprobs": True, "top_logprobs": 20})
    got = [it["logprob"] for it in reply.json["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]
    return float(mean(abs(own - it) for own, it in zip(got, sorted(expected["next"], reverse=True), strict=False)))
