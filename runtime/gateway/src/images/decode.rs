//! Decodes images, and resizes them for the model.

use std::io::Cursor;

use anyhow::{Context, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use bulkhead_core::Image;
use bulkhead_models::{ImageProcessor, Pixels};
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader};
use sha2::{Digest, Sha256};

use super::{GivenImage, Images, Source};
use crate::error::Error;
use crate::limits::{DECODED_IMAGE_BYTES, GIVEN_PIXELS, RESIZED_PIXELS};

/// Of a request's images so far.
#[derive(Default)]
struct Totals {
    given: u64,
    resized: u64,
}

/// It may take seconds.
pub fn decode_all(images: &mut Images, processor: &ImageProcessor) -> Result<(), Error> {
    let mut totals = Totals::default();
    for GivenImage { param, source, .. } in std::mem::take(&mut images.given) {
        let unusable = |error| Error {
            code: "invalid_image",
            ..Error::invalid(&param, format!("{param} cannot be used: {error:#}"))
        };
        images.decoded.push(decode(source, processor, &mut totals).map_err(unusable)?);
    }
    Ok(())
}

fn decode(source: Source, processor: &ImageProcessor, totals: &mut Totals) -> anyhow::Result<Image> {
    let file = match source {
        Source::Base64(mut text) => {
            text.retain(|letter| !letter.is_ascii_whitespace() && letter != '=');
            STANDARD_NO_PAD.decode(text).context("its data is not base64")?
        }
        Source::Fetched(file) => file,
        Source::Url(_) => bail!("it has not been fetched"),
    };
    let mut reader = ImageReader::new(Cursor::new(&file)).with_guessed_format()?;
    ensure!(reader.format().is_some_and(|format| format.reading_enabled()), "it is not a PNG, JPEG, WebP or GIF file");
    ensure!(reader.format() != Some(ImageFormat::Jpeg) || is_whole_jpeg(&file), "it is cut short");
    let mut limits = image::Limits::default();
    limits.max_alloc = Some(DECODED_IMAGE_BYTES);
    reader.limits(limits);
    let mut decoder = reader.into_decoder()?;
    let (width, height) = decoder.dimensions();
    let area = |width, height| u64::from(width) * u64::from(height);
    ensure!(area(width, height) > 0, "it has no pixels");
    ensure!(
        decoder.total_bytes().max(3 * area(width, height)) <= DECODED_IMAGE_BYTES,
        "its {width} by {height} pixels take more than the limit of {} MiB",
        DECODED_IMAGE_BYTES >> 20
    );
    totals.given += area(width, height);
    ensure!(totals.given <= GIVEN_PIXELS, "the request's images have over {GIVEN_PIXELS} pixels together");

    let orientation = decoder.orientation()?;
    let mut given = DynamicImage::from_decoder(decoder)?;
    given.apply_orientation(orientation);
    let given = given.into_rgb8();
    let [width, height] = processor.fit([given.width(), given.height()])?;
    totals.resized += area(width, height);
    ensure!(
        totals.resized <= RESIZED_PIXELS,
        "at the model's size, the request's images have over {RESIZED_PIXELS} pixels together"
    );
    let pixels = Pixels { size: [given.width(), given.height()], rgb: &given }.resize([width, height]);
    let digest = Sha256::new().chain_update(width.to_le_bytes()).chain_update(&pixels).finalize();
    Ok(Image {
        positions: 0..processor.grid([width, height]).iter().product(),
        width,
        height,
        pixels: pixels.into(),
        digest: std::array::from_fn(|word| u32::from_le_bytes(digest.as_chunks().0[word])),
        is_bidirectional: processor.is_bidirectional,
    })
}

/// The decoder fills in what is missing without a word. The segments before the first scan are passed over, since a
/// thumbnail in one has an end marker of its own.
fn is_whole_jpeg(file: &[u8]) -> bool {
    let mut rest = file.get(2..).unwrap_or_default();
    loop {
        rest = match rest {
            [0xff, 0xda, scans @ ..] => return scans.windows(2).any(|pair| pair == [0xff, 0xd9]),
            [0xff, 0xc0..=0xfe, high, low, ..] => {
                rest.get(2 + usize::from(u16::from_be_bytes([*high, *low]))..).unwrap_or_default()
            }
            [_padding, after @ ..] => after,
            [] => return false,
        };
    }
}
