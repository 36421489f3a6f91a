//! The CUDA back end. It is built with no toolkit, and loads the driver, NVRTC, NCCL and cuBLASLt when it runs.
//!
//! Only `driver` touches those libraries, and the kernels are in `cu`. A model's operations (`backend`, `ops`) are
//! recorded as launches (`recorder`), which the `executor` puts on the card's `queue`, as graphs for small steps. Most
//! operations have `variants` that give the same bits, and `tuning` finds the fastest.

mod adapters;
mod backend;
mod draft_heads;
mod driver;
mod executor;
mod host_copier;
mod kernels;
mod libraries;
mod link;
mod ops;
mod pages;
mod preflight;
mod queue;
mod recorder;
mod side_by_side;
mod step;
mod tally;
mod tensor;
mod tuning;
mod variants;
mod weight_store;

pub use backend::{Cuda, MAX_HEAD_SIZE, MAX_RECURRENT_KEY_SIZE, Settings};
pub use driver::{
    Card, Device, NO_DRIVER, NcclId, Wait, card_count, driver_version, nccl_version, nvrtc_for, nvrtc_version,
};
pub use host_copier::HostCopier;
pub use kernels::{ADA, Kernels, Unit, replace_file};
pub use libraries::{prepare_environment, set_default};
pub use link::Link;
pub use ops::gather::Peers;
pub use pages::{DevicePages, TransferBuffer};
pub use preflight::{Preflight, preflight};
pub use tally::{StepCost, Tally};
pub use tensor::WIDTH_UNIT;
pub use tuning::{Ceilings, Dropped, Fault, Timing, Trial, Tuner, Tuning, TuningEvent, measure_ceilings, pages_needed};
pub use variants::{Case, Choices, Share, Variant};
pub use weight_store::{WeightLayout, WeightStore};

use bulkhead_ops::Encoding;

use crate::driver::cublaslt_version;
use crate::kernels::File;
use crate::variants::{AttentionBlock, StepSize, Tile};

type Result<T> = std::result::Result<T, bulkhead_ops::Halt>;

/// What must be equal for two cards to give the same bits. The compiler counts, for its maths library.
pub fn arithmetic(architecture: u32, (major, minor): (i32, i32)) -> String {
    let tiles: Vec<_> = (1..=32).map(|units| variants::tile_tokens(units * WIDTH_UNIT)).collect();
    let digest = xxhash_rust::xxh3::xxh3_64(format!("{} {tiles:?}", kernels::source_digest(architecture)).as_bytes());
    format!("cuda sm_{architecture} nvrtc {major}.{minor} {digest:016x}")
}

/// What must be equal for one card's tuning to hold for another. It loads the libraries.
pub fn tuning_identity(card: &Card) -> Result<String> {
    // It names the driver's own build, which the version of CUDA does not.
    let build = std::fs::read_to_string("/proc/driver/nvidia/version").unwrap_or_default();
    let Card { name, multiprocessors, .. } = card;
    let (major, minor) = driver_version()?;
    let parts = [
        format!("{name}, {multiprocessors} multiprocessors, driver for CUDA {major}.{minor}"),
        build.lines().next().unwrap_or_default().into(),
        cublaslt_version().map_or("no cuBLASLt".into(), |version| format!("cuBLASLt {version}")),
        arithmetic(card.architecture, nvrtc_version()?),
        format!("release {}", env!("CARGO_PKG_VERSION")),
    ];
    Ok(Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(", "))
}

/// Every variant of every kernel for such a card, at the sizes of large models and with these heads and weights. For
/// KV in fp8 it has only the plain ones, and for pairs of products only those of the first and last encoding.
pub fn catalogue(card: &Card, head_sizes: &[usize], encodings: &[Encoding]) -> Vec<Unit> {
    let mut units = Vec::from(
        [
            File::Step,
            File::Rows,
            File::Pack,
            File::Sample,
            File::Selection,
            File::Latents,
            File::Ngrams,
            File::Measure,
            File::Exchange,
            File::Adapters,
        ]
        .map(File::unit),
    );
    units.extend([
        File::Norm.with(&[("QUADS", 7168 / 4)]),
        ops::encoder::unit(4096),
        File::Experts.with(&[("EXPERTS", 384)]),
        File::Streams.with(&[("STREAMS", 4), ("WIDTH", 7168)]),
        side_by_side::heads_unit(512),
        ops::compressed::attention_unit(512, 512),
        ops::compressed::attention_unit(576, 512),
        ops::recurrence::unit(MAX_RECURRENT_KEY_SIZE),
        tuning::peak_unit(card),
    ]);
    for &encoding in encodings {
        let can_take_fp8 = encoding.can_take_fp8_inputs() && card.architecture >= ADA;
        for has_fp8_inputs in [false].into_iter().chain(can_take_fp8.then_some(true)) {
            let tiles = [Tile::PLAIN].into_iter().chain(Tile::all(card, encoding, has_fp8_inputs));
            units.extend(tiles.map(|tile| tile.unit(card, encoding, has_fp8_inputs)));
        }
    }
    if let [first, .., second] = *encodings {
        let small = Tile::all(card, first, false).filter(|tile| tile.suits(StepSize::MAX_SMALL_ROWS));
        let tiles = [Tile::PLAIN].into_iter().chain(small);
        units.extend(tiles.map(|tile| tile.pair_unit(card, [(first, false), (second, false)])));
    }
    for &size in head_sizes {
        for is_fp8 in [false, true] {
            units.extend([ops::attention::rotary_unit(size, is_fp8), AttentionBlock::plain(size).unit(is_fp8)]);
        }
        units.extend(
            [true, false]
                .into_iter()
                .flat_map(|is_narrow| AttentionBlock::all(card, size, is_narrow))
                .map(|block| block.unit(false)),
        );
    }
    units
}
