//! Typed addresses of a card's memory.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};

/// An address on the card. The host never reads through it.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Pointer<T>(u64, PhantomData<T>);

// SAFETY: it is a `u64`.
unsafe impl<T> Zeroable for Pointer<T> {}
// SAFETY: it is a `u64`.
unsafe impl<T: Copy + 'static> Pod for Pointer<T> {}

impl<T> Pointer<T> {
    pub const NULL: Self = Self::at(0);

    pub const fn at(address: u64) -> Self {
        Self(address, PhantomData)
    }

    pub fn address(self) -> u64 {
        self.0
    }

    pub fn add(self, count: usize) -> Self {
        Self::at(self.0 + (count * size_of::<T>()) as u64)
    }
}

impl<T> Default for Pointer<T> {
    fn default() -> Self {
        Self::NULL
    }
}
