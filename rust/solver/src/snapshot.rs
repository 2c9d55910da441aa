//! Conversion between solver state and the float64 array that a checkpoint stores.

use std::sync::Arc;

use faer::Mat;

pub(crate) trait Persist: Sized {
    fn write(&self, output: &mut Vec<f64>);
    /// Consumes a prefix of `input`. Returns None if that is too short.
    fn read(input: &mut &[f64]) -> Option<Self>;
}

/// Implements [`Persist`] for a struct. Fields after `;` are caches, and restart at their default.
macro_rules! persist_fields {
    ($name:ident { $($field:ident),* $(; $($cache:ident),*)? }) => {
        impl $crate::snapshot::Persist for $name {
            fn write(&self, output: &mut Vec<f64>) {
                $($crate::snapshot::Persist::write(&self.$field, output);)*
            }

            fn read(input: &mut &[f64]) -> Option<Self> {
                Some(Self {
                    $($field: $crate::snapshot::Persist::read(input)?,)*
                    $($($cache: Default::default(),)*)?
                })
            }
        }
    };
}
pub(crate) use persist_fields;

impl Persist for f64 {
    fn write(&self, output: &mut Vec<f64>) {
        output.push(*self);
    }

    fn read(input: &mut &[f64]) -> Option<Self> {
        input.split_off_first().copied()
    }
}

impl Persist for usize {
    fn write(&self, output: &mut Vec<f64>) {
        output.push(*self as f64);
    }

    fn read(input: &mut &[f64]) -> Option<Self> {
        f64::read(input).map(|value| value as usize)
    }
}

impl Persist for bool {
    fn write(&self, output: &mut Vec<f64>) {
        usize::from(*self).write(output);
    }

    fn read(input: &mut &[f64]) -> Option<Self> {
        usize::read(input).map(|value| value > 0)
    }
}

impl<T: Persist> Persist for Vec<T> {
    fn write(&self, output: &mut Vec<f64>) {
        self.len().write(output);
        self.iter().for_each(|element| element.write(output));
    }

    fn read(input: &mut &[f64]) -> Option<Self> {
        (0..usize::read(input)?).map(|_| T::read(input)).collect()
    }
}

impl<T: Persist> Persist for Option<T> {
    fn write(&self, output: &mut Vec<f64>) {
        self.is_some().write(output);
        self.iter().for_each(|value| value.write(output));
    }

    fn read(input: &mut &[f64]) -> Option<Self> {
        if bool::read(input)? { T::read(input).map(Some) } else { Some(None) }
    }
}

impl<T: Persist> Persist for Arc<T> {
    fn write(&self, output: &mut Vec<f64>) {
        T::write(self, output);
    }

    fn read(input: &mut &[f64]) -> Option<Self> {
        T::read(input).map(Arc::new)
    }
}

/// Square matrices only.
impl Persist for Mat<f64> {
    fn write(&self, output: &mut Vec<f64>) {
        self.ncols().write(output);
        (0..self.ncols()).for_each(|column| output.extend(self.col_as_slice(column)));
    }

    fn read(input: &mut &[f64]) -> Option<Self> {
        let size = usize::read(input)?;
        let elements = input.split_off(..size.checked_mul(size)?)?;
        Some(Mat::from_fn(size, size, |row, column| elements[column * size + row]))
    }
}

/// A 53-bit hash. A snapshot that matches it holds consistent sizes and indices.
pub(crate) fn compute_checksum(values: &[f64]) -> f64 {
    const MULTIPLIER: u64 = 0x9E37_79B9_7F4A_7C15;
    let mix =
        |hash: u64, value: &f64| (hash.rotate_left(23) ^ value.to_bits()).wrapping_mul(MULTIPLIER);
    (values.iter().fold(1, mix) >> 11) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_values_round_trip() {
        let value = vec![Some(vec![1.5, f64::INFINITY]), None, Some(Vec::new())];
        let mut output = Vec::new();
        value.write(&mut output);
        assert_eq!(Persist::read(&mut &output[..]), Some(value));
    }

    #[test]
    fn truncated_input_is_rejected() {
        assert_eq!(Vec::<f64>::read(&mut &[1e18, 1.0][..]), None);
        assert!(Mat::<f64>::read(&mut &[1e18, 1.0][..]).is_none());
    }
}
