//! The patterns in which formats are described.
//!
//! A pattern is the text as a model writes it, with `$NAME` for a tool's name and `$ID` for a word that is of no
//! interest. Any white space in it stands for any amount, or none. So does `~`, where models usually write none.

use crate::limits::{REQUEST_ID_BYTES, is_plain_byte};

pub const NAME: &str = "$NAME";
pub const ID: &str = "$ID";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Piece<'a> {
    Text(&'a str),
    Space,
    Name,
    Id,
}

#[derive(Debug, PartialEq)]
pub enum Match<'a> {
    No,
    /// More text may yet make it match.
    Incomplete,
    Complete {
        name: Option<&'a str>,
        rest: &'a str,
    },
}

pub fn is_space(letter: char) -> bool {
    letter == '~' || letter.is_whitespace()
}

/// The first piece, and what follows it.
pub fn split_first(pattern: &str) -> Option<(Piece<'_>, &str)> {
    let placeholder = |(name, piece): (&str, _)| Some((piece, pattern.strip_prefix(name)?));
    if pattern.starts_with(is_space) {
        return Some((Piece::Space, pattern.trim_start_matches(is_space)));
    }
    [(NAME, Piece::Name), (ID, Piece::Id)].into_iter().find_map(placeholder).or_else(|| {
        let (text, rest) = pattern.split_at(pattern.find(|it| it == '$' || is_space(it)).unwrap_or(pattern.len()));
        (!text.is_empty()).then_some((Piece::Text(text), rest))
    })
}

pub fn pieces(mut pattern: &str) -> impl Iterator<Item = Piece<'_>> {
    std::iter::from_fn(move || split_first(pattern).inspect(|(_, rest)| pattern = rest).map(|(piece, _)| piece))
}

/// What comes before a placeholder such as `$ARGS`, and what comes after it.
pub fn around<'a>(pattern: &'a str, placeholder: &str) -> [&'a str; 2] {
    let (before, after) = pattern.split_once(placeholder).unwrap_or((pattern, ""));
    [before, after].map(|part| part.trim_matches(is_space))
}

/// Matches the start of `text`.
pub fn read<'a>(pattern: &str, text: &'a str, is_tool: &dyn Fn(&str) -> bool) -> Match<'a> {
    let Some((piece, after)) = split_first(pattern) else { return Match::Complete { name: None, rest: text } };
    match piece {
        Piece::Space => read(after, text.trim_start(), is_tool),
        Piece::Text(expected) => match text.strip_prefix(expected) {
            Some(rest) => read(after, rest, is_tool),
            None if expected.starts_with(text) => Match::Incomplete,
            None => Match::No,
        },
        Piece::Name | Piece::Id => {
            let longest = text.bytes().take_while(|byte| is_plain_byte(*byte)).count();
            if longest == text.len() {
                return if longest <= 2 * REQUEST_ID_BYTES { Match::Incomplete } else { Match::No };
            }
            // What follows a name may begin with letters that a name could have.
            let shortest = if after.is_empty() { longest.max(1) } else { 1 };
            let words = (shortest..=longest).rev().map(|length| text.split_at(length));
            let mut outcomes = words.filter(|(word, _)| piece == Piece::Id || is_tool(word)).map(|(word, rest)| {
                match read(after, rest, is_tool) {
                    Match::Complete { rest, .. } if piece == Piece::Name => Match::Complete { name: Some(word), rest },
                    outcome => outcome,
                }
            });
            outcomes.find(|outcome| *outcome != Match::No).unwrap_or(Match::No)
        }
    }
}

/// As a model usually writes it.
pub fn write(pattern: &str) -> String {
    pattern.replace('~', "")
}
