//! The arguments of the kernels in adapters.cu.

use super::super::declare::{Arguments, DeviceType, declare};
use super::Gating;
use crate::driver::Pointer;

declare! {
    const MOST_HIDDEN_VALUES = bulkhead_ops::MAX_HIDDEN_VALUES;
    /// For each block of `low_rank_up`.
    const LOW_RANK_PANELS = 8;
    ---

    #[derive(bytemuck::Pod, bytemuck::Zeroable)]
    struct LowRankHead { hidden: i32, panel_count: i32, down: u32, scales: u32, panels: u32, }

    #[derive(bytemuck::Pod, bytemuck::Zeroable)]
    struct LowRankPanel { column: i32, first_pair: i32, pairs: i32, up: u32, }

    struct LowRankDown for low_rank_down {
        adapters: Pointer<u64>,
        product: i32,
        x: Pointer<u32>,
        stride: i32,
        pairs: i32,
        hidden: Pointer<f32>,
    }

    struct LowRankUp for low_rank_up {
        adapters: Pointer<u64>,
        product: i32,
        hidden: Pointer<f32>,
        out: Pointer<f32>,
        out_stride: i32,
    }

    struct GateProducts for gate_products {
        products: Pointer<[f32; 2]>,
        stride: i32,
        pairs: i32,
        gating: Gating,
        out: Pointer<u32>,
        out_stride: i32,
    }
}
