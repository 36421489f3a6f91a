//! Takes rows to experts that are whole on other ranks, and brings their results back.
//!
//! A result travels by itself and in f32, and is mixed where its row is. So the sum has the order that it has on one rank.

use std::ops::Range;

use bulkhead_ops::{Aborted, Collective, Place};

use super::Routes;
use crate::tensor::Tensor;

/// A row, and an expert counted from its rank's first.
type Request = [usize; 2];

impl Routes {
    pub(crate) fn send(&mut self, x: &Tensor, collective: &mut dyn Collective) -> Result<(), Aborted> {
        let Some(mut arrived) = self.arrived.take() else {
            let own = self.requests_to(self.place.rank);
            self.served = vec![self.group(&own)];
            return Ok(());
        };
        let mut parts = Vec::from_iter((0..self.place.ranks).map(|rank| pack(x, self.requests_to(rank))));
        let outcome = collective.all_to_all(&mut parts).map(|()| {
            arrived.form = x.form;
            arrived.set_rows(0);
            let requests = Vec::from_iter(parts.iter().map(|part| unpack(part, &mut arrived)));
            let mut rows = self.group(&requests.concat()).into_iter();
            self.served = requests.iter().map(|own| rows.by_ref().take(own.len()).collect()).collect();
        });
        self.arrived = Some(arrived);
        outcome
    }

    pub(crate) fn bring_back(
        &mut self,
        results: &Tensor,
        shares: &[Range<usize>],
        out: &mut Tensor,
        collective: &mut dyn Collective,
    ) -> Result<(), Aborted> {
        let own = self.place.rank;
        let owed_to = |rank: usize| {
            let (rows, columns) = (&self.served[rank % self.served.len()], &shares[rank % shares.len()]);
            rows.iter().map(move |row| results.bytes(*row, columns.clone()))
        };
        let for_rank = |rank| if rank == own { Vec::new() } else { Vec::from_iter(owed_to(rank)).concat() };
        let mut parts = Vec::from_iter((0..self.place.ranks).map(for_rank));
        collective.all_to_all(&mut parts)?;
        let mut parts = Vec::from_iter(parts.iter().map(Vec::as_slice));
        let mut kept = owed_to(own);
        out.set_rows(self.choices.len());
        for (row, choice) in self.choices.iter_mut().enumerate() {
            let holder = self.place.holder(choice.expert, self.counts.routed);
            if holder == own {
                parts[own] = kept.next().expect("this rank has served each of its choices");
            }
            out.take_bytes(row, 0..out.columns(), &mut parts[holder]);
            choice.grouped_row = row;
        }
        Ok(())
    }

    fn requests_to(&self, rank: usize) -> Vec<Request> {
        let experts = Place { rank, ..self.place }.share(self.counts.routed);
        let chosen = self.choices.iter().enumerate().filter(|(_, choice)| experts.contains(&choice.expert));
        chosen.map(|(index, choice)| [index / self.counts.chosen, choice.expert - experts.start]).collect()
    }
}

/// The numbers of requests and of rows, the requests, and then each row that they name, once.
fn pack(x: &Tensor, mut requests: Vec<Request>) -> Vec<u8> {
    let mut rows = Vec::new();
    for [row, _] in &mut requests {
        if rows.last() != Some(row) {
            rows.push(*row);
        }
        *row = rows.len() - 1;
    }
    requests.insert(0, [requests.len(), rows.len()]);
    let rows = rows.into_iter().map(|row| x.bytes(row, 0..x.columns()));
    Vec::from_iter([bytemuck::cast_slice(&requests)].into_iter().chain(rows)).concat()
}

/// Appends its rows to `arrived`.
fn unpack(part: &[u8], arrived: &mut Tensor) -> Vec<Request> {
    let (counts, rest) = part.split_at(size_of::<Request>());
    let [requests, rows]: Request = bytemuck::pod_read_unaligned(counts);
    let (requests, mut rest) = rest.split_at(requests * size_of::<Request>());
    let first = arrived.rows();
    arrived.set_rows(first + rows);
    (first..first + rows).for_each(|row| arrived.take_bytes(row, 0..arrived.columns(), &mut rest));
    let requests: Vec<Request> = bytemuck::pod_collect_to_vec(requests);
    requests.into_iter().map(|[row, expert]| [first + row, expert]).collect()
}
