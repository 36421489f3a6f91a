//! Launches the kernels in ngrams.cu.

use std::io;

use bulkhead_ops::{Encoding, LEAST_RECALL_PRODUCT, NgramHashes, NgramLookup, ReadRows, Use};

use super::compressed::Compressed;
use super::weights::Loader;
use crate::driver::{Device, Memory};
use crate::kernels::File;
use crate::kernels::arguments::{AddRecalled, LookUpNgrams, NgramHead};
use crate::recorder::Recorder;
use crate::tensor::Tensor;

pub struct NgramTable {
    hashes: NgramHashes,
    heads: Memory,
    multipliers: Memory,
    words: Memory,
}

impl NgramTable {
    pub(crate) fn load(loader: &mut Loader, device: Device, hashes: NgramHashes, read: ReadRows) -> io::Result<Self> {
        let heads = hashes.placed_heads().map(|(head, first_row)| NgramHead {
            first_row: first_row as u64,
            rows: head.rows as u32,
            tokens: head.tokens as i32,
        });
        Ok(Self {
            heads: loader.array(device, &Vec::from_iter(heads))?,
            multipliers: loader.array(device, &hashes.multipliers)?,
            words: loader.rows(device, hashes.rows(), hashes.encoding.row_words(hashes.size), read)?,
            hashes,
        })
    }
}

pub fn look_up(cache: &Compressed, lookup: NgramLookup<NgramTable, Memory>, out: &Tensor) {
    assert_eq!(out.usage, Use::Operand, "rows are rounded for the product that follows");
    let NgramLookup { table, classes, history, first_column } = lookup;
    let NgramHashes { ref heads, padding, size, encoding, .. } = table.hashes;
    let arguments = LookUpNgrams {
        pool: cache.pool(),
        history: cache.entries(history),
        classes: classes.pointer(),
        padding: padding as f32,
        multipliers: table.multipliers.pointer(),
        heads: table.heads.pointer(),
        head_count: heads.len() as i32,
        table: table.words.pointer(),
        row_words: encoding.row_words(size) as i32,
        is_fp8: encoding == Encoding::Fp8,
        pairs: (size / 2) as i32,
        out: out.at(0, first_column),
        out_stride: out.stride::<u32>(),
    };
    // A rank with no heads still keeps the history, since it may hand its pages to one that has some.
    cache.recorder.launch(&File::Ngrams.unit(), [out.rows, heads.len().max(1), 1], arguments);
}

pub fn add_recalled(recorder: &Recorder, recalled: &Tensor, weights: &Memory, epsilon: f32, streams: &Tensor) {
    let width = recalled.columns - streams.columns;
    let arguments = AddRecalled {
        recalled: recalled.start(),
        live_rows: streams.live_rows,
        weights: weights.pointer(),
        width: width as i32,
        epsilon,
        least_product: LEAST_RECALL_PRODUCT,
        streams: streams.start(),
    };
    recorder.launch(&File::Ngrams.unit(), [streams.rows, streams.columns / width, 1], arguments);
}
