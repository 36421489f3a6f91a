//! Sixteen f32 lanes on every instruction set, and the choice among them at run time.
//!
//! Kernels are written once against [`Simd`]. Each of its operations is exactly rounded, so
//! all paths that multiply in f32 give the same bits as the portable one.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod lines;
pub mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use std::fmt;
use std::sync::LazyLock;

use bulkhead_ops::minifloat;
pub use lines::{LINE_BYTES, Lines, MAX_ROWS};

pub const LANES: usize = 16;

/// An instruction set. A value of the type proves that this processor has it.
pub trait Simd: Copy + Send + Sync {
    type Floats: Copy;
    /// There are registers for four panels of six rows. Otherwise there are enough for one.
    const WIDE: bool;
    /// Products use [`Simd::dot`], so their left-hand sides are rounded to bf16.
    const BF16_DOT: bool = false;
    /// How far ahead in each panel a product of one row prefetches.
    const LONE_ROW_FETCH_BYTES: usize = 1536;

    /// Runs a kernel in a function of its own that is compiled for this instruction set.
    fn enter<K: Kernel>(self, kernel: K) -> K::Output;

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &[f32; LANES]) -> Self::Floats;
    fn store(self, values: Self::Floats) -> [f32; LANES];

    /// Widens the first (`SECOND` false) or second bf16 of each of 16 pairs.
    ///
    /// # Safety
    /// `pairs` must be readable for 16 words.
    unsafe fn widen<const SECOND: bool>(self, pairs: *const u32) -> Self::Floats;

    /// Widens finite f16.
    #[inline(always)]
    fn widen_f16(self, values: &[u16; LANES]) -> Self::Floats {
        self.load(&values.map(|value| minifloat::<16, 5>(u32::from(value) << 16)))
    }

    /// Rounds both to bf16, and makes a pair of each lane's two.
    #[inline(always)]
    fn pair_lanes(self, first: Self::Floats, second: Self::Floats) -> Self::Floats {
        math::pair_lanes(self, first, second)
    }

    /// Each lane of `x` and of `weights` holds the bits of two bf16. Adds their products to `sum`, second halves first.
    #[inline(always)]
    fn dot(self, x: Self::Floats, weights: Self::Floats, mut sum: Self::Floats) -> Self::Floats {
        for shift in [0, 16] {
            let half = |pair: f32| f32::from_bits(pair.to_bits() << shift & 0xffff_0000);
            sum = self.mul_add(self.load(&self.store(x).map(half)), self.load(&self.store(weights).map(half)), sum);
        }
        sum
    }

    /// The 32 values in order, rounded to bf16, as the pairs that [`Simd::dot`] takes.
    #[inline(always)]
    fn round_to_pairs(self, first: Self::Floats, second: Self::Floats) -> Self::Floats {
        let mut pairs = [0.0; LANES];
        math::round_to_pairs(
            [self.store(first), self.store(second)].as_flattened(),
            bytemuck::cast_slice_mut(&mut pairs),
        );
        self.load(&pairs)
    }

    /// The innermost loop of every product.
    ///
    /// # Safety
    /// As for [`Lines::add_to`].
    #[inline(always)]
    unsafe fn add_lines<const ROWS: usize, const WIDTH: usize>(
        self,
        lines: Lines<WIDTH>,
        sums: &mut [[Self::Floats; WIDTH]; ROWS],
    ) {
        // SAFETY: the caller's promise is the same.
        unsafe { lines.add_to(self, sums) }
    }

    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`, rounded once.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// `a` where it is greater, else `b`.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a` where it is less, else `b`.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// Moves each lane's lowest bits into its exponent.
    fn shift_into_exponent(self, a: Self::Floats) -> Self::Floats;

    /// Lane `i` gets lane `i ^ DISTANCE`, for a distance of 1, 2, 4 or 8.
    #[inline(always)]
    fn swap_lanes<const DISTANCE: usize>(self, a: Self::Floats) -> Self::Floats {
        let lanes = self.store(a);
        self.load(&std::array::from_fn(|lane| lanes[lane ^ DISTANCE]))
    }

    /// Does nothing, but the compiler must have `values` in registers by now. Left alone, it does all of a tile's
    /// loads before any of its arithmetic, and spills the sums to make room.
    #[inline(always)]
    fn pin(self, values: Self::Floats) -> Self::Floats {
        values
    }

    /// Starts bringing a cache line in. Any address will do.
    #[inline(always)]
    fn prefetch(self, _line: *const u8) {}

    #[inline(always)]
    fn prefetch_all(self, vectors: &[[f32; LANES]]) {
        for vector in vectors {
            self.prefetch(vector.as_ptr().cast());
        }
    }

    /// The same, and takes the line from any other core that has it.
    #[inline(always)]
    fn prefetch_to_write(self, line: *const u8) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, and a processor that lacks this one ignores it.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags))
        };
        #[cfg(not(target_arch = "x86_64"))]
        self.prefetch(line);
    }
}

