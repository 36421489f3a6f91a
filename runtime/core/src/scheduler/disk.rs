//! Asks the disk for what memory lacks of a prompt, and gives it each page that is finished.

use std::time::Duration;

use super::sub_request::{Stage, SubRequest};
use super::{Effect, PoolScheduler};
use crate::kv::{DiskCopy, Instruction, Pages, extend_keys};
use crate::{AttemptId, PageId, Time};

/// Beyond this, the disk gets as long as computing the pages would take.
const LEAST_PATIENCE: Duration = Duration::from_millis(500);

impl PoolScheduler {
    /// The sub-request's first `hits` pages are ready to be read.
    pub(super) fn fetch_or_begin(&mut self, attempt: AttemptId, pages: Pages, hits: u32, import: bool, now: Time) {
        let layout = self.cache.layout;
        let wanted = self.sub_requests[&attempt].reusable().tokens.len() as u32 / layout.page_tokens;
        let mut origin = self.page_pool.no_pages();
        if !self.config.has_disk_cache || import || wanted <= hits || !origin.grow_to(layout.state_pages) {
            return self.begin(attempt, pages, hits, import, now);
        }
        let load = self.sub_requests[&attempt].load(hits * layout.page_tokens..wanted * layout.page_tokens);
        let patience = LEAST_PATIENCE + Duration::try_from_secs_f64(self.cost().seconds(load)).unwrap_or_default();
        let SubRequest { generation, disk_keys, stage, .. } = self.sub_request_mut(attempt);
        extend_keys(disk_keys, generation.prefix(wanted * layout.page_tokens), layout.page_tokens);
        let copy = DiskCopy {
            keys: disk_keys[hits as usize..wanted as usize].to_vec(),
            held: pages.share(hits..wanted, origin.state()),
            state_pages: origin.state().len(),
            fetch: Some((attempt, patience)),
        };
        *stage = Stage::Fetching { pages, hits, origin };
        self.fetches.insert(attempt);
        self.effects.push(Effect::ToKv(Instruction::CopyWithDisk(copy)));
    }

    pub(super) fn fetched(&mut self, attempt: AttemptId, count: u32, now: Time) {
        self.fetches.remove(&attempt);
        let Some(sub_request) = self.sub_requests.get_mut(&attempt) else { return };
        let Stage::Fetching { mut pages, hits, origin } =
            std::mem::replace(&mut sub_request.stage, Stage::AwaitingOffer)
        else {
            unreachable!("a sub-request leaves that stage only by this notice")
        };
        if count > 0 {
            pages.replace_origin(origin);
        }
        self.stats.disk_hit_tokens += self.cache.layout.tokens(count);
        self.begin(attempt, pages, hits + count, false, now);
    }

    /// Those that it has published since the last call, with any state checkpoint after them.
    pub(super) fn store(&mut self, attempt: AttemptId, checkpoint: &[PageId]) {
        let sub_request = self.sub_requests.get_mut(&attempt).filter(|_| self.config.has_disk_cache);
        let Some(SubRequest { stage: Stage::Resident(resident), generation, disk_keys, stored, layout, .. }) =
            sub_request
        else {
            return;
        };
        let end = resident.pages.published();
        let new = std::mem::replace(stored, end).min(end)..end;
        if new.is_empty() && checkpoint.is_empty() {
            return;
        }
        extend_keys(disk_keys, generation.prefix(end * layout.page_tokens), layout.page_tokens);
        // Once for each prompt, all its pages are marked as used, so that the disk keeps a prefix longer than its end.
        let ends_prompt = new.contains(&((generation.prompt_length - 1) / layout.page_tokens).saturating_sub(1));
        let first = if ends_prompt { 0 } else { new.start.min(end - 1) };
        let copy = DiskCopy {
            keys: disk_keys[first as usize..end as usize].to_vec(),
            held: resident.pages.share(new, checkpoint).for_a_copy(),
            state_pages: checkpoint.len(),
            fetch: None,
        };
        self.effects.push(Effect::ToKv(Instruction::CopyWithDisk(copy)));
    }
}
