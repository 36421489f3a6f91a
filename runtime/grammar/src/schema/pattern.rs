//! A schema's `pattern`: a search, with look-aheads at its start.

use std::cell::OnceCell;

use regex_automata::meta::Regex;
use regex_syntax::hir::{Hir, HirKind, Look};

use super::spelling::Spelling;
use crate::compiler::gist;

pub struct Pattern {
    /// Each with whether it must be found. The first must.
    searches: Vec<(Hir, bool)>,
    regexes: OnceCell<Vec<Option<Regex>>>,
}

/// Where a piece of a pattern stands, on one of its sides.
#[derive(Clone, Copy, PartialEq)]
enum Side {
    Inner,
    /// At the edge, with any text beyond it.
    Open,
    /// At the edge of the text.
    Anchored,
}

impl Pattern {
    pub fn parse(text: &str) -> Result<Self, String> {
        let parse = |regex: &str| {
            let hir = regex_syntax::parse(&crate::regex_to_lark(regex, "dw")).map_err(|error| gist(&error.to_string()));
            let hir = hir.map_err(|error| error.rsplit("error: ").next().unwrap_or_default().to_owned())?;
            spell(&hir, Spelling::Raw, [Side::Open; 2])
                .map(|_| hir)
                .ok_or("it has an anchor that is not at its edge".to_owned())
        };
        let (rest, look_aheads) = split_look_aheads(text);
        let searches =
            [(rest, true)].into_iter().chain(look_aheads).map(|(regex, is_wanted)| Ok((parse(&regex)?, is_wanted)));
        let searches =
            searches.collect::<Result<_, String>>().map_err(|cause| format!("its pattern {text:?}: {cause}"))?;
        Ok(Self { searches, regexes: OnceCell::new() })
    }

    pub fn matches(&self, text: &str) -> bool {
        let build = |(hir, _): &(Hir, bool)| Regex::builder().build_from_hir(hir).ok();
        let regexes = self.regexes.get_or_init(|| self.searches.iter().map(build).collect());
        let agrees = |(regex, (_, is_wanted)): (&Option<Regex>, &(Hir, bool))| {
            regex.as_ref().is_some_and(|regex| regex.is_match(text) == *is_wanted)
        };
        regexes.iter().zip(&self.searches).all(agrees)
    }

    /// As the body of a Lark terminal.
    pub fn to_lark(&self, spelling: Spelling) -> String {
        let search = |(hir, is_wanted): &(Hir, bool)| {
            let (sign, spelling) = if *is_wanted { ("", spelling) } else { ("~", spelling.in_every_way()) };
            format!("{sign}/(?:{})/", spell(hir, spelling, [Side::Open; 2]).expect("that was tried when it was parsed"))
        };
        Vec::from_iter(self.searches.iter().map(search)).join(" & ")
    }
}

/// `^(?!a)(?=b)c` is `^c`, and not `^(?:a)`, and `^(?:b)`. One with alternatives at its top is left whole.
fn split_look_aheads(text: &str) -> (String, Vec<(String, bool)>) {
    let (Some(mut rest), mut found) = (text.strip_prefix('^'), Vec::new()) else { return (text.into(), Vec::new()) };
    while let Some((body, is_wanted)) =
        rest.strip_prefix("(?=").zip(Some(true)).or(rest.strip_prefix("(?!").zip(Some(false)))
        && let Some(end) = find_outside_groups(body, ')')
    {
        found.push((format!("^(?:{})", &body[..end]), is_wanted));
        rest = &body[end + 1..];
    }
    if find_outside_groups(rest, '|').is_some() { (text.into(), Vec::new()) } else { (format!("^{rest}"), found) }
}

fn find_outside_groups(regex: &str, wanted: char) -> Option<usize> {
    let mut letters = regex.char_indices();
    let mut depth = 0;
    let mut in_class = false;
    while let Some((at, letter)) = letters.next() {
        match letter {
            '\\' => _ = letters.next(),
            '[' | ']' => in_class = letter == '[',
            _ if in_class => {}
            _ if letter == wanted && depth == 0 => return Some(at),
            '(' => depth += 1,
            ')' => depth -= 1,
            _ => {}
        }
    }
    None
}

/// A regex for the whole of each text in which `hir` is found.
fn spell(hir: &Hir, spelling: Spelling, sides @ [left, right]: [Side; 2]) -> Option<String> {
    let beyond = |side| if side == Side::Open { format!("{}*", spelling.any_letter()) } else { String::new() };
    let is = |hir: &Hir, look| *hir.kind() == HirKind::Look(look);
    let own = match hir.kind() {
        HirKind::Capture(group) => return spell(&group.sub, spelling, sides),
        HirKind::Alternation(cases) => {
            let cases = cases.iter().map(|case| spell(case, spelling, sides)).collect::<Option<Vec<_>>>()?;
            return Some(format!("(?:{})", cases.join("|")));
        }
        HirKind::Concat(parts) => {
            let mut parts = &parts[..];
            let [mut left, mut right] = sides;
            while let [first, rest @ ..] = parts
                && is(first, Look::Start)
                && left != Side::Inner
            {
                parts = rest;
                left = Side::Anchored;
            }
            while let [rest @ .., last] = parts
                && is(last, Look::End)
                && right != Side::Inner
            {
                parts = rest;
                right = Side::Anchored;
            }
            let side = |is_at_edge, side| if is_at_edge { side } else { Side::Inner };
            let part = |(at, part)| spell(part, spelling, [side(at == 0, left), side(at + 1 == parts.len(), right)]);
            return if parts.is_empty() {
                Some(beyond(left) + &beyond(right))
            } else {
                parts.iter().enumerate().map(part).collect()
            };
        }
        HirKind::Look(Look::Start) if left != Side::Inner => return Some(beyond(right)),
        HirKind::Look(Look::End) if right != Side::Inner => return Some(beyond(left)),
        HirKind::Look(_) => return None,
        HirKind::Empty => String::new(),
        HirKind::Literal(literal) => spelling.text(str::from_utf8(&literal.0).ok()?),
        HirKind::Class(regex_syntax::hir::Class::Unicode(class)) => spelling.class(class),
        HirKind::Class(regex_syntax::hir::Class::Bytes(class)) => spelling.class(&class.to_unicode_class()?),
        HirKind::Repetition(repeated) => {
            let most = repeated.max.map(|most| most.to_string()).unwrap_or_default();
            format!("(?:{}){{{},{most}}}", spell(&repeated.sub, spelling, [Side::Inner; 2])?, repeated.min)
        }
    };
    Some(beyond(left) + &own + &beyond(right))
}
