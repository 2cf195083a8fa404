//! Builders of position ids.
