//! What a model works in. Layers run one at a time, so those that need the same tensor get the same one.

use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::Hash;
use std::io;
use std::rc::Rc;

use bulkhead_ops::{Backend, ExpertCounts, Use};

pub type Shared<T> = Rc<RefCell<T>>;
pub type Buffer<B> = Shared<<B as Backend>::Tensor>;

/// What a tensor is for, its rows for each token, and its columns.
type Purpose = (&'static str, usize, usize, Use);

pub struct Workspace<'a, B: Backend> {
    backend: &'a B,
    tensors: RefCell<HashMap<Purpose, Buffer<B>>>,
    routes: RefCell<HashMap<ExpertCounts, Shared<B::Routes>>>,
}

impl<'a, B: Backend> Workspace<'a, B> {
    pub fn new(backend: &'a B) -> Self {
        Self { backend, tensors: RefCell::default(), routes: RefCell::default() }
    }

    pub fn tensor(
        &self,
        name: &'static str,
        rows_per_token: usize,
        columns: usize,
        usage: Use,
    ) -> io::Result<Buffer<B>> {
        shared(&self.tensors, (name, rows_per_token, columns, usage), || {
            self.backend.tensor(rows_per_token, columns, usage)
        })
    }

    pub fn exact(&self, name: &'static str, columns: usize) -> io::Result<Buffer<B>> {
        self.tensor(name, 1, columns, Use::Exact)
    }

    pub fn operand(&self, name: &'static str, columns: usize) -> io::Result<Buffer<B>> {
        self.tensor(name, 1, columns, Use::Operand)
    }

    pub fn routes(&self, counts: ExpertCounts) -> io::Result<Shared<B::Routes>> {
        shared(&self.routes, counts, || self.backend.routes(counts))
    }
}

fn shared<Key: Hash + Eq, T>(
    all: &RefCell<HashMap<Key, Shared<T>>>,
    key: Key,
    make: impl FnOnce() -> io::Result<T>,
) -> io::Result<Shared<T>> {
    if let Some(known) = all.borrow().get(&key) {
        return Ok(Rc::clone(known));
    }
    let new = Rc::new(RefCell::new(make()?));
    all.borrow_mut().insert(key, Rc::clone(&new));
    Ok(new)
}
