//! Moves known bytes among a node's cards and times that, so that a broken or slow path shows at launch.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bulkhead_ops::Halt;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::driver::{Communicator, Device, Memory, NcclId, Stream, Wait, nccl_version};

const BYTES: usize = 16 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Preflight {
    pub nccl: String,
    /// What each card takes in.
    pub all_gather_gb_s: f64,
    pub slowest_pair: (usize, usize),
    pub slowest_pair_gb_s: f64,
}

/// How long a send took, and its two cards.
type TimedSend = (Duration, (usize, usize));

/// One card's part in it.
struct Member<'a> {
    rank: usize,
    cards: &'a [usize],
    communicator: Communicator,
    stream: &'a Stream,
    buffer: &'a Memory,
    wait: Wait<'a>,
}

/// `cards` are two or more different ones.
pub fn preflight(cards: &[usize], timeout: Duration) -> Result<Preflight> {
    let nccl = nccl_version()?;
    let id = NcclId::new()?;
    let deadline = Instant::now() + timeout;
    let has_failed = AtomicBool::new(false);
    let take_part = |rank: usize| {
        let wait: Wait = &|is_over| loop {
            match is_over() {
                true => return Ok(()),
                false if has_failed.load(Ordering::Relaxed) => return Err(Halt::Aborted),
                false if Instant::now() > deadline => return Err(Halt::Device(format!("no answer in {timeout:?}"))),
                false => {}
            }
        };
        let device = Device::open(cards[rank])?;
        let stream = &Stream::new(device, false)?;
        let buffer = &Memory::new(device, cards.len() * BYTES, "the preflight")?;
        let communicator =
            Communicator::join(device, id, (rank, cards.len()), None, wait).map_err(during("connecting"))?;
        communicator.lock(wait)?;
        Member { rank, cards, communicator, stream, buffer, wait }.measure()
    };
    let outcomes: Vec<_> = std::thread::scope(|scope| {
        let start = |rank| {
            let take_part = &take_part;
            let has_failed = &has_failed;
            scope.spawn(move || take_part(rank).inspect_err(|_| has_failed.store(true, Ordering::Relaxed)))
        };
        let threads: Vec<_> = (0..cards.len()).map(start).collect();
        threads.into_iter().map(|thread| thread.join().expect("a panic ends the process")).collect()
    });
    let causes = outcomes.into_iter().filter(|outcome| outcome.as_ref().err() != Some(&Halt::Aborted));
    let (gathers, pairs): (Vec<_>, Vec<_>) = causes.collect::<Result<Vec<_>>>()?.into_iter().unzip();
    let (pair_time, slowest_pair) = pairs.into_iter().max().unwrap_or_default();
    let gb_s = |parts: usize, time: Duration| (parts * BYTES) as f64 / time.as_secs_f64() / 1e9;
    let all_gather_gb_s = gb_s(cards.len() - 1, gathers.into_iter().min().unwrap_or_default());
    Ok(Preflight { nccl, all_gather_gb_s, slowest_pair, slowest_pair_gb_s: gb_s(1, pair_time) })
}

impl Member<'_> {
    /// The time of an all-gather, and of the slowest send to this card.
    fn measure(&self) -> Result<(Duration, TimedSend)> {
        let Self { rank, cards, ref communicator, stream, buffer, wait } = *self;
        let all = 0..cards.len();
        let gather = self.time(all.clone(), || communicator.all_gather(buffer.address, BYTES, stream, wait));
        let gather = gather.map_err(during("an all-gather"))?;
        let mut slowest = Default::default();
        // Everyone takes the pairs in one order, so each send meets its receive.
        for (from, to) in all.clone().flat_map(|from| all.clone().map(move |to| (from, to))) {
            let slot = buffer.address + (from * BYTES) as u64;
            let pair = (cards[from], cards[to]);
            let explain = during(format!("a send from cuda:{} to cuda:{}", pair.0, pair.1));
            if from == rank && to != rank {
                self.time(0..0, || communicator.send(slot, BYTES, to, stream, wait)).map_err(explain)?;
            } else if to == rank && from != rank {
                let time = self.time(from..from + 1, || communicator.receive(slot, BYTES, from, stream, wait));
                slowest = (time.map_err(explain)?, pair).max(slowest);
            }
        }
        Ok((gather, slowest))
    }

    /// The first run connects, and the second is timed. Then the slots of the ranks `filled` must be theirs.
    fn time(&self, filled: std::ops::Range<usize>, start: impl Fn() -> Result<()>) -> Result<Duration> {
        let slot = |rank: usize| self.buffer.address + (rank * BYTES) as u64;
        let mark = |rank: usize| rank as u8 | 0x80;
        for rank in filled.clone().chain([self.rank]) {
            self.stream.write(&vec![if rank == self.rank { mark(rank) } else { 0 }; BYTES], slot(rank))?;
        }
        let run = || {
            let started = Instant::now();
            start().and_then(|()| self.communicator.finish(self.stream, self.wait)).map(|()| started.elapsed())
        };
        let time = run().and_then(|_| run())?;
        for rank in filled {
            if self.stream.read::<u8>(slot(rank), BYTES)? != vec![mark(rank); BYTES] {
                return Err(Halt::Device(format!("the bytes from cuda:{} arrived corrupt", self.cards[rank])));
            }
        }
        Ok(time)
    }
}

fn during(what: impl std::fmt::Display) -> impl Fn(Halt) -> Halt {
    move |halt| if let Halt::Device(cause) = halt { Halt::Device(format!("{what}: {cause}")) } else { halt }
}
