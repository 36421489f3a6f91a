//! Completes a tensor of which each rank has a part. NCCL only moves bytes here: its reductions have no fixed order.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ops::Range;

use bulkhead_ops::{COLUMN_UNIT, Place};

use super::weights::Matrix;
use crate::Result;
use crate::driver::{Device, Memory, Pointer, Stream};
use crate::kernels::arguments::{CopyRows, Embed, Row, Rows, Share, SpreadShares, TakeEmbeddings};
use crate::kernels::{File, QUAD_BYTES, Quad};
use crate::recorder::{Item, NcclCall, Recorder};
use crate::tensor::Tensor;

/// A larger tensor goes through it some rows at a time.
const BUFFER_BYTES: usize = 128 << 20;

/// How the other ranks' parts get here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peers {
    Nccl,
    /// The same, but whole experts' rows are written straight to the peers' memory, if that works.
    OnThisHost,
    /// Each is a copy of this rank's, so that one rank of a group can be tuned alone.
    Emulated,
}

pub struct Gatherer {
    pub buffer: Memory,
    /// The logits that this rank sends, and then those that it receives.
    for_logits: RefCell<Option<Memory>>,
    /// How many all-gathers it has recorded.
    pub count: Cell<u64>,
    rank: usize,
    ranks: usize,
    peers: Peers,
    /// Each list of shares that has come up, on the card.
    lists: RefCell<HashMap<Vec<Share>, Memory>>,
    stream: Stream,
}

/// A tensor that is being gathered. Every rank's share is padded to the widest, which is in quads.
struct Part<'a> {
    x: &'a Tensor,
    own: Range<usize>,
    widest: i32,
    shares: Pointer<Share>,
}

impl Part<'_> {
    fn row_bytes(&self) -> usize {
        self.widest as usize * QUAD_BYTES
    }

    fn pack(&self, recorder: &Recorder, rows: Range<usize>, slot: u64) {
        let Self { x, own, widest, .. } = self;
        let copy = x.rows_from(rows.start, own.start).copy_to(Rows::new(slot, self.row_bytes()), x.bytes_of(own.len()));
        recorder.copy(CopyRows { zero_quads: widest - copy.quads, ..copy }, rows.len());
    }

    fn spread(&self, recorder: &Recorder, rows: Range<usize>, slots: u64, (ranks, slot_bytes): (usize, usize)) {
        let arguments = SpreadShares {
            slots: Pointer::at(slots),
            slot_quads: (slot_bytes / QUAD_BYTES) as u64,
            widest: self.widest,
            shares: self.shares,
            out: self.x.at(rows.start, 0),
            out_stride: self.x.stride::<Quad>(),
        };
        recorder.launch(&File::Rows.unit(), [rows.len(), ranks, 1], arguments);
    }
}

/// The size of a rank's slot, if the buffer has room. It has four significant bits, so there are few to make graphs of.
pub fn slot_for(ranks: usize, bytes: usize) -> Option<usize> {
    let unit = (bytes.next_power_of_two() / 16).max(QUAD_BYTES);
    (bytes <= BUFFER_BYTES / ranks.next_power_of_two()).then(|| bytes.next_multiple_of(unit))
}

/// The rows of each collective, with the size of its slots.
pub fn batches(ranks: usize, rows: usize, row_bytes: usize) -> impl Iterator<Item = (Range<usize>, usize)> {
    let most_rows = BUFFER_BYTES / ranks.next_power_of_two() / row_bytes;
    (0..rows).step_by(most_rows).map(move |first| {
        let batch = first..rows.min(first + most_rows);
        let slot_bytes = slot_for(ranks, batch.len() * row_bytes).expect("so many rows have room");
        (batch, slot_bytes)
    })
}

impl Gatherer {
    pub fn new(device: Device, place: Place, peers: Peers) -> Result<Self> {
        let Place { rank, ranks, .. } = place.tensor_parallel();
        let buffer = Memory::new(device, if ranks > 1 { BUFFER_BYTES } else { 0 }, "collectives")?;
        let (for_logits, count, lists) = Default::default();
        Ok(Self { buffer, for_logits, count, rank, ranks, peers, lists, stream: Stream::new(device, false)? })
    }

    pub fn make_room_for(&self, device: Device, logits: &Tensor) -> Result<()> {
        let widest = logits.columns.div_ceil(COLUMN_UNIT).div_ceil(self.ranks) * COLUMN_UNIT;
        let bytes = 2 * logits.max_rows.next_multiple_of(self.ranks) * logits.bytes_of(widest);
        self.for_logits.replace((self.ranks > 1).then(|| Memory::new(device, bytes, "logits")).transpose()?);
        Ok(())
    }

    /// Each rank gets `each` rows whole, and this one's are the first `own_rows` of `x` afterwards.
    pub fn logits(&self, recorder: &Recorder, x: &mut Tensor, shares: &[Range<usize>], [each, own_rows]: [usize; 2]) {
        let part = self.part(recorder, x, shares);
        let bytes = each * part.row_bytes();
        let from = self.for_logits.borrow().as_ref().expect("it was made with the logits").address;
        let to = from + (self.ranks * bytes) as u64;
        part.pack(recorder, 0..x.rows, from);
        recorder.push(Ok(Item::Nccl(NcclCall::AllToAll { from, to, bytes })));
        part.spread(recorder, 0..own_rows, to, (self.ranks, bytes));
        x.set_rows(own_rows, x.live_rows);
    }

