//! Keeps a shape clear of the schemas that it must not match, for `not`, `oneOf` and `if`.
//!
//! A grammar cannot subtract one language from another. So the shape is narrowed until they have nothing in common, as
//! by requiring the property that tells two objects apart.

use super::nodes::{ARRAY, Count, FRACTION, INTEGER, Id, NOTHING, Node, Nodes, OBJECT, STRING};
use super::numbers::Bound;
use super::shape::Shape;

impl Nodes {
    /// What is left of it may allow nothing. One that lists its values needs none of this, since each is tested.
    pub fn narrow(&mut self, mut shape: Shape) -> Shape {
        let excluded: Vec<Id> = shape.0.iter().flat_map(|node| &node.not).copied().collect();
        for other in excluded.into_iter().flat_map(|id| self.shapes(&[id])).collect::<Vec<_>>() {
            let mut common = shape.kinds() & other.kinds();
            if is_below(&shape, &other) || is_below(&other, &shape) {
                common &= !(INTEGER | FRACTION);
            }
            if common & STRING != 0 && other.0.iter().any(|node| node.binds_strings()) {
                shape.add(Node { unlike: vec![other.0.clone()], ..Node::default() });
                common &= !STRING;
            }
            let array = (common & ARRAY != 0).then(|| self.apart_as_arrays(&shape, &other)).flatten();
            let object = (common & OBJECT != 0).then(|| self.apart_as_objects(&shape, &other)).flatten();
            for (kind, node) in
                [(ARRAY, array), (OBJECT, object)].into_iter().filter_map(|(kind, it)| Some((kind, it?)))
            {
                shape.add(node);
                common &= !kind;
            }
            // A number's grammar always has the whole numbers.
            let excluded_kinds = if common & INTEGER == 0 { common } else { common | FRACTION };
            shape.add(Node { excluded_kinds, ..Node::default() });
        }
        shape
    }

    fn apart_as_arrays(&self, shape: &Shape, other: &Shape) -> Option<Node> {
        let [own, theirs] = [shape, other].map(|it| it.count(|node| node.item_count));
        if own.and(theirs).is_empty() {
            return Some(Node::default());
        }
        let item_count = Count { least: 1, most: None };
        self.are_disjoint(&shape.item(Some(0)), &other.item(Some(0))).then(|| Node { item_count, ..Node::default() })
    }

    /// The least that makes an object of this shape fail the other.
    fn apart_as_objects(&mut self, shape: &Shape, other: &Shape) -> Option<Node> {
        let own = shape.names();
        let theirs = other.names();
        let is_allowed = |name: &String| !self.shapes(&shape.property(name)).is_empty();
        let differs = |name: &String| self.are_disjoint(&shape.property(name), &other.property(name));
        let require = |name: &String| Node { required: vec![name.clone()], ..Node::default() };
        let forbid = |name: &String| Node { properties: vec![(name.clone(), NOTHING)], ..Node::default() };
        let lacking: Vec<_> = theirs.iter().filter(|name| other.requires(name) && !shape.requires(name)).collect();
        if own.iter().any(|name| shape.requires(name) && differs(name)) || lacking.iter().any(|name| !is_allowed(name))
        {
            return Some(Node::default());
        }
        let telling: Vec<_> = own.iter().filter(|name| is_allowed(name) && differs(name)).collect();
        let discriminator = telling.iter().find(|name| theirs.contains(name)).map(|name| require(name));
        let foreign = || lacking.iter().find(|name| !own.contains(name)).map(|name| forbid(name));
        let plain = discriminator.or_else(foreign).or_else(|| telling.first().map(|name| require(name)));
        let bound = theirs.iter().find(|name| !other.property(name).is_empty() && is_allowed(name));
        match (plain, bound.filter(|name| self.all_values(&other.property(name)).is_some()), lacking.first()) {
            (Some(node), ..) => Some(node),
            (None, None, Some(name)) => Some(forbid(name)),
            (None, listed, _) => listed.or(bound).map(|name| Node {
                properties: vec![((*name).clone(), self.negation(other.property(name)))],
                ..require(name)
            }),
        }
    }

    /// It may say no of some that are.
    fn are_disjoint(&self, own: &[Id], theirs: &[Id]) -> bool {
        let allows_nothing = |shape: &Shape| self.values(shape).is_some_and(|values| values.is_empty());
        self.shapes(&[own, theirs].concat()).iter().all(allows_nothing)
    }
}

impl Node {
    fn binds_strings(&self) -> bool {
        self.values.is_some() || !self.patterns.is_empty() || self.length != Count::default()
    }
}

/// Whether every number of the one is under every number of the other.
fn is_below(low: &Shape, high: &Shape) -> bool {
    low.bounds().any(|most| {
        high.bounds().any(|least| match (most, least) {
            (Bound::Maximum(most), Bound::Minimum(least)) => most.value < least.value,
            (
                Bound::Maximum(most) | Bound::ExclusiveMaximum(most),
                Bound::Minimum(least) | Bound::ExclusiveMinimum(least),
            ) => most.value <= least.value,
            _ => false,
        })
    })
}
