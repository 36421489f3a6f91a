//! Gives each rank what every other has written for it: straight into its memory, or else through NCCL.
//!
//! NCCL's sizes are fixed in a graph, so it sends every slot whole. Peers write only the rows that there are.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use bulkhead_ops::{Halt, Place};

use super::gather::Peers;
use crate::Result;
use crate::driver::{Device, Memory, PeerMemory, PeerName, Pointer};
use crate::kernels::arguments::{CopyRows, MOST_RANKS, MeetPeers, Outbox, Rows};
use crate::kernels::{File, QUAD_BYTES};
use crate::queue::Queue;
use crate::recorder::{Item, NcclCall, Recorder};

/// See `meet_peers` in exchange.cu.
const FLAG_BYTES: usize = 2 * MOST_RANKS * size_of::<u32>();
const CHECKED_SLOT_BYTES: usize = 16 << 10;
/// Behind some PCIe switches, writes to a peer vanish with no error.
const CHECK_TIMEOUT: Duration = Duration::from_secs(3);

/// A part of the inbox. The two are used in turn, so a rank never writes to one that a peer is still reading.
#[derive(Clone, Copy)]
pub enum Area {
    Rows,
    Results,
}

pub struct Exchanger {
    place: Place,
    peers: Peers,
    device: Device,
    inbox: Arc<Memory>,
    outbox: Memory,
    /// The most in a slot of each area.
    slot_bytes: [usize; 2],
    /// Each rank's, as this one can write to it.
    inboxes: Memory,
    /// It is empty while NCCL is used.
    opened: Vec<PeerMemory>,
    stop: Pointer<u32>,
    /// The all-gathers that had been recorded when results were last exchanged.
    gathers_before: Cell<u64>,
}

impl Exchanger {
    pub fn new(device: Device, (place, peers): (Place, Peers), slots: [usize; 2], stop: Pointer<u32>) -> Result<Self> {
        let slot_bytes = [slots[0], slots[1].max(CHECKED_SLOT_BYTES)];
        let bytes = FLAG_BYTES + place.ranks * (slot_bytes[0] + slot_bytes[1]);
        Ok(Self {
            inbox: Arc::new(Memory::new(device, bytes, "the experts' exchange")?),
            outbox: Memory::new(device, place.ranks * slot_bytes[0].max(slot_bytes[1]), "the experts' exchange")?,
            inboxes: Memory::array::<u64>(device, place.ranks, "the experts' exchange")?,
            opened: Vec::new(),
            gathers_before: Cell::new(u64::MAX),
            place,
            peers,
            device,
            slot_bytes,
            stop,
        })
    }

    fn offset(&self, area: Area) -> u64 {
        (FLAG_BYTES + area as usize * self.place.ranks * self.slot_bytes[0]) as u64
    }

    pub fn inbox(&self, area: Area) -> Memory {
        let bytes = self.place.ranks * self.slot_bytes[area as usize];
        Memory::part_of(self.inbox.clone(), self.inbox.address + self.offset(area), bytes)
    }

    pub fn outbox(&self, area: Area, slot_bytes: usize) -> Outbox {
        assert!(slot_bytes <= self.slot_bytes[area as usize], "room was made for the largest step");
        if self.opened.is_empty() {
            return Outbox { inboxes: Pointer::NULL, first: self.outbox.address, step: slot_bytes as u64 };
        }
        Outbox {
            inboxes: self.inboxes.pointer(),
            first: self.offset(area) + (self.place.rank * slot_bytes) as u64,
            step: 0,
        }
    }

    /// Before results are written. Where no rows are sent, only a collective since the last results shows that every
    /// peer has read those.
    pub fn await_readers(&self, recorder: &Recorder, gathers: u64) {
        if self.gathers_before.replace(gathers) == gathers && !self.place.attends_alone && !self.opened.is_empty() {
            self.meet(recorder);
        }
    }

