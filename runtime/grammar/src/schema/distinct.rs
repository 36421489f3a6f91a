//! Narrows `uniqueItems` to what a grammar can check.
//!
//! A grammar cannot remember an item, but it can remember 63 bits. So all values are divided into that many classes,
//! and each class may come once.

use std::ops::Range;

use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};

use super::nodes::{Count, FRACTION, INTEGER, STRING};
use super::shape::Shape;
use super::spelling::Spelling;
use super::{Flaw, Rules, numbers};

/// A string's class is that of its first letter with that of its second, where no two vowels are alike.
const FIRST_CLASSES: u32 = 7;
const SECOND_CLASSES: u32 = 9;
const STRING_CLASSES: u32 = FIRST_CLASSES * SECOND_CLASSES;
/// Where each script's letters begin, and how many go to a class: Latin with accents, Greek, Cyrillic, Arabic,
/// Devanagari, kana, Chinese and Hangul. With many more ranges, the lexer would pass its limit of work.
const SCRIPTS: [(u32, u32); 8] =
    [(0xc0, 1), (0x391, 1), (0x410, 1), (0x621, 1), (0x904, 1), (0x3041, 3), (0x4e00, 320), (0xac00, 177)];
const INTEGER_CLASSES: u32 = 50;

impl Rules<'_> {
    /// A terminal for each class. `None` unless the items can be strings or integers, or in a call must be.
    pub(super) fn distinct_items(&mut self, array: &Shape) -> Result<Option<Vec<String>>, Flaw> {
        let [item] = &self.nodes.shapes(&array.item(None))[..] else { return Ok(None) };
        let item = self.nodes.narrow(item.clone());
        let is_of_one_type = [STRING, INTEGER].contains(&item.kinds());
        if item.0.iter().any(|node| node.flaw.is_some()) || self.is_free && !is_of_one_type {
            return Ok(None);
        }
        if item.kinds() & STRING != 0 {
            let Some(body) = self.string(&item, self.spelling())? else { return Ok(None) };
            let classes = string_classes(self.spelling(), item.count(|node| node.length));
            // The lexer must search each intersection for a match, so one is written only where it is needed.
            let is_plain = item.0.iter().all(|node| node.patterns.is_empty() && node.unlike.is_empty());
            let within = match is_plain && self.nodes.values(&item).is_none() {
                true => String::new(),
                false => format!(" & {}", self.lark.terminal(body)),
            };
            return Ok(Some(classes.iter().map(|class| self.quoted(&format!("/{class}/{within}"))).collect()));
        }
        let is_number = item.kinds() & (INTEGER | FRACTION) != 0 && self.nodes.values(&item).is_none();
        let bounds: Option<Vec<_>> = item.bounds().map(|bound| bound.terminal()).collect();
        let Some(bounds) = bounds.filter(|_| is_number) else { return Ok(None) };
        let body = self.lark.terminal([vec![numbers::any(false, true)], bounds].concat().join(" & "));
        // By their last two digits.
        let class = |low| format!("{body} & /-?([0-9]*({low:02}|{})|{low})/", low + INTEGER_CLASSES);
        Ok(Some((0..INTEGER_CLASSES).map(|low| self.lark.terminal(class(low))).collect()))
    }
}

fn letters(ranges: impl IntoIterator<Item = (u32, u32)>) -> ClassUnicode {
    let range = |(first, last)| Some(ClassUnicodeRange::new(char::from_u32(first)?, char::from_u32(last)?));
    ClassUnicode::new(ranges.into_iter().filter_map(range))
}

/// By how they begin, where a model that is kept from one word can still choose another. That is the first two letters
/// in ASCII, and otherwise the first.
fn string_classes(spelling: Spelling, length: Count) -> Vec<String> {
    let ascii = || (0x20..0x7f).filter(|letter| ![u32::from('"'), u32::from('\\')].contains(letter));
    let singles = |chosen: &mut dyn Iterator<Item = u32>| letters(chosen.map(|letter| (letter, letter)));
    let blocks = |classes: Range<u32>| {
        letters(SCRIPTS.map(|(first, each)| (first + classes.start * each, first + classes.end * each - 1)))
    };
    let mut not_ascii = singles(&mut ascii());
    not_ascii.negate();
    let mut remaining = not_ascii.clone();
    remaining.difference(&blocks(0..STRING_CLASSES));
    let beginning_with = |start: String, letters: usize| {
        let most = length.most.map_or(Some(String::new()), |most| Some(most.checked_sub(letters)?.to_string()))?;
        Some(format!("{start}{}{{{},{most}}}", spelling.any_letter(), length.least.saturating_sub(letters)))
    };
    let class = |class: u32| {
        let of_ascii = |classes, own| Spelling::Raw.class(&singles(&mut ascii().filter(|it| it % classes == own)));
        let first = of_ascii(FIRST_CLASSES, class % FIRST_CLASSES);
        let second = of_ascii(SECOND_CLASSES, class / FIRST_CLASSES);
        let alone = of_ascii(STRING_CLASSES, class);
        let ways = [
            beginning_with(format!("{first}{second}"), 2),
            beginning_with(Spelling::Raw.class(&blocks(class..class + 1)), 1),
            beginning_with(format!("{alone}{}", spelling.class(&not_ascii)), 2),
            length.allows(1).then_some(alone),
            beginning_with(spelling.class(&remaining), 1).filter(|_| class == 0),
            (class == 0 && length.allows(0)).then(|| "(?:)".into()),
        ];
        Vec::from_iter(ways.into_iter().flatten()).join("|")
    };
    (0..STRING_CLASSES).map(class).filter(|class| !class.is_empty()).collect()
}
