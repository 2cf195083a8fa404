//! The reader's errors.

pub(crate) use candle_core::{Error, Result, bail};
