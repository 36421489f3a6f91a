//! Tells a quantized matrix's format by the tensors that stand for it.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use bulkhead_ops::{Encoding, SLAB_INPUTS};
use safetensors::tensor::Dtype;

use super::packed::{Codes, Factors, Fields, Packed, Scales, ZeroPoints};
use super::{FLOATS, Tensor};
use crate::quantization::{Quantization, Qweights};

/// DeepSeek's name for scales, transformers', and everyone else's.
const SCALES: [&str; 3] = ["scale", "weight_scale_inv", "weight_scale"];
const BYTES: [Dtype; 2] = [Dtype::U8, Dtype::I8];
const EXPONENTS: [Dtype; 2] = [Dtype::F8_E8M0, Dtype::U8];
const ONE: u32 = 1_f32.to_bits();

/// The tensors of one linear module, which are taken out of the checkpoint's as they are found.
pub struct Module<'a> {
    pub tensors: &'a mut BTreeMap<String, Tensor>,
    pub name: &'a str,
    pub shape: [usize; 2],
    pub quantization: &'a Quantization,
}

impl Module<'_> {
    /// `None` if it is not quantized.
    pub fn take_packed(&mut self) -> anyhow::Result<Option<Packed>> {
        let Some(name) = ["qweight", "weight_packed", "weight"].into_iter().find(|part| self.peek(part).is_some())
        else {
            return Ok(None);
        };
        let (dtype, stored_columns) = self.peek(name).map(|it| (it.dtype, it.columns())).expect("it was just found");
        if !matches!(dtype, Dtype::F8_E4M3 | Dtype::U8 | Dtype::I8 | Dtype::I32) {
            return Ok(None);
        }
        let columns = self.shape[1];
        ensure!(
            columns.is_multiple_of(SLAB_INPUTS),
            "the rows of {} are packed, and not a multiple of {SLAB_INPUTS}",
            self.name
        );
        Ok(Some(match dtype {
            _ if name == "qweight" => self.awq_or_gptq()?,
            Dtype::F8_E4M3 => self.fp8(name)?,
            Dtype::I8 if stored_columns == columns => {
                let codes = Codes::SignedRows(self.take(&[name], &[Dtype::I8], &self.shape.clone())?);
                self.integers(Encoding::Uint8, codes)?
            }
            Dtype::I32 => {
                let encoding = if stored_columns == columns / 4 { Encoding::Uint8 } else { Encoding::Uint4 };
                let codes = self.take(&[name], &[Dtype::I32], &[self.shape[0], columns * encoding.bits() / 32])?;
                self.integers(encoding, Codes::Rows(codes))?
            }
            _ => self.fp4(name)?,
        }))
    }

    /// With a scale for each slab of each row. `None` if it is not in fp8.
    pub fn take_fp8_rows(&mut self) -> anyhow::Result<Option<Packed>> {
        if self.peek("weight").is_none_or(|weight| weight.dtype != Dtype::F8_E4M3) {
            return Ok(None);
        }
        let [rows, columns] = self.shape;
        let codes = Codes::Rows(self.take(&["weight"], &[Dtype::F8_E4M3], &[rows, columns])?);
        let scales = self.take(&SCALES, &[&FLOATS[..], &EXPONENTS].concat(), &[rows, columns / SLAB_INPUTS])?;
        Ok(Some(self.packed(Encoding::Fp8, codes, Scales::Blocks(scales, [1, SLAB_INPUTS]))))
    }

    fn peek(&self, part: &str) -> Option<&Tensor> {
        self.tensors.get(&format!("{}.{part}", self.name))
    }

    /// By the first of these names that it has.
    fn take_any(&mut self, parts: &[&str]) -> anyhow::Result<(String, Tensor)> {
        let found = parts.iter().find_map(|part| self.tensors.remove_entry(&format!("{}.{part}", self.name)));
        found.with_context(|| {
            let others = String::from_iter(parts[1..].iter().map(|part| format!(", and so is .{part}")));
            format!("the tensor {}.{} is missing{others}", self.name, parts[0])
        })
    }

    fn take(&mut self, parts: &[&str], dtypes: &[Dtype], shape: &[usize]) -> anyhow::Result<Tensor> {
        let (name, tensor) = self.take_any(parts)?;
        tensor.expect(&name, dtypes, shape).map(|()| tensor)
    }

    fn packed(&self, encoding: Encoding, codes: Codes, scales: Scales) -> Packed {
        Packed { encoding, columns: self.shape[1], codes, scales, zero_points: ZeroPoints::Same(0), factors: None }
    }

    /// One for the whole matrix, or one for each row.
    fn factors(&self, (name, tensor): (String, Tensor), divides: bool) -> anyhow::Result<Option<Factors>> {
        let is_by_row = tensor.values() == self.shape[0] && tensor.shape.first() == Some(&self.shape[0]);
        ensure!(
            FLOATS.contains(&tensor.dtype) && (tensor.values() == 1 || is_by_row),
            "the tensor {name} is {:?} of {:?}, which fits no scales that config.json allows for {:?}",
            tensor.shape,
            tensor.dtype,
            self.shape
        );
        Ok(Some(Factors { tensor, divides }))
    }

    fn fp8(&mut self, name: &str) -> anyhow::Result<Packed> {
        let [rows, columns] = self.shape;
        let codes = Codes::Rows(self.take(&[name], &[Dtype::F8_E4M3], &[rows, columns])?);
        let (name, scales) = self.take_any(&SCALES)?;
        if let Some(block) = self.quantization.block {
            let shape = vec![rows.div_ceil(block[0]), columns.div_ceil(block[1])];
            // ModelOpt keeps the blocks' own two dimensions.
            let scales = if scales.shape == [shape[0], 1, shape[1], 1] {
                scales.clone().reshaped(shape.clone())
            } else {
                scales.clone()
            };
            if scales.shape == shape || ![1, rows].contains(&scales.values()) {
                scales.expect(&name, &[&FLOATS[..], &EXPONENTS].concat(), &shape)?;
                return Ok(self.packed(Encoding::Fp8, codes, Scales::Blocks(scales, block)));
            }
        }
        Ok(Packed {
            factors: self.factors((name, scales), false)?,
            ..self.packed(Encoding::Fp8, codes, Scales::Same(ONE))
        })
    }

    fn fp4(&mut self, name: &str) -> anyhow::Result<Packed> {
        let [rows, columns] = self.shape;
        let codes = Codes::Rows(self.take(&[name], &BYTES, &[rows, columns / 2])?);
        if self.peek("weight_scale").is_none_or(|scales| scales.dtype != Dtype::F8_E4M3) {
            let scales = self.take(&SCALES, &EXPONENTS, &[rows, columns / SLAB_INPUTS])?;
            return Ok(self.packed(Encoding::Fp4, codes, Scales::Blocks(scales, [1, SLAB_INPUTS])));
        }
        let scales = Scales::Bytes(self.take(&SCALES, &[Dtype::F8_E4M3], &[rows, columns / 16])?);
        let global = self.take_any(&["weight_scale_2", "weight_global_scale"])?;
        let divides = global.0.ends_with("weight_global_scale");
        Ok(Packed { factors: self.factors(global, divides)?, ..self.packed(Encoding::Nvfp4, codes, scales) })
    }

    /// As compressed-tensors has them.
    fn integers(&mut self, encoding: Encoding, codes: Codes) -> anyhow::Result<Packed> {
        let [rows, columns] = self.shape;
        let bits = encoding.bits();
        let is_signed = matches!(codes, Codes::SignedRows(_));
        let _ = self.take_any(&["weight_shape"]);
        let (name, scales) = self.take_any(&SCALES)?;
        let groups = if scales.values() == 1 { 1 } else { scales.columns() };
        let group = self.group_size(groups, "weight_g_idx")?;
        let mut packed = self.packed(encoding, codes, Scales::Same(ONE));
        if group == columns {
            packed.factors = self.factors((name, scales), false)?;
        } else {
            scales.expect(&name, &FLOATS, &[rows, groups])?;
            packed.scales = Scales::Blocks(scales, [1, group]);
        }
        packed.zero_points = ZeroPoints::Same(1 << (bits - 1));
        match self.take_any(&["weight_zero_point"]) {
            Ok((name, zeros)) if is_signed => {
                let mut bytes = vec![0; zeros.bytes() as usize];
                zeros.read(0, &mut bytes)?;
                ensure!(
                    bytes.iter().all(|byte| *byte == 0),
                    "the tensor {name} is not all zeros, which is not supported"
                );
            }
            Ok((name, words)) => {
                words.expect(&name, &[Dtype::I32], &[(rows * bits).div_ceil(32), groups])?;
                packed.zero_points = ZeroPoints::Each(Fields { words, bits, is_in_awq_order: false }, 0);
            }
            Err(_) => {}
        }
        Ok(packed)
    }

    /// Both store every tensor transposed.
    fn awq_or_gptq(&mut self) -> anyhow::Result<Packed> {
        let [rows, columns] = self.shape;
        let Some(layout) = self.quantization.qweights else {
            bail!("it has the tensor {}.qweight, and config.json names neither awq nor gptq", self.name)
        };
        let is_wide =
            layout != Qweights::Awq && self.peek("qweight").is_some_and(|it| it.shape.first() == Some(&(columns / 4)));
        let encoding = if is_wide { Encoding::Uint8 } else { Encoding::Uint4 };
        let bits = encoding.bits();
        let row_words = (rows * bits).div_ceil(32);
        let groups = self.peek("scales").and_then(|scales| scales.shape.first().copied()).unwrap_or(1);
        let group = self.group_size(groups, "g_idx")?;
        let scales = Scales::Blocks(self.take(&["scales"], &FLOATS, &[groups, rows])?.transposed(), [1, group]);
        let mut transposed =
            |name, shape: [usize; 2]| self.take(&[name], &[Dtype::I32], &shape).map(|it| it.transposed());
        let fields = |words| Fields { words, bits, is_in_awq_order: layout == Qweights::Awq };
        let zeros = fields(transposed("qzeros", [groups, row_words])?);
        let (codes, zero_offset) = match layout {
            Qweights::Awq => (Codes::Columns(fields(transposed("qweight", [columns, row_words])?)), 0),
            Qweights::Gptq { zero_offset } => {
                (Codes::Rows(transposed("qweight", [columns * bits / 32, rows])?), zero_offset)
            }
        };
        Ok(Packed { zero_points: ZeroPoints::Each(zeros, zero_offset), ..self.packed(encoding, codes, scales) })
    }

    /// The inputs in each of so many groups. If a tensor lists each input's group, they must be in order.
    fn group_size(&mut self, groups: usize, list: &str) -> anyhow::Result<usize> {
        let columns = self.shape[1];
        let stated = self.quantization.group.filter(|size| columns.div_ceil(*size) == groups);
        let size = stated.unwrap_or(columns / groups.max(1)).min(columns);
        ensure!(
            size > 0 && size.is_multiple_of(SLAB_INPUTS) && columns.div_ceil(size) == groups,
            "{} has {groups} groups of scales for {columns} inputs, and each must have a multiple of {SLAB_INPUTS}",
            self.name
        );
        if let Ok((name, listed)) = self.take_any(&[list]) {
            listed.expect(&name, &[Dtype::I32, Dtype::I64], &[columns])?;
            let is_in_order = (0..).zip(listed.read_indices()?).all(|(input, group)| group as usize == input / size);
            ensure!(is_in_order, "the tensor {name} scatters its groups over the inputs, which is not supported");
        }
        Ok(size)
    }
}