    /// After this, the inbox has what was written to the outboxes.
    pub fn deliver(&self, recorder: &Recorder, area: Area, bytes: usize) {
        let (from, to) = (self.outbox.address, self.inbox(area).address);
        if self.peers == Peers::Emulated {
            let own = |buffer: u64| Rows::new(buffer + (self.place.rank * bytes) as u64, 0);
            let nothing = own(from).copy_to(Rows::new(to, bytes), 0);
            recorder.copy(CopyRows { zero_quads: (bytes / QUAD_BYTES) as i32, ..nothing }, self.place.ranks);
            recorder.copy(own(from).copy_to(own(to), bytes), 1);
        } else if self.opened.is_empty() {
            recorder.push(Ok(Item::Nccl(NcclCall::AllToAll { from, to, bytes })));
        } else {
            self.meet(recorder);
        }
    }

    fn meet(&self, recorder: &Recorder) {
        let (rank, ranks) = (self.place.rank as i32, self.place.ranks as i32);
        let arguments = MeetPeers { inboxes: self.inboxes.pointer(), rank, ranks, stop: self.stop };
        recorder.launch(&File::Exchange.unit(), [1; 3], arguments);
    }

    /// For a new epoch. The ranks write to each other if that gives all of them what NCCL gives. Otherwise it returns
    /// why not, on a rank that knows.
    pub fn connect(&mut self, queue: &mut Queue, recorder: &Recorder, progress: &dyn Fn()) -> Result<Option<String>> {
        self.opened.clear();
        let Place { rank, ranks, .. } = self.place;
        let words = ranks * CHECKED_SLOT_BYTES / size_of::<u64>();
        let pattern = Vec::from_iter((0..words).map(|word| bulkhead_ops::mix((rank * words + word) as u64)));
        let results = self.inbox(Area::Results).address;
        queue.compute.write(&pattern, self.outbox.address)?;
        self.deliver(recorder, Area::Results, CHECKED_SLOT_BYTES);
        queue.run_and_finish(&recorder.take()?, progress)?;
        if self.peers != Peers::OnThisHost {
            return Ok(None);
        }
        let expected = queue.compute.read::<u64>(results, words)?;
        queue.compute.write(&vec![0_u64; words], results)?;
        queue.compute.write(&[0_u8; FLAG_BYTES], self.inbox.address)?;

        let own = PeerMemory::name_of(self.device, &self.inbox);
        let names = queue.tell_peers(own.as_ref().unwrap_or(&[0; _]), ranks)?;
        let mut outcome = own.and_then(|_| self.open(&names));
        if agree(queue, outcome.is_ok(), ranks)? {
            let inboxes = outcome?;
            queue.compute.write(&inboxes, self.inboxes.address)?;
            let first = self.outbox(Area::Results, CHECKED_SLOT_BYTES).first;
            for (peer, inbox) in inboxes.iter().enumerate() {
                let slot = Rows::new(self.outbox.address + (peer * CHECKED_SLOT_BYTES) as u64, 0);
                recorder.copy(slot.copy_to(Rows::new(inbox + first, 0), CHECKED_SLOT_BYTES), 1);
            }
            self.meet(recorder);
            queue.run_for_at_most(&recorder.take()?, CHECK_TIMEOUT, progress)?;
            let have_met = queue.compute.read::<u32>(self.inbox.address, ranks)?.iter().all(|flag| *flag == 1);
            outcome = match have_met && queue.compute.read::<u64>(results, words)? == expected {
                true => Ok(inboxes),
                false => Err(Halt::Device("what its peers wrote is not what NCCL delivers".into())),
            };
            if agree(queue, outcome.is_ok(), ranks)? {
                return Ok(None);
            }
        }
        self.opened.clear();
        Ok(outcome.err().map(|why| format!("experts' rows go through NCCL, padded, since {why}")))
    }

    /// Returns where each rank's inbox is.
    fn open(&mut self, names: &[Vec<u8>]) -> Result<Vec<u64>> {
        let open = |(peer, name): (usize, &Vec<u8>)| {
            if peer == self.place.rank {
                return Ok(self.inbox.address);
            }
            let memory = PeerMemory::open(self.device, PeerName::try_from(&name[..]).expect("all tell as much"))?;
            Ok(self.opened.push_mut(memory).address)
        };
        names.iter().enumerate().map(open).collect()
    }
}

fn agree(queue: &mut Queue, is_well: bool, ranks: usize) -> Result<bool> {
    Ok(queue.tell_peers(&[is_well.into()], ranks)?.iter().all(|told| told[0] == 1))
}
