//! Decides which incoming KV may be written, and where.
//!
//! A chunk names its hand-off, never a page. Once the hand-off is closed it has no pages here, so a late chunk
//! cannot land in ones that have been reused.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use crate::protocol::Chunk;
use crate::{AttemptId, PageId};

#[derive(Debug)]
pub struct Inbox {
    heads: Range<u32>,
    bytes: Range<u32>,
    open: HashMap<AttemptId, Expected>,
}

#[derive(Debug)]
struct Expected {
    pages: Vec<PageId>,
    /// For the first byte from each sending stage: for each page, for each head.
    written: BTreeMap<u32, Vec<bool>>,
    missing_bytes: usize,
}

/// Where a chunk goes.
#[derive(Debug, PartialEq, Eq)]
pub struct Delivery {
    pub pages: Vec<PageId>,
    pub part: PagePart,
    /// It is the last that was missing. The hand-off is closed, since steps will now write to its pages.
    pub completes: bool,
}

/// Some of each page, counted from a rank's first head and its first byte of each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PagePart {
    pub heads: Range<usize>,
    pub bytes: Range<usize>,
}

impl PagePart {
    pub fn size(&self) -> usize {
        self.heads.len() * self.bytes.len()
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejected {
    #[error("the hand-off is not open on the receiving rank")]
    NotExpected,
    #[error("the chunk has pages or heads that the receiving rank did not expect")]
    OutOfRange,
}

impl Inbox {
    /// An inbox for a rank that holds these bytes of these KV heads.
    pub fn new(heads: Range<u32>, bytes: Range<u32>) -> Self {
        Self { heads, bytes, open: HashMap::new() }
    }

    /// `None` unless this rank holds all of it.
    pub fn locate(&self, heads: &Range<u32>, bytes: &Range<u32>) -> Option<PagePart> {
        let within = |part: &Range<u32>, own: &Range<u32>| {
            let is_held = !part.is_empty() && own.start <= part.start && part.end <= own.end;
            is_held.then(|| (part.start - own.start) as usize..(part.end - own.start) as usize)
        };
        Some(PagePart { heads: within(heads, &self.heads)?, bytes: within(bytes, &self.bytes)? })
    }

    pub fn expect(&mut self, attempt: AttemptId, pages: Vec<PageId>) {
        let missing_bytes = pages.len() * self.heads.len() * self.bytes.len();
        self.open.insert(attempt, Expected { pages, written: BTreeMap::new(), missing_bytes });
    }

    pub fn close(&mut self, attempt: AttemptId) {
        self.open.remove(&attempt);
    }

    pub fn close_all(&mut self) {
        self.open.clear();
    }

    /// The caller must write the chunk before it handles any other command.
    pub fn accept(&mut self, chunk: &Chunk) -> Result<Delivery, Rejected> {
        let part = self.locate(&chunk.heads, &chunk.bytes).ok_or(Rejected::OutOfRange)?;
        let expected = self.open.get_mut(&chunk.attempt).ok_or(Rejected::NotExpected)?;
        let indices = chunk.pages.start as usize..chunk.pages.end as usize;
        let pages = expected.pages.get(indices.clone()).ok_or(Rejected::OutOfRange)?.to_vec();
        let places = expected.pages.len() * self.heads.len();
        let written = expected.written.entry(chunk.bytes.start).or_insert_with(|| vec![false; places]);
        for page in indices {
            for written in &mut written[page * self.heads.len()..][part.heads.clone()] {
                let new_bytes = if std::mem::replace(written, true) { 0 } else { part.bytes.len() };
                expected.missing_bytes = expected.missing_bytes.saturating_sub(new_bytes);
            }
        }
        let completes = expected.missing_bytes == 0;
        if completes {
            self.close(chunk.attempt);
        }
        Ok(Delivery { pages, part, completes })
    }
}
