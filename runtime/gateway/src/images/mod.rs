//! A request's images: from what the client gave, to pixels at the model's size and their places among the tokens.

mod decode;
mod fetch;
mod marks;
mod placement;

use bulkhead_core::Image;
pub use decode::decode_all;
pub use fetch::fetch_all;
pub use marks::{Piece, is_beside_mark, mark, pieces};
pub use placement::{ImageFormat, Placeholder};

use crate::error::Error;
use crate::limits;

/// Where a message has an image, its text has a [`mark`].
#[derive(Default)]
pub struct Images {
    given: Vec<GivenImage>,
    /// One for each that was given, with positions from 0.
    pub decoded: Vec<Image>,
}

struct GivenImage {
    /// The field that it came in.
    param: String,
    source: Source,
    is_in_result: bool,
}

pub enum Source {
    Url(String),
    Base64(String),
    Fetched(Vec<u8>),
}

impl Images {
    /// Returns its mark.
    pub fn add(&mut self, param: String, source: Source, is_in_result: bool) -> String {
        let source = match source {
            Source::Url(url) if url.get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:")) => {
                Source::Base64(url.split_once(',').map_or("", |(_, data)| data).into())
            }
            other => other,
        };
        self.given.push(GivenImage { param, source, is_in_result });
        mark(self.given.len() - 1)
    }

    pub fn is_empty(&self) -> bool {
        self.given.is_empty()
    }

    pub fn has_urls(&self) -> bool {
        self.given.iter().any(|image| matches!(image.source, Source::Url(_)))
    }

    /// For a model that reads only text, those that tools returned are dropped. A result stays in the history, so
    /// refusing it would end the agent's whole session.
    pub fn check(&mut self, format: &Result<ImageFormat, String>) -> Result<(), Error> {
        if let Err(why) = format {
            if let Some(GivenImage { param, .. }) = self.given.iter().find(|image| !image.is_in_result) {
                return Err(Error::invalid(
                    param,
                    format!("{param} is an image, and this model reads only text: {why}"),
                ));
            }
            self.given.clear();
        }
        let (count, most) = (self.given.len(), limits::IMAGES);
        if count > most {
            let message = format!("the request has {count} images, and the limit is {most}");
            return Err(Error { code: "invalid_image", ..Error::invalid("messages", message) });
        }
        Ok(())
    }
}
