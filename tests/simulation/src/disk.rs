//! The disk that all groups share. It has an entry for each page and each of the toy model's columns.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use bulkhead_core::protocol::DiskKey;

/// A page's key, which of the pages of the state checkpoint after it this is, if any, and a column.
type Name = (DiskKey, Option<usize>, u32);

#[derive(Clone, Default)]
pub(crate) struct Disk(Rc<RefCell<BTreeMap<Name, Vec<u64>>>>);

impl Disk {
    pub fn write(&self, (key, state_page): (DiskKey, Option<usize>), columns: &[u32], cells: &[u64]) {
        let entries = columns.iter().zip(cells.chunks(cells.len() / columns.len()));
        self.0.borrow_mut().extend(entries.map(|(column, cells)| ((key, state_page, *column), cells.to_vec())));
    }

    pub fn read(&self, (key, state_page): (DiskKey, Option<usize>), columns: &[u32]) -> Option<Vec<u64>> {
        let entries = self.0.borrow();
        let all = columns.iter().map(|column| entries.get(&(key, state_page, *column)).cloned());
        Some(all.collect::<Option<Vec<_>>>()?.concat())
    }

    /// As eviction does, and a torn write.
    pub fn lose(&self, mut is_lost: impl FnMut() -> bool) {
        self.0.borrow_mut().retain(|_, _| !is_lost());
    }
}
