//! Refuses a key of a checkpoint that is neither honoured nor known to be harmless, since it may change the result.

use anyhow::bail;
use serde_json::Value;

/// What every family reads.
const COMMON: &str = "model_type vocab_size hidden_size num_hidden_layers num_attention_heads num_key_value_heads \
    head_dim intermediate_size hidden_act rms_norm_eps max_position_embeddings original_max_position_embeddings \
    rope_theta rope_scaling rope_parameters rope_interleaved partial_rotary_factor tie_word_embeddings layer_types \
    attention_bias mlp_bias dual_chunk_attention_config quantization_config";
/// They are about training, tools, tokens or a way to compute the same thing.
const HARMLESS: &str = "architectures auto_map torch_dtype dtype use_cache initializer_range pretraining_tp \
    is_llama_config transformers.js_config attn_implementation use_flash_attn use_flash_attention gradient_checkpointing \
    output_attentions output_hidden_states output_router_logits return_dict torchscript use_bfloat16 tf_legacy_loss \
    chunk_size_feed_forward is_decoder id2label label2id num_labels problem_type finetuning_task task_specific_params \
    tokenizer_class name_or_path model_name max_length min_length max_new_tokens max_sequence_length model_max_length \
    seq_length do_sample temperature top_k top_p typical_p num_beams num_beam_groups early_stopping diversity_penalty \
    repetition_penalty length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size num_return_sequences \
    output_scores return_dict_in_generate remove_invalid_values cache_implementation neftune_noise_alpha ep_size \
    num_nextn_predict_layers kv_cache_dtype kv_cache_quant_algo kv_cache_scheme sentence_transformers \
    sbert_ce_default_activation_function is_matryoshka matryoshka_dimensions aux_loss_alpha ignore_index";
/// They are about media other than text.
const MEDIA: &str = "vision_config audio_config vision_soft_tokens_per_image use_unified_vision_chunk video_placeholder \
    language_model_only projection_hidden_size projection_layer_norm_eps";
const HARMLESS_STARTS: [&str; 4] = ["_", "unsloth", "mtp_", "dspark_"];
const HARMLESS_ENDS: [&str; 7] =
    ["_token_id", "_token_index", "_version", "dropout", "dropout_prob", "_loss_coef", "_loss_alpha"];
/// Each is harmless with this value alone.
const NEUTRAL: [(&str, &str); 10] = [
    ("is_causal", "true"),
    ("is_encoder_decoder", "false"),
    ("add_cross_attention", "false"),
    ("tie_encoder_decoder", "false"),
    ("pruned_heads", "{}"),
    ("use_mrope", "false"),
    ("use_sliding_window", "false"),
    ("use_bidirectional_attention", "false"),
    ("shared_expert_intermediate_size", "0"),
    ("topk_method", "\"noaux_tc\""),
];

/// `own` are those that its family reads, with spaces between.
pub fn check_model(config: &Value, own: &str) -> anyhow::Result<()> {
    refuse_others(config, "", |key, value| {
        [own, COMMON, HARMLESS, MEDIA].iter().any(|keys| lists(keys, key))
            || HARMLESS_STARTS.iter().any(|start| key.starts_with(start))
            || HARMLESS_ENDS.iter().any(|end| key.ends_with(end))
            || NEUTRAL.contains(&(key, &value.to_string()))
    })
}

pub fn check_table(table: &Value, name: &str, known: &str) -> anyhow::Result<()> {
    refuse_others(table, &format!("{name}."), |key, _| lists(known, key))
}

pub fn lists(keys: &str, key: &str) -> bool {
    keys.split_whitespace().any(|known| known == key)
}

fn refuse_others(table: &Value, prefix: &str, is_known: impl Fn(&str, &Value) -> bool) -> anyhow::Result<()> {
    let others =
        table.as_object().into_iter().flatten().filter(|(key, value)| !value.is_null() && !is_known(key, value));
    let short = |value: &Value| Some(value.to_string()).filter(|text| text.len() < 40).unwrap_or_else(|| "…".into());
    match &Vec::from_iter(others.map(|(key, value)| format!("{prefix}{} = {}", key.escape_debug(), short(value))))[..] {
        [] => Ok(()),
        all => bail!(
            "it has {}, which may change the result and is not supported; take out any that you know does not",
            all.join(", ")
        ),
    }
}
