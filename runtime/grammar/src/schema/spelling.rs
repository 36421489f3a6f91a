//! Regexes for the ways in which a letter can be written.

use std::fmt::Write;
use std::ops::RangeInclusive;

use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};

const SHORT_ESCAPES: [(char, char); 8] =
    [('"', '"'), ('\\', '\\'), ('/', '/'), ('\u{8}', 'b'), ('\u{c}', 'f'), ('\n', 'n'), ('\r', 'r'), ('\t', 't')];

#[derive(Clone, Copy, PartialEq)]
pub enum Spelling {
    /// As it is.
    Raw,
    /// Inside a JSON string, with the escapes that writers of JSON use. A model that is held to a letter which it did
    /// not want is then not offered `\u0061` as well.
    Json,
    /// With every escape. It is for what a string must not be.
    EveryJson,
}

fn class_of(ranges: &[(char, char)]) -> ClassUnicode {
    ClassUnicode::new(ranges.iter().map(|&(first, last)| ClassUnicodeRange::new(first, last)))
}

impl Spelling {
    pub fn in_every_way(self) -> Self {
        if self == Self::Raw { self } else { Self::EveryJson }
    }

    pub fn any_letter(self) -> String {
        self.class(&class_of(&[('\0', char::MAX)]))
    }

    pub fn text(self, text: &str) -> String {
        let letter = |letter: char| match letter.is_ascii_alphanumeric() && self != Self::EveryJson {
            true => letter.to_string(),
            false => self.class(&class_of(&[(letter, letter)])),
        };
        text.chars().map(letter).collect()
    }

    /// One letter of these.
    pub fn class(self, class: &ClassUnicode) -> String {
        if self == Self::Raw {
            return brackets(class).unwrap_or_else(|| r"[^\s\S]".into());
        }
        let mut plain = class.clone();
        let mut escaped = class.clone();
        plain.difference(&class_of(&[('\0', '\x1f'), ('"', '"'), ('\\', '\\')]));
        if self == Self::Json && class.is_ascii() {
            escaped.intersect(&class_of(&[('\0', '\x1f'), ('&', '\''), ('<', '>'), ('\x7f', '\x7f')]));
        }
        let has = |letter: &char| class.iter().any(|range| (range.start()..=range.end()).contains(letter));
        let short: Vec<_> = SHORT_ESCAPES.iter().filter(|(letter, _)| has(letter)).map(|&(_, it)| (it, it)).collect();
        let numbered: Vec<_> =
            escaped.iter().flat_map(|range| units(range.start().into()..=range.end().into())).collect();
        let ways = [
            brackets(&plain),
            brackets(&class_of(&short)).map(|letters| format!(r"\\{letters}")),
            (!numbered.is_empty()).then(|| format!(r"\\u(?:{})", numbered.join("|"))),
        ];
        match &Vec::from_iter(ways.into_iter().flatten())[..] {
            [] => Self::Raw.class(class),
            ways => format!("(?:{})", ways.join("|")),
        }
    }
}

fn brackets(class: &ClassUnicode) -> Option<String> {
    let mut ranges = String::new();
    for range in class.iter() {
        let _ = write!(ranges, r"\x{{{:x}}}", u32::from(range.start()));
        if range.end() != range.start() {
            let _ = write!(ranges, r"-\x{{{:x}}}", u32::from(range.end()));
        }
    }
    (!ranges.is_empty()).then(|| format!("[{ranges}]"))
}

/// What follows the first `\u` of these letters. Those past 16 bits take a pair.
fn units(letters: RangeInclusive<u32>) -> Vec<String> {
    let within = |first: u32, last: u32| first.max(*letters.start())..=last.min(*letters.end());
    let mut ways: Vec<_> = [within(0, 0xd7ff), within(0xe000, 0xffff)].into_iter().flat_map(|it| hex(it, 4)).collect();
    let beyond = within(0x1_0000, 0x10_ffff);
    if !beyond.is_empty() {
        for (high, low) in blocks(beyond.start() - 0x1_0000..=beyond.end() - 0x1_0000, 0x400) {
            let unit = |range: RangeInclusive<u32>, base| hex(base + range.start()..=base + range.end(), 4).join("|");
            ways.push(format!(r"(?:{})\\u(?:{})", unit(high, 0xd800), unit(low, 0xdc00)));
        }
    }
    ways
}

fn hex(numbers: RangeInclusive<u32>, digits: u32) -> Vec<String> {
    let Some(rest) = digits.checked_sub(1) else { return vec![String::new()] };
    let ways = |(first, others): (RangeInclusive<u32>, _)| {
        let letters = first.filter_map(|digit| char::from_digit(digit, 16));
        let first: String =
            letters.flat_map(|it| [Some(it), it.is_alphabetic().then(|| it.to_ascii_uppercase())]).flatten().collect();
        hex(others, rest).into_iter().map(move |others| format!("[{first}]{others}"))
    };
    blocks(numbers, 16_u32.pow(rest)).into_iter().flat_map(ways).collect()
}

/// Cuts numbers into at most three blocks. Each has every one of its quotients with every one of its remainders.
fn blocks(numbers: RangeInclusive<u32>, unit: u32) -> Vec<(RangeInclusive<u32>, RangeInclusive<u32>)> {
    let first = *numbers.start();
    let last = *numbers.end();
    if numbers.is_empty() {
        return Vec::new();
    }
    if first / unit == last / unit {
        return vec![(first / unit..=last / unit, first % unit..=last % unit)];
    }
    let whole_from = first.div_ceil(unit);
    let whole_until = (last + 1) / unit;
    let head = (!first.is_multiple_of(unit)).then(|| (first / unit..=first / unit, first % unit..=unit - 1));
    let whole = (whole_from < whole_until).then(|| (whole_from..=whole_until - 1, 0..=unit - 1));
    let tail = (!(last + 1).is_multiple_of(unit)).then(|| (last / unit..=last / unit, 0..=last % unit));
    [head, whole, tail].into_iter().flatten().collect()
}
