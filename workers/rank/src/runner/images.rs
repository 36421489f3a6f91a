//! Puts a sequence's images into a step: their features, and the coordinates of its rows.

use std::ops::Range;

use bulkhead_core::Image;
use bulkhead_models::{Features, ImageEncoder, Pixels, Vision};
use bulkhead_ops::{Batch, Coordinates, Halt, NO_TOKEN};

/// The image that a sequence's last chunk ended in, by its first position.
#[derive(Default)]
pub struct Unfinished(Option<(u32, Features)>);

/// For the batch's last span.
pub fn add_to(
    batch: &mut Batch,
    images: &[Image],
    encoder: &mut dyn ImageEncoder,
    unfinished: &mut Unfinished,
) -> Result<(), Halt> {
    let span = batch.spans.last_mut().expect("it has just been added");
    let positions = span.positions.start as u32..span.positions.end as u32;
    let first_row = batch.tokens.len() - positions.len();
    span.is_image = images.iter().any(|image| image.is_bidirectional && image.overlaps(&positions));
    if encoder.vision().has_coordinates() {
        let plain = Vec::from_iter(batch.all_coordinates().take(first_row).skip(batch.coordinates.len()));
        let own = positions.clone().map(|position| coordinates(images, encoder.vision(), position));
        batch.coordinates.extend(plain.into_iter().chain(own));
    }
    let width = encoder.vision().output;
    for image in images.iter().filter(|image| image.overlaps(&positions)) {
        let Range { start, end } = image.positions;
        let features = match unfinished.0.take() {
            Some((known, features)) if known == start => features,
            _ => encoder.encode(Pixels { size: [image.width, image.height], rgb: &image.pixels })?,
        };
        let shown = start.max(positions.start)..end.min(positions.end);
        let row = first_row + (shown.start - positions.start) as usize;
        batch.tokens[row..][..shown.len()].fill(NO_TOKEN);
        batch.features.resize(features.len(), Vec::new());
        for (all, own) in batch.features.iter_mut().zip(&features) {
            all.resize(row * width, 0.0);
            all.extend(&own[(shown.start - start) as usize * width..][..shown.len() * width]);
        }
        unfinished.0 = (shown.end < end).then_some((start, features));
    }
    Ok(())
}

/// An image takes up as many positions as its longer side has tokens.
fn coordinates(images: &[Image], vision: &Vision, position: u32) -> Coordinates {
    let mut saved = 0;
    for image in images.iter().take_while(|image| image.positions.start <= position) {
        let [columns, rows] = vision.processor.grid([image.width, image.height]);
        if position < image.positions.end {
            let (corner, index) = (image.positions.start - saved, position - image.positions.start);
            return [corner, corner + index / columns, corner + index % columns];
        }
        saved += columns * rows - columns.max(rows);
    }
    [position - saved; 3]
}
