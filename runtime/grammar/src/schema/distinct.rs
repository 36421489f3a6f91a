//! Narrows `uniqueItems` to what a grammar can check.
//!
//! A grammar cannot remember an item, but it can remember 63 bits. So all values are divided into that many classes,
//! and each class may come once.

use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};

use super::lark::MAX_PERMUTED;
use super::nodes::{FRACTION, INTEGER, STRING};
use super::shape::Shape;
use super::spelling::Spelling;
use super::{Flaw, Rules, numbers};

/// One more has the strings that are in none of these.
const STRING_CLASSES: u32 = MAX_PERMUTED as u32 - 2;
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
            let body = self.lark.terminal(body);
            let classes = string_classes(self.spelling());
            return Ok(Some(classes.iter().map(|class| self.quoted(&format!("{body} & /{class}/"))).collect()));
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
fn string_classes(spelling: Spelling) -> Vec<String> {
    let ascii = || (0x20..0x7f).filter(|letter| ![u32::from('"'), u32::from('\\')].contains(letter));
    let singles = |chosen: &mut dyn Iterator<Item = u32>| letters(chosen.map(|letter| (letter, letter)));
    // Alphabets letter by letter, and the large scripts in blocks.
    let blocks = || (0x80..0x800).map(|it| (it, it)).chain((0x800..0x1_0000).step_by(64).map(|it| (it, it + 63)));
    let rest = format!("{}*", spelling.any_letter());
    let mut not_ascii = singles(&mut ascii());
    not_ascii.negate();
    let mut remaining = not_ascii.clone();
    remaining.difference(&letters(blocks()));
    let class = |class: u32| {
        let is_own = move |hash: u32| hash % STRING_CLASSES == class;
        let mut starts = Vec::new();
        for first in ascii() {
            let seconds = singles(&mut ascii().filter(|second| is_own(27 * first + second)));
            starts.push(format!("\\x{first:02x}{}", Spelling::Raw.class(&seconds)));
        }
        let own_blocks = (0..).zip(blocks()).filter(|(index, _)| is_own(*index)).map(|(_, block)| block);
        starts.push(Spelling::Raw.class(&letters(own_blocks)));
        let alone = Spelling::Raw.class(&singles(&mut ascii().filter(|first| is_own(*first))));
        format!("(?:{}){rest}|{alone}(?:{}{rest})?", starts.join("|"), spelling.class(&not_ascii))
    };
    (0..STRING_CLASSES).map(class).chain([format!("(?:{}{rest})?", spelling.class(&remaining))]).collect()
}
