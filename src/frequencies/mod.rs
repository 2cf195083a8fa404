//! The frequency and axis of each pair.
