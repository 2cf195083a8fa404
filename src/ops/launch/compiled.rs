//! The kernels of each GPU, and what becomes of a call whose kernel was rejected.

use std::env::var_os;

use candle_core::{Error, Result, bail};

use super::{Cache, Kernel};

const SETTING: &str = "CANDLE_ROPE_GPU";

/// What a compiler made, or why it never will. A fault that may pass, such as a lack of memory, is
/// an ordinary error around this.
pub(in crate::ops) type Compiled<T> = std::result::Result<T, Rejection>;

#[derive(Clone, Debug)]
pub(in crate::ops) struct Rejection(pub String);

impl Rejection {
    /// Adds to an error of the portable path why that path was taken.
    pub fn explain(&self, error: Error) -> Error {
        Error::Msg(format!(
            "rope: this GPU is on the portable path, which failed: {error}\nIt is on that path \
             because {}",
            self.0
        ))
    }
}

/// Every kernel that has been asked for, by the number of its GPU.
pub(in crate::ops) struct Kernels<T: 'static>(Cache<(u64, Kernel), Compiled<T>>);

impl<T> Kernels<T> {
    pub const fn new() -> Self {
        Self(Cache::new())
    }

    /// Calls `build` once for each kernel and GPU. A rejection sends the caller to the portable path.
    pub fn get(
        &self,
        gpu: u64,
        kernel: Kernel,
        build: impl FnOnce() -> Result<Compiled<T>>,
    ) -> Result<&'static Compiled<T>> {
        self.0.get((gpu, kernel), || match var_os(SETTING) {
            None => build(),
            Some(path) if path.is_empty() => build(),
            Some(path) if path == "portable" => {
                Ok(Err(Rejection(format!("{SETTING} is portable"))))
            }
            Some(path) if path == "fused" => match build()? {
                Err(Rejection(reason)) => bail!("rope: {SETTING} is fused, but {reason}"),
                built => Ok(built),
            },
            Some(other) => bail!("rope: {SETTING} must be fused or portable, got {other:?}"),
        })
    }

    /// Why a kernel of this GPU was rejected, if any was.
    pub fn rejection(&self, gpu: u64) -> Option<String> {
        self.0.find(|(owner, _), built| match built {
            Err(Rejection(reason)) if *owner == gpu => Some(reason.clone()),
            _ => None,
        })
    }
}
