//! The radix tree of prefixes: a node for each whole page of tokens, which says where that page's KV is.
//!
//! An edge is the page's own tokens and not a digest of them, so a match is exact. A large page takes several edges,
//! and so does one in which an image starts.
//! Each page of a state checkpoint is a leaf, so it is copied, evicted and flushed like any other. A node whose KV is
//! nowhere stays only while it has a child or a pin, and a search ends at it.

use std::collections::HashMap;

use super::prefix::{Label, Prefix};
use crate::Salt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct NodeId(u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Parent {
    Root(Salt),
    Node(NodeId),
    /// The state checkpoint at the end of this node's page. The edges from it are the numbers of its pages.
    State(NodeId),
}

impl Parent {
    fn node(self) -> Option<NodeId> {
        if let Self::Node(node) | Self::State(node) = self { Some(node) } else { None }
    }
}

/// A node's place on each tier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Copies {
    pub device: Option<u32>,
    pub host: Option<u32>,
}

#[derive(Clone, Debug)]
struct Node {
    edge: (Parent, Label),
    copies: Copies,
    children: u32,
    pins: u32,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Tree {
    nodes: Vec<Option<Node>>,
    vacant: Vec<NodeId>,
    edges: HashMap<(Parent, Label), NodeId>,
}

impl Tree {
    /// The longest run of leading pages that are somewhere.
    pub fn search(&self, prefix: Prefix, page_tokens: u32) -> impl Iterator<Item = NodeId> {
        let mut parent = Parent::Root(prefix.salt);
        prefix.pages(page_tokens).map_while(move |labels| {
            for label in labels {
                parent = Parent::Node(*self.edges.get(&(parent, label))?);
            }
            parent.node().filter(|node| self.is_somewhere(*node))
        })
    }

    /// One page of the state checkpoint after `page`, if it is somewhere.
    pub fn state(&self, page: NodeId, index: u32) -> Option<NodeId> {
        self.edges.get(&(Parent::State(page), [index; _])).copied().filter(|node| self.is_somewhere(*node))
    }

    /// Finds or makes the page that follows `parent`, and pins it.
    pub fn pin_page(&mut self, parent: Parent, labels: impl Iterator<Item = Label>) -> NodeId {
        let last = labels.fold(parent, |parent, label| Parent::Node(self.child(parent, label)));
        self.pin(last.node().expect("a page has tokens"))
    }

    pub fn pin_state(&mut self, page: NodeId, index: u32) -> NodeId {
        let node = self.child(Parent::State(page), [index; _]);
        self.pin(node)
    }

    pub fn unpin(&mut self, id: NodeId) {
        self.node(id).pins -= 1;
        self.prune(id);
    }

    pub fn copies(&self, id: NodeId) -> Copies {
        self.nodes[id.0 as usize].as_ref().expect("a node that is named is alive").copies
    }

    pub fn change(&mut self, id: NodeId, change: impl FnOnce(&mut Copies)) {
        change(&mut self.node(id).copies);
        self.prune(id);
    }

    /// What is left of it when the device's pages and all their holders are gone.
    pub fn host_part(&self) -> Self {
        let mut tree = self.clone();
        for node in tree.nodes.iter_mut().flatten() {
            node.copies.device = None;
            node.pins = 0;
        }
        (0..tree.nodes.len() as u32).for_each(|id| tree.prune(NodeId(id)));
        tree
    }

    /// Every node with its copies, or `None` for one that should have been removed.
    pub fn audit(&self) -> impl Iterator<Item = Option<(NodeId, Copies)>> {
        let alive = (0..).map(NodeId).zip(&self.nodes).filter_map(|(id, node)| Some((id, node.as_ref()?)));
        alive.map(|(id, node)| (!node.is_useless()).then_some((id, node.copies)))
    }

    fn child(&mut self, parent: Parent, label: Label) -> NodeId {
        let edge = (parent, label);
        self.edges.get(&edge).copied().unwrap_or_else(|| {
            parent.node().into_iter().for_each(|parent| self.node(parent).children += 1);
            let id = self.vacant.pop().unwrap_or(NodeId(self.nodes.len() as u32));
            self.nodes.resize(self.nodes.len().max(id.0 as usize + 1), None);
            self.nodes[id.0 as usize] = Some(Node { edge, copies: Copies::default(), children: 0, pins: 0 });
            self.edges.insert(edge, id);
            id
        })
    }

    fn pin(&mut self, id: NodeId) -> NodeId {
        self.node(id).pins += 1;
        id
    }

    fn is_somewhere(&self, id: NodeId) -> bool {
        self.copies(id) != Copies::default()
    }

    fn prune(&mut self, mut id: NodeId) {
        while let Some(Node { edge, .. }) = self.nodes[id.0 as usize].take_if(|node| node.is_useless()) {
            self.edges.remove(&edge);
            self.vacant.push(id);
            let Some(parent) = edge.0.node() else { return };
            self.node(parent).children -= 1;
            id = parent;
        }
    }

    fn node(&mut self, id: NodeId) -> &mut Node {
        self.nodes[id.0 as usize].as_mut().expect("a node that is named is alive")
    }
}

impl Node {
    fn is_useless(&self) -> bool {
        self.children == 0 && self.pins == 0 && self.copies == Copies::default()
    }
}
