//! A weight matrix, packed into the panels that `tile` reads.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use bulkhead_ops::{Affine, Encoding, ReadRows, SLAB_INPUTS};
use memmap2::MmapMut;

use crate::int8;
use crate::packed;
use crate::pool::Pool;
use crate::simd::{LANES, LINE_BYTES, Path};
use crate::strip::Strip;
use crate::tensor::Vector;

const HUGE_PAGE_BYTES: usize = 2 << 20;
const SLAB_BYTES: usize = 256 << 20;

/// Hands out weight memory from large slabs, so that small matrices share huge pages.
///
/// A slab is freed with its last matrix. What is not touched costs nothing.
#[derive(Default)]
pub struct Arena {
    rest: Mutex<Option<(&'static mut [u8], Slab)>>,
    /// That of the last matrix.
    follower: Mutex<Follower>,
}

/// Whatever points into one must be kept beside it.
type Slab = Arc<MmapMut>;

/// The addresses of the matrix that was loaded after another. Models load nearly all in the order of their use.
type Follower = Arc<OnceLock<Range<usize>>>;

impl Arena {
    /// Zeroed words, aligned to a line, with readable bytes before them.
    fn take(&self, lines: usize) -> io::Result<(&'static mut [u32], Slab)> {
        let bytes = (lines + 1) * LINE_BYTES;
        let mut last = self.rest.lock().expect("nothing panics under this lock");
        let (rest, slab) = match &mut *last {
            Some(last) if last.0.len() >= bytes => last,
            last => {
                let mut slab = MmapMut::map_anon(bytes.max(SLAB_BYTES) + HUGE_PAGE_BYTES)?;
                bulkhead_platform::prefer_huge_pages(&slab);
                // SAFETY: the mapping is only ever reached through parts of this, each of which is kept with the slab.
                let all = unsafe { std::slice::from_raw_parts_mut(slab.as_mut_ptr(), slab.len()) };
                let unaligned = all.as_ptr().align_offset(HUGE_PAGE_BYTES);
                last.insert((&mut all[unaligned..], Arc::new(slab)))
            }
        };
        let taken = rest.split_off_mut(..bytes).expect("the slab was just checked for room");
        Ok((bytemuck::cast_slice_mut(taken), Arc::clone(slab)))
    }

    /// Makes these panels the last matrix's follower, and returns the place for their own.
    fn line_up(&self, panels: &[u32]) -> Follower {
        let mut last = self.follower.lock().expect("nothing panics under this lock");
        std::mem::take(&mut *last).get_or_init(|| panels.as_ptr().addr()..panels.as_ptr_range().end.addr());
        Arc::clone(&last)
    }
}

pub struct Matrix {
    /// A line of padding, which [`Panels`] asks for, then the panels.
    words: &'static [u32],
    _slab: Slab,
    outputs: usize,
    inputs: usize,
    encoding: Encoding,
    panel_words: usize,
    /// For each panel its factors and its biases, unless there are none.
    affine: Vec<[Vector; 2]>,
    pub(crate) has_fp8_inputs: bool,
    follower: Follower,
}

impl Matrix {
    pub(crate) fn load(
        (path, arena, pool): (Path, &Arena, &Pool),
        outputs: usize,
        inputs: usize,
        encoding: Encoding,
        read: ReadRows,
    ) -> io::Result<Self> {
        let row_words = encoding.row_words(inputs);
        let (unit, panel_words) = match encoding {
            Encoding::Bf16 => (2, LANES * row_words),
            Encoding::Int8 => (LANES, int8::panel_words(inputs)),
            _ => (SLAB_INPUTS, inputs / SLAB_INPUTS * packed::slab_words(encoding)),
        };
        assert!(inputs > 0 && inputs.is_multiple_of(unit), "inputs come whole");
        let panels = outputs.div_ceil(LANES);
        let (words, _slab) = arena.take((panels * panel_words).div_ceil(LANES))?;
        let results = pool.map(words[LANES..].chunks_mut(panel_words).zip(0..panels).collect(), |(panel, index)| {
            let features = index * LANES..outputs.min((index + 1) * LANES);
            let mut rows = vec![0_u32; LANES * row_words];
            read(features.clone(), &mut rows[..features.len() * row_words])?;
            match encoding {
                Encoding::Bf16 => transpose(&rows, panel),
                Encoding::Int8 => int8::pack(path, &rows, panel),
                _ => packed::pack(encoding, &rows, panel),
            }
            Ok(())
        });
        results.into_iter().collect::<io::Result<()>>()?;
        Ok(Self {
            words,
            _slab,
            outputs,
            inputs,
            encoding,
            panel_words,
            affine: Vec::new(),
            has_fp8_inputs: false,
            follower: arena.line_up(&words[LANES..]),
        })
    }

