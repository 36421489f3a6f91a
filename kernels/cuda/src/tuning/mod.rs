//! Finds the fastest variant of each operation on this card, among those that give the plain one's bits.
//!
//! A variant may fault or hang, so this runs in a process of its own. It says what it is about to try, and whoever
//! watches it can then drop that variant and start it again.

mod attention;
mod ceilings;
mod instruments;
mod products;
mod results;
mod steps;

use std::collections::BTreeSet;

use attention::AttentionBench;
use bulkhead_ops::Model;
pub use ceilings::{Ceilings, measure_ceilings, peak_unit};
use instruments::Instruments;
use products::ProductBench;
pub use results::{Dropped, Fault, Timing, Trial, Tuning, TuningEvent};
use steps::StepBench;
pub use steps::pages_needed;

use crate::Result;
use crate::backend::Cuda;
use crate::driver::{Algorithm, Matmul, cublaslt_version};
use crate::kernels::Unit;
use crate::variants::{Case, Share, StepSize, Variant};

/// One case, with its inputs and the plain variant's results.
trait Bench {
    fn variants(&self, cuda: &Cuda) -> Vec<Variant>;

    /// The case as cuBLASLt would take it, if it can.
    fn matmul(&self) -> Option<Matmul> {
        None
    }

    /// `None` if its bits differ.
    fn measure(&mut self, cuda: &mut Cuda, instruments: &Instruments, variant: Variant) -> Result<Option<Measured>>;
}

/// See [`Timing`].
struct Measured {
    seconds: f64,
    bytes: f64,
    flops: f64,
}

pub struct Tuner<'a> {
    pub cuda: &'a mut Cuda,
    pub key: Share,
    pub vocabulary: u32,
    /// What is in it is not tried again.
    pub known: Tuning,
    pub report: &'a (dyn Fn(TuningEvent) + Sync),
}

impl Tuner<'_> {
    /// The cases that serving this model brings up.
    fn cases(&mut self, model: &mut dyn Model<Cuda>) -> Result<BTreeSet<Case>> {
        self.cuda.recorder.cases.replace(Some(BTreeSet::new()));
        self.cuda.preload(model)?;
        let mut cases = self.cuda.recorder.cases.take().unwrap_or_default();
        cases.retain(|case| !matches!(case, Case::Product(product) if product.outputs == 0));
        let sizes = StepSize::ALL.into_iter().filter(|size| *size <= StepSize::of(self.cuda.settings.max_rows));
        cases.extend(sizes.map(|size| Case::Step { model: self.key, size }));
        Ok(cases)
    }

    /// Whole steps come last, since they run what was chosen for the rest.
    pub fn tune(&mut self, model: &mut dyn Model<Cuda>) -> Result<()> {
        let instruments = Instruments::new(self.cuda)?;
        let cases: Vec<_> = self.cases(model)?.into_iter().filter(|case| !self.known.tuned.contains(case)).collect();
        let mut units = Vec::new();
        for unit in cases.iter().flat_map(|case| self.units(*case)) {
            if !units.contains(&unit) {
                units.push(unit);
            }
        }
        let report = self.report;
        self.cuda.recorder.kernels.compile_ahead(&units, &|| report(TuningEvent::Preparing));
        for case in cases {
            report(TuningEvent::Opening(case));
            let mut bench: Box<dyn Bench> = match case {
                Case::Product(product) => Box::new(ProductBench::new(self.cuda, &instruments, product)?),
                Case::Attention(attention) => Box::new(AttentionBench::new(self.cuda, &instruments, attention)?),
                Case::Step { size, .. } => {
                    Box::new(StepBench::new(self.cuda, model, self.vocabulary, size, self.known.choices(self.key))?)
                }
            };
            for variant in [bench.variants(self.cuda), self.library_variants(case, &*bench)?].concat() {
                let trial = Trial { case, variant };
                if self.known.has_tried(trial) {
                    continue;
                }
                report(TuningEvent::Trying(trial));
                let outcome = match bench.measure(self.cuda, &instruments, variant)? {
                    Some(Measured { seconds, bytes, flops }) => {
                        TuningEvent::Timed(Timing { trial, seconds, bytes, flops })
                    }
                    None => TuningEvent::Dropped(Dropped { trial, fault: Fault::Differs }),
                };
                self.tell(outcome);
            }
            self.tell(TuningEvent::Tuned(case));
        }
        Ok(())
    }

    /// Asking the library is a trial too, since that alone could fault or hang.
    fn library_variants(&self, case: Case, bench: &dyn Bench) -> Result<Vec<Variant>> {
        let variant = Variant::CublasLt(Algorithm::default());
        let Some(matmul) = bench.matmul().filter(|_| self.known.allows(variant) && cublaslt_version().is_some()) else {
            return Ok(Vec::new());
        };
        (self.report)(TuningEvent::Trying(Trial { case, variant }));
        let algorithms = self.cuda.queue.cublaslt()?.algorithms(&matmul)?;
        (self.report)(TuningEvent::Preparing);
        Ok(algorithms.into_iter().map(Variant::CublasLt).collect())
    }

    fn tell(&mut self, event: TuningEvent) {
        self.known.note(&event);
        (self.report)(event);
    }

    fn units(&self, case: Case) -> Vec<Unit> {
        let card = &self.cuda.recorder.kernels.card;
        match case {
            Case::Product(product) => products::tiles(card, product)
                .map(|tile| tile.unit(card, product.encoding, product.has_fp8_inputs))
                .collect(),
            Case::Attention(case) => attention::blocks(card, case).map(|block| block.unit(case.is_fp8)).collect(),
            Case::Step { .. } => Vec::new(),
        }
    }
}
