//! What the node supervisor can be told, by its process and by the supervisors under it.

use bulkhead_core::GroupId;

use crate::Topology;

pub enum NodeMessage {
    Follow(Box<Topology>),
    Drain { then_stop: bool },
    RouterAnswered,
    CannotStart(String),
    GroupCannotStart(GroupId, String),
    TryAgain(GroupId),
    ShutDown,
    StopWaiting,
}
