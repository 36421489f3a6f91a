//! LoRA adapters. A node checks PEFT's files once, and leaves its ranks one file in a form of our own.

mod in_use;
mod peft;

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use bulkhead_ops::{COLUMN_UNIT, LowRank, LowRankPanel};
pub use in_use::AdaptersInUse;
pub use peft::ADAPTER_FILES;
use safetensors::tensor::{Dtype, SafeTensors, TensorView};

use crate::linear::Linear;

/// By module.
pub struct Adapter(BTreeMap<String, Factors>);

/// Weights are the bits of bf16.
struct Factors {
    /// It is even.
    rank: usize,
    scale: f32,
    /// A row of inputs for each hidden value.
    down: Vec<u16>,
    /// A row of hidden values for each output.
    up: Vec<u16>,
}

/// What a rank's product is made of: these rows of a module, from this column on.
pub type ProductParts = Vec<(Linear, Range<usize>, usize)>;

impl Adapter {
    /// The same for the same weights.
    pub fn to_bytes(&self) -> anyhow::Result<Vec<u8>> {
        let mut tensors = Vec::new();
        for (module, Factors { rank, scale, down, up }) in &self.0 {
            for (part, dtype, shape, bytes) in [
                ("down", Dtype::BF16, vec![*rank, down.len() / rank], bytemuck::cast_slice(down)),
                ("up", Dtype::BF16, vec![up.len() / rank, *rank], bytemuck::cast_slice(up)),
                ("scale", Dtype::F32, Vec::new(), bytemuck::bytes_of(scale)),
            ] {
                tensors.push((format!("{module}.{part}"), TensorView::new(dtype, shape, bytes)?));
            }
        }
        Ok(safetensors::serialize(tensors, None)?)
    }

    fn from_bytes(bytes: &[u8]) -> io::Result<Self> {
        let file = SafeTensors::deserialize(bytes).map_err(io::Error::other)?;
        let factors = |module: &str| {
            let [down, up, scale] =
                ["down", "up", "scale"].map(|part| file.tensor(&format!("{module}.{part}")).map_err(io::Error::other));
            let (down, scale) = (down?, bytemuck::pod_read_unaligned(scale?.data()));
            let [down_bits, up] = [down.data(), up?.data()].map(bytemuck::pod_collect_to_vec);
            Ok((module.to_owned(), Factors { rank: down.shape()[0], scale, down: down_bits, up }))
        };
        file.names()
            .iter()
            .filter_map(|name| name.strip_suffix(".down"))
            .map(factors)
            .collect::<Result<_, _>>()
            .map(Self)
    }

    fn low_rank(&self, parts: &ProductParts) -> LowRank {
        let mut all = LowRank::default();
        let mut first_pairs = BTreeMap::new();
        for (linear, rows, first_column) in parts {
            let Some(Factors { rank, scale, down, up }) = self.0.get(&linear.module) else { continue };
            let first_pair = *first_pairs.entry(&linear.module).or_insert_with(|| {
                all.down.extend(down);
                all.scales.extend(std::iter::repeat_n(scale, *rank));
                (all.scales.len() - rank) / 2
            });
            for (first, column) in rows.clone().zip(*first_column..).step_by(COLUMN_UNIT) {
                all.panels.push(LowRankPanel { column, pairs: first_pair..first_pair + rank / 2 });
                for hidden in (0..*rank).step_by(2) {
                    let pair = |row| [0, 1].map(|half| if row < rows.end { up[row * rank + hidden + half] } else { 0 });
                    all.up.extend((first..first + COLUMN_UNIT).map(pair));
                }
            }
        }
        all
    }
}