    pub(crate) fn set_affine(&mut self, features: &[Affine]) {
        assert_eq!(features.len(), self.outputs, "each feature has one");
        self.affine = vec![[[0.0; LANES]; 2]; self.panel_count()];
        for (index, feature) in features.iter().enumerate() {
            let [factors, biases] = &mut self.affine[index / LANES];
            (factors[index % LANES], biases[index % LANES]) = (feature.factor, feature.bias);
        }
    }

    /// That of the panels from `first` on, which may be empty.
    #[inline(always)]
    pub(crate) fn affine(&self, first: usize) -> &[[Vector; 2]] {
        self.affine.get(first..).unwrap_or_default()
    }

    pub(crate) fn inputs(&self) -> usize {
        self.inputs
    }

    pub(crate) fn encoding(&self) -> Encoding {
        self.encoding
    }

    pub(crate) fn panel_count(&self) -> usize {
        self.outputs.div_ceil(LANES)
    }

    /// One output feature's weights. An embedding table is read this way, so a tied model holds it once.
    pub(crate) fn read_row(&self, path: Path, row: usize, out: &mut [f32]) {
        let panel = &self.words[LANES + row / LANES * self.panel_words..][..self.panel_words];
        if self.encoding == Encoding::Int8 {
            return int8::unpack(path, panel, row % LANES, out);
        }
        assert_eq!(self.encoding, Encoding::Bf16, "a table is never packed");
        for (line, pair) in panel.chunks_exact(LANES).zip(out.as_chunks_mut::<2>().0) {
            let word = line[row % LANES];
            *pair = [f32::from_bits(word << 16), f32::from_bits(word & 0xffff_0000)];
        }
    }

    /// The panels from `first` on.
    pub(crate) fn strip(&self, first: usize) -> Strip {
        let start = self.words.as_ptr().wrapping_add(LANES + first * self.panel_words);
        let lines = self.panel_words / LANES;
        Strip::new(start, lines)
    }

    pub(crate) fn address(&self, panel: usize) -> usize {
        self.strip(panel).address()
    }

    /// Where this one of so many equal `parts` of the next matrix begins. After the last, it is of this one.
    pub(crate) fn address_in_follower(&self, part: usize, parts: usize) -> usize {
        let all = self.follower.get().cloned().unwrap_or(self.address(0)..self.address(self.panel_count()));
        all.start + all.len() / parts * part
    }

    /// One packed panel's slabs for these inputs.
    pub(crate) fn slabs(&self, panel: usize, inputs: &Range<usize>) -> &[u32] {
        let word = |input| LANES + panel * self.panel_words + input / SLAB_INPUTS * packed::slab_words(self.encoding);
        &self.words[word(inputs.start)..word(inputs.end)]
    }
}

/// `rows` has [`LANES`] rows of bf16.
fn transpose(rows: &[u32], panel: &mut [u32]) {
    let row_words = rows.len() / LANES;
    for (pair, line) in panel.chunks_exact_mut(LANES).enumerate() {
        for (feature, word) in line.iter_mut().enumerate() {
            *word = rows[feature * row_words + pair];
        }
    }
}
