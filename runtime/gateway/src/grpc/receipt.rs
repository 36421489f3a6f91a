//! What lets a stream be resumed on its own model, and without its tokens being counted twice.
//!
//! A receipt is the model's id. Once there has been output, it also has a tag for the prompt and one for the output so
//! far, which only a router can make.

use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::chosen_model::ChosenModel;
use crate::prepare::PreparedChoice;

const ID_BYTES: usize = 8;
const TAG_BYTES: usize = 12;

pub fn model_of(receipt: &[u8]) -> Option<u64> {
    receipt.first_chunk().copied().map(u64::from_le_bytes)
}

/// One choice's.
#[derive(Clone)]
pub struct Receipts {
    head: Vec<u8>,
    so_far: Sha256,
}

impl Receipts {
    /// It also takes off the choice what `presented` shows to have been counted.
    pub fn start(key: &str, model: &ChosenModel, choice: &mut PreparedChoice, presented: &[u8]) -> Self {
        let generation = &choice.submission.generation;
        let (prompt, resumed) = generation.tokens.split_at(generation.prompt_length as usize);
        let mut receipts = Self { head: model.id.to_le_bytes().into(), so_far: Sha256::new_with_prefix(key) };
        [model.id, generation.salt.0, model.caller.id.0].iter().for_each(|id| receipts.so_far.update(id.to_le_bytes()));
        receipts.add([generation.prompt_length, generation.max_tokens].iter().chain(prompt).copied());
        receipts.add(generation.images.iter().flat_map(|image| image.digest));
        receipts.head.extend(receipts.tag());
        let own = receipts.after(resumed.iter().copied());
        let agrees_up_to = |end| presented.get(..end).is_some_and(|given| given.ct_eq(&own[..end]).into());
        if agrees_up_to(ID_BYTES + TAG_BYTES) {
            choice.is_resumed = true;
            choice.counted_tokens = if agrees_up_to(own.len()) { 0 } else { resumed.len() as u32 };
        }
        receipts
    }

    /// For the first response.
    pub fn before_output(&self) -> Vec<u8> {
        self.head[..ID_BYTES].into()
    }

    pub fn after(&mut self, tokens: impl Iterator<Item = u32>) -> Vec<u8> {
        self.add(tokens);
        [&self.head[..], &self.tag()].concat()
    }

    fn add(&mut self, words: impl Iterator<Item = u32>) {
        words.for_each(|word| self.so_far.update(word.to_le_bytes()));
    }

    fn tag(&self) -> [u8; TAG_BYTES] {
        *self.so_far.clone().finalize().first_chunk().expect("a digest is longer than that")
    }
}
