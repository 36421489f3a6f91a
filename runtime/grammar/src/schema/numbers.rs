//! Terminals for JSON numbers within bounds, exact in every decimal digit, with or without an exponent.
//!
//! llguidance's own ranges leave out some numbers and let in others, such as the 0 of `exclusiveMinimum: 0`.

use std::ops::RangeInclusive;

/// Beyond these, a reader of JSON may round a number to 0 or to infinity.
const EXPONENTS: RangeInclusive<i32> = -99..=99;
const WHOLE: &str = "(0|[1-9][0-9]*)";

/// A number of a schema. A whole one is kept exactly, since a bound may be the largest integer of 64 bits.
#[derive(Clone, Copy, Debug)]
pub struct Decimal {
    pub value: f64,
    whole: Option<i128>,
}

#[derive(Clone, Copy, Debug)]
pub enum Bound {
    Minimum(Decimal),
    ExclusiveMinimum(Decimal),
    Maximum(Decimal),
    ExclusiveMaximum(Decimal),
    MultipleOf(Decimal),
}

impl Decimal {
    pub fn of(number: &serde_json::Number) -> Self {
        Self { value: number.as_f64().unwrap_or_default(), whole: number.as_i128() }
    }

    /// With no sign and no exponent.
    fn digits(self) -> String {
        self.whole.map_or_else(|| self.value.abs().to_string(), |whole| whole.abs().to_string())
    }

    /// `None` for 0.
    fn scientific(self) -> Option<(String, i32)> {
        let text = self.whole.map_or_else(|| format!("{:e}", self.value.abs()), |whole| format!("{:e}", whole.abs()));
        let (mantissa, exponent) = text.split_once('e').filter(|_| self.value != 0.0)?;
        Some((mantissa.into(), exponent.parse().ok()?))
    }

