//! The numbers that Engram's hashes take. No checkpoint holds them: they follow from config.json and the tokenizer.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, anyhow};
use tokenizers::normalizers::{Lowercase, NFD, NFKC, Sequence, StripAccents};
use tokenizers::{NormalizedString, Normalizer, Tokenizer};

use crate::config::read_json;

/// For each token. Classes are numbered as they first come up.
pub fn token_classes(tokenizer: &Path) -> anyhow::Result<Vec<u32>> {
    let tokenizer: Tokenizer = read_json(tokenizer)?
        .to_string()
        .parse()
        .map_err(|error| anyhow!("{} is not a valid tokenizer: {error}", tokenizer.display()))?;
    let mut numbers = HashMap::new();
    let class = |token| {
        let text = tokenizer.decode(&[token], false).map_err(anyhow::Error::from_boxed)?;
        let key = match text.contains(char::REPLACEMENT_CHARACTER) {
            true => tokenizer.id_to_token(token).context("the tokenizer's ids have a gap")?,
            false => folded(&text)?,
        };
        let next = numbers.len() as u32;
        Ok(*numbers.entry(key).or_insert(next))
    };
    (0..tokenizer.get_vocab_size(true) as u32).map(class).collect()
}

/// With no case, no accents, and single spaces between its words. A text of which nothing is left stays as it is.
fn folded(text: &str) -> anyhow::Result<String> {
    let mut plain = NormalizedString::from(text);
    let steps = Sequence::new(vec![NFKC.into(), NFD.into(), StripAccents.into(), Lowercase.into()]);
    steps.normalize(&mut plain).map_err(anyhow::Error::from_boxed)?;
    let words = Vec::from_iter(plain.get().split([' ', '\t', '\r', '\n']).filter(|word| !word.is_empty())).join(" ");
    // DeepSeek's code holds a lone space in this private character, and so turns any other into a space too.
    Ok(match words.trim().replace('\u{e000}', " ") {
        _ if words.is_empty() && !plain.is_empty() => " ".into(),
        words if words.is_empty() => text.into(),
        words => words,
    })
}

/// Each head of each layer has the next one's number of rows.
pub fn primes_from(least: usize) -> impl Iterator<Item = usize> {
    (least.max(2)..).filter(|number| (2..=number.isqrt()).all(|factor| !number.is_multiple_of(factor)))
}

/// They are odd, and small enough that a class times one fits in an i64.
pub fn multipliers(layer: usize, classes: usize, count: usize) -> Vec<u64> {
    let mut random = NumpyRandom::new(10_007 * layer as u32);
    (0..count).map(|_| 2 * random.below(i64::MAX as u64 / classes as u64 / 2) + 1).collect()
}

/// The tables were trained with what `numpy.random.default_rng(seed)` gives: PCG64, seeded through a `SeedSequence`.
struct NumpyRandom {
    state: u128,
    increment: u128,
}

impl NumpyRandom {
    fn new(seed: u32) -> Self {
        let hasher = |mut constant: u32, factor: u32| {
            move |value: u32| {
                let before = constant;
                constant = constant.wrapping_mul(factor);
                let value = (value ^ before).wrapping_mul(constant);
                value ^ value >> 16
            }
        };
        let mut hash = hasher(0x43b0_d7e5, 0x931e_8875);
        let mut pool = [seed, 0, 0, 0].map(&mut hash);
        for (from, to) in (0..16).map(|pair| (pair / 4, pair % 4)).filter(|(from, to)| from != to) {
            let mixed = pool[to].wrapping_mul(0xca01_f9dd).wrapping_sub(hash(pool[from]).wrapping_mul(0x4973_f715));
            pool[to] = mixed ^ mixed >> 16;
        }
        let mut hash = hasher(0x8b51_f9dd, 0x58f3_8ded);
        let [start, stream] = [pool; 2].map(|pool| {
            let [a, b, c, d] = pool.map(&mut hash).map(u128::from);
            b << 96 | a << 64 | d << 32 | c
        });
        let increment = stream << 1 | 1;
        let mut own = Self { state: start.wrapping_add(increment), increment };
        own.next();
        own
    }

    fn next(&mut self) -> u64 {
        self.state = self.state.wrapping_mul(0x2360_ed05_1fc6_5da4_4385_df64_9fcc_f645).wrapping_add(self.increment);
        ((self.state >> 64) as u64 ^ self.state as u64).rotate_right((self.state >> 122) as u32)
    }

    /// By Lemire's method, as numpy does for a bound of more than 32 bits.
    fn below(&mut self, bound: u64) -> u64 {
        loop {
            let product = u128::from(self.next()) * u128::from(bound);
            if product as u64 >= bound.wrapping_neg() % bound {
                return (product >> 64) as u64;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_published_models_tables_have_as_many_rows_as_its_primes_add_up_to() {
        let primes = Vec::from_iter(primes_from(16_000_000).take(48));
        assert_eq!(Vec::from_iter(primes.chunks(24).map(|own| own.iter().sum::<usize>())), [384_006_168, 384_016_682]);
    }

    #[test]
    fn the_published_models_multipliers_are_numpys() {
        assert_eq!(
            multipliers(1, 99_092, 4),
            [76_632_096_046_245, 4_839_876_093_313, 35_959_672_319_349, 73_987_337_458_391]
        );
        assert_eq!(
            multipliers(14, 99_092, 4),
            [67_716_810_739_261, 51_510_806_800_915, 30_921_347_202_721, 82_619_226_485_591]
        );
    }

    #[test]
    fn texts_are_folded_as_the_tokenizers_library_folds_them() {
        for (text, expected) in [
            (" The", "the"),
            ("ÉTÉ", "ete"),
            ("ﬁ", "fi"),
            ("ΟΣ", "οσ"),
            ("\n\n", " "),
            ("\u{a0}", " "),
            ("a \t b ", "a b"),
            ("\u{301}", "\u{301}"),
            (" \u{301}", " "),
            ("\x0b \n", "\x0b \n"),
            ("\u{e000}a", " a"),
        ] {
            assert_eq!(folded(text).unwrap(), expected, "{text:?}");
        }
    }
}
