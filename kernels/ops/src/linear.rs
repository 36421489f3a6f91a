//! What a product does with its sums.

/// What [`crate::Backend::linear`] does with its products. Each starts at the column that it names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Output {
    Store(usize),
    /// Adds them to what is there.
    Add(usize),
    /// The matrix's rows alternate between [`crate::COLUMN_UNIT`] gate features and as many up features.
    Gated {
        column: usize,
        gating: Gating,
    },
    SquaredRelu(usize),
    /// Writes `limit * tanh(product / limit)`.
    Capped {
        column: usize,
        limit: f32,
    },
}

impl Output {
    pub fn column(self) -> usize {
        let (Self::Store(column)
        | Self::Add(column)
        | Self::SquaredRelu(column)
        | Self::Gated { column, .. }
        | Self::Capped { column, .. }) = self;
        column
    }
}

/// `gate * sigmoid(slope * gate + curve * gate³) * (up + offset)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gating {
    /// A gate is at most this, and so is the size of an up.
    pub limit: f32,
    pub slope: f32,
    pub curve: f32,
    pub offset: f32,
}

impl Gating {
    pub const SILU: Self = Self { limit: f32::INFINITY, slope: 1.0, curve: 0.0, offset: 0.0 };
    /// GELU, in its approximation by tanh.
    pub const GELU: Self = Self { slope: 1.595_769_2, curve: 0.071_354_814, ..Self::SILU };
}

/// What one output feature's sum is multiplied by, and what is then added, before its [`Output`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Affine {
    pub factor: f32,
    pub bias: f32,
}

impl Affine {
    pub const IDENTITY: Self = Self { factor: 1.0, bias: 0.0 };
}

/// A norm of what a block has made, on its way into a sum such as the residual.
pub struct PostNorm<Vector> {
    pub weights: Vector,
    pub epsilon: f32,
    /// Otherwise the sum starts with it.
    pub adds: bool,
    /// The whole sum is then multiplied by this.
    pub scale: f32,
}