    /// Every spelling of it.
    pub fn terminal(self) -> String {
        format!("{} ({})", if self.value < 0.0 { r#""-""# } else { r#""""# }, self.same_size())
    }

    fn same_size(self) -> String {
        let padded =
            |text: &str| if text.contains('.') { text.replace('.', r"\.") + "0*" } else { format!(r"{text}(\.0+)?") };
        let scientific =
            self.scientific().and_then(|(mantissa, power)| Some(padded(&mantissa) + &exponent(power..=power)?));
        format!("/{}/", Vec::from_iter([padded(&self.digits())].into_iter().chain(scientific)).join("|"))
    }

    /// The unsigned numbers that are no smaller than its size.
    fn at_least_its_size(self) -> String {
        let digits = self.digits();
        let whole_digits = digits.find('.').unwrap_or(digits.len());
        let longer = format!(r"/[0-9]{{{},}}(\.[0-9]+)?/", whole_digits + 1);
        let as_long = format!(r"(/[0-9]{{{whole_digits}}}(\.[0-9]+)?/ & /{}/)", sorts_no_earlier(&digits));
        let (mantissa, power) = self.scientific().unwrap_or((String::new(), EXPONENTS.start() - 1));
        let higher_power = exponent(power + 1..=*EXPONENTS.end()).map(|higher| format!("/[0-9.]+{higher}/"));
        let same_power = exponent(power..=power).map(|same| format!("/{}{same}/", sorts_no_earlier(&mantissa)));
        Vec::from_iter([longer, as_long].into_iter().chain(higher_power).chain(same_power)).join(" | ")
    }

    /// The numbers that are greater, and with `or_equal` itself too.
    fn above(self, or_equal: bool) -> String {
        let at_least = format!("({})", self.at_least_its_size());
        let larger = format!("({at_least} & ~({}))", self.same_size());
        match (self.value < 0.0, or_equal) {
            (false, true) if self.value == 0.0 => format!(r#"{at_least} | "-" {}"#, self.same_size()),
            (false, true) => at_least,
            (false, false) => larger,
            (true, _) => format!(r#"/[0-9].*/ | "-" (/[0-9].*/ & ~{})"#, if or_equal { larger } else { at_least }),
        }
    }

    /// Its multiples, if it is a power of ten.
    fn multiples(self) -> Option<String> {
        match self.scientific().filter(|(mantissa, _)| mantissa == "1")?.1 {
            zeros @ 0.. => Some(format!(r"/-?(0|[1-9][0-9]*0{{{zeros}}})(\.0+)?/")),
            power => Some(format!(r"/-?{WHOLE}(\.[0-9]{{1,{}}}0*)?/", -power)),
        }
    }
}

impl Bound {
    pub fn allows(self, number: f64) -> bool {
        match self {
            Self::Minimum(bound) => number >= bound.value,
            Self::ExclusiveMinimum(bound) => number > bound.value,
            Self::Maximum(bound) => number <= bound.value,
            Self::ExclusiveMaximum(bound) => number < bound.value,
            Self::MultipleOf(unit) => ((number / unit.value).round() - number / unit.value).abs() < 1e-9,
        }
    }

    /// To be intersected with [`any`]. `None` for a multiple of anything but a power of ten.
    pub fn terminal(self) -> Option<String> {
        Some(match self {
            Self::Minimum(bound) => format!("({})", bound.above(true)),
            Self::ExclusiveMinimum(bound) => format!("({})", bound.above(false)),
            Self::Maximum(bound) => format!("~({})", bound.above(false)),
            Self::ExclusiveMaximum(bound) => format!("~({})", bound.above(true)),
            Self::MultipleOf(unit) => unit.multiples()?,
        })
    }
}

/// With bounds, a number that has an exponent has one digit before its point, as programs write it.
pub fn any(has_fractions: bool, is_bounded: bool) -> String {
    match (has_fractions, is_bounded) {
        (false, _) => format!("/-?{WHOLE}/"),
        (true, false) => format!(r"/-?{WHOLE}(\.[0-9]+)?([eE][+-]?[0-9]+)?/"),
        (true, true) => format!(r"/-?({WHOLE}(\.[0-9]+)?|[1-9](\.[0-9]+)?[eE][+-]?[0-9]{{1,2}})/"),
    }
}

/// Of the texts whose point is at the same place, these are the numbers that are no smaller.
fn sorts_no_earlier(digits: &str) -> String {
    let significant = digits.trim_end_matches(['0', '.']).as_bytes();
    let mut cases = Vec::new();
    let mut prefix = String::new();
    // A run at a time, since a tiny number has hundreds of zeros.
    for run in significant.chunk_by(|a, b| a == b) {
        let digit = char::from(run[0]);
        if digit.is_ascii_digit() && digit < '9' {
            cases.push(format!("{prefix}{digit}{{0,{}}}[{}-9]", run.len() - 1, char::from(run[0] + 1)));
        }
        prefix += &format!("[{digit}]{{{}}}", run.len());
    }
    cases.push(prefix);
    format!("({})[0-9.]*", cases.join("|"))
}

/// `None` if no exponent is in that range.
fn exponent(powers: RangeInclusive<i32>) -> Option<String> {
    let [first, last] = [*powers.start().max(EXPONENTS.start()), *powers.end().min(EXPONENTS.end())];
    let sizes = |sign: &str, least: i32, most: i32| {
        let decade = |tens: i32| {
            let tens_digit = if tens == 0 { "0?".into() } else { tens.to_string() };
            format!("{tens_digit}[{}-{}]", (least - 10 * tens).max(0), (most - 10 * tens).min(9))
        };
        (least <= most).then(|| format!("{sign}({})", Vec::from_iter((least / 10..=most / 10).map(decade)).join("|")))
    };
    let signs = [sizes(r"\+?", first.max(0), last), sizes("-", (-last).max(0), -first)];
    (first <= last).then(|| format!("[eE]({})", Vec::from_iter(signs.into_iter().flatten()).join("|")))
}
