//! The portable path: the op in Candle's ordinary ops, for a GPU that cannot build our kernels.

#[cfg(any(test, feature = "cuda", feature = "metal"))]
mod arithmetic;
#[cfg(any(test, feature = "cuda", feature = "metal"))]
mod back_end;
#[cfg(any(test, feature = "cuda", feature = "metal"))]
mod copies;
mod path;

#[cfg(test)]
pub(super) use back_end::converts;
#[cfg(any(test, feature = "cuda", feature = "metal"))]
pub(super) use back_end::{rotate, table};
pub use path::KernelPath;
