//! Puts images into a prompt, as transformers' processors do.

use bulkhead_core::Image;
use bulkhead_models::ImageProcessor;

use super::marks::{Piece, mark, pieces};
use crate::error::Error;

pub struct ImageFormat {
    pub processor: ImageProcessor,
    /// The text of the placeholder, and that with whatever a template writes round it.
    pub token: String,
    pub as_in_template: String,
}

/// An image, and how many placeholders come before its own. A user's text may have some that stand for nothing.
pub struct Placeholder {
    image: usize,
    earlier: usize,
}

impl ImageFormat {
    /// For a message that the template gets as one string: writes out what it would have written for each image.
    pub fn spell_out(&self, text: &str) -> String {
        let spell = |piece| match piece {
            Piece::Text(text) => text.into(),
            Piece::Image(index) => mark(index) + &self.as_in_template,
        };
        pieces(text).map(spell).collect()
    }

    /// Takes the marks out of a rendered prompt. Each is for the next placeholder.
    pub fn find_placeholders(&self, prompt: &str) -> Result<(String, Vec<Placeholder>), Error> {
        let mut text = String::with_capacity(prompt.len());
        let mut found = Vec::<Placeholder>::new();
        let mut earlier = 0;
        let is_shown = |found: &[Placeholder], earlier| found.last().is_none_or(|last| last.earlier < earlier);
        for piece in pieces(prompt) {
            match piece {
                Piece::Text(piece) => {
                    earlier += piece.matches(&self.token).count();
                    text += piece;
                }
                Piece::Image(image) if is_shown(&found, earlier) => found.push(Placeholder { image, earlier }),
                Piece::Image(_) => return Err(not_shown()),
            }
        }
        if is_shown(&found, earlier) { Ok((text, found)) } else { Err(not_shown()) }
    }

    /// Gives each image its own number of tokens, and returns the images with their positions.
    pub fn expand(
        &self,
        tokens: &mut Vec<u32>,
        placeholders: &[Placeholder],
        decoded: &[Image],
    ) -> Result<Vec<Image>, Error> {
        let ImageProcessor { token, delimiters, template_has_delimiters, .. } = self.processor;
        let [before, after] = delimiters.map(|id| (!template_has_delimiters).then_some(id));
        let mut wanted = placeholders.iter().peekable();
        let mut placed = Vec::new();
        let mut seen = 0..;
        for id in std::mem::take(tokens) {
            let number = (id == token).then(|| seen.next()).flatten();
            let Some(own) = wanted.next_if(|next| Some(next.earlier) == number) else {
                tokens.push(id);
                continue;
            };
            let image = decoded.get(own.image).ok_or_else(not_shown)?;
            tokens.extend(before);
            let start = tokens.len() as u32;
            tokens.extend(image.positions.clone().map(|_| token).chain(after));
            placed.push(Image { positions: start..start + image.positions.end, ..image.clone() });
        }
        if wanted.next().is_none() { Ok(placed) } else { Err(not_shown()) }
    }
}

fn not_shown() -> Error {
    Error::invalid("messages", "this model's chat template does not show images")
}
