//! The operations, on one rank's cores, pages and communicator.

use std::cell::{Cell, RefCell};
use std::io;
use std::ops::Range;
use std::sync::{Arc, mpsc};

use bulkhead_ops::{
    Aborted, Adjustment, Alone, Backend, Batch, Collective, Draw, Drawn, Encoding, Halt, Heads, Output, ReadRows,
    Rotation, Routing, Use,
};

use crate::experts::Routes;
use crate::matrix::{Arena, Matrix};
use crate::rotary::{LayerCache, Prepared};
use crate::tensor::Form;
use crate::{KvPages, Path, Pool, Tensor, attention, linear, norm, rotary, sample};

pub struct Cpu {
    pub(crate) path: Path,
    pub(crate) pool: Pool,
    pub(crate) pages: Arc<KvPages>,
    /// For tests: it is sent the entries that each row of each layer selects.
    pub selections: Option<mpsc::Sender<Vec<u32>>>,
    weights: Arena,
    /// int8 weights are multiplied with activations that are quantized from f32.
    has_int8: Cell<bool>,
    rank: usize,
    collective: RefCell<Box<dyn Collective>>,
}

impl Cpu {
    /// A back end for rank number `rank` of its group.
    pub fn new(path: Path, pool: Pool, pages: Arc<KvPages>, rank: usize) -> io::Result<Self> {
        if !path.is_available() {
            return Err(io::Error::other(format!("this processor cannot run the {path} kernels")));
        }
        let collective: RefCell<Box<dyn Collective>> = RefCell::new(Box::new(Alone));
        Ok(Self {
            path,
            pool,
            pages,
            selections: None,
            weights: Arena::default(),
            has_int8: Cell::new(false),
            rank,
            collective,
        })
    }

    /// Has an operand rounded as it is made, where its products would round it anyway.
    fn for_products<'a>(&self, out: &'a mut Tensor) -> &'a mut Tensor {
        let rounds = out.usage == Use::Operand && self.path.rounds_activations() && !self.has_int8.get();
        out.form = if rounds { Form::Bf16 } else { Form::F32 };
        out
    }

    fn multiply(&self, x: &Tensor, weights: &Matrix, groups: &[Range<usize>], output: Output, out: &mut Tensor) {
        let out = if matches!(output, Output::Add(_)) { out } else { self.for_products(out) };
        linear::linear(self.path, &self.pool, x, weights, groups, output, out);
    }

    /// Completes `x`, in which `parts(r)` lists the rows, and the columns of each, that only rank `r` has.
    fn gather<I: Iterator<Item = (usize, Range<usize>)>>(
        &self,
        x: &mut Tensor,
        ranks: usize,
        parts: impl Fn(usize) -> I,
    ) -> Result<(), Aborted> {
        if ranks == 1 {
            return Ok(());
        }
        let mut mine = Vec::new();
        for (row, columns) in parts(self.rank) {
            mine.extend_from_slice(x.bytes_mut(row, columns));
        }
        let bytes = |rank| parts(rank).map(|(_, columns)| columns.len() * x.form.value_bytes()).sum();
        let mut received: Vec<_> = (0..ranks).map(|rank| vec![0; bytes(rank)]).collect();
        self.collective.borrow_mut().all_gather(&mine, &mut received)?;
        for (rank, received) in received.iter().enumerate().filter(|(rank, _)| *rank != self.rank) {
            let mut rest = &received[..];
            for (row, columns) in parts(rank) {
                let target = x.bytes_mut(row, columns);
                target.copy_from_slice(rest.split_off(..target.len()).expect("the part was sized from this list"));
            }
        }
        Ok(())
    }
}

impl Backend for Cpu {
    type Tensor = Tensor;
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Prepared = Prepared;
    type Routes = Routes;
    const DRAW_ROWS: usize = 48;

    fn join(&mut self, collective: Box<dyn Collective>) -> Result<(), Halt> {
        self.collective = RefCell::new(collective);
        Ok(())
    }

    fn load_matrix(&self, outputs: usize, inputs: usize, encoding: Encoding, read: ReadRows) -> io::Result<Matrix> {
        self.has_int8.update(|has| has || encoding == Encoding::Int8);
        Matrix::load((self.path, &self.weights, &self.pool), outputs, inputs, encoding, read)
    }

    fn load_vector(&self, values: Vec<f32>) -> io::Result<Vec<f32>> {
        Ok(values)
    }

