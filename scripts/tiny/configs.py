"""Each one's config.json, with the keys of the real ones, and sizes at which each feature shows."""

from typing import Any

Json = dict[str, Any]

COMMON: Json = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 4096,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
SMALL = COMMON | {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 32}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500000.0, "factor": 8.0, "original_max_position_embeddings": 256}
YARN: Json = {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 256}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"

V4 = COMMON | {"num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4], "num_hash_layers": 1}
V4 |= {"num_key_value_heads": 1, "head_dim": 128, "qk_rope_head_dim": 32, "sliding_window": 32, "rope_scaling": YARN}
V4 |= {"q_lora_rank": 128, "o_groups": 4, "o_lora_rank": 128, "index_n_heads": 16, "index_head_dim": 32}
V4 |= {"index_topk": 32, "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
V4 |= {"intermediate_size": 128, "swiglu_limit": 2.0, "num_nextn_predict_layers": 0, "expert_dtype": "fp4"}

V41: Json = {
    key: value for key, value in V4.items() if key not in ("num_hash_layers", "intermediate_size", "expert_dtype")
}
V41 |= {"hidden_size": 64, "head_dim": 64, "q_lora_rank": 32, "o_lora_rank": 32, "num_attention_heads": 4}
V41 |= {"n_routed_experts": 4, "moe_intermediate_size": 32, "num_hidden_layers": 6, "rms_norm_eps": 1e-20}
V41 |= {"compress_ratios": [0, 2, 2, 1, 1, 1, 0, 0], "kv_source_layer_ids": [1, 3], "index_source_layer_ids": [1, 3, 4]}
V41 |= {"candidate_source_layer_id": 3, "candidate_topk_blocks": 9, "candidate_block_size": 8, "hc_mult": 4}
V41 |= {"engram_layer_ids": [1, 4], "engram_num_embeddings": [660, 864], "engram_max_ngram_size": 4}
V41 |= {"engram_vocab_size": 100, "engram_n_heads": 2, "engram_head_dim": 64, "engram_pad_token_id": 40}
V41 |= {"engram_compressed_vocab_size": 229, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "routed_scaling_factor": 1.5}
V41 |= {"rope_theta": 10000, "compress_rope_theta": 160000, "model_type": "deepseek_v41_text", "dspark_block_size": 4}
V41 |= {"dspark_noise_token_id": 300, "dspark_markov_rank": 32, "dspark_target_layer_ids": [1, 5]}
V41 |= {"num_nextn_predict_layers": 2, "dspark_n_routed_experts": 2, "dspark_num_experts_per_tok": 2}
V41["rope_scaling"] = {"rope_type": "yarn", "beta_fast": 32, "beta_slow": 1} | {
    key: YARN[key] for key in list(YARN)[1:]
}

GROUPS: Json = {"n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2, "n_shared_experts": 1}
GROUPS |= {"routed_scaling_factor": 2.5, "norm_topk_prob": True, "moe_intermediate_size": 32}
LATENT = {key: value for key, value in SMALL.items() if key != "head_dim"} | GROUPS
LATENT |= {"num_key_value_heads": 4, "q_lora_rank": 96, "kv_lora_rank": 64, "qk_nope_head_dim": 64, "v_head_dim": 32}
LATENT |= {"qk_rope_head_dim": 32, "first_k_dense_replace": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
LATENT |= {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, "rope_theta": 10000, "moe_layer_freq": 1}
INDEXER = {"index_n_heads": 16, "index_head_dim": 64, "index_topk": 96}
GLM = LATENT | INDEXER | {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "full", "shared"]}
GLM |= {"rope_interleave": True, "indexer_rope_interleave": True, "rms_norm_eps": 1e-5, "n_group": 1, "topk_group": 1}
GLM |= {"rope_scaling": None, "n_routed_experts": 4, "num_experts_per_tok": 2, "num_nextn_predict_layers": 1}

MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
QWEN3_5 = SMALL | {"num_hidden_layers": 3, "layer_types": [LINEAR, FULL, LINEAR], "head_dim": 64}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_conv_kernel_dim": 4}
QWEN3_5 |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "attn_output_gate": True}
QWEN3_5 |= {"rope_parameters": MROPE | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.25}}
QWEN3_VL = SMALL | {"num_hidden_layers": 3, "rope_scaling": MROPE | {"mrope_section": [6, 5, 5]}}
# Like the real ones', these heads and MLPs fill no tile.
QWEN_VISION: Json = {"depth": 2, "hidden_size": 32, "num_heads": 2, "intermediate_size": 40, "out_hidden_size": 64}
QWEN_VISION |= {"patch_size": 4, "spatial_merge_size": 2, "temporal_patch_size": 2, "num_position_embeddings": 49}
QWEN_VISION |= {"hidden_act": "gelu_pytorch_tanh", "in_channels": 3, "deepstack_visual_indexes": []}
QWEN_TOKENS = {"vision_start_token_id": 258, "image_token_id": 259, "vision_end_token_id": 260, "video_token_id": 261}

GEMMA4 = SMALL | {"num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL], "sliding_window": 56}
GEMMA4 |= {"global_head_dim": 64, "num_global_key_value_heads": 1, "attention_k_eq_v": True, "pad_token_id": 0}
GEMMA4 |= {"final_logit_softcapping": 3.0, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 320}
GEMMA4 |= {"use_bidirectional_attention": "vision", "hidden_activation": "gelu_pytorch_tanh"}
GEMMA4["rope_parameters"] = {
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}
GEMMA_VISION: Json = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 40,
    "head_dim": 24,
    "patch_size": 4,
}
GEMMA_VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 210}
GEMMA_VISION |= {"pooling_kernel_size": 3, "standardize": True, "use_clipped_linears": False}
GEMMA_VISION |= {"rope_parameters": {"rope_theta": 100.0, "rope_type": "default"}}
GEMMA_TOKENS = {"boi_token_id": 258, "image_token_id": 259, "eoi_token_id": 260, "tie_word_embeddings": True}

