"""transformers has no DeepSeek-V4.1, so its answers come from NVIDIA's port of DeepSeek's code, in NeMo AutoModel."""

import copy
from typing import Any

from nemo_automodel.components.models.common import BackendConfig
from nemo_automodel.components.models.deepseek_v41 import attention
from nemo_automodel.components.models.deepseek_v41.config import DeepseekV41Config
from nemo_automodel.components.models.deepseek_v41.model import DeepseekV41ForCausalLM

from tiny.configs import Json
from tiny.processors import byte_tokenizer


def build(config: Json, dtype: str) -> Any:
    # DeepSeek's code quantizes its KV, which is a hint here as it is for any model.
    attention.quantize_cache = lambda values, **_: values
    own: Json = copy.deepcopy(config) | {"dtype": dtype}
    own["text_config"]["dtype"] = dtype
    backend = BackendConfig(attn="eager", linear="torch", rms_norm="torch_fp32", experts="torch", dispatcher="torch")
    return DeepseekV41ForCausalLM(DeepseekV41Config(**own), backend=backend, tokenizer=byte_tokenizer()).eval()


def load(config: Json, dtype: str, published: Json) -> Any:
    model = build(config, dtype)
    model.load_state_dict(model.state_dict_adapter.from_hf({name: it.float() for name, it in published.items()}))
    return model


def tensors(model: Any) -> Json:
    """By their published names."""
    named: Json = model.state_dict_adapter.to_hf(model.state_dict())
    return {name: tensor.bfloat16().contiguous() for name, tensor in named.items()}
