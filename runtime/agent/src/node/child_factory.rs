//! Makes a node's processes, and owns the memory that outlives them.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, Mutex, Weak};

use bulkhead_actors::Launch;
use bulkhead_core::GroupId;
use bulkhead_grammar::Workers;
use bulkhead_models::Place;
use bulkhead_platform::{CoreBoard, SharedMemory};

use super::Post;
use super::plan_store::Keeper;
use crate::children::{Child, RankOrders, RouterOrders, grammar_workers};
use crate::peers::Edition;
use bulkhead_config::Collectives;
use bulkhead_planner::plan::{Deployment, Plan};

pub(super) struct Workshop {
    post: Weak<Post>,
    keeper: Keeper,
    grammar_workers: Workers,
    segments: Mutex<BTreeMap<(u32, Purpose), SharedMemory>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Purpose {
    Collectives,
    HostTier { keeper: usize },
}

/// A rank's place on the core board, for as long as its process lives.
struct CoreSeat(Arc<CoreBoard>, usize);

impl Drop for CoreSeat {
    fn drop(&mut self) {
        self.0.leave_seat(self.1);
    }
}

impl Workshop {
    pub fn new(post: &Arc<Post>, keeper: Keeper) -> Self {
        let grammar_workers = grammar_workers(&post.run_dir, post.charter.station.id);
        Self { post: Arc::downgrade(post), keeper, grammar_workers, segments: Mutex::default() }
    }

    /// Lets go of the memory of groups that have left the plan.
    pub fn tidy(&self, plan: &Plan) {
        self.segments
            .lock()
            .expect("nothing panics under this lock")
            .retain(|(group, _), _| plan.group(*group).is_some());
    }

    fn present(&self) -> io::Result<(Arc<Post>, Arc<Edition>)> {
        self.post.upgrade().zip(self.keeper.edition()).ok_or(io::Error::other("the node has stopped"))
    }

    fn segment(&self, group: &Deployment, purpose: Purpose, bytes: usize) -> io::Result<RawFd> {
        let mut segments = self.segments.lock().expect("nothing panics under this lock");
        let segment = segments.remove(&(group.id, purpose)).map_or_else(|| SharedMemory::create(bytes), Ok)?;
        Ok(segments.entry((group.id, purpose)).or_insert(segment).fd())
    }
}

impl bulkhead_actors::Workshop for Workshop {
    fn router(&self) -> Launch {
        let (post, edition) = self.present()?;
        let (plan, own) = (&edition.plan, &post.charter.station);
        let [http, grpc] =
            post.ports.router.as_ref().expect("a node with a router has its ports").each_ref().map(AsRawFd::as_raw_fd);
        let has_predecessor =
            plan.stations.iter().any(|it| it.node.name == own.node.name && it.id != own.id && !it.is_retiring);
        let server_info = crate::router_process::server_info(plan, &post.config, &post.blueprint);
        let child = Child::Router(RouterOrders { http, grpc, has_predecessor, server_info });
        Ok((child.command("router", &post.run_dir, own.id)?, Box::new(())))
    }

    fn grammar_workers(&self) -> Workers {
        self.grammar_workers.clone()
    }

    fn rank(&self, GroupId(id): GroupId, rank: usize, life: u64) -> Launch {
        let (post, edition) = self.present()?;
        let (plan, own) = (&edition.plan, &post.charter.station);
        let group = plan.group(id).filter(|group| group.ranks.get(rank).is_some_and(|seat| seat.station == own.id));
        let group = group.ok_or(io::Error::other(format!("the plan of node {} has no such rank", own.node.name)))?;
        let (place, seat) = (Place { rank, ranks: group.ranks.len() }, group.ranks[rank]);
        let shares_memory = place.ranks > 1
            && group.config.collectives == Collectives::SharedMemory
            && group.ranks.iter().all(|other| other.station == own.id);
        let collectives = || self.segment(group, Purpose::Collectives, bulkhead_rank::segment_bytes(place.ranks));
        let host_bytes = group.host_pages as usize * post.blueprint.cache_shape(place).page_bytes();
        let host_tier = || self.segment(group, Purpose::HostTier { keeper: seat.host_keeper }, host_bytes);
        let core_seat = post.cores.take_seat().ok_or(io::Error::other("the node has too many ranks"))?;
        let kept = CoreSeat(Arc::clone(&post.cores), core_seat);
        let child = Child::Rank(Box::new(RankOrders {
            id,
            group: group.config.clone(),
            rank,
            life,
            seat,
            pages: group.pages,
            supervisor: plan.supervisor_of(group).address(),
            own_address: plan.rank_address(group, rank),
            core_board: (post.cores.fd(), core_seat),
            segment: shares_memory.then(collectives).transpose()?,
            host_tier: (host_bytes > 0).then(host_tier).transpose()?,
        }));
        let mut command = child.command(&format!("{}/{rank}", group.config.name), &post.run_dir, own.id)?;
        if let Some(gpus) = own.site.hardware.gpus() {
            gpus.environment.apply(command.envs(nccl_host(plan, group, rank).map(|host| ("NCCL_HOSTID", host))))?;
        }
        Ok((command, Box::new(kept)))
    }
}

/// NCCL refuses two ranks on one card of one host. So ranks that share a card are made to look like two hosts.
fn nccl_host(plan: &Plan, group: &Deployment, rank: usize) -> Option<String> {
    let station = plan.station(group.ranks[rank].station);
    let own: Vec<_> =
        group.ranks.iter().filter(|seat| seat.station == station.id).filter_map(|seat| seat.card).collect();
    let is_shared_in = |cards: &[usize]| own.iter().any(|card| cards.iter().filter(|taken| *taken == card).count() > 1);
    let host = format!("bulkhead-{}-{}-{}", station.id, group.id, if is_shared_in(&own) { rank } else { 0 });
    is_shared_in(&plan.cards_taken(&station.node.name)).then_some(host)
}
