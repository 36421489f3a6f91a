//! The slots of one tier of memory. Each is free, held, or cached: held by nobody, but known to the prefix tree.

use super::tree::NodeId;

/// Where a slot goes in the order of eviction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Age {
    Newest,
    Oldest,
}

#[derive(Debug)]
pub(super) struct Tier {
    slots: Vec<Slot>,
    /// A stack, so that the slots in use are the ones whose memory is resident already.
    free: Vec<u32>,
    /// The slots below this height of the stack have not been used since they were last rested.
    untouched: usize,
    cached: u32,
}

/// The cached slots form a ring, from the oldest to the newest, through one more slot at the end of the list.
#[derive(Clone, Debug)]
struct Slot {
    holders: u32,
    node: Option<NodeId>,
    older: u32,
    newer: u32,
}

impl Tier {
    pub fn new(total: u32) -> Self {
        let slots = vec![Slot { holders: 0, node: None, older: total, newer: total }; total as usize + 1];
        Self { slots, free: (0..total).rev().collect(), untouched: total as usize, cached: 0 }
    }

    /// A tier with only what this one has cached or attached, in the same order of eviction.
    pub fn without_holds(&self) -> Self {
        let mut next = Self::new(self.total());
        let held = (0..self.total()).filter(|&index| self.is_held(index));
        for index in self.oldest_first().chain(held).filter(|&index| self.node(index).is_some()) {
            next.at(index).node = self.node(index);
            next.link(index, Age::Newest);
        }
        next.free.retain(|&index| self.node(index).is_none());
        next.untouched = 0;
        next
    }

    pub fn total(&self) -> u32 {
        self.slots.len() as u32 - 1
    }

    pub fn free(&self) -> u32 {
        self.free.len() as u32
    }

    pub fn cached(&self) -> u32 {
        self.cached
    }

    pub fn is_held(&self, index: u32) -> bool {
        self.slots[index as usize].holders > 0
    }

    pub fn node(&self, index: u32) -> Option<NodeId> {
        self.slots[index as usize].node
    }

    pub fn oldest_first(&self) -> impl Iterator<Item = u32> {
        let newer = |index: &u32| Some(self.slots[*index as usize].newer).filter(|next| *next != self.total());
        std::iter::successors(newer(&self.total()), newer)
    }

    /// Holds a free slot, or else the oldest cached one, whose node is then returned too.
    pub fn take(&mut self) -> Option<(u32, Option<NodeId>)> {
        let index = self.free.pop().or_else(|| self.oldest_first().next())?;
        self.untouched = self.untouched.min(self.free.len());
        self.hold(index);
        Some((index, self.at(index).node.take()))
    }

    pub fn hold(&mut self, index: u32) {
        let Slot { holders, node, older, newer } = *self.at(index);
        if holders == 0 && node.is_some() {
            self.at(older).newer = newer;
            self.at(newer).older = older;
            self.cached -= 1;
        }
        self.at(index).holders += 1;
    }

    pub fn release(&mut self, index: u32, age: Age) {
        self.at(index).holders -= 1;
        match *self.at(index) {
            Slot { holders: 0, node: Some(_), .. } => self.link(index, age),
            Slot { holders: 0, node: None, .. } => self.free.push(index),
            _ => {}
        }
    }

    pub fn touch(&mut self, index: u32) {
        self.hold(index);
        self.release(index, Age::Newest);
    }

    /// Makes a slot that is held or cached known to the tree as this node, or as none.
    pub fn attach(&mut self, index: u32, node: Option<NodeId>) {
        self.hold(index);
        self.at(index).node = node;
        self.release(index, Age::Newest);
    }

    pub fn needs_rest(&self) -> bool {
        self.untouched < self.free.len()
    }

    /// Lists the free slots that take up memory, in order, and counts them as untouched again.
    pub fn release_memory(&mut self) -> impl Iterator<Item = u32> {
        let touched = std::mem::replace(&mut self.untouched, self.free.len());
        self.free[touched..].sort_unstable_by(|a, b| b.cmp(a));
        self.free[touched..].iter().rev().copied()
    }

    /// Checks that every slot is exactly one of free, cached and held.
    pub fn audit(&self) -> bool {
        let mut states: Vec<_> = (0..self.total()).map(|index| u32::from(self.is_held(index))).collect();
        self.free.iter().copied().chain(self.oldest_first()).for_each(|index| states[index as usize] += 1);
        states.iter().all(|states| *states == 1)
            && self.free.iter().all(|&index| self.node(index).is_none())
            && self.oldest_first().filter(|&index| self.node(index).is_some()).count() == self.cached as usize
    }

    fn link(&mut self, index: u32, age: Age) {
        let end = self.total();
        let (older, newer) = if age == Age::Newest { (self.at(end).older, end) } else { (end, self.at(end).newer) };
        self.at(older).newer = index;
        self.at(newer).older = index;
        self.at(index).older = older;
        self.at(index).newer = newer;
        self.cached += 1;
    }

    fn at(&mut self, index: u32) -> &mut Slot {
        &mut self.slots[index as usize]
    }
}
