//! What transformers' image processors do, by a checkpoint's settings.

use anyhow::{Context, ensure};
use bulkhead_ops::Coordinates;
use serde_json::Value;

use super::resize::Pixels;
use crate::config::{only, optional};

/// Qwen's own default. A tower's attention grows with the square of it.
pub const MAX_TOKENS: usize = 16_384;
const BICUBIC: u8 = 3;

#[derive(Clone, Debug)]
pub struct ImageProcessor {
    /// The pixels along a patch's side, and the patches along a token's.
    pub(super) patch: usize,
    pub(super) merge: usize,
    pub(super) sizing: Sizing,
    pub most_tokens: usize,
    /// A channel's byte times its factor, plus its offset, is what the tower is given.
    pub(super) factors: [f32; 3],
    pub(super) offsets: [f32; 3],
    /// The placeholder's id.
    pub token: u32,
    /// The tokens before and after an image's own.
    pub delimiters: [u32; 2],
    /// Otherwise the processor adds them.
    pub template_has_delimiters: bool,
    /// See [`bulkhead_core::Image::is_bidirectional`].
    pub is_bidirectional: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Sizing {
    /// Qwen's: as near its own size as these numbers of pixels allow.
    Within { least: f64, most: f64 },
    /// Gemma's: as large as the tokens allow.
    Fill,
}

/// The factors and offsets. `normalisation` is the mean and the deviation, unless the settings have their own.
pub(super) fn read_scaling(settings: &Value, normalisation: Option<[[f32; 3]; 2]>) -> anyhow::Result<[[f32; 3]; 2]> {
    only(settings, "do_resize", true)?;
    only(settings, "resample", BICUBIC)?;
    let rescales = optional(settings, "do_rescale")?.unwrap_or(true);
    let scale = if rescales { optional(settings, "rescale_factor")?.unwrap_or(1.0 / 255.0) } else { 1.0 };
    let [mut mean, mut deviation] = [[0.0; 3], [1.0; 3]];
    if optional(settings, "do_normalize")?.unwrap_or(normalisation.is_some()) {
        let usual = normalisation.unwrap_or([mean, deviation]);
        mean = optional(settings, "image_mean")?.unwrap_or(usual[0]);
        deviation = optional(settings, "image_std")?.unwrap_or(usual[1]);
    }
    ensure!(deviation.iter().all(|it| *it > 0.0), "image_std must be positive");
    Ok([deviation.map(|it| scale / it), std::array::from_fn(|channel| -mean[channel] / deviation[channel])])
}

impl ImageProcessor {
    /// The pixels along a token's side.
    pub(super) fn unit(&self) -> usize {
        self.patch * self.merge
    }

    /// The width and the height that an image of this size is resized to.
    pub fn fit(&self, size: [u32; 2]) -> anyhow::Result<[u32; 2]> {
        const MAX_RATIO: f64 = 200.0;
        let [width, height] = size.map(f64::from);
        let unit = self.unit() as f64;
        let each = |units: &dyn Fn(f64) -> f64| [width, height].map(units);
        let tokens = match self.sizing {
            Sizing::Within { least, most } => {
                let is_usual = width.max(height) / width.min(height) <= MAX_RATIO;
                ensure!(is_usual, "one side is over {MAX_RATIO} times the other");
                let rounded = each(&|side| (side / unit).round_ties_even());
                match rounded[0] * rounded[1] * unit * unit {
                    area if area > most => {
                        each(&|side| (side / (width * height / most).sqrt() / unit).floor().max(1.0))
                    }
                    area if area < least => each(&|side| (side * (least / (width * height)).sqrt() / unit).ceil()),
                    _ => rounded,
                }
            }
            Sizing::Fill => {
                let most = self.most_tokens as f64;
                match each(&|side| ((most * unit * unit / (width * height)).sqrt() * side / unit).floor()) {
                    [_, 0.0] => [(width / height).floor().clamp(1.0, most), 1.0],
                    [0.0, _] => [1.0, (height / width).floor().clamp(1.0, most)],
                    both => both,
                }
            }
        };
        let (count, most) = (tokens[0] * tokens[1], self.most_tokens);
        let fitted = (count <= most as f64).then(|| tokens.map(|side| (side * unit) as u32));
        fitted.with_context(|| format!("it needs {count} tokens, and the limit is {most} (model.max_image_tokens)"))
    }

    /// The columns and rows of tokens of an image that has been resized.
    pub fn grid(&self, size: [u32; 2]) -> [u32; 2] {
        size.map(|side| side / self.unit() as u32)
    }

    /// Token after token, each with its own patches row by row.
    pub(super) fn patches(&self, size: [u32; 2]) -> impl Iterator<Item = Coordinates> + use<> {
        let [columns, rows] = self.grid(size);
        let merge = self.merge as u32;
        (0..columns * rows * merge * merge).map(move |index| {
            let (token, within) = (index / (merge * merge), index % (merge * merge));
            [0, token / columns * merge + within / merge, token % columns * merge + within % merge]
        })
    }

    /// A patch's values, pixel after pixel.
    pub(super) fn values<'a>(&'a self, image: Pixels<'a>, [_, row, column]: Coordinates) -> impl Iterator<Item = f32> {
        let start = move |line| {
            3 * ((row as usize * self.patch + line) * image.size[0] as usize + column as usize * self.patch)
        };
        let bytes = (0..self.patch).flat_map(move |line| &image.rgb[start(line)..][..3 * self.patch]);
        bytes.enumerate().map(|(index, byte)| f32::from(*byte) * self.factors[index % 3] + self.offsets[index % 3])
    }
}
