//! What a rope type does to the unscaled frequencies.

use std::any::Any;
use std::fmt::Debug;
use std::panic::RefUnwindSafe;

/// Neither method has a default, so that a new scaling cannot compile into a wrong one.
pub(crate) trait Scaling: Comparable + Debug + Send + Sync + RefUnwindSafe {
    /// The frequency of a pair in a sequence of this length. It must be monotonic in the length.
    fn scale(&self, pair: usize, frequency: f64, seq_len: usize) -> f64;

    /// A key that two lengths share when they have the same frequencies; 0 for those of length 1.
    fn regime(&self, seq_len: usize) -> usize;
}

/// `PartialEq` between scalings whose types may differ.
pub(crate) trait Comparable: Any {
    fn equals(&self, other: &dyn Any) -> bool;
}

impl<T: Any + PartialEq> Comparable for T {
    fn equals(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }
}

impl PartialEq for dyn Scaling {
    fn eq(&self, other: &Self) -> bool {
        self.equals(other)
    }
}
