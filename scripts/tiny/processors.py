"""Their tokenizers, which have a token for each byte, and their chat templates and image processors."""

from typing import Any

import tokenizers
import transformers

from tiny.configs import Json

TEMPLATE = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}<s>assistant\n"
PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
)
QWEN_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
GEMMA_TOKENS = {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
GEMMA_TOKENS |= {"boa_token": "<|audio>", "audio_token": "<|audio|>", "eoa_token": "<audio|>"}


def byte_tokenizer(template: str = TEMPLATE, **more: Any) -> Any:
    words = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({word: index for index, word in enumerate(words)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(more.pop("added", []))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template, **more
    )


def for_config(config: Json) -> list[Any]:
    """What is saved beside it."""
    if "image_token_id" not in config:
        return [byte_tokenizer()]
    template = TEMPLATE.replace("{{ m.content }}", PARTS)
    if config["model_type"] == "gemma4":
        template = template.replace("IMAGE", GEMMA_TOKENS["image_token"])
        tokenizer = byte_tokenizer(
            template, added=[*GEMMA_TOKENS.values()], extra_special_tokens=GEMMA_TOKENS, pad_token="<s>"
        )
        return [tokenizer, transformers.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70)]
    size = {"shortest_edge": 32 * 32, "longest_edge": 112 * 112}
    images = transformers.Qwen2VLImageProcessor(patch_size=4, size=size, image_mean=[0.4, 0.5, 0.6])
    return [byte_tokenizer(template.replace("IMAGE", "".join(QWEN_TOKENS[:3])), added=QWEN_TOKENS), images]


def whole(config: Json) -> Any:
    """What turns a conversation with images into a model's inputs."""
    tokenizer, images = for_config(config)
    parts = {"image_processor": images, "tokenizer": tokenizer, "chat_template": tokenizer.chat_template}
    if config["model_type"] != "gemma4":
        return transformers.Qwen3VLProcessor(**parts, video_processor=transformers.Qwen3VLVideoProcessor())
    audio = transformers.Gemma4AudioFeatureExtractor()
    return transformers.Gemma4Processor(
        **parts, feature_extractor=audio, video_processor=transformers.Gemma4VideoProcessor()
    )