    fn tensor(&self, _: usize, columns: usize, usage: Use) -> io::Result<Tensor> {
        Ok(Tensor::new(columns, usage))
    }

    fn routes(&self, experts: usize, chosen: usize) -> io::Result<Routes> {
        Ok(Routes::new(experts, chosen))
    }

    fn prepare(&self, batch: Batch, rotation: &Rotation) -> Prepared {
        Prepared::new(batch, rotation)
    }

    fn embed(&self, table: &Matrix, shares: &[Range<usize>], tokens: &[u32], out: &mut Tensor) -> Result<(), Aborted> {
        out.set_rows(tokens.len());
        let columns = out.columns();
        let rows_of =
            |rank: usize| (0..tokens.len()).filter(move |&row| shares[rank].contains(&(tokens[row] as usize)));
        for row in rows_of(self.rank) {
            table.read_row(self.path, tokens[row] as usize - shares[self.rank].start, out.row_mut(row));
        }
        self.gather(out, shares.len(), |rank| rows_of(rank).map(|row| (row, 0..columns)))
    }

    fn rms_norm(&self, x: &Tensor, weight: &Vec<f32>, epsilon: f32, out: &mut Tensor) {
        norm::rms_norm(self.path, &self.pool, x, weight, epsilon, self.for_products(out));
    }

    fn linear(&self, x: &Tensor, weights: &Matrix, output: Output, out: &mut Tensor) {
        self.multiply(x, weights, std::slice::from_ref(&(0..x.rows())), output, out);
    }

    fn route(&self, scores: &Tensor, routing: Routing<Vec<f32>>, routes: &mut Routes) {
        routes.choose(self.path, &self.pool, scores, routing);
    }

    fn group_by_expert(&self, x: &Tensor, routes: &Routes, out: &mut Tensor) {
        self.select_rows(x, &routes.sources, out);
    }

    fn linear_by_expert(&self, x: &Tensor, weights: &Matrix, routes: &Routes, output: Output, out: &mut Tensor) {
        self.multiply(x, weights, &routes.groups, output, out);
    }

    fn mix_experts(&self, results: &Tensor, routes: &Routes, first_column: usize, out: &mut Tensor) {
        routes.mix(self.path, &self.pool, results, first_column, out);
    }

    fn adjust_heads(&self, qkv: &mut Tensor, heads: &Heads, adjustment: &Adjustment<Vec<f32>>) {
        norm::adjust_heads(self.path, &self.pool, qkv, heads, adjustment);
    }

    fn rotate_and_cache(&self, qkv: &mut Tensor, heads: &Heads, layer: usize, prepared: &Prepared) {
        rotary::rotate_and_cache(self.path, &self.pool, LayerCache { pages: &self.pages, heads, layer, prepared }, qkv);
    }

    fn attend(&self, qkv: &Tensor, heads: &Heads, layer: usize, prepared: &Prepared, out: &mut Tensor) {
        let cache = LayerCache { pages: &self.pages, heads, layer, prepared };
        attention::attend(self.path, &self.pool, cache, qkv, self.for_products(out));
    }

    fn gather_columns(&self, x: &mut Tensor, shares: &[Range<usize>]) -> Result<(), Aborted> {
        let rows = x.rows();
        self.gather(x, shares.len(), |rank| (0..rows).map(move |row| (row, shares[rank].clone())))
    }

    fn select_rows(&self, x: &Tensor, rows: &[usize], out: &mut Tensor) {
        out.form = x.form;
        out.fill_rows(&self.pool, rows.len(), |to, out| out.copy_from_slice(x.row_vectors(rows[to])));
    }

    fn copy_pages(&self, pairs: &[(u32, u32)]) {
        let pages = &*self.pages;
        // SAFETY: the scheduler holds both ends for this step, and the target for it alone.
        self.pool.run(pairs.len(), &|index| unsafe { pages.copy(pairs[index].0, pairs[index].1) });
    }

    fn draw(&self, logits: &Tensor, draws: &[Draw]) -> Result<Vec<Drawn>, Halt> {
        let path = self.path;
        Ok(self.pool.map(draws.iter().enumerate().collect(), |(row, draw)| sample::draw(path, logits.row(row), draw)))
    }

    fn finish(&self) -> Result<(), Halt> {
        Ok(())
    }
}
