//! What a model's operations become on a card: a list of launches, to be run or captured later.

use std::cell::RefCell;
use std::collections::BTreeSet;

use bulkhead_ops::Halt;

use crate::Result;
use crate::driver::{Algorithm, Launch, Matmul};
use crate::kernels::arguments::CopyRows;
use crate::kernels::{Arguments, Kernels, Unit};
use crate::side_by_side::{self, Operation};
use crate::variants::{Case, Choices, Variant};

#[derive(Clone, Copy)]
#[expect(clippy::large_enum_variant, reason = "nearly all are kernels")]
pub enum Item {
    Kernel(Launch),
    CublasLt(Matmul, Algorithm),
    Nccl(NcclCall),
}

/// Each buffer has a slot of `bytes` for each rank.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum NcclCall {
    /// This rank's slot is filled.
    AllGather {
        buffer: u64,
        bytes: usize,
    },
    AllToAll {
        from: u64,
        to: u64,
        bytes: usize,
    },
}

pub struct Recorder {
    pub kernels: Kernels,
    pub choices: Choices,
    pub is_kv_fp8: bool,
    items: RefCell<Vec<Item>>,
    /// While operations are recorded side by side, those that wait to share launches.
    waiting: RefCell<Option<Vec<Operation>>>,
    /// Recording an operation cannot fail, so what goes wrong meanwhile waits here.
    failure: RefCell<Option<Halt>>,
    /// If there is a set, every case that comes up is added to it.
    pub cases: RefCell<Option<BTreeSet<Case>>>,
}

impl Recorder {
    pub fn new(kernels: Kernels, choices: Choices, is_kv_fp8: bool) -> Self {
        Self {
            kernels,
            choices,
            is_kv_fp8,
            items: RefCell::default(),
            waiting: RefCell::default(),
            failure: RefCell::default(),
            cases: RefCell::default(),
        }
    }

    pub fn push(&self, item: Result<Item>) {
        match item {
            Ok(Item::Kernel(launch)) if launch.is_empty() => {}
            Ok(item) => self.items.borrow_mut().push(item),
            Err(halt) => _ = self.failure.borrow_mut().get_or_insert(halt),
        }
    }

    pub fn launch<A: Arguments>(&self, unit: &Unit, grid: [usize; 3], arguments: A) {
        self.push(self.kernels.launch(unit, grid, arguments).map(Item::Kernel));
    }

    /// It has so many `rows`.
    pub fn record(&self, rows: usize, operation: Operation) {
        match &mut *self.waiting.borrow_mut() {
            Some(waiting) => waiting.push(operation),
            None => self.launch_together(rows, vec![operation]),
        }
    }

    /// See [`bulkhead_ops::Backend::side_by_side`].
    pub fn side_by_side(&self, rows: usize, operations: impl FnOnce()) {
        assert!(self.waiting.replace(Some(Vec::new())).is_none(), "one such set has no other inside it");
        operations();
        self.launch_together(rows, self.waiting.take().unwrap_or_default());
    }

    fn launch_together(&self, rows: usize, operations: Vec<Operation>) {
        for launch in side_by_side::launches(&self.kernels, rows, operations) {
            self.push(launch.map(Item::Kernel));
        }
    }

    pub fn copy(&self, copy: CopyRows, rows: usize) {
        self.push(copy.launch(&self.kernels, rows).map(Item::Kernel));
    }

    /// The fastest first. It is empty for a case that has not been tuned.
    pub fn variants(&self, case: Case) -> &[Variant] {
        self.cases.borrow_mut().as_mut().map(|cases| cases.insert(case));
        self.choices.ranked.get(&case).map_or(&[], Vec::as_slice)
    }

    pub fn is_empty(&self) -> bool {
        self.items.borrow().is_empty()
    }

    /// All that was recorded since the last call.
    pub fn take(&self) -> Result<Vec<Item>> {
        let items = self.items.take();
        self.failure.take().map_or(Ok(items), Err)
    }
}
