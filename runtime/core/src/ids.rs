//! Numbers that name things, as types, so that one cannot stand in for another.

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident($inner:ty);)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub $inner);

        impl $name {
            /// Returns this id and moves on to the next.
            pub fn take_next(&mut self) -> Self {
                std::mem::replace(self, Self(self.0.wrapping_add(1)))
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }
    )+};
}

ids! {
    /// A request, from admission to its outcome. Later requests have larger ids.
    RequestId(u64);
    /// One placement of a request. It names both sub-requests and the hand-off between them, and is never used again.
    AttemptId(u64);
    /// One run of a node agent. An upgrade gives each node a new one.
    AgentId(u32);
    /// One run of a group. A group that is restarted or changed gets a new one.
    GroupId(u32);
    /// One life of a group's scheduler, KV cache manager and communicator. Any failure in the group ends it.
    Epoch(u64);
    /// One router's connection to one scheduler.
    LinkId(u64);
    /// One stay of a request on the ranks. A preempted request comes back under a new one.
    SequenceId(u64);
    StepId(u64);
    PageId(u32);
    /// Whose traffic a request is, for fairness: a digest of its tenant's name, or else of its API key.
    Tenant(u64);
    /// A digest of a request's `cache_salt`. Requests share cached pages only with those of the same one.
    Salt(u64);
    /// A model's name and the source of its weights. A request is served only by groups with the one that it asks for.
    ModelId(u64);
    /// A digest of an adapter's weights.
    AdapterId(u64);
    /// A digest of the weights and the kernels' arithmetic. Ranks with the same one give the same bits.
    Fingerprint(u64);
}

impl GroupId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl AdapterId {
    /// In a node's run folder.
    pub fn file(self) -> String {
        format!("adapter-{:016x}.safetensors", self.0)
    }
}
