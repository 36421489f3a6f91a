//! The card's copies of the sequences' page tables, so that a step sends only the entries that are new.
//!
//! Room is handed out from one arena and never given back. When it runs out, every copy is forgotten, and those that
//! are still in use are sent again. The card takes the steps in order, so an earlier step's tables are not disturbed.

use std::collections::HashMap;

use bulkhead_ops::{PageTable, Span};
use xxhash_rust::xxh3::Xxh3DefaultBuilder;

use crate::Result;
use crate::driver::{Device, Memory, Pointer};

const LEAST_ROOM: usize = 16;

pub struct PageTables {
    device: Device,
    arena: Memory,
    /// Freeing one would wait for the card, and so perhaps for a dead peer.
    outgrown: Vec<Memory>,
    used: usize,
    copies: HashMap<u64, Mirror, Xxh3DefaultBuilder>,
}

#[derive(Clone, Copy)]
struct Mirror {
    start: usize,
    room: usize,
    sent: usize,
}

impl PageTables {
    pub fn new(device: Device, pool_pages: usize) -> Result<Self> {
        let arena = Memory::array::<i32>(device, 8 * room_for(pool_pages), "page tables")?;
        Ok(Self { device, arena, outgrown: Vec::new(), used: 0, copies: HashMap::default() })
    }

    pub fn forget(&mut self) {
        self.copies.clear();
        self.used = 0;
    }

    /// Makes sure that [`Self::update`] finds room for all of these.
    pub fn reserve(&mut self, spans: &[Span]) -> Result<()> {
        let most: usize = spans.iter().map(|span| room_for(span.table.entries().len())).sum();
        let capacity = self.arena.bytes / size_of::<i32>();
        // Sequences that share a prefix each list it, so the tables can be far longer than the pool.
        if 3 * most > capacity {
            let larger = Memory::array::<i32>(self.device, 8 * most, "page tables")?;
            self.outgrown.push(std::mem::replace(&mut self.arena, larger));
            self.forget();
        } else if self.used + most > capacity {
            self.forget();
        }
        Ok(())
    }

    /// Where the card keeps this table, and how many of its entries are there already. The caller sends the rest.
    pub fn update(&mut self, table: &PageTable) -> (Pointer<i32>, usize) {
        let length = table.entries().len();
        let copy = self.copies.entry(table.id()).or_insert(Mirror { start: 0, room: 0, sent: 0 });
        if copy.room < length {
            *copy = Mirror { start: self.used, room: room_for(length), sent: 0 };
            self.used += copy.room;
        }
        (self.arena.pointer().add(copy.start), std::mem::replace(&mut copy.sent, length).min(length))
    }
}

fn room_for(entries: usize) -> usize {
    entries.next_power_of_two().max(LEAST_ROOM)
}
