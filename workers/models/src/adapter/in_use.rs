//! The adapters that a rank has loaded, and the rows of the next forward pass that have one.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::rc::Rc;

use bulkhead_ops::{AdaptedRows, Adapters, Gating, Output, Use};

use super::{Adapter, ProductParts};

/// With the products that it changes.
type Loaded<A> = (Rc<A>, Vec<bool>);

pub struct AdaptersInUse<B: Adapters> {
    products: Vec<ProductParts>,
    loaded: HashMap<Rc<Path>, Loaded<B::Adapter>>,
    rows: Vec<AdaptedRows<Rc<B::Adapter>>>,
    is_changed: Vec<bool>,
    /// By width: gates and ups, before their activation.
    unfused: RefCell<HashMap<usize, B::Tensor>>,
}

impl<B: Adapters> AdaptersInUse<B> {
    pub fn new(products: Vec<ProductParts>) -> Self {
        let (loaded, rows, is_changed, unfused) = Default::default();
        Self { products, loaded, rows, is_changed, unfused }
    }

    /// `gated` are the products that [`Self::run_gated`] is called for.
    pub fn assign(&mut self, backend: &B, all: Vec<AdaptedRows>, gated: &[usize]) -> io::Result<()> {
        self.is_changed = vec![false; self.products.len()];
        self.rows.clear();
        for AdaptedRows { adapter: file, rows, wanted } in all {
            if !self.loaded.contains_key(&file) {
                self.load(backend, &file)?;
            }
            let (adapter, changes) = &self.loaded[&file];
            self.is_changed.iter_mut().zip(changes).for_each(|(any, own)| *any |= own);
            self.rows.push(AdaptedRows { adapter: Rc::clone(adapter), rows, wanted });
        }
        for &product in gated.iter().filter(|product| self.is_changed[**product]) {
            if !self.unfused.borrow().contains_key(&self.width(product)) {
                let tensor = backend.tensor(1, self.width(product), Use::Exact)?;
                self.unfused.borrow_mut().insert(self.width(product), tensor);
            }
        }
        Ok(backend.assign_adapters(&self.rows)?)
    }

    fn load(&mut self, backend: &B, file: &Rc<Path>) -> io::Result<()> {
        // An adapter's file is deleted once it has been dropped, and no request has it any more.
        self.loaded.retain(|known, _| known.exists());
        let adapter = Adapter::from_bytes(&std::fs::read(file)?)?;
        let parts = Vec::from_iter(self.products.iter().map(|parts| adapter.low_rank(parts)));
        let changes = parts.iter().map(|part| !part.panels.is_empty()).collect();
        self.loaded.insert(Rc::clone(file), (Rc::new(backend.load_adapter(&parts)?), changes));
        Ok(())
    }

    /// After each forward pass.
    pub fn clear(&mut self) {
        self.is_changed.clear();
        self.rows.clear();
    }

    fn width(&self, product: usize) -> usize {
        self.products[product].last().map_or(0, |(_, rows, column)| column + rows.len())
    }

    pub fn changes(&self, product: usize) -> bool {
        self.is_changed.get(product) == Some(&true)
    }

    pub fn add(&self, backend: &B, x: &B::Tensor, (product, is_only_wanted): (usize, bool), out: &mut B::Tensor) {
        if self.changes(product) {
            backend.add_low_rank(x, &self.rows, product, is_only_wanted, out);
        }
    }

    /// In place of a product with [`Output::Gated`]. Rows with no adapter get the same bits.
    pub fn run_gated(
        &self,
        backend: &B,
        (x, weights): (&B::Tensor, &B::Matrix),
        place: (usize, bool),
        (gating, column): (Gating, usize),
        out: &mut B::Tensor,
    ) {
        let mut unfused = self.unfused.borrow_mut();
        let products = unfused.get_mut(&self.width(place.0)).expect("it was made when the rows were assigned");
        backend.linear(x, weights, Output::Store(0), products);
        self.add(backend, x, place, products);
        backend.gate(products, gating, column, out);
    }
}
