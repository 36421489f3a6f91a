//! Copies to and from the disk. Nothing here knows what is on it: the ranks look, and say how much they found.

use std::collections::BTreeMap;
use std::time::Duration;

use sha2::{Digest, Sha256};

use super::{Context, Notice, Pages, Prefix};
use crate::AttemptId;
use crate::protocol::{Command, DiskKey};

/// Adds the keys of the prefix's whole pages that `keys` lacks.
pub fn extend_keys(keys: &mut Vec<DiskKey>, prefix: Prefix, page_tokens: u32) {
    for labels in prefix.pages(page_tokens).skip(keys.len()) {
        let mut hasher = Sha256::new().chain_update(prefix.salt.0.to_le_bytes());
        keys.last().iter().for_each(|before| hasher.update(before.0));
        labels.flatten().for_each(|word| hasher.update(word.to_le_bytes()));
        keys.push(DiskKey(*hasher.finalize().first_chunk().expect("a digest is longer than that")));
    }
}

#[derive(Debug)]
pub struct DiskCopy {
    pub keys: Vec<DiskKey>,
    /// A hold on the pages, and then on those of any state checkpoint.
    pub held: Pages,
    pub state_pages: usize,
    /// `None` for a copy to the disk.
    pub fetch: Option<(AttemptId, Duration)>,
}

#[derive(Debug, Default)]
pub(super) struct DiskCopies(BTreeMap<u64, UnderWay>);

#[derive(Debug)]
struct UnderWay {
    copy: DiskCopy,
    /// The pages that each rank has copied.
    answers: BTreeMap<usize, u32>,
    is_second_try: bool,
}

impl DiskCopy {
    fn command(&self, copy_id: u64) -> Command {
        let (pages, state) = self.held.ids().split_at(self.held.ids().len() - self.state_pages);
        let (keys, state) = (self.keys.clone(), state.to_vec());
        match self.fetch {
            None => Command::Store { copy_id, keys, pages: pages.to_vec(), state },
            Some((_, patience)) => {
                Command::Fetch { copy_id, pages: pages[..keys.len()].to_vec(), keys, state, patience }
            }
        }
    }
}

impl DiskCopies {
    pub fn start(&mut self, copy_id: u64, copy: DiskCopy, context: &mut Context) {
        context.command_pool(copy.held.pool(), &copy.command(copy_id));
        self.0.insert(copy_id, UnderWay { copy, answers: BTreeMap::new(), is_second_try: false });
    }

    pub fn answered(&mut self, copy_id: u64, rank: usize, pages: u32, context: &mut Context) {
        let Some(UnderWay { copy, answers, is_second_try }) = self.0.get_mut(&copy_id) else { return };
        answers.insert(rank, pages);
        if answers.len() < context.config.ranks_in_a_pool() {
            return;
        }
        let least = answers.values().copied().min().unwrap_or(0);
        // Each rank has taken the last state checkpoint that it found, and all need the same.
        let is_usable = copy.state_pages == 0 || answers.values().all(|pages| *pages == least);
        if !is_usable && least > 0 && !std::mem::replace(is_second_try, true) {
            answers.clear();
            copy.keys.truncate(least as usize);
            return context.command_pool(copy.held.pool(), &copy.command(copy_id));
        }
        let pages = if is_usable { least } else { 0 };
        let fetched = copy.fetch.map(|(attempt, _)| Notice::Fetched { attempt, pages });
        self.0.remove(&copy_id);
        context.notify(fetched.unwrap_or(Notice::PagesReleased));
    }
}
