//! Bicubic resizing with antialiasing, in the fixed-point arithmetic of torchvision's, so that the bytes are the same.

#[derive(Clone, Copy)]
pub struct Pixels<'a> {
    /// Its width and its height.
    pub size: [u32; 2],
    pub rgb: &'a [u8],
}

/// For one axis.
struct Filter {
    /// For each output: its first input, and the weights from there on.
    taps: Vec<(usize, Vec<i32>)>,
    fraction_bits: u32,
}

impl Pixels<'_> {
    /// Across first and then down, with each pass rounded to bytes.
    pub fn resize(self, size: [u32; 2]) -> Vec<u8> {
        let [across, down] = [0, 1].map(|axis| Filter::new(self.size[axis], size[axis]));
        let line_bytes = 3 * size[0] as usize;
        let mut resized = Vec::with_capacity(line_bytes * size[1] as usize);
        // Only the lines that are still to be read are kept.
        let mut lines = std::collections::VecDeque::new();
        let mut given = self.rgb.chunks_exact(3 * self.size[0] as usize).map(|line| across.narrow(line));
        let mut first_kept = 0;
        for (first, weights) in &down.taps {
            lines.extend(given.by_ref().take((first + weights.len()).saturating_sub(first_kept + lines.len())));
            lines.drain(..first - first_kept);
            first_kept = *first;
            let mut sums = vec![0; line_bytes];
            for (line, weight) in lines.iter().zip(weights) {
                sums.iter_mut().zip(line).for_each(|(sum, byte)| *sum += weight * i32::from(*byte));
            }
            resized.extend(sums.into_iter().map(|sum| down.to_byte(sum)));
        }
        resized
    }
}

impl Filter {
    fn new(inputs: u32, outputs: u32) -> Self {
        let scale = f64::from(inputs) / f64::from(outputs);
        let stretch = scale.max(1.0);
        let exact = Vec::from_iter((0..outputs).map(|output| {
            let centre = scale * (f64::from(output) + 0.5);
            let [first, end] =
                [-2.0, 2.0].map(|reach| ((centre + reach * stretch + 0.5) as usize).min(inputs as usize));
            let weights = Vec::from_iter((first..end).map(|input| cubic((input as f64 - centre + 0.5) / stretch)));
            let total: f64 = weights.iter().sum();
            (first, Vec::from_iter(weights.into_iter().map(|weight| weight / total)))
        }));
        let largest = exact.iter().flat_map(|(_, weights)| weights).copied().fold(0.0, f64::max);
        let fits_16_bits = |bits: &u32| 0.5 + largest * f64::from(1 << bits) < f64::from(1 << 15);
        let fraction_bits = (1..=22).take_while(fits_16_bits).last().unwrap_or(1);
        let fixed = |weight: &f64| (weight * f64::from(1 << fraction_bits)).round() as i32;
        let taps = exact.iter().map(|(first, weights)| (*first, weights.iter().map(fixed).collect())).collect();
        Self { taps, fraction_bits }
    }

    fn narrow(&self, line: &[u8]) -> Vec<u8> {
        let pixels = line.as_chunks::<3>().0;
        let weigh = |(first, weights): &(usize, Vec<i32>)| {
            let mut sums = [0; 3];
            for (pixel, weight) in pixels[*first..].iter().zip(weights) {
                sums.iter_mut().zip(pixel).for_each(|(sum, byte)| *sum += weight * i32::from(*byte));
            }
            sums.map(|sum| self.to_byte(sum))
        };
        self.taps.iter().flat_map(weigh).collect()
    }

    fn to_byte(&self, sum: i32) -> u8 {
        ((sum + (1 << (self.fraction_bits - 1))) >> self.fraction_bits).clamp(0, 255) as u8
    }
}

/// Catmull and Rom's.
fn cubic(distance: f64) -> f64 {
    match distance.abs() {
        x @ ..1.0 => (1.5 * x - 2.5) * x * x + 1.0,
        x @ ..2.0 => ((-0.5 * x + 2.5) * x - 4.0) * x + 2.0,
        _ => 0.0,
    }
}
