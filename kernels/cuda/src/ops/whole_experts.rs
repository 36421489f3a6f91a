//! Launches the kernels in exchange.cu, for experts that are each whole on one rank.

use std::ops::Range;

use bulkhead_ops::{COLUMN_UNIT, ExpertCounts, Place, Use};

use super::exchange::{Area, Exchanger};
use super::experts::{Groups, Routes};
use super::gather::Gatherer;
use crate::Result;
use crate::driver::{Device, Memory, Pointer};
use crate::kernels::arguments::{
    BLOCK_COLUMNS, Choice, Choices, ReturnResults, SendRows, Share, TakeRequests, WholeExperts,
};
use crate::kernels::{File, QUAD_BYTES, Quad};
use crate::recorder::Recorder;
use crate::tensor::{Tensor, element_bytes};
use crate::variants::{Experts, size_class};

/// See [`bulkhead_ops::Backend::FEW_ROWS`].
pub const FEW_ROWS: usize = 8;

/// The sizes of one layer's exchanges.
#[derive(Clone, Copy)]
pub struct Traffic {
    pub place: Place,
    pub chosen: usize,
    pub width: usize,
}

impl Traffic {
    pub fn row_bytes(self) -> usize {
        self.width * element_bytes(Use::Operand)
    }

    /// For so many rows, and their requests in place of more.
    pub fn slot_rows(self, capacity: usize) -> usize {
        let requests = if self.place.attends_alone { capacity * self.chosen * size_of::<i32>() } else { 0 };
        capacity + requests.div_ceil(self.row_bytes())
    }

    /// The most that a slot of each area takes.
    pub fn largest_slots(self, max_rows: usize) -> [usize; 2] {
        let results = |rows: usize, columns: usize| rows * self.chosen * columns * size_of::<f32>();
        if self.place.attends_alone {
            return [self.slot_rows(max_rows) * self.row_bytes(), results(max_rows, self.width)];
        }
        let widest = (self.width / COLUMN_UNIT).div_ceil(self.place.ranks) * COLUMN_UNIT;
        [0, results(max_rows, widest).max(results(FEW_ROWS, self.width))]
    }
}

/// What the ranks ask of this one's experts.
pub struct Requests {
    traffic: Traffic,
    routed: usize,
    max_rows: usize,
    /// The rows that any rank may have in this step.
    pub capacity: usize,
    /// A [`Choice`] for each sender, for each of a slot's rows.
    served: Memory,
    /// The inbox, with data-parallel attention.
    pub arrived: Option<Tensor>,
    no_padding: Pointer<i32>,
}

impl Requests {
    pub fn with_routes(
        device: Device,
        (traffic, counts): (Traffic, ExpertCounts),
        max_rows: usize,
        exchanger: &Exchanger,
        no_padding: Pointer<i32>,
    ) -> Result<(Routes, Self)> {
        let Traffic { place, chosen, width } = traffic;
        let rows = place.senders() * traffic.slot_rows(max_rows);
        let requests = Self {
            traffic,
            routed: counts.routed,
            max_rows,
            capacity: 0,
            served: Memory::array::<Choice>(device, rows * chosen, "routes")?,
            arrived: place
                .attends_alone
                .then(|| Tensor::within(exchanger.inbox(Area::Rows), rows, width, Use::Operand)),
            no_padding,
        };
        // To the tuner, they are so many rows that each choose one.
        let own = Experts { count: place.share(counts.routed).len(), chosen: 1 };
        let groups = Groups::new(device, own, place.senders() * max_rows * chosen)?;
        Ok((Routes { groups, ..Routes::new(device, max_rows, counts)? }, requests))
    }

    pub(crate) fn send(&mut self, recorder: &Recorder, exchanger: &Exchanger, x: &Tensor, own_routes: &mut Routes) {
        let (routes, rows) = (own_routes.choices(), own_routes.rows as i32);
        let Self { traffic: traffic @ Traffic { place, chosen, .. }, routed, capacity, .. } = *self;
        let experts = WholeExperts { routed: routed as i32, ranks: place.ranks as i32 };
        let (unit, slot_rows, quads) = (File::Exchange.unit(), traffic.slot_rows(capacity), x.stride::<Quad>());
        if let Some(arrived) = &mut self.arrived {
            let bytes = slot_rows * traffic.row_bytes();
            let outbox = exchanger.outbox(Area::Rows, bytes);
            recorder.launch(
                &unit,
                [capacity, place.ranks, 1],
                SendRows { routes, experts, rows, x: x.start(), quads, outbox },
            );
            exchanger.deliver(recorder, Area::Rows, bytes);
            arrived.set_rows(place.ranks * slot_rows, self.no_padding);
        }
        let own = place.share(routed);
        let arguments = TakeRequests {
            routes,
            experts,
            own: Share { first: own.start as i32, count: own.len() as i32 },
            rows,
            capacity: capacity as i32,
            slot_rows: slot_rows as i32,
            inbox: self.arrived.as_ref().map_or(Pointer::NULL, Tensor::start),
            quads,
            served: self.served.pointer(),
        };
        recorder.launch(&unit, [(slot_rows * chosen).div_ceil(BLOCK_COLUMNS), place.senders(), 1], arguments);
        let served = Choices { choices: self.served.pointer(), live_rows: self.no_padding, ..routes };
        let class = (place.senders() * size_class(capacity, self.max_rows) * chosen).div_ceil(place.ranks);
        own_routes.groups.list(
            recorder,
            (served, place.senders() * slot_rows),
            class,
            place.senders() * capacity * chosen,
        );
    }

    pub(crate) fn bring_back(
        &self,
        (recorder, exchanger, gatherer): (&Recorder, &Exchanger, &Gatherer),
        results: &Tensor,
        shares: &[Range<usize>],
        out: &mut Tensor,
    ) {
        let &Self { traffic, capacity, ref served, .. } = self;
        let Traffic { place, chosen, .. } = traffic;
        let (listed, widest) = gatherer.quads_of(recorder, results, shares);
        let row_bytes = widest as usize * QUAD_BYTES;
        let bytes = capacity * chosen * row_bytes;
        let arguments = ReturnResults {
            served: served.pointer(),
            sender_stride: if place.attends_alone { (traffic.slot_rows(capacity) * chosen) as i32 } else { 0 },
            results: results.start(),
            stride: results.stride::<Quad>(),
            shares: if shares.len() > 1 { listed } else { Pointer::NULL },
            widest,
            outbox: exchanger.outbox(Area::Results, bytes),
        };
        exchanger.await_readers(recorder, gatherer.count.get());
        recorder.launch(&File::Exchange.unit(), [capacity * chosen, place.ranks, 1], arguments);
        exchanger.deliver(recorder, Area::Results, bytes);
        out.view_rows(exchanger.inbox(Area::Results).address, row_bytes);
    }
}
