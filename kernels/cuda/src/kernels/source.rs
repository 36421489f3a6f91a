//! The kernels' source. Each file is compiled by itself, once for each set of constants that it is needed with.

use xxhash_rust::xxh3::xxh3_64;

use super::arguments::all_declarations;
use crate::Result;
use crate::driver;

/// The only one with `wgmma`.
pub const HOPPER: u32 = 90;
/// The first with `mma` in fp8.
pub const ADA: u32 = 89;

/// Whether `mma` takes fp4 with a scale for each slab.
pub fn scales_blocks(architecture: u32) -> bool {
    architecture / 10 == 12
}

macro_rules! text_of {
    ($($file:literal),+) => {
        concat!($("#line 1 \"", $file, "\"\n", include_str!(concat!("../../cu/", $file))),+)
    };
}

macro_rules! files {
    ($($name:ident: $($file:literal),+;)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum File { $($name),+ }

        impl File {
            const ALL: &[Self] = &[$(Self::$name),+];

            fn text(self) -> &'static str {
                match self { $(Self::$name => text_of!($($file),+)),+ }
            }
        }
    };
}

files! {
    Step: "step.cu";
    Rows: "rows.cu";
    Norm: "norm.cu";
    Encoder: "encoder.cu";
    Pack: "codes.cuh", "pack.cu";
    Linear: "codes.cuh", "fp8_inputs.cuh", "product.cuh", "linear.cu";
    LinearPair: "linear_pair.cu";
    Rotary: "cache.cuh", "rotary.cu";
    Attention: "cache.cuh", "splits.cuh", "attention.cu";
    Experts: "experts.cu";
    Exchange: "exchange.cu";
    Adapters: "adapters.cu";
    Sample: "sample.cu";
    Streams: "streams.cu";
    Entries: "pool.cuh", "entries.cu";
    Selection: "pool.cuh", "selection.cu";
    Compressed: "pool.cuh", "splits.cuh", "compressed.cu";
    Latents: "pool.cuh", "latents.cu";
    Ngrams: "pool.cuh", "ngrams.cu";
    Recurrence: "pool.cuh", "recurrence.cu";
    Measure: "codes.cuh", "measure.cu";
    Peak: "peak.cu";
}

type Constants = Vec<(&'static str, usize)>;

/// What is compiled at once.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Unit {
    file: File,
    constants: Constants,
    /// For [`File::LinearPair`]: each product's constants.
    products: Vec<Constants>,
    /// The widths, in eights of columns, at which it uses `wgmma`.
    wgmma_octets: Vec<usize>,
    /// What each of its kernels is launched with, beyond what it declares.
    pub shared_bytes: usize,
}

impl File {
    pub fn with(self, constants: &[(&'static str, usize)]) -> Unit {
        Unit {
            file: self,
            constants: constants.into(),
            products: Vec::new(),
            wgmma_octets: Vec::new(),
            shared_bytes: 0,
        }
    }

    pub fn unit(self) -> Unit {
        self.with(&[])
    }
}

impl Unit {
    /// Both have the same tile.
    pub fn pair_of_products([first, second]: [Self; 2]) -> Self {
        Self {
            products: vec![first.constants, second.constants],
            wgmma_octets: first.wgmma_octets,
            shared_bytes: first.shared_bytes.max(second.shared_bytes),
            ..File::LinearPair.unit()
        }
    }

    pub fn with_shared_bytes(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }

    /// Sets `BY_WARPGROUP`.
    pub fn with_wgmma(mut self, is_used: bool, octets: &[usize]) -> Self {
        self.constants.push(("BY_WARPGROUP", is_used.into()));
        self.wgmma_octets.extend(octets.iter().filter(|_| is_used));
        self.wgmma_octets.dedup();
        self
    }

    pub fn source(&self) -> String {
        let declare = |constants: &Constants| {
            String::from_iter(constants.iter().map(|(name, value)| format!("constexpr int {name} = {value};\n")))
        };
        let wgmma: String = self.wgmma_octets.iter().map(|octets| wgmma(*octets)).collect();
        let product = text_of!("codes.cuh", "fp8_inputs.cuh", "product.cuh");
        let namespace = |(name, constants)| format!("namespace {name} {{\n{}{product}}}\n", declare(constants));
        let products = String::from_iter(["first", "second"].into_iter().zip(&self.products).map(namespace));
        let (constants, text) = (declare(&self.constants), self.file.text());
        format!("{constants}{}#ifdef __CUDACC_RTC__\n{wgmma}#endif\n{products}{text}", prelude())
    }

    /// The machine code, and the assembler's report on each kernel's registers.
    pub fn compile(&self, architecture: u32) -> Result<(Vec<u8>, String)> {
        driver::compile(&self.source(), &options(architecture))
    }
}

impl std::fmt::Display for Unit {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{:?}", self.file)?;
        self.constants
            .iter()
            .chain(self.products.iter().flatten())
            .try_for_each(|(name, value)| write!(out, " {name}={value}"))
    }
}

fn prelude() -> String {
    [text_of!("ptx.cuh"), &all_declarations(), text_of!("common.cuh")].concat()
}

pub fn options(architecture: u32) -> Vec<String> {
    let has_own_instructions = architecture == HOPPER || scales_blocks(architecture);
    let target = format!("--gpu-architecture=sm_{architecture}{}", if has_own_instructions { "a" } else { "" });
    let options = [&target, "--std=c++17", "--fmad=false", "--ptxas-options=-v", "--device-as-default-execution-space"];
    options.map(String::from).into()
}

/// Covers the source and the compiler's options. The source states every block's size, which fixes the order of its
/// sums.
pub fn digest(architecture: u32) -> u64 {
    let files = String::from_iter(File::ALL.iter().map(|file| file.text()));
    xxh3_64([options(architecture).join(" "), prelude(), wgmma(1), files].concat().as_bytes())
}

/// Defines the `wgmma` of ptx.cuh for one width.
fn wgmma(octets: usize) -> String {
    let columns = 8 * octets;
    let count = 4 * octets;
    let list = |items: &mut dyn Iterator<Item = String>| Vec::from_iter(items).join(",");
    let [sums, a] = [0..count, count..count + 4].map(|range| list(&mut range.map(|number| format!("%{number}"))));
    let registers = list(&mut (0..count).map(|index| format!(r#""+f"(sums[{}][{}])"#, index / 4, index % 4)));
    let b = count + 4;
    let is_transposed = count + 5;
    format!(
        r#"template <int TRANSPOSED> DEVICE void wgmma(float (&sums)[{octets}][4], uint4 a, u64 b) {{
    asm volatile("wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.bf16.bf16 {{{sums}}}, {{{a}}}, %{b}, 1, 1, 1, %{is_transposed};"
                 : {registers} : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(TRANSPOSED));
}}
"#
    )
}