    pub fn columns(&self, recorder: &Recorder, x: &Tensor, shares: &[Range<usize>]) {
        if shares.len() == 1 {
            return;
        }
        let part = self.part(recorder, x, shares);
        for (rows, slot_bytes) in batches(self.ranks, x.rows, part.row_bytes()) {
            self.gather(recorder, &[(&part, rows)], slot_bytes);
        }
    }

    /// In one collective, if there is room.
    pub fn both(&self, recorder: &Recorder, both: [(&Tensor, &[Range<usize>]); 2]) {
        if both.iter().any(|(_, shares)| shares.len() == 1) {
            return both.into_iter().for_each(|(x, shares)| self.columns(recorder, x, shares));
        }
        let parts = both.map(|(x, shares)| self.part(recorder, x, shares));
        match slot_for(self.ranks, parts.iter().map(|part| part.x.rows * part.row_bytes()).sum()) {
            Some(slot_bytes) => self.gather(recorder, &parts.each_ref().map(|part| (part, 0..part.x.rows)), slot_bytes),
            None => both.into_iter().for_each(|(x, shares)| self.columns(recorder, x, shares)),
        }
    }

    fn part<'a>(&self, recorder: &Recorder, x: &'a Tensor, shares: &[Range<usize>]) -> Part<'a> {
        let (listed, widest) = self.quads_of(recorder, x, shares);
        Part { x, own: shares[self.rank].clone(), widest, shares: listed }
    }

    /// These columns of `x` as a list on the card, and the widest.
    pub fn quads_of(&self, recorder: &Recorder, x: &Tensor, shares: &[Range<usize>]) -> (Pointer<Share>, i32) {
        let quads = |columns| x.bytes_of(columns).div_ceil(QUAD_BYTES) as i32;
        let listed: Vec<_> =
            shares.iter().map(|share| Share { first: quads(share.start), count: quads(share.len()) }).collect();
        let widest = listed.iter().map(|share| share.count).max().unwrap_or(0);
        (self.list(recorder, listed), widest)
    }

    /// In each rank's slot, these rows of the parts lie one after another.
    fn gather(&self, recorder: &Recorder, parts: &[(&Part, Range<usize>)], slot_bytes: usize) {
        let offset =
            |index| parts[..index].iter().map(|(part, rows)| (rows.len() * part.row_bytes()) as u64).sum::<u64>();
        for (index, (part, rows)) in parts.iter().enumerate() {
            part.pack(recorder, rows.clone(), self.own_slot(slot_bytes) + offset(index));
        }
        self.exchange(recorder, slot_bytes);
        for (index, (part, rows)) in parts.iter().enumerate() {
            part.spread(recorder, rows.clone(), self.buffer.address + offset(index), (self.ranks, slot_bytes));
        }
    }

    /// Each rank looks up the tokens that it has, and each row is then taken from the rank that had it.
    pub fn embed(
        &self,
        recorder: &Recorder,
        (table, scale): (&Matrix, f32),
        shares: &[Range<usize>],
        rows: Pointer<Row>,
        out: &Tensor,
    ) {
        let listed: Vec<_> =
            shares.iter().map(|share| Share { first: share.start as i32, count: share.len() as i32 }).collect();
        let unit = File::Rows.unit();
        let live_rows = out.live_rows;
        let pairs = (table.inputs / 2) as i32;
        let embed = Embed {
            rows,
            live_rows,
            first_row: 0,
            table: table.memory.pointer(),
            pairs,
            share: listed[self.rank],
            scale,
            out: out.start(),
        };
        if self.ranks == 1 {
            return recorder.launch(&unit, [out.rows, 1, 1], embed);
        }
        let list = self.list(recorder, listed);
        for (batch, slot_bytes) in batches(self.ranks, out.rows, out.row_bytes()) {
            let grid = [batch.len(), 1, 1];
            let first_row = batch.start as i32;
            recorder.launch(&unit, grid, Embed { first_row, out: Pointer::at(self.own_slot(slot_bytes)), ..embed });
            self.exchange(recorder, slot_bytes);
            let arguments = TakeEmbeddings {
                rows,
                live_rows,
                first_row,
                slots: self.buffer.pointer(),
                slot_quads: (slot_bytes / QUAD_BYTES) as u64,
                shares: list,
                ranks: self.ranks as i32,
                quads: out.stride::<Quad>(),
                out: out.at(batch.start, 0),
            };
            recorder.launch(&unit, grid, arguments);
        }
    }

    fn exchange(&self, recorder: &Recorder, bytes: usize) {
        let own = Rows::new(self.own_slot(bytes), 0);
        let all = Rows::new(self.buffer.address, bytes);
        self.count.update(|count| count + 1);
        match self.peers {
            Peers::Nccl | Peers::OnThisHost => {
                recorder.push(Ok(Item::Nccl(NcclCall::AllGather { buffer: self.buffer.address, bytes })))
            }
            Peers::Emulated => recorder.copy(own.copy_to(all, bytes), self.ranks),
        }
    }

    fn own_slot(&self, slot_bytes: usize) -> u64 {
        self.buffer.address + (self.rank * slot_bytes) as u64
    }

    fn list(&self, recorder: &Recorder, shares: Vec<Share>) -> Pointer<Share> {
        let mut lists = self.lists.borrow_mut();
        if let Some(list) = lists.get(&shares) {
            return list.pointer();
        }
        let list = Memory::array::<Share>(recorder.kernels.device, shares.len(), "collectives");
        match list.and_then(|list| self.stream.write(&shares, list.address).map(|()| list)) {
            Ok(list) => lists.entry(shares).or_insert(list).pointer(),
            Err(halt) => {
                recorder.push(Err(halt));
                Pointer::NULL
            }
        }
    }
}
