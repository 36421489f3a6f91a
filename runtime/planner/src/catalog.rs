//! What a plan tells every router of its models.

use bulkhead_config::{HostCache, Model, digest_of};
use bulkhead_core::Split;
use bulkhead_gateway::ModelCard;
use bulkhead_models::{Pooling, Vision};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::plan::Plan;
use crate::planned_model::{ModelShape, PlannedModel};

#[derive(Serialize, Deserialize)]
pub struct CatalogFile {
    pub digest: u64,
    pub models: Vec<(ModelCard, Model, ModelShape)>,
    pub server_info: Value,
    /// Their private addresses.
    pub routers: Vec<String>,
}

impl Plan {
    pub fn catalog(&self) -> CatalogFile {
        let entry = |model: &PlannedModel| (self.card(model), model.settings.clone(), model.shape.clone());
        let mut catalog = CatalogFile {
            digest: 0,
            models: self.models.iter().map(entry).collect(),
            server_info: self.server_info(),
            routers: self
                .agents
                .iter()
                .filter(|agent| agent.node.router)
                .map(|agent| agent.address_of("api"))
                .collect(),
        };
        catalog.digest = digest_of(&catalog);
        catalog
    }

    fn card(&self, model: &PlannedModel) -> ModelCard {
        let PlannedModel { key, id, ref settings, is_default, is_wanted, ref shape, .. } = *model;
        let (max_context, limiting_key) = model.longest_request();
        let checkpoint = shape.config();
        ModelCard {
            key,
            id,
            name: model.name().into(),
            version: model.version(),
            aliases: settings.aliases.clone(),
            is_default,
            canary: settings.canary_of.clone().zip(settings.canary_share),
            is_wanted,
            is_closed: !is_wanted && self.groups_of(model).all(|group| group.is_draining),
            adapters: model.adapters.iter().map(|adapter| (adapter.settings.name.clone(), adapter.id)).collect(),
            max_context,
            limiting_key: limiting_key.into(),
            page_tokens: shape.layout(bulkhead_core::Parallelism::ALONE).page_tokens,
            keeps_prefixes: self.groups_of(model).any(|group| group.config.prefix_cache),
            // Under SGLang's names, as is the next.
            info: json!({
                "model_path": settings.update.as_ref().map_or(&settings.path, |update| &update.path),
                "tokenizer_path": settings.path,
                "weight_version": model.version(),
                "is_generation": matches!(Pooling::of(checkpoint), Ok(None)),
                "has_image_understanding": Vision::of(checkpoint).is_ok(),
                "has_audio_understanding": false,
                "model_type": checkpoint["model_type"],
                "architectures": checkpoint["architectures"],
            }),
        }
    }

    /// SGLang has one model and one group, so this tells of the first.
    fn server_info(&self) -> Value {
        let (config, model) = (&self.config, self.default_model());
        let mut info = json!({
            "version": self.agents.last().map(|agent| &agent.release),
            "model_path": model.settings.path,
            "tokenizer_path": model.settings.path,
            "served_model_name": model.name(),
            "context_length": model.context(),
            "max_req_input_len": model.longest_request().0 - 1,
            "max_queued_requests": config.admission.max_queued_requests,
            "watchdog_timeout": config.supervision.watchdog.as_secs_f64(),
        });
        let Some(first) = self.groups_of(model).next() else { return info };
        let (group, parallelism) = (&first.config, first.parallelism);
        let layout = model.shape.layout(parallelism);
        for (name, value) in [
            ("device", json!(first.device())),
            ("page_size", json!(layout.page_tokens)),
            ("tp_size", json!(group.tp)),
            ("pp_size", json!(group.pp)),
            ("ep_size", json!(if parallelism.split == Split::Tensors { 1 } else { group.tp })),
            ("dp_size", json!(parallelism.pools())),
            ("enable_dp_attention", json!(parallelism.split == Split::Requests)),
            ("max_total_num_tokens", json!(layout.longest(first.pages))),
            ("max_running_requests", json!(group.max_running_requests)),
            ("chunked_prefill_size", json!(group.chunk_tokens(&model.shape, parallelism))),
            ("disable_radix_cache", json!(!group.keeps_prefixes(&model.shape))),
            ("enable_hierarchical_cache", json!(group.host_cache != HostCache::None)),
        ] {
            info[name] = value;
        }
        info
    }
}
