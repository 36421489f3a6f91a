//! Stands for an image in a message's text, through any joining of messages and through the chat template. No client
//! can guess one.

use std::sync::LazyLock;

/// Only letters and digits, which no template escapes.
static EDGE: LazyLock<String> = LazyLock::new(|| format!("x{:032x}x", fastrand::u128(..)));

pub enum Piece<'a> {
    Text(&'a str),
    /// Its number among the request's.
    Image(usize),
}

pub fn mark(image: usize) -> String {
    format!("{0}{image}{0}", *EDGE)
}

/// Whether an image is where these two meet, so that nothing need part them.
pub fn is_beside_mark(before: &str, after: &str) -> bool {
    before.ends_with(&*EDGE) || after.starts_with(&*EDGE)
}

/// No text is empty.
pub fn pieces(text: &str) -> impl Iterator<Item = Piece<'_>> {
    text.split(&*EDGE).enumerate().filter_map(|(index, piece)| match index % 2 {
        0 => (!piece.is_empty()).then_some(Piece::Text(piece)),
        _ => piece.parse().ok().map(Piece::Image),
    })
}
