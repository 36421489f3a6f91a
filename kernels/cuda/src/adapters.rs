//! Launches the kernels in adapters.cu. A product takes two launches, however many adapters a step has.

use std::io;
use std::rc::Rc;

use bulkhead_ops::{self as ops, AdaptedRows, Adapters, Halt, LowRank, Use};

use crate::backend::{AdapterScratch, Cuda};
use crate::driver::Memory;
use crate::kernels::File;
use crate::kernels::arguments::{
    GateProducts, Gating, LOW_RANK_PANELS, LowRankDown, LowRankHead, LowRankPanel, LowRankUp, MOST_HIDDEN_VALUES,
};
use crate::tensor::Tensor;

pub struct Adapter {
    memory: Memory,
    heads: Vec<LowRankHead>,
}

fn append<T: bytemuck::NoUninit>(words: &mut Vec<u32>, values: &[T]) -> u32 {
    let offset = words.len() as u32;
    words.extend(bytemuck::pod_collect_to_vec::<T, u32>(values));
    offset
}

fn lay_out(LowRank { down, scales, panels, up }: &LowRank, words: &mut Vec<u32>) -> LowRankHead {
    let mut next_up = append(words, up);
    let panels = Vec::from_iter(panels.iter().map(|ops::LowRankPanel { column, pairs }| {
        let up = next_up;
        next_up += (ops::COLUMN_UNIT * pairs.len()) as u32;
        LowRankPanel { column: *column as i32, first_pair: pairs.start as i32, pairs: pairs.len() as i32, up }
    }));
    LowRankHead {
        hidden: scales.len() as i32,
        panel_count: panels.len() as i32,
        down: append(words, down),
        scales: append(words, scales),
        panels: append(words, &panels),
    }
}

impl Cuda {
    fn scratch(&self) -> &AdapterScratch {
        self.adapter_scratch.get().expect("an adapter has been loaded")
    }
}

impl Adapters for Cuda {
    type Adapter = Adapter;

    fn load_adapter(&self, products: &[LowRank]) -> io::Result<Adapter> {
        let (device, rows) = (self.pages.device(), self.settings.max_rows);
        if self.adapter_scratch.get().is_none() {
            let addresses = Memory::array::<u64>(device, 2 * rows, "adapters")?;
            let hidden = Memory::array::<f32>(device, rows * MOST_HIDDEN_VALUES, "adapters")?;
            self.adapter_scratch.get_or_init(|| AdapterScratch { addresses, hidden });
        }
        let head_words = products.len() * size_of::<LowRankHead>() / size_of::<u32>();
        let mut words = vec![0; head_words];
        let heads = Vec::from_iter(products.iter().map(|product| lay_out(product, &mut words)));
        words[..head_words].copy_from_slice(bytemuck::cast_slice(&heads));
        let memory = Memory::array::<u32>(device, words.len(), "an adapter")?;
        self.queue.compute.write(&words, memory.address)?;
        Ok(Adapter { memory, heads })
    }

    fn assign_adapters(&self, all: &[AdaptedRows<Rc<Adapter>>]) -> Result<(), Halt> {
        let mut addresses = vec![0; 2 * self.settings.max_rows];
        let (of_rows, of_wanted) = addresses.split_at_mut(self.settings.max_rows);
        for AdaptedRows { adapter, rows, wanted } in all {
            of_rows[rows.clone()].fill(adapter.memory.address);
            of_wanted[wanted.clone()].fill(adapter.memory.address);
        }
        self.queue.compute.write(&addresses, self.scratch().addresses.address)
    }

    fn add_low_rank(
        &self,
        x: &Tensor,
        all: &[AdaptedRows<Rc<Adapter>>],
        product: usize,
        is_only_wanted: bool,
        out: &mut Tensor,
    ) {
        assert!(x.usage == Use::Operand && out.usage == Use::Exact, "they do not fit");
        let most = |of: fn(&LowRankHead) -> i32| {
            all.iter().map(|own| of(&own.adapter.heads[product]) as usize).max().unwrap_or(0)
        };
        let first = if is_only_wanted { self.settings.max_rows } else { 0 };
        let (adapters, hidden) = (self.scratch().addresses.pointer().add(first), self.scratch().hidden.pointer());
        let (unit, product, pairs) = (File::Adapters.unit(), product as i32, (x.columns / 2) as i32);
        let down = LowRankDown { adapters, product, x: x.start(), stride: x.stride::<u32>(), pairs, hidden };
        self.recorder.launch(&unit, [x.rows, most(|head| head.hidden), 1], down);
        let up = LowRankUp { adapters, product, hidden, out: out.start(), out_stride: out.stride::<f32>() };
        self.recorder.launch(&unit, [x.rows, most(|head| head.panel_count).div_ceil(LOW_RANK_PANELS), 1], up);
    }

    fn gate(&self, products: &Tensor, gating: ops::Gating, column: usize, out: &mut Tensor) {
        out.take_rows_of(products);
        let ops::Gating { limit, slope, curve, offset } = gating;
        let arguments = GateProducts {
            products: products.start(),
            stride: products.stride::<[f32; 2]>(),
            pairs: (products.columns / 4) as i32,
            gating: Gating { limit, slope, curve, offset },
            out: out.at(0, column),
            out_stride: out.stride::<u32>(),
        };
        self.recorder.launch(&File::Adapters.unit(), [products.rows, 1, 1], arguments);
    }
}
