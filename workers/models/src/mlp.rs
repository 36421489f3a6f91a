//! An MLP: up through an activation, and down again.

use std::io;

use bulkhead_ops::{Aborted, Adapters, Backend, COLUMN_UNIT, Encoding, Gating, Output};

use crate::Shard;
use crate::adapter::AdaptersInUse;
use crate::architecture::Spec;
use crate::linear::Linear;
use crate::shard::Shares;
use crate::weights::{Loader, Part};
use crate::workspace::Buffer;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mlp {
    pub hidden: usize,
    pub intermediate: usize,
    pub activation: Activation,
    /// Of its gate, up and down modules.
    pub names: [&'static str; 3],
    pub has_bias: bool,
    /// See [`crate::architecture::Kind::Matrix`].
    pub usual: Option<Encoding>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Gated(Gating),
    /// There is then no gate.
    SquaredRelu,
}

/// One MLP's modules.
pub struct Modules {
    pub gate: Option<Linear>,
    pub up: Linear,
    pub down: Linear,
    /// Its result is multiplied by this.
    pub factor: f32,
}

impl Mlp {
    /// Mistral's, MiniMax's and DeepSeek's own names.
    pub const NUMBERED: [&str; 3] = ["w1", "w3", "w2"];

    pub fn swiglu(hidden: usize, intermediate: usize) -> Self {
        let activation = Activation::Gated(Gating::SILU);
        Self {
            hidden,
            intermediate,
            activation,
            names: ["gate_proj", "up_proj", "down_proj"],
            has_bias: false,
            usual: None,
        }
    }

    pub fn modules(&self, stem: &str) -> Modules {
        let linear = |name: &str, outputs, inputs| Linear {
            usual: self.usual,
            ..Linear::new(format!("{stem}.{name}"), outputs, inputs).with_bias(self.has_bias)
        };
        let [gate, up, down] = self.names;
        Modules {
            gate: (self.activation != Activation::SquaredRelu).then(|| linear(gate, self.intermediate, self.hidden)),
            up: linear(up, self.intermediate, self.hidden),
            down: linear(down, self.hidden, self.intermediate),
            factor: 1.0,
        }
    }

    /// `traffic` is the share of the tokens that go through it.
    pub fn tensors(&self, stem: &str, traffic: f64, shard: Shard) -> Vec<Spec> {
        self.modules(stem)
            .all()
            .flat_map(|linear| linear.tensors(shard.columns(linear.outputs).len(), traffic))
            .collect()
    }
}

impl Modules {
    pub fn all(&self) -> impl Iterator<Item = &Linear> {
        self.gate.iter().chain([&self.up, &self.down])
    }
}

/// One MLP's weights, or several's one after another, and what they work in.
pub struct Mlps<B: Backend> {
    pub up: B::Matrix,
    pub activation: Output,
    pub features: Shares,
    pub activated: Buffer<B>,
    pub down: B::Matrix,
    /// This rank's first of the way down.
    pub first_column: usize,
}

impl<B: Backend> Mlps<B> {
    pub fn load(
        mlp: &Mlp,
        all: &[Modules],
        activated: Buffer<B>,
        loader: &Loader<B>,
        shard: Shard,
    ) -> io::Result<Self> {
        let features = Shares::even(shard, mlp.intermediate);
        let own = features.own();
        let mut ups = Vec::new();
        for Modules { gate, up, .. } in all {
            let up = loader.part(up, own.clone());
            match gate.as_ref().filter(|_| !own.is_empty()).map(|gate| loader.part(gate, own.clone())) {
                None => ups.push(up),
                Some(gate) => {
                    for start in own.clone().step_by(COLUMN_UNIT) {
                        ups.extend([&gate, &up].map(|part| part.with_rows(start..start + COLUMN_UNIT)));
                    }
                }
            }
        }
        let columns = shard.columns(mlp.hidden);
        let downs: Vec<Part> = all.iter().map(|it| loader.part(&it.down, columns.clone()).times(it.factor)).collect();
        Ok(Self {
            up: loader.assemble(&ups)?,
            activation: match mlp.activation {
                Activation::Gated(gating) => Output::Gated { column: own.start, gating },
                Activation::SquaredRelu => Output::SquaredRelu(own.start),
            },
            features,
            activated,
            down: loader.assemble(&downs)?,
            first_column: columns.start,
        })
    }

    pub fn load_one(mlp: &Mlp, stem: &str, loader: &Loader<B>, shard: Shard) -> io::Result<Self> {
        Self::load(mlp, &[mlp.modules(stem)], loader.workspace.operand("activated", mlp.intermediate)?, loader, shard)
    }

    /// Computes this rank's columns of one MLP's result.
    pub fn run(&self, backend: &B, x: &B::Tensor, output: Output, out: &mut B::Tensor) -> Result<(), Aborted> {
        let activated = &mut *self.activated.borrow_mut();
        backend.linear(x, &self.up, self.activation, activated);
        backend.gather_columns(activated, &self.features.all)?;
        backend.linear(activated, &self.down, output, out);
        Ok(())
    }
}

impl<B: Adapters> Mlps<B> {
    /// The same as [`Self::run`], with what adapters add to these two products.
    pub fn run_adapted(
        &self,
        backend: &B,
        x: &B::Tensor,
        (adapters, [inward, outward]): (&AdaptersInUse<B>, [(usize, bool); 2]),
        output: Output,
        out: &mut B::Tensor,
    ) -> Result<(), Aborted> {
        let activated = &mut *self.activated.borrow_mut();
        match self.activation {
            Output::Gated { column, gating } if adapters.changes(inward.0) => {
                adapters.run_gated(backend, (x, &self.up), inward, (gating, column), activated)
            }
            activation => backend.linear(x, &self.up, activation, activated),
        }
        backend.gather_columns(activated, &self.features.all)?;
        backend.linear(activated, &self.down, output, out);
        adapters.add(backend, activated, outward, out);
        Ok(())
    }
}
