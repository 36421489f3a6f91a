//! Checkpoints, architectures and sharding. Nothing outside this crate knows a model's name.

mod adapter;
mod architecture;
mod checkpoint;
mod config;
mod decoder;
mod deepseek_v4;
mod embedding_and_head;
mod encoder;
mod experts;
mod families;
mod heads;
mod known_keys;
mod linear;
mod miniature;
mod mlp;
mod model_config;
mod pooling;
mod quantization;
mod ranges;
mod rope;
mod shard;
mod stage;
mod stamps;
mod trial;
mod vision;
mod weights;
mod workspace;

pub use adapter::{ADAPTER_FILES, Adapter};
pub use architecture::CachePrecision;
pub use checkpoint::{INDEX_FILE, WEIGHTS_FILE, shard_names};
pub use config::read_json;
pub use deepseek_v4::DraftBlock;
pub use families::{TIKTOKEN_FILE, built_in_chat_template, check_folder, tokenizer_files};
pub use model_config::{DRAFTER_ROWS, DrafterSource, ModelConfig, ModelOptions};
pub use pooling::{MODULES_FILE, Pooled, Pooler, Pooling, module_files};
pub use quantization::MODELOPT_FILE;
pub use shard::Shard;
pub use stamps::Stamps;
pub use trial::Trial;
pub use vision::{Features, ImageEncoder, ImageProcessor, PROCESSOR_FILES, Pixels, Vision};

/// Where a model's weights come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Weights {
    Checkpoint,
    /// For timing a large shape with no download. The output is noise.
    Random,
}
