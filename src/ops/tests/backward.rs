//! The backward pass on every level, against the reference.
