//! Loads a tower's matrices with rows and columns of zeros put in, since its sizes fit no kernel as they are.

use std::io;

use bulkhead_ops::{Affine, Backend, COLUMN_UNIT};

use super::shape::{Vision, padded};
use crate::linear::Linear;
use crate::weights::Loader;

/// For each row or column: the one of the checkpoint's that it is, if any.
pub type Places = Vec<Option<usize>>;

/// These in order, and then padding.
pub fn places(own: impl IntoIterator<Item = usize>) -> Places {
    let mut all = Vec::from_iter(own.into_iter().map(Some));
    all.resize(padded(all.len()), None);
    all
}

pub fn unpadded(count: usize) -> Places {
    (0..count).map(Some).collect()
}

pub fn pick<'a>(values: &'a [f32], places: &'a [Option<usize>]) -> impl Iterator<Item = f32> + 'a {
    places.iter().map(|place| place.map_or(0.0, |index| values[index]))
}

impl Vision {
    /// Every head's dimensions from `first` on, each head's in this order.
    pub(super) fn head_places(&self, first: usize, order: &[Option<usize>]) -> Places {
        let of_head = |head| order.iter().map(move |place| place.map(|it| first + head * self.head_size + it));
        (0..self.heads).flat_map(of_head).collect()
    }

    /// The square root of the share of a head that is not padding.
    pub(super) fn head_share(&self) -> f32 {
        (self.head_size as f32 / padded(self.head_size) as f32).sqrt()
    }
}

/// A matrix that is being put together.
pub struct PaddedMatrix {
    columns: Places,
    values: Vec<f32>,
    features: Vec<Affine>,
}

impl PaddedMatrix {
    pub fn new(columns: Places) -> Self {
        Self { columns, values: Vec::new(), features: Vec::new() }
    }

    /// These rows of a module. Their products, with their biases, are multiplied by `factor`.
    pub fn add<B: Backend>(
        &mut self,
        loader: &Loader<B>,
        linear: &Linear,
        rows: &[Option<usize>],
        factor: f32,
    ) -> io::Result<()> {
        let weights = loader.checkpoint.matrix(&linear.weight()).read_values(0..linear.outputs)?;
        let biases = linear.bias().map_or_else(|| Ok(vec![0.0; linear.outputs]), |name| loader.values(&name))?;
        self.add_values(&weights, &biases, rows, factor);
        Ok(())
    }

    pub fn add_values(&mut self, weights: &[f32], biases: &[f32], rows: &[Option<usize>], factor: f32) {
        let inputs = weights.len() / biases.len();
        for row in rows {
            match row {
                Some(row) => self.values.extend(pick(&weights[row * inputs..], &self.columns)),
                None => self.values.extend(self.columns.iter().map(|_| 0.0)),
            }
        }
        self.features.extend(pick(biases, rows).map(|bias| Affine { factor, bias: bias * factor }));
    }

    /// Its two halves, in turns, as [`bulkhead_ops::Output::Gated`] takes them.
    pub fn interleaved(self) -> Self {
        fn in_turns<T: Copy>(all: &[T], unit: usize) -> Vec<T> {
            let (gates, ups) = all.split_at(all.len() / 2);
            gates.chunks(unit).zip(ups.chunks(unit)).flat_map(|(gates, ups)| [gates, ups]).flatten().copied().collect()
        }
        let values = in_turns(&self.values, COLUMN_UNIT * self.columns.len());
        Self { values, features: in_turns(&self.features, COLUMN_UNIT), ..self }
    }

    pub fn load<B: Backend>(self, loader: &Loader<B>) -> io::Result<B::Matrix> {
        let mut matrix = loader.computed_matrix([self.features.len(), self.columns.len()], || Ok(&self.values))?;
        loader.backend.load_affine(&mut matrix, &self.features).map(|()| matrix)
    }
}

pub fn matrix<B: Backend>(
    loader: &Loader<B>,
    linear: &Linear,
    [rows, columns]: [Places; 2],
    factor: f32,
) -> io::Result<B::Matrix> {
    let mut matrix = PaddedMatrix::new(columns);
    matrix.add(loader, linear, &rows, factor)?;
    matrix.load(loader)
}