GPT_OSS = SMALL | {"intermediate_size": 64, "num_local_experts": 6, "num_experts_per_tok": 3, "swiglu_limit": 1.5}
GPT_OSS |= {"layer_types": [SLIDING, FULL], "sliding_window": 40, "attention_bias": True, "rope_theta": 150000}
UNTRUNCATED_YARN = {"rope_type": "yarn", "factor": 16.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
GPT_OSS |= {"rope_scaling": UNTRUNCATED_YARN | {"original_max_position_embeddings": 256}}

MIXTRAL = SMALL | {"intermediate_size": 32, "num_local_experts": 6, "num_experts_per_tok": 2}
NEMOTRON = SMALL | GROUPS | {"hybrid_override_pattern": "ME*-M", "num_hidden_layers": 5, "moe_latent_size": 32}
NEMOTRON |= {"mamba_num_heads": 6, "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 32, "conv_kernel": 4}
NEMOTRON |= {"moe_shared_expert_intermediate_size": 64, "time_step_limit": [0.0, float("inf")], "chunk_size": 64}


def nested(model_type: str, text: Json, vision: Json, outer: Json) -> Json:
    text = text | {"model_type": f"{model_type}_text"}
    return {"model_type": model_type, "text_config": text, "vision_config": vision} | outer


def qwen(model_type: str, text: Json, deepstack: list[int]) -> Json:
    vision = QWEN_VISION | {"deepstack_visual_indexes": deepstack}
    return nested(model_type, text, vision, QWEN_TOKENS | {"tie_word_embeddings": False})


FEW_EXPERTS = EXPERTS | {"num_experts": 6, "moe_intermediate_size": 32}
LLAMA = SMALL | {"model_type": "llama", "intermediate_size": 128, "num_hidden_layers": 1}
# `model_type` is the name, unless it says otherwise.
CONFIGS: dict[str, Json] = {
    "llama": COMMON | {"head_dim": 32, "rope_parameters": LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "qwen2": COMMON | {"num_key_value_heads": 2, "hidden_size": 256, "tie_word_embeddings": True},
    "qwen3": COMMON | {"head_dim": 64},
    "qwen3_moe": COMMON | {"head_dim": 32} | EXPERTS,
    "qwen3_fp8": COMMON | {"model_type": "qwen3", "head_dim": 32, "num_hidden_layers": 2},
    "deepseek_v4": V4,
    "deepseek_v41": {"text_config": V41, "vision_config": {"num_hidden_layers": 0}},
    "mistral": SMALL | {"sliding_window": 50},
    "mixtral": MIXTRAL,
    "minimax_m2": MIXTRAL | {"rotary_dim": 16, "use_qk_norm": True, "qk_norm_type": "per_layer", "rope_theta": 5e6},
    "qwen3_5": qwen("qwen3_5", QWEN3_5, []),
    "qwen3_5_moe": qwen("qwen3_5_moe", QWEN3_5 | FEW_EXPERTS | {"shared_expert_intermediate_size": 32}, []),
    "qwen3_vl": qwen("qwen3_vl", QWEN3_VL, [0]),
    "qwen3_vl_moe": qwen("qwen3_vl_moe", QWEN3_VL | FEW_EXPERTS | {"num_hidden_layers": 2}, [0, 1]),
    "gpt_oss": GPT_OSS,
    "gpt_oss_bf16": GPT_OSS | {"model_type": "gpt_oss", "intermediate_size": 32},
    "gemma4": nested("gemma4", GEMMA4 | GEMMA4_EXPERTS, GEMMA_VISION, GEMMA_TOKENS),
    "gemma4_nvfp4": nested("gemma4", GEMMA4, GEMMA_VISION, GEMMA_TOKENS),
    "deepseek_v3": LATENT,
    "kimi_k25": LATENT | {"model_type": "deepseek_v3", "n_group": 1, "topk_group": 1, "moe_intermediate_size": 64},
    "deepseek_v32": LATENT | INDEXER,
    "glm_moe_dsa": GLM,
    "nemotron_h": NEMOTRON,
    "awq": LLAMA,
    "gptq": LLAMA,
    "gptq_8_bits": LLAMA,
    "compressed_tensors": LLAMA | {"num_hidden_layers": 2},
}

OWN_RAMP = {"beta_fast": 16, "beta_slow": 2, "truncate": False, "mscale": 1.0, "mscale_all_dim": 0.5}
# Another config.json for one of those checkpoints, with RoPE in its older spelling.
VARIANTS: dict[str, tuple[str, Json]] = {
    "mistral": ("llama", {"model_type": "mistral", "rope_theta": 1e6, "sliding_window": 1024}),
    "some_windows": ("qwen2", {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 1}),
    "yarn": ("qwen3", {"rope_theta": 1e6, "rope_scaling": YARN}),
    "yarn_with_its_own_ramp": ("qwen2", {"rope_scaling": {**YARN, **OWN_RAMP}}),
    "unnormalised_experts": ("qwen3_moe", {"norm_topk_prob": False, "num_experts_per_tok": 3}),
    "long": ("deepseek_v4", {"max_position_embeddings": 8192}),
}
VARIANTS["some_windows"][1]["layer_types"] = [FULL, SLIDING, SLIDING]
