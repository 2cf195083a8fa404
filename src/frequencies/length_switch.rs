//! Values that differ between short and long sequences.

/// A value that changes once the sequence is longer than `threshold`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LengthSwitch<T> {
    pub threshold: usize,
    pub short: T,
    pub long: T,
}

impl<T: PartialEq> LengthSwitch<T> {
    pub fn constant(value: T) -> Self
    where
        T: Clone,
    {
        Self {
            threshold: usize::MAX,
            short: value.clone(),
            long: value,
        }
    }

    pub fn at(&self, seq_len: usize) -> &T {
        if seq_len > self.threshold {
            &self.long
        } else {
            &self.short
        }
    }

    /// 1 where the value differs from that of a short sequence, and otherwise 0.
    pub fn regime(&self, seq_len: usize) -> usize {
        usize::from(seq_len > self.threshold && self.short != self.long)
    }
}
