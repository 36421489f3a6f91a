//! What is asked of a row of logits, and the answer.

/// The most of the likeliest tokens that a sample can ask for.
pub const MAX_TOP_LOGPROBS: usize = 20;

#[derive(Clone, Debug)]
pub struct SampleSpec {
    pub pick: Pick,
    /// Added to these tokens' logits before picking. Log-probabilities are the model's own, and ignore it.
    pub bias: Vec<(u32, f32)>,
    /// After the bias, these tokens' logits are divided by this, or multiplied if they are negative.
    pub repeated: Option<(TokenSet, f32)>,
    /// Only one of these is picked. It is never empty.
    pub allowed: Option<TokenSet>,
    /// Asks for the token's log-probability, and for this many of the likeliest tokens with theirs.
    pub logprobs: Option<usize>,
}

impl SampleSpec {
    pub fn plain(pick: Pick, logprobs: Option<usize>) -> Self {
        Self { pick, bias: Vec::new(), repeated: None, allowed: None, logprobs }
    }
}

/// A bit for each token, from the lowest bit of the first word on. Tokens beyond the last word are not in it.
#[derive(Clone, Debug, Default)]
pub struct TokenSet(pub Vec<u32>);

impl TokenSet {
    pub fn contains(&self, token: u32) -> bool {
        self.0.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
    }
}

impl FromIterator<u32> for TokenSet {
    fn from_iter<I: IntoIterator<Item = u32>>(tokens: I) -> Self {
        let mut words = Vec::new();
        for token in tokens {
            words.resize(words.len().max(token as usize / 32 + 1), 0);
            words[token as usize / 32] |= 1 << (token % 32);
        }
        Self(words)
    }
}

/// How a token is chosen. Ties go to the lower id.
#[derive(Clone, Copy, Debug)]
pub enum Pick {
    /// The token is known already: a prompt is being scored.
    Given(u32),
    Likeliest,
    /// The only randomness is a hash of `seed`, `position` and each token.
    Sample {
        temperature: f32,
        top_k: Option<usize>,
        top_p: f32,
        min_p: f32,
        seed: u64,
        position: u32,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sampled {
    pub token: u32,
    pub logprob: Option<f32>,
    pub top: Vec<(u32, f32)>,
}

impl Sampled {
    /// The words that stand for one between ranks.
    pub const WORDS: usize = 3 + 2 * MAX_TOP_LOGPROBS;

    pub fn to_words(&self) -> [u32; Self::WORDS] {
        let scored = self.logprob.map_or(0, |_| 1 + self.top.len() as u32);
        let top = self.top.iter().flat_map(|(token, logprob)| [*token, logprob.to_bits()]);
        let mut words = [self.token, self.logprob.unwrap_or(0.0).to_bits(), scored].into_iter().chain(top);
        std::array::from_fn(|_| words.next().unwrap_or(0))
    }

    pub fn from_words(&[token, logprob, scored, ref top @ ..]: &[u32; Self::WORDS]) -> Self {
        let top = top.as_chunks().0.iter().take(scored.saturating_sub(1) as usize);
        let top = top.map(|[token, logprob]| (*token, f32::from_bits(*logprob))).collect();
        Self { token, logprob: (scored > 0).then(|| f32::from_bits(logprob)), top }
    }
}

/// A token's randomness is `mix(key ^ token)`.
pub fn random_key(seed: u64, position: u32) -> u64 {
    mix(mix(seed) ^ u64::from(position))
}

/// SplitMix64's output function.
#[inline]
pub fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

/// A token weighs `2^((logit - largest) * scale)`.
#[inline]
pub fn temperature_scale(temperature: f32) -> f32 {
    (std::f32::consts::LOG2_E / temperature).clamp(f32::MIN_POSITIVE, f32::MAX)
}