/// Work that is generic over the instruction set.
///
/// `run` and all that it calls must be `#[inline(always)]`, and no closure may touch a vector: code that is not
/// inlined into [`Simd::enter`] is compiled without the instructions.
pub trait Kernel {
    type Output;
    fn run<S: Simd>(self, simd: S) -> Self::Output;
}

/// An instruction path, which is chosen at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    Avx512Bf16,
    Avx512,
    Avx2,
    Neon,
    Portable,
    /// The reference for [`Path::Avx512Bf16`]: its rounding and its tile shapes, in plain Rust.
    PortableBf16,
}

impl Path {
    /// The fastest first.
    pub const ALL: [Self; 6] =
        [Self::Avx512Bf16, Self::Avx512, Self::Avx2, Self::Neon, Self::Portable, Self::PortableBf16];

    pub fn best() -> Self {
        // Intel's bf16 dot product is reported to issue too slowly to beat its two f32 units, unlike AMD's.
        let worthwhile = |path: &Self| *path != Self::Avx512Bf16 || is_amd();
        Self::ALL.into_iter().filter(worthwhile).find(|path| path.is_available()).unwrap_or(Self::Portable)
    }

    pub fn is_available(self) -> bool {
        struct Nothing;
        impl Kernel for Nothing {
            type Output = ();
            fn run<S: Simd>(self, _: S) {}
        }
        self.try_run(Nothing).is_some()
    }

    /// Paths of the same arithmetic give the same bits.
    pub fn arithmetic(self) -> &'static str {
        match self {
            Self::Avx512Bf16 => "avx512-bf16",
            Self::PortableBf16 => "bf16",
            Self::Avx512 | Self::Avx2 | Self::Neon | Self::Portable => "f32",
        }
    }

    pub(crate) fn rounds_activations(self) -> bool {
        matches!(self, Self::Avx512Bf16 | Self::PortableBf16)
    }

    pub(crate) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        self.try_run(kernel).expect("the back end checked that this processor has its instruction path")
    }

    fn try_run<K: Kernel>(self, kernel: K) -> Option<K::Output> {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16 => avx512::Avx512::<true>::detect().map(|simd| simd.enter(kernel)),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => avx512::Avx512::<false>::detect().map(|simd| simd.enter(kernel)),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => avx2::Avx2::detect().map(|simd| simd.enter(kernel)),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => Some(neon::Neon.enter(kernel)),
            Self::Portable => Some(portable::Portable::<false>.enter(kernel)),
            Self::PortableBf16 => Some(portable::Portable::<true>.enter(kernel)),
            _ => None,
        }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Avx512Bf16 => "avx512-bf16",
            Self::Avx512 => "avx512",
            Self::Avx2 => "avx2",
            Self::Neon => "neon",
            Self::Portable => "portable",
            Self::PortableBf16 => "portable-bf16",
        })
    }
}

/// Zen 5 reads memory a tenth faster as one stream than as several. Earlier processors get several.
pub fn prefers_one_stream() -> bool {
    // In a virtual machine, asking the processor takes microseconds.
    static IS_ZEN_5_OR_LATER: LazyLock<bool> = LazyLock::new(|| is_amd() && family() >= 0x1a);
    *IS_ZEN_5_OR_LATER
}

fn family() -> u32 {
    #[cfg(target_arch = "x86_64")]
    let signature = std::arch::x86_64::__cpuid(1).eax;
    #[cfg(not(target_arch = "x86_64"))]
    let signature = 0_u32;
    (signature >> 8 & 0xf) + (signature >> 20 & 0xff)
}

fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::x86_64::__cpuid(0).ebx == u32::from_le_bytes(*b"Auth");
    #[cfg(not(target_arch = "x86_64"))]
    false
}
